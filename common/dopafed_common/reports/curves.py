"""A survey's curves as tables and charts."""

from typing import NamedTuple

from dopafed_common.reports.rendering import Axis, Chart, Line
from dopafed_common.reports.result import Survey
from dopafed_common.reports.scores import CURVES_IN_A_CHART, Rows, as_table
from dopafed_common.tasks.scores import Curves, Figure, Measure

_SHARE = Measure("Share", ".0%")


class ShownCurves(NamedTuple):
    """All that is shown of the curves by one column, or of everyone's."""

    caption: str
    rows: Rows
    charts: list[Chart]
    remark: str

    def as_lines(self) -> list[str]:
        """Return the table and the remark as text."""
        return [self.caption, *as_table(self.rows), self.remark]


def shown_curves(survey: Survey | None) -> list[ShownCurves]:
    """Return what is shown of a survey's curves, if it has any."""
    found = survey.all_curves() if survey else {}
    return [ShownCurves(caption, _rows(own), _charts(caption, own), own.remark) for caption, own in found.items()]


def _rows(curves: Curves) -> Rows:
    def cell(shares: list[Figure], number: int) -> str:
        return _SHARE.in_words(shares[number]) if number < len(shares) else "too few to tell"

    rows = [[curves.x_name, *curves.groups]]
    for number, place in enumerate(curves.places):
        rows.append([f"{place:,.10g}", *(cell(shares, number) for shares in curves.groups.values())])
    return rows


def _charts(caption: str, curves: Curves) -> list[Chart]:
    """Every curve starts at 1."""
    lines = []
    for name, shares in curves.groups.items():
        known = list(zip(curves.places, shares, strict=False))
        low, high = ([(place, share.interval[end]) for place, share in known] for end in (0, 1))
        points = [(place, share.value) for place, share in known]
        if known:
            lines.append(Line(name, [(0, 1), *points], band=[(0, 1), *high, *reversed(low)]))
    x, y = Axis(curves.x_name, 0, max(*curves.places, 1e-9)), Axis(curves.y_name, 0, 1)
    starts = range(0, len(lines), CURVES_IN_A_CHART)
    return [Chart(caption, x, y, lines[start : start + CURVES_IN_A_CHART]) for start in starts]
