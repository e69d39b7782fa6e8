"""Multi-label studies."""

import csv
import io
import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from dicoms import write_dicom
from dopafed import load_model
from dopafed.simulation.setup import lay_out
from dopafed.simulation.shares import share_out
from dopafed_client.consent.approval import approve
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.node.join import join
from dopafed_common.data.categories import targets_of
from dopafed_common.data.listing import read_listing
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.errors import UserError
from dopafed_common.inference.prediction import write_predictions
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.model import weights_of
from dopafed_common.reports.summary import summary
from dopafed_common.stages.table import joined
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.table import FINDINGS
from dopafed_common.tasks.task import PRIOR
from dopafed_server.planning.own_images import OwnImages
from hand_made import (
    CNN,
    gradients_for,
    head,
    make_study,
    make_voting_study,
    random_cohort,
    random_network,
    scores_for,
    server_statistics,
    statistics_for,
    with_intruder,
)

pytestmark = pytest.mark.usefixtures("seeded_noise")

HEAD, SMALL = (model.model_copy(update={"multi_label": True}) for model in (head(40), CNN))


def vectors(contribution, query=b""):
    contribution.take_query(query)
    return np.concatenate(list(contribution.vectors(np.arange(contribution.size))))


def test_the_gradient_is_the_sigmoids_and_an_unknown_finding_has_none():
    cohort, network = random_cohort(HEAD, [1] * 20), random_network(HEAD)
    found = vectors(gradients_for(cohort, make_study(model=HEAD)[0].terms, Machine()), weights_of(network))
    for inputs, labels, row in zip(cohort.inputs, cohort.labels, found, strict=True):
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            network(inputs[None])[0], labels.float(), reduction="none"
        )
        (expected,) = torch.autograd.grad(losses[labels >= 0].sum(), network.linear.weight)
        assert np.allclose(row, expected.flatten(), atol=1e-6)
    assert not found.reshape(20, 3, -1)[cohort.labels.numpy() < 0].any()


@pytest.mark.parametrize("model", [HEAD, SMALL], ids=["head", "cnn"])
@pytest.mark.parametrize("value", [0.7, math.nan])
def test_one_patient_changes_no_other_patients_vector_in_any_stage(model, value):
    terms, cohort = make_study(model=model)[0].terms, random_cohort(model, [1, 5, 70, 1, 2] * 2)
    weights = weights_of(random_network(model))
    stages = [(partial(gradients_for, machine=Machine()), weights), (statistics_for, b"")]
    stages += [(scores_for, joined([weights]))] * (model is SMALL)
    for stage, query in stages:
        before, after = (vectors(stage(c, terms), query) for c in (cohort, with_intruder(cohort, value, 7, place=1)))
        assert np.array_equal(before, np.delete(after, 1, axis=0))


def test_the_counts_need_no_clipping_and_give_each_findings_share():
    terms, cohort = make_study(model=SMALL, noise_multiplier=0.3)[0].terms, random_cohort(SMALL, [1] * 400)
    rows, counts = vectors(statistics_for(cohort, terms)), server_statistics(terms, {})
    assert np.linalg.norm(rows, axis=1).max() == pytest.approx(1)
    counts.absorb(1, rows.sum(axis=0))
    assert counts.patients() == pytest.approx(400)
    assert expit(counts.start().buffers[PRIOR]) == pytest.approx((cohort.labels == 1).double().mean(dim=0).numpy())


def test_private_and_plain_scores_agree_and_leave_out_what_is_unknown():
    random, names, guess = np.random.default_rng(0), list("abc"), np.array([0.5, 0.2, 0.05])
    layout = FINDINGS.metrics.layout(3, 1, {PRIOR: logit(guess)})
    truth = (random.random((1500, 3)) < guess).astype(int)
    probabilities = 1 / (1 + (1 / guess - 1) * np.exp(0.7 - 1.5 * truth - random.normal(size=truth.shape)))
    truth[:500, 1], probabilities[:500, 1] = -1, 0.99
    plain = FINDINGS.metrics.score(probabilities, truth.tolist(), names, "test")
    assert plain.auc_by_finding["b"] == roc_auc_score(truth[500:, 1], probabilities[500:, 1])
    rows = np.array(list(map(layout.row, probabilities, truth)))
    assert np.linalg.norm(rows, axis=1).max() == pytest.approx(1)
    private = layout.scores(rows.sum(axis=0), 1e-9, names).plainly()
    assert private.auc_by_finding == pytest.approx(plain.auc_by_finding, abs=0.02)
    assert private.recall == pytest.approx(plain.recall)
    assert (private.accuracy, private.balanced_accuracy) == pytest.approx((plain.accuracy, plain.balanced_accuracy))


def test_distillation_refuses_findings_before_anything_starts(tmp_path):
    (tmp_path / "1").touch()
    (tmp_path / "labels.csv").write_text("file,a,b\n1,1,1\n")
    with pytest.raises(UserError, match="a multi-label study cannot distil"):
        share_out(tmp_path, None, 3, "iid", {}, distill=True)
    with pytest.raises(UserError, match="a multi-label study cannot distil"):
        Terms.checked(dict(make_voting_study(10)[0].terms) | {"model": SMALL}, "The study")


def write_scans(folder, count, seed):
    """CT whose own window shows nothing. One finding is a brighter scan, and the other a striped one."""
    random, rows = np.random.default_rng(seed), [["Image Index", "Hell", "stripes"]]
    for number, (bright, striped) in enumerate(random.integers(2, size=(count, 2))):
        units = 150 * bright + 120 * striped * (np.arange(8) % 2 - 0.5) + random.normal(0, 5, (8, 8))
        tags = {"Modality": "CT", "RescaleIntercept": -1000, "RescaleSlope": 1, "WindowCenter": 2000, "WindowWidth": 10}
        write_dicom(folder / f"IM{number}", (units + 1000).astype(np.uint16), PatientID=f"{seed}-{number // 2}", **tags)
        rows.append([f"IM{number}", bright, -1 if number % 9 == 0 else striped])
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def test_hospitals_train_on_dicom_with_findings_aliases_and_one_window(site, tmp_path):
    reading, site.classes = ReadOptions(aliases={"-1": "ignore"}), ["bright", "stripes"]
    for seed, name in enumerate("abc"):
        site.nodes[name] = node = join(site.folder / name, site.server.invite(name, site.folder))
        listing = read_listing(write_scans(tmp_path / name, 90, seed), reading)
        add_dataset(node, "ct", listing, epsilon_cap=1e3, delta_cap=1e-4, unit=None, colluders=1, reading=reading)
    test = write_scans(tmp_path / "test", 40, 9)
    job = site.job(
        multi_label=True,
        model__ct_window={"centre": 60, "width": 400},
        privacy__epsilon=40.0,
        training__rounds=30,
        training__sampling_rate=1.0,
        evaluation__share=0.3,
        data__test=str(test),
        data__test_reading={"aliases": {"-1": "ignore", "hell": "bright"}},
    )
    for name, node in site.nodes.items():
        node.keep_proposal(job.study)
        approve(node, job.study.digest, None, aliases={"Hell": "bright"})
        site.connect(name)

    result = site.run(job)

    assert (job.study.terms.format, result.privacy.unit, result.multi_label) == (6, "patient", True)
    assert min(result.test.auc_by_finding.values()) > 0.9
    assert re.search(r"(?s)AUC, stripes .*held out.*AUC, stripes", summary(result))
    write_predictions(load_model(node.run_folder(job.study)), [test], output := io.StringIO())
    rows = list(csv.DictReader(output.getvalue().splitlines()))
    assert {row["label"] for row in rows} >= {"", "bright|stripes"}
    for row in rows:
        assert row["label"] == "|".join(name for name in site.classes if float(row[name]) >= 0.5)


def test_a_simulation_deals_out_findings_as_they_were(tmp_path):
    reading = ReadOptions(aliases={"-1": "ignore"})
    shared = share_out(write_scans(tmp_path / "ct", 40, 0), None, 3, "iid", {"model.name": "cnn"}, reading=reading)
    plan = lay_out(tmp_path / "run", shared, tmp_path, "cpu", "test").plan
    assert (plan.multi_label, plan.classes, plan.privacy.unit) == (True, ["Hell", "stripes"], "patient")
    assert OwnImages.of(plan).test_labels == targets_of(shared.listing.split("test"), plan.classes, None)
    for name, records in shared.shares.items():
        share = read_listing(
            tmp_path / "run" / "hospitals" / name / "share.csv", classes=plan.classes, multi_label=True
        )
        assert share.records == [type(r)(r.path, r.label, r.patient) for r in records]
