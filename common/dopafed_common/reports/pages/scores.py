"""Scores as a report shows them, whether they are exact or noisy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dopafed_common.reports import figures
from dopafed_common.reports.pages.charts import Chart, Line
from dopafed_common.reports.summary import (
    ends_of,
    estimated,
    headline,
    private_headline,
    recall_words,
    words_on_intervals,
    words_on_means,
)
from dopafed_common.reports.tables import Rows, tables_of
from dopafed_common.tasks.figures import AnyPrivateScores, AnyScores, Figures, PrivateFigures
from dopafed_common.tasks.scores import HELD_OUT, PrivateScores, Scores

_CURVES_IN_A_CHART, _MAX_CHARTS = 7, 6
# A larger matrix could not be read, and result.json has it.
_MAX_MATRIX = 40
_ROC = "ROC curves, each against the rest", "False positive rate", "Recall"


@dataclass(frozen=True)
class Recall:
    name: str
    words: str
    value: float | None = None
    interval: Sequence[float] | None = None
    auc: str = ""


@dataclass(frozen=True)
class Panel:
    title: str
    caveat: str
    headline: Mapping[str, str]
    recalls: list[Recall]
    confusion: list[list[tuple[int, float]]]
    """Each cell's count, and its share of its row."""
    charts: list[Chart]
    details: Mapping[str, str] | None = None
    tables: Mapping[str, Rows] | None = None
    missing: str = ""
    """Why some classes have no curve."""
    margin: float = 0
    """Of each count in the matrix."""


def panels(test: AnyScores | None, evaluation: AnyPrivateScores | None, unit: str, whom: str) -> list[Panel]:
    exact = [_completed(_exact(test), test, unit)] if test and test.source != HELD_OUT else []
    return exact + ([_completed(_noisy(evaluation, unit, whom), evaluation, unit)] if evaluation else [])


def _completed(panel: Panel, scores: AnyScores | AnyPrivateScores, unit: str) -> Panel:
    curves = {name: own.calibration for name, own in scores.clinical.items()}
    calibration = _charts(curves, ("Calibration", "Predicted probability", "Share who have the class"), "without error")
    missing = _missing(scores) if isinstance(scores, Scores | PrivateScores) else ""
    charts, margin = panel.charts + calibration, scores.confusion_margin if isinstance(scores, PrivateScores) else 0
    return replace(panel, charts=charts, tables=tables_of(scores, unit), missing=missing, margin=margin)


def _missing(scores: Scores | PrivateScores) -> str:
    if scores.roc is None:
        return ""
    drawn = list(scores.roc)[: _CURVES_IN_A_CHART * _MAX_CHARTS]
    if isinstance(scores, Scores):
        cause = "the test set lacks examples with it, or without it"
    elif drawn and len(scores.recall) == 2 and scores.auc_by_finding is None:
        cause = "it would mirror that of the other class"
    else:
        cause = "the noise drowns its counts"
    reasons = {cause: [name for name in scores.recall if name not in scores.roc]}
    reasons["the page has room for only so many, and result.json has the others"] = list(scores.roc)[len(drawn) :]
    return " ".join(f"There is no ROC curve for {', '.join(names)}: {why}." for why, names in reasons.items() if names)


def _exact(scores: AnyScores) -> Panel:
    title = f"On {scores.images:,} test {scores.per}s: {scores.source}"
    if isinstance(scores, Figures):
        return _of_figures(title, "These scores are exact, and the guarantee does not cover the test images.", scores)
    recalls = []
    for name, value in scores.recall.items():
        interval, area = (scores.recall_interval or {}).get(name), (scores.auc_by_finding or {}).get(name)
        words = recall_words(scores, name)
        recalls.append(Recall(name, words, value, interval, "" if area is None else f"{area:.3f}"))
    drawn = "They take a patient's examples together."
    if not scores.patients:
        drawn = f"They take the {scores.per}s as independent, so they are too narrow if a patient has several."
    if any(own.at_specificity.aim is None for own in scores.clinical.values()):  # A result of format 2 or less.
        drawn = (
            "An earlier version of dopafed made them, and they can be too narrow. Its operating points show the rate "
            "that was asked for, which the threshold may not give. Score the model again before you quote them."
        )
    return Panel(
        title,
        "These scores are exact, and the guarantee does not cover the test images. The intervals are at 95%. "
        f"{drawn} {words_on_means(scores)}".strip(),
        headline(scores),
        recalls,
        _shaded(scores.confusion or []),
        _charts(scores.roc or {}),
    )


def _noisy(scores: AnyPrivateScores, unit: str, whom: str) -> Panel:
    title = f"On about {max(round(scores.patients), 0):,} {unit}s {whom}"
    if isinstance(scores, PrivateFigures):
        return _of_figures(title, "These sums left the hospitals with noise, within the study's budget.", scores)
    recalls = []
    for name, recall in scores.recall.items():
        area = estimated(scores.auc_by_finding.get(name), unit, ".3f") if scores.auc_by_finding else ""
        interval = ends_of(recall) if recall else None
        recalls.append(Recall(name, estimated(recall, unit), recall.value if recall else None, interval, area))
    return Panel(
        title,
        "These counts left the hospitals with noise, within the study's budget, and each can be off by about "
        f"{scores.confusion_margin:,.0f}. {words_on_intervals(scores)}",
        private_headline(scores, unit),
        recalls,
        _shaded(scores.confusion),
        _charts(scores.roc or {}),
    )


def _of_figures(title: str, caveat: str, scores: Figures | PrivateFigures) -> Panel:
    charts = [_plot(scores.plot, scores.measured_in)] if len(scores.plot) > 1 else []
    return Panel(
        title, f"{caveat} {figures.remarks(scores)}", figures.headline(scores), [], [], charts, figures.details(scores)
    )


def _plot(groups: Sequence[Sequence[float]], unit: str | None) -> Chart:
    names = ("the mean prediction", "one in ten is lower", "one in ten is higher")[: min(map(len, groups)) - 1]
    lines = [Line(name, [(group[0], group[place]) for group in groups]) for place, name in enumerate(names, 1)]
    low, high = min(map(min, groups)), max(map(max, groups))
    ending, high = f", in {unit}" if unit else "", high if high > low else low + max(abs(low), 1)
    lines.append(Line("without error", [(low, low), (high, high)], True))
    title = "Predicted against true values, in groups by the true value"
    return Chart(title, f"True{ending}", f"Predicted{ending}", high, high, lines, start=low)


def _shaded(confusion: Sequence[Sequence[float]]) -> list[list[tuple[int, float]]]:
    rows = confusion if len(confusion) <= _MAX_MATRIX else []
    totals = [sum(max(count, 0) for count in row) or 1 for row in rows]
    return [[(round(n), max(n, 0) / total) for n in row] for row, total in zip(rows, totals, strict=True)]


def _charts(
    curves: Mapping[str, list[list[float]]], names: tuple[str, str, str] = _ROC, diagonal: str = "a guess"
) -> list[Chart]:
    lines, guess = [Line(name, points) for name, points in curves.items()], Line(diagonal, [(0, 0), (1, 1)], True)
    groups = [lines[start : start + _CURVES_IN_A_CHART] for start in range(0, len(lines), _CURVES_IN_A_CHART)]
    return [Chart(*names, 1, 1, [*group, guess]) for group in groups[:_MAX_CHARTS]]
