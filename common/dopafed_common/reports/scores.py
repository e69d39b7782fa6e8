"""Scores in words, tables and charts, for every task and for every place that shows them.

Every document of scores becomes a `Panel` here. Most give their own words and plots. Those of classes and findings also
get a confusion matrix, recalls and ROC curves. The report, the files for a paper, the summaries and `evaluate` show
only panels, so they cannot word one score in two ways.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dopafed_common.reports.rendering import Axis, Chart, Line
from dopafed_common.tasks.scores import (
    HELD_OUT,
    Clinical,
    Estimate,
    ExactScores,
    Figure,
    KappaEstimate,
    NoisyScores,
    PrivateScores,
    Scores,
)
from dopafed_common.tasks.table import MEASURES, AnyPrivateScores, AnyScores

Rows = list[list[str]]
"""A table of text, whose first row is its header."""
Curves = Mapping[str, Sequence[Sequence[float]]]

ABOUT_GAPS = "Even between groups that do not differ, up to one gap in twenty has an interval that leaves out zero."
_NOISY_INTERVALS = "The intervals are at 95%, and allow for the noise and for the chance of who was scored."
_NOT_COVERED = "These scores are exact, and the guarantee does not cover the test images."
CURVES_IN_A_CHART, _MAX_CHARTS = 7, 6
_MAX_MATRIX = 40  # A larger confusion matrix could not be read, and result.json has it.
_NAMES_ABSENCE = re.compile(
    r"(?<![a-z])(no|non|not|none|normal|healthy|negative|benign|control|absent|clear|uninfected)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Recall:
    """One class's recall, and in a study of findings its AUC."""

    name: str
    words: str
    value: float | None
    interval: Sequence[float] | None
    auc: str


@dataclass
class Panel:
    """All that is shown of one model's scores on one set of examples."""

    scored_on: str
    """The examples in words, such as "1,200 test images"."""
    source: str | None
    """Where exact scores come from. Noisy scores have none."""
    headline: dict[str, str] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)
    recalls: list[Recall] = field(default_factory=list)
    remark: str = ""
    """What is said right under the scores, in text too."""
    preface: str = ""
    """What the report says before the remark."""
    warnings: list[str] = field(default_factory=list)
    """Why the headline may mislead, for a reader who sees nothing else."""
    confusion: list[list[tuple[int, float]]] = field(default_factory=list)
    """Each cell's count, and its share of its row."""
    margin: float = 0
    """How far the noise can move each count of the confusion matrix."""
    charts: list[Chart] = field(default_factory=list)
    missing: str = ""
    """Why some classes have no curve or no rows."""
    tables: dict[str, Rows] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"On {self.scored_on}: {self.source}" if self.source else f"On {self.scored_on}"

    @property
    def caveat(self) -> str:
        return f"{self.preface} {self.remark}".strip()

    def class_scores(self) -> dict[str, str]:
        """Return the scores of single classes, by their captions."""
        areas = {f"AUC, {recall.name}": recall.auc for recall in self.recalls if recall.auc}
        return areas | {f"Recall, {recall.name}": recall.words for recall in self.recalls}

    def as_lines(self, title: str) -> list[str]:
        """Return the panel as text under a title."""
        lines = [title, *aligned(self.headline | self.details | self.class_scores())]
        if self.remark:
            lines.append(f"  {self.remark}")
        for caption, rows in self.tables.items():
            is_by_group = caption.startswith("By ")
            # Many classes have too many operating points for text, so those are left to the report.
            if is_by_group or len(self.recalls) <= 2:
                lines += ["", f"  {caption}", *(f"  {row}" for row in as_table(rows))]
            if is_by_group:
                lines.append(f"  {ABOUT_GAPS}")
        return lines


def panels(test: AnyScores | None, evaluation: AnyPrivateScores | None, unit: str, whom: str) -> list[Panel]:
    """Return the panels of a model's test scores and of its evaluation at the hospitals, as far as it has them.

    `unit` is what the evaluation counts, and `whom` follows that count, as in "held out at the hospitals".
    """
    found = []
    if test and test.source != HELD_OUT:  # Otherwise the test scores only repeat the evaluation.
        found.append(_exact_panel(test))
    if evaluation:
        scored_on = f"about {max(round(evaluation.patients), 0):,} {unit}s {whom}"
        found.append(_filled(Panel(scored_on, None), evaluation, unit))
    return found


def in_lines(title: str, scores: AnyScores) -> list[str]:
    """Return exact scores as text under a title."""
    return _exact_panel(scores).as_lines(title)


def _exact_panel(scores: AnyScores) -> Panel:
    return _filled(Panel(f"{scores.images:,} test {scores.per}s", scores.source), scores, "")


def _filled(panel: Panel, scores: AnyScores | AnyPrivateScores, unit: str) -> Panel:
    if isinstance(scores, Scores):
        _add_exact_classes(panel, scores)
    elif isinstance(scores, PrivateScores):
        _add_noisy_classes(panel, scores, unit)
    else:
        _add_own_words(panel, scores)
    panel.tables = scores.tables() | tables_of(scores, unit)
    for key, figure in scores.figures().items():
        measure = scores.measures[key]
        if measure.guess is not None and figure.interval[0] <= measure.guess:
            panel.warnings.append(f"Its {measure.name} is not clearly better than that of a guess.")
    return panel


# Single scores and tables as text


def in_words(key: str, value: float | Figure, unit: str | None = None) -> str:
    """Format a value of the measure `key`, with its interval if it has one. Only some measures show the `unit`."""
    return MEASURES[key].in_words(value, unit)


def estimated(estimate: Estimate | KappaEstimate | None, unit: str, style: str = ".1%") -> str:
    """Format a noisy score with its interval, or say that the noise drowns it."""
    if estimate is None:
        return f"too few {unit}s to tell"
    low, high = _interval_of(estimate)
    return f"{estimate.value:{style}} ({low:{style}} to {high:{style}})"


def _interval_of(estimate: Estimate | KappaEstimate) -> list[float]:
    if estimate.interval:
        return estimate.interval
    # A result of format 1 has only the margin from noise.
    lowest = -1 if isinstance(estimate, KappaEstimate) else 0
    return [max(estimate.value - estimate.margin, lowest), min(estimate.value + estimate.margin, 1)]


def aligned(values: Mapping[str, str]) -> list[str]:
    """Return an indented line for each name and value, with the values in one column."""
    width = max(map(len, values), default=0)
    return [f"  {name:<{width}}  {value}" for name, value in values.items()]


def as_table(rows: Rows) -> list[str]:
    """Return the lines of a Markdown table, which also reads well as it is."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]


# Classes and findings


def _add_exact_classes(panel: Panel, scores: Scores) -> None:
    figures = scores.figures()

    def words(key: str, if_unknown: str = "needs images with and without") -> str:
        value = figures.get(key, getattr(scores, key))
        return if_unknown if value is None else in_words(key, value)

    panel.headline["Accuracy"] = words("accuracy", "not in the test set")
    panel.headline["Balanced accuracy"] = words("balanced_accuracy")
    if scores.kappa is not None:
        panel.headline["Quadratic kappa"] = f"{scores.kappa:.3f}"
    panel.headline["AUC"] = words("auc")

    for name, value in scores.recall.items():
        interval = (scores.recall_interval or {}).get(name)
        recall = "not in the test set" if value is None else f"{value:.1%}"
        if interval:
            recall += f" ({interval[0]:.1%} to {interval[1]:.1%})"
        area = ""
        if scores.auc_by_finding:
            auc = scores.auc_by_finding.get(name)
            area = "needs images with and without" if auc is None else f"{auc:.3f}"
        panel.recalls.append(Recall(name, recall, value, interval, area))

    panel.preface = f"{_NOT_COVERED} The intervals are at 95%. {_about_exact_intervals(scores)}"
    if scores.unscored and scores.balanced_accuracy is not None:
        names = ", ".join(scores.unscored)
        panel.remark = f"Balanced accuracy and AUC leave out {names}, for lack of examples with or without it."
        panel.warnings.append(panel.remark)
    _add_classes(panel, scores, "the test set lacks examples with it, or without it")


def _about_exact_intervals(scores: Scores) -> str:
    if any(own.at_specificity.aim is None for own in scores.clinical.values()):  # A result of format 2 or less.
        return (
            "An earlier version of dopafed made them, and they can be too narrow. Its operating points show the rate "
            "that was asked for, which the threshold may not give. Score the model again before you quote them."
        )
    if scores.patients:
        return "They take a patient's examples together."
    return f"They take the {scores.per}s as independent, so they are too narrow if a patient has several."


def _add_noisy_classes(panel: Panel, scores: PrivateScores, unit: str) -> None:
    panel.headline["Accuracy"] = estimated(scores.accuracy, unit)
    panel.headline["Balanced accuracy"] = estimated(scores.balanced_accuracy, unit)
    if scores.kappa:
        panel.headline["Quadratic kappa"] = estimated(scores.kappa, unit, ".3f")
    panel.headline["AUC"] = estimated(scores.auc, unit, ".3f")

    for name, recall in scores.recall.items():
        area = estimated(scores.auc_by_finding.get(name), unit, ".3f") if scores.auc_by_finding else ""
        value, interval = (recall.value, _interval_of(recall)) if recall else (None, None)
        panel.recalls.append(Recall(name, estimated(recall, unit), value, interval, area))

    panel.margin = scores.confusion_margin
    panel.preface = (
        "These counts left the hospitals with noise, within the study's budget, and each can be off by about "
        f"{scores.confusion_margin:,.0f}."
    )
    panel.remark = _NOISY_INTERVALS
    estimates = [scores.accuracy, scores.balanced_accuracy, scores.auc, scores.kappa, *scores.recall.values()]
    if any(one and not one.interval for one in estimates):  # A result of format 1.
        panel.remark = "The intervals are at 95%. They allow for the noise, and not for the chance of who was scored."
    elif scores.accuracy:
        panel.remark += f" The noise alone moves accuracy by up to {100 * scores.accuracy.margin:.1f} points."
    _add_classes(panel, scores, "the noise drowns its counts")


def _add_classes(panel: Panel, scores: Scores | PrivateScores, why_no_curve: str) -> None:
    """Add what exact and noisy scores of classes share: the confusion matrix, the charts and a weak class."""
    if len(scores.confusion or []) <= _MAX_MATRIX:
        for row in scores.confusion or []:
            total = sum(max(count, 0) for count in row) or 1
            panel.confusion.append([(round(count), max(count, 0) / total) for count in row])

    curves: Curves = scores.roc or {}
    reasons = {why_no_curve: [name for name in scores.recall if name not in curves]}
    pair = _positive_and_negative(scores)
    if pair and curves:
        positive, negative = pair
        # Noisy scores keep only the first class's curve.
        curves = {positive: curves.get(positive) or [(1 - y, 1 - x) for x, y in reversed(curves[negative])]}
        reasons = {"it would mirror that of the other class": [negative]}
    undrawn = list(curves)[CURVES_IN_A_CHART * _MAX_CHARTS :]
    reasons["the page has room for only so many, and result.json has the others"] = undrawn
    if scores.roc is not None:
        sentences = [f"There is no ROC curve for {', '.join(names)}: {why}." for why, names in reasons.items() if names]
        panel.missing = " ".join(sentences)
    shown = _shown_classes(scores)
    if len(shown) < len(scores.clinical):
        panel.missing += (
            " The other class's operating points and calibration mirror those shown, and are in result.json."
        )

    calibration = {name: own.calibration for name, own in shown.items()}
    panel.charts += _rate_charts(
        "ROC curves, each against the rest", "False positive rate", "Recall", curves, "a guess"
    )
    panel.charts += _rate_charts(
        "Calibration", "Predicted probability", "Share who have the class", calibration, "without error"
    )

    weak = [recall for recall in panel.recalls if recall.value is not None and recall.value < 0.5]
    if weak:
        weakest = min(weak, key=lambda recall: recall.value or 0)
        others = f", and below 50% for {len(weak) - 1} more" if len(weak) > 1 else ""
        panel.warnings.append(f"Its recall is only {weakest.words} for {weakest.name}{others}.")


def _positive_and_negative(scores: AnyScores | AnyPrivateScores) -> tuple[str, str] | None:
    """Return the classes of a choice between two, with the one to show first. Return None for any other task.

    The second class counts as positive, unless only its name says that nothing was found. The choice changes no score.
    """
    if not isinstance(scores, Scores | PrivateScores) or len(scores.recall) != 2 or scores.auc_by_finding is not None:
        return None
    first, second = scores.recall
    if _NAMES_ABSENCE.search(second) and not _NAMES_ABSENCE.search(first):
        return first, second
    return second, first


def _shown_classes(scores: AnyScores | AnyPrivateScores) -> dict[str, Clinical]:
    """Return each class's operating points and calibration, without a class that only mirrors the other.

    Two classes do not mirror each other if the user asked for a prevalence, or for two different rates.
    """
    pair = _positive_and_negative(scores)
    if not pair or len(scores.clinical) < 2:
        return scores.clinical
    positive, negative = (scores.clinical[name] for name in pair)
    has_same_aims = positive.at_specificity.aim == positive.at_sensitivity.aim
    if has_same_aims and abs(positive.prevalence + negative.prevalence - 1) < 1e-3:
        return {pair[0]: positive}
    return scores.clinical


def _rate_charts(title: str, x_name: str, y_name: str, curves: Curves, diagonal: str) -> list[Chart]:
    """Return charts of curves in the unit square, with a few curves and the diagonal in each."""
    lines = [Line(name, points) for name, points in curves.items()]
    guide = Line(diagonal, [(0, 0), (1, 1)], "guide")
    groups = [lines[start : start + CURVES_IN_A_CHART] for start in range(0, len(lines), CURVES_IN_A_CHART)]
    return [Chart(title, Axis(x_name, 0, 1), Axis(y_name, 0, 1), [*group, guide]) for group in groups[:_MAX_CHARTS]]


def _add_own_words(panel: Panel, scores: AnyScores | AnyPrivateScores) -> None:
    """Add what the scores of any other task say of themselves."""
    panel.headline, panel.details, panel.remark = scores.headline(), scores.details(), scores.remarks()
    panel.preface = _NOT_COVERED
    if isinstance(scores, NoisyScores):
        panel.preface = "These sums left the hospitals with noise, within the study's budget."
    for plot in scores.plots():
        lines = [Line(name, points, "guide" if name in plot.guides else "solid") for name, points in plot.lines.items()]
        x, y = Axis(plot.x_name, plot.start, plot.x_end), Axis(plot.y_name, plot.start, plot.y_end)
        panel.charts.append(Chart(plot.title, x, y, lines))


# The tables of a clinical paper


def tables_of(scores: AnyScores | AnyPrivateScores, unit: str) -> dict[str, Rows]:
    """Return the tables of subgroups, operating points and calibration. `unit` is what noisy scores count."""
    tables = {f"By {column}": _by_group(scores, column, unit) for column in scores.by}
    classes = _shown_classes(scores)
    if classes:
        errors = [[name, _rate(own.calibration_error)] for name, own in classes.items()]
        tables["Operating points"] = _operating_points(classes)
        tables["Calibration"] = [["Class", "Calibration error"], *errors]
    return tables


def _by_group(scores: AnyScores | AnyPrivateScores, column: str, unit: str) -> Rows:
    groups, measures = scores.by[column], scores.measures
    figures = {name: own.figures() for name, own in groups.items()}
    keys = [key for key in measures if any(key in own for own in figures.values())]
    counted = f"{scores.per}s" if isinstance(scores, ExactScores) else f"{unit}s, about"
    rows = [["Group", counted.capitalize(), *(words for key in keys for words in (measures[key].name, "Gap"))]]
    for name, own in groups.items():
        count = own.images if isinstance(own, ExactScores) else own.patients
        gaps = scores.gaps.get(column, {}).get(name, {})
        row = [name, f"{max(count or 0, 0):,.0f}"]
        for key in keys:
            if key in figures[name]:
                gap = measures[key].in_words(gaps[key]) if key in gaps else "reference"
                row += [measures[key].in_words(figures[name][key], scores.measured_in), gap]
            else:
                row += ["too few to tell", ""]
        rows.append(row)
    return rows


def _operating_points(classes: Mapping[str, Clinical]) -> Rows:
    rows = [["Class", "Threshold", "Sensitivity", "Specificity", "At prevalence", "PPV", "NPV", "Chosen for"]]
    for name, own in classes.items():
        for rate, point in ("specificity", own.at_specificity), ("sensitivity", own.at_sensitivity):
            aim = f"{rate} {100 * point.aim:g}%" if point.aim else rate
            # A threshold with an aim is already as short as it can be. Rounding it would change its rates.
            threshold = f"{point.threshold:.9g}" if point.aim else f"{point.threshold:.3g}"
            rates = [_rate(point.sensitivity), _rate(point.specificity)]
            rows.append([name, threshold, *rates, f"{own.prevalence:.1%}", _rate(point.ppv), _rate(point.npv), aim])
    return rows


def _rate(figure: Figure | None) -> str:
    if figure is None:
        return "nobody gets this answer"
    has_interval = figure.interval[1] - figure.interval[0] > 1e-6  # Older results have none for a chosen rate.
    return in_words("accuracy", figure if has_interval else figure.value)
