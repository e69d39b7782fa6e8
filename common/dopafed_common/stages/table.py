"""The kinds of stage, and their table in the order in which they run.

A `StageKind` says when a study has the stage, what its vector holds, whose patients it reads, how one patient can
change it, what it gets by default, and how a review describes it. It computes nothing on patients. The server plans a
study from these objects, and a hospital checks the study against its own copy of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import group_names
from dopafed_common.errors import UserError
from dopafed_common.inputs.bags import MAX_IN_A_BLANK
from dopafed_common.inputs.covariates import histogram_sizes
from dopafed_common.inputs.field_of_view import FieldOfViewInput
from dopafed_common.inputs.fixed_features import HISTOGRAM_BINS
from dopafed_common.inputs.reader import Input
from dopafed_common.models.families import Family
from dopafed_common.privacy.stage import MAX_DIMENSIONS, Neighbours, Stage
from dopafed_common.schema import one_of
from dopafed_common.stages.design import Design, Distillation, StageSettings
from dopafed_common.tasks.task import Task

REPEATS = 3
"""A one-shot release is split into this many equal rounds, so that a lost round costs only a part of it."""


class Recipe(NamedTuple):
    """A stage's settings, apart from its noise."""

    rounds: int
    bound: float
    share: float | None
    """The stage's share, in μ², of what the later stages on the same patients leave. None takes all the rest."""
    sampling_rate: float = 1.0


class StageKind(ABC):
    """One kind of private sum."""

    name: str
    neighbours = Neighbours.ADDS
    """A hospital takes this from its own table, and never from the server."""
    reads_held_out = False
    """Whether it reads the held-out patients, and not those who train."""
    product: str | None = None
    """What a hospital gets back from it, as a review says."""

    @abstractmethod
    def is_in(self, design: Design) -> bool:
        """Say whether a study of this design has the stage."""

    @abstractmethod
    def parts(self, design: Design) -> dict[str, int]:
        """Return the length of each part of the stage's vector, in their order."""

    def dimension(self, design: Design) -> int:
        """Return the length of the whole vector."""
        return sum(self.parts(design).values())

    @abstractmethod
    def inputs(self, design: Design) -> list[Input]:
        """Return the forms in which the stage's contribution gets each example."""

    @abstractmethod
    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        """Return the stage's settings: those that the study file asks for, and otherwise the defaults."""

    def problem(self, design: Design, stage: Stage) -> str | None:
        """Say what is wrong with a study that has this stage, or return None."""
        return None

    def pacing_problem(self, design: Design, stage: Stage) -> str | None:
        """Say why a node could not know beforehand how long a round takes, or return None."""
        kinds = [spec.input for spec in (design.model, *design.classifiers)]
        if stage.sampling_rate < 1 and any(kind.metered != kind for kind in kinds):
            return (
                f"{stage.name}.sampling_rate: should be 1 if an example may have more than {MAX_IN_A_BLANK:,} "
                "instances, since a round's time would tell who was sampled; remove it, or lower model.max_instances"
            )
        return None

    @abstractmethod
    def contents(self, design: Design) -> str:
        """Say what the sums are of, for a review."""

    def plain_contents(self, design: Design) -> str:
        """Say what the sums are of, for a reader who does not know the field."""
        return self.contents(design)

    def facts(self, design: Design, share: float) -> dict[str, str]:
        """Return what else a review says, by subject. The first subject is what the stage makes.

        `share` is the stage's part of the budget.
        """
        return {}


_COUNT_SHARE = 0.25
_WORTH_OF_CURVES = 4
"""The counts for curves are spread over many cells, so they get so many times the share of another table."""


class SurveyStage(StageKind):
    """How many patients there are, of each class and in each group of the study's columns."""

    name = "survey"
    product = "the noisy counts over all hospitals"

    def is_in(self, design: Design) -> bool:
        return design.surveys

    def parts(self, design: Design) -> dict[str, int]:
        labels = design.task.metrics.survey(design.classes)
        tables = {f"column {name}": len(group_names(column)) for name, column in design.columns.items()}
        curves = {}
        if labels.curves:
            groups = {"curves": 1} | {f"curves by {name}": size for name, size in tables.items()}
            curves = {name: size * labels.curves.size for name, size in groups.items()}
        return {"patients": 1, "classes": len(labels.names), **tables, **curves}

    def scales(self, design: Design) -> list[float]:
        """Return each part's scale. A patient's part is at most 1 long unscaled, and their whole vector scaled."""
        labels, tables = design.task.metrics.survey(design.classes), len(design.columns)
        curves = [_WORTH_OF_CURVES] * (1 + tables) if labels.curves else []
        worth = bool(labels.names) + tables + sum(curves)
        other = ((1 - _COUNT_SHARE) / max(worth, 1)) ** 0.5
        count = _COUNT_SHARE**0.5 if worth else 1
        return [count, other * labels.scale, *[other] * tables, *(other * own**0.5 for own in curves)]

    def inputs(self, design: Design) -> list[Input]:
        """Return the model's input. The survey looks at no image, but counts only the examples that can be read."""
        return [design.model.fixed_input.metered]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        return Recipe(REPEATS, 1.0, asked.survey.share if asked.survey.share < 1 else None)

    def contents(self, design: Design) -> str:
        words = f"counts of {design.unit}s" + "".join(f", by {name}" for name in ["class", *design.columns])
        if design.task.metrics.survey(design.classes).curves:
            words += ", and for a curve in each group"
        return words

    def facts(self, design: Design, share: float) -> dict[str, str]:
        whom = "who train" if design.trains or design.distillation else "in the data"
        counted = f"the {design.unit}s {whom}, if they have one of the study's labels"
        return {"Survey": f"{min(share, 1):.0%} of the budget, on counts of {counted}"}


class Part(NamedTuple):
    """A part of one patient's vector of statistics."""

    size: int
    percent: int
    """The part's share of the budget. bench/domain.py chose the descriptor's."""
    words: str
    plain_words: str
    max_squared_length: int = 1
    """The bound on one example's values, before they are scaled."""


class StatisticsStage(StageKind):
    """How many patients have each class and, if no public images tell it, what their images are like.

    A head needs the mean feature, which also gives its domain. Any other model gets the mean descriptor for its domain
    alone. If nothing else gives the field of view of a model that segments volumes, the statistics do.
    """

    name = "statistics"

    def is_in(self, design: Design) -> bool:
        return design.trains

    def layout(self, design: Design) -> dict[str, Part]:
        """Return the parts that a study has, in their order."""
        model, counted, looks = design.model, design.task.words.counted, "an average of what the images show"
        task, classes = design.task, len(design.classes)
        parts = {"counts": Part(len(task.objective.counts(task.labels.blank(classes), classes)), 1, counted, counted)}
        if model.centred_features and not (design.has_pool or design.is_continued):
            parts["features"] = Part(model.centred_features, 8, "the mean feature", looks, max_squared_length=2)
        if model.profile_size and not design.is_continued:
            parts["profile"] = Part(
                model.profile_size,
                2,
                "the structures' mean size and contrast",
                "an average of how large the scans and their marked structures are, and of how those stand out",
            )
        covariates = model.input.covariates
        if covariates and not design.is_continued:
            parts["columns"] = Part(
                sum(histogram_sizes(covariates)),
                4 if model.example.has_images else 15,
                "histograms of the input columns",
                "how often each value of the input columns occurs",
                max_squared_length=len(covariates),
            )
        if design.measures_appearance and model.segmenter:
            parts["descriptor"] = Part(model.segmenter.features, 5, "the mean token", looks)
        elif design.measures_appearance:
            parts["descriptor"] = Part(HISTOGRAM_BINS, 5, "the mean histograms of greys, colours and edges", looks)
        if design.measures_field_of_view:
            parts["field_of_view"] = Part(2, 1, "the mean field of view", "the average size of the scans")
        return parts

    def parts(self, design: Design) -> dict[str, int]:
        return {name: part.size for name, part in self.layout(design).items()}

    def scales(self, design: Design) -> dict[str, float]:
        """Return each part's scale. It gives the part its share, and keeps an example's whole vector at most 1 long."""
        parts, percent = self.layout(design), self._percent(design)
        return {name: math.sqrt(part.percent / (percent * part.max_squared_length)) for name, part in parts.items()}

    def inputs(self, design: Design) -> list[Input]:
        kind = design.model.fixed_input.metered
        if design.measures_field_of_view:
            return [kind, FieldOfViewInput(kind.image_size, None, per=kind.per)]
        return [kind]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        return Recipe(REPEATS, 1.0, self._percent(design) / 100)

    def contents(self, design: Design) -> str:
        return " and ".join(part.words for part in self.layout(design).values())

    def plain_contents(self, design: Design) -> str:
        return " and ".join(part.plain_words for part in self.layout(design).values())

    def _percent(self, design: Design) -> int:
        return sum(part.percent for part in self.layout(design).values())


class TrainingStage(StageKind):
    """One sum of gradients for each step of training."""

    name = "training"
    product = "the trained model"

    def is_in(self, design: Design) -> bool:
        return design.trains

    def parts(self, design: Design) -> dict[str, int]:
        return {"gradient": design.model.parameters(design.outputs)}

    def inputs(self, design: Design) -> list[Input]:
        return [design.model.input.metered]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        size = self.dimension(design)
        if size > MAX_DIMENSIONS:
            raise UserError(
                f"The model has {size:,} parameters, and the most is {MAX_DIMENSIONS:,}. Train fewer of them."
            )
        family, per, training = design.model.family, design.model.input.per, asked.training
        usual = design.task.objective.clip or family.clip(design.unit, design.balance, per)
        clip = training.clip or usual * design.model.gradient_scale
        return Recipe(training.rounds or family.rounds, clip, None, training.sampling_rate or family.sampling_rate)

    def contents(self, design: Design) -> str:
        return "gradients"

    def plain_contents(self, design: Design) -> str:
        return "corrections to the model"

    def facts(self, design: Design, share: float) -> dict[str, str]:
        facts = {"Model": design.model.words_with_size}
        facts |= design.model.pooling_facts
        if design.balance:
            facts["Rare classes"] = f"favoured by {design.balance}, from the noisy counts"
        views = design.augmentation
        if views:
            how = "shifted or mirrored" if views.flips else "shifted"
            facts["Augmentation"] = f"{views.views} {how} views of each image"
        return facts


# On held-out training patients, fuller whitening helped on COVID-19 CT, but hurt on malaria.
_WHITENING = 0.75


class VotingStage(StageKind):
    """The teachers' votes on the server's public images."""

    name = "voting"
    product = "a model that has learned from all hospitals' votes"
    neighbours = Neighbours.CHANGES

    def is_in(self, design: Design) -> bool:
        return design.distillation is not None

    def parts(self, design: Design) -> dict[str, int]:
        return {"votes": _distillation(design).pool.images * len(design.classes)}

    def inputs(self, design: Design) -> list[Input]:
        return [_distillation(design).teachers.network(design.model).input.metered]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        share = asked.distillation.share if design.trains else None
        return Recipe(asked.distillation.rounds, vote_bound(_distillation(design).pool.images), share)

    def problem(self, design: Design, stage: Stage) -> str | None:
        distillation, model = _distillation(design), design.model
        student = distillation.student
        specs = student, distillation.teachers.network(model)
        if any((spec.task, spec.what_is_read) != (model.task, model.what_is_read) for spec in specs):
            return "distillation: the student and the teachers should have the model's task, CT window, per and series"
        if student.balanced and not design.balance:
            return "distillation.student: should be balanced only in a study with balance"
        if stage.bound != vote_bound(distillation.pool.images):
            return "stages: the bound of voting does not match the number of public images"
        if not student.suits(model):
            return f"distillation.student: {student.network} should have the model's backbone, image size and bags"
        return None

    def contents(self, design: Design) -> str:
        return "teachers' votes on the public images"

    def facts(self, design: Design, share: float) -> dict[str, str]:
        distillation, model = _distillation(design), design.model
        teachers, pool = distillation.teachers, distillation.pool
        balanced = ", with the rare classes favoured" if distillation.student.balanced else ""
        return {
            "Student": f"{distillation.student.network}, trained by the server on its public images{balanced}",
            **{f"{subject} of the student": words for subject, words in distillation.student.pooling_facts.items()},
            "Teachers": f"{teachers.count:,} in each hospital, which they never leave; {teachers.words(model)}, "
            f"on images of {teachers.network(model).image_size} pixels",
            "Public images": f"{pool.images:,} ({pool.size / 1e6:,.1f} MB), which the server sends after approval",
        }


def vote_bound(images: int) -> float:
    """Return how far one teacher can move the totals, which is as far as changing its vote on every image."""
    return math.sqrt(2 * images)


def head_variances(variances: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the variances that heads give to principal components with these. The server reads votes by them."""
    flattened = variances ** (1 - _WHITENING)
    return flattened / flattened.sum()


def _distillation(design: Design) -> Distillation:
    assert design.distillation is not None
    return design.distillation


class EvaluationStage(StageKind):
    """How the finished classifiers do on the patients who were held out."""

    name = "evaluation"
    product = "scores over all hospitals"
    reads_held_out = True

    def is_in(self, design: Design) -> bool:
        return design.evaluation is not None

    def parts(self, design: Design) -> dict[str, int]:
        return {spec.kind: len(design.groups) * design.counts_layout.size for spec in design.classifiers}

    def inputs(self, design: Design) -> list[Input]:
        return [spec.scored_input.metered for spec in design.classifiers]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        rounds = REPEATS + design.counts_layout.moves_edges  # A further round first finds where the scores lie.
        return Recipe(rounds, 1.0, None if design.validation else asked.evaluation.share)

    def contents(self, design: Design) -> str:
        whom = f"{design.unit}s" if design.validation else f"held-out {design.unit}s"
        return f"{design.task.words.evaluated} on {whom}"

    def facts(self, design: Design, share: float) -> dict[str, str]:
        assert design.evaluation is not None
        by = {"Subgroups": f"each group of {design.evaluation.by} is scored"} if design.evaluation.by else {}
        pinned = design.validation
        if pinned:
            return by | {
                "Validation": f"nothing is trained. All {design.unit}s score a finished model, {design.model.words}",
                "That model": f"its file has the SHA-256 {pinned.sha256}",
                "By the server's word": pinned.trainers,
                **design.model.pooling_facts,
            }
        otherwise = f"on {design.evaluation.held_out:.0%} of its patients if it has no splits"
        words = f"{share:.0%} of the budget, on each hospital's test split, or {otherwise}"
        if design.evaluation.parallel:
            words += f". Each {design.unit} is either held out or trains, and so pays for only one of the two"
        return {"Evaluation": words} | by


def joined(weights: list[bytes]) -> bytes:
    """Return the evaluation's query: each classifier's weights after their length. One that the study lost has none.

    The layout of each classifier's counts may follow in the same way.
    """
    return b"".join(len(part).to_bytes(8) + part for part in weights)


def parted(query: bytes) -> list[bytes]:
    """Split a query that `joined` made. Raise ValueError if it is cut short."""
    parts: list[bytes] = []
    while query and len(parts) < 5:
        end = 8 + int.from_bytes(query[:8])
        if end > len(query):
            raise ValueError("The query is cut short.")
        parts.append(query[8:end])
        query = query[end:]
    return parts


SURVEY, STATISTICS = SurveyStage(), StatisticsStage()
STAGES: dict[str, StageKind] = {
    kind.name: kind for kind in (SURVEY, STATISTICS, TrainingStage(), VotingStage(), EvaluationStage())
}

StageName = Annotated[str, one_of(STAGES)]


def stages_of(design: Design) -> list[StageKind]:
    """Return the kinds of stage that a study of this design has, in their order."""
    return [kind for kind in STAGES.values() if kind.is_in(design)]


def require_compatible(task: Task, family: Family, classes: Sequence[str] | None, **used: object) -> None:
    """Raise ValueError if a setting that is true in `used` conflicts with the task or the family, or the classes do."""
    for setting, message in {**task.conflicts, **family.conflicts}.items():
        if used.get(setting):
            raise ValueError(message)
    problem = classes and task.labels.problem(classes)
    if problem:
        raise ValueError(problem)
