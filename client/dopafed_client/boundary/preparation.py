"""From a hospital's approved files to a contribution for each of a study's stages."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_client.boundary.cohort import Cohort, Contribution, Presence, load_cohort
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.head_batches import HeadGradients
from dopafed_client.contributions.gradients import Gradients
from dopafed_client.contributions.patient_gradients import PatientGradients
from dopafed_client.contributions.scores import Scores
from dopafed_client.contributions.statistics import Statistics
from dopafed_client.contributions.votes import Votes
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import HeadSpec, LargeSpec, NetworkSpec, frozen
from dopafed_common.progress import HELD_OUT, PUBLIC, Progress
from dopafed_common.stages.voting import NetworkTeachers
from dopafed_common.study.terms import Terms


def prepare(
    files: FileList, public: Sequence[Path], terms: Terms, key: bytes, machine: Machine, progress: Progress
) -> dict[str, Contribution]:
    def under(job: str) -> Progress:
        return lambda _, done, total: progress(job, done, total)

    presence = Presence(files)
    presence.require()
    loaded: dict[bytes, Cohort] = {}

    def training(spec: NetworkSpec) -> Cohort:
        if spec.encoded() not in loaded:
            loaded[spec.encoded()] = load_cohort(
                files.part(held_out=False), spec, terms.privacy.unit, machine, progress, presence, quick=True
            )
        return loaded[spec.encoded()]

    contributions: dict[str, Contribution] = {}
    if terms.trains:
        contributions["statistics"] = Statistics(training(frozen(terms.model)), terms)
        contributions["training"] = gradients_for(training(terms.model), terms, machine)
    if terms.distillation:
        teachers = terms.distillation.teachers
        spec = teachers.spec if isinstance(teachers, NetworkTeachers) else terms.model
        pool = InputReader(spec, replace(machine, cache=machine.public_cache)).read(public, progress=under(PUBLIC))
        contributions["voting"] = Votes(training(spec), pool, terms, key, progress)
    if terms.evaluation:
        held_out, unit = files.part(held_out=True), terms.privacy.unit
        cohorts = [load_cohort(held_out, spec, unit, machine, under(HELD_OUT), presence) for spec in terms.classifiers]
        # A file can vanish between two readings, and every classifier must see the same images.
        read = [{place for group in cohort.groups for place in group} for cohort in cohorts]
        contributions["evaluation"] = Scores(
            [cohort.only(set.intersection(*read)) for cohort in cohorts], terms, machine
        )
    return contributions


def gradients_for(cohort: Cohort, terms: Terms, machine: Machine) -> Contribution:
    """The choice follows from the study alone, since each way rounds differently."""
    if isinstance(terms.model, LargeSpec) or terms.augmentation:
        return PatientGradients(cohort, terms, machine)
    if isinstance(terms.model, HeadSpec):
        return HeadGradients(cohort, terms.model, terms)
    return Gradients(cohort, terms.model, terms)
