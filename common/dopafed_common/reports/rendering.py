"""Pages that need no script and no network, and the charts on them.

`render` fills a Jinja template. It escapes every value, and the page's content security policy forbids what might slip
through. Every chart is a `Chart`, which turns values into places, and the macro `drawing` in figures.html draws it. A
page wraps that drawing with the macro `chart`, and `Chart.svg` wraps it as a file of its own.
"""

import base64
import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, ClassVar, Literal

import jinja2

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'"
RENEWING = """setInterval(() => fetch(location.href, {method: "HEAD"}).then(
  () => location.reload(), () => { document.getElementById("gone").hidden = false; }), 5000);"""
"""The one script, which only a live page has. A page that simply loaded itself again would end with its server."""
_RENEWING_HASH = base64.b64encode(hashlib.sha256(RENEWING.encode()).digest()).decode()
LIVE_POLICY = f"{POLICY}; script-src 'sha256-{_RENEWING_HASH}'; connect-src 'self'"
REPORTS = "dopafed_common.reports"
_LETTER_WIDTH = 8
_MAX_TICKS = 6


def render(package: str, template: str, **values: Any) -> str:
    """Fill a template from the folder `templates` of `package`. It may extend page.html and import figures.html.

    With the value `live`, the page loads itself again every five seconds, whenever its server answers.
    """
    live = values.get("live", False)
    values |= {"live": live, "policy": LIVE_POLICY if live else POLICY, "renewing": RENEWING}
    return _environment(package).get_template(template).render(**values)


@functools.cache
def _environment(package: str) -> jinja2.Environment:
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(REPORTS)])
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def limits_of_the_guarantee() -> list[str]:
    """Return what the guarantee does not cover, one item on each line. Reports and reviews all show this list."""
    text = (files(REPORTS) / "templates" / "limits.txt").read_text(encoding="utf-8")
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]


@dataclass(frozen=True)
class Line:
    """A named series of (x, y) points."""

    name: str
    points: Sequence[Sequence[float]]
    style: Literal["solid", "dashed", "guide"] = "solid"
    """A guide, such as the diagonal of a ROC chart, is dashed and grey."""
    ranges: Sequence[tuple[float, float]] = ()
    """For each point, the lowest and the highest y of its error bar."""
    band: Sequence[Sequence[float]] = ()
    """The outline of a shaded area around it."""


@dataclass(frozen=True)
class Axis:
    """The name and the range of one axis."""

    name: str
    low: float
    high: float
    suffix: str = ""
    """It follows the number at each tick, as "%" does."""
    log_ticks: Sequence[float] = ()
    """If there are any, the scale is logarithmic and has its ticks at these values."""

    def fraction(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        if self.log_ticks:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the value and the label of each tick."""
        return [(value, f"{value:,g}{self.suffix}") for value in self.log_ticks or self._round_values()]

    def longest_label(self) -> int:
        """Return the width of the longest label, in the drawing's units."""
        return _LETTER_WIDTH * max((len(label) for _, label in self.ticks()), default=0)

    def _round_values(self) -> list[float]:
        span = self.high - self.low
        power = 10 ** math.floor(math.log10(span / 5))
        step = next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= _MAX_TICKS)
        first, last = math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9)
        return [count * step for count in range(first, last + 1)]


@dataclass(frozen=True)
class Chart:
    """A line chart. In the drawing's units, the origin is the top left corner of the area between the axes."""

    width: ClassVar[int] = 400
    height: ClassVar[int] = 260

    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    reached: float | None = None
    """A value on the x axis that is marked as reached."""

    def svg(self) -> str:
        """Return the chart as an SVG file, with its title and its legend."""
        return render(REPORTS, "chart.svg", c=self)

    def place_x(self, value: float) -> float:
        """Return the horizontal position of a value."""
        return round(self.width * self.x.fraction(value), 1)

    def place_y(self, value: float) -> float:
        """Return the vertical position of a value."""
        return round(self.height * (1 - self.y.fraction(value)), 1)

    def path(self, points: Sequence[Sequence[float]]) -> str:
        """Return the `points` of an SVG polyline or polygon."""
        return " ".join(f"{self.place_x(x)},{self.place_y(y)}" for x, y in points)

    @property
    def left(self) -> int:
        """The room for the name and the labels of the y axis."""
        return 28 + self.y.longest_label()

    @property
    def right(self) -> int:
        """The room for the half of the x axis's last label that stands out."""
        return 8 + self.x.longest_label() // 2

    @property
    def captioned_width(self) -> int:
        """The width to the right of the y axis in a file, which also holds the title and the legend."""
        longest = max([len(self.title), *(3 + len(line.name) for line in self.lines)])
        return max(self.width + self.right, _LETTER_WIDTH * longest)
