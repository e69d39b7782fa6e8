"""Every relative link in the manual, and every page that the source names, leads to something that exists."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
SOURCE_FOLDERS = ("common", "client", "server", "cli", "bench", "deploy", "examples")
# A section is named as docs/NAME.md#anchor, or as "Its heading" in docs/NAME.md.
MENTION = re.compile(r'(?:"([^"\n]+)" in )?\b(docs/[\w/-]+\.md)(?:#([\w-]+))?')


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))


def anchor_of(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", re.sub(r"\]\([^)]*\)", "", heading).strip().lower()).replace(" ", "-")


def anchors(page):
    counts = Counter(map(anchor_of, re.findall(r"(?m)^#+ (.+)$", prose(page))))
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def exists(path, anchor):
    return path.exists() and (not anchor or (path.suffix == ".md" and anchor in anchors(path)))


def broken_links(root):
    broken = []
    for page in [root / "README.md", *sorted((root / "docs").rglob("*.md"))]:
        text = re.sub(r"`[^`\n]*`", "", prose(page))
        for link in re.findall(r"\]\(([^)\s]*)", text) + re.findall(r"(?m)^\[[^\]]+\]: +(\S+)", text):
            url = urlsplit(link)
            if not url.scheme and not exists(page.parent / unquote(url.path) if url.path else page, url.fragment):
                broken.append(f"{page.name}: {link}")
    return broken


def mentions(root):
    for path in sorted(path for folder in SOURCE_FOLDERS for path in (root / folder).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            for heading, page, anchor in MENTION.findall(path.read_text(encoding="utf-8", errors="replace")):
                yield path, page, anchor or anchor_of(heading)


def broken_mentions(root):
    return [f"{path.name}: {page}" for path, page, anchor in mentions(root) if not exists(root / page, anchor)]


def test_every_link_in_the_manual_leads_somewhere():
    assert broken_links(ROOT) == []


def test_every_page_that_the_source_names_exists():
    assert list(mentions(ROOT))
    assert broken_mentions(ROOT) == []


@pytest.fixture
def project(tmp_path):
    for folder in ("docs", "cli"):
        (tmp_path / folder).mkdir()
    (tmp_path / "README.md").write_text("# Top\n")
    (tmp_path / "docs" / "page.md").write_text("# A paper's `flag`\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    return tmp_path


@pytest.mark.parametrize(
    ("link", "is_sound"),
    [
        ("docs/page.md#a-papers-flag", True),
        ("docs/page.md#twice-1", True),
        ("#top", True),
        ("docs", True),
        ("https://example.org/absent.md", True),
        ("docs/absent.md", False),
        ("page.md", False),
        ("docs/page.md#absent", False),
        ("docs/page.md#twice-2", False),
        ("docs/page.md#comment", False),
        ("#twice", False),
    ],
)
@pytest.mark.parametrize("form", ["[two\nlines]({})", "![`picture`]({})", "[name]: {}"])
def test_a_broken_link_is_found(project, form, link, is_sound):
    (project / "README.md").write_text(f"# Top\n{form.format(link)}\n")
    assert broken_links(project) == ([] if is_sound else [f"README.md: {link}"])


@pytest.mark.parametrize(
    ("words", "is_sound"),
    [
        ("docs/page.md.", True),
        ('"Twice" in docs/page.md', True),
        ("docs/absent.md.", False),
        ("docs/page.md#absent", False),
        ('"Absent" in docs/page.md', False),
    ],
)
def test_a_broken_mention_is_found(project, words, is_sound):
    (project / "cli" / "module.py").write_text(f"# See {words}\n")
    assert bool(broken_mentions(project)) != is_sound


def test_every_source_file_that_the_privacy_argument_names_exists():
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "privacy.md").read_text(encoding="utf-8")))
    files = [path for folder in (*SOURCE_FOLDERS, "tests") for path in (ROOT / folder).rglob("*.py")]
    assert named
    assert {name for name in named if not any(path.match(name) for path in files)} == set()
