"""The voting stage over the real transport."""

import logging
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dicoms import write_dicom
from dopafed import load_image
from dopafed.simulation.demo import write_cells
from dopafed_client.consent.approval import withdraw
from dopafed_client.consent.review import review
from dopafed_client.home.pool import PoolFolder
from dopafed_common.data.files import content_hash
from dopafed_common.data.images import decode
from dopafed_common.display import silent
from dopafed_common.errors import RunError
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.folder import MODEL, STUDENT, VOTES, read_products, read_result
from dopafed_common.reports.result import NoisyVotes
from dopafed_common.stages.design import PoolPin, pool_hash
from dopafed_common.wire.messages import OFFER, POOL, PoolPart, Refusal, Refused, unpack
from dopafed_server.stages.conclusion import distil, give_domains
from local_site import ask, cut_short, faulty, key_of, open_site, story

pytestmark = pytest.mark.usefixtures("seeded_noise")

BOTH = {"distillation__share": 0.5, "training__rounds": 1, "training__sampling_rate": 1.0}


@pytest.fixture
def pool(tmp_path):
    return write_cells(tmp_path / "public", 40, 1, seed=5) / "images"


def prepare(site, data, pool, names="abc", faults=None, approved=True, **changes):
    site.enrol(names, data)
    job = site.job(**{"data__public": str(pool), "distillation__epochs": 2} | changes)
    if approved:
        site.approve(job.study)
    for name in names:
        site.connect(name, faulty((faults or {}).get(name)))
    return job


def test_a_hospital_lost_during_voting_does_not_lose_the_stage(site, cells, tmp_path, monkeypatch):
    pool = write_cells(tmp_path / "public", 150, 1, seed=5) / "images"
    monkeypatch.setattr("dopafed_server.rounds.delays._FIRST_BACKOFF", 600)
    monkeypatch.setattr("dopafed_server.planning.own_images._PART", 20_000)
    settings = {"model__image_size": 32, "privacy__epsilon": 10.0, "distillation__epochs": 40}
    job = prepare(site, cells, pool, "abcd", {"b": cut_short(("voting", 2))}, data__test=str(cells), **settings)
    assert len(job.distilling.pool.part(0)) < 75
    result = site.run(job)
    assert story(result) == [("v", 1, 1, "abcd", False), ("v", 2, 2, "abcd", True), ("v", 3, 5, "acd", False)]
    assert result.student.test.auc > 0.8
    node = site.nodes["a"]
    assert node.ledger().accounts()[job.study.digest].releases == 5
    assert node.ledger().caps().own_spending("data")[0] == pytest.approx(result.privacy.epsilon)
    assert read_result(node.run_folder(job.study)) == result
    assert read_products(node.run_folder(job.study)) == {STUDENT: (job.folder / STUDENT).read_bytes()}
    assert not node.pool_folder(job.study.digest).exists()


def test_the_student_depends_on_private_data_only_through_the_noisy_totals(site, few_cells, pool, tmp_path):
    job = prepare(site, few_cells, pool)
    site.run(job)
    votes = NoisyVotes.open(job.folder / VOTES)

    with open_site(tmp_path / "elsewhere") as other:
        other.enrol("xyz", write_cells(tmp_path / "other-patients", 4, 2, seed=7))
        unrun = other.job(data__public=str(pool), distillation__epochs=2)

    def student_from(totals):
        student, _ = distil(unrun, totals, None, silent)
        give_domains(unrun, {STUDENT: student}, None)
        return student.encoded()

    assert student_from(votes) == (job.folder / STUDENT).read_bytes()
    swapped = replace(votes, totals=votes.totals[:, ::-1])
    assert student_from(swapped) != (job.folder / STUDENT).read_bytes()


def test_a_study_that_only_distils_can_balance_its_student(site, few_cells, pool):
    job = prepare(site, few_cells, pool, training__balance="thresholds", distillation__rounds=1)
    assert story(site.run(job)) == [("v", 1, 1, "abc", False)]
    assert Classifier.open(site.nodes["a"].run_folder(job.study) / STUDENT).spec.balanced


def test_the_public_images_labels_and_names_reach_nothing(site, few_cells, pool):
    site.enrol("abc", few_cells)
    plain = site.job(data__public=str(pool), distillation__epochs=2)
    for number, image in enumerate(sorted(pool.iterdir())):
        (folder := pool.parent / "sorted" / ("clear", "infected")[number % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder / f"{99 - number}.png")
    labelled = site.job(data__public=str(pool.parent / "sorted"), distillation__epochs=2)
    assert labelled.study.terms.distillation == plain.study.terms.distillation
    votes = NoisyVotes(plain.distilling.inputs.pool[:, :2, 16, 16].astype(float), 0.01)
    assert distil(labelled, votes, None, silent)[0].encoded() == distil(plain, votes, None, silent)[0].encoded()


def test_a_hospitals_own_images_in_the_pool_are_logged_there_and_the_server_sees_no_difference(
    site, cells, pool, tmp_path, tiny_backbone, caplog
):
    data = shutil.copytree(cells, tmp_path / "data")
    first, second = sorted(pool.iterdir())[:2]
    shutil.copy(first, data / "images" / "synthetic-0000-0.png")
    Image.open(second).save(data / "images" / "synthetic-0001-0.png", "BMP")
    site.enrol("a", data)
    job = prepare(site, cells, pool, "bc", model__name=str(tiny_backbone), model__image_size=32)
    site.connect("a")
    seen, deliver = {name: set() for name in "abc"}, site.grid.deliver

    machine, caches = site.nodes["a"].machine("cpu"), []

    def cached(folder):
        with closing(sqlite3.connect(next(folder.glob("*.sqlite")))) as database:
            return {
                key[:64] for (key,) in database.execute("SELECT key FROM features") if key[:5] not in ("blank", "note:")
            }

    def watch(link, reply):
        kind = reply.metadata.message_type
        if (link.hospital, kind) == ("a", "train.round") and not caches:  # They are deleted when the study closes.
            caches.extend(map(cached, (machine.public_cache, machine.cache)))
        seen[link.hospital].add(reply.error.code if reply.has_error() else (kind, *map(len, unpack(reply.content))))
        deliver(link, reply)

    site.grid.deliver = watch
    with caplog.at_level(logging.WARNING):
        assert site.run(job).rounds.lost == 0
    (warning,) = caplog.records
    assert warning.name.startswith("dopafed_client")
    assert "include 2 of this hospital's own" in warning.message
    assert str(data) in warning.message
    assert seen["a"] == seen["b"] == seen["c"]

    assert caches == [set(job.distilling.pool.hashes), set(map(content_hash, (data / "images").iterdir()))]


def send(site, job, files, first=0):
    part = PoolPart(digest=job.study.digest, first=first, sizes=[len(file) for file in files])
    return ask(site, "a", POOL, part, b"".join(files))


def test_a_hospital_takes_only_the_pinned_images_of_an_approved_study(site, few_cells, pool):
    job = prepare(site, few_cells, pool, approved=False)
    files, folder = job.distilling.pool.part(0), site.nodes["a"].pool_folder(job.study.digest)

    def offer():
        return ask(site, "a", OFFER, payload=job.study.document)

    assert (offer(), send(site, job, files)) == (Refusal.UNREAD, Refusal.NOT_APPROVED)
    assert "Public images: 40 " in review(site.nodes["a"])
    site.approve(job.study)
    assert offer() == Refusal.NEEDS_PUBLIC_IMAGES
    assert send(site, job, [*files[:-1], files[-1] + b"more"]) == send(site, job, [b"x"] * 41) == Refusal.MALFORMED
    assert not folder.exists()

    for wrong in (files[::-1], [*files[:-1], bytes(len(files[-1]))]):
        assert send(site, job, wrong)[0] == '{"images":40}'
        assert offer() == Refusal.NEEDS_PUBLIC_IMAGES
    assert send(site, job, files[:15])[0] == send(site, job, files[20:], first=20)[0] == '{"images":15}'
    assert offer() == Refusal.NEEDS_PUBLIC_IMAGES
    send(site, job, files[15:], first=15)
    assert key_of(site, "a", job.study).hospital == "a"
    withdraw(site.nodes["a"], job.study.digest)
    assert not folder.exists()


def test_a_public_image_that_changes_at_the_server_stops_it_before_anything_is_spent(site, few_cells, pool):
    job = prepare(site, few_cells, pool)
    next(pool.iterdir()).write_bytes(b"other")
    with pytest.raises(RunError, match="has changed"):
        site.run(job)
    assert site.nodes["a"].ledger().accounts()[job.study.digest].releases == 0


def rubbish(*rounds):
    return {"a": lambda stage, number, reply: os.urandom(len(reply)) if (stage, number) in rounds else reply}


@pytest.mark.parametrize(("lost", "kept"), [("voting", {MODEL}), ("training", {STUDENT, VOTES})])
def test_a_study_that_does_both_keeps_one_when_the_other_is_lost(site, few_cells, pool, lost, kept, caplog):
    job = prepare(site, few_cells, pool, faults=rubbish((lost, 1)), distillation__rounds=1, **BOTH)
    site.run(job)
    assert set(read_products(job.folder)) == kept
    assert set(read_products(site.nodes["b"].run_folder(job.study))) == kept - {VOTES}
    assert f"No round of {lost} is complete" in caplog.text


def test_there_is_no_student_without_a_complete_round_of_voting(site, few_cells, pool):
    with pytest.raises(RunError, match="no student"):
        site.run(prepare(site, few_cells, pool, faults=rubbish(("voting", 1)), distillation__rounds=1))


def test_a_paused_vote_resumes_with_the_sums_that_it_had(site, cells, pool):
    job = prepare(site, cells, pool, faults=rubbish(*(("voting", n) for n in (2, 3, 4, 5))), privacy__epsilon=10.0)
    with pytest.raises(RunError, match="paused"):
        site.run(job)
    assert site.run(job).rounds.done == 1
    assert NoisyVotes.open(job.folder / VOTES).totals.mean() > 50


@pytest.mark.parametrize("network", ["cnn", "gat"])
def test_the_papers_teachers_vote_beside_a_trained_model(site, few_cells, pool, network):
    names = {"distillation__teacher": network, "distillation__student": network, "distillation__image_size": 16}
    job = prepare(site, few_cells, pool, distillation__teacher_epochs=1, distillation__labels="hard", **names, **BOTH)
    result = site.run(job)
    assert (job.study.terms.distillation.teachers.count, result.student.network) == (1, network)
    assert (result.rounds.done, result.rounds.lost) == (9, 0)
    assert set(read_products(site.nodes["c"].run_folder(job.study))) == {MODEL, STUDENT}


def test_public_dicom_reaches_hospitals_as_png_in_the_studys_window_and_never_as_dicom(site, few_cells, tmp_path):
    for number in range(10):
        units = np.random.default_rng(number).integers(-500, 500, (8, 8), dtype=np.int16)
        write_dicom(tmp_path / "ct" / str(number), units, Modality="CT", RescaleIntercept=0, PatientName="SECRET")
    site.enrol("abc", few_cells)
    job = site.job(
        data__public=str(tmp_path / "ct"), distillation__epochs=2, model__ct_window={"centre": 0, "width": 99}
    )
    pool = job.distilling.pool
    for place, content in zip(pool.places, pool.part(0), strict=True):
        assert content.startswith(b"\x89PNG")
        assert b"SECRET" not in content
        expected = load_image(tmp_path / "ct" / str(place), ct_window=(0, 99))
        assert np.abs(decode(content, "").pixels - expected).max() < 1e-4
    originals = [(tmp_path / "ct" / str(place)).read_bytes() for place in pool.places]
    pin = PoolPin(images=10, size=sum(map(len, originals)), sha256=pool_hash(pool.originals))
    (kept := PoolFolder(tmp_path / "kept", pin)).add(0, list(map(len, originals)), b"".join(originals))
    with pytest.raises(Refused, match="malformed"):
        kept.verified()
