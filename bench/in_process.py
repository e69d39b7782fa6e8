"""The default study, trained as `dopafed compare` trains it: with the same sums and noise, in one process."""

from typing import Any

import numpy as np

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import DOPAFED, Setting


def scores_on_the_test_split(
    compared: ComparisonData, epsilon: float, runs: int, setting: Setting | None = None
) -> list[dict[str, Any]]:
    terms, test, random = compared.terms(epsilon), compared.test, np.random.default_rng()
    trainer = compared.trainer(terms)
    models = (trainer.models(terms, DOPAFED, setting or Setting(), test.shares, random)[0] for _ in range(runs))
    return [model.score(model.outcomes(test.inputs), test.targets, "test", False).model_dump() for model in models]


def in_words(scores: list[dict[str, Any]], *keys: str) -> str:
    """The means, and the single runs of the first score."""
    means = ", ".join(f"{key} {np.mean([one[key] for one in scores]):.4g}" for key in keys)
    return f"{means} ({', '.join(format(one[keys[0]], '.4g') for one in scores)})"
