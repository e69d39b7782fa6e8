"""A survey's noisy counts, as result.json keeps them."""

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import group_names
from dopafed_common.schema import Document, Text
from dopafed_common.stages.design import Design
from dopafed_common.stages.table import SURVEY
from dopafed_common.tasks.private_scoring import Z_95
from dopafed_common.tasks.scores import Figure


class Survey(Document):
    """Counts of all the hospitals' patients. They are no sample, so their intervals allow only for the noise."""

    patients: Figure
    classes: dict[Text, Figure]
    columns: dict[Text, dict[Text, Figure]]

    @classmethod
    def of(cls, design: Design, total: NDArray[np.float64], noise: float) -> "Survey":
        """Read the counts from the survey's summed vector, whose entries have the standard deviation `noise`."""
        names = [
            ["patients"],
            design.task.metrics.survey(design.classes).names,
            *map(group_names, design.columns.values()),
        ]
        parts = np.split(total, np.cumsum(list(map(len, names)))[:-1])
        (patients,), classes, *columns = (
            [_count(value / scale, Z_95 * noise / scale) for value in part.tolist()]
            for part, scale in zip(parts, SURVEY.scales(design), strict=True)
        )
        tables = (dict(zip(*pair, strict=True)) for pair in zip(names[1:], [classes, *columns], strict=True))
        return cls(patients=patients, classes=next(tables), columns=dict(zip(design.columns, tables, strict=True)))

    def rows(self, unit: str) -> list[list[str]]:
        """Return the cohort table of a paper, with its header first. `unit` is what was counted."""

        def row(heading: str, name: str, count: Figure) -> list[str]:
            share = f"{min(count.value / everyone, 1):.0%}" if count.interval[0] > 0 and everyone else "too few to tell"
            return [heading, name, f"{count.value:,.0f} ± {count.margin:,.0f}", share]

        everyone, tables = self.patients.value, [("Label", self.classes), *self.columns.items()]
        rows = [row(heading, name, count) for heading, table in tables for name, count in table.items()]
        return [["Characteristic", "Group", f"{unit.capitalize()}s", "Share"], row("All", "", self.patients), *rows]


def _count(value: float, margin: float) -> Figure:
    return Figure(value=max(value, 0.0), margin=margin, interval=[max(value - margin, 0.0), max(value + margin, 0.0)])
