"""Freezing a plan into a study: filling in the defaults, pinning the backbone and calibrating the noise.

docs/training.md says how the defaults were chosen.
"""

import logging
import math
import secrets
from collections.abc import Mapping
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import Embedder
from dopafed_common.models.spec import CnnSpec, HeadSpec, ModelSpec, OnBackbone, SqueezeNetSpec, TunedSpec
from dopafed_common.privacy import accounting
from dopafed_common.privacy.stage import LEAST_NOISE, MOST_DIMENSIONS, Stage, StageName
from dopafed_common.stages.evaluation import Evaluation, Tally
from dopafed_common.stages.voting import Distillation, vote_bound
from dopafed_common.study.plan import CNN, SQUEEZENET, EvaluationPlan, Plan, Unit
from dopafed_common.study.terms import Augmentation, Privacy, Study, Terms, dimensions, format_of, sums_features
from dopafed_server.planning.checkpoint import checkpoint_of
from dopafed_server.planning.tuning import tuning_of

log = logging.getLogger(__name__)

# A one-shot release is split, so that a lost round costs only a part of it.
_STATISTICS_ROUNDS = _EVALUATION_ROUNDS = 3
# Shares of μ², the budget in Gaussian differential privacy.
_COUNTS_SHARE, _COUNTS_AND_MEAN_SHARE = 0.01, 0.09
_COMPONENTS = 32
# A smaller pool's components miss too much of what tells the classes apart.
_POOL_FOR_COMPONENTS = 1000


def unit_of(plan: Plan) -> Unit:
    return plan.privacy.unit or "patient"


def require_complete(plan: Plan) -> tuple[list[str], list[str]]:
    """The classes and the hospitals, which only a simulation may leave out."""
    if plan.classes is None or plan.hospitals is None:
        field = "classes" if plan.classes is None else "hospitals"
        raise UserError(f'The study file lacks {field}. Add a line such as: {field} = ["first", "second", "third"]')
    return plan.classes, plan.hospitals


def model_spec(plan: Plan, pool_size: int, machine: Machine) -> ModelSpec:
    model = plan.model
    either: dict[str, Any] = {
        "ct_window": model.ct_window,
        "multi_label": plan.multi_label,
        "balanced": bool(plan.training.balance),
    }
    if model.name == CNN:
        return CnnSpec(image_size=model.size, width=model.width or 8, **either)
    if model.name == SQUEEZENET:
        if (checkpoint := checkpoint_of(plan)) is None:
            log.warning("squeezenet starts from random weights, and will learn little. Give it a checkpoint.")
        return SqueezeNetSpec(image_size=model.size, checkpoint=checkpoint.sha256 if checkpoint else None, **either)
    files, size = find_backbone(model.name), model.size
    layers = plan.layers
    tuning = tuning_of(model, files, layers) if model.tune else {}
    features = Embedder(files, size, machine, layers).feature_count()
    components = model.components
    if components is None:
        components = _COMPONENTS if pool_size >= _POOL_FOR_COMPONENTS and features > _COMPONENTS else 0
    if components and components >= min(pool_size, features):
        raise UserError(
            f"model.components ({components}) should be less than the number of images in data.public ({pool_size}) "
            f"and the backbone's features ({features})."
        )
    bias = 0.1 if unit_of(plan) == "patient" else 0.2
    return (TunedSpec if tuning else HeadSpec)(
        image_size=size,
        backbone=files.pin,
        features=features,
        components=components,
        bias=bias,
        middle=layers == "middle",
        mixed=layers == "mixed",
        **either,
        **tuning,
    )


def propose(
    plan: Plan,
    identities: Mapping[str, str],
    model: ModelSpec,
    pool_hash: str | None,
    distillation: Distillation | None = None,
    *,
    superlink: bool = False,
) -> Study:
    classes, hospitals = require_complete(plan)
    privacy, training, views = plan.privacy, plan.training, plan.training.augmentations
    asked = plan.evaluation or EvaluationPlan()
    evaluation = Evaluation(held_out=asked.held_out) if asked.share else None
    terms = {
        "name": plan.name,
        "nonce": secrets.token_hex(32),
        "classes": classes,
        "ordered": plan.ordered,
        "hospitals": {name: identities[name] for name in hospitals},
        "privacy": Privacy.model_validate(
            privacy.model_dump() | {"unit": unit_of(plan), "min_hospitals": privacy.quorum}
        ),
        "model": model,
        "public_pool": pool_hash,
        "stages": _stages(plan, model, len(classes), pool_hash is not None, distillation),
        "optimiser": training.model_dump(include={"learning_rate", "momentum", "seed", "balance"}),
        "distillation": distillation,
        "evaluation": evaluation,
        "superlink": superlink,
        "augmentation": views and Augmentation(views=views, flips=training.flips is not False),
    }
    return Study.read(Terms.checked(terms | {"format": format_of(terms)}, "The study").encoded())


def _stages(
    plan: Plan, model: ModelSpec, classes: int, has_pool: bool, distillation: Distillation | None
) -> list[Stage]:
    """The later stages get their shares of μ². The first that learns is calibrated to use all that is left."""
    privacy, asked = plan.privacy, plan.distillation
    mu, last = accounting.gaussian_mu(privacy.epsilon, privacy.delta) / privacy.hospitals_per_patient, []
    if share := (plan.evaluation or EvaluationPlan()).share:
        tally = Tally(classes, plan.trains + (distillation is not None), model.multi_label)
        noise = math.sqrt(_EVALUATION_ROUNDS / share) / mu
        last = [_unsampled("evaluation", _EVALUATION_ROUNDS, tally.classifiers * tally.size, 1.0, noise)]
        mu *= math.sqrt(1 - share)
    if asked is None or distillation is None:
        return _training_stages(plan, model, classes, has_pool, mu, last)
    images = distillation.pool.images

    def with_noise(noise: float) -> list[Stage]:
        return [_unsampled("voting", asked.rounds, images * classes, vote_bound(images), noise), *last]

    noise = math.sqrt(asked.rounds / asked.share) / mu
    if plan.trains:
        return _training_stages(plan, model, classes, has_pool, mu * math.sqrt(1 - asked.share), with_noise(noise))
    return accounting.calibrate(with_noise, privacy.epsilon, privacy.delta, noise, privacy.hospitals_per_patient)


def _unsampled(name: StageName, rounds: int, dimension: int, bound: float, noise: float) -> Stage:
    noise = max(noise, LEAST_NOISE)
    return Stage(name=name, rounds=rounds, dimension=dimension, sampling_rate=1.0, bound=bound, noise_multiplier=noise)


def _training_stages(
    plan: Plan, model: ModelSpec, classes: int, has_pool: bool, mu: float, later: list[Stage]
) -> list[Stage]:
    """Statistics, training and the `later` stages. Training gets all the budget that the others leave, about `mu`."""
    privacy, training = plan.privacy, plan.training
    sizes = dimensions(model, classes, has_pool)
    if sizes["training"] > MOST_DIMENSIONS:
        raise UserError(
            f"The model has {sizes['training']:,} parameters, and the most is {MOST_DIMENSIONS:,}. Train fewer of them."
        )
    if isinstance(model, OnBackbone):
        by_image = 0.7 if training.balance == "weights" else 0.5
        rounds, rate, clip = 100, 1.0, 0.05 if unit_of(plan) == "patient" else by_image
        if isinstance(model, TunedSpec):
            rate, clip = 0.1, clip * model.gain
    else:
        rounds, rate, clip = 150, 0.1, 0.5 if isinstance(model, CnnSpec) else 2.0
    rounds, rate, clip = training.rounds or rounds, training.sampling_rate or rate, training.clip or clip

    share = _COUNTS_AND_MEAN_SHARE if sums_features(model, has_pool) else _COUNTS_SHARE
    noise = math.sqrt(_STATISTICS_ROUNDS / share) / mu
    statistics = _unsampled("statistics", _STATISTICS_ROUNDS, sizes["statistics"], 1.0, noise)

    def with_noise(noise: float) -> list[Stage]:
        gradients = Stage(
            name="training",
            rounds=rounds,
            dimension=sizes["training"],
            sampling_rate=rate,
            bound=clip,
            noise_multiplier=noise,
        )
        return [statistics, gradients, *later]

    if training.noise_multiplier:
        stages = with_noise(training.noise_multiplier)
        if (found := accounting.epsilon(stages, privacy.delta, copies=privacy.hospitals_per_patient)) > privacy.epsilon:
            raise UserError(
                f"With training.noise_multiplier = {training.noise_multiplier:g} the study costs "
                f"ε = {accounting.round_up(found):.3f}, more than its budget of {privacy.epsilon:g}. "
                "Remove that setting, raise it, or run fewer rounds."
            )
        return stages
    guess = max(rate * math.sqrt(rounds) / mu, 0.5)
    return accounting.calibrate(with_noise, privacy.epsilon, privacy.delta, guess, privacy.hospitals_per_patient)
