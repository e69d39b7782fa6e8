"""Scores on the hospitals' held-out patients, through a private sum."""

import math
import shutil
from contextlib import closing

import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian
from sklearn.metrics import confusion_matrix, roc_auc_score

from dopafed.simulation.demo import write_cells
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.vector_sources import vectors_of
from dopafed_client.catalogue.selection import select
from dopafed_client.catalogue.stored import read_catalogue
from dopafed_common.data.listing import read_listing
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.model import weights_of
from dopafed_common.privacy.integers import GRID
from dopafed_common.reports.folder import MODEL, STUDENT, closing_words, read_result
from dopafed_common.stages.table import joined
from dopafed_common.tasks.scores import HELD_OUT
from dopafed_common.tasks.table import SINGLE_LABEL
from hand_made import (
    CNN,
    Constant,
    make_hospitals,
    make_study,
    random_cohort,
    random_network,
    roster_of,
    scores_for,
    summed,
    take_noise_out,
    with_intruder,
)
from unpaced import prepare_unpaced

pytestmark = pytest.mark.usefixtures("seeded_noise")

EVALUATED = {"evaluation__share": 0.1, "training__rounds": 3, "training__sampling_rate": 1.0}


@pytest.mark.parametrize("value", [0.7, 1e30, math.nan])
@pytest.mark.usefixtures("all_threads")
def test_one_patient_adds_one_vector_of_length_at_most_one_and_changes_no_other(value):
    terms, cohort = make_study()[0].terms, random_cohort(CNN, [1, 5, 2, 1])

    def vectors(cohort):
        scores = scores_for(cohort, terms)
        scores.take_query(joined([weights_of(random_network(CNN))]))
        return np.concatenate(list(scores.vectors(np.arange(scores.size))))

    before, after = vectors(cohort), vectors(with_intruder(cohort, value, 3, place=1))
    assert np.array_equal(np.delete(after, 1, axis=0), before)
    lengths = np.linalg.norm(after, axis=1)
    assert lengths.max() == lengths[0] == pytest.approx(1)


def test_an_image_on_which_a_classifier_fails_counts_as_zero(monkeypatch, caplog):
    classify = Classifier.classify
    monkeypatch.setattr(Classifier, "classify", lambda self, inputs: classify(self, inputs + 0 * int(inputs.max())))
    scores = scores_for(with_intruder(random_cohort(CNN, [1, 1]), math.nan, 1, place=1), make_study()[0].terms)
    scores.take_query(joined([weights_of(random_network(CNN))]))
    assert np.linalg.norm(np.concatenate(list(vectors_of(scores, np.arange(3)))), axis=1) == pytest.approx([1, 1])
    assert "counts as zero" in caplog.text


@pytest.mark.parametrize(
    "query", [b"", b"short", joined([b"no weights"]), joined([b"", b"no edges"]), joined([b""] * 3)]
)
def test_a_query_that_is_not_the_studys_classifiers_is_refused(query):
    with pytest.raises((UserError, ValueError)):
        scores_for(random_cohort(CNN, [1]), make_study()[0].terms).take_query(query)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_scores_are_sklearns_and_the_margins_cover_the_noise_19_times_in_20(classes):
    random, layout, names = np.random.default_rng(0), SINGLE_LABEL.metrics.layout(classes, 1), list("abcd"[:classes])
    labels = random.choice(classes, 1200, p=np.arange(2, classes + 2) / np.arange(2, classes + 2).sum())
    odds = np.exp(np.eye(classes)[labels] + random.normal(size=(1200, classes)))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    total = sum(map(layout.row, probabilities, labels))

    exact = layout.scores(total, 1e-9, names)
    assert exact.confusion == confusion_matrix(labels, probabilities.argmax(axis=1)).tolist()
    areas = [roc_auc_score(labels == label, probabilities[:, label]) for label in range(classes)]
    assert exact.auc.value == pytest.approx(np.mean(areas), abs=0.012)

    noisy = [layout.scores(random.normal(total, 2), 2, names) for _ in range(1500)]
    for name in ("accuracy", "balanced_accuracy", "auc"):
        truth, estimates = getattr(exact, name).value, [getattr(scores, name) for scores in noisy]
        assert np.mean([abs(e.value - truth) <= e.margin for e in estimates]) == pytest.approx(0.95, abs=0.02)
    drowned = layout.scores(random.normal(total, 500), 500, names)
    assert (drowned.accuracy, drowned.auc, drowned.plainly()) == (None, None, None)


def test_a_keyed_hash_holds_out_whole_patients_whoever_else_is_there(site, cells):
    site.enrol("abc", cells)
    terms, node = site.study(**EVALUATED).terms, site.nodes["a"]
    with closing(node.ledger()) as ledger:
        images, version = read_catalogue(node, ledger, "data"), ledger.caps().versions["data"]

    def held_out(records, key):
        files = select(records, set(), version.layout, version.reading, terms, key).files
        assert len({(file.patient, file.held_out) for file in files}) == len(records) / 2
        return {file.patient for file in files if file.held_out}

    chosen = held_out(images, b"one")
    assert 15 < len(chosen) < 45
    assert held_out(images[100:], b"one") == {patient for patient in chosen if patient >= "synthetic-0050"}
    assert held_out(images, b"two") != chosen


def test_without_noise_the_scores_are_those_of_each_hospitals_test_split(site, cells, tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    data = shutil.copytree(cells, tmp_path / "data")
    header, *rows = (data / "labels.csv").read_text().splitlines()
    rows = [f"{row},{'test' if number < 80 else 'val' if number < 100 else 'train'}" for number, row in enumerate(rows)]
    (data / "labels.csv").write_text("\n".join([f"{header},split", *rows]))
    site.enrol("abc", data)
    pool = write_cells(tmp_path / "public", 40, 1, seed=5) / "images"
    both = {"distillation__share": 0.5, "distillation__epochs": 2, "data__public": str(pool)}
    job = site.job(**EVALUATED | both | {"privacy__epsilon": 10.0, "evaluation__share": 0.5})
    site.approve(job.study)
    for name in "abc":
        site.connect(name)
    result = site.run(job)

    records = read_listing(data).split("test")
    labels = [result.classes.index(record.label) for record in records]
    for name, found in ((MODEL, result), (STUDENT, result.student)):
        guesses = Classifier.open(job.folder / name).predict([record.path for record in records]).argmax(axis=1)
        assert found.evaluation.confusion == (confusion_matrix(labels, guesses) * 3 / 2).tolist()
        assert (found.test.source, found.test.patients, found.test.images) == (HELD_OUT, pytest.approx(120), None)
        assert found.test.accuracy == pytest.approx(np.mean(guesses == labels))
    assert closing_words(job.folder).count("about 120 patients held out") == 2
    assert read_result(site.nodes["b"].run_folder(job.study)) == result

    squares = {stage.name: stage.rounds / stage.noise_multiplier**2 for stage in job.study.terms.stages}
    assert squares.pop("evaluation") / sum(squares.values()) == pytest.approx(0.5, rel=0.01)
    assert 9.9 < get_epsilon_gaussian(sum(squares.values()) ** -0.5, 1e-5) <= result.privacy.epsilon <= 10


def test_held_out_patients_train_nothing(site, cells):
    site.enrol("abc", cells)
    site.approve(study := site.study(**EVALUATED))
    node = site.nodes["a"]
    files = node.file_list(node.ledger().accounts()[study.digest].approval)
    sources = prepare_unpaced(files, [], study.terms, b"", Machine(), silent)
    held_out = len({file.patient for file in files.files if file.held_out})
    sizes = {name: contribution.size for name, contribution in sources.items()}
    assert sizes == {"statistics": 150 - held_out, "training": 150 - held_out, "evaluation": held_out}
    assert held_out


@pytest.mark.parametrize("unit", ["patient", "image"])
def test_one_image_more_or_less_changes_only_one_side_whatever_the_list_of_files_says(unit):
    marks = [("a", False), ("b", False), ("a", True), ("c", True), ("a", False), ("c", True), ("d", True), ("d", False)]
    files = [
        ApprovedFile(path=str(place), sha256="0" * 64, label=0, patient=patient, held_out=held_out)
        for place, (patient, held_out) in enumerate(marks)
    ]

    def sides(files):
        return [FileList(files=files).part(unit, held_out=side).files for side in (False, True)]

    for gone in files:
        without = sides([file for file in files if file is not gone])
        assert sum(before != after for before, after in zip(sides(files), without, strict=True)) <= 1
    training, held_out = ({file.patient if unit == "patient" else file.path for file in side} for side in sides(files))
    assert training
    assert held_out
    assert not training & held_out


@pytest.mark.parametrize("name", ["voting", "evaluation"])
def test_votes_and_scores_leave_clipped_noised_and_masked(site, cells, tmp_path, name):
    site.enrol("abc", cells)
    study = site.study(
        **EVALUATED, distillation__share=0.5, distillation__images=30, data__public=str(cells / "images")
    )
    hospitals = make_hospitals(tmp_path, study, {key: node.identity for key, node in site.nodes.items()})
    stage, roster = study.terms.stage(name), roster_of(hospitals)
    for hospital in hospitals:
        hospital.sources[name] = Constant(np.full((1, stage.dimension), 1e4))
    replies = [[hospital.answer(roster, number, stage=name) for hospital in hospitals] for number in (1, 2, 3)]

    assert np.median(np.abs(np.array(replies).view(np.int64).astype(float))) > 2**60
    totals = np.array([summed(one).view(np.int64) for one in replies]) / GRID
    assert totals.std() == pytest.approx(stage.noise_multiplier * math.sqrt(3 / 2), rel=0.3)
    assert abs(totals.mean()) < stage.noise_multiplier
