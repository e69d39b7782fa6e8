"""From a hospital's approved files to a walk for each of a study's stages."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed_client.boundary.cnn_batches import CnnWalk
from dopafed_client.boundary.cohort import Cohort, load_cohort
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.head_batches import HeadWalk
from dopafed_client.boundary.overlap import report_own_images
from dopafed_client.boundary.presence import Hashed, Presence
from dopafed_client.boundary.walk import ExcludingWalk, PatientWalk, RemainingWalk, TeacherWalk, Walk
from dopafed_client.contributions.contribution import Example
from dopafed_client.contributions.table import OF_PATIENTS, OF_TEACHERS
from dopafed_common.inputs.kinds import Input
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.privacy.stage import Neighbours, Stage
from dopafed_common.progress import PUBLIC, READING_HELD_OUT, Progress, silent
from dopafed_common.stages.table import STAGES
from dopafed_common.study.terms import Terms

# By stage and model family, the only walks in which patients share a batch.
_IN_BATCHES: dict[tuple[str, str], Callable[[Cohort, Terms], Walk]] = {
    ("training", "head"): HeadWalk,
    ("training", "cnn"): CnnWalk,
}


def prepare(
    files: FileList,
    public: Sequence[Path],
    terms: Terms,
    key: bytes,
    machine: Machine,
    progress: Progress,
    only: str | None = None,
    catalogued: Callable[[], Iterable[Hashed]] = tuple,
) -> dict[str, ExcludingWalk]:
    """With `only`, for that one stage. Its walk is the same as among the others.

    `catalogued` gives all the dataset's files, of which one must be there.
    """

    def under(job: str) -> Progress:
        return lambda _, done, total: progress(job, done, total)

    @functools.cache
    def cohort_of(kind: Input, held_out: bool) -> Cohort:
        unit, shown = terms.privacy.unit, under(READING_HELD_OUT) if held_out else progress
        return load_cohort(
            files.part(unit, held_out=held_out), kind, unit, machine, shown, presence, key=key, quick=not held_out
        )

    presence, walks = Presence(files, catalogued), dict[str, ExcludingWalk]()
    presence.require()
    for stage in (stage for stage in terms.stages if only in (None, stage.name)):
        kind = STAGES[stage.name]
        inputs = kind.inputs(terms.design)
        cohorts = [cohort_of(one, kind.reads_held_out) for one in inputs]
        # A file can vanish between two readings, and every input must have the same images.
        read = set.intersection(*({place for group in cohort.groups for place in group} for cohort in cohorts))
        cohorts = [cohort.only(read) for cohort in cohorts] if len(cohorts) > 1 else cohorts
        if kind.neighbours is Neighbours.ADDS:
            walks[stage.name] = RemainingWalk(over_patients(stage, cohorts, terms, machine), cohorts)
            continue
        reader = InputReader(inputs[0], replace(machine, cache=machine.public_cache))
        pool = reader.read(public, progress=under(PUBLIC))
        report_own_images(files, public, terms.model.input, progress)
        walks[stage.name] = over_teachers(stage, cohorts[0], pool, terms, key, progress)
    return walks


def over_patients(stage: Stage, cohorts: Sequence[Cohort], terms: Terms, machine: Machine) -> Walk:
    """The choice follows from the study alone, since each way rounds differently."""
    if not terms.augmentation and (in_batches := _IN_BATCHES.get((stage.name, terms.model.kind))):
        return in_batches(cohorts[0], terms)
    return PatientWalk(
        cohorts, OF_PATIENTS[stage.name](terms, machine), stage.dimension, _blanks(stage, terms, machine)
    )


def _blanks(stage: Stage, terms: Terms, machine: Machine) -> list[Example]:
    """They follow from the study alone. A GPU gets as many as go through it at once, since it may lack the memory."""
    inputs = [torch.zeros(kind.shape) for kind in STAGES[stage.name].inputs(terms.design)]
    target = torch.zeros((len(terms.classes),) if terms.model.multi_label else (), dtype=torch.long)
    return [Example(inputs, target, (0,) * len(terms.columns))] * (1 if machine.device == "cpu" else 16)


def over_teachers(
    stage: Stage, cohort: Cohort, pool: NDArray[np.float32], terms: Terms, key: bytes, progress: Progress = silent
) -> TeacherWalk:
    assert terms.distillation is not None
    teach, count = OF_TEACHERS[stage.name](terms, pool), terms.distillation.teachers.count
    return TeacherWalk(cohort, teach, count, key, stage.dimension, progress)
