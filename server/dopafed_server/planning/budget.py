"""Sharing a study's budget out among its stages.

Shares are of μ², the budget in Gaussian differential privacy, where they simply add up. The patients who train and
those who are held out each have the whole budget. One stage has no share of its own. Its noise is calibrated with the
accountant, so that it uses all that the others leave.
"""

import math
from collections.abc import Sequence

from dopafed_common.errors import UserError
from dopafed_common.privacy import accounting
from dopafed_common.privacy.stage import MIN_NOISE, Stage
from dopafed_common.stages.design import Design
from dopafed_common.stages.kind import StageKind
from dopafed_common.stages.table import stages_of
from dopafed_common.study.plan import Plan


def stages_for(plan: Plan, design: Design) -> list[Stage]:
    privacy, copies, kinds = plan.privacy, plan.privacy.hospitals_per_patient, stages_of(design)
    recipes = {kind.name: kind.recipe(design, plan.stage_settings) for kind in kinds}
    training, holding = ([kind for kind in kinds if kind.reads_held_out == side] for side in (False, True))
    training, holding = (training, holding) if training else (holding, [])
    noises, guess = {}, None
    # Nothing is calibrated for the held-out patients, so their stages leave the headroom themselves.
    for side, target in ((training, privacy.epsilon), (holding, privacy.epsilon * (1 - 1.01 * accounting.HEADROOM))):
        mu = accounting.gaussian_mu(target, privacy.delta) / copies
        for kind in reversed(side):
            recipe = recipes[kind.name]
            if recipe.share is None:
                guess = max(recipe.sampling_rate * math.sqrt(recipe.rounds) / mu, 0.5)
            else:
                noises[kind.name] = max(math.sqrt(recipe.rounds / recipe.share) / mu, MIN_NOISE)
                mu *= math.sqrt(1 - recipe.share)
    assert guess is not None

    def with_noise(noise: float, side: Sequence[StageKind] = training) -> list[Stage]:
        return [
            Stage(
                name=kind.name,
                rounds=recipes[kind.name].rounds,
                dimension=kind.dimension(design),
                sampling_rate=recipes[kind.name].sampling_rate,
                bound=recipes[kind.name].bound,
                noise_multiplier=noises.get(kind.name, noise),
            )
            for kind in side
        ]

    held_out = with_noise(guess, holding)
    asked = plan.training.noise_multiplier
    if asked is None:
        stages = accounting.calibrate(with_noise, privacy.epsilon, privacy.delta, guess, copies, held_out)
    else:
        stages = with_noise(asked)
        found = accounting.epsilon(stages, privacy.delta, held_out=held_out, copies=copies)
        if found > privacy.epsilon:
            raise UserError(
                f"With training.noise_multiplier = {asked:g} the study costs "
                f"ε = {accounting.round_up(found):.3f}, more than its budget of {privacy.epsilon:g}. "
                "Remove that setting, raise it, or run fewer rounds."
            )
    return sorted(stages + held_out, key=lambda stage: list(recipes).index(stage.name))
