"""What an author takes from a report: a methods paragraph, a model card, tables as CSV and figures as SVG."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files

from dopafed_common.results.pages.charts import Chart
from dopafed_common.results.pages.rendering import render
from dopafed_common.results.pages.scores import Panel
from dopafed_common.results.result import Result
from dopafed_common.results.summary import words_on_decision, words_on_validation
from dopafed_common.study.describe import facts
from dopafed_common.study.guarantee import ONLY_SCORES
from dopafed_common.study.terms import Terms
from dopafed_common.terminal import as_text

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


def methods(terms: Terms, result: Result) -> str:
    privacy, unit, design = result.privacy, result.privacy.unit, terms.design
    sentences = [
        f"A federated study of {result.hospitals} hospitals was simulated on one machine. Classes, ranges and groups "
        "that its study file did not declare were read from the data, which the guarantee does not cover."
        if result.seconds  # Only a simulation times itself.
        else f"{result.hospitals} hospitals took part in a federated study, in which no image or label left a hospital."
    ]
    if terms.surveys:
        sentences.append(f"They counted their {unit}s by {' and '.join(['label', *terms.columns])}.")
    if terms.trains:
        stage = terms.stage("training")
        sentences.append(
            f"They trained {terms.model.words}, on images of {terms.model.image_size} pixels, for {stage.rounds:,} "
            f"rounds of DP-SGD with a sampling rate of {stage.sampling_rate:g}, a clipping bound of {stage.bound:g} "
            f"and a noise multiplier of {stage.noise_multiplier:.2f}."
        )
    if terms.distillation:
        sentences.append(
            f"Teachers inside the hospitals cast noisy votes on {terms.distillation.pool.images:,} public images, from "
            f"which a {terms.distillation.student.network} student was trained."
        )
    if terms.validation:
        sentences += [f"They scored a finished model, {terms.model.words}.", str(words_on_validation(result))]
    elif terms.evaluation:
        sentences.append(f"Performance was measured on {unit}s whom each hospital held out from training.")
    if design.evaluation:
        by = f", also by {design.evaluation.by}" if design.evaluation.by else ""
        sentences.append(
            f"Scores were computed from noisy sums{by}, and their 95% intervals include noise and sampling."
        )
    others = f" together with up to {privacy.colluders} of the hospitals" if privacy.colluders else " alone"
    software = ", ".join(f"{name} {version}" for name, version in result.versions.items()) or "dopafed"
    sentences += [
        f"Each hospital clipped every {unit}'s contribution, added its share of discrete Gaussian noise, and sent the "
        "sum under pairwise masks, so that the server could read only the total.",
        f"The whole study is (ε = {privacy.epsilon:g}, δ = {privacy.delta:g})-differentially private for adding or "
        f"removing one {unit}, by a privacy loss distribution accountant, against the server{others}.",
        *[f"A patient with several {unit}s is protected less."] * (unit != "patient"),
        *["It does not cover the earlier model that training began from."] * bool(privacy.start_from),
        *[ONLY_SCORES] * bool(privacy.validated),
        *["It assumes that the operator of the Flower SuperLink shipped dopafed's code."] * privacy.trusts_superlink,
        f"The guarantee does not cover more colluders, a patient at more than {privacy.hospitals_per_patient} of the "
        "hospitals or under two ids, response times, the server's own images, or settings that were chosen by looking "
        "at private data.",
        f"Of the rounds, {result.rounds.done:,} were completed and {result.rounds.lost:,} lost.",
        f"The server ran {software}.",
    ]
    return " ".join(sentences)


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

    limits = (files("dopafed_common.results.pages") / "templates" / "limits.txt").read_text(encoding="utf-8")
    lines = [f"# Model card: {_plain(result.study)}", "", "A research model, and not a medical device."]
    lines += [_plain(words) for words in [words_on_decision(result)] if words]
    lines += ["", "## The model", "", *items(facts(terms) | {"Study digest": result.digest})]
    lines += ["", "## How it was made", "", _plain(methods(terms, result))]
    for name, panels in scored.items():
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
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return text.getvalue()


def _svg(chart: Chart) -> str:
    return render("dopafed_common.results.pages", "chart.svg", c=chart)
