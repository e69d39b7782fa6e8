"""Embedding on the hospital's own Dask cluster, whose workers read the files from shared storage.

A task has some examples of one patient, and returns their entries for the node's feature cache. A worker is given the
study, the files' paths and their hashes. It gets no label, no key and nothing of the ledger.

Which worker takes a task depends on the other patients. So the workers must be alike in all that decides the rounding,
and each runs one task at a time. What a worker could not read, or died of again and again, the node embeds itself.
"""

import functools
import hashlib
import itertools
import logging
import math
import platform
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from distributed import Client, KilledWorker, as_completed
from numpy.typing import NDArray

from dopafed_client.boundary import blanks
from dopafed_client.boundary.embedding import Readers, embed_a_blank, embedded_here
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.pacing import Capacity, inputs_by_side
from dopafed_common.data.files import content_hash
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Source
from dopafed_common.display import EMBEDDING, Progress
from dopafed_common.errors import UserError
from dopafed_common.inputs.cache import FeatureCache, owner_tag
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import FLOAT_BYTES, Encoder, InputReader
from dopafed_common.study.terms import Terms

log = logging.getLogger(__name__)

_TASKS_AHEAD = 4
"""So many tasks wait for each worker. More would only hold more results in the cluster's memory."""
_SECONDS_A_TASK, _SECONDS_A_BYTE = 0.005, 2e-8
"""What the node takes to send a task, and to receive and store its features."""
_MAX_SLICES = 256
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
    """Why the backbone or the decoder fails on some examples, by their places in the task."""
    unread: list[int]
    """The examples whose files this worker does not find as they were approved."""


# On a worker


@functools.lru_cache(maxsize=4)
def _reader(job: _Job) -> InputReader:
    terms = Terms.checked(job.terms, "The study")
    kind = inputs_by_side(terms.stages, terms)[job.held_out][job.number]
    return InputReader(kind, Machine(device=job.device), quick=job.bfloat16)


@functools.lru_cache(maxsize=4)
def _build(job: _Job) -> tuple[str, ...]:
    """Return the runtime's name, and then all else that may change a worker's rounding."""
    found = [_reader(job).runtime.name, f"{torch.get_num_threads()} threads", _processor()]
    if job.device == "cuda":
        found.append(torch.cuda.get_device_name())
    for package in ("dopafed", "torch", "openvino", "transformers", "onnxruntime", "numpy", "pillow", "imagecodecs"):
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    return tuple(found)


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return platform.processor()


def _trial(job: _Job, capacity: Capacity) -> tuple[tuple[str, ...], float]:
    """Return a worker's build, and how long it alone would take for a full dataset."""
    with blanks.without_subnormals():
        reader = _reader(job)
        return _build(job), blanks.reading_seconds(reader.kind, capacity) + blanks.embedding_seconds(reader, capacity)


class _Collected(dict[str, NDArray[np.float32]]):
    """It stands for the cache during one task."""

    def put(self, features: Mapping[str, NDArray[np.float32]]) -> None:
        self.update({key: vector.ravel() for key, vector in features.items()})


def embed_patient(job: _Job, build: tuple[str, ...], examples: Sequence[tuple[Source, str]]) -> _Done:
    """Embed some examples of one patient, each with the hash that it must have. This is the task."""
    if _build(job) != build:
        raise UserError(_unlike(build, _build(job)))
    reader, done = _reader(job), _Done(_Collected(), {}, [])
    encoder = Encoder(reader.embedder, cast(FeatureCache, done.entries), private=True)
    files = (Files(source, sha256=sha256) for source, sha256 in examples)
    with blanks.without_subnormals(), closing(reader.kind.read_each(files, encoder)) as results:
        for place, result in enumerate(results):
            if isinstance(result, ImageError) and _is_here(*examples[place]):
                embed_a_blank(reader)  # If the machine has failed, that must not count against the record.
                done.problems[place] = str(result)
            elif isinstance(result, ImageError):
                done.unread.append(place)
    return done._replace(entries=dict(done.entries))


def _is_here(source: Source, sha256: str) -> bool:
    try:
        return content_hash(source) == sha256
    except ImageError:
        return False


def _unlike(one: Sequence[str], other: Sequence[str]) -> str:
    first, second = next(pair for pair in itertools.zip_longest(one, other, fillvalue="nothing") if pair[0] != pair[1])
    return (
        f"The cluster's workers are not alike: one has {first}, and another {second}. A patient's features would then "
        "depend on who else is in the study. Keep workers of one kind only."
    )


# At the node


class OnCluster:
    """A `Place` that hands the work to Dask's workers."""

    fill = None
    """The node has little to do meanwhile, so it need not look busy afterwards."""

    def __init__(self, client: Client, readers: Readers, terms: Terms, capacity: Capacity) -> None:
        """Try the study's work on every worker, on blank input."""
        self._client, self._unit = client, terms.privacy.unit
        self._study = terms.model_dump_json()
        self._workers = len(client.nthreads())
        self._jobs: dict[InputReader, tuple[_Job, tuple[str, ...]]] = {}
        of_sides = []
        for held_out, side in readers.sides.items():
            of_sides.append(0.0)
            for number, reader in enumerate(side.values()):
                if reader.embeds:
                    job = _Job(self._study, held_out, number, reader.runtime.device, reader.runtime.bfloat16)
                    of_sides[-1] += self._tried(job, reader, capacity)
        self.seconds = max(of_sides)

    def _tried(self, job: _Job, reader: InputReader, capacity: Capacity) -> float:
        """Check that the workers suit a reader, and return how long they may take together for a full dataset."""
        trials = [
            self._client.submit(functools.partial(_trial, job, capacity), workers=[address], pure=False)
            for address in self._client.nthreads()
        ]
        try:
            builds, times = zip(*self._client.gather(trials), strict=True)
        except Exception as error:  # A worker may lack dopafed, the backbone or the memory.
            raise UserError(f"A worker of the cluster cannot do this study's work: {error!s:.300}") from None
        for build in builds:
            if build != builds[0]:
                raise UserError(_unlike(builds[0], build))
        if builds[0][0] != reader.runtime.name:
            raise UserError(
                f"The cluster's workers embed with {builds[0][0]}, and this node with {reader.runtime.name}, so it "
                "could not use their features. Use workers like the node, or run `dopafed node cluster --off`."
            )
        self._jobs[reader] = job, builds[0]
        kind, bounds = reader.kind, capacity.bounds(reader.kind)
        embeddings = kind.max_embeddings(bounds)
        # The last task may be the largest, and then runs alone.
        largest = max(kind.pooling.max_instances, _MAX_SLICES) if kind.per.unit == "exam" else 1
        share = min(1.0, 1 / self._workers + kind.per.max_at_once * largest / max(1, embeddings))
        own = bounds.examples * _SECONDS_A_TASK + embeddings * FLOAT_BYTES * math.prod(kind.shape) * _SECONDS_A_BYTE
        return float(max(times)) * share + own

    def embed(self, approved: FileList, reader: InputReader, progress: Progress) -> dict[str, str]:
        """Embed the examples that the cache has no note of, so that work which was cut short is resumed."""
        problems, left, done = dict[str, str](), list[ApprovedFile](), 0
        with reader.open_cache() as cache:
            assert cache is not None
            note = functools.partial(_note, hashlib.sha256(repr(self._jobs[reader][0]).encode()).hexdigest())
            missing = FileList(files=[file for file in approved.files if cache.get(note(file)) is None])
            progress(EMBEDDING, done, len(missing.files))
            for files, result in self._results(missing, reader):
                sound = [file for place, file in enumerate(files) if place not in (*result.problems, *result.unread)]
                cache.put(result.entries | dict.fromkeys(map(note, sound), np.zeros(1, np.float32)))
                problems |= {files[place].first_path: words for place, words in result.problems.items()}
                left += [files[place] for place in result.unread]
                done += len(files)
                progress(EMBEDDING, done, len(missing.files))
        if left:
            log.warning("The workers could not embed %s examples, so this node does. See their logs.", f"{len(left):,}")
            problems |= embedded_here(FileList(files=left), reader, progress)
        return problems

    def _results(self, approved: FileList, reader: InputReader) -> Iterator[tuple[list[ApprovedFile], _Done]]:
        """Yield each task's examples with their result. Dask gives the task of a worker that dies to another."""
        (job, build), step = self._jobs[reader], reader.kind.per.max_at_once
        patients = ([approved.files[place] for place in group] for group in approved.groups(self._unit))
        tasks = (files[start : start + step] for files in patients for start in range(0, len(files), step))
        waiting: dict[Any, list[ApprovedFile]] = {}
        finished = as_completed(with_results=True, raise_errors=False, loop=self._client.loop)
        try:
            while True:
                for files in itertools.islice(tasks, _TASKS_AHEAD * self._workers - len(waiting)):
                    examples = [(file.source, file.sha256) for file in files]
                    task = functools.partial(embed_patient, job, build, examples)  # Dask would look into arguments.
                    future = self._client.submit(task, key=f"embed-{secrets.token_hex(16)}")
                    waiting[future] = files
                    finished.add(future)
                if not waiting:
                    return
                future, result = next(finished)
                files = waiting.pop(future)
                if future.status != "finished":
                    try:
                        result = future.result()
                    except KilledWorker:
                        result = _Done({}, {}, list(range(len(files))))
                yield files, result
        finally:
            with suppress(OSError, RuntimeError):  # The scheduler may be what has failed.
                self._client.cancel(list(waiting))


def _note(job_hash: str, file: ApprovedFile) -> str:
    """Return the key of the note that an example is embedded. With its owner tag, it goes when the features do."""
    return f"note:{job_hash}/{file.sha256} {owner_tag(file.first_path)}"
