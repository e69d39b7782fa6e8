"""Making a study of a plan: filling in every default, and sharing the budget out among the stages.

Shares are of μ², the budget in Gaussian differential privacy, where they simply add up. The patients who train and
those who are held out each have the whole budget. One stage has no share of its own. Its noise is calibrated with the
accountant, so that it uses all that the others leave.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.models.spec import ModelSpec
from dopafed_common.privacy import accounting
from dopafed_common.privacy.stage import MIN_NOISE, Stage
from dopafed_common.stages.design import Augmentation, Design, Distillation, Evaluation
from dopafed_common.stages.table import StageKind, stages_of
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Privacy, Study, Terms
from dopafed_server.planning.earlier import earlier_model, validation_of


def require_complete(plan: Plan) -> tuple[list[str], list[str]]:
    """Return the plan's classes and hospitals, or refuse a plan that lacks them. Only a simulation's may."""
    classes = plan.classes or plan.task.labels.default_classes
    key = plan.task.labels.undeclared
    if key:
        raise UserError(f"The study file lacks what {plan.task.name} needs. Add a line such as: {key}")
    for name, column in plan.model.inputs.items():
        if not column.is_declared:
            raise UserError(
                f"Under [model.inputs], give {name} its range or its categories, as in {{ range = [0, 100] }}"
            )
    if classes is None or plan.hospitals is None:
        field = "classes" if classes is None else "hospitals"
        raise UserError(f'The study file lacks {field}. Add a line such as: {field} = ["first", "second", "third"]')
    return list(classes), plan.hospitals


def propose(
    plan: Plan,
    identities: Mapping[str, str],
    model: ModelSpec,
    pool_hash: str | None,
    distillation: Distillation | None = None,
    *,
    superlink: bool = False,
) -> Study:
    """Return a new study with a fresh nonce. `identities` has each hospital's key, by its name."""
    earlier = earlier_model(plan)
    classes, hospitals = require_complete(plan)
    privacy, training, asked = plan.privacy, plan.training, plan.stage_settings.evaluation
    views, evaluation = training.augmentations, asked.model_dump(exclude={"share", "validate_model"})
    if asked.by and asked.by not in plan.columns:
        raise UserError(f'evaluation.by: declare its groups under [columns], such as: {asked.by} = ["first", "second"]')
    keys = {name: identities[name] for name in hospitals}
    trains = plan.trains or (plan.learns and distillation is None)
    knows_field_of_view = plan.field_of_view or plan.data.test or pool_hash
    is_scored = plan.validates or (asked.share and plan.learns)
    design = Design(
        model=model,
        classes=classes,
        unit=plan.unit,
        has_pool=pool_hash is not None,
        trains=trains,
        balance=training.balance,
        augmentation=Augmentation(views=views, flips=training.flips is not False) if views else None,
        distillation=distillation,
        evaluation=Evaluation(**evaluation) if is_scored else None,
        is_continued=earlier is not None and not plan.validates,
        columns=plan.columns,
        surveys=plan.survey is not None,
        validation=validation_of(plan, earlier, keys),
        measures_field_of_view=trains and model.segments_volumes and not knows_field_of_view,
        measures_appearance=trains and model.example.has_images and not model.centred_features and pool_hash is None,
    )
    terms: dict[str, Any] = {
        "name": plan.name,
        "about": plan.about,
        "nonce": secrets.token_hex(32),
        "ordered": plan.ordered,
        "hospitals": keys,
        "privacy": Privacy.model_validate(privacy.model_dump() | {"unit": plan.unit, "min_hospitals": privacy.quorum}),
        "public_pool": pool_hash,
        "stages": stages_for(plan, design),
        "optimiser": training.model_dump(include={"learning_rate", "momentum", "seed", "balance"}),
        "superlink": superlink,
        "start_from": earlier.sha256 if earlier and design.is_continued else None,
    }
    terms |= {key: value for key, value in vars(design).items() if key in Terms.model_fields}
    return Study.read(Terms.checked(terms, "The study").encoded())


def stages_for(plan: Plan, design: Design) -> list[Stage]:
    """Return the design's stages in their order, with the noise that spends the plan's budget."""
    privacy, copies, kinds = plan.privacy, plan.privacy.hospitals_per_patient, stages_of(design)
    recipes = {kind.name: kind.recipe(design, plan.stage_settings) for kind in kinds}
    training, holding = ([kind for kind in kinds if kind.reads_held_out == side] for side in (False, True))
    if not training:  # A validation reads everybody, so its one stage is calibrated like training.
        training, holding = holding, []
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
