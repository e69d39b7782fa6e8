"""A survey's Kaplan-Meier curves, from a noisy life table for each group, and a log-rank test of their difference.

The table's intervals are the study's spans. The bands and the test allow for the noise and for the sampling of the
patients, by drawing both again around the released counts. bench/survival.py counts the test's false alarms.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import special

from dopafed_common.tasks.private_scoring import MIN_SIGNAL_TO_NOISE
from dopafed_common.tasks.scores import MIN_PATIENTS, Curves, Figure, Floats
from dopafed_common.tasks.survival.follow_up import FollowUp, at_risk, ending_of, life_table, survival_of
from dopafed_common.tasks.task import CurveCounts, Targets

_DRAWS = 2000
_ABOUT_BANDS = (
    "The bands are at 95% for each time, and allow for the noise and for the chance of who the patients were."
)


@dataclass(frozen=True)
class KaplanMeier(CurveCounts):
    """A patient counts 1 in one cell of the life table."""

    follow_up: FollowUp

    @property
    def size(self) -> int:
        return 2 * len(self.follow_up.spans) + 1

    def row(self, target: Targets) -> Floats:
        return (np.arange(self.size) == ending_of(target, self.follow_up.edge_ticks[1:])).astype(float)

    def curves(self, groups: Mapping[str, Floats], noise: float) -> Curves:
        tables = {name: cells for name, cells in groups.items() if _clear_spans(cells, noise)}
        p_value, remark = None, _ABOUT_BANDS
        if len(tables) > 1:
            p_value = log_rank(np.array(list(tables.values())), noise)
            found = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
            remark += f" A log-rank test that allows for the noise gives {found} for a difference between the groups."
        if len(tables) < len(groups):
            remark += f" Groups that are too small to tell from the noise are left out: {len(groups) - len(tables)}."
        return Curves(
            title="Kaplan-Meier curves" if len(groups) > 1 else "Kaplan-Meier curve",
            x_name=self.follow_up.unit.capitalize(),
            y_name="Without the event",
            places=list(self.follow_up.spans),
            groups={name: _curve(cells, noise) for name, cells in tables.items()},
            p_value=p_value,
            remark=remark,
        )


def _clear_spans(cells: Floats, noise: float) -> int:
    """Return in how many of the first spans the number at risk stands clear of its noise."""
    from_noise = noise * np.sqrt(len(cells) - 2 * np.arange(len(cells) // 2))
    return int(np.cumprod(at_risk(cells) >= np.maximum(MIN_SIGNAL_TO_NOISE * from_noise, MIN_PATIENTS)).sum())


def _curve(cells: Floats, noise: float) -> list[Figure]:
    random, count = np.random.default_rng(0), _clear_spans(cells, noise)
    noisy = cells + noise * random.normal(size=(_DRAWS, len(cells)))
    sampled = noisy + np.sqrt(cells.clip(0) + 0.5) * random.normal(size=noisy.shape)
    plain = survival_of(cells)[:count]
    # A curve cannot rise. The middle between the highest and the lowest falling curve that it allows leans neither way.
    values = ((np.minimum.accumulate(plain) + np.maximum.accumulate(plain[::-1])[::-1]) / 2).clip(0, 1)
    alone, both = (np.quantile(survival_of(draws)[:, :count], [0.025, 0.975], axis=0) for draws in (noisy, sampled))
    margins, (lows, highs) = np.abs(alone - plain).max(axis=0), both.clip(0, 1)
    return [
        Figure(value=value, margin=margin, interval=[min(low, value), max(high, value)])
        for value, margin, low, high in zip(values, margins, lows, highs, strict=True)
    ]


def log_rank(tables: Floats, noise: float) -> float:
    """Return the p-value of a difference between the groups whose noisy life tables are the rows."""
    count = max(1, _clear_spans(tables.sum(axis=0), noise * math.sqrt(len(tables))))

    def excess(tables: Floats) -> Floats:
        """Return how many more events each group has than its share of those at risk would give it."""
        events, among = life_table(tables)[0][..., :count], at_risk(tables)[..., :count]
        rates = events.sum(axis=-2, keepdims=True) / among.sum(axis=-2, keepdims=True).clip(1)
        return (events - among * rates).sum(axis=-1)

    among = at_risk(tables)[:, :count].clip(1e-9)
    everyone, shares = among.sum(axis=0), among / among.sum(axis=0)
    events = life_table(tables.sum(axis=0))[0][:count].clip(0, everyone)
    variances = events * (everyone - events) / (everyone - 1).clip(1)
    sampling = np.diag(shares @ variances) - shares * variances @ shares.T
    redrawn = excess(tables + noise * np.random.default_rng(0).normal(size=(_DRAWS, *tables.shape)))
    # The excesses add up to 0, so the last says nothing more.
    found, covariance = excess(tables)[:-1], (sampling + np.cov(redrawn.T))[:-1, :-1]
    return float(special.chdtrc(len(found), found @ np.linalg.pinv(covariance) @ found))
