"""The scores of regression and of segmentation in words."""

from collections.abc import Mapping

from dopafed_common.tasks.figures import MEASURES, Figures, PrivateFigures
from dopafed_common.tasks.readings import Figure
from dopafed_common.tasks.subgroups import figures_of


def in_words(key: str, value: float | Figure, unit: str | None = None) -> str:
    measure = MEASURES[key]
    ending = f" {unit}" if unit and measure.has_unit else ""
    if not isinstance(value, Figure):
        return f"{value:{measure.style}}{ending}"
    low, high = value.interval
    return f"{value.value:{measure.style}}{ending} ({low:{measure.style}} to {high:{measure.style}})"


def headline(scores: Figures | PrivateFigures) -> dict[str, str]:
    known = {key: value for key, value in scores if key in MEASURES and value is not None} | figures_of(scores)
    return {MEASURES[key].name: in_words(key, value, scores.measured_in) for key, value in known.items()}


def details(scores: Figures | PrivateFigures) -> dict[str, str]:
    groups: Mapping[str, Mapping] = {"a constant guess": scores.constant_guess, **scores.by_structure}
    return {
        f"{MEASURES[key].name}, {name}": in_words(key, value, scores.measured_in)
        for name, own in groups.items()
        for key, value in own.items()
    }


def remarks(scores: Figures | PrivateFigures) -> str:
    if isinstance(scores, Figures):
        if scores.dice is None:
            return "The constant guess is the best one for these examples: their median, or for RMSE their mean."
        return (
            f"Each is a mean over {scores.per}s. The surface distance is the 95% Hausdorff distance, where both "
            "outlines have the structure."
        )
    first = next(((key, one) for key, one in scores if isinstance(one, Figure)), None)
    if first is None:
        return "They are too few to tell any score from the noise."
    margin = in_words(first[0], first[1].margin, scores.measured_in)
    words = (
        "The intervals are at 95%, and allow for the noise and for the chance of who was scored. The noise "
        f"alone moves {MEASURES[first[0]].in_a_sentence} by up to {margin}."
    )
    if scores.largest_error is None:
        return words
    largest = in_words("mae", scores.largest_error, scores.measured_in)
    return f"{words} An error above {largest} counts as that much. The constant guess is the noisy median of training."
