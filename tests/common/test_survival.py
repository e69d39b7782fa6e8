"""Times to an event: how they are read, their exact and their private scores, and a survey's curves."""

import datetime

import numpy as np
import openpyxl
import pytest
from sksurv import metrics as theirs
from sksurv.compare import compare_survival
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

from dopafed_common.data.example_types import ANY
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.errors import UserError
from dopafed_common.tasks.survival.curves import KaplanMeier, log_rank
from dopafed_common.tasks.survival.follow_up import survival_of
from dopafed_common.tasks.table import NamesTask, named_task
from lone_node import write_table
from survival import FOLLOW_UP, TASK, cohort, life_table_of, private_scores

IN_DAYS = NamesTask(task="survival", spans=[100.0, 1000.0], measured_in="days").task


def listed(folder, header, *rows, task=IN_DAYS, **reading):
    write_table(folder, *([f"p{n}", *row.split(";")] for n, row in enumerate(rows)), header=f"patient,{header}")
    return task.labels.list_examples(folder, ReadOptions(**reading), None, ANY)


@pytest.mark.parametrize(
    ("header", "row", "reading", "label"),
    [
        ("days,event", "30;1", {}, "30.0 event"),
        ("OS_MONTHS,OS_STATUS", "12;0:LIVING", {}, "365.25 censored"),
        ("Follow-up (years),Vital status", "1,5;Dead", {}, "547.875 event"),
        ("time,status", "2 wk;no", {"time_unit": "weeks"}, "14.0 censored"),
        ("t,d", "0;TRUE", {"time_column": "t", "event_column": "d"}, "0.0 event"),
        ("days,cens", "5;1", {"aliases": {"1": "censored", "0": "event"}}, "5.0 censored"),
        ("entry,date of death,last contact", "2020-01-01;2020-03-01 14:30;2021-01-01", {}, "60.0 event"),
        ("entry,date of death,last contact", "20200101;;1 Feb 2020", {}, "31.0 censored"),
        ("entry,status,last contact", "13.02.2020;deceased;15.02.2020", {}, "2.0 event"),
        ("entry,status,last contact", "20-Jan-05;0;20-Jan-07", {"date_order": "ymd"}, "2.0 censored"),
        ("fu_5year,event", "400;1", {"time_column": "fu_5year"}, "400.0 event"),
        ("days,status", "9;1", {"aliases": {"9": "ignore"}}, "9.0 event"),
        ("entry,status,last contact", "01/02/2020;alive;03/02/2020", {"date_order": "mdy"}, "60.0 censored"),
    ],
)
def test_follow_up_is_read_as_it_is_meant(tmp_path, header, row, reading, label):
    listing = listed(tmp_path, header, row, **reading)
    assert (listing.problems, listing.records[0].label) == ([], label)


@pytest.mark.parametrize(
    ("header", "row", "words"),
    [
        ("entry,status,last contact", "01/02/2020;alive;25/02/2020", "could be 2020-01-02 or 2020-02-01"),
        ("entry,status,last contact", "2020-02-01;alive;2020-01-01", "before its entry"),
        ("entry,status,last contact", "2020-02-01;;2020-03-01", "does not say whether the event was seen"),
        ("entry,death date,last contact", "43831;;2020-03-01", "which is no date"),
        ("days,censored", "5;1", "does not say whether the event was seen"),
        ("entry,death date,last contact", "2020-01-01;9999-12-31;2020-03-01", "in the future"),
        ("entry,death date,last contact", "2020-01-01;#VALUE!;2020-03-01", "does not say whether the event was seen"),
        ("entry,dead,last contact", "2020-01-01;NA;2020-03-01", "does not say whether the event was seen"),
        ("entry,status,last contact", "03.04.2020;1;2021-01-01", "--date-order"),
        ("days,status", "5;1:Alive", "does not say whether the event was seen"),
        ("days,status", "5;2", "--alias '2=event'"),
        ("days,status", "-5;1", "below zero"),
        ("days,status", "5 months;1", "--time-unit"),
        ("days,status", "2020-01-01;1", "--entry-column"),
        ("days,status", ";1", "has no time"),
    ],
)
def test_a_doubtful_follow_up_is_named(tmp_path, header, row, words):
    (problem,) = listed(tmp_path, header, row).problems
    assert words in problem


def test_an_alias_of_one_code_asks_for_the_others_and_one_of_a_time_names_its_column(tmp_path):
    aliases = {"2": "event", "days:999": "ignore"}
    listing = listed(tmp_path, "days,status", "5;1", "6;2", "999;2", aliases=aliases)
    assert [record.label for record in listing.records] == ["6.0 event"]
    assert ["--alias '1=censored'" in problem for problem in listing.problems] == [True]


def test_two_columns_that_could_be_the_time_are_named(tmp_path):
    with pytest.raises(UserError, match=r"'os_days' and 'pfs_days' could each be meant.*--time-column"):
        listed(tmp_path, "os_days,pfs_days,event", "1;2;1")


def test_a_workbook_s_dates_are_read(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["patient", "entry", "death date", "last contact"])
    book.active.append(["p", datetime.date(2020, 2, 1), datetime.datetime(2020, 2, 3, 9), None])
    book.save(tmp_path / "labels.xlsx")
    assert IN_DAYS.labels.list_examples(tmp_path, ReadOptions(), None, ANY).records[0].label == "2.0 event"


def test_a_regression_beside_an_event_stops_unless_it_is_told_that_there_is_none(tmp_path):
    table = tmp_path, "label,event", "30;1", "50;0"
    with pytest.raises(UserError, match="--task survival"):
        listed(*table, task=named_task("regression"))
    assert listed(*table, task=named_task("regression"), event_column="none").problems == []


@pytest.mark.parametrize(
    ("years", "has_event", "hazards"),
    [(0, 1, [1]), (2, 1, [0, 1]), (2.1, 1, [0, 0, 1]), (2.4, 0, [0, 0]), (2.5, 0, [0, 0, 0]), (11, 1, [0] * 8)],
)
def test_a_patient_is_at_risk_in_the_spans_that_they_reached(years, has_event, hazards):
    targets = TASK.objective.output_targets(np.array([FOLLOW_UP.ticks(years), has_event]), 8)
    assert np.array_equal(targets, [*hazards, *[np.nan] * (8 - len(hazards))], equal_nan=True)


def test_the_exact_scores_are_those_of_scikit_survival():
    _, hazards, targets = cohort(300, 0.15, 1, 15, np.random.default_rng(0))
    hazards[100:] = np.tile(hazards[:100], (2, 1))[np.argsort(np.argsort(hazards[100:, 0]))]  # Risks and times tie.
    targets[:, 0] = FOLLOW_UP.ticks(np.ceil(4 * 10 * targets[:, 0] / 2**30) / 4)
    truth, times = Surv.from_arrays(targets[:, 1], targets[:, 0]), FOLLOW_UP.ticks(FOLLOW_UP.horizons)
    survival, everyone = FOLLOW_UP.survival(hazards, FOLLOW_UP.horizons), np.ones((1, 300))
    ours, c_index = (
        TASK.metrics.at_horizons(hazards, targets, everyone),
        TASK.metrics.score(hazards, targets, [], "test"),
    )
    assert c_index.c_index == pytest.approx(
        theirs.concordance_index_censored(truth["event"], truth["time"], hazards[:, 0])[0]
    )
    assert ours["auc"][0] == pytest.approx(theirs.cumulative_dynamic_auc(truth, truth, 1 - survival, times)[0])
    assert ours["brier"][0] == pytest.approx(theirs.brier_score(truth, truth, survival, times)[1])
    steps, curve = kaplan_meier_estimator(truth["event"], truth["time"])
    assert ours["observed"][0] == pytest.approx(1 - curve[np.searchsorted(steps, times, side="right") - 1])


def test_a_weight_counts_as_so_many_copies():
    random = np.random.default_rng(0)
    (_, hazards, targets), weights = cohort(80, 0.15, 1, 15, random), random.integers(3, size=80)
    copies = np.repeat(np.arange(80), weights)
    weighted = TASK.metrics.weighted_scores(hazards, targets, weights[None].astype(float))
    plain = TASK.metrics.weighted_scores(hazards[copies], targets[copies], np.ones((1, len(copies))))
    assert np.allclose(list(weighted.values()), list(plain.values()))


def test_the_private_scores_are_near_the_exact_ones_and_the_noise_widens_their_intervals():
    random = np.random.default_rng(0)
    buffers, hazards, targets = cohort(2000, 0.15, 1, 15, random)
    exact = TASK.metrics.score(hazards, targets, [], "test")
    quiet, noisy, drowned = (private_scores(buffers, hazards, targets, noise, random) for noise in (1e-3, 10, 400))
    for key, allowed in {"c_index": 0.01, "auc": 0.01, "brier": 0.005}.items():
        assert getattr(quiet, key).value == pytest.approx(getattr(exact, key), abs=allowed)
        assert np.ptp(getattr(noisy, key).interval) > 1.3 * np.ptp(getattr(quiet, key).interval)
    assert all(one.calibration.value < 0 for one in quiet.horizons)  # The cohort's model overstates the risk.
    assert drowned.figures() == {}


@pytest.mark.parametrize("target", [(0, 0), (0, 1), (2**30, 1), (2**30, 0), (2**52, 1), (-1, 7)])
def test_a_patient_counts_once_whatever_their_follow_up_and_risk(target):
    layout, target = TASK.metrics.layout(1, 1), np.array(target)
    binned = layout.with_edges(layout.better_edges(np.zeros(layout.size)))
    rows = [one.row(np.full(8, hazard), target) for one in (layout, binned) for hazard in (0, 0.3, 1, np.nan)]
    assert {row.sum() for row in (*rows, KaplanMeier(FOLLOW_UP).row(target))} == {1}
    assert np.linalg.norm(TASK.objective.counts(target, 1)) <= 1


def test_without_noise_the_curves_and_the_test_are_those_of_scikit_survival():
    """Events are at the ends of spans here, and only the last censors, so a life table is exact."""
    random, groups = np.random.default_rng(0), np.arange(300) % 3
    years = np.array(FOLLOW_UP.spans)[(random.geometric(0.15 + 0.03 * groups) - 1).clip(0, 7)]
    events = years < 10
    rows = np.array(list(map(KaplanMeier(FOLLOW_UP).row, np.column_stack([FOLLOW_UP.ticks(years), events]))))
    tables = np.array([rows[groups == group].sum(axis=0) for group in range(3)])
    assert survival_of(tables.sum(axis=0)) == pytest.approx(kaplan_meier_estimator(events, years)[1])
    assert log_rank(tables, 0) == pytest.approx(compare_survival(Surv.from_arrays(events, years), groups)[1])


def test_the_log_rank_test_allows_for_the_noise_and_finds_a_difference():
    random, noise = np.random.default_rng(0), 7.5

    def alarms(rate, stated_noise, runs):
        tables = ([life_table_of(600, 0.03, 12, random), life_table_of(250, rate, 12, random)] for _ in range(runs))
        return np.mean([log_rank(random.normal(both, noise), stated_noise) < 0.05 for both in tables])

    assert alarms(0.03, noise, 200) < 0.1
    assert alarms(0.03, 0, 30) > 0.3
    assert alarms(0.15, noise, 20) > 0.8
