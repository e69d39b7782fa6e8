"""Making a study of a plan, with every default filled in."""

import secrets
from collections.abc import Mapping

from dopafed_common.errors import UserError
from dopafed_common.models.spec import ModelSpec
from dopafed_common.stages.design import Augmentation, Design, Distillation, Evaluation
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Privacy, Study, Terms
from dopafed_server.planning.budget import stages_for
from dopafed_server.planning.earlier import earlier_model, validation_of


def require_complete(plan: Plan) -> tuple[list[str], list[str]]:
    """The classes and the hospitals, which only a simulation may leave out."""
    classes = plan.classes or plan.task.default_classes
    key = plan.task.undeclared
    if key:
        raise UserError(f"The study file lacks what {plan.task.name} needs. Add a line such as: {key}")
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
    earlier = earlier_model(plan)
    classes, hospitals = require_complete(plan)
    privacy, training, asked = plan.privacy, plan.training, plan.stage_settings.evaluation
    views, evaluation = training.augmentations, asked.model_dump(exclude={"share", "validate_model"})
    if asked.by and asked.by not in plan.columns:
        raise UserError(f'evaluation.by: declare its groups under [columns], such as: {asked.by} = ["first", "second"]')
    trains = plan.trains or (plan.learns and distillation is None)
    segments_volumes = model.outlines is not None and model.outlines.is_of_volumes
    knows_field_of_view = plan.field_of_view or plan.data.test or pool_hash
    design = Design(
        model=model,
        classes=classes,
        unit=plan.unit,
        has_pool=pool_hash is not None,
        trains=trains,
        balance=training.balance,
        augmentation=Augmentation(views=views, flips=training.flips is not False) if views else None,
        distillation=distillation,
        evaluation=Evaluation(**evaluation) if plan.validates or (asked.share and plan.learns) else None,
        is_continued=earlier is not None and not plan.validates,
        columns=plan.columns,
        surveys=plan.survey is not None,
        validation=validation_of(plan, earlier, {name: identities[name] for name in hospitals}),
        measures_field_of_view=trains and segments_volumes and not knows_field_of_view,
        measures_appearance=trains and not model.centred_features and pool_hash is None,
    )
    terms = {
        "name": plan.name,
        "about": plan.about,
        "nonce": secrets.token_hex(32),
        "classes": classes,
        "ordered": plan.ordered,
        "hospitals": {name: identities[name] for name in hospitals},
        "privacy": Privacy.model_validate(privacy.model_dump() | {"unit": plan.unit, "min_hospitals": privacy.quorum}),
        "model": model,
        "public_pool": pool_hash,
        "stages": stages_for(plan, design),
        "optimiser": training.model_dump(include={"learning_rate", "momentum", "seed", "balance"}),
        "distillation": distillation,
        "evaluation": design.evaluation,
        "superlink": superlink,
        "augmentation": design.augmentation,
        "start_from": earlier.sha256 if earlier and design.is_continued else None,
        "columns": plan.columns,
        "surveys": design.surveys,
        "validation": design.validation,
        "measures_field_of_view": design.measures_field_of_view,
        "measures_appearance": design.measures_appearance,
    }
    return Study.read(Terms.checked(terms, "The study").encoded())
