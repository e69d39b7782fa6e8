"""The private scores of survival, from a life table for each of a few bins of the model's score.

A patient counts 1 in one cell, so no patient is compared with another. The first round is only a histogram of the
scores, at whose quantiles the server then puts the bins. The table's intervals end at the horizons, and after each
quarter of the spans.

Pairs in one bin or one interval count as ties, which pulls a score towards a guess. So the score is also computed with
every two bins and intervals joined, and is extrapolated from the two, as Richardson did. The 95% intervals come from
drawing the noise and the sampling again around the released counts. For a share of pairs they are Fieller's, since the
number of pairs is noisy too. bench/survival.py measures how often they hold the truth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtri

from dopafed_common.tasks.private_scoring import MIN_SIGNAL_TO_NOISE, Z_95, nearest_counts
from dopafed_common.tasks.scores import Figure, Floats, Levels
from dopafed_common.tasks.survival.follow_up import FollowUp, at_risk, ending_of, life_table, survival_of
from dopafed_common.tasks.survival.scores import AT_A_HORIZON, Horizon, NoisySurvivalScores
from dopafed_common.tasks.task import CountsLayout, Outcomes, Targets

_CUTS = np.array([0, 0.25, 0.5, 0.7, 0.85, 0.95, 1])
"""The bins' quantiles. They are narrow at the top, where the events are if events are rare."""
_BINS, _KNOTS = len(_CUTS) - 1, 4
"""So many scores stand for the patients of a bin."""
_QUANTILES = np.interp(np.arange(1, 2 * _KNOTS * _BINS), 2 * _KNOTS * np.arange(_BINS + 1), _CUTS)
"""The knots, with one further quantile between each two. Every fourth of the latter is a bin's edge."""
_FIRST_BINS, _WIDEST_SCORE = 32, 8.0
_MIN_PAIRS_TO_NOISE = 2.5
_DRAWS = 2000
_CANDIDATES = np.linspace(0, 1, 1001)


@dataclass(frozen=True)
class LifeTableLayout(CountsLayout):
    """The counts, as bins × the cells of a life table."""

    follow_up: FollowUp
    intercepts: tuple[float, ...] = ()
    """Each span's logit at a score of 0."""
    quantiles: tuple[float, ...] = ()
    """The scores at `_QUANTILES`. Without them, a row is that of the first round."""
    noise_factor: float = 1.0
    moves_edges = True

    @cached_property
    def _ends(self) -> list[float]:
        return sorted({*self.follow_up.horizons, *self.follow_up.quarters})

    @cached_property
    def _end_ticks(self) -> NDArray[np.int64]:
        return self.follow_up.ticks(self._ends)

    @cached_property
    def _first_edges(self) -> Floats:
        """The first round's bins are narrow near 0, since the scores are about centred and may hardly differ."""
        return np.sinh(np.linspace(-3, 3, min(_FIRST_BINS, self.size) + 1)) * _WIDEST_SCORE / math.sinh(3)

    @property
    def _intercepts(self) -> Floats:
        spans = len(self.follow_up.spans)
        return np.array(self.intercepts or [logit(0.4 / spans)] * spans)

    @property
    def size(self) -> int:
        return _BINS * (2 * len(self._ends) + 1)

    def row(self, outcome: Outcomes, target: Targets) -> Floats:
        score, row = logit(float(outcome[0])) - self._intercepts[0], np.zeros((_BINS, self.size // _BINS))
        if self.quantiles:
            edges = self.quantiles[2 * _KNOTS - 1 :: 2 * _KNOTS]
            row[np.searchsorted(edges, score), ending_of(target, self._end_ticks)] = 1
        else:
            row.flat[np.searchsorted(self._first_edges[1:-1], score)] = 1
        return row.ravel()

    def better_edges(self, first: Floats) -> bytes:
        noisy = first[: len(self._first_edges) - 1]
        below = np.pad((nearest_counts(noisy, noisy.sum()) + 1e-6).cumsum(), (1, 0))
        return np.interp(_QUANTILES, below / below[-1], self._first_edges).astype("<f8").tobytes()

    def with_edges(self, edges: bytes) -> "LifeTableLayout":
        quantiles = np.frombuffer(edges, "<f8")
        if edges and not (len(quantiles) == len(_QUANTILES) and (np.diff(quantiles) >= 0).all()):
            raise ValueError("The quantiles of the scores do not fit.")
        return replace(self, quantiles=tuple(quantiles.tolist()))

    def averaged(self, first: Floats, later: Floats, rounds: int) -> tuple["LifeTableLayout", Floats]:
        """The first round has no life table, so the mean is of one round fewer than its stated noise assumes."""
        if not rounds:
            return replace(self, noise_factor=math.inf), first
        return replace(self, noise_factor=math.sqrt(1 + 1 / rounds)), later / rounds

    def typical(self, patients: float) -> Floats:
        random, layout, count = np.random.default_rng(0), self._with_any_edges(), 2000
        hazards = expit(random.normal(size=(count, 1)) + self._intercepts)
        happens = random.random(hazards.shape) < hazards
        ends = np.where(happens.any(axis=1), self.follow_up.edge_ticks[1:][happens.argmax(axis=1)], np.inf)
        lost = random.uniform(0, 3 * self.follow_up.edge_ticks[-1], count)
        targets = np.column_stack([np.minimum(ends, lost), ends <= lost]).astype(np.int64)
        return patients * np.mean(list(map(layout.row, hazards, targets)), axis=0)

    def _with_any_edges(self) -> "LifeTableLayout":
        """Return this layout, which for a forecast gets the quantiles of a standard normal score."""
        return self if self.quantiles else replace(self, quantiles=tuple(ndtri(_QUANTILES).tolist()))

    def scores(
        self, total: Floats, noise: float, classes: Sequence[str], ordered: bool = False, levels: Levels | None = None
    ) -> NoisySurvivalScores:
        table, noise = total.reshape(_BINS, -1), noise * self.noise_factor
        scores = NoisySurvivalScores(patients=float(table.sum()), measured_in=self.follow_up.unit)
        if not table.sum() > MIN_SIGNAL_TO_NOISE * noise * math.sqrt(self.size):
            return scores
        random = np.random.default_rng(0)
        noisy = table + noise * random.normal(size=(_DRAWS, *table.shape))
        sampled = noisy + np.sqrt(table.clip(0) + 1 / self.size) * random.normal(size=noisy.shape)
        tables, risks = np.concatenate([table[None], noisy, sampled]), self._with_any_edges()._risks()
        _, _, later = life_table(table.sum(axis=0))
        horizons, areas, briers = [], [], []
        for time, own_risks in zip(self.follow_up.horizons, risks, strict=True):
            count = self._ends.index(time) + 1
            pairs, drawn = _at_horizon(tables, count, own_risks)
            figures = {"predicted": _figure(drawn["predicted"])}
            from_noise = noise * math.sqrt(_BINS * (2 * (len(later) - count) + 1))
            groups, area = [], None
            if later[count - 1] >= max(1, _MIN_PAIRS_TO_NOISE * from_noise):  # Enough patients outlast the horizon.
                figures = {key: _figure(draws, AT_A_HORIZON[key].is_share) for key, draws in drawn.items()}
                groups, area = _groups(table, count, own_risks, noise), _share_of_pairs(pairs)
                briers.append(drawn["brier"])
            if area:
                areas.append(pairs / pairs[1, 0])
            horizons.append(Horizon(time=time, groups=groups, auc=area, **figures))
        found = {
            "horizons": horizons,
            "c_index": _share_of_pairs(_extrapolated_in_time(tables, random)),
            "auc": _share_of_pairs(np.mean(areas, axis=0)) if len(areas) == len(horizons) else None,
            "brier": _figure(np.mean(briers, axis=0)) if len(briers) == len(horizons) else None,
        }
        return scores.model_copy(update=found)

    def _risks(self) -> Floats:
        """Return the risk at each knot, as horizons × bins × knots."""
        hazards = expit(np.array(self.quantiles[::2])[:, None] + self._intercepts)
        return np.reshape(1 - self.follow_up.survival(hazards, self.follow_up.horizons).T, (-1, _BINS, _KNOTS))


# The functions below take tables as draws × bins × cells.


def _in_pairs(values: Floats, axis: int) -> Floats:
    return np.add.reduceat(values, np.arange(0, values.shape[axis], 2), axis=axis)


def _joined(tables: Floats) -> Floats:
    """Return the tables with every two bins joined, and every two intervals."""
    events, censored, _ = life_table(tables)
    return _in_pairs(np.concatenate([_in_pairs(events, 2), _in_pairs(censored, 2), tables[..., -1:]], axis=2), 1)


def _extrapolated(fine: Floats, coarse: Floats) -> Floats:
    return fine + (fine - coarse) / 3


def _pairs(cases: Floats, others: Floats) -> Floats:
    """Return the pairs in which the case is in the higher bin, and all pairs. They are made within the last axis."""
    right = (cases * (others.cumsum(axis=1) - others / 2)).sum(axis=(1, 2))
    return np.stack([right, (cases.sum(axis=1) * others.sum(axis=1)).sum(axis=1)])


def _concordant(tables: Floats) -> Floats:
    events, censored, later = life_table(tables)
    return _pairs(events, later + (events + censored) / 2)


def _extrapolated_in_time(tables: Floats, random: np.random.Generator) -> Floats:
    """Return the C-index's pairs. Its ties matter more than an AUC's, and by a factor that is less certain.

    On made-up cohorts the factor was 0.37 to 0.54, and about 1 where one interval had most of the events. The draws
    with sampling allow for that.
    """
    fine, coarse = _concordant(tables), _concordant(_joined(tables))
    events = life_table(tables[0].sum(axis=0))[0].clip(0)
    factors = np.full(len(tables), 0.45)
    factors[-_DRAWS:] += random.normal(0, max(0.1, events.max() / max(events.sum(), 1) - 0.25), _DRAWS)
    return fine + factors * (fine - coarse)


def _at_horizon(tables: Floats, count: int, risks: Floats) -> tuple[Floats, dict[str, Floats]]:
    """Return the AUC's pairs and the other scores after so many intervals. `risks` are those by then, by bin."""
    everyone, (events, _, later) = tables.sum(axis=1), life_table(tables)
    survival = np.pad(survival_of(everyone), ((0, 0), (1, 0)), constant_values=1)
    # Each event stands for its part of the curve's drop, and so for those like it who were censored.
    cases = (events * (survival[:, :-1] / at_risk(everyone).clip(1))[:, None])[..., :count].sum(axis=2)
    controls = later[..., count - 1]
    of_a_control = survival[:, count] / controls.sum(axis=1).clip(1)
    sizes = tables.sum(axis=2)
    predicted, observed = sizes @ risks.mean(axis=1) / sizes.sum(axis=1).clip(1), 1 - survival[:, count]

    def pairs_and_brier(cases: Floats, controls: Floats, risks: Floats, weights: Floats) -> tuple[Floats, Floats]:
        if_case, if_control = (np.average(error**2, 1, weights) for error in (1 - risks, risks))
        return _pairs(cases[..., None], controls[..., None]), cases @ if_case + of_a_control * (controls @ if_control)

    weights = np.repeat(np.diff(_CUTS)[:, None], _KNOTS, axis=1)
    fine = pairs_and_brier(cases, controls, risks, weights)
    shape = _BINS // 2, -1
    coarse = pairs_and_brier(_in_pairs(cases, 1), _in_pairs(controls, 1), risks.reshape(shape), weights.reshape(shape))
    pairs, brier = map(_extrapolated, fine, coarse)
    return pairs, {"brier": brier, "predicted": predicted, "observed": observed, "calibration": observed - predicted}


def _groups(table: Floats, count: int, risks: Floats, noise: float) -> list[list[float]]:
    """Return the predicted and the observed risk of each bin that the noise leaves enough of."""
    is_clear = at_risk(table)[:, count - 1] > 2 * MIN_SIGNAL_TO_NOISE * noise * math.sqrt(table.shape[1]) + 1
    points = np.column_stack([risks.mean(axis=1), 1 - survival_of(table)[:, count - 1]])
    return points[is_clear].clip(0, 1).round(4).tolist()


def _share_of_pairs(pairs: Floats) -> Figure | None:
    """Return a figure from the right pairs and all pairs, each laid out as for `_figure`, unless noise drowns them."""
    (right, in_all), (alone, both) = pairs[:, 0], map(np.cov, np.split(pairs[:, 1:], 2, axis=1))
    if in_all <= _MIN_PAIRS_TO_NOISE * math.sqrt(alone[1, 1]) or in_all <= 0:
        return None
    value = float(np.clip(right / in_all, 0, 1))

    def plausible(covariance: Floats) -> list[float]:
        variances = covariance[0, 0] - 2 * _CANDIDATES * covariance[0, 1] + _CANDIDATES**2 * covariance[1, 1]
        shares = np.append(_CANDIDATES[((value - _CANDIDATES) * in_all) ** 2 <= Z_95**2 * variances], value)
        return [float(shares.min()), float(shares.max())]

    return Figure(value=value, margin=max(abs(end - value) for end in plausible(alone)), interval=plausible(both))


def _figure(values: Floats, is_share: bool = True) -> Figure:
    """Return a figure from its value, then its draws with more noise, and then those with sampling too."""
    values = values.clip(0 if is_share else -1, 1)
    value, (alone, both) = float(values[0]), values[1:].reshape(2, -1)
    low, high = np.quantile(both, [0.025, 0.975])
    margin = np.abs(np.quantile(alone, [0.025, 0.975]) - value).max()
    return Figure(value=value, margin=margin, interval=[min(low, value), max(high, value)])
