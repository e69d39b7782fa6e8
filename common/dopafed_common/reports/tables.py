"""The tables of a clinical paper, in words. The first row of each is its header."""

from dopafed_common.reports.figures import in_words
from dopafed_common.tasks.figures import MEASURES, AnyPrivateScores, AnyScores
from dopafed_common.tasks.readings import ExactReadings, Figure
from dopafed_common.tasks.subgroups import figures_of

Rows = list[list[str]]
ABOUT_GAPS = "Even between groups that do not differ, up to one gap in twenty has an interval that leaves out zero."


def as_table(rows: Rows) -> list[str]:
    """Markdown, which also reads well as it is."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]


def tables_of(scores: AnyScores | AnyPrivateScores, unit: str) -> dict[str, Rows]:
    """By their captions. `unit` is what a private score counts."""
    found = {f"By {column}": _by_group(scores, column, unit) for column in scores.by}
    return found | (
        {"Operating points": _points(scores), "Calibration": _calibration(scores)} if scores.clinical else {}
    )


def _by_group(scores: AnyScores | AnyPrivateScores, column: str, unit: str) -> Rows:
    groups, measured_in = scores.by[column], getattr(scores, "measured_in", None)
    figures = {name: figures_of(own) for name, own in groups.items()}
    keys = [key for key in MEASURES if any(key in own for own in figures.values())]
    counted = f"{scores.per}s" if isinstance(scores, ExactReadings) else f"{unit}s, about"
    rows = [["Group", counted.capitalize(), *(words for key in keys for words in (MEASURES[key].name, "Gap"))]]
    for name, own in groups.items():
        count, gaps = (
            own.images if isinstance(own, ExactReadings) else own.patients,
            scores.gaps.get(column, {}).get(name, {}),
        )
        rows.append([name, f"{max(count or 0, 0):,.0f}"])
        for key in keys:
            if key not in figures[name]:
                rows[-1] += ["too few to tell", ""]
            else:
                rows[-1] += [
                    in_words(key, figures[name][key], measured_in),
                    in_words(key, gaps[key]) if key in gaps else "reference",
                ]
    return rows


def _points(scores: AnyScores | AnyPrivateScores) -> Rows:
    rows = [["Class", "Threshold", "Sensitivity", "Specificity", "At prevalence", "PPV", "NPV", "Chosen for"]]
    for name, own in scores.clinical.items():
        for rate, point in ("specificity", own.at_specificity), ("sensitivity", own.at_sensitivity):
            rates, predictive = (
                map(_share, pair) for pair in ((point.sensitivity, point.specificity), (point.ppv, point.npv))
            )
            aim = f"{rate} {100 * point.aim:g}%" if point.aim else rate
            # A threshold with an aim is already as short as it can be. Rounding it would change its rates.
            threshold = f"{point.threshold:.9g}" if point.aim else f"{point.threshold:.3g}"
            rows.append([name, threshold, *rates, f"{own.prevalence:.1%}", *predictive, aim])
    return rows


def _calibration(scores: AnyScores | AnyPrivateScores) -> Rows:
    return [
        ["Class", "Calibration error"],
        *([name, _share(own.calibration_error)] for name, own in scores.clinical.items()),
    ]


def _share(figure: Figure | None) -> str:
    if figure is None:
        return "nobody gets this answer"
    has_interval = figure.interval[1] - figure.interval[0] > 1e-6  # Older results have none for a chosen rate.
    return in_words("accuracy", figure if has_interval else figure.value)
