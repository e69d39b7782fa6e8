"""Working out a model's domain from the study, the server's own images and the sums that are already charged.

Nothing here reads a hospital's patients or spends ε. bench/domain.py chose the constants on train splits.
"""

import decimal
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.acquisition import acquisition_of
from dopafed_common.data.instances import Files, spread
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Source
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.field_of_view import LONGEST, RADIANS_PER_LOG, SHORTEST, length_at
from dopafed_common.inputs.fixed_features import unit
from dopafed_common.inputs.kinds import Features, descriptor
from dopafed_common.inputs.reader import Input
from dopafed_common.models.description import MODALITY_PATTERN, Appearance, CentreSource, Domain
from dopafed_common.models.spec import ModelSpec, NetworkSpec

Vectors = NDArray[np.float64]

MIN_EXAMPLES = 8
"""Fewer of the server's examples say too little about their spread."""
MAX_EXAMPLES = 1000
_MIN_HEADERS, _MAX_HEADERS = 3, 100
_STDS = 3.0
"""The limit lies this many standard deviations above the examples' mean distance."""
_MIN_INSIDE = 0.98
_MIN_LIMIT = 1e-3
_LIMIT_OVER_MEAN = 3.0
"""The limit as a multiple of the mean distance, where only that is known."""
_USUAL_LIMITS = {
    "last": 0.34,
    "middle": 0.17,
    "mixed": 0.12,
    "merged": 0.17,
    "volumes": 0.22,
    "tokens": 0.23,
    "pixels": 0.12,
}
"""For the default backbone's features and for pixels, the distance at which other kinds of image begin."""
_MIN_PRECISION = 0.5
"""The smallest usable cosine between the noisy sum of descriptors and the true one."""
_MIN_SIGNIFICANCE = 5.0
"""The standard deviations by which that sum's squared length must exceed that of noise alone."""
_TWO_DIGITS_UP = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)
_FIELD_OF_VIEW_MARGIN = 2.0
"""The factor by which a range that was measured is widened at each end."""


class NoisyMean(NamedTuple):
    """What the statistics released of some vectors of the patients, scaled so that each is at most 1 long."""

    total: Vectors
    noise: float
    """The standard deviation of each number in `total`."""
    patients: float
    patients_noise: float

    @property
    def length(self) -> float:
        """Estimate the length that the total has without its noise."""
        return math.sqrt(max(float(self.total @ self.total) - len(self.total) * self.noise**2, 0))

    @property
    def precision(self) -> float:
        """Estimate the cosine between the total and what it is without its noise."""
        return self.length / max(float(np.linalg.norm(self.total)), 1e-12)

    @property
    def has_direction(self) -> bool:
        """Say whether the total stands out from its noise. In few dimensions, noise alone can look precise."""
        from_noise = _MIN_SIGNIFICANCE * math.sqrt(2 * len(self.total)) * self.noise**2
        return self.precision >= _MIN_PRECISION and self.length**2 >= from_noise


@dataclass(frozen=True)
class Descriptors:
    """The server's own examples, as one network's input describes them. Each has a row."""

    public: Vectors = field(default_factory=lambda: np.zeros((0, 0)))
    test: Vectors = field(default_factory=lambda: np.zeros((0, 0)))


def descriptors_of(kind: Input, inputs: Any) -> Vectors:
    """Return a row with the descriptor of each input, for at most MAX_EXAMPLES of them."""
    return np.array([descriptor(kind, inputs[place]) for place in spread(len(inputs), MAX_EXAMPLES)])


def acquisition_domain(model: ModelSpec, declared: list[float] | None, sources: Sequence[Source]) -> Domain:
    """Return the modalities and the field of view that the study declares, or else those of the server's examples."""
    acquisitions = []
    for place in spread(len(sources), _MAX_HEADERS):
        with suppress(ImageError):
            acquisitions.append(acquisition_of(Files(sources[place]), model.input.per))
    needed = max(_MIN_HEADERS, len(acquisitions) / 2)

    modalities = set[str]()
    if model.series and model.series.modality:
        modalities = {code.strip().upper() for code in model.series.modality.split("|")}
    elif sum(bool(one.modalities) for one in acquisitions) >= needed:
        modalities = modalities.union(*(one.modalities for one in acquisitions))
    if len(modalities) > 100 or not all(re.match(MODALITY_PATTERN, code) for code in modalities):
        modalities = set()

    field_of_view = declared
    if not declared and sum(bool(one.fields_of_view) for one in acquisitions) >= needed:
        lengths = [length for one in acquisitions for length in one.fields_of_view]
        margin = _FIELD_OF_VIEW_MARGIN * (1 + 1 / len(lengths))
        field_of_view = _rounded_range(min(lengths) / margin, max(lengths) * margin)
    return Domain(modalities=sorted(modalities), field_of_view=field_of_view)


def field_of_view_of(noisy: NoisyMean | None) -> list[float] | None:
    """Return a range around the mean field of view, which is wider the more the noise and the volumes' spread are."""
    if noisy is None or noisy.length < 4 * noisy.noise:
        return None
    error = 2 * noisy.noise / noisy.length
    # The points' mean is the shorter the more they differ. Only as much of that counts as the noise cannot explain.
    agreement = min((noisy.length + 3 * math.hypot(noisy.noise, noisy.patients_noise)) / noisy.patients, 1)
    std = math.sqrt(-2 * math.log(agreement))
    factor = _FIELD_OF_VIEW_MARGIN * math.exp((error + 2 * std) / RADIANS_PER_LOG)
    middle = length_at(noisy.total)
    # Every length beyond an end of the scale counted as that end, so a range that reaches one stays open there.
    low, high = middle / factor, middle * factor
    return _rounded_range(low if low > SHORTEST else 0, high if high < LONGEST else math.inf)


def _rounded_range(low: float, high: float) -> list[float]:
    """Keep two digits of a field of view, within what a domain can hold."""
    return [float(f"{min(low, 1e4):.2g}"), float(f"{min(high, 1e5):.2g}")]


def appearance_of(
    spec: NetworkSpec, own: Descriptors, noisy: NoisyMean | None, earlier: Appearance | None = None
) -> Appearance | None:
    """Choose a centre and a limit. `earlier` is that of the model that the study began from.

    The centre never comes from the test images, since ε does not cover them and the model is handed out. They set only
    the limit, as they are the server's best sample of what the model will be asked about.
    """
    has_test = len(own.test) >= MIN_EXAMPLES
    if noisy and noisy.has_direction:
        centre = unit(noisy.total)
        limit = limit_of(1 - own.test @ centre) if has_test else _limit_from_sums(spec, noisy)
        return _appearance("private sums", centre, max(limit, 1 - noisy.precision * (1 - _min_limit(spec))))
    if len(own.public) >= MIN_EXAMPLES:
        centre = unit(own.public.sum(axis=0))
        # Public images may come from other scanners than the patients', so their own spread alone is too narrow.
        limit = limit_of(1 - own.test @ centre) if has_test else usual_limit(spec)
        limit = max(limit, limit_of(distances_left_out(own.public)), _min_limit(spec))
        return _appearance("public images", centre, limit)
    if earlier and has_test:  # This study's hospitals may have other scanners than that one's.
        centre = np.array(earlier.centre)
        return _appearance(earlier.source, centre, max(limit_of(1 - own.test @ centre), earlier.max_distance))
    return earlier


def distances_left_out(rows: Vectors) -> Vectors:
    """Return each row's distance from the mean of the others."""
    return np.asarray(1 - (rows * unit(rows.sum(axis=0) - rows)).sum(axis=1))


def limit_of(distances: Vectors, stds: float = _STDS) -> float:
    """Return a limit for further examples like these. A small sample gets a wider one, as its spread is uncertain."""
    width = stds * (1 + 10 / len(distances)) * distances.std(ddof=1)
    return float(max(distances.mean() + width, np.quantile(distances, _MIN_INSIDE, method="higher")))


def usual_limit(spec: NetworkSpec) -> float:
    """Return the distance at which other kinds of image begin for this network's descriptors, or 0 if it is unknown."""
    kind = spec.fixed_input
    if spec.pin is None:
        return _USUAL_LIMITS["pixels"]
    if spec.pin.name != DEFAULT_BACKBONE:
        return 0
    if not isinstance(kind, Features):
        return _USUAL_LIMITS["tokens"]
    return _USUAL_LIMITS["volumes" if spec.per == "volume" and kind.layers == "last" else kind.layers]


def _limit_from_sums(spec: NetworkSpec, noisy: NoisyMean) -> float:
    """Return the usual limit, kept within what the sums allow.

    The mean of unit vectors is as long as their mean cosine with it. So the sum's length and the count say how far the
    patients lie from their mean. The mean of several instances or tokens is shorter than 1, so it gives no minimum.
    """
    mean_distance = 1 - noisy.length / noisy.patients
    error = 2 * math.hypot(noisy.patients_noise, noisy.noise / noisy.precision) / noisy.patients
    high = _LIMIT_OVER_MEAN * max(mean_distance + error, error)
    low = _LIMIT_OVER_MEAN * (mean_distance - error) if spec.per == "image" and not spec.segmenter else 0
    limit = min(max(usual_limit(spec) or high, low), high, 1)
    # Noise has turned the centre away from every image. It is uncertain by how much.
    margin = 2 * (1 - noisy.precision**2) / (noisy.precision * math.sqrt(len(noisy.total)))
    return 1 - noisy.precision * (1 - limit) + margin


def _min_limit(spec: NetworkSpec) -> float:
    """Return half of the way to other kinds of image, since a sample from one scanner can be very even."""
    return max(usual_limit(spec) / 2, _MIN_LIMIT)


def _appearance(source: CentreSource, centre: Vectors, limit: float) -> Appearance:
    """Round the limit up to two digits, so that it tells little of the test images."""
    rounded = float(_TWO_DIGITS_UP.create_decimal(f"{min(limit, 2):.6f}"))
    return Appearance(source=source, max_distance=rounded, centre=centre.round(6).tolist())
