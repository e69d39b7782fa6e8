"""The four parts of a task, each for its own kind of caller.

A label takes this way. `Labels` reads it from a dataset and encodes it as a *target*, which is one whole number or a
few. The `Objective` says what the network's outputs should be for that target, and how wrong they are. The `Predictor`
turns the outputs into an answer for a user, and the `Metrics` compare them with the targets.

A study's *classes* are the names that it declares, such as its diagnoses, its structures or the name of its number. A
network need not have one output for each. The parts hold only what the study declares, and import no torch.

A new task writes each part's abstract methods, of which there are at most three. The others have defaults.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import Target
from dopafed_common.data.example_types import IMAGES, ExampleType, Scope
from dopafed_common.data.headers import Headers
from dopafed_common.data.listing import Listing, label_file, list_examples
from dopafed_common.data.masks.canvas import Size
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Record
from dopafed_common.privacy.exact import Link
from dopafed_common.tasks.scores import Curves, ExactScores, Floats, Levels, Measure, NoisyScores, Patients

if TYPE_CHECKING:
    from torch import Tensor

    from dopafed_common.data.masks.writing import MaskFile

Balance = Literal["weights", "thresholds"]
Targets = NDArray[np.int64]
"""One example's target as an array, or those of several examples along the first axis."""
Buffers = dict[str, Floats]
"""A network's fixed layers, by their names in a saved model. Each has a number for each output."""
Outcomes = NDArray[np.float32]
"""What scoring needs of a model's outputs, with a row for each example. In most tasks it is the probabilities."""
PRIOR, CLASS_WEIGHTS = "prior", "emphasis"
BIAS = "bias"
"""Where outputs share a score, each one's trained bias. The counts layout gets it with the buffers."""


class Labels(ABC):
    """Reads a dataset's labels as targets, and says what a study must declare about them."""

    default_classes: Sequence[str] | None = None
    undeclared: str | None = None
    """An example of a line that the study file still needs. Only a simulation may read it from the data."""
    are_names = False
    """Whether a label names some of the study's classes, so that any other name is unknown to the study."""
    are_masks = False
    """Whether the labels are files. A dataset is added either with masks or with labels in cells."""

    @abstractmethod
    def problem(self, classes: Sequence[str]) -> str | None:
        """Return why a study cannot have these classes, or None if it can."""

    @abstractmethod
    def meanings(self, reading: ReadOptions, classes: Sequence[str] | None, is_workbook: bool) -> Meanings:
        """Return the reader of one row's label, which may be in one cell or in several."""

    def list_examples(
        self,
        data: Path,
        reading: ReadOptions,
        classes: Sequence[str] | None,
        scope: Scope = IMAGES,
        extra_column: str | None = None,
        headers: Headers | None = None,
    ) -> Listing:
        """Return the sound records of the dataset at `data`, together with its problems."""
        table = label_file(data)
        meanings = self.meanings(reading, classes, table is not None and table.suffix.lower() == ".xlsx")
        found = list_examples(
            data,
            reading,
            classes=meanings.classes,
            multi_label=meanings.multi_label,
            extra_column=extra_column,
            scope=scope,
            meanings=meanings,
            headers=headers,
        )
        return replace(found, problems=[*found.problems, *meanings.warnings()])

    def with_aliases(self, record: Record, reading: ReadOptions) -> Record:
        """Return a record that carries the operator's aliases, if its label is in files that are read later."""
        return record

    @abstractmethod
    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        """Return each record's target, which depends on that record alone. Errors name `source`."""

    def blank(self, classes: int) -> Targets:
        """Return any valid target, for a trial without patients."""
        return np.array(0)

    def inspect(self, record: Record, classes: Sequence[str], per: ExampleType) -> tuple[Record, dict[str, Size]]:
        """Read any files that hold the label, and return the completed record and each structure's size in them.

        Raise ImageError if such a file is unfit.
        """
        return record, {}

    def cautions(self, records: Sequence[Record], targets: Sequence[Target], classes: Sequence[str]) -> list[str]:
        """Return what the operator should know of the labels, given all the records that `inspect` has completed."""
        return []

    def groups(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        """Return the records by their labels, in the groups that `data check` counts and shows."""
        return {}

    def infer(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        """Return the keys of a study file that a simulation takes from the data, unless its study declares them."""
        return {"classes": list(self.default_classes or ())}

    def about_inferred(self, taken: Mapping[str, Any]) -> str:
        """Return the warning of a simulation that has taken these keys from the data, if it needs one."""
        return ""

    def columns(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Sequence[str]]:
        """Return a header and then a row for each record, with which a label file gives these records their labels."""
        return [["label"], *([str(record.label)] for record in records)]


@dataclass(frozen=True)
class Start:
    """What the noisy statistics set in a model and its training."""

    buffers: Buffers = field(default_factory=dict)
    final_buffers: Buffers = field(default_factory=dict)
    """These are set when a balanced model is finished, so that it answers as if all classes were equally common."""
    step_scale: float = 1.0
    """How far the logits must move, as a multiple of how far those of classes must."""


class Objective(ABC):
    """States the loss, and what the statistics count before training."""

    link: Link = "sigmoid"
    """What turns logits into probabilities.

    Where patients share a batch, the boundary computes the gradient of the default `loss` itself, in exact arithmetic.
    A task with another loss therefore needs a model family that trains one patient at a time.
    """
    clip: float | None = None
    """The bound that gradients are scaled to, in place of the model family's."""
    shares_score = False
    """Whether a network gives one score for all the outputs, which then differ only by a bias."""
    buffers: Sequence[str] = ()
    """The fixed layers that every model has. A balanced model also has the `balanced_buffers`."""
    balanced_buffers: Sequence[str] = ()

    def outputs(self, classes: int) -> int:
        """Return how many logits a network has for a study with this many classes."""
        return classes

    @abstractmethod
    def output_targets(self, target: Targets, outputs: int) -> Floats:
        """Return the right probability of each output for one example, or NaN where its label says nothing.

        This must not raise for any target, or one patient could keep a hospital from getting ready.
        """

    def loss(self, logits: "Tensor", targets: "Tensor", inputs: "Tensor", class_weights: "Tensor | None") -> "Tensor":
        """Return each example's cross-entropy. `logits` and `targets`, from `output_targets`, are examples × outputs.

        The network's `inputs` are for a task whose labels are read together with the image.
        """
        known = targets.nan_to_num()
        if self.link == "softmax":
            terms = -known * logits.log_softmax(1)
        else:
            terms = logits.logaddexp(logits.new_zeros(())) - known * logits
        losses = terms.masked_fill(targets.isnan(), 0).sum(dim=1)
        return losses if class_weights is None else losses * class_weights[targets.argmax(dim=1)]

    def counts(self, target: Targets, classes: int) -> Floats:
        """Return one example's part of the statistics, whose norm is at most 1. By default it only counts."""
        return np.ones(1)

    def patients(self, counts: Floats, noise: float) -> float:
        """Return the number of patients in a noisy sum of `counts`, but never less than that number's own noise."""
        return max(float(counts.sum()), noise * len(counts) ** 0.5)

    def start(self, counts: Floats, noise: float, balance: Balance | None) -> Start:
        """Return how training starts, given a sum of `counts` whose noise has this standard deviation."""
        return Start()


class CountsLayout(ABC):
    """One model's part of the evaluation's vector. A patient's parts together have a norm of at most 1."""

    moves_edges: ClassVar[bool] = False
    """Whether the server moves the edges of its bins after a first round, to where the scores lie."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def row(self, outcome: Outcomes, target: Targets) -> Floats:
        """Return the `size` counts of one example."""

    def of_patient(self, mean: Floats) -> Floats:
        """Return a patient's counts, given the mean of their examples' rows."""
        return mean

    @abstractmethod
    def typical(self, patients: float) -> Floats:
        """Return a sum without noise over this many patients, for a forecast."""

    @abstractmethod
    def scores(
        self, total: Floats, noise: float, classes: Sequence[str], ordered: bool = False, levels: Levels | None = None
    ) -> NoisyScores:
        """Return the scores of a sum in which each number has noise of this standard deviation.

        With `levels`, they include any operating points.
        """

    def better_edges(self, first: Floats) -> bytes:
        """Return the edges of bins that suit a first noisy sum, as they go into a query."""
        return b""

    def with_edges(self, edges: bytes) -> "CountsLayout":
        """Return this layout with the edges from a query. Raise ValueError if they do not fit."""
        if edges:
            raise ValueError("These counts have no bins to move.")
        return self

    def averaged(self, first: Floats, later: Floats, rounds: int) -> tuple["CountsLayout", Floats]:
        """Return a layout and the mean sum that it reads, given the first sum and the total of `rounds` later ones."""
        return self, (first + later) / (1 + rounds)


class CurveCounts(ABC):
    """The counts from which a survey draws a curve for everyone, and for each group of its columns."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def row(self, target: Targets) -> Floats:
        """Return the `size` counts of one example, whose norm is at most 1."""

    @abstractmethod
    def curves(self, groups: Mapping[str, Floats], noise: float) -> Curves:
        """Return the curves of some groups' sums, in which each number has noise of this standard deviation."""


class SurveyTable(NamedTuple):
    """What a survey counts of the labels."""

    names: Sequence[str]
    row: Callable[[Targets], Floats]
    """It gives one example's count for each name."""
    scale: float = 1
    """This factor gives any row a norm of at most 1."""
    curves: CurveCounts | None = None


class Metrics(ABC):
    """Scores a model: exactly on examples at hand, and from noisy counts on the hospitals' patients."""

    exact: type[ExactScores]
    noisy: type[NoisyScores]
    """The two documents that store the scores and put them into words."""

    @property
    def measures(self) -> Mapping[str, Measure]:
        """The headline scores, by their keys."""
        return self.exact.measures

    def main_measure(self, balanced: bool) -> str:
        """Return the key of the score by which models and settings are compared."""
        return next(iter(self.measures))

    @abstractmethod
    def layout(self, classes: int, models: int, buffers: Buffers | None = None) -> CountsLayout:
        """Return the counts layout of one among so many scored models, set up with its buffers if they are known."""

    @abstractmethod
    def score(
        self, outcomes: Outcomes, targets: Sequence[Target], classes: Sequence[str], source: str, ordered: bool = False
    ) -> ExactScores:
        """Return exact scores without intervals. `source` says in words which examples these are."""

    @abstractmethod
    def weighted_scores(self, outcomes: Outcomes, targets: Targets, weights: Floats) -> dict[str, Floats]:
        """Return each headline score under each weighting, or NaN. `weights` is weightings × examples."""

    def leverage(self, outcomes: Outcomes, targets: Targets, patients: Patients) -> dict[str, tuple[float, float]]:
        """Return how far one more patient can lower and raise each score for which the bootstrap cannot tell."""
        return {}

    def details(
        self, outcomes: Outcomes, targets: Targets, patients: Patients, classes: Sequence[str], levels: Levels | None
    ) -> dict[str, Any]:
        """Return the further keys of the exact scores that need to know whose the examples are."""
        return {}

    def survey(self, classes: Sequence[str]) -> SurveyTable:
        """Return what a survey counts of the labels. By default it counts nothing."""
        return SurveyTable((), lambda target: np.zeros(0))


@dataclass(frozen=True)
class Answer:
    """What a user gets for one example."""

    label: str
    values: dict[str, float]
    """A number for each of the predictor's `columns`."""
    details: dict[str, Any] = field(default_factory=dict)
    """The further keys of the JSON that `serve` returns."""
    mask: "MaskFile | None" = None


class Predictor(ABC):
    """Turns a network's logits into answers."""

    values_key = "values"
    """What `serve` calls the numbers of an answer."""
    style = ".7g"
    """The format in which `predict` writes them."""

    def probabilities(self, logits: "Tensor") -> "Tensor":
        """Return the probabilities for logits that are examples × outputs."""
        return logits.sigmoid()

    def values(self, probabilities: Any) -> Any:
        """Return examples × columns, for an array or a tensor of probabilities. An export ends with this step."""
        return probabilities

    def columns(self, classes: Sequence[str]) -> Sequence[str]:
        """Return the names of an answer's numbers."""
        return classes

    @abstractmethod
    def answer(self, outputs: Any, classes: Sequence[str]) -> Answer:
        """Return the answer for one example's outputs. In most tasks those are a row of probabilities."""

    def further_outputs(self) -> dict[str, Callable[["Tensor"], "Tensor"]]:
        """Return an exported model's further outputs by their names, each as a function of the probabilities."""
        return {}


@dataclass(frozen=True)
class TaskWords:
    """What reviews, reports and pages say of a task."""

    classes: str
    """What the study's classes are called."""
    facts: Callable[[Sequence[str]], dict[str, str]]
    """Given the classes, it returns what a review says of the task, by subject."""
    decision: str
    """How the user of an exported model gets from its output to an answer."""
    counted: str = "class counts"
    """What the statistics sum."""
    evaluated: str = "counts of right and wrong answers"
    """What the evaluation sums."""
    typical: str = "the classes are even and accuracy is 80%"
    """What a forecast of the evaluation assumes."""
    answers: str = "probabilities"
    """The name of an exported model's output."""
    verb: str = "Classify"
    empty_label: str = "no finding"
    decision_on_page: str = ""
    """What the page of `serve` says of the decision. `{who}` stands for the model or the student."""
    pass_over: str = "ignore"
    """The alias that passes over a label which the study lacks."""
    confusion: str = ""
    confusion_columns: tuple[str, ...] = ()
    """The columns of the confusion matrix, if they are not the classes."""
    about_scores: str = ""
    effect: str = "the log odds"
    """What an input column's weight adds to."""
    methods: Mapping[str, str] = field(default_factory=dict)
    """By a stage's name, the sentences that the methods text adds to it, each after a space."""


@dataclass(frozen=True)
class Task:
    """A task as one study declares it. Two tasks are equal if they are spelled alike."""

    name: str
    spelling: Mapping[str, Any] = field(hash=False)
    """The keys by which a study or a saved model names the task, with all that is declared of it."""
    labels: Labels = field(compare=False)
    objective: Objective = field(compare=False)
    metrics: Metrics = field(compare=False)
    predictor: Predictor = field(compare=False)
    words: TaskWords = field(compare=False)
    conflicts: Mapping[str, str] = field(compare=False)
    """For each setting that the task cannot be combined with, the message that says so."""
    family: str | None = None
    """The model family that the task needs, if it needs one."""

    def supports(self, model: Any) -> bool:
        """Say whether a model's description suits this task. A model that answers for each pixel suits no other."""
        if self.family:
            return bool(model.kind == self.family)
        return model.segmenter is None and (model.kind == "additive" or not self.objective.shares_score)
