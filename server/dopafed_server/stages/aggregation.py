"""A study's stages at the server, and how each feeds the next.

Each kind of stage has an `Aggregator`, which makes a round's query and takes in its sum. Training reads the statistics,
and the evaluation sends out the model and the student that the earlier stages have made.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dopafed_common.display import Progress
from dopafed_common.models.classifier import Classifier
from dopafed_common.privacy.stage import Stage
from dopafed_common.reports.result import NoisyVotes, Survey
from dopafed_common.stages.table import joined
from dopafed_common.tasks.table import AnyPrivateScores
from dopafed_server.rounds.journal import Journal
from dopafed_server.run_folder import BUILDING, Job
from dopafed_server.stages.conclusion import Trained, conclude, give_domains, trained_from
from dopafed_server.stages.statistics import Repeated, Statistics
from dopafed_server.stages.training import Training

_FIRST = "evaluation.first"


class Evaluating(Repeated):
    """The evaluation's aggregator. Its first sum shows where the scores lie, and later ones bin them there."""

    def __init__(self, run: "Aggregation", stage: Stage) -> None:
        def query() -> bytes:
            return joined([*run.trained.weights(), *filter(None, self._edges())])

        super().__init__(run.job.study.terms, stage, run.journal.state, run.journal.history, query)
        self._state, self._design = run.journal.state, self._terms.design

    def absorb(self, number: int, total: NDArray[np.float64], noise_factor: float = 1.0) -> None:
        super().absorb(number, total)
        self._state.setdefault(_FIRST, total.copy())

    def scores(self, classifiers: Mapping[str, Classifier | None]) -> dict[str, AnyPrivateScores]:
        """Return each classifier's private scores. Those of everyone come from the groups' sum, with all its noise."""
        terms, design, found = self._terms, self._design, {}
        mean = self.mean()
        if mean is None or terms.evaluation is None:
            return {}
        later = sum(span.length for span in self._complete()) - 1
        totals, firsts = self._parts(self._total), self._parts(self._state.get(_FIRST, mean[0]))
        for place, ((name, classifier), edges) in enumerate(zip(classifiers.items(), self._edges(), strict=True)):
            if classifier is None:
                continue
            asked = classifier.counts_layout(len(classifiers)).with_edges(edges if later else b"")
            pairs = (
                asked.averaged(first, total - first, later)
                for first, total in zip(firsts[:, place], totals[:, place], strict=True)
            )
            (layout, *_), means = zip(*pairs, strict=True)
            noise = mean[1] * len(means) ** 0.5
            whole = layout.scores(np.sum(means, axis=0), noise, terms.classes, terms.ordered, terms.evaluation)
            column = terms.evaluation.by
            if column:
                groups = (layout.scores(own, mean[1], terms.classes, terms.ordered) for own in means)
                whole = whole.with_groups(column, dict(zip(design.groups, groups, strict=True)))
            found[name] = whole
        return found

    def _parts(self, total: NDArray[np.float64]) -> NDArray[np.float64]:
        return total.reshape(len(self._design.groups), len(self._design.classifiers), -1)

    def _edges(self) -> list[bytes]:
        if _FIRST not in self._state:
            return [b""] * len(self._design.classifiers)
        return list(map(self._design.counts_layout.better_edges, self._parts(self._state[_FIRST]).sum(axis=0)))


class Aggregator(Protocol):
    """The server's side of one stage."""

    def query(self) -> bytes:
        """Return what the hospitals are sent in the next round."""

    def max_patients(self, total: NDArray[np.float64], noise: float, hospitals: set[str]) -> float:
        """Return how many patients or teachers can be behind a round's sum, as far as that is known."""

    def absorb(self, number: int, total: NDArray[np.float64], noise_factor: float = 1.0) -> None:
        """Take in a complete round's sum. What must outlast a restart goes in the journal's state."""


class Aggregation:
    """The aggregators of one study, by the name of their stage."""

    def __init__(self, job: Job, journal: Journal, progress: Progress) -> None:
        self.job = job
        self.journal = journal
        self.progress = progress
        self.aggregators: dict[str, Any] = {}
        with BUILDING:
            for stage in job.study.terms.stages:
                self.aggregators[stage.name] = AGGREGATORS[stage.name](self, stage)

    def repeated(self, stage: Stage) -> Repeated:
        """Return an aggregator that only averages the stage's sums."""
        return Repeated(self.job.study.terms, stage, self.journal.state, self.journal.history)

    def conclude(self) -> None:
        """Write the run folder from the sums so far."""
        job, trained = self.job, self.trained
        evaluation, counting = self.aggregators.get("evaluation"), self.aggregators.get("survey")
        private = evaluation.scores(trained.classifiers) if evaluation else {}
        counts = counting.mean() if counting else None
        survey = Survey.of(job.study.terms.design, *counts) if counts else None
        history, training = self.journal.history, self.aggregators.get("training")
        noise = training.first_groups_noise(history) if training and job.study.terms.model.inputs else 0.0
        with BUILDING:
            conclude(job, history, trained, private, job.test_set_problem(self.journal.test_pin), survey, noise)

    @cached_property
    def trained(self) -> Trained:
        """Return the finished model and student. The student is trained at the first call."""
        self.journal.save()  # Training the student takes a while, and the last sum must not be lost meanwhile.
        training, voting = self.aggregators.get("training"), self.aggregators.get("voting")
        weights = training.final_weights() if training else None
        totals = voting.mean() if voting else None
        classes = len(self.job.study.terms.classes)
        votes = NoisyVotes(totals[0].reshape(-1, classes), totals[1]) if totals else None
        with BUILDING:
            trained = trained_from(self.job, weights, votes, self.progress)
            if not trained.pinned:
                give_domains(self.job, trained.classifiers, self.aggregators.get("statistics"))
        return trained


def _statistics(run: Aggregation, stage: Stage) -> Statistics:
    return Statistics(run.job.study.terms, stage, run.journal.state, run.journal.history)


def _training(run: Aggregation, stage: Stage) -> Training:
    job, statistics = run.job, run.aggregators["statistics"]
    return Training(job.study.terms, stage, run.journal.state, statistics, job.inputs.pool, job.checkpoint)


AGGREGATORS: dict[str, Callable[[Aggregation, Stage], Aggregator]] = {
    "survey": Aggregation.repeated,
    "statistics": _statistics,
    "training": _training,
    "voting": Aggregation.repeated,
    "evaluation": Evaluating,
}
