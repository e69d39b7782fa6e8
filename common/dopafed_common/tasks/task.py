"""What a task must say."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.classes import Target
from dopafed_common.data.listing import read_listing, survey_by_row
from dopafed_common.data.per import IMAGES, Scope
from dopafed_common.data.reading import Reading
from dopafed_common.data.records import Listing, Record
from dopafed_common.privacy.exact import Link
from dopafed_common.tasks.scores import Scores
from dopafed_common.tasks.tally import Tally
from dopafed_common.tasks.weighted import Weighted

if TYPE_CHECKING:
    from torch import Tensor

Balance = Literal["weights", "thresholds"]
Buffers = dict[str, NDArray[np.float64]]
"""Fixed layers of a network, by their names in a saved model."""
PRIOR, CLASS_WEIGHTS = "prior", "emphasis"


class Task(ABC):
    name: str
    spelling: Mapping[str, Any]
    """The keys by which a study or a saved model names it."""
    study_format: int
    """The first version of a study that can name it."""
    conflicts: Mapping[str, str] = MappingProxyType({})
    """By the name of each setting that it cannot be combined with, the message that says so."""
    multi_label: bool = False
    """Whether a label file gives an image any number of the classes, and not exactly one."""
    link: Link
    """The loss is the cross-entropy between what this makes of the logits and what is `wanted`."""
    starts_from_shares: bool = False
    """Whether the server shifts the logits by the noisy class shares even in a study without balance."""
    words: "TaskWords"

    def listing(self, data: Path, reading: Reading, classes: Sequence[str] | None, scope: Scope = IMAGES) -> Listing:
        return read_listing(data, reading, classes=classes, multi_label=self.multi_label, scope=scope)

    def listing_by_row(
        self, data: Path, reading: Reading, classes: Sequence[str], scope: Scope = IMAGES, *, by_patient: bool
    ) -> Listing:
        return survey_by_row(data, reading, classes, scope, multi_label=self.multi_label, by_patient=by_patient)

    @abstractmethod
    def label_columns(
        self, records: Sequence[Record], classes: Sequence[str], source: Path
    ) -> tuple[Sequence[str], list[list[str]]]:
        """The header and the rows with which a label file gives these records their labels."""

    @abstractmethod
    def wanted(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        """The probabilities that would be right for one image, with NaN for those that are unknown.

        It must not raise for any label, or one patient could keep a hospital from getting ready.
        """

    @abstractmethod
    def probabilities(self, logits: "Tensor") -> "Tensor": ...

    @abstractmethod
    def decide(self, probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
        """For each row of probabilities, the classes that the model names."""

    def guess(self, prior: NDArray[np.float32] | None, classes: int) -> NDArray[np.float32]:
        """The probabilities that a model gives when an image tells it nothing."""
        return np.full(classes, 1 / classes, np.float32)

    @abstractmethod
    def counts(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        """One image's part of the statistics, which is at most 1 long and has `counted(classes)` numbers."""

    @abstractmethod
    def counted(self, classes: int) -> int: ...

    @abstractmethod
    def patients(self, counts: NDArray[np.float64], noise: float) -> float:
        """How many there are, by the noisy sum of `counts`. The answer is never less than its own noise."""

    @abstractmethod
    def shares(self, counts: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
        """The share of patients with each class. A class that the noise hides counts as large as the noise."""

    @abstractmethod
    def buffers_in_training(self, shares: NDArray[np.float64], balance: Balance | None) -> Buffers:
        """What the class shares change in the model while it trains."""

    @abstractmethod
    def buffers_in_use(self, shares: NDArray[np.float64], balance: Balance) -> Buffers:
        """What changes when a balanced model is finished, so that it answers as if all classes were equally common."""

    @abstractmethod
    def tally(self, classes: int, classifiers: int, *, counts_answers: bool = True) -> Tally:
        """A study of format 4 or less cannot count the right and the wrong answers by themselves."""

    @abstractmethod
    def score(
        self,
        probabilities: NDArray[np.float32],
        targets: Sequence[Target],
        classes: Sequence[str],
        source: str,
        ordered: bool = False,
    ) -> Scores:
        """Exact scores on labelled images."""

    @abstractmethod
    def weighted_scores(self, weighted: Weighted) -> dict[str, NDArray[np.float64]]:
        """The headline scores of `score`, with a value for each weighting."""

    def mix_weights(self, wanted: NDArray[np.float64], like: NDArray[np.float64]) -> NDArray[np.float64]:
        """Weights that give some images the mix of classes of others. Each image is a row of `wanted`."""
        return np.ones(len(wanted))

    @abstractmethod
    def usual_logits(self, wanted: NDArray[np.float64]) -> NDArray[np.float64]:
        """The logits that say only how common each class is among these images. None is infinite."""

    @abstractmethod
    def main_measure(self, balance: Balance | None) -> str:
        """The score by which settings are compared."""

    @abstractmethod
    def confidence(self, probabilities: NDArray[np.float64], targets: NDArray[np.int64]) -> NDArray[np.float64]:
        """For each image, the log-odds that a model gives its true labels."""


@dataclass(frozen=True)
class TaskWords:
    classes: str
    """What the study's classes are called."""
    in_review: str
    decision: str
    pass_over: str
    """The alias for a label that the study lacks."""
    confusion: str
    confusion_columns: tuple[str, ...] = ()
    """If they are not the classes."""
    about_scores: str = ""
    reweighted: str = ""
    """What `mix_weights` does to some images, to follow their name."""
