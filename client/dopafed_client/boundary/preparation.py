"""From a hospital's approved files to a source for each of a study's stages.

All that needs no patient comes first: the networks, the public images and the trials on blank input. The patients are
then read inside one window, whose length those trials have given.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dopafed_client.boundary import blanks
from dopafed_client.boundary.batches import HeadSource, SlottedSource, takes_slots
from dopafed_client.boundary.blanks import PacedSource, RoundTrial
from dopafed_client.boundary.cohort import Cohort, load_cohort
from dopafed_client.boundary.embedding import Readers, progress_as, progress_of_side
from dopafed_client.boundary.faults import Hashed, Presence
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.overlap import own_images_check
from dopafed_client.boundary.pacing import Pacer
from dopafed_client.boundary.vector_sources import PatientSource, RemainingSource, TeacherSource, VectorSource
from dopafed_client.contributions.table import OF_PATIENTS, OF_TEACHERS
from dopafed_common.display import PUBLIC, Progress
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import Input, InputReader
from dopafed_common.privacy.stage import Neighbours, Stage
from dopafed_common.stages.table import STAGES
from dopafed_common.study.terms import Terms


class _StagePlan(NamedTuple):
    """A stage with all done that needs no patient."""

    seconds: float
    """What `source` may take at full capacity."""
    source: Callable[[FileList, Sequence[Cohort]], PacedSource]


def prepare(
    files: FileList,
    public: Sequence[Path],
    terms: Terms,
    key: bytes,
    machine: Machine,
    progress: Progress,
    only: str | None,
    catalogued: Callable[[], Iterable[Hashed]],
    pacer: Pacer,
) -> dict[str, PacedSource]:
    """Read the approved files inside one of the pacer's windows, and return a source for each stage, by its name.

    `public` has the server's images for a vote. `only` may name one stage, whose source is then the same as among the
    others. `catalogued` gives all the dataset's files, of which one must be there.
    """
    unit = terms.privacy.unit
    stages = [stage for stage in terms.stages if only in (None, stage.name)]
    readers, plans = Readers(stages, terms, machine, pacer), {}
    for stage in stages:
        if STAGES[stage.name].neighbours is Neighbours.ADDS:
            plans[stage.name] = _plan_over_patients(stage, terms, machine, pacer)
        else:
            plans[stage.name] = _plan_over_teachers(stage, terms, machine, pacer, public, key, progress)
    seconds = sum(plan.seconds for plan in plans.values())
    is_cached = readers.are_cached()
    if pacer.is_paced or machine.device != "cpu":  # A simulation needs no estimate, and its GPU needs the trial.
        if not is_cached:
            readers.require_room_in_cache()
        seconds += readers.seconds(embedding=not is_cached)
    reservation = pacer.reserve({reader.kind for reader in readers.all}, machine.cache)

    loaded: dict[tuple[Input, bool], Cohort] = {}

    def cohort_of(kind: Input, held_out: bool) -> Cohort:
        if (kind, held_out) not in loaded:
            reader, shown = readers.sides[held_out][kind], progress_of_side(progress, held_out)
            part = files.part(unit, held_out=held_out)
            loaded[kind, held_out] = load_cohort(part, reader, unit, shown, presence, key)
        return loaded[kind, held_out]

    with pacer.window(seconds, progress):
        presence, sources = Presence(files, catalogued), {}
        presence.require()
        reservation.shrink_by(len(files.files) / max(1, pacer.capacity.bounds(terms.model.input).examples))
        for stage in stages:
            kind = STAGES[stage.name]
            cohorts = [cohort_of(one, kind.reads_held_out) for one in kind.inputs(terms.design)]
            if len(cohorts) > 1:  # A file can vanish between two readings, and every input must have the same images.
                read = set.intersection(*({place for group in one.groups for place in group} for one in cohorts))
                cohorts = [cohort.only(read) for cohort in cohorts]
            sources[stage.name] = plans[stage.name].source(files, cohorts)
        reservation.hold_disk_left_by(sum(kind.bytes_on_disk(one.inputs) for (kind, _), one in loaded.items()))
        if pacer.is_paced and not is_cached:
            readers.mark_cached()
    return sources


def over_patients(stage: Stage, cohorts: Sequence[Cohort], terms: Terms, machine: Machine) -> VectorSource:
    """Return a stage's source over some cohorts that are in memory, with one cohort for each of its inputs."""
    return _source_maker(stage, terms, machine)(cohorts)


def _source_maker(stage: Stage, terms: Terms, machine: Machine) -> Callable[[Sequence[Cohort]], VectorSource]:
    """Choose the kind of source, by the study and the machine alone. Patients share a batch only in the first two."""
    if stage.name == "training" and terms.model.kind == "head" and not terms.augmentation:
        return lambda cohorts: HeadSource(cohorts[0], terms)
    if stage.name == "training" and takes_slots(terms, machine):
        return lambda cohorts: SlottedSource(cohorts[0], terms, machine)
    # The real patients and the blank ones share one network, which takes each query once.
    contribution = functools.lru_cache(1)(OF_PATIENTS[stage.name](terms, machine))
    return lambda cohorts: PatientSource(cohorts, contribution, stage.dimension)


def _plan_over_patients(stage: Stage, terms: Terms, machine: Machine, pacer: Pacer) -> _StagePlan:
    source_over, listing = _source_maker(stage, terms, machine), pacer.capacity.listing_seconds
    trial = RoundTrial(stage, terms, machine, pacer, source_over)
    return _StagePlan(
        listing, lambda _, cohorts: PacedSource(RemainingSource(source_over(cohorts), cohorts), trial, pacer, listing)
    )


def _plan_over_teachers(
    stage: Stage, terms: Terms, machine: Machine, pacer: Pacer, public: Sequence[Path], key: bytes, progress: Progress
) -> _StagePlan:
    assert terms.distillation is not None
    (kind,), count = STAGES[stage.name].inputs(terms.design), terms.distillation.teachers.count
    reader = InputReader(kind, replace(machine, cache=machine.public_cache))
    teach = OF_TEACHERS[stage.name](terms, reader.read(public, progress=progress_as(PUBLIC, progress)))
    report_own_images = own_images_check(public, terms.model.input, progress)
    teaching = voting = comparing = 0.0
    if pacer.is_paced:
        teaching, voting = blanks.teaching_seconds(teach, kind, terms, pacer.capacity)
        comparing = blanks.reading_seconds(terms.model.input, pacer.capacity)
    teaching += pacer.capacity.listing_seconds

    def source(files: FileList, cohorts: Sequence[Cohort]) -> PacedSource:
        report_own_images(files)
        teachers = TeacherSource(cohorts[0], teach, count, key, stage.dimension, progress)
        return PacedSource(teachers, lambda _: voting, pacer, teaching)

    return _StagePlan(teaching + comparing, source)
