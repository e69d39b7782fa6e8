"""Embedding on the hospital's own Dask cluster, whose workers read the files from shared storage.

A task has some examples of one patient, and returns their entries for the node's feature cache. A worker is given the
study, and the paths and hashes of images and masks. It gets no table's cell, no key and nothing of the ledger.

Which worker takes a task depends on the other patients. So the workers must be alike in all that decides the rounding,
and each runs one task at a time. Their features have a cache of their own, and the node never stands in for one: a
fault of the cluster stops the approval, which can be resumed.
"""

import functools
import hashlib
import itertools
import math
import os
import queue
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar, cast

import numpy as np
from distributed import Client, Future, KilledWorker, get_worker
from numpy.typing import NDArray

from dopafed_client.boundary import blanks
from dopafed_client.boundary.embedding import Readers, embed_a_blank
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.pacing import Capacity, inputs_by_side
from dopafed_client.boundary.rounding import hash_of, rounding_facts
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError, result_of
from dopafed_common.data.records import Exam, Source
from dopafed_common.display import EMBEDDING, Progress
from dopafed_common.errors import RunError
from dopafed_common.inputs.cache import FeatureCache, owner_tag
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import BACKBONE_FAILS, FLOAT_BYTES, Encoder, InputReader
from dopafed_common.study.terms import Terms

T = TypeVar("T")

_BLANKS_IN_A_TRIAL = 8
_SECONDS_A_FILE = 0.002
"""What the node and then a worker take to see whether they may read a file on shared storage."""
_TASKS_AHEAD = 4
"""So many tasks wait for each worker. More would only hold more results in the cluster's memory."""
_SECONDS_A_TASK, _SECONDS_A_BYTE = 0.005, 2e-8
"""What the node takes to send a task, and to receive and store its features."""
_MAX_SLICES = 256
_PATIENCE = 60
"""After so many seconds without a result, the node looks whether any worker is left."""
_RESUME = "The same command resumes the work."
_Entries = dict[str, NDArray[np.float32]]


class _Job(NamedTuple):
    """Which of a study's inputs to embed, and how."""

    terms: str
    held_out: bool
    number: int
    device: str
    bfloat16: bool


class _Done(NamedTuple):
    """What a worker has made of one task."""

    entries: _Entries
    problems: dict[int, str]
    """Why it fails on some examples, by their places in the task."""


# On a worker


@functools.lru_cache(maxsize=4)
def _reader(job: _Job) -> InputReader:
    terms = Terms.checked(job.terms, "The study")
    kind = inputs_by_side(terms.stages, terms)[job.held_out][job.number]
    return InputReader(kind, Machine(device=job.device), quick=job.bfloat16)


@functools.lru_cache(maxsize=4)
def _facts(job: _Job) -> frozenset[str]:
    """Return all in which this worker must be like the others."""
    worker = get_worker()
    of_dask = f"--nthreads {worker.state.nthreads}", f"--memory-limit {worker.memory_manager.memory_limit or 0}"
    return frozenset({_reader(job).runtime.name, *of_dask, *rounding_facts(job.device)})


def _trial(job: _Job, capacity: Capacity) -> tuple[frozenset[str], float]:
    """Return a worker's facts, and how long it alone would take for a full dataset."""
    with blanks.without_subnormals():
        reader = _reader(job)
        seconds = blanks.reading_seconds(reader.kind, capacity) + blanks.embedding_seconds(reader, capacity)
        started, of_the_thread = time.monotonic(), time.thread_time()
        for _ in range(_BLANKS_IN_A_TRIAL):
            embed_a_blank(reader)
        seconds *= max(1.0, (time.monotonic() - started) / (time.thread_time() - of_the_thread))  # Cores may be shared.
        if reader.runtime.at_once > 1:  # A task's last image may have one thread, or a whole batch, to itself.
            started = time.monotonic()
            reader.encode_side_by_side([reader.kind.blank_image()])
            seconds += (time.monotonic() - started) * capacity.bounds(reader.kind).examples
        return _facts(job), seconds


def _unreadable(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not os.access(path, os.R_OK)]


class _Collected(dict[str, NDArray[np.float32]]):
    """It stands for the cache during one task."""

    def put(self, features: Mapping[str, NDArray[np.float32]]) -> None:
        self.update({key: vector.ravel() for key, vector in features.items()})


def embed_patient(job: _Job, facts_hash: str, examples: Sequence[tuple[Source, str]]) -> _Done:
    """Embed some examples of one patient, each with the hash that it must have. This is the task."""
    with blanks.without_subnormals():  # A worker that has just joined starts its threads here, and they inherit this.
        if hash_of(_facts(job)) != facts_hash:
            raise RunError(f"The worker at {get_worker().address} is unlike those that were there at first. {_RESUME}")
        reader, entries = _reader(job), _Collected()
        encoder = Encoder(reader.embedder, cast(FeatureCache, entries), private=True)
        files = (Files(source, sha256=sha256) for source, sha256 in examples)
        with closing(reader.kind.read_each(files, encoder)) as results:
            problems = {place: str(result) for place, result in enumerate(results) if isinstance(result, ImageError)}
        if problems:
            embed_a_blank(reader)  # If the machine has failed, that must not count against the records.
    return _Done(dict(entries), problems)


# At the node


class OnCluster:
    """A `Place` that hands the work to Dask's workers."""

    fill = None
    """The node has little to do meanwhile, so it need not look busy afterwards."""

    def __init__(
        self, client: Client, catalogued: Callable[[], Set[str]], readers: Readers, terms: Terms, capacity: Capacity
    ) -> None:
        """Try the study's work on every worker, on blank input. `catalogued` gives all the dataset's files."""
        self._client, self._unit = client, terms.privacy.unit
        self._require_storage = functools.cache(lambda: self._require_readable(catalogued()))
        self._study = terms.model_dump_json()
        self._workers = len(client.nthreads())
        self._jobs: dict[InputReader, tuple[_Job, str]] = {}
        of_sides = []
        for held_out, side in readers.sides.items():
            of_sides.append(0.0)
            for number, reader in enumerate(side.values()):
                if reader.embeds:
                    job = _Job(self._study, held_out, number, reader.runtime.device, reader.runtime.bfloat16)
                    of_sides[-1] += self._tried(job, reader, capacity)
        self.seconds = max(of_sides) + capacity.listing_seconds + capacity.files * _SECONDS_A_FILE

    def _tried(self, job: _Job, reader: InputReader, capacity: Capacity) -> float:
        """Check that the workers suit a reader, and return how long they may take together for a full dataset."""
        trial = functools.partial(_trial, job, capacity)
        try:
            facts, times = zip(*self._on_each_worker(trial), strict=True)
        except Exception as error:  # A worker may lack dopafed, the backbone or the memory.
            raise RunError(f"A worker of the cluster cannot do this study's work: {error!s:.300}") from None
        for other in facts:
            _require_alike(facts[0], other)
        if reader.runtime.name not in facts[0]:
            raise RunError(
                f"This node embeds with {reader.runtime.name}, and the cluster's workers cannot, so it could not use "
                "their features. Use workers like the node, or run `dopafed node cluster --off`."
            )
        assert reader.embedder is not None
        reader.embedder.cluster = hash_of(facts[0])
        self._jobs[reader] = job, reader.embedder.cluster
        kind, bounds = reader.kind, capacity.bounds(reader.kind)
        embeddings = kind.max_embeddings(bounds)
        # The last task may be the largest, and then runs alone.
        largest = max(kind.pooling.max_instances, _MAX_SLICES) if kind.per.unit == "exam" else 1
        share = min(1.0, 1 / self._workers + kind.per.max_at_once * largest / max(1, embeddings))
        own = bounds.examples * _SECONDS_A_TASK + embeddings * FLOAT_BYTES * math.prod(kind.shape) * _SECONDS_A_BYTE
        decoding = capacity.decoding_seconds(kind) * kind.per.threads  # The catalogue was timed on the node's threads.
        return (float(max(times)) + decoding) * share + own

    def _require_readable(self, paths: Set[str]) -> None:
        """Check the storage on the whole dataset, or only a study that selects somebody would meet its faults."""
        readable = sorted(paths - set(_unreadable(list(paths))))
        for unreadable in self._on_each_worker(functools.partial(_unreadable, readable)):
            if unreadable:
                raise RunError(f"A worker of the cluster cannot read what this node can: {unreadable[0]}. {_RESUME}")

    def _on_each_worker(self, task: Callable[[], T]) -> list[T]:
        finished = queue.SimpleQueue[Future]()
        futures = [  # The task of a worker that dies goes to another.
            self._client.submit(task, key=f"try-{secrets.token_hex(16)}", workers=[one], allow_other_workers=True)
            for one in self._client.nthreads()
        ]
        for future in futures:
            future.add_done_callback(finished.put)
        return [self._next(finished).result() for _ in futures]

    def embed(self, approved: FileList, reader: InputReader, progress: Progress) -> dict[str, str]:
        """Embed the examples that the cache has no note of, so that work which was cut short is resumed."""
        self._require_storage()
        problems, done = dict[str, str](), 0
        with reader.open_cache() as cache:
            assert cache is not None
            note = functools.partial(_note, hash_of([repr(self._jobs[reader][0])]))
            missing = FileList(files=[file for file in approved.files if cache.get(note(file)) is None])
            progress(EMBEDDING, done, len(missing.files))
            for files, result in self._results(missing, reader):
                sound = [file for place, file in enumerate(files) if place not in result.problems]
                cache.put(result.entries | dict.fromkeys(map(note, sound), np.zeros(1, np.float32)))
                if cache.has_failed:
                    raise RunError(f"The node's cache cannot keep the cluster's features. See the log. {_RESUME}")
                for place, words in result.problems.items():
                    problems[files[place].first_path] = _confirmed_problem(words, files[place], reader)
                done += len(files)
                progress(EMBEDDING, done, len(missing.files))
        return problems

    def _results(self, approved: FileList, reader: InputReader) -> Iterator[tuple[list[ApprovedFile], _Done]]:
        """Yield each task's examples with their result. Dask gives the task of a worker that dies to another."""
        (job, facts_hash), step = self._jobs[reader], reader.kind.per.max_at_once
        patients = ([approved.files[place] for place in group] for group in approved.groups(self._unit))
        tasks = (files[start : start + step] for files in patients for start in range(0, len(files), step))
        waiting: dict[Future, list[ApprovedFile]] = {}
        finished = queue.SimpleQueue[Future]()
        try:
            while True:
                for files in itertools.islice(tasks, _TASKS_AHEAD * self._workers - len(waiting)):
                    examples = [(_without_values(file.source), file.sha256) for file in files]
                    task = functools.partial(embed_patient, job, facts_hash, examples)  # Dask looks into arguments.
                    future = self._client.submit(task, key=f"embed-{secrets.token_hex(16)}")
                    waiting[future] = files
                    future.add_done_callback(finished.put)
                if not waiting:
                    return
                future = self._next(finished)
                yield waiting.pop(future), future.result()
        except KilledWorker:
            raise RunError(f"The cluster's workers keep dying. See their logs. {_RESUME}") from None
        finally:
            with suppress(OSError, RuntimeError):  # The scheduler may be what has failed.
                self._client.cancel(list(waiting))

    def _next(self, finished: "queue.SimpleQueue[Future]") -> Future:
        while True:
            with suppress(queue.Empty):
                return finished.get(timeout=_PATIENCE)
            if not self._client.nthreads():
                raise RunError(f"The cluster has no workers left. {_RESUME}")


def _require_alike(one: Set[str], other: Set[str]) -> None:
    if one != other:
        first, second = (", ".join(sorted(own)[:3]) or "nothing" for own in (one - other, other - one))
        raise RunError(
            f"The cluster's workers are not alike: one has {first}, where another has {second}. A patient's features "
            "would then depend on who else is in the study. Keep workers of one kind only."
        )


def _confirmed_problem(problem: str, file: ApprovedFile, reader: InputReader) -> str:
    """Return a worker's problem with an example, or raise RunError if only that worker cannot read it."""
    is_the_backbones = problem.startswith(BACKBONE_FAILS)
    if is_the_backbones or isinstance(result_of(reader.read_one, Files(file.source, sha256=file.sha256)), ImageError):
        return problem
    raise RunError(f"A worker of the cluster cannot read what this node can: {problem} {_RESUME}")


def _without_values(source: Source) -> Source:
    return replace(source, values=()) if isinstance(source, Exam) else source


def _note(job_hash: str, file: ApprovedFile) -> str:
    """Return the key of the note that an example is embedded. With its owner tag, it goes when the features do."""
    example = hashlib.sha256(repr((_without_values(file.source), file.sha256)).encode()).hexdigest()
    return f"note:{job_hash}/{example} {owner_tag(file.first_path)}"
