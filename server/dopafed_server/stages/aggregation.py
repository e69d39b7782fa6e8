"""A study's stages at the server, and how each feeds the next."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dopafed_common.privacy.stage import Stage
from dopafed_common.progress import Progress
from dopafed_common.reports.survey import Survey
from dopafed_common.reports.votes import NoisyVotes
from dopafed_server.job import Job
from dopafed_server.rounds.journal import Journal
from dopafed_server.stages.conclusion import Trained, conclude, trained_from
from dopafed_server.stages.domains import give_domains
from dopafed_server.stages.evaluation import Evaluating
from dopafed_server.stages.repeated import Repeated
from dopafed_server.stages.statistics import Statistics
from dopafed_server.stages.training import Training


class Aggregator(Protocol):
    def query(self) -> bytes: ...

    def most_patients(self, total: NDArray[np.float64], noise: float, hospitals: set[str]) -> float:
        """How many patients or teachers can be behind a round's sum, as far as that is known."""

    def absorb(self, number: int, total: NDArray[np.float64], noise_factor: float = 1.0) -> None:
        """Take in a complete round's sum. What must outlast a restart goes in the journal's state."""


class Aggregation:
    def __init__(self, job: Job, journal: Journal, progress: Progress) -> None:
        self.job = job
        self.journal = journal
        self._progress = progress
        self.aggregators: dict[str, Any] = {}
        for stage in job.study.terms.stages:
            self.aggregators[stage.name] = AGGREGATORS[stage.name](self, stage)

    def repeated(self, stage: Stage, query: Callable[[], bytes] = bytes) -> Repeated:
        return Repeated(self.job.study.terms, stage, self.journal.state, self.journal.history, query)

    def conclude(self) -> None:
        job, trained = self.job, self.trained
        private = evaluation.scores(trained.classifiers) if (evaluation := self.aggregators.get("evaluation")) else {}
        counts = counting.mean() if (counting := self.aggregators.get("survey")) else None
        survey = Survey.of(job.study.terms.design, *counts) if counts else None
        conclude(job, self.journal.history, trained, private, job.test_set_problem(self.journal.test_pin), survey)

    @cached_property
    def trained(self) -> Trained:
        self.journal.save()  # Training the student takes a while, and the last sum must not be lost meanwhile.
        weights = training.final_weights() if (training := self.aggregators.get("training")) else None
        totals = voting.mean() if (voting := self.aggregators.get("voting")) else None
        classes = len(self.job.study.terms.classes)
        votes = NoisyVotes(totals[0].reshape(-1, classes), totals[1]) if totals else None
        trained = trained_from(self.job, weights, votes, self._progress)
        if not trained.pinned:
            give_domains(self.job, trained.classifiers, self.aggregators.get("statistics"))
        return trained


def _statistics(run: Aggregation, stage: Stage) -> Statistics:
    return Statistics(run.job.study.terms, stage, run.journal.state, run.journal.history)


def _training(run: Aggregation, stage: Stage) -> Training:
    job, statistics = run.job, run.aggregators["statistics"]
    return Training(job.study.terms, stage, run.journal.state, statistics, job.inputs.pool, job.checkpoint)


def _evaluation(run: Aggregation, stage: Stage) -> Evaluating:
    return Evaluating(run.job.study.terms, stage, run.journal.state, run.journal.history, lambda: run.trained.weights())


AGGREGATORS: dict[str, Callable[[Aggregation, Stage], Aggregator]] = {
    "survey": Aggregation.repeated,
    "statistics": _statistics,
    "training": _training,
    "voting": Aggregation.repeated,
    "evaluation": _evaluation,
}
