"""The scores of survival as they are stored and shown, with and without noise."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field

from dopafed_common.schema import Document, unset
from dopafed_common.tasks.scores import (
    Exact,
    ExactScores,
    Figure,
    Fraction,
    Measure,
    Noisy,
    NoisyScores,
    Plot,
    ScoreDocument,
)

MEASURES = {
    "c_index": Measure("C-index", ".3f", guess=0.5),
    "auc": Measure("AUC", ".3f", guess=0.5),
    "brier": Measure("Brier score", ".3f", -1),
}
AT_A_HORIZON = {
    "auc": MEASURES["auc"],
    "brier": MEASURES["brier"],
    "predicted": Measure("Mean predicted risk", ".1%"),
    "observed": Measure("Observed risk", ".1%"),
    "calibration": Measure("Observed less predicted", "+.1%", is_share=False),
}
_MEANS = "The AUC and the Brier score are means over the horizons, and are weighted for censoring."


class Horizon(Document):
    """The scores at one time. One that cannot be known is left out."""

    time: float
    auc: Noisy = None
    """How often a patient who has had the event by then has a higher risk than one who has not."""
    brier: Noisy = None
    predicted: Noisy = None
    observed: Noisy = None
    """The risk by Kaplan-Meier."""
    calibration: Noisy = None
    """The observed risk less the mean predicted one."""
    groups: Annotated[list[Annotated[list[Fraction], Field(min_length=2, max_length=2)]], Field(max_length=20)]
    """The predicted and the observed risk, in groups by the former."""


class _WithHorizons(ScoreDocument):
    measures = MEASURES

    horizons: Annotated[list[Horizon], Field(max_length=5, exclude_if=unset)] = Field(default=[])

    def tables(self) -> dict[str, list[list[str]]]:
        tables = {"At each horizon": self._rows([("", self)])} if self.horizons else {}
        for column, groups in self.by.items():
            if any(own.horizons for own in groups.values()):
                tables[f"At each horizon by {column}"] = self._rows(list(groups.items()))
        return tables

    def _rows(self, groups: Sequence[tuple[str, Self]]) -> list[list[str]]:
        rows = [["Horizon", *(measure.name for measure in AT_A_HORIZON.values())]]
        for name, own in groups:
            for horizon in own.horizons:
                row = [f"{name}, {self._time(horizon)}" if name else self._time(horizon)]
                for key, measure in AT_A_HORIZON.items():
                    figure = getattr(horizon, key)
                    row.append(measure.in_words(figure) if figure else "too few to tell")
                rows.append(row)
        return rows

    def _time(self, horizon: Horizon) -> str:
        return f"{horizon.time:.10g} {self.measured_in or ''}".strip()

    def plots(self) -> list[Plot]:
        lines = {f"by {self._time(one)}": one.groups for one in self.horizons if len(one.groups) > 1}
        if not lines:
            return []
        end = min(1.05 * max(0.01, *(max(map(max, points)) for points in lines.values())), 1)
        lines["without error"] = [[0, 0], [end, end]]
        title = "Calibration, in groups by the predicted risk"
        return [Plot(title, "Predicted risk", "Observed risk", end, end, lines, {"without error"})]


class SurvivalScores(_WithHorizons, ExactScores):
    """Exact scores of predicted survival."""

    c_index: float | None = None
    """Harrell's. It is always written, since it tells this document from those of other tasks."""
    auc: Exact = None
    brier: Exact = None

    def remarks(self) -> str:
        return f"The C-index is Harrell's. {_MEANS}"


class NoisySurvivalScores(_WithHorizons, NoisyScores):
    """Noisy scores of predicted survival."""

    exact = SurvivalScores

    c_index: Figure | None = None
    auc: Noisy = None
    brier: Noisy = None

    def remarks(self) -> str:
        return f"{super().remarks()} {_MEANS}" if self.figures() else super().remarks()
