"""Line charts, as the numbers that an SVG needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 400, 260


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Sequence[float]]
    dashed: bool = False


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

    def x(self, value: float) -> float:
        return round(self.width * value / self.x_end, 1)

    def y(self, value: float) -> float:
        return round(self.height * (1 - value / self.y_end), 1)

    def path(self, line: Line) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in line.points)

    @staticmethod
    def ticks(end: float) -> list[tuple[float, str]]:
        power = 10 ** math.floor(math.log10(end / 5))
        step = next(factor * power for factor in (1, 2, 5, 10) if end / (factor * power) <= 6)
        return [(count * step, f"{count * step:,g}") for count in range(int(end / step + 1e-9) + 1)]
