"""The scores of the tasks that have no confusion matrix, and the table of all headline measures."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from dopafed_common.data.example_types import IMAGE, ExampleTypeName
from dopafed_common.schema import Text, absent, unset
from dopafed_common.tasks.readings import ExactReadings, Figure, Readings
from dopafed_common.tasks.scores import HELD_OUT, PrivateScores, Scores


class Measure(NamedTuple):
    name: str
    style: str
    sign: int = 1
    """It is −1 if less is better."""
    is_share: bool = True
    """Whether it lies between 0 and 1."""
    has_unit: bool = False

    @property
    def in_a_sentence(self) -> str:
        return self.name if self.name[1:] != self.name[1:].lower() or len(self.name) < 5 else self.name.lower()


MEASURES = {
    "accuracy": Measure("Accuracy", ".1%"),
    "balanced_accuracy": Measure("Balanced accuracy", ".1%"),
    "auc": Measure("AUC", ".3f"),
    "dice": Measure("Dice", ".3f"),
    "iou": Measure("IoU", ".3f"),
    "surface_distance": Measure("Surface distance", ",.4g", -1, is_share=False, has_unit=True),
    "mae": Measure("Mean absolute error", ",.4g", -1, is_share=False, has_unit=True),
    "rmse": Measure("RMSE", ",.4g", -1, is_share=False, has_unit=True),
    "r2": Measure("R²", ".3f", is_share=False),
}
MeasureKey = Literal["dice", "iou", "surface_distance", "mae", "rmse", "r2"]
Exact = Annotated[float | None, Field(exclude_if=absent)]
Plot = Annotated[
    list[Annotated[list[float], Field(min_length=2, max_length=4)]], Field(max_length=100, exclude_if=unset)
]
"""For groups of examples: the mean true value, the mean prediction and, if they are known, its deciles 1 and 9."""


class Figures(ExactReadings):
    per: Annotated[ExampleTypeName, Field(exclude_if=lambda name: name == IMAGE.name)] = IMAGE.name
    dice: Exact = None
    iou: Exact = None
    surface_distance: Exact = None
    mae: Exact = None
    rmse: Exact = None
    r2: Exact = None
    measured_in: Annotated[Text | None, Field(exclude_if=absent)] = None
    constant_guess: Annotated[dict[MeasureKey, float], Field(exclude_if=unset)] = Field(default={})
    by_structure: Annotated[dict[Text, dict[MeasureKey, float]], Field(exclude_if=unset)] = Field(default={})
    plot: Plot = Field(default=[])
    by: Annotated[dict[Text, dict[Text, "Figures"]], Field(exclude_if=unset)] = Field(default={})


Noisy = Annotated[Figure | None, Field(exclude_if=absent)]


class PrivateFigures(Readings):
    """On the hospitals' held-out patients, who each count once. A score that the noise drowns is absent."""

    patients: float
    dice: Noisy = None
    mae: Noisy = None
    rmse: Noisy = None
    r2: Noisy = None
    measured_in: Annotated[Text | None, Field(exclude_if=absent)] = None
    largest_error: Exact = None
    """A larger one counts as this large."""
    constant_guess: Annotated[dict[MeasureKey, Figure], Field(exclude_if=unset)] = Field(default={})
    by_structure: Annotated[dict[Text, dict[MeasureKey, Figure]], Field(exclude_if=unset)] = Field(default={})
    plot: Plot = Field(default=[])
    by: Annotated[dict[Text, dict[Text, "PrivateFigures"]], Field(exclude_if=unset)] = Field(default={})

    def plainly(self) -> Figures | None:
        """In the form of a test set's scores, if any is known."""
        values: dict[str, Any] = {key: one.value for key, one in self if isinstance(one, Figure)}
        if not values:
            return None
        intervals, margins = (
            {key: getattr(getattr(self, key), part) for key in values} for part in ("interval", "margin")
        )
        return Figures(
            source=HELD_OUT,
            patients=self.patients,
            measured_in=self.measured_in,
            intervals=intervals,
            margins=margins,
            **values,
        )


AnyScores = Scores | Figures
AnyPrivateScores = PrivateScores | PrivateFigures
