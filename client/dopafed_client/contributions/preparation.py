"""From a hospital's approved files to a contribution for each of a study's stages."""

from collections.abc import Sequence
from pathlib import Path

from dopafed_client.consent.file_list import FileList
from dopafed_client.contributions.cohort import Contribution, load_cohort
from dopafed_client.contributions.gradients import Gradients
from dopafed_client.contributions.statistics import Statistics
from dopafed_client.contributions.votes import Votes
from dopafed_common.models.inputs import InputReader, Machine
from dopafed_common.progress import PUBLIC, Progress
from dopafed_common.study.distillation import NetworkTeachers
from dopafed_common.study.frozen import Terms


def prepare(
    files: FileList, public: Sequence[Path], terms: Terms, key: bytes, machine: Machine, progress: Progress
) -> dict[str, Contribution]:
    contributions: dict[str, Contribution] = {}
    unit, cohort = terms.privacy.unit, None
    if terms.trains:
        cohort = load_cohort(files, terms.model, unit, machine, progress)
        contributions = {"statistics": Statistics(cohort, terms), "training": Gradients(cohort, terms)}
    if terms.distillation:
        teachers = terms.distillation.teachers
        spec = teachers.spec if isinstance(teachers, NetworkTeachers) else terms.model
        reader = InputReader(spec, Machine(machine.public_cache, machine.device))
        pool = reader.read(public, progress=lambda _, done, total: progress(PUBLIC, done, total))
        if cohort is None or spec != terms.model:
            cohort = load_cohort(files, spec, unit, machine, progress)
        contributions["voting"] = Votes(cohort, pool, terms, key, progress)
    return contributions
