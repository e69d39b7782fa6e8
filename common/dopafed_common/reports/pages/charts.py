"""Line charts, as the numbers that an SVG needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 400, 260
_LETTER = 8
"""The width that a letter is given."""


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Sequence[float]]
    dashed: bool = False


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    length: float
    """In the picture's units."""
    is_upright: bool = False

    def place(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(self.length * (1 - share if self.is_upright else share), 1)

    @property
    def step(self) -> float:
        """A round distance between ticks, of which the axis has at most six."""
        span = self.high - self.low
        power = 10 ** math.floor(math.log10(span / 5))
        return next(factor * power for factor in (1, 2, 5, 10) if span / (factor * power) <= 6)

    def ticks(self) -> list[tuple[float, str]]:
        """The place and the label of each."""
        counts = range(math.ceil(self.low / self.step - 1e-9), int(self.high / self.step + 1e-9) + 1)
        return [(self.place(count * self.step), f"{count * self.step:,g}") for count in counts]


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    y_name: str
    x_end: float
    y_end: float
    lines: list[Line]
    reached: float | None = None
    """Where to mark the x axis."""
    width: int = WIDTH
    height: int = HEIGHT
    start: float = 0
    """Of both axes."""

    @property
    def x(self) -> Axis:
        return Axis(self.start, self.x_end, self.width)

    @property
    def y(self) -> Axis:
        return Axis(self.start, self.y_end, self.height, is_upright=True)

    @property
    def left(self) -> int:
        """The room for the name and the labels of the y axis."""
        return 28 + _LETTER * max((len(label) for _, label in self.y.ticks()), default=0)

    @property
    def right(self) -> int:
        """The room for the half of the x axis's last label that stands out."""
        return 8 + _LETTER * max((len(label) for _, label in self.x.ticks()), default=0) // 2

    @property
    def captioned_width(self) -> int:
        """The width to the right of the y axis in a file that also holds the title and the legend."""
        longest = max([len(self.title), *(3 + len(line.name) for line in self.lines)])
        return max(self.width + self.right, _LETTER * longest)

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x.place(x)},{self.y.place(y)}" for x, y in line.points)
