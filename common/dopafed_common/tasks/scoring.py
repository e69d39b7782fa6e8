"""Scores on labelled images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.classes import PRESENT, UNKNOWN, Target
from dopafed_common.results.result import Scores
from dopafed_common.tasks.measures import curve, quadratic_kappa


def score(
    probabilities: NDArray[np.float32],
    named: NDArray[np.bool_],
    targets: Sequence[Target],
    classes: Sequence[str],
    source: str,
    ordered: bool = False,
) -> Scores:
    """`named` is what the classifier decides from `probabilities`."""
    from scipy.stats import binomtest
    from sklearn.metrics import auc, roc_curve  # Slow to import, and only a server with a test set needs it.

    truth = np.asarray(targets)
    multi_label = truth.ndim == 2
    marks = truth if multi_label else np.eye(len(classes), dtype=int)[truth]
    recall, specificity, accuracy, intervals, curves, tables = {}, {}, {}, {}, {}, []
    areas: dict[str, float | None] = dict.fromkeys(classes)
    for place, name in enumerate(classes):
        known = marks[:, place] != UNKNOWN
        has, says = marks[known, place] == PRESENT, named[known, place]
        recall[name], specificity[name], accuracy[name] = _mean(says[has]), _mean(~says[~has]), _mean(says == has)
        tables.append(np.bincount(2 * has + says, minlength=4))
        if has.any():
            interval = binomtest(int(says[has].sum()), int(has.sum())).proportion_ci(method="wilson")
            intervals[name] = [round(float(end), 4) for end in interval]
        if has.any() and not has.all():
            rates = roc_curve(has, probabilities[known, place])[:2]
            areas[name], curves[name] = float(auc(*rates)), curve(*rates)
    confusion = np.array(tables) if multi_label else marks.T @ named
    right = list(accuracy.values()) if multi_label else named[np.arange(len(truth)), truth]
    kappa = quadratic_kappa(confusion.astype(float)) if ordered else None
    return Scores(
        source=source,
        images=len(truth),
        accuracy=_mean(right) or 0.0,
        balanced_accuracy=_mean([*recall.values(), *(specificity.values() if multi_label else ())]),
        auc=_mean(list(areas.values())),
        recall=recall,
        auc_by_finding=areas if multi_label else None,
        kappa=kappa[0] if kappa else None,
        confusion=confusion.tolist(),
        recall_interval=intervals,
        roc=curves,
    )


def _mean(values: Sequence[float | None] | NDArray[np.bool_]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
