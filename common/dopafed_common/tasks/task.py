"""What a task must say."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import Target
from dopafed_common.data.example_types import IMAGES, ExampleType, Scope
from dopafed_common.data.headers import Headers
from dopafed_common.data.listing import Listing, require_no_problems
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Layout, Record
from dopafed_common.privacy.exact import Link
from dopafed_common.tasks.figures import AnyScores
from dopafed_common.tasks.tally import Tally

if TYPE_CHECKING:
    from torch import Tensor

Balance = Literal["weights", "thresholds"]
Buffers = dict[str, NDArray[np.float64]]
"""Fixed layers of a network, by their names in a saved model."""
Outcomes = NDArray[np.float32]
"""For each example, what scoring needs of a model's answer. Unless a task says otherwise, that is its probabilities."""
PRIOR, CLASS_WEIGHTS = "prior", "emphasis"


class Task(ABC):
    name: str
    spelling: Mapping[str, Any]
    """The keys by which a study or a saved model names it, with all that the study declares of it."""
    study_format: int
    """The first version of a study that can name it."""
    conflicts: Mapping[str, str] = MappingProxyType({})
    """By the name of each setting that it cannot be combined with, the message that says so."""
    multi_label: bool = False
    """Whether a label file gives an image any number of the classes, and not exactly one."""
    has_masks: bool = False
    """Whether its labels are masks."""
    default_classes: Sequence[str] | None = None
    family: str | None = None
    """The model family that it needs, if it needs one."""
    link: Link
    """The loss is the cross-entropy between what this makes of the logits and what is `wanted`."""
    clip: float | None = None
    """The bound that its gradients are scaled to, in place of the model family's."""
    starts_from_shares: bool = False
    """Whether the server shifts the logits by the noisy class shares even in a study without balance."""
    own_buffers: Sequence[str] = ()
    """Further fixed layers, with a number for each class, that `buffers_in_training` sets."""
    measures: Sequence[str]
    """The headline scores."""
    words: "TaskWords"

    def declared(self, keys: Mapping[str, Any]) -> "Task":
        """This task with what a study declares of it. It raises ValueError for keys that are another task's."""
        for key in keys:
            raise ValueError(f"{key}: is not for the task {self.name}; remove it, or set task")
        return self

    @abstractmethod
    def problem(self, classes: Sequence[str]) -> str | None:
        """Why it cannot have these classes."""

    @property
    def undeclared(self) -> str | None:
        """What a study must still declare, which only a simulation may read from the data."""
        return None

    def facts(self, classes: Sequence[str]) -> dict[str, str]:
        """What a review says of it, by subject."""
        return {self.words.in_review: ", ".join(classes)}

    # Its labels

    @abstractmethod
    def survey(
        self,
        data: Path,
        reading: ReadOptions,
        classes: Sequence[str] | None,
        scope: Scope,
        extra_column: str | None = None,
        headers: Headers | None = None,
    ) -> Listing:
        """A dataset's sound records and its problems."""

    def listing(
        self, data: Path, reading: ReadOptions, classes: Sequence[str] | None, scope: Scope = IMAGES
    ) -> Listing:
        return require_no_problems(self.survey(data, reading, classes, scope))

    def meanings(self, reading: ReadOptions, classes: Sequence[str], layout: Layout) -> Meanings:
        """Return what reads the label in one row of a catalogue."""
        return Meanings(reading.aliases, classes, self.multi_label)

    def examined(self, record: Record, classes: Sequence[str], per: ExampleType) -> Record:
        """The record, once any files that hold its label have been read. It raises ImageError for one that is unfit."""
        return record

    def unknown(self, records: Sequence[Record], classes: Sequence[str]) -> list[str]:
        """Their labels that the study lacks."""
        return []

    @abstractmethod
    def read_from(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        """The classes, and whatever else a simulation takes from the data unless its study declares it."""

    @abstractmethod
    def grouped(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        """The records of each class, as `data check` counts and shows them."""

    @abstractmethod
    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]: ...

    @abstractmethod
    def label_columns(
        self, records: Sequence[Record], classes: Sequence[str], source: Path
    ) -> tuple[Sequence[str], list[list[str]]]:
        """The header and the rows with which a label file gives these records their labels."""

    def surveyed(self, classes: Sequence[str]) -> Sequence[str]:
        """The names of what a survey counts of the labels."""
        return classes

    def survey_row(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return np.nan_to_num(self.wanted(target, classes))

    def survey_scale(self, classes: Sequence[str]) -> float:
        """What makes any such row at most 1 long."""
        return len(classes) ** -0.5 if self.multi_label else 1

    # Training

    @abstractmethod
    def wanted(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        """The probabilities that would be right for one image, with NaN for those that are unknown.

        It must not raise for any label, or one patient could keep a hospital from getting ready.
        """

    @abstractmethod
    def probabilities(self, logits: "Tensor") -> "Tensor": ...

    @abstractmethod
    def counts(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        """One image's part of the statistics, which is at most 1 long and has `counted(classes)` numbers."""

    @abstractmethod
    def counted(self, classes: int) -> int: ...

    def patients(self, counts: NDArray[np.float64], noise: float) -> float:
        """How many there are, by the noisy sum of `counts`. The answer is never less than its own noise."""
        return max(float(counts.sum()), noise * len(counts) ** 0.5)

    @abstractmethod
    def shares(self, counts: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
        """The share of patients with each class. A class that the noise hides counts as large as the noise."""

    def buffers_in_training(self, shares: NDArray[np.float64], balance: Balance | None) -> Buffers:
        """What the class shares change in the model while it trains."""
        return {}

    def buffers_in_use(self, shares: NDArray[np.float64], balance: Balance) -> Buffers:
        """What changes when a balanced model is finished, so that it answers as if all classes were equally common."""
        return {}

    def step_scale(self, shares: NDArray[np.float64]) -> float:
        """How far its logits must move, against those of classes."""
        return 1.0

    # Answers and scores

    def answers(self, probabilities: Any) -> Any:
        """What users get of an array or a tensor of probabilities."""
        return probabilities

    def written(self, answer: float) -> str:
        return f"{answer:.6f}"

    def support(self, probabilities: NDArray[np.float64], whole: NDArray[np.float64]) -> float:
        """How far some probabilities bear out the `whole` ones, which all of an exam's views gave."""
        return float(probabilities[whole.argmax()])

    def labels(self, outcomes: Outcomes, classes: Sequence[str]) -> list[str]:
        """Each example's answer in words, if it has any."""
        return [""] * len(outcomes)

    @abstractmethod
    def tally(self, classes: int, classifiers: int, *, counts_answers: bool = True) -> Tally:
        """A study of format 4 or less cannot count the right and the wrong answers by themselves."""

    def tally_for(self, tally: Any, fixed: Buffers) -> Tally:
        """This task's tally, as it is for one model."""
        return tally

    @abstractmethod
    def tallied(self, tally: Any, outcome: Outcomes, target: NDArray[np.int64], fixed: Buffers) -> NDArray[np.float64]:
        """One example's row for this task's own tally. `fixed` has the model's prior and its `own_buffers`."""

    @abstractmethod
    def score(
        self, outcomes: Outcomes, targets: Sequence[Target], classes: Sequence[str], source: str, ordered: bool = False
    ) -> AnyScores:
        """Exact scores on labelled images."""

    @abstractmethod
    def weighted_scores(
        self, outcomes: Outcomes, wanted: NDArray[np.float64], weights: NDArray[np.float64]
    ) -> dict[str, NDArray[np.float64]]:
        """The headline scores of `score`, with a value for each row of weights."""

    def leverage(
        self, outcomes: Outcomes, wanted: NDArray[np.float64], patients: NDArray[np.intp]
    ) -> dict[str, tuple[float, float]]:
        """Return how far one more patient can lower and raise each score that is a mean over classes."""
        return {}

    def main_measure(self, balance: Balance | None) -> str:
        """The score by which settings are compared."""
        return self.measures[0]

    # A hospital's own model

    def mix_weights(self, wanted: NDArray[np.float64], like: NDArray[np.float64]) -> NDArray[np.float64]:
        """Weights that give some images the mix of classes of others. Each image is a row of `wanted`."""
        return np.ones(len(wanted))

    def usual_logits(self, wanted: NDArray[np.float64]) -> NDArray[np.float64]:
        """The logits that say only how common each class is among these images. None is infinite."""
        return np.zeros(wanted.shape[1])

    def error_weight(self, wanted: NDArray[np.float64]) -> float:
        """What makes its squared errors as large as those of classes."""
        return 1.0

    def lacking(self, wanted: NDArray[np.float64], classes: Sequence[str]) -> list[str]:
        """The classes that none of these images has."""
        return []


@dataclass(frozen=True)
class TaskWords:
    classes: str
    """What the study's classes are called."""
    in_review: str
    decision: str
    pass_over: str = "ignore"
    """The alias for a label that the study lacks."""
    confusion: str = ""
    confusion_columns: tuple[str, ...] = ()
    """If they are not the classes."""
    about_scores: str = ""
    reweighted: str = ""
    """What `mix_weights` does to some images, to follow their name."""
    counted: str = "class counts"
    tallied: str = "counts of right and wrong answers"
    typical: str = "the classes are even and accuracy is 80%"
    """What a forecast of the evaluation assumes."""
    answers: str = "probabilities"
    """What an exported model's output and `serve` call them."""
