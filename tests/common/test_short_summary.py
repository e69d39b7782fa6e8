"""The lines that a command ends on, and what a choice between two classes shows."""

import html
import re
from pathlib import Path

import numpy as np
import pytest

from dopafed_common.reports.adaptation import HospitalScores, OwnModels
from dopafed_common.reports.folder import read_own_models, read_result, report_of
from dopafed_common.reports.scores import panels
from dopafed_common.reports.summary import short_summary
from released_homes import RELEASES

RUNS = RELEASES / "5f25108/hub/server/runs"
SIMULATED = RELEASES / "5f25108/simulated"
REPORT = Path("run/report.html")


@pytest.mark.parametrize(
    "run",
    [SIMULATED, *(RUNS / name for name in ("distilled", "subgroups", "regression", "segmentation"))],
    ids=lambda run: run.name,
)
def test_every_task_ends_on_a_few_lines_with_one_epsilon_and_the_report_has_the_rest(run):
    result = read_result(run)
    text, page = short_summary(result, read_own_models(run), REPORT), html.unescape(report_of(run))
    assert len([line for line in text.splitlines() if line]) <= 16
    assert re.findall(r"ε = ([\d.]+)", text) == [f"{result.privacy.epsilon:.3f}"]
    assert f"Privacy by {result.privacy.unit}, at δ = 1e-05" in text
    assert all(words in text for words in ("Not covered", "oining paid", f"The report is {REPORT}"))
    assert ("simulated hospitals" in text) == ("was simulated" in page) == (run == SIMULATED)
    for words in ("breaks the masks", *(["Operating points", "Calibration"] if result.test.clinical else [])):
        assert (words in text, words in page) == (False, True)


def test_every_condition_on_epsilon_stays():
    result = read_result(SIMULATED)
    weaker = {"unit": "image", "colluders": 0, "start_from": "0" * 64, "trusts_superlink": True}
    text = short_summary(result.model_copy(update={"privacy": result.privacy.model_copy(update=weaker)}), None, REPORT)
    for words in ("protected less", "does not hold against a hospital", "holds an earlier one", "SuperLink"):
        assert words in text


@pytest.mark.parametrize(("measure", "winners"), [("accuracy", 2), ("mae", 1)])
def test_joining_paid_where_the_adapted_model_is_strictly_better(measure, winners):
    adapted = {"a": 0.6, "b": 0.7, "c": 0.5, "d": 0.4}
    hospitals = {name: HospitalScores(images=9, alone=0.5, shared=0.9, adapted=one) for name, one in adapted.items()}
    text = short_summary(read_result(SIMULATED), OwnModels(measure=measure, scored_on="x", hospitals=hospitals), REPORT)
    assert f"Joining paid at {winners} of 4 hospitals" in text
    assert "not private" in text


def test_a_headline_that_hides_a_weak_model_gets_a_warning():
    result = read_result(SIMULATED)
    first, second = result.classes

    def ending(auc_interval, recall):
        changes = {"intervals": {"auc": auc_interval}, "recall": {first: 0.9, second: recall}, "recall_interval": None}
        return short_summary(result.model_copy(update={"test": result.test.model_copy(update=changes)}), None, REPORT)

    assert "Warning" not in ending([0.6, 0.9], 0.8)
    assert "AUC is not clearly better than that of a guess" in ending([0.45, 0.9], 0.8)
    assert f"recall is only 10.0% for {second}" in ending([0.6, 0.9], 0.1)


def renamed(scores, names):
    keys = "recall", "roc", "clinical"
    return scores.model_copy(
        update={key: dict(zip(names, getattr(scores, key).values(), strict=False)) for key in keys}
    )


@pytest.mark.parametrize(
    ("names", "shown"),
    [(["benign", "malignant"], 1), (["abnormal", "normal"], 0), (["a", "b"], 1), (["TB", "no_TB"], 0)],
)
def test_two_classes_show_the_rows_and_curves_of_the_positive_one(names, shown):
    result = read_result(SIMULATED)
    for panel in panels(renamed(result.test, names), renamed(result.evaluation, names), "patient", ""):
        assert [row[0] for row in panel.tables["Operating points"][1:]] == [names[shown]] * 2
        assert [row[0] for row in panel.tables["Calibration"][1:]] == [names[shown]]
        assert [[line.name for line in chart.lines[:-1]] for chart in panel.charts] == [[names[shown]]] * 2
        assert [recall.name for recall in panel.recalls] == names


def test_a_curve_that_is_mirrored_from_the_other_class_is_its_own():
    test = renamed(read_result(SIMULATED).test, ["a", "b"])
    (panel,) = panels(test.model_copy(update={"roc": {"a": [[0, 0], [0.1, 0.7], [1, 1]]}}), None, "patient", "")
    np.testing.assert_allclose(panel.charts[0].lines[0].points, [[0, 0], [0.3, 0.9], [1, 1]])


def test_both_classes_are_shown_if_a_prevalence_was_asked_for():
    test = renamed(read_result(SIMULATED).test, ["a", "b"])
    clinical = {name: own.model_copy(update={"prevalence": 0.1}) for name, own in test.clinical.items()}
    (panel,) = panels(test.model_copy(update={"clinical": clinical}), None, "patient", "")
    assert [row[0] for row in panel.tables["Operating points"][1:]] == ["a", "a", "b", "b"]
