"""Scores on labelled images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.classes import PRESENT, UNKNOWN, Target
from dopafed_common.results.result import Scores


def score(
    chances: NDArray[np.float32],
    named: NDArray[np.bool_],
    targets: Sequence[Target],
    classes: Sequence[str],
    source: str,
) -> Scores:
    """`named` is what the classifier decides from `chances`."""
    from sklearn.metrics import roc_auc_score  # Slow to import, and only a server with a test set needs it.

    truth = np.asarray(targets)
    multi_label = truth.ndim == 2
    marks = truth if multi_label else np.eye(len(classes), dtype=int)[truth]
    recall, specificity, accuracy, areas = {}, {}, {}, {}
    for place, name in enumerate(classes):
        known = marks[:, place] != UNKNOWN
        has, says = marks[known, place] == PRESENT, named[known, place]
        recall[name], specificity[name], accuracy[name] = _mean(says[has]), _mean(~says[~has]), _mean(says == has)
        areas[name] = float(roc_auc_score(has, chances[known, place])) if has.any() and not has.all() else None
    right = list(accuracy.values()) if multi_label else named[np.arange(len(truth)), truth]
    return Scores(
        source=source,
        images=len(truth),
        accuracy=_mean(right) or 0.0,
        balanced_accuracy=_mean([*recall.values(), *(specificity.values() if multi_label else ())]),
        auc=_mean(list(areas.values())),
        recall=recall,
        auc_by_finding=areas if multi_label else None,
    )


def _mean(values: Sequence[float | None] | NDArray[np.bool_]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
