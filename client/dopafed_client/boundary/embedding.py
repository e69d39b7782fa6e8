"""A study's readers, and the embedding of its examples into the cache before the operator confirms it."""

import functools
import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from dopafed_client.boundary import blanks
from dopafed_client.boundary.faults import trying_the_machine
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.pacing import MEGABYTE, Capacity, Pacer, inputs_by_side
from dopafed_common.data.limits import ImageError
from dopafed_common.display import EMBEDDING, READING_HELD_OUT, Progress
from dopafed_common.errors import RunError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import Input, InputReader
from dopafed_common.privacy.stage import Stage
from dopafed_common.storage import private_folder
from dopafed_common.study.terms import Terms


class Readers:
    """A reader for each input of some stages, on each side: the patients who train, and those who are held out."""

    def __init__(self, stages: Sequence[Stage], terms: Terms, machine: Machine, pacer: Pacer) -> None:
        self.sides: dict[bool, dict[Input, InputReader]] = {}
        for held_out, kinds in inputs_by_side(stages, terms).items():
            self.sides[held_out] = {kind: InputReader(kind, machine, quick=not held_out) for kind in kinds}
        self.all = [reader for side in self.sides.values() for reader in side.values()]
        self._capacity, self._terms, self._folder = pacer.capacity, terms, machine.cache
        self._study = hashlib.sha256(terms.model_dump_json().encode()).hexdigest()

    def are_cached(self) -> bool:
        """Turn each reader to the cache that has the study's examples, and return whether all have such a cache."""
        found = [reader.follow_marker(self._marker(reader)) for reader in self.all if reader.embeds]
        return all(found)

    def mark_cached(self) -> None:
        """Record in the cache that the study's examples have been embedded."""
        for reader in self.all:
            reader.leave_marker(self._marker(reader))

    def _marker(self, reader: InputReader) -> str:
        return f"{self._study}/{type(reader.kind).__name__}"

    def require_room_in_cache(self) -> None:
        """Raise RunError unless the disk could take a full dataset's features."""
        size = self._capacity.cache_bytes(self._terms)
        if self._folder and shutil.disk_usage(private_folder(self._folder)).free < size:
            raise RunError(
                f"The study's features may take {size // MEGABYTE:,} MB at the dataset's capacity, and the disk of "
                f"{self._folder} lacks that room."
            )

    def seconds(self, *, embedding: bool) -> float:
        """Return how long a full dataset may take. A patient is on one side only, so the slower side decides."""
        of_sides = []
        for side in self.sides.values():
            seconds = sum(blanks.reading_seconds(kind, self._capacity) for kind in side)
            for reader in side.values():
                if embedding and reader.embeds:
                    seconds += blanks.embedding_seconds(reader, self._capacity)
            of_sides.append(seconds)
        return max(of_sides)


class Place(Protocol):
    """Where a study's examples are embedded into the node's cache."""

    seconds: float
    """How long that may take for a full dataset. It depends on no patient."""

    @property
    def fill(self) -> Callable[[], None] | None:
        """What keeps the node as busy for the rest of the window as it was during the work."""

    def embed(self, approved: FileList, reader: InputReader, progress: Progress) -> dict[str, str]:
        """Embed some examples, and return why the others could not be, by their `first_path`."""


class Here:
    """A `Place` that is the node's own machine."""

    def __init__(self, readers: Readers, terms: Terms, capacity: Capacity) -> None:
        self._readers = readers
        self.seconds = readers.seconds(embedding=True)

    def fill(self) -> None:
        for reader in self._readers.all:
            if reader.embeds:
                embed_a_blank(reader)

    def embed(self, approved: FileList, reader: InputReader, progress: Progress) -> dict[str, str]:
        """Embed a few examples at a time, so that no memory or disk depends on how many there are."""
        files, problems = approved.files, {}
        step = reader.kind.per.max_at_once

        def skip(start: int, place: int, error: ImageError) -> None:
            problems[files[start + place].first_path] = str(error)

        for start in range(0, len(files), step):
            progress(EMBEDDING, start, len(files))
            some = files[start : start + step]
            sources, hashes = [file.source for file in some], [file.sha256 for file in some]
            reader.read(sources, hashes=hashes, private=True, skip=functools.partial(skip, start))
            embed_a_blank(reader)  # If the machine has failed meanwhile, that must not count against the records.
        progress(EMBEDDING, len(files), len(files))
        return problems


@contextmanager
def embedding_ahead(
    terms: Terms,
    machine: Machine,
    pacer: Pacer,
    other_seconds: float,
    progress: Progress,
    place_for: Callable[[Readers, Terms, Capacity], Place] = Here,
) -> Iterator[Callable[[FileList, Progress], dict[str, str]]]:
    """Open the window in which a study's examples are embedded into the cache, before it is approved.

    It gives the function that embeds some files, which returns why the others could not be, by their `first_path`.
    `other_seconds` are for the rest of the block.
    """
    with blanks.without_subnormals():
        readers = Readers(terms.stages, terms, machine, pacer)
        readers.require_room_in_cache()
        place = place_for(readers, terms, pacer.capacity)

        def embed(files: FileList, progress: Progress) -> dict[str, str]:
            problems: dict[str, str] = {}
            for held_out, side in readers.sides.items():
                own = files.part(terms.privacy.unit, held_out=held_out)
                for reader in side.values():
                    if reader.embeds:
                        problems |= place.embed(own, reader, progress_of_side(progress, held_out))
            readers.mark_cached()
            return problems

        with pacer.window(other_seconds + place.seconds, progress, place.fill):
            yield embed


def embed_a_blank(reader: InputReader) -> None:
    """Raise RunError if the machine cannot embed now."""
    with trying_the_machine():
        reader.encode([reader.kind.blank_image()])


def progress_of_side(progress: Progress, held_out: bool) -> Progress:
    """Return `progress`, under a job of its own for the held-out patients."""
    return progress_as(READING_HELD_OUT, progress) if held_out else progress


def progress_as(job: str, progress: Progress) -> Progress:
    """Return `progress` with every job renamed to `job`."""
    return lambda _, done, total: progress(job, done, total)
