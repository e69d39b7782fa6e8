"""A study's stages at the server, and how each feeds the next."""

from functools import cached_property

from dopafed_common.progress import Progress
from dopafed_common.results.votes import NoisyVotes
from dopafed_common.stages.evaluation import joined
from dopafed_server.job import Job
from dopafed_server.rounds.journal import Journal
from dopafed_server.stages.conclusion import Trained, conclude, trained_from
from dopafed_server.stages.repeated import Repeated
from dopafed_server.stages.statistics import Statistics
from dopafed_server.stages.training import Training


class Aggregation:
    def __init__(self, job: Job, journal: Journal, progress: Progress) -> None:
        self._job = job
        self._journal = journal
        self._progress = progress
        terms, state = job.study.terms, journal.state
        self.learners: dict[str, Statistics | Training | Repeated] = {}
        self._training = self._voting = self._evaluation = None
        if terms.trains:
            self.learners["statistics"] = statistics = Statistics(terms, terms.stage("statistics"), state)
            self._training = Training(
                terms, terms.stage("training"), state, statistics, job.inputs.pool, job.checkpoint
            )
            self.learners["training"] = self._training
        if terms.distillation:
            self.learners["voting"] = self._voting = Repeated(terms, "voting", state)
        if terms.evaluation:
            self._evaluation = Repeated(terms, "evaluation", state, lambda: joined(self._trained.weights()))
            self.learners["evaluation"] = self._evaluation

    def conclude(self) -> None:
        history = self._journal.history
        counts = self._evaluation.mean(history) if self._evaluation else None
        conclude(self._job, history, self._trained, counts, self._job.test_set_problem(self._journal.test_pin))

    @cached_property
    def _trained(self) -> Trained:
        self._journal.save()  # Training the student takes a while, and the last sum must not be lost meanwhile.
        weights = self._training.final_weights() if self._training else None
        totals = self._voting.mean(self._journal.history) if self._voting else None
        classes = len(self._job.study.terms.classes)
        votes = NoisyVotes(totals[0].reshape(-1, classes), totals[1]) if totals else None
        return trained_from(self._job, weights, votes, self._progress)
