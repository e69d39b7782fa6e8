"""The metrics of segmentation: how far a predicted mask agrees with the true one.

An example's outcome has a row for each structure: the pixels that the two masks share, those that they have in all, and
the distance between their surfaces in millimetres and in pixels, of which one at most is known. The private evaluation
sums each held-out patient's Dice, over all their slices together. Pixels that the true mask ignores count in nothing,
and nor does a structure that the example's target calls unknown.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dopafed_common.data.categories import UNKNOWN, Target
from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.masks.structures import IGNORED, Flags
from dopafed_common.schema import Text, unset
from dopafed_common.tasks.exact_scoring import ratio
from dopafed_common.tasks.private_scoring import MIN_SIGNAL_TO_NOISE, Share, estimate_of, share_of
from dopafed_common.tasks.scores import Exact, ExactScores, Figure, Floats, Levels, Measure, Noisy, NoisyScores
from dopafed_common.tasks.task import Buffers, CountsLayout, Metrics, Outcomes, Targets

_PERCENTILE = 95
_TRACE = 2.0**-40
"""A structure that is rightly found absent counts as so much of a shared pixel, which tells it from an unknown one."""
_MEASURES = {
    "dice": Measure("Dice", ".3f"),
    "iou": Measure("IoU", ".3f"),
    "surface_distance": Measure("Surface distance", ",.4g", -1, is_share=False, has_unit=True),
}
_Key = Literal["dice", "iou", "surface_distance"]


class SegmentationScores(ExactScores):
    """Exact agreement of masks, as means over examples and structures."""

    measures = _MEASURES

    dice: Exact = None
    iou: Exact = None
    surface_distance: Exact = None
    by_structure: Annotated[dict[Text, dict[_Key, float]], Field(exclude_if=unset)] = Field(default={})

    def details(self) -> dict[str, str]:
        return dict(row for name, own in self.by_structure.items() for row in self.in_words(own, name).items())

    def remarks(self) -> str:
        return (
            f"Each is a mean over {self.per}s. The surface distance is the 95% Hausdorff distance, where both "
            "masks have the structure."
        )


class NoisySegmentationScores(NoisyScores):
    """Noisy Dice, as a mean over patients and structures."""

    measures = _MEASURES
    exact = SegmentationScores

    dice: Noisy = None
    by_structure: Annotated[dict[Text, dict[_Key, Figure]], Field(exclude_if=unset)] = Field(default={})

    def details(self) -> dict[str, str]:
        return dict(row for name, own in self.by_structure.items() for row in self.in_words(own, name).items())


class SegmentationMetrics(Metrics):
    """Dice, IoU and the distance between surfaces."""

    exact = SegmentationScores
    noisy = NoisySegmentationScores

    def layout(self, classes: int, models: int, buffers: Buffers | None = None) -> "DiceLayout":
        return DiceLayout(classes)

    def score(
        self, outcomes: Outcomes, targets: Sequence[Target], classes: Sequence[str], source: str, ordered: bool = False
    ) -> SegmentationScores:
        outcomes = where_known(outcomes, np.asarray(targets))
        unit = _unit(outcomes)

        def means(some: Outcomes) -> dict[Any, Any]:
            found = _means(some, unit, np.ones((1, len(some))))
            return {key: float(value) for key, (value,) in found.items() if np.isfinite(value)}

        each = {name: means(outcomes[:, [n]]) for n, name in enumerate(classes) if len(classes) > 1}
        each = {name: own for name, own in each.items() if own}
        return SegmentationScores(
            source=source, images=len(outcomes), measured_in=unit, by_structure=each, **means(outcomes)
        )

    def weighted_scores(self, outcomes: Outcomes, targets: Targets, weights: Floats) -> dict[str, Floats]:
        outcomes = where_known(outcomes, targets)
        return _means(outcomes, _unit(outcomes), weights)


def where_known(outcomes: Outcomes, targets: Targets) -> Outcomes:
    """Return the examples' outcomes, with NaN for each structure that an example does not delineate."""
    is_unknown = np.column_stack([targets == UNKNOWN])  # An earlier release's target is one 0 for all structures.
    return np.where(is_unknown[..., None], np.float32(np.nan), outcomes)


def _unit(outcomes: Outcomes) -> str:
    """Where only some files say how large their pixels are, the distance is of those."""
    return "mm" if np.isfinite(outcomes[..., 2]).any() else "pixels"


def _means(outcomes: Outcomes, unit: str, weights: Floats) -> dict[str, Floats]:
    """Return each measure's mean over the examples and structures that have it, under each weighting."""
    shared, in_all, millimetres, pixels = np.moveaxis(outcomes.astype(float), 2, 0)
    dices = dice(shared, in_all)
    each = {"dice": dices, "iou": dices / (2 - dices), "surface_distance": millimetres if unit == "mm" else pixels}
    return {
        key: ratio(weights @ np.nansum(values, axis=1), weights @ np.isfinite(values).sum(axis=1))
        for key, values in each.items()
    }


@dataclass(frozen=True)
class DiceLayout(CountsLayout):
    """For each structure, a patient counts Dice of a hit and the rest of a miss.

    Those two have a norm of at most 1, and both are 0 for a structure that the patient's masks do not delineate. So
    over the root of the number of structures, the whole vector has a norm of at most 1.
    """

    structures: int

    @property
    def size(self) -> int:
        return 2 * self.structures

    def row(self, outcome: Outcomes, target: Targets) -> Floats:
        """Return the pixels that both masks share, and then those that they have in all. `of_patient` bounds them."""
        counts = outcome[:, :2].T.astype(np.float64)
        counts = np.where(counts[1] == 0, [[_TRACE], [2 * _TRACE]], counts)
        return np.where(target == UNKNOWN, 0, counts).ravel()

    def of_patient(self, mean: Floats) -> Floats:
        shared, in_all = mean.reshape(2, -1)
        return np.where(np.tile(in_all > 0, 2), self._vector(dice(shared, in_all)), 0)

    def typical(self, patients: float) -> Floats:
        return patients * self._vector(np.full(self.structures, 0.8))

    def scores(
        self, total: Floats, noise: float, classes: Sequence[str], ordered: bool = False, levels: Levels | None = None
    ) -> NoisySegmentationScores:
        (hits, misses), variance = (total * math.sqrt(self.structures)).reshape(2, -1), noise**2 * self.structures
        counts = hits.clip(0) + misses.clip(0)
        shares = [share_of(hit, count, variance, variance) for hit, count in zip(hits.clip(0), counts, strict=True)]
        each = {name: _figure([share]) for name, share in zip(classes, shares, strict=True)}
        # A structure that some hospitals lack is counted for fewer patients, by more than the noise explains.
        totals = hits + misses
        is_of_all = totals >= totals.max() - MIN_SIGNAL_TO_NOISE * math.sqrt(4 * variance) - 1e-6
        return NoisySegmentationScores(
            patients=float(totals[is_of_all].mean()),
            dice=_figure([share for share, is_needed in zip(shares, is_of_all, strict=True) if share or is_needed]),
            by_structure={name: {"dice": one} for name, one in each.items() if one} if self.structures > 1 else {},
        )

    def _vector(self, dices: Floats) -> Floats:
        return np.concatenate([dices, 1 - dices]) / math.sqrt(self.structures)


def dice(shared: Floats, in_all: Floats) -> Floats:
    """Return the Dice coefficient, which is 1 for a structure that is rightly found absent, and NaN if unknown."""
    return np.divide(2 * shared, in_all, out=np.ones(np.shape(shared)), where=in_all != 0).clip(0, 1)


def _figure(shares: Sequence[Share | None]) -> Figure | None:
    """Return the mean. No share varies more than a yes or no with its mean, so the interval errs on the wide side."""
    estimate = estimate_of(shares, same_patients=True)
    return Figure.model_validate(estimate.model_dump()) if estimate else None


def agreement(
    predicted: Flags, truth: Flags, structures: int, canvas: Canvas, with_surfaces: bool
) -> list[list[float]]:
    """Return one example's outcome. A distance is unknown unless both masks have the structure."""
    rows: list[Any] = []
    is_decided = truth != IGNORED
    for place in range(structures):
        first, second = ((flags & 1 << place).astype(bool) & is_decided for flags in (predicted, truth))
        sizes, distances = [np.count_nonzero(one) for one in (first, second)], [np.nan, np.nan]
        if with_surfaces and all(sizes):
            distances[canvas.spacing is None] = surface_distance(first, second, canvas.spacing or (1, 1, 1), is_decided)
        rows.append([np.count_nonzero(first & second), sum(sizes), *distances])
    return rows


def surface_distance(
    first: NDArray[np.bool_],
    second: NDArray[np.bool_],
    spacing: tuple[float, ...],
    is_decided: NDArray[np.bool_] | None = None,
) -> float:
    """Return the 95% Hausdorff distance: that percentile of the distances between surfaces, in the worse direction.

    Where a structure borders on pixels that are not decided, it has no surface. Without any surface, return NaN.
    """
    from scipy.spatial import KDTree

    surfaces = [_surface(inside, is_decided) * spacing for inside in (first, second)]
    if not all(map(len, surfaces)):
        return math.nan
    pairs = surfaces, surfaces[::-1]
    return max(float(np.percentile(KDTree(other).query(own)[0], _PERCENTILE)) for own, other in pairs)


def _surface(inside: NDArray[np.bool_], is_decided: NDArray[np.bool_] | None) -> NDArray[np.intp]:
    """Return the coordinates of the pixels with a neighbour outside. A single image has none above or below it."""
    from scipy import ndimage

    box = tuple(slice(max(one.start - 1, 0), one.stop + 1) for one in ndimage.find_objects(inside.view(np.uint8))[0])
    neighbours = ndimage.generate_binary_structure(3, 1)[slice(None) if len(inside) > 1 else slice(1, 2)]
    not_outside = inside[box] if is_decided is None else inside[box] | ~is_decided[box]
    return np.argwhere(inside[box] & ~ndimage.binary_erosion(not_outside, neighbours)) + [one.start for one in box]
