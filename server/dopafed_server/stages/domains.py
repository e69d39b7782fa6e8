"""Giving a study's finished model and student their domains."""

from collections.abc import Mapping

from dopafed_common.models.classifier import Classifier
from dopafed_common.models.description import domain_in
from dopafed_common.models.domain import UNKNOWN_DOMAIN, Domain
from dopafed_common.reports.folder import MODEL, STUDENT
from dopafed_server.job import Job
from dopafed_server.planning.domain import appearance_of, field_of_view_of
from dopafed_server.stages.statistics import Statistics


def give_domains(job: Job, classifiers: Mapping[str, Classifier | None], statistics: Statistics | None) -> None:
    """Set the domain of each classifier. What this study does not tell is kept from the model that it began from."""
    terms, model, student = job.study.terms, classifiers.get(MODEL), classifiers.get(STUDENT)
    if model and statistics:
        earlier = domain_in(job.checkpoint.content) if terms.start_from and job.checkpoint else UNKNOWN_DOMAIN
        known = job.inputs.domain
        appearance = appearance_of(
            terms.model, job.inputs.descriptors, statistics.mean_descriptor(), earlier.appearance
        )
        model.domain = Domain(
            modalities=known.modalities or earlier.modalities,
            field_of_view=known.field_of_view
            or field_of_view_of(statistics.mean_field_of_view())
            or earlier.field_of_view,
            appearance=appearance,
        )
    if student and terms.distillation and job.distilling:
        inputs = job.distilling.inputs
        appearance = appearance_of(terms.distillation.student, inputs.descriptors, None)
        student.domain = inputs.domain.model_copy(update={"appearance": appearance})
