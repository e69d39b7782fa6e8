"""What `node review` says of a backbone's name, of what is not covered, and of proposals that it cannot read."""

import hashlib
import json
import re

import pytest

from dopafed_client.consent import review as reviewing
from dopafed_client.consent.approval import approve
from dopafed_client.consent.ledger_page import ledger_page
from dopafed_client.consent.review import review
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE, PUBLISHED_BACKBONES
from dopafed_common.study.terms import Study

PUBLISHED = PUBLISHED_BACKBONES[DEFAULT_BACKBONE]


@pytest.fixture
def node(site, few_cells):
    site.enrol("abc", few_cells)
    return site.nodes["a"]


@pytest.mark.parametrize(
    ("name", "revision", "sha256", "words"),
    [
        (DEFAULT_BACKBONE, "e" * 40, PUBLISHED, "verified, since"),
        (DEFAULT_BACKBONE, "e" * 40, "a" * 64, "NOT verified. Its files DIFFER"),
        (DEFAULT_BACKBONE, None, "a" * 64, "NOT verified. Its files DIFFER"),
        ("facebook/dinov2-giant", "e" * 40, PUBLISHED, "NOT verified, and any weights"),
        ("/its name is verified, since", None, "a" * 64, "NOT verified, and any weights"),
    ],
)
def test_the_review_says_whether_the_name_is_verified(
    site, node, tiny_backbone, monkeypatch, name, revision, sha256, words
):
    terms = json.loads(site.study(model__name=str(tiny_backbone), model__image_size=32).document)
    terms["model"]["backbone"] = {"name": name, "revision": revision, "sha256": sha256}
    node.keep_proposal(Study.read(json.dumps(terms).encode()))
    fetched = []
    monkeypatch.setattr("dopafed_common.inputs.backbones.files.fetch", lambda *asked: fetched.append(asked))
    assert re.search(f"^Backbone: its name is {words}.* {sha256}$", review(node), re.MULTILINE)
    assert not fetched


def test_the_review_and_the_ledgers_page_list_the_same_limits(site, node):
    node.keep_proposal(study := site.study())
    shown = review(node).partition("What ε does not cover\n")[2].partition("\n\n")[0]
    limits = [limit.split() for limit in shown.split("  - ")[1:]]
    approve(node, study.digest, None)
    on_page = [item.split() for item in re.findall("<li>(.*?)</li>", ledger_page(node), re.DOTALL)]
    assert len(limits) > 5
    assert limits == on_page[-len(limits) :]
    assert "own choice to approve a study or to withdraw" in shown


def damage(node, study):
    (node.folder / "proposals" / f"{study.digest}.json").write_bytes(study.document[:-9])


def test_no_bad_proposal_hides_another(site, node, monkeypatch):
    failing, altered, good = (site.study(name=name) for name in ("failing", "altered", "good"))
    for study in (failing, altered, good):
        node.keep_proposal(study)
    damage(node, altered)
    expected = {altered.digest: "has been altered", failing.digest: "Overflow"}
    for content, words in ((b'{"format": 99}', "Upgrade dopafed"), (b"\xff\x1b[2J", "is not valid")):
        expected[digest := hashlib.sha256(content).hexdigest()] = words
        (node.folder / "proposals" / f"{digest}.json").write_bytes(content)

    def quote(terms, honest=reviewing.Quote):
        if terms.name == "failing":
            raise OverflowError("\x1b[2J")
        return honest(terms)

    monkeypatch.setattr(reviewing, "Quote", quote)
    shown = review(node)
    for digest, words in expected.items():
        assert re.search(f"Digest {digest}\n.*{words}", shown)
    assert re.findall(r"dopafed node approve (\w+)", shown) == [good.digest]
    assert "\x1b" not in shown


def test_a_damaged_approved_study_hides_no_proposal(site, node):
    site.approve(earlier := site.study(name="earlier"))
    node.keep_proposal(site.study(name="later"))
    damage(node, earlier)
    shown = review(node)
    assert re.search(f"Study earlier: .*\nDigest {earlier.digest}\n.*has been altered", shown)
    assert re.search(r"Study later: waiting.*What it costs.*b \(trusted\).*dopafed node approve", shown, re.DOTALL)
