"""Scores by group, and the gaps between the groups."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from dopafed_common.tasks.figures import MEASURES, AnyPrivateScores, AnyScores
from dopafed_common.tasks.readings import ExactReadings, Figure
from dopafed_common.tasks.scores import Scores

MIN_PATIENTS = 5
"""A group with fewer gets no scores."""
_NOT_SCORES = "source", "images", "patients", "per", "measured_in", "confusion", "confusion_margin"
_Scores = TypeVar("_Scores", bound=AnyScores | AnyPrivateScores)


def figures_of(scores: AnyScores | AnyPrivateScores) -> dict[str, Figure]:
    """The headline scores that are known and have an interval."""
    if isinstance(scores, ExactReadings):
        known = ((key, getattr(scores, key, None)) for key in MEASURES if key in scores.intervals)
        return {
            key: Figure(value=one, margin=0, interval=scores.intervals[key]) for key, one in known if one is not None
        }
    estimates = ((key, getattr(scores, key, None)) for key in MEASURES)
    return {
        key: Figure(value=one.value, margin=one.margin, interval=one.interval)
        for key, one in estimates
        if one and one.interval
    }


def with_groups(whole: _Scores, column: str, groups: Mapping[str, _Scores]) -> _Scores:
    """Return the scores of everyone, with those of each group that can be compared, and the gaps between them."""
    groups = {name: _comparable(own, whole) for name, own in groups.items()}
    firsts: dict[str, Figure] = {}
    gaps: dict[str, dict[str, Figure]] = {}
    for name, scores in groups.items():
        for key, own in figures_of(scores).items():
            if firsts.setdefault(key, own) is not own:
                gaps.setdefault(name, {})[key] = _gap(own, firsts[key])
    return whole.model_copy(update={"by": {column: dict(groups)}, "gaps": {column: gaps}})  # type: ignore[return-value]


def _comparable(group: _Scores, whole: _Scores) -> _Scores:
    """Leave out all scores of a group that is too small, and the means over classes of one that lacks a class."""
    size = group.patients if group.patients is not None else getattr(group, "images", 0)
    if round(size) < MIN_PATIENTS:
        hidden = [key for key in type(group).model_fields if key not in _NOT_SCORES]
    elif isinstance(group, Scores) and isinstance(whole, Scores) and group.unscored != whole.unscored:
        hidden = ["balanced_accuracy", "auc"]
    else:
        return group
    changes = {key: _emptied(key, getattr(group, key)) for key in hidden}
    if isinstance(group, ExactReadings):
        changes["intervals"] = {key: ends for key, ends in group.intervals.items() if key not in hidden}
    return group.model_copy(update=changes)  # type: ignore[return-value]


def _emptied(key: str, value: object) -> object:
    if isinstance(value, dict):
        return dict.fromkeys(value) if key in ("recall", "auc_by_finding") else {}
    return [] if isinstance(value, list) else None


def _gap(own: Figure, first: Figure) -> Figure:
    """Newcombe's interval for the difference of two independent scores."""
    (own_below, own_above), (below, above) = (_reaches(one) for one in (own, first))
    gap = own.value - first.value
    interval = [gap - math.hypot(own_below, above), gap + math.hypot(own_above, below)]
    return Figure(value=gap, margin=math.hypot(own.margin, first.margin), interval=interval)


def _reaches(figure: Figure) -> Sequence[float]:
    return figure.value - figure.interval[0], figure.interval[1] - figure.value
