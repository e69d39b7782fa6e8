"""A study in words, the same for the researcher who plans it and the hospital that reviews it."""

from dopafed_common.models.spec import HeadSpec
from dopafed_common.study.frozen import Terms
from dopafed_common.study.guarantee import guarantee, in_words


def describe(terms: Terms) -> list[str]:
    model, unit = terms.model, terms.privacy.unit
    network = f"a linear head on {model.backbone.name}" if isinstance(model, HeadSpec) else "cnn, trained whole"
    contents = {
        "statistics": "class counts and the mean feature" if terms.sums_features else "class counts",
        "training": "gradients",
    }
    return [
        f"Classes: {', '.join(terms.classes)}",
        f"Model: {network}, on images of {model.image_size} pixels",
        f"Hospitals: {len(terms.hospitals)}, and at least {terms.privacy.min_hospitals} in every round",
        "",
        "What leaves a hospital: noisy, masked sums. The server can read only their total over a round's hospitals.",
        *(
            f"  {stage.name}: {stage.rounds:,} sums of {contents[stage.name]}, {stage.dimension:,} numbers each; "
            f"{stage.sampling_rate * 100:g}% of {unit}s, clipped to {stage.bound:g}, noise multiplier "
            f"{stage.noise_multiplier:.2f}"
            for stage in terms.stages
        ),
        "",
        *in_words(guarantee(terms)),
    ]
