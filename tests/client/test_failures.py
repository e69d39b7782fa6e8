"""A patient who fails, a round that fails, data that is absent, and a damaged feature cache."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.entries import Closing, Release
from dopafed_client.boundary.faults import DataAbsent
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.vector_sources import PatientSource
from dopafed_common.data.files import content_hash
from dopafed_common.display import silent
from dopafed_common.inputs.backbones.embedding import Backbone
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.model import weights_of
from dopafed_common.models.spec import HeadSpec
from dopafed_common.wire.messages import Refused
from hand_made import (
    CNN,
    approval_of,
    head,
    make_hospitals,
    make_study,
    new_ledger,
    random_cohort,
    random_network,
    roster_of,
    run_round,
    take_noise_out,
)
from unpaced import prepare_unpaced


@pytest.mark.parametrize("model", [CNN, head()], ids=["cnn", "head"])
@pytest.mark.parametrize("stage", ["statistics", "training"])
def test_a_patient_who_fails_gives_zeros_and_so_many_patients_at_once_fail_nobody(model, stage, tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    cohort, query = random_cohort(model, [2] * 200), weights_of(random_network(model)) if stage == "training" else b""

    def total(cohort):
        study, identities = make_study(model=model)
        return run_round(make_hospitals(tmp_path, study, identities, [cohort] * 3), 1, query, stage)

    without, means = total(cohort.only(set(range(400)) - {300, 301})), Cohort.means

    def short_of_memory(self, chosen, rows_of, at_once):
        def fussy(places):
            if 300 in places or (len(places) > 2 and 390 in places):
                raise MemoryError
            return rows_of(places)

        return means(self, chosen, fussy, 32)

    def one_by_one(self, place, example=PatientSource._example):
        if place == 301:
            raise MemoryError
        return example(self, place)

    monkeypatch.setattr(Cohort, "means", short_of_memory)
    monkeypatch.setattr(PatientSource, "_example", one_by_one)
    assert np.abs(total(cohort) - without).max() <= 3


@pytest.mark.parametrize("model", [CNN, head()], ids=["cnn", "head"])
def test_a_failure_in_the_middle_of_a_batch_leaves_nothing_behind(model, tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    study, identities = make_study(model=model)
    hospitals = make_hospitals(tmp_path, study, identities, [random_cohort(model, [1] * 12)] * 3)
    query, backward = weights_of(random_network(model)), torch.Tensor.backward
    expected = run_round(hospitals, 1, query)

    def failing_once(*arguments, **options):
        monkeypatch.setattr(torch.Tensor, "backward", backward)
        raise MemoryError

    monkeypatch.setattr(torch.Tensor, "backward", failing_once)
    for number in (2, 3):
        assert np.abs(run_round(hospitals, number, query) - expected).max() <= 1
    assert torch.Tensor.backward is backward


def test_withdrawing_from_one_study_loses_no_round_of_another(tmp_path):
    ledger, (running, other) = new_ledger(tmp_path / "ledger"), (make_study()[0] for _ in range(2))
    for study in (running, other):
        ledger.record(approval_of(study))
    ledger.begin_round(running.digest, "training", 1)
    ledger.record(Closing(digest=other.digest, reason="withdrawn"))
    ledger.record(Release(digest=running.digest, stage="training", round=1, hospitals=3, sha256="0" * 64))
    assert (ledger.accounts()[running.digest].releases, ledger.accounts()[running.digest].failures) == (1, 0)


def test_a_round_that_fails_is_spent_and_charged(tmp_path, monkeypatch):
    study, identities = make_study()
    hospitals = make_hospitals(tmp_path, study, identities)
    hospital, roster = hospitals[0], roster_of(hospitals)
    with monkeypatch.context() as patch:
        patch.setattr("dopafed_client.boundary.release.clipped_sum", lambda *_: np.zeros(2**60, np.uint8))
        with pytest.raises(MemoryError):
            hospital.answer(roster, 1, stage="statistics")
    assert hospital.ledger.accounts()[study.digest].failures == 1
    with pytest.raises(Refused, match="round not open"):
        hospital.answer(roster, 1, stage="statistics")
    hospital.ledger.record(Closing(digest=study.digest, reason="finished"))
    assert hospital.ledger.accounts()[study.digest].is_charged


@pytest.mark.parametrize("then", ["asked again", "closed"])
def test_so_is_one_in_which_the_node_is_killed(then, tmp_path):
    study, identities = make_study()
    hospitals = make_hospitals(tmp_path, study, identities)
    path = tmp_path / f"{study.digest[:8]}-h0.sqlite"
    program = (
        "import os, sys, pathlib; from dopafed_client.boundary.ledger import Ledger;"
        "Ledger(pathlib.Path(sys.argv[1])).begin_round(sys.argv[2], 'statistics', 1); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, path, study.digest]).returncode == -9
    if then == "closed":
        hospitals[0].ledger.record(Closing(digest=study.digest, reason="withdrawn"))
    else:
        with pytest.raises(Refused, match="round not open"):
            hospitals[0].answer(roster_of(hospitals), 1, stage="statistics")
        hospitals[0].answer(roster_of(hospitals), 2, stage="statistics")
    account = Ledger(path).accounts()[study.digest]
    assert (account.failures, account.is_charged) == (1, True)


def test_a_round_is_begun_before_any_patient_is_read_and_a_refused_one_is_not(tmp_path):
    study, identities = make_study()
    hospitals = make_hospitals(tmp_path, study, identities)
    hospital, roster = hospitals[0], roster_of(hospitals)
    with pytest.raises(Refused, match="malformed"):
        hospital.answer(roster, 1, b"not weights")

    def killed(chosen):
        raise SystemExit  # No handler in the node sees this.

    hospital.sources["statistics"].vectors = killed
    with pytest.raises(SystemExit):
        hospital.answer(roster, 1, stage="statistics")
    hospital.ledger.record_failure()
    assert [(entry.stage, entry.round) for _, entry in hospital.ledger.entries()[3:]] == [("statistics", 1)]


@pytest.fixture
def approved(site, cells, tmp_path):
    """The data's folder, and a function that prepares the study on it."""
    site.enrol("abc", data := shutil.copytree(cells, tmp_path / "data"))
    site.approve(study := site.study(evaluation__share=0.1))
    node = site.nodes["a"]
    with closing(node.ledger()) as ledger:
        files = node.file_list(ledger.accounts()[study.digest].approval)
    return data, lambda progress=silent: prepare_unpaced(
        files, [], study.terms, node.patient_key(), Machine(), progress
    )


def test_only_a_dataset_that_is_absent_as_a_whole_stops_the_preparation(approved, tmp_path):
    data, prepared = approved

    def unmount(job, done, total):
        if done == 1 and data.exists():
            data.rename(tmp_path / "away")

    for progress in (unmount, silent):
        with pytest.raises(DataAbsent, match="Mount or restore"):
            prepared(progress)
    (tmp_path / "away").rename(data)
    assert prepared()["training"].size > 100

    *others, _ = sorted((data / "images").iterdir())
    for path in others:
        path.write_bytes(b"")
    assert sum(prepared()[stage].size for stage in ("training", "evaluation")) == 1


def test_a_backbone_that_fails_on_every_image_is_not_absent_data(site, cells, tiny_backbone, monkeypatch):
    site.enrol("abc", cells)
    site.approve(study := site.study(model__name=str(tiny_backbone), model__image_size=32))
    node, embed = site.nodes["a"], Backbone.embed
    monkeypatch.setattr(Backbone, "embed", lambda self, pixels, *_: 1 / 0 if pixels.any() else embed(self, pixels))
    with closing(node.ledger()) as ledger:
        files = node.file_list(ledger.accounts()[study.digest].approval)
    assert prepare_unpaced(files, [], study.terms, node.patient_key(), Machine(), silent)["training"].size == 0


@pytest.fixture
def reading(tiny_backbone, cells, tmp_path):
    """Gives the features of some images through a cache."""
    spec = HeadSpec(image_size=32, backbone=find_backbone(str(tiny_backbone)).pin, features=48, components=0, bias=0.2)
    reader, some = InputReader(spec.input, Machine(tmp_path / "cache")), sorted((cells / "images").iterdir())[:40]
    return lambda paths=some: reader.read(paths, private=True)


def test_damage_anywhere_in_the_cache_changes_no_feature(reading, tmp_path):
    expected, random = reading(), np.random.default_rng(0)
    (path,) = (tmp_path / "cache").glob("*.sqlite")
    whole = path.read_bytes()
    pages = [whole[:start] + bytes(4096) + whole[start + 4096 :] for start in range(0, len(whole), 4096)]
    places = [whole.index(expected[3].tobytes()) + 7, 16, 44, 4096 - 60, *random.integers(len(whole), size=30)]
    bits = [whole[:place] + bytes([whole[place] ^ 64]) + whole[place + 1 :] for place in places]
    for damaged in (*pages, *bits, whole[:5000]):
        path.write_bytes(damaged)
        assert np.array_equal(reading(), expected)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT count(*) FROM features").fetchone()[0] >= 40


def test_the_caches_of_earlier_releases_are_deleted(reading, tmp_path):
    (earlier := tmp_path / "cache" / "features-2-any.sqlite").write_bytes(b"Features that came from batches.")
    reading()
    assert not earlier.exists()


def test_a_patient_never_gets_the_cache_entry_of_another_patients_copy(reading, cells, tmp_path, monkeypatch):
    first = next((cells / "images").iterdir())
    second, expected = shutil.copy(first, tmp_path / "copy.png"), reading([first])
    embed = Backbone.embed
    monkeypatch.setattr(Backbone, "embed", lambda *given: embed(*given) + 2**-20)  # Another device.
    assert np.array_equal(reading([first, second]), [expected[0], expected[0] + 2**-20])


def test_a_hospital_reads_its_patients_with_entries_of_their_own(tiny_backbone, cells, tmp_path):
    first = next((cells / "images").iterdir())
    paths = [first, shutil.copy(first, tmp_path / "copy.png")]
    files = [ApprovedFile(path=str(path), sha256=content_hash(path), label=0, patient=path.name) for path in paths]
    spec = HeadSpec(image_size=32, backbone=find_backbone(str(tiny_backbone)).pin, features=48, components=0, bias=0.2)
    prepare_unpaced(
        FileList(files=files), [], make_study(model=spec)[0].terms, b"", Machine(tmp_path / "cache"), silent
    )
    with closing(sqlite3.connect(next((tmp_path / "cache").glob("*.sqlite")))) as cache:
        assert cache.execute("SELECT count(*) FROM features WHERE key != 'blank'").fetchone() == (2,)
