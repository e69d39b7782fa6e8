"""Scores from the evaluation stage's noisy counts, with margins for that noise by the delta method."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.results.result import Estimate, KappaEstimate, PrivateScores
from dopafed_common.stages.evaluation import Tally
from dopafed_common.tasks.measures import curve, quadratic_kappa

_NINETY_FIVE = 1.96
# A ratio means little, and the delta method fails, unless its denominator is this many deviations above zero.
_CLEAR = 4

_Ratio = tuple[float, float]
"""A value, and the variance of its noise."""


def private_scores(
    total: NDArray[np.float64], noise: float, tally: Tally, classes: Sequence[str], ordered: bool = False
) -> PrivateScores:
    confusion, bins = tally.counts(total)
    cell_noise, bin_noise = (noise / scale for scale in tally.scales)
    areas = [_area(without, having, bin_noise) for without, having in bins]
    curves = {name: _curve(*pair) for name, pair, area in zip(classes, bins, areas, strict=False) if area}
    if tally.multi_label:
        return _of_findings(confusion, cell_noise, areas, classes).model_copy(update={"roc": curves})
    right = np.eye(len(classes))
    recalls = [_share(row, hits, cell_noise) for row, hits in zip(confusion, right, strict=True)]
    return PrivateScores(
        patients=float(confusion.sum()),
        confusion=confusion.round(1).tolist(),
        confusion_margin=_NINETY_FIVE * cell_noise,
        accuracy=_mean([_share(confusion, right, cell_noise)]),
        balanced_accuracy=_mean(recalls),
        auc=_mean(areas),
        recall={name: _mean([recall]) for name, recall in zip(classes, recalls, strict=True)},
        kappa=_kappa(confusion, cell_noise) if ordered else None,
        roc=curves,
    )


def _curve(without: NDArray[np.float64], having: NDArray[np.float64]) -> list[list[float]]:
    return curve(*(np.pad(counts[::-1].cumsum(), (1, 0)) / counts.sum() for counts in (without, having)))


def _kappa(confusion: NDArray[np.float64], noise: float) -> KappaEstimate | None:
    if confusion.sum() < _CLEAR * noise * len(confusion) or (found := quadratic_kappa(confusion)) is None:
        return None
    return KappaEstimate(value=found[0], margin=_NINETY_FIVE * noise * float(np.linalg.norm(found[1])))


def _of_findings(
    confusion: NDArray[np.float64], noise: float, areas: Sequence[_Ratio | None], findings: Sequence[str]
) -> PrivateScores:
    right = np.eye(2)
    recalls = [[_share(row, hits, noise) for row, hits in zip(table, right, strict=True)] for table in confusion]
    return PrivateScores(
        patients=float(confusion.sum()) / len(findings),
        confusion=confusion.reshape(-1, 4).round(1).tolist(),
        confusion_margin=_NINETY_FIVE * noise,
        accuracy=_mean([_share(table, right, noise) for table in confusion]),
        balanced_accuracy=_mean([recall for pair in recalls for recall in pair]),
        auc=_mean(areas),
        recall={name: _mean(pair[1:]) for name, pair in zip(findings, recalls, strict=True)},
        auc_by_finding={name: _mean([area]) for name, area in zip(findings, areas, strict=True)},
    )


def _share(counts: NDArray[np.float64], worth: NDArray[np.float64], noise: float) -> _Ratio | None:
    """The mean of `worth`, weighted by the noisy counts."""
    if (total := float(counts.sum())) < _CLEAR * noise * math.sqrt(counts.size):
        return None
    value = float((counts * worth).sum()) / total
    return value, float(((worth - value) ** 2).sum()) * (noise / total) ** 2


def _area(without: NDArray[np.float64], having: NDArray[np.float64], noise: float) -> _Ratio | None:
    """The chance that a patient with the class scores above one without. The same bin counts half."""
    if min(without.sum(), having.sum()) <= 0:
        return None
    below, above = (without.cumsum() - without / 2) / without.sum(), 1 - (having.cumsum() - having / 2) / having.sum()
    first, second = _share(having, below, noise), _share(without, above, noise)
    return (first[0], first[1] + second[1]) if first and second else None


def _mean(ratios: Sequence[_Ratio | None]) -> Estimate | None:
    """None unless all are known. Their noise is independent."""
    if None in ratios:
        return None
    value, variance = np.sum([ratio for ratio in ratios if ratio], axis=0) / (len(ratios), len(ratios) ** 2)
    return Estimate(value=float(np.clip(value, 0, 1)), margin=_NINETY_FIVE * math.sqrt(variance))
