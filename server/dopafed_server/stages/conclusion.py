"""What the sums come to: the model, the student, their domains and scores, and the run folder.

All of this works on noisy sums and on the server's own images, so it spends no privacy.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed_common.display import STUDENT as TRAINING_STUDENT
from dopafed_common.display import Progress
from dopafed_common.errors import RunError
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier, MaskModel
from dopafed_common.models.description import UNKNOWN_DOMAIN, Domain, domain_in
from dopafed_common.models.model import weights_of
from dopafed_common.reports.folder import MODEL, STUDENT, VOTES, write_run
from dopafed_common.reports.overlays import SHOWN, attention_figures, mask_figures
from dopafed_common.reports.result import (
    ColumnWeight,
    NoisyVotes,
    Outcome,
    Span,
    Student,
    Survey,
    TestSetProblem,
    result_of,
    versions,
)
from dopafed_common.reports.weight_maps import weight_figures
from dopafed_common.tasks.exact_scoring import complete_scores
from dopafed_common.tasks.private_scoring import Z_95
from dopafed_common.tasks.table import AnyPrivateScores, AnyScores
from dopafed_server.planning.domain import appearance_of, field_of_view_of
from dopafed_server.run_folder import Job
from dopafed_server.stages.statistics import Statistics
from dopafed_server.student.labels import labels_from

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """The networks that a study has made."""

    classifiers: dict[str, Classifier | None]
    """MODEL and STUDENT, as far as the study has them. None for one that it has lost."""
    votes: NoisyVotes | None
    student_images: int | None
    pinned: bytes = b""
    """The file of a model that is validated, which the hospitals know by its hash."""

    def weights(self) -> list[bytes]:
        """Return each classifier's file for the evaluation's query. It is empty for one that the study has lost."""
        if self.pinned:
            return [self.pinned]
        return [classifier.encoded() if classifier else b"" for classifier in self.classifiers.values()]


def trained_from(job: Job, weights: bytes | None, votes: NoisyVotes | None, progress: Progress) -> Trained:
    """Make the model and the student. If only one of the two has a complete round, the study keeps that one."""
    terms = job.study.terms
    if terms.validation and job.checkpoint:
        finished = Classifier(terms.model, terms.classes, job.checkpoint.content, Machine(device=job.device))
        return Trained({MODEL: finished}, None, None, job.checkpoint.content)
    if not terms.design.classifiers:
        return Trained({}, None, None)
    missing = []
    if terms.trains and not weights:
        missing.append("No round of training is complete, so there is no model.")
    if terms.distillation and not votes:
        missing.append("No round of voting is complete, so there is no student.")
    if not weights and not votes:
        raise RunError(" ".join(missing))
    for words in missing:
        log.warning(words)
    model = Classifier(terms.model, terms.classes, weights, Machine(device=job.device)) if weights else None
    student, images = distil(job, votes, model, progress) if votes else (None, None)
    classifiers = {}
    if terms.trains:
        classifiers[MODEL] = model
    if terms.distillation:
        classifiers[STUDENT] = student
    return Trained(classifiers, votes, images)


def conclude(
    job: Job,
    history: list[Span],
    trained: Trained,
    private: dict[str, AnyPrivateScores],
    test_set: TestSetProblem,
    survey: Survey | None = None,
    weight_noise: float = 0.0,
) -> None:
    """Score the networks on the server's test set, and write the run folder.

    `private` has the evaluation's scores, and `weight_noise` is the standard deviation of an input column's weight.
    """
    terms = job.study.terms
    products = {name: classifier.encoded() for name, classifier in trained.classifiers.items() if classifier}
    if trained.pinned:  # The result names this file by its hash, so it is not written anew.
        products[MODEL] = trained.pinned
    source = f"{job.test_source}, which was changed after the study began" if test_set else job.test_source

    def scores(name: str, inputs: NDArray[np.float32]) -> tuple[AnyScores | None, AnyPrivateScores | None]:
        classifier = trained.classifiers.get(name)
        if classifier is None:
            return None, None
        evaluation = private.get(name)
        if job.test_labels:
            answers = classifier.outcomes(inputs)
            plain = classifier.score(answers, job.test_labels, source, terms.ordered)
            exact = complete_scores(classifier.task, plain, answers, job.test_labels, terms.classes, job.who, job.asked)
            return exact, evaluation
        return evaluation.plainly() if evaluation else None, evaluation

    student = images = None
    if trained.votes and job.distilling and terms.distillation:
        products[VOTES] = trained.votes.encoded(job.study.digest, job.distilling.pool.originals)
        test, evaluation = scores(STUDENT, job.distilling.inputs.test)
        learner = trained.classifiers[STUDENT]
        if learner:
            images = attention_figures(learner, job.distilling.pool.paths[:SHOWN], job.distilling.inputs.pool[:SHOWN])
        network = terms.distillation.student.network
        student = Student(test=test, evaluation=evaluation, network=network, images=trained.student_images)
    test, evaluation = scores(MODEL, job.inputs.test)
    model = trained.classifiers.get(MODEL)
    if isinstance(model, MaskModel):
        images = mask_figures(model, job.inputs.test, job.test_labels)
    elif model:
        images = weight_figures(model, job.test_examples, job.inputs.test) or images
    outcome = Outcome(
        history=history,
        test=test,
        evaluation=evaluation,
        student=student,
        test_set=test_set,
        survey=survey,
        weights=_column_weights(model, weight_noise) if model and terms.trains else [],
        versions=versions(),
    )
    write_run(job.folder, job.study, products, result_of(job.study, outcome), images)


def _column_weights(model: Classifier, noise: float) -> list[ColumnWeight]:
    return [
        ColumnWeight(change=change, values=values.tolist(), margin=Z_95 * std)
        for change, values, std in model.network.column_weights(noise)
    ]


def distil(job: Job, votes: NoisyVotes, model: Classifier | None, progress: Progress) -> tuple[Classifier, int]:
    """Train the student, and return it with the number of images that it learned from."""
    from dopafed_common.models.students.networks import fitted  # torch-geometric is slow to import.

    terms, distillation = job.study.terms, job.study.terms.distillation
    assert job.distilling is not None
    assert distillation is not None
    model_inputs = job.distilling.voted
    places, labels = labels_from(votes, distillation, model_inputs, model.classify(model_inputs) if model else None)
    spec, epochs = distillation.student, distillation.student_training.epochs
    inputs, targets = spec.input.held(job.distilling.inputs.pool[places]), torch.from_numpy(labels)
    network = fitted(spec, inputs, targets, epochs, terms.optimiser.seed, TRAINING_STUDENT, progress)
    return Classifier(spec, terms.classes, weights_of(network)), len(places)


def give_domains(job: Job, classifiers: Mapping[str, Classifier | None], statistics: Statistics | None) -> None:
    """Set the domain of each classifier. What this study does not tell is kept from the model that it began from."""
    terms, model, student = job.study.terms, classifiers.get(MODEL), classifiers.get(STUDENT)
    if model and statistics:
        earlier = domain_in(job.checkpoint.content) if terms.start_from and job.checkpoint else UNKNOWN_DOMAIN
        known, descriptors = job.inputs.domain, job.inputs.descriptors
        field_of_view = known.field_of_view or field_of_view_of(statistics.mean_field_of_view())
        model.domain = Domain(
            modalities=known.modalities or earlier.modalities,
            field_of_view=field_of_view or earlier.field_of_view,
            appearance=appearance_of(terms.model, descriptors, statistics.mean_descriptor(), earlier.appearance),
        )
    if student and terms.distillation and job.distilling:
        inputs = job.distilling.inputs
        appearance = appearance_of(terms.distillation.student, inputs.descriptors, None)
        student.domain = inputs.domain.model_copy(update={"appearance": appearance})
