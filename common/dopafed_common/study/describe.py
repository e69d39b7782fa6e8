"""A study in words, the same for the researcher who plans it and the hospital that reviews it."""

from collections.abc import Collection

from dopafed_common.data.categories import group_names
from dopafed_common.inputs.backbones.pin import PUBLISHED_BACKBONES, BackbonePin
from dopafed_common.privacy.accounting import gaussian_mu
from dopafed_common.privacy.stage import Neighbours, Stage
from dopafed_common.stages.table import STAGES
from dopafed_common.study.guarantee import checked_claim, in_words
from dopafed_common.study.terms import Terms


def facts(terms: Terms, missed: Collection[str] = ()) -> dict[str, str]:
    """Return what a study says, by subject. The `missed` stages had no complete round, and so made nothing."""
    model, design = terms.model, terms.design
    mu = gaussian_mu(terms.privacy.epsilon, terms.privacy.delta) / terms.privacy.hospitals_per_patient
    found = terms.about.facts | model.task.words.facts(terms.classes)
    per = model.input.per
    if per.description:
        found["Examples"] = per.description
    if model.microns_per_pixel:
        found["Tiles"] = f"{per.cut.tile_microns:.4g} µm wide, at {model.microns_per_pixel:g} µm a pixel"
    if model.channels:
        found["Channels"] = f"{', '.join(model.channels)}; one that an example lacks counts as all zeros"
    if model.series:
        found["DICOM series"] = model.series.words
    window = model.ct_window
    if window:
        found["CT window"] = f"centre {window.centre:g}, width {window.width:g}"
    found |= {f"Column {name}": ", ".join(group_names(column)) for name, column in terms.columns.items()}
    for stage in terms.stages:
        own = STAGES[stage.name].facts(design, stage.rounds / (stage.noise_multiplier * mu) ** 2)
        if own and stage.name in missed:
            own = {next(iter(own)): f"none; it was planned, but no round of {stage.name} was completed"}
        found |= own
    found |= model.facts
    if terms.start_from:
        found["Starts from"] = f"an earlier study's model, whose file has the SHA-256 {terms.start_from}"
    if model.pin:
        found["Backbone"] = _provenance(model.pin)
    return found | {"Hospitals": f"{len(terms.hospitals)}, and at least {terms.privacy.min_hospitals} in every round"}


def describe(terms: Terms) -> list[str]:
    """Return the lines that describe a study, its stages and its guarantee. Refuse one that claims too small an ε."""
    return [
        *(f"{subject}: {words}" for subject, words in facts(terms).items()),
        "",
        "What leaves a hospital: noisy, masked sums. The server can read only their total over a round's hospitals.",
        *(f"  {stage_words(terms, stage)}" for stage in terms.stages),
        "",
        *in_words(checked_claim(terms)),
    ]


def _provenance(pin: BackbonePin) -> str:
    if pin.is_verified:
        return f"its name is verified, since its files have the hash of the published ones, {pin.sha256}"
    if pin.name in PUBLISHED_BACKBONES:
        return f"its name is NOT verified. Its files DIFFER from those published under it, with the hash {pin.sha256}"
    return f"its name is NOT verified, and any weights can carry it. Its files have the hash {pin.sha256}"


def stage_words(terms: Terms, stage: Stage) -> str:
    """Say in one line what a stage sums, how often, and with what bound and noise."""
    unit, kind = terms.privacy.unit, STAGES[stage.name]
    if kind.neighbours is Neighbours.CHANGES:
        limit = f"one {unit} changes one teacher, which moves a sum by at most {stage.bound:.1f}"
    else:
        limit = f"{stage.sampling_rate * 100:g}% of {unit}s, clipped to {stage.bound:g}"
    return (
        f"{stage.name}: {stage.rounds:,} sums of {kind.contents(terms.design)}, {stage.dimension:,} numbers each; "
        f"{limit}, noise multiplier {stage.noise_multiplier:.2f}"
    )
