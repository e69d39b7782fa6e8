"""The exact scores of survival, under any weighting of the examples.

The C-index is Harrell's. At a horizon, the AUC is the cumulative and dynamic one, and it and the Brier score weight
each patient by the inverse probability of not being censored, as scikit-survival does. That probability comes from the
scored patients themselves. Of an event and a censoring at one time, the event is first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import Target
from dopafed_common.tasks.exact_scoring import RESAMPLES, Resampled, effective_patients, ratio, weightings
from dopafed_common.tasks.scores import Figure, Floats, Levels, Patients
from dopafed_common.tasks.survival.counts import LifeTableLayout
from dopafed_common.tasks.survival.curves import KaplanMeier
from dopafed_common.tasks.survival.follow_up import FollowUp
from dopafed_common.tasks.survival.scores import AT_A_HORIZON, Horizon, NoisySurvivalScores, SurvivalScores
from dopafed_common.tasks.task import BIAS, PRIOR, Buffers, Metrics, Outcomes, SurveyTable, Targets

_PAIRS_AT_ONCE = 2**22
_GROUPS, _MIN_IN_A_GROUP = 5, 10


@dataclass(frozen=True)
class SurvivalMetrics(Metrics):
    """The C-index, and at each horizon the AUC, the Brier score and the calibration."""

    follow_up: FollowUp
    exact = SurvivalScores
    noisy = NoisySurvivalScores

    def layout(self, classes: int, models: int, buffers: Buffers | None = None) -> LifeTableLayout:
        if not buffers:
            return LifeTableLayout(self.follow_up)
        return LifeTableLayout(self.follow_up, tuple((buffers[PRIOR] + buffers[BIAS]).tolist()))

    def survey(self, classes: Sequence[str]) -> SurveyTable:
        def row(target: Targets) -> Floats:
            return np.array([1.0, 0.0] if np.resize(target, 2)[1] else [0.0, 1.0])

        return SurveyTable(["event", "censored"], row, curves=KaplanMeier(self.follow_up))

    def score(
        self, outcomes: Outcomes, targets: Sequence[Target], classes: Sequence[str], source: str, ordered: bool = False
    ) -> SurvivalScores:
        found = self.weighted_scores(outcomes, np.asarray(targets), np.ones((1, len(targets))))
        known: dict[str, Any] = {key: float(value) for key, (value,) in found.items() if np.isfinite(value)}
        return SurvivalScores(source=source, images=len(targets), measured_in=self.follow_up.unit, **known)

    def weighted_scores(self, outcomes: Outcomes, targets: Targets, weights: Floats) -> dict[str, Floats]:
        at_horizons = self.at_horizons(outcomes, targets, weights)
        means = {key: at_horizons[key].mean(axis=1) for key in ("auc", "brier")}
        return {"c_index": concordance(_ranks(outcomes), targets, weights), **means}

    def at_horizons(self, outcomes: Outcomes, targets: Targets, weights: Floats) -> dict[str, Floats]:
        """Return each score of `AT_A_HORIZON` as weightings × horizons, with NaN where it cannot be known."""
        (times, events), ranks, total = targets.T, _ranks(outcomes), weights.sum(axis=1)
        risks = 1 - self.follow_up.survival(outcomes.astype(float), self.follow_up.horizons)
        estimates = _ProductLimits(targets, weights)
        of_events = np.nan_to_num(ratio(weights * events, estimates.uncensored(times)))
        rows = []
        for horizon, risk in zip(self.follow_up.ticks(self.follow_up.horizons), risks.T, strict=True):
            cases, controls = of_events * (times <= horizon), weights * (times > horizon)
            of_controls = ratio(controls @ risk**2, estimates.uncensored(horizon))
            is_reached = np.where(controls.any(axis=1), 1, np.nan)
            observed, predicted = is_reached * (1 - estimates.survival(horizon)), ratio(weights @ risk, total)
            brier = is_reached * ratio(cases @ (1 - risk) ** 2 + of_controls, total)
            rows.append([_area(ranks, cases, controls), brier, predicted, observed, observed - predicted])
        return dict(zip(AT_A_HORIZON, np.transpose(rows, (1, 2, 0)), strict=True))

    def leverage(self, outcomes: Outcomes, targets: Targets, patients: Patients) -> dict[str, tuple[float, float]]:
        """The C-index and the AUC are means over the patients with an event, who may be few."""
        found = self.weighted_scores(outcomes, targets, np.ones((1, len(targets))))
        ends = {"c_index": np.inf, "auc": self.follow_up.ticks(self.follow_up.horizons).mean()}
        counts = {key: _cases(targets, patients, end) for key, end in ends.items()}
        return {key: (found[key][0] / count, (1 - found[key][0]) / count) for key, count in counts.items()}

    def details(
        self, outcomes: Outcomes, targets: Targets, patients: Patients, classes: Sequence[str], levels: Levels | None
    ) -> dict[str, Any]:
        parts = [self.at_horizons(outcomes, targets, weights) for weights in weightings(patients, RESAMPLES)]
        drawn = {key: np.concatenate([part[key] for part in parts]) for key in AT_A_HORIZON}
        (everyone,) = effective_patients(np.ones((len(patients), 1)), patients)
        count = min(_GROUPS, len(targets) // _MIN_IN_A_GROUP)
        members = np.argsort(np.argsort(_ranks(outcomes), kind="stable")) * count // len(targets)
        by_group = self.at_horizons(outcomes, targets, (members == np.arange(count)[:, None]).astype(float))
        horizons = []
        for place, time in enumerate(self.follow_up.horizons):
            figures = {}
            for key, measure in AT_A_HORIZON.items():
                value, draws = float(drawn[key][0, place]), drawn[key][1:, place]
                size = _cases(targets, patients, self.follow_up.ticks(time)) if key == "auc" else everyone
                down, up = (value, 1 - value) if measure.is_share else (1, 1)
                if np.isfinite(value):
                    ends = Resampled(measure, value, draws, down / size, up / size).interval()
                    figures[key] = Figure(value=value, margin=0, interval=list(map(measure.rounded, ends)))
            points = np.column_stack([by_group[key][:, place] for key in ("predicted", "observed")]).clip(0, 1)
            horizons.append(Horizon(time=time, groups=points[np.isfinite(points[:, 1])].round(4).tolist(), **figures))
        return {"horizons": horizons}


def _ranks(hazards: Outcomes) -> Floats:
    """Return a number that rises with the risk at every time, since all spans share one score."""
    return hazards.astype(float).sum(axis=1)


def _cases(targets: Targets, patients: Patients, end: Any) -> float:
    """Return how many equal patients those with an event by some tick are worth, but at least one."""
    is_case = (targets[:, 1] > 0) & (targets[:, 0] <= end)
    return float(np.fmax(effective_patients(is_case[:, None].astype(float), patients)[0], 1))


def concordance(risks: Floats, targets: Targets, weights: Floats) -> Floats:
    """Return the share of the comparable pairs in which the earlier event has the higher risk. A tie counts half."""
    times, events = targets.T
    places, cases = 2 * times - events, np.flatnonzero(events)
    right, pairs = np.zeros((2, len(weights)))
    for some in np.array_split(cases, 1 + len(cases) * len(times) // _PAIRS_AT_ONCE):
        is_later = (places[:, None] > places[some]).astype(float)
        is_right = is_later * (1 + np.sign(risks[some] - risks[:, None])) / 2
        pairs += (weights @ is_later * weights[:, some]).sum(axis=1)
        right += (weights @ is_right * weights[:, some]).sum(axis=1)
    return ratio(right, pairs)


def _sums_by(values: NDArray[Any], weights: Floats) -> tuple[NDArray[Any], Floats]:
    """Return the distinct values in rising order, and the weight that each has in each weighting."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return distinct, np.add.reduceat(weights[:, order], starts, axis=1)


def _area(risks: Floats, cases: Floats, controls: Floats) -> Floats:
    (_, having), (_, without) = _sums_by(risks, cases), _sums_by(risks, controls)
    right = (having * (without.cumsum(axis=1) - without / 2)).sum(axis=1)
    return ratio(right, having.sum(axis=1) * without.sum(axis=1))


class _ProductLimits:
    """Kaplan-Meier estimates of the events and of the censoring, under each weighting."""

    def __init__(self, targets: Targets, weights: Floats) -> None:
        self._times, leaving = _sums_by(targets[:, 0], weights)
        _, events = _sums_by(targets[:, 0], weights * targets[:, 1])
        at_risk = leaving[:, ::-1].cumsum(axis=1)[:, ::-1]
        self._survival, self._uncensored = (
            np.pad((1 - np.nan_to_num(ratio(lost, among))).clip(0).cumprod(axis=1), ((0, 0), (1, 0)), constant_values=1)
            for lost, among in ((events, at_risk), (leaving - events, at_risk - events))
        )

    def survival(self, ticks: Any) -> Floats:
        """Return the probability of no event up to and including these times."""
        return self._survival[:, np.searchsorted(self._times, ticks, side="right")]

    def uncensored(self, ticks: Any) -> Floats:
        """Return the same for censoring."""
        return self._uncensored[:, np.searchsorted(self._times, ticks, side="right")]
