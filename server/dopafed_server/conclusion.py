"""After the last round: the model, the student, their scores, and the run folder."""

import logging

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed_common.errors import RunError
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.networks import weights_of
from dopafed_common.progress import STUDENT as TRAINING_STUDENT
from dopafed_common.progress import Progress
from dopafed_common.results.folder import MODEL, STUDENT, VOTES, write_run
from dopafed_common.results.result import Outcome, Scores, Span, Student, result_of
from dopafed_common.results.votes import NoisyVotes
from dopafed_server.job import Job
from dopafed_server.scoring import score
from dopafed_server.student.labels import labels_from

log = logging.getLogger(__name__)


def conclude(
    job: Job, history: list[Span], weights: bytes | None, votes: NoisyVotes | None, progress: Progress
) -> None:
    """A study that both trains and distils keeps what it can when every round of one of the two was lost."""
    terms = job.study.terms
    missing = [
        *(["Every round of training was lost, so there is no model."] if terms.trains and not weights else []),
        *(["Every round of voting was lost, so there is no student."] if terms.distillation and not votes else []),
    ]
    if not weights and not votes:
        raise RunError(" ".join(missing))
    for words in missing:
        log.warning(words)

    products, model, scores, report = {}, None, None, None
    if weights:
        model = Classifier(terms.model, terms.classes, weights)
        products[MODEL], scores = model.encoded(), _scores(job, model, job.inputs.test)
    if votes and job.distilling and terms.distillation:
        student, images = distil(job, votes, model, progress)
        products |= {STUDENT: student.encoded(), VOTES: votes.encoded(job.study.digest, job.distilling.pool.hashes)}
        test = _scores(job, student, job.distilling.inputs.test)
        report = Student(test=test, network=terms.distillation.student.network, images=images)
    outcome = Outcome(history=history, test=scores, student=report)
    write_run(job.folder, job.study, products, result_of(job.study, outcome))


def distil(job: Job, votes: NoisyVotes, model: Classifier | None, progress: Progress) -> tuple[Classifier, int]:
    """The student, and how many images it learned from."""
    from dopafed_common.distillation.fitting import fitted  # torch-geometric is slow to import.

    terms, distillation = job.study.terms, job.study.terms.distillation
    assert job.distilling is not None
    assert distillation is not None
    model_inputs = job.inputs.pool[job.distilling.pool.places]
    places, labels = labels_from(votes, distillation, model_inputs, model.classify(model_inputs) if model else None)
    inputs, targets = torch.from_numpy(job.distilling.inputs.pool[places]), torch.from_numpy(labels)
    spec, epochs = distillation.student, distillation.lessons.epochs
    network = fitted(spec, inputs, targets, epochs, terms.optimiser.seed, TRAINING_STUDENT, progress)
    return Classifier(spec, terms.classes, weights_of(network)), len(places)


def _scores(job: Job, classifier: Classifier, inputs: NDArray[np.float32]) -> Scores | None:
    if not job.test_labels:
        return None
    return score(classifier.classify(inputs), job.test_labels, classifier.classes, job.test_source)
