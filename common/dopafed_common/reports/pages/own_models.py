"""Hospitals' own models in words, and the page of one that `adapt` made."""

from dopafed_common.reports.adaptation import MODELS, Adaptation, OwnModels
from dopafed_common.reports.figures import in_words
from dopafed_common.reports.pages.rendering import render
from dopafed_common.reports.tables import Rows, as_table
from dopafed_common.tasks.figures import MEASURES, AnyScores


def adaptation_page(found: Adaptation) -> str:
    values = {"found": found, "rows": _three_models(found), "facts": _facts(found), "models": MODELS}
    return render("dopafed_common.reports.pages", "adaptation.html", **values)


def adaptation_summary(found: Adaptation) -> str:
    table = as_table(_three_models(found))
    return "\n".join([*_facts(found), "", *table, "", found.verdict.words, *found.notes, "", found.warning])


def by_hospital(own: OwnModels) -> tuple[str, Rows]:
    """A caption and a table."""
    rows = [
        [name, f"{scores.images:,}", *(in_words(own.measure, getattr(scores, model)) for model in MODELS)]
        for name, scores in own.hospitals.items()
    ]
    means = ["Mean", "", *(in_words(own.measure, own.mean_of(model)) for model in MODELS)]
    caption = f"{MEASURES[own.measure].name} at each hospital, on {own.scored_on}"
    return caption, [["Hospital", "Training images", *map(str.capitalize, MODELS)], *rows, means]


def _facts(found: Adaptation) -> list[str]:
    return [
        f"The study {found.study} was adapted with a linear head on {found.head}, fitted to {found.trained_on:,} "
        f"{found.unit}s. The shared model's answers count {found.weight_of_shared:.2f} times in it. Alone is the same "
        "kind of head without them.",
        f"All three are scored on {found.scored_on:,} other {found.unit}s: {found.adapted.source}. The intervals are "
        f"at 95%, from a bootstrap over {found.unit}s.",
    ]


def _three_models(found: Adaptation) -> Rows:
    def cell(scores: AnyScores, measure: str) -> str:
        low, high = (in_words(measure, end) for end in scores.intervals[measure])
        return f"{in_words(measure, getattr(scores, measure), getattr(scores, 'measured_in', None))} ({low} to {high})"

    measures = [key for key in found.adapted.intervals if all(key in one.intervals for one in found.scores.values())]
    rows = [
        [name.capitalize(), *(cell(scores, measure) for measure in measures)] for name, scores in found.scores.items()
    ]
    return [["Model", *(MEASURES[measure].name for measure in measures)], *rows]
