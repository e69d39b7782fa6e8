"""Scoring the three models on the same patients, and saying which to use."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

from dopafed.tools.adaptation.examples import Examples
from dopafed_common.results.adaptation import MODELS, Difference, Verdict
from dopafed_common.tasks.figures import MEASURES
from dopafed_common.tasks.task import Outcomes, Task

Draws = dict[str, dict[str, NDArray[np.float64]]]
"""By model and by measure, a score for each weighting."""

_RESAMPLES, _AT_ONCE = 2000, 100
# With fewer patients, a bootstrap's intervals are too narrow to decide by.
_LEAST_PATIENTS = 20


def resampled(task: Task, examples: Examples, outcomes: dict[str, Outcomes]) -> Draws:
    """The scores as they are, and then in a bootstrap that draws whole patients, the same ones for each model."""
    known, owners = np.unique(examples.patients, return_inverse=True)
    random, parts = np.random.default_rng(0), []
    for size in [0, *[_AT_ONCE] * (_RESAMPLES // _AT_ONCE)]:
        chances = np.full(len(known), 1 / len(known))
        weights = random.multinomial(len(known), chances, size)[:, owners] if size else np.ones((1, len(owners)))
        parts.append(
            {name: task.weighted_scores(one, examples.wanted, weights.astype(float)) for name, one in outcomes.items()}
        )
    return {
        name: {measure: np.concatenate([part[name][measure] for part in parts]) for measure in measures}
        for name, measures in parts[0].items()
    }


def intervals(draws: dict[str, NDArray[np.float64]], patients: int) -> dict[str, list[float]]:
    """A bootstrap sees no doubt in a perfect score, so an interval reaches at least as far as for a perfect one."""
    found, perfect = {}, binomtest(patients, patients).proportion_ci(method="wilson").low
    for measure, values in draws.items():
        if np.isfinite(values[0]):
            low, high = np.nanquantile(values, [0.025, 0.975])
            low, high = (min(low, perfect), max(high, 1 - perfect)) if MEASURES[measure].is_share else (low, high)
            found[measure] = [_rounded(min(low, values[0]), measure), _rounded(max(high, values[0]), measure)]
    return found


def _rounded(value: float, measure: str) -> float:
    return round(float(value), 4) if MEASURES[measure].is_share else float(f"{value:.6g}")


def verdict(draws: Draws, measure: str, patients: int) -> Verdict:
    """The adapted model is advised unless another is clearly better, since it can become either of the others."""
    if not np.isfinite(draws["adapted"][measure][0]):
        measure = next(iter(draws["adapted"]))
    gains, about = {}, MEASURES[measure]
    worth = (1 if about.is_share else draws["adapted"][measure][0]) / patients
    for other in ("alone", "shared"):
        values = about.sign * (draws["adapted"][measure] - draws[other][measure])
        # One patient's worth is added to each end, as a continuity correction.
        low, high = np.nanquantile(values, [0.025, 0.975]) + np.array([-worth, worth])
        gains[other] = Difference(value=float(values[0]), interval=[_rounded(low, measure), _rounded(high, measure)])
    decides = patients >= _LEAST_PATIENTS
    beaten = [other for other, gain in gains.items() if decides and gain.interval[0] > 0]
    better = [other for other, gain in gains.items() if decides and gain.interval[1] < 0]
    use, name = min(better, key=lambda other: gains[other].value, default="adapted"), about.in_a_sentence
    higher = "higher" if about.sign > 0 else "lower"
    if use == "shared":
        words = f"Use the shared model: its {name} is clearly {higher} than the adapted model's, and it is private."
    elif use == "alone":
        words = (
            f"The shared model does not help here: {MODELS[use]} has a clearly {higher} {name}. Save it with --alone."
        )
    elif len(beaten) == len(gains):
        words = f"Use the adapted model: its {name} is clearly {higher} than that of both others."
    elif beaten == ["shared"]:
        words = (
            f"Use the adapted model: its {name} is clearly {higher} than the shared model's. These patients cannot "
            "tell whether it is better than training alone."
        )
    else:
        use = "shared" if gains["shared"].value <= 0 else use
        opening = (
            f"Joining paid off, since the adapted model's {name} is clearly {higher} than alone. These patients cannot "
            "tell it from the shared model"
            if beaten
            else "These patients cannot tell the three models apart"
        )
        advice = (
            "use the shared model, which is private" if use == "shared" else "the adapted model is the better guess"
        )
        words = f"{opening}, so {advice}."
    return Verdict(
        use=use, is_clear=bool(better) or len(beaten) == len(gains), words=words, measure=measure, gains=gains
    )
