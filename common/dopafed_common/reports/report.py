"""report.html, and the files that an author takes from it for a paper.

A report is made of the study, the result and the server's images. A hospital adds only which rounds it answered. Its ε
is accounted from the study here, and is never copied from the result. It tells what happened, which may be less than
the study planned. The files for a paper are a methods paragraph, a model card, tables as CSV and charts as SVG, and the
page carries them as downloads.
"""

import base64
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dopafed_common.data.text import csv_for_excel
from dopafed_common.errors import UserError
from dopafed_common.privacy.accounting import epsilon_over_rounds, round_up
from dopafed_common.reports import narrative
from dopafed_common.reports.adaptation import OwnModels, by_hospital
from dopafed_common.reports.curves import shown_curves
from dopafed_common.reports.narrative import Participation
from dopafed_common.reports.rendering import REPORTS, Axis, Chart, Line, limits_of_the_guarantee, render
from dopafed_common.reports.result import OwnReleases, ReportImages, Result, Stretch
from dopafed_common.reports.scores import ABOUT_GAPS, Panel, Rows
from dopafed_common.reports.summary import scored_models
from dopafed_common.study import describe
from dopafed_common.study.guarantee import ONLY_SCORES, Guarantee, accounted, unknown_noise
from dopafed_common.study.terms import Study, Terms

_FOR_THE_AUTHOR = (
    "The clinical question, the intended use and users, and the objectives.",
    "Each hospital's setting, devices and protocols, the dates, and who was eligible and how they were found.",
    "The reference standard: who labelled, how, whether blinded, and how well they agreed.",
    "How the images were de-identified, and how many patients each hospital left out, and why.",
    "How the size of the study was chosen, and which settings were tried before it.",
    "Known inequalities among the groups, and what the gaps between them mean in practice.",
    "An analysis of the cases that the model gets wrong, which only a hospital can make.",
    "Ethics approval, consent, registration, the protocol, funding, conflicts of interest and patients' involvement.",
    "Whether the model and the data are available, and the limitations.",
)

_epsilon_over_rounds = functools.lru_cache(maxsize=8)(epsilon_over_rounds)


def report(
    study: Study,
    result: Result,
    images: ReportImages | None = None,
    own: OwnReleases | None = None,
    *,
    live: bool = False,
    own_models: OwnModels | None = None,
    status: Mapping[str, str] | None = None,
) -> str:
    """Return the HTML of a study's report.

    `own` is what a hospital's ledger records of the study, and `own_models` is what a simulation's hospitals scored. A
    `live` report is of a study that is still running. It shows the server's `status`, and loads itself again.
    """
    if result.digest != study.digest:
        raise UserError("study.json and result.json are of different studies.")
    terms = study.terms
    result = result.model_copy(update={"privacy": accounted(terms)})
    rows = [narrative.participation(result, name, own) for name in terms.hospitals]
    design = describe.facts(terms) if live else narrative.facts(terms, result)
    downloads = {} if live else files_for_a_paper(study, result)
    return render(
        REPORTS,
        "report.html",
        study=study,
        terms=terms,
        result=result,
        live=live,
        status=status,
        notices=narrative.notices(result, live=live),
        planned=sum(stage.rounds for stage in terms.stages),
        cohort=result.survey.rows(result.privacy.unit) if result.survey else None,
        curves=shown_curves(result.survey),
        scored={} if live else _panels_by_heading(result),
        weights=result.weight_rows() if result.weights else None,
        about_weights=narrative.about_weights(terms),
        not_scored=narrative.NOT_SCORED,
        about_gaps=ABOUT_GAPS,
        own_models=by_hospital(own_models) if own_models else None,
        images=images.images if images else [],
        design=list(design.items()),
        probabilities=narrative.words_on_probabilities(terms, result),
        odds=f"{round_up(math.exp(result.privacy.epsilon), 1):,}" if result.privacy.epsilon < 20 else None,
        only_scores=ONLY_SCORES,
        observers=_observers(terms, result.privacy),
        spending=_spending(terms, result),
        stages=_stage_facts(terms, rows),
        participation=rows,
        attendance=[_timeline(terms, row) for row in rows],
        methods=narrative.methods(terms, result),
        downloads={name: base64.b64encode(text.encode()).decode() for name, text in downloads.items()},
        for_the_author=_FOR_THE_AUTHOR,
    )


def _panels_by_heading(result: Result) -> dict[str, list[Panel]]:
    headings = {"model": "The model", "student": f"The student, {result.student.network}"}
    return {headings[model]: panels for model, panels in scored_models(result).items()}


# The guarantee


class _Observer(NamedTuple):
    name: str
    known_hospitals: int
    """How many hospitals' noise this observer knows."""
    epsilon: float


def _observers(terms: Terms, stated: Guarantee) -> list[_Observer]:
    """Return the observers, beginning with the one whom the study's claim is about."""
    count, epsilons = stated.colluders, stated.observers
    breaker = _Observer("someone who breaks the masks", len(terms.hospitals) - 1, epsilons.broken_masks)
    if not count:
        return [_Observer("the server alone", 0, epsilons.server), breaker]
    hospitals = "1 hospital" if count == 1 else f"{count} hospitals"
    return [
        _Observer(f"the server together with {hospitals}", count, epsilons.colluders_and_server),
        _Observer("the server alone, if all hospitals are real", 0, epsilons.server),
        breaker,
    ]


def _spending(terms: Terms, result: Result) -> Chart:
    """Return the chart of each observer's ε over the rounds. The earlier points are upper bounds, on a coarser grid."""
    planned = sum(stage.rounds for stage in terms.stages)
    lines = []
    for name, known_hospitals, stated in _observers(terms, result.privacy):
        unknown, copies = unknown_noise(terms, known_hospitals, all_real=True), terms.privacy.hospitals_per_patient
        points = _epsilon_over_rounds(tuple(terms.sides[0]), terms.privacy.delta, unknown, copies)
        # A part of the study never costs more than the whole, whose figure is the finer one.
        earlier = [(rounds, min(bound, stated)) for rounds, bound in points if rounds < planned]
        lines.append(Line(name, [*earlier, (planned, stated)]))
    highest = max(line.points[-1][1] for line in lines)
    reached = result.rounds.done + result.rounds.lost if result.rounds.unused else None
    x, y = Axis("Round", 0, planned), Axis("ε", 0, 1.05 * max(highest, 0.01))
    return Chart("ε over the rounds, by observer", x, y, lines, reached)


# What left the hospitals


def _stage_facts(terms: Terms, rows: Sequence[Participation]) -> list[tuple[str, str]]:
    """Return each stage's name, and what a hospital released in it."""
    facts: list[tuple[str, str]] = []
    for stage in terms.stages:
        counts = {count for row in rows for count in row.count(stage.name)}
        most = max(counts)
        words = "nothing"
        if most:
            words = describe.stage_words(terms, stage.model_copy(update={"rounds": most})).partition(": ")[2]
        if len(counts) > 1:
            words = f"at most {words}"
        if most != stage.rounds:
            words += f". The plan allowed {stage.rounds:,}."
        facts.append((stage.name, words))
    return facts


class _Timeline(NamedTuple):
    hospital: str
    bars: list[tuple[int, int, bool]]
    """For each stretch: how many of the study's rounds precede it, its length, and whether a release is certain."""
    words: str


def _timeline(terms: Terms, row: Participation) -> _Timeline:
    *starts, planned = itertools.accumulate((stage.rounds for stage in terms.stages), initial=0)
    rounds_before = {stage.name: start for stage, start in zip(terms.stages, starts, strict=True)}
    others = {
        "No usable answer reached the server in": row.unanswered,
        "The server has no record of the answers in": row.unrecorded,
        "It failed, and sent nothing, in": row.failed,
    }
    bars = [
        (rounds_before[stretch.stage] + stretch.first - 1, stretch.length, stretches is row.released)
        for stretches in (row.released, *others.values())
        for stretch in stretches
        if stretch.stage in rounds_before
    ]
    parts = ["all" if row.count()[0] == planned else _rounds_in_words(row.released)]
    parts += [f"{opening} {_rounds_in_words(stretches)}" for opening, stretches in others.items() if stretches]
    if row.is_from_ledger:
        parts.append("This is from its own ledger")
    return _Timeline(row.hospital, bars, ". ".join(parts))


def _rounds_in_words(stretches: Sequence[Stretch]) -> str:
    def numbers(stretch: Stretch) -> str:
        return f"{stretch.first} to {stretch.last}" if stretch.length > 1 else str(stretch.first)

    stages = itertools.groupby(stretches, lambda stretch: stretch.stage)
    return "; ".join(f"{stage} {', '.join(map(numbers, group))}" for stage, group in stages) or "none"


# The files for a paper


def files_for_a_paper(study: Study, result: Result) -> dict[str, str]:
    """Return the text of each file for a paper, by the file's name."""
    terms = study.terms
    result = result.model_copy(update={"privacy": accounted(terms)})
    files = {"methods.txt": narrative.methods(terms, result) + "\n", "epsilon.svg": _spending(terms, result).svg()}
    if result.survey:
        files["cohort.csv"] = _csv(result.survey.rows(result.privacy.unit))
    for number, curves in enumerate(shown_curves(result.survey), 1):
        files[f"curves-{number}.csv"] = _csv(curves.rows)
        files |= {f"curves-{number}-{part}.svg": chart.svg() for part, chart in enumerate(curves.charts, 1)}
    if result.weights:
        files["column-weights.csv"] = _csv(result.weight_rows())
    scored = scored_models(result)
    for model, panels in scored.items():
        for panel in panels:
            prefix = f"{model}-test" if panel.source else f"{model}-private"
            for caption, rows in _paper_tables(terms, panel).items():
                files[f"{prefix}-{_slug(caption)}.csv"] = _csv(rows)
            for number, chart in enumerate(panel.charts, 1):
                files[f"{prefix}-{number}-{_slug(chart.title)}.svg"] = chart.svg()
    if scored:
        files["model-card.md"] = _model_card(terms, result)
    return files


def _paper_tables(terms: Terms, panel: Panel) -> dict[str, Rows]:
    scores = panel.headline | panel.details | panel.class_scores()
    tables = {"scores": [["Score", "Value"], *map(list, scores.items())], **panel.tables}
    if panel.confusion:
        corner = f"True, by answer; each count ± {panel.margin:,.0f}" if panel.margin else "True, by answer"
        header = [corner, *(terms.model.task.words.confusion_columns or terms.classes)]
        rows = zip(terms.classes, panel.confusion, strict=False)
        tables["confusion"] = [header, *([name, *(str(count) for count, _ in row)] for name, row in rows)]
    return tables


def _model_card(terms: Terms, result: Result) -> str:
    def items(texts: Iterable[str]) -> str:
        return "\n".join(f"- {text}" for text in texts)

    def named_items(values: Mapping[str, str]) -> str:
        return items(f"{_escaped(name)}: {_escaped(words)}" for name, words in values.items())

    blocks = [f"# Model card: {_escaped(result.study)}", "A research model, and not a medical device."]
    blocks += map(_escaped, narrative.notices(result))
    blocks += ["## The model", named_items(narrative.facts(terms, result) | {"Study digest": result.digest})]
    blocks += ["## How it was made", _escaped(narrative.methods(terms, result))]
    for heading, panels in _panels_by_heading(result).items():
        if not panels:
            blocks += [f"## {_escaped(heading)}", narrative.NOT_SCORED]
        for panel in panels:
            blocks += [f"## {_escaped(heading)}. {_escaped(panel.title)}", named_items(panel.headline)]
            blocks.append(_escaped(panel.caveat))
    blocks += ["## What the privacy guarantee does not cover", items(limits_of_the_guarantee())]
    blocks += ["## For the author to add", items(_FOR_THE_AUTHOR)]
    return "\n\n".join(blocks) + "\n"


def _escaped(text: str) -> str:
    """Return Markdown that shows the text as it is."""
    return re.sub(r"[\\`*_<>\[\]#|!&~]", r"\\\g<0>", text)


def _slug(words: str) -> str:
    return re.sub("[^a-z0-9]+", "-", words.lower().split(",")[0])[:40].strip("-")


def _csv(rows: Rows) -> str:
    """Return CSV text that keeps its byte order mark, which Excel needs to read UTF-8."""
    return csv_for_excel(rows).decode()
