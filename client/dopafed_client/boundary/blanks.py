"""Trying a study's work on made-up patients, which shows whether this machine can do it and how long it may take.

Nothing here sees a real patient, so every estimate follows from the study, the machine and the capacity.
"""

import importlib
import math
import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed_client.boundary.batches import takes_slots
from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.faults import trying_the_machine
from dopafed_client.boundary.pacing import Capacity, Pacer
from dopafed_client.boundary.vector_sources import ExcludingSource, VectorSource
from dopafed_client.contributions.contribution import Teach
from dopafed_common.data.images import resized
from dopafed_common.errors import RunError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import FLOAT_BYTES, Input, InputReader
from dopafed_common.privacy.integers import Block, in_bounds
from dopafed_common.privacy.stage import Stage
from dopafed_common.stages.table import STAGES
from dopafed_common.study.terms import Terms

_MAX_GROUP = 64
_GROUP_IN_SLOTS = 4
"""A window allows a GPU at least one batch for so many images. On average, six or seven real ones share a batch."""
_MAX_EXAMPLES_OF_A_PATIENT = 256
_TEACHER_GROUP = 32
_SECONDS_A_BYTE = 1e-8
"""The time that it takes to fetch an input from the cache, and put it in its place."""


@contextmanager
def without_subnormals() -> Iterator[None]:
    """Treat numbers too small for a normal float as zero, on this thread and on those that it starts.

    A processor can be a hundred times slower on them, and a server could choose weights that give them for one image.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def min_cpu_seconds(*trials: Callable[[], object]) -> float:
    """Return the least processor time that one of some equal trials takes. The first may include a warm-up."""
    seconds = []
    for trial in trials:
        start = time.thread_time()
        with trying_the_machine():
            trial()
        seconds.append(time.thread_time() - start)
    return min(seconds)


def blank_cohort(kind: Input, terms: Terms, count: int) -> Cohort:
    """Return made-up patients with one example each, who all share one input's memory."""
    labels = torch.from_numpy(np.repeat(terms.model.task.labels.blank(len(terms.classes))[None], count, axis=0))
    groups = [[number] for number in range(count)]
    identities = [f"blank {number}" for number in range(count)]
    return Cohort(kind.blanks(count), labels, groups, identities, [""] * count, [(0,) * len(terms.columns)] * count)


def reading_seconds(kind: Input, capacity: Capacity) -> float:
    """Return how long it may take to read a full dataset into one kind of input, apart from any embedding."""
    for decoder in ("dicom", "dicom_series", "nifti"):  # Otherwise the first such file would pay for its import.
        importlib.import_module(f"dopafed_common.data.decoding.{decoder}")
    image = kind.blank_image().transpose(1, 2, 0)[1:]
    resizing = min_cpu_seconds(*[lambda: resized(image, kind.image_size)] * 2)
    an_instance = resizing + FLOAT_BYTES * math.prod(kind.shape) * _SECONDS_A_BYTE
    an_example = min_cpu_seconds(kind.rehearse, kind.rehearse)
    bounds = capacity.bounds(kind)
    with trying_the_machine():  # A machine that is too small for the largest example must fail without one.
        np.ones(kind.footprint(bounds).working, np.uint8)
    return (
        capacity.decoding_seconds(kind)
        + capacity.listing_seconds
        + kind.max_instances(bounds) * an_instance
        + kind.max_rehearsals(bounds) * an_example
    )


def embedding_seconds(reader: InputReader, capacity: Capacity) -> float:
    """Return how long it may take to embed a full dataset. This loads the backbone, and runs it on every thread."""
    kind = reader.kind
    image, bounds = kind.blank_image(), capacity.bounds(kind)
    try:
        reader.encode_side_by_side([image] * reader.runtime.at_once)
    except Exception as error:  # Only published weights run side by side, so no study is at fault.
        raise RunError(f"This machine cannot embed several images at once: {error!r:.300}") from None
    blanks_between = math.ceil(bounds.examples / kind.per.max_at_once)  # A blank follows each group of examples.
    return (kind.max_embeddings(bounds) + blanks_between) * min_cpu_seconds(*[lambda: reader.encode([image])] * 3)


def teaching_seconds(teach: Teach, kind: Input, terms: Terms, capacity: Capacity) -> tuple[float, float]:
    """Return how long a full dataset's teachers may take to train, and how long to vote."""
    assert terms.distillation is not None
    blanks, examples = blank_cohort(kind, terms, _TEACHER_GROUP), capacity.bounds(kind).examples
    teachers, ballots = terms.distillation.teachers.count, []

    def seconds_for(count: int) -> float:
        def train() -> None:
            ballots.append(teach(blanks.inputs[:count].clone(), blanks.labels[:count], 0))

        return min_cpu_seconds(train, train)

    alone, in_a_group = seconds_for(1), seconds_for(_TEACHER_GROUP)
    an_example = max(in_a_group - alone, alone / _TEACHER_GROUP) / _TEACHER_GROUP
    stage = terms.stage("voting")

    def voting_seconds(ballot: Callable[[], NDArray[np.float64]]) -> float:
        return min_cpu_seconds(*[lambda: _sum(stage, iter([ballot().reshape(1, -1)]))] * 2)

    voting = max(map(voting_seconds, ballots[::2]), default=0.0)
    return min(teachers, examples) * alone + examples * an_example, teachers * voting


class RoundTrial:
    """Tries each query on two equal groups of made-up patients, in a source like the one over the real patients."""

    def __init__(
        self,
        stage: Stage,
        terms: Terms,
        machine: Machine,
        pacer: Pacer,
        source_over: Callable[[Sequence[Cohort]], VectorSource],
    ) -> None:
        kinds, capacity = STAGES[stage.name].inputs(terms.design), pacer.capacity
        self._stage = stage
        self._is_paced = pacer.is_paced
        self._has_passed = False
        bounds = capacity.bounds(kinds[0])
        self._count = _max_sampled(stage.sampling_rate, bounds.examples, terms)
        self._other_seconds = 0.0
        if not kinds[0].has_one_size:  # A blank has one slice, and real ones may be larger than it.
            self._count, self._other_seconds = kinds[0].max_instances(bounds), capacity.decoding_seconds(kinds[0])
        self._group = max(1, min(_MAX_GROUP, int(self._count) // 8))
        if terms.model.is_large:
            self._group = _GROUP_IN_SLOTS if takes_slots(terms, machine) else 1
        self._source = source_over([blank_cohort(kind, terms, 2 * self._group) for kind in kinds])

    def __call__(self, query: bytes) -> float:
        """Return how long a full dataset may take to answer the query. It raises RunError if the machine cannot."""
        if self._has_passed and not self._is_paced:
            return 0.0
        self._source.take_query(query)
        first, second = np.arange(2 * self._group).reshape(2, -1)
        seconds = min_cpu_seconds(
            lambda: _sum(self._stage, self._source.vectors(first)),
            lambda: _sum(self._stage, self._source.vectors(second)),
        )
        self._has_passed = True
        return seconds * self._count / self._group + self._other_seconds


class PacedSource:
    """A source with the windows in which it is used."""

    def __init__(
        self, source: ExcludingSource, trial: Callable[[bytes], float], pacer: Pacer, exclusion_seconds: float
    ) -> None:
        """`trial` gives the seconds that a query may take, and `exclusion_seconds` is what an exclusion may take."""
        self.exclusion_seconds = exclusion_seconds
        self._source, self._trial, self._pacer = source, trial, pacer
        self._seconds = 0.0

    @property
    def size(self) -> int:
        return self._source.size

    def take_query(self, query: bytes) -> None:
        self._source.take_query(query)
        # A query that was taken and not answered may have left work behind, such as a head's new fixed layers.
        self._seconds = max(self._seconds, self._trial(query))

    def window(self) -> AbstractContextManager[None]:
        """Return the window for the query that was taken last."""
        seconds, self._seconds = self._seconds, 0.0
        return self._pacer.window(seconds)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        return self._source.vectors(chosen)

    def leave_out(self, excluded: Set[str]) -> None:
        self._source.leave_out(excluded)


def _max_sampled(rate: float, examples: int, terms: Terms) -> float:
    """Return a number of examples that a sample hardly ever exceeds.

    With the window's margin, Bernstein's inequality puts the probability of that below 1e-6, if no patient has more
    examples than `largest`.
    """
    largest = min(examples / 128, _MAX_EXAMPLES_OF_A_PATIENT)
    if terms.privacy.unit == terms.model.input.per.unit:
        largest = 1
    return min(examples, rate * examples + math.sqrt(32 * rate * examples * largest) + 8 * largest)


def _sum(stage: Stage, blocks: Iterator[Block]) -> None:
    in_bounds(blocks, stage.dimension, stage.bound, STAGES[stage.name].neighbours)
