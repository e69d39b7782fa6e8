"""A study in words, the same for the researcher who plans it and the hospital that reviews it."""

from dopafed_common.models.spec import (
    PUBLISHED_BACKBONES,
    BackbonePin,
    HeadSpec,
    ModelSpec,
    OnBackbone,
    SqueezeNetSpec,
    TunedSpec,
)
from dopafed_common.privacy.accounting import gaussian_mu
from dopafed_common.privacy.stage import Stage
from dopafed_common.stages.voting import Distillation, NetworkTeachers
from dopafed_common.study.guarantee import guarantee, in_words
from dopafed_common.study.terms import Terms


def design(terms: Terms) -> list[str]:
    """Each line is a subject, a colon and what the study says of it."""
    model, aug = terms.model, terms.augmentation
    return [
        f"{'Findings, any number to an image' if model.multi_label else 'Classes'}: {', '.join(terms.classes)}",
        *(
            [f"Rare classes: favoured by {balance}, from the noisy counts"]
            if (balance := terms.optimiser.balance)
            else []
        ),
        *([f"CT window: centre {window.centre:g}, width {window.width:g}"] if (window := model.ct_window) else []),
        *([f"Model: {_network(model)}, on images of {model.image_size} pixels"] if terms.trains else []),
        *([f"Backbone: {_provenance(model.backbone)}"] if isinstance(model, OnBackbone) else []),
        *([f"Augmentation: {aug.views} shifted{' or mirrored' * aug.flips} views of each image"] if aug else []),
        *(_distillation(terms, terms.distillation) if terms.distillation else []),
        *(_evaluation(terms, terms.evaluation.held_out) if terms.evaluation else []),
        f"Hospitals: {len(terms.hospitals)}, and at least {terms.privacy.min_hospitals} in every round",
    ]


def describe(terms: Terms) -> list[str]:
    return [
        *design(terms),
        "",
        "What leaves a hospital: noisy, masked sums. The server can read only their total over a round's hospitals.",
        *(f"  {stage_words(terms, stage)}" for stage in terms.stages),
        "",
        *in_words(guarantee(terms)),
    ]


def _network(model: ModelSpec) -> str:
    match model:
        case HeadSpec():
            return f"a linear head on {model.backbone.name}"
        case TunedSpec():
            part = f"its last {model.blocks} block{'s' * (model.blocks > 1)}" if model.blocks else "all of it"
            how = f" through LoRA of rank {model.rank}" if model.rank else ""
            return f"a linear head on {model.backbone.name}, training {part}{how}"
        case SqueezeNetSpec():
            return f"SqueezeNet 1.1, trained whole from {'a checkpoint' if model.checkpoint else 'random weights'}"
        case _:
            return "cnn, trained whole"


def _provenance(pin: BackbonePin) -> str:
    if pin.is_verified:
        return f"its name is verified, since its files have the hash of the published ones, {pin.sha256}"
    if pin.name in PUBLISHED_BACKBONES:
        return f"its name is NOT verified. Its files DIFFER from those published under it, with the hash {pin.sha256}"
    return f"its name is NOT verified, and any weights can carry it. Its files have the hash {pin.sha256}"


def _distillation(terms: Terms, distillation: Distillation) -> list[str]:
    model, teachers, pool = terms.model, distillation.teachers, distillation.pool
    if isinstance(teachers, NetworkTeachers):
        kind = f"{teachers.spec.network}, trained for {teachers.epochs} epochs"
        size = teachers.spec.image_size
    else:
        kind = f"linear heads on {model.backbone.name if isinstance(model, HeadSpec) else 'fixed pixel features'}"
        size = model.image_size
    return [
        f"Teachers: {teachers.count:,} in each hospital, which they never leave; {kind}, on images of {size} pixels",
        f"Public images: {pool.images:,} ({pool.size / 1e6:,.1f} MB), which the server sends after approval",
        f"Student: {distillation.student.network}, trained by the server on those images",
    ]


def _evaluation(terms: Terms, held_out: float) -> list[str]:
    stage = terms.stage("evaluation")
    mu = gaussian_mu(terms.privacy.epsilon, terms.privacy.delta) / terms.privacy.hospitals_per_patient
    share = stage.rounds / (stage.noise_multiplier * mu) ** 2
    return [
        f"Evaluation: {share:.0%} of the budget, on each hospital's test split, or on {held_out:.0%} of its patients "
        "if it has no splits"
    ]


def stage_words(terms: Terms, stage: Stage) -> str:
    unit = terms.privacy.unit
    contents = {
        "statistics": "class counts and the mean feature" if terms.sums_features else "class counts",
        "training": "gradients",
        "voting": "teachers' votes on the public images",
        "evaluation": f"counts of right and wrong answers on held-out {unit}s",
    }
    if stage.sums_teachers:
        limit = f"one {unit} changes one teacher, which moves a sum by at most {stage.bound:.1f}"
    else:
        limit = f"{stage.sampling_rate * 100:g}% of {unit}s, clipped to {stage.bound:g}"
    return (
        f"{stage.name}: {stage.rounds:,} sums of {contents[stage.name]}, {stage.dimension:,} numbers each; "
        f"{limit}, noise multiplier {stage.noise_multiplier:.2f}"
    )
