"""Sharing a study's budget out among its stages.

Shares are of μ², the budget in Gaussian differential privacy, where they simply add up. One stage has no share of its
own. Its noise is calibrated with the accountant, so that it uses all that the others leave.
"""

import math

from dopafed_common.errors import UserError
from dopafed_common.privacy import accounting
from dopafed_common.privacy.stage import LEAST_NOISE, Stage
from dopafed_common.stages.design import Design
from dopafed_common.stages.table import stages_of
from dopafed_common.study.plan import Plan


def stages_for(plan: Plan, design: Design) -> list[Stage]:
    privacy, copies, kinds = plan.privacy, plan.privacy.hospitals_per_patient, stages_of(design)
    recipes = {kind.name: kind.recipe(design, plan.stage_settings) for kind in kinds}
    mu, noises, guess = accounting.gaussian_mu(privacy.epsilon, privacy.delta) / copies, {}, None
    for name, recipe in reversed(recipes.items()):
        if recipe.share is None:
            guess = max(recipe.sampling_rate * math.sqrt(recipe.rounds) / mu, 0.5)
        else:
            noises[name] = max(math.sqrt(recipe.rounds / recipe.share) / mu, LEAST_NOISE)
            mu *= math.sqrt(1 - recipe.share)
    assert guess is not None

    def with_noise(noise: float) -> list[Stage]:
        return [
            Stage(
                name=kind.name,
                rounds=recipe.rounds,
                dimension=kind.dimension(design),
                sampling_rate=recipe.sampling_rate,
                bound=recipe.bound,
                noise_multiplier=noises.get(kind.name, noise),
            )
            for kind, recipe in zip(kinds, recipes.values(), strict=True)
        ]

    if (asked := plan.training.noise_multiplier) is None:
        return accounting.calibrate(with_noise, privacy.epsilon, privacy.delta, guess, copies)
    if (found := accounting.epsilon(with_noise(asked), privacy.delta, copies=copies)) > privacy.epsilon:
        raise UserError(
            f"With training.noise_multiplier = {asked:g} the study costs "
            f"ε = {accounting.round_up(found):.3f}, more than its budget of {privacy.epsilon:g}. "
            "Remove that setting, raise it, or run fewer rounds."
        )
    return with_noise(asked)
