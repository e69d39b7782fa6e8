"""The sentences about a study follow its history, and not its plan."""

import pytest

from dopafed_common.reports.narrative import facts, methods
from dopafed_common.reports.result import Outcome, Span, result_of
from dopafed_common.stages.design import Validation
from dopafed_common.study.plan import Plan
from dopafed_server.planning.proposal import propose
from hand_made import head


@pytest.fixture(scope="module")
def study():
    changes = {"classes": ["x", "y"], "hospitals": list("abcde"), "training.rounds": 10, "survey.share": 0.1}
    return propose(Plan().changed(changes), {name: f"{n:064}" for n, name in enumerate("abcde")}, head(), None)


def after(study, *spans):
    """Each span is a stage, its first and last round, its hospitals, and whether it was lost."""
    history = [
        Span(stage=stage, first=first, last=last, hospitals=list(names), lost=lost)
        for stage, first, last, names, lost in spans
    ]
    return result_of(study, Outcome(history=history, test=None))


def test_a_study_that_went_as_planned(study):
    result = after(study, *((stage.name, 1, stage.rounds, "abcde", False) for stage in study.terms.stages))
    text = methods(study.terms, result)
    assert text.startswith("5 hospitals took part")
    assert "for 10 rounds of DP-SGD, with" in text
    assert "The hospitals measured performance on patients whom each had held out" in text
    assert "planned" not in text


def test_lost_rounds_and_absent_hospitals_are_not_counted(study):
    result = after(
        study,
        ("survey", 1, 3, "abcde", True),
        ("statistics", 1, 3, "abcd", False),
        ("training", 1, 6, "abcd", False),
        ("training", 7, 8, "abcd", True),
        ("training", 9, 10, "abc", False),
        ("evaluation", 1, 1, "abc", False),
    )
    text = methods(study.terms, result)
    assert text.startswith("4 of 5 invited hospitals took part")
    assert "so nothing was counted" in text
    assert "The hospitals, at least 3 in each round, trained" in text
    assert "for 8 rounds of DP-SGD (10 were planned)" in text
    assert "3 of the hospitals measured performance" in text
    assert "in 1 round (4 were planned)" in text
    assert facts(study.terms, result)["Hospitals"].startswith("4 of the 5")


@pytest.mark.parametrize(
    ("scorers", "words"), [("abc", "nothing. a also trained"), ("bcd", "No hospital that is known")]
)
def test_a_trainer_that_did_not_score_makes_no_score_lean_high(study, scorers, words):
    validation = Validation(sha256="0" * 64, trained_at=["a", "e"])
    result = after(study, ("evaluation", 1, 4, scorers, False)).model_copy(update={"validation": validation})
    assert words in methods(study.terms, result)
