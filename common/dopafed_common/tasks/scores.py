"""Scores as result.json keeps them: exact ones on a test set, and noisy ones on the hospitals' held-out patients."""

from typing import Annotated

from pydantic import Field

from dopafed_common.data.example_types import IMAGE, ExampleTypeName
from dopafed_common.schema import Document, Text, absent, unset
from dopafed_common.tasks.readings import ExactReadings, Readings, ScoreBins

Fraction = Annotated[float, Field(ge=0, le=1)]
Curves = Annotated[
    dict[Text, list[Annotated[list[Fraction], Field(min_length=2, max_length=2)]]] | None, Field(exclude_if=absent)
]
"""For each class that has one, its ROC curve: points of the false positive rate and the recall."""
Kappa = Annotated[float, Field(ge=-1, le=1)]
HELD_OUT = "the hospitals' held-out patients, with noise"


class Scores(ExactReadings):
    per: Annotated[ExampleTypeName, Field(exclude_if=lambda name: name == IMAGE.name)] = IMAGE.name
    accuracy: Fraction | None
    """None for a subgroup that is too small."""
    balanced_accuracy: Fraction | None
    """Over the classes that have examples with and without them. None if noise drowns a class's recall."""
    auc: Fraction | None
    """Each class against the rest, averaged over the classes in the test set. None if there is only one."""
    recall: dict[Text, Fraction | None]
    """None for a class that the test set lacks."""
    auc_by_finding: Annotated[dict[Text, Fraction | None] | None, Field(exclude_if=absent)] = None
    """In a multi-label study, where the scores above are means over the findings."""
    kappa: Annotated[Kappa | None, Field(exclude_if=absent)] = None
    """Quadratic, for ordered classes."""
    confusion: Annotated[list[list[Annotated[int, Field(ge=0, le=2**53)]]] | None, Field(exclude_if=absent)] = None
    """As in `PrivateScores`."""
    recall_interval: Annotated[
        dict[Text, Annotated[list[Fraction], Field(min_length=2, max_length=2)]] | None, Field(exclude_if=absent)
    ] = None
    """At 95%. It is Wilson's, unless a patient is known to have several examples."""
    roc: Curves = None
    by: Annotated[dict[Text, dict[Text, "Scores"]], Field(exclude_if=unset)] = Field(default={})

    @property
    def unscored(self) -> list[str]:
        """The classes that the means over classes leave out, because no example has them or every example does."""
        return [name for name, value in (self.auc_by_finding or self.recall).items() if value is None]


class Estimate(Document):
    value: Fraction
    margin: Annotated[float, Field(ge=0)]
    """The noise stays within this 19 times in 20. The chance of who was held out is not in it."""
    interval: Annotated[list[Fraction] | None, Field(min_length=2, max_length=2, exclude_if=absent)] = None
    """At 95%, for the noise and that chance together. Results of format 1 have none."""


class KappaEstimate(Document):
    value: Kappa
    margin: Annotated[float, Field(ge=0)]
    interval: Annotated[list[Kappa] | None, Field(min_length=2, max_length=2, exclude_if=absent)] = None


class PrivateScores(Readings):
    """Scores on the hospitals' held-out patients, who each count once. None where the noise drowns a score."""

    patients: float
    """Noisy, like the confusion matrix. In a study by image, images."""
    confusion: list[list[float]]
    """True class × predicted class. For each finding, a row: true negatives, false positives, misses and hits."""
    confusion_margin: float
    accuracy: Estimate | None
    balanced_accuracy: Estimate | None
    auc: Estimate | None
    recall: dict[Text, Estimate | None]
    auc_by_finding: Annotated[dict[Text, Estimate | None] | None, Field(exclude_if=absent)] = None
    kappa: Annotated[KappaEstimate | None, Field(exclude_if=absent)] = None
    roc: Curves = None
    bins: Annotated[dict[Text, ScoreBins], Field(exclude_if=unset)] = Field(default={})
    by: Annotated[dict[Text, dict[Text, "PrivateScores"]], Field(exclude_if=unset)] = Field(default={})

    def plainly(self) -> Scores | None:
        """In the form of a test set's scores, if enough is known."""
        if self.accuracy is None:
            return None
        estimates = {name: one for name, one in self if isinstance(one, Estimate | KappaEstimate)}
        for key in ("recall", "auc_by_finding"):
            estimates |= {f"{key}.{name}"[:500]: one for name, one in (getattr(self, key) or {}).items() if one}
        return Scores(
            source=HELD_OUT,
            patients=self.patients,
            intervals={name: one.interval for name, one in estimates.items() if one.interval},
            margins={name: one.margin for name, one in estimates.items()},
            accuracy=self.accuracy.value,
            balanced_accuracy=self.balanced_accuracy.value if self.balanced_accuracy else None,
            auc=self.auc.value if self.auc else None,
            recall=_values(self.recall),
            auc_by_finding=_values(self.auc_by_finding) if self.auc_by_finding else None,
            kappa=self.kappa.value if self.kappa else None,
        )


def _values(estimates: dict[str, Estimate | None]) -> dict[str, float | None]:
    return {name: estimate.value if estimate else None for name, estimate in estimates.items()}
