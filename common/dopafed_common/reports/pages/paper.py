"""What an author takes from a report: a methods paragraph, a model card, tables as CSV and figures as SVG."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files

from dopafed_common.data.csv_export import csv_for_excel
from dopafed_common.reports.narrative import NOT_SCORED, facts, methods, notices
from dopafed_common.reports.pages.charts import Chart
from dopafed_common.reports.pages.rendering import render
from dopafed_common.reports.pages.scores import Panel
from dopafed_common.reports.result import Result
from dopafed_common.study.terms import Terms

FOR_THE_AUTHOR = (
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


def paper_files(terms: Terms, result: Result, scored: Mapping[str, Sequence[Panel]], spending: Chart) -> dict[str, str]:
    """By their names."""
    found = {"methods.txt": methods(terms, result) + "\n", "epsilon.svg": _svg(spending)}
    if result.survey:
        found["cohort.csv"] = _csv(result.survey.rows(result.privacy.unit))
    for model, own in zip(("model", "student")[not result.has_model :], scored.values(), strict=False):
        for panel in own:
            start = f"{model}-{'private' if panel.title.startswith('On about') else 'test'}"
            recalls = {f"Recall, {recall.name}": recall.words for recall in panel.recalls}
            scores = [["Score", "Value"], *map(list, {**panel.headline, **(panel.details or {}), **recalls}.items())]
            tables = {"scores": scores, **(panel.tables or {})}
            if panel.confusion:
                corner = f"True, by answer; each count ± {panel.margin:,.0f}" if panel.margin else "True, by answer"
                header = [corner, *(terms.model.task.words.confusion_columns or terms.classes)]
                rows = zip(terms.classes, panel.confusion, strict=False)
                tables["confusion"] = [header, *([name, *(str(count) for count, _ in row)] for name, row in rows)]
            found |= {f"{start}-{_slug(caption)}.csv": _csv(rows) for caption, rows in tables.items()}
            found |= {f"{start}-{n}-{_slug(chart.title)}.svg": _svg(chart) for n, chart in enumerate(panel.charts, 1)}
    return found | ({"model-card.md": _card(terms, result, scored)} if scored else {})


def _card(terms: Terms, result: Result, scored: Mapping[str, Sequence[Panel]]) -> str:
    def items(pairs: Mapping[str, str]) -> list[str]:
        return [f"- {_plain(name)}: {_plain(words)}" for name, words in pairs.items()]

    limits = (files("dopafed_common.reports.pages") / "templates" / "limits.txt").read_text(encoding="utf-8")
    lines = [f"# Model card: {_plain(result.study)}", "", "A research model, and not a medical device."]
    for words in notices(result):
        lines += ["", _plain(words)]
    lines += ["", "## The model", "", *items(facts(terms, result) | {"Study digest": result.digest})]
    lines += ["", "## How it was made", "", _plain(methods(terms, result))]
    for name, panels in scored.items():
        if not panels:
            lines += ["", f"## {_plain(name)}", "", NOT_SCORED]
        for panel in panels:
            lines += [
                "",
                f"## {_plain(name)}. {_plain(panel.title)}",
                "",
                *items(panel.headline),
                "",
                _plain(panel.caveat),
            ]
    lines += ["", "## What the privacy guarantee does not cover", ""]
    lines += [f"- {' '.join(limit.split())}" for limit in limits.split("\n\n")]
    return "\n".join([*lines, "", "## For the author to add", "", *(f"- {item}" for item in FOR_THE_AUTHOR), ""])


def _plain(text: str) -> str:
    """Markdown that shows the text as it is."""
    return re.sub(r"[\\`*_<>\[\]#|!&~]", r"\\\g<0>", text)


def _slug(words: str) -> str:
    return re.sub("[^a-z0-9]+", "-", words.lower().split(",")[0])[:40].strip("-")


def _csv(rows: Iterable[Sequence[str]]) -> str:
    """The text keeps its byte order mark, which Excel needs to read UTF-8."""
    return csv_for_excel(rows).decode()


def _svg(chart: Chart) -> str:
    return render("dopafed_common.reports.pages", "chart.svg", c=chart)
