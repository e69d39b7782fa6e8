"""Files that release 5f25108 wrote. tests/released/README.md says what they hold."""

import csv
import hashlib
import io
import json
import shutil
import tarfile
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from dopafed_client.console.sessions import Users
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import read_invite
from dopafed_client.node.status import Report
from dopafed_common.display import silent
from dopafed_common.identity.keys import public_identity
from dopafed_common.inference.calibration import calibrate
from dopafed_common.inputs.cache import FeatureCache, owner_tag
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.adaptation import Adaptation, OwnModels
from dopafed_common.reports.folder import read_products, read_result, read_study
from dopafed_common.reports.result import NoisyVotes, Outcome, OwnReleases, ReportImages, Result, result_of
from dopafed_common.reports.summary import summary
from dopafed_common.study.file import read_plan
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.planning.forecast import planned_terms
from dopafed_server.rounds.delays import Limits
from dopafed_server.rounds.journal import Journal
from dopafed_server.run_folder import RunFolder
from programs import in_process
from released_homes import RELEASES, assert_opens_whole, copy_release, kept

RELEASE = RELEASES / "5f25108"
RUNS = RELEASE / "hub/server/runs"
FINISHED = ["survey", "subgroups", "validation", "distilled", "exams", "regression", "segmentation"]


@pytest.fixture
def homes(tmp_path, monkeypatch):
    """A model finds its backbone in the home of north."""
    folder = copy_release(tmp_path / "release", RELEASE.name)
    monkeypatch.setenv("DOPAFED_HOME", str(folder / "north"))
    return folder


def stored(pattern):
    (path,) = RELEASE.glob(pattern)
    return path


def printed(name):
    return json.loads((RELEASE / "printed" / f"{name}.json").read_bytes())


def answers(text):
    """The cells of a CSV but its paths, with numbers as numbers."""
    rows = csv.DictReader(io.StringIO(text))
    cells = [cell for row in rows for key, cell in row.items() if key not in ("file", "mask", "warning")]
    return [float(cell) if cell.replace(".", "").isdigit() else cell for cell in cells]


def assert_same_answers(name, run, data, *flags):
    now = answers(in_process("predict", run, RELEASE / "data/test" / data, *flags).out)
    assert now == pytest.approx(answers((RELEASE / f"printed/answers/{name}.csv").read_text()), abs=2e-4)


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("study.json", Terms, 18),
        ("plan.json", Plan, 9),
        ("result.json", Result, 16),
        ("releases.json", OwnReleases, 7),
        ("attention.json", ReportImages, 1),
        ("adaptation.json", Adaptation, 1),
        ("own-models.json", OwnModels, 1),
        ("node/status.json", Report, 1),
    ],
)
def test_a_file_opens_whole(name, kind, count):
    paths = list(RELEASE.rglob(name))
    assert len(paths) == count
    for path in paths:
        assert_opens_whole(kind, path)


@pytest.mark.parametrize("name", FINISHED)
def test_a_study_keeps_its_digest_and_its_guarantee(name):
    before = read_result(RUNS / name)
    outcome = Outcome(**{key: getattr(before, key) for key in Outcome.model_fields})
    assert result_of(read_study(RUNS / name, before.digest), outcome) == before
    assert f"ε = {before.privacy.epsilon:.3f}" in summary(before)


@pytest.mark.parametrize("name", [name for name in FINISHED if name != "validation"])
def test_a_study_file_means_what_it_meant(name):
    """The plan of a validation also has what its model decided."""
    now = json.loads(read_plan(RELEASE / f"studies/{name}.toml").encoded())
    before = json.loads((RUNS / name / "plan.json").read_bytes())
    assert Plan.checked(json.dumps(now | {"data": {}}), "Now") == Plan.checked(
        json.dumps(before | {"data": {}}), "Then"
    )


@pytest.mark.parametrize(
    "run", ["hub/server/runs/segmentation", *(f"north/node/runs/{name}-*" for name in FINISHED), "simulated", "adapted"]
)
def test_a_run_gets_a_report(run, tmp_path):
    in_process("report", stored(run), "--out", tmp_path / "report.html")
    assert "</html>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "run", "data"),
    [
        *((name, f"hub/server/runs/{name}", "cells/images") for name in ("subgroups", "validation", "distilled")),
        *((name, name, "cells/images") for name in ("simulated", "calibrated", "adapted")),
        ("exams", "hub/server/runs/exams", "cells/labels.csv"),
        ("regression", "hub/server/runs/regression", "sizes/images"),
    ],
)
def test_a_model_gives_the_answers_that_it_gave(homes, name, run, data):
    assert_same_answers(name, homes / run, data)


def test_a_student_gives_the_answers_that_it_gave(homes):
    assert_same_answers("student", homes / "hub/server/runs/distilled", "cells/images", "--student")


def test_a_model_outlines_what_it_outlined(homes):
    run, out = homes / "hub/server/runs/segmentation", homes / "masks"
    assert_same_answers("segmentation", run, "outlines/images", "--out", out)
    for name in ("1_mask.png", "2_mask.png"):
        with Image.open(out / name) as now, Image.open(RELEASE / "printed/answers/masks" / name) as before:
            np.testing.assert_array_equal(now, before)


def test_an_own_model_still_says_that_it_is_not_private(homes):
    assert "NOT PRIVATE" in in_process("predict", homes / "adapted", RELEASE / "data/test/cells/images").err


def test_votes_open_whole():
    assert read_products(RUNS / "distilled").keys() == {f"{name}.safetensors" for name in ("model", "student", "votes")}
    votes = NoisyVotes.open(RUNS / "distilled/votes.safetensors")
    assert votes.totals.shape == (10, 2)
    assert votes.noise > 0


def test_a_journal_keeps_its_history_and_asks_no_round_twice(homes):
    run = homes / "hub/server/runs/unfinished"
    journal = Journal(run, read_study(run))
    history = [(span.stage, span.first, span.last, span.lost) for span in journal.history]
    assert history == [("statistics", 1, 3, False), ("training", 1, 2, False), ("training", 3, 3, True)]
    assert [(stage.name, number) for stage, number in journal.rounds_left()] == [("training", 4)]


def test_a_study_that_was_only_proposed_cannot_be_approved(homes):
    digest = read_study(RUNS / "waiting").digest
    assert "cannot be approved" in in_process("node", "approve", digest, "--dataset", "cells", status=2).err
    in_process("node", "decline", digest)


def test_a_new_study_starts_from_an_old_model_with_its_layers(homes):
    plan = Plan().changed({"hospitals": list("abc"), "training.start_from": str(RUNS / "exams")})
    terms = planned_terms(plan, Machine())
    assert (terms.archived, terms.model.layers) == (False, "merged")
    assert terms.start_from == hashlib.sha256((RUNS / "exams/model.safetensors").read_bytes()).hexdigest()


def test_an_old_run_is_calibrated_into_the_newest_formats_and_keeps_its_study(homes):
    old, new = homes / "simulated", homes / "new"
    calibrate(old, new, of="synthetic-infected", threshold=0.4)
    assert (new / "study.json").read_bytes() == (old / "study.json").read_bytes()
    assert json.loads((new / "result.json").read_bytes())["format"] == 3
    assert read_result(new).privacy == read_result(old).privacy
    assert read_result(new).thresholds == [None, 0.4]


def test_a_validation_keeps_an_old_model_s_file_and_so_its_hash(site, few_cells):
    old, backbones = RELEASE / "simulated", RELEASE / "north/node/backbones"
    site.enrol("abc", few_cells)
    plan = Plan().changed({"hospitals": list("abc"), "evaluation.validate": str(old)})
    run, machine = RunFolder(site.folder / "run", plan, site.server.has_known), Machine(backbones=backbones)
    job = run.job(site.server.identities, machine, silent, Limits.fixed(120))
    for node in site.nodes.values():
        shutil.copytree(backbones, node.backbones)
    site.approve(job.study)
    for name in site.nodes:
        site.connect(name)
    site.run(job)
    for folder in (job.folder, site.nodes["a"].run_folder(job.study)):
        assert (folder / "model.safetensors").read_bytes() == (old / "model.safetensors").read_bytes()


def test_a_server_keeps_its_hospitals_and_its_status(homes):
    server, before = ServerHome(homes / "hub"), printed("server-status")
    assert server.identities() == read_study(RUNS / "survey").terms.hospitals
    words = " ".join(in_process("server", "status", "--home", homes / "hub").out.split())
    for part in (before["study"]["digest"], "unfinished is not finished", "west invited", "2027-12-31"):
        assert part in words


def test_an_invitation_opens_whole(homes):
    invite, _ = read_invite(homes / "west.invite")
    assert invite.encoded() == (RELEASE / "west.invite").read_bytes()


def test_a_node_keeps_its_keys_and_its_console_users(homes):
    node = NodeHome(homes / "north")
    assert public_identity(node.identity) == read_study(RUNS / "survey").terms.hospitals["north"]
    assert node.patient_key() == (RELEASE / "north/node/patients-1.key").read_bytes()
    assert node.credentials().authority == ServerHome(homes / "hub").settings.authority
    assert Users(node).verified("officer", "throw-away password")


def test_a_node_keeps_its_proposals_and_which_were_read(homes):
    node = NodeHome(homes / "north")
    is_read = {study.terms.name: node.is_read(study.digest) for study in node.proposals()}
    assert is_read == dict.fromkeys([*FINISHED, "unfinished"], True) | {"waiting": False}


def test_the_status_of_a_node_keeps_its_keys(homes):
    before = printed("north-status")
    now = json.loads(in_process("node", "status", "--json", "--home", homes / "north", status=3).out)
    assert before.keys() <= now.keys()
    for key in ("hospital", "server", "certificate_expires", "requests", "excluded"):
        assert now[key] == before[key]
    assert list(map(kept, now["studies"], before["studies"])) == before["studies"]


def test_a_backup_unpacks_to_the_same_node(homes):
    with tarfile.open(RELEASE / "north-backup.tar.gz") as archive:
        archive.extractall(homes / "unpacked", filter="data")
    node, original = NodeHome(homes / "unpacked"), NodeHome(homes / "north")
    assert public_identity(node.identity) == public_identity(original.identity)
    assert node.patient_key() == original.patient_key()
    assert set(node.proposal_digests()) == set(original.proposal_digests())


def test_a_cache_keeps_its_features_but_not_an_excluded_patients(homes):
    def features(name):
        content = hashlib.sha256((RELEASE / "data/north/cells/images" / name).read_bytes()).hexdigest()
        return cache.get(f"{content} {owner_tag(f'/srv/example/data/north/cells/images/{name}')}")

    kind = f"{stored('north/node/backbones/*').name[:32]}-16"
    with closing(FeatureCache(homes / "north/node/cache", kind)) as cache:
        assert features("N1a.png").shape == (16,)
        assert features("N3a.png") is None


def test_the_check_of_a_dataset_keeps_its_keys():
    before = printed("data-check")
    now = json.loads(in_process("data", "check", RELEASE / "data/north/cells", "--json").out)
    assert kept(now, before) | {"notes": None} == before | {"notes": None}
