"""A study's readers, and the embedding of its examples into the cache before the operator confirms it."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dopafed_client.boundary import blanks
from dopafed_client.boundary.faults import trying_the_machine
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.pacing import Pacer
from dopafed_client.boundary.reserve import require_room_in_cache
from dopafed_common.data.limits import ImageError
from dopafed_common.inputs.kinds import Input
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.privacy.stage import Stage
from dopafed_common.progress import EMBEDDING, READING_HELD_OUT, Progress
from dopafed_common.stages.table import STAGES
from dopafed_common.study.terms import Terms

_IMAGES_AT_ONCE = 64


class Readers:
    """A reader for each input of some stages, on each side: the patients who train, and those who are held out."""

    def __init__(self, stages: Sequence[Stage], terms: Terms, machine: Machine, pacer: Pacer) -> None:
        self.sides: dict[bool, dict[Input, InputReader]] = {}
        self._capacity = pacer.capacity
        self._cache, self._cache_bytes = machine.cache, pacer.capacity.cache_bytes(terms)
        self._study = hashlib.sha256(terms.model_dump_json().encode()).hexdigest()
        for stage in stages:
            held_out = STAGES[stage.name].reads_held_out
            side = self.sides.setdefault(held_out, {})
            for kind in STAGES[stage.name].inputs(terms.design):
                if kind not in side:
                    side[kind] = InputReader(kind, machine, quick=not held_out)

    def __iter__(self) -> Iterator[InputReader]:
        return (reader for side in self.sides.values() for reader in side.values())

    def are_cached(self) -> bool:
        """Return whether the study's examples have been embedded into this cache, if there are any at all."""
        return all(reader.is_noted(self._note(reader)) for reader in self if reader.embeds)

    def note_cached(self) -> None:
        for reader in self:
            reader.leave_note(self._note(reader))

    def _note(self, reader: InputReader) -> str:
        return f"{self._study}/{type(reader.kind).__name__}"

    def seconds(self, *, embedding: bool) -> float:
        """Return how long a full dataset may take. A patient is on one side only, so the slower side decides."""
        if embedding and self._cache:
            require_room_in_cache(self._cache_bytes, self._cache)
        of_sides = []
        for side in self.sides.values():
            seconds = sum(blanks.reading_seconds(kind, self._capacity) for kind in side)
            for kind, reader in side.items():
                if embedding and reader.embeds:
                    seconds += blanks.embedding_seconds(kind, reader, self._capacity)
            of_sides.append(seconds)
        return max(of_sides)


@contextmanager
def embedding_ahead(
    terms: Terms, machine: Machine, pacer: Pacer, other_seconds: float, progress: Progress
) -> Iterator[Callable[[FileList, Progress], dict[str, str]]]:
    """Open the window in which a study's examples are embedded into the cache, before it is approved.

    It gives the function that embeds some files, which returns why the others could not be, by their `place`.
    `other_seconds` are for the rest of the block.
    """
    with blanks.without_subnormals():
        readers = Readers(terms.stages, terms, machine, pacer)

        def embed(files: FileList, progress: Progress) -> dict[str, str]:
            problems: dict[str, str] = {}
            for held_out, side in readers.sides.items():
                own = files.part(terms.privacy.unit, held_out=held_out)
                for reader in side.values():
                    if reader.embeds:
                        problems |= _embedded(own, reader, progress_of_side(progress, held_out))
            readers.note_cached()
            return problems

        def keep_busy() -> None:
            for reader in readers:
                if reader.embeds:
                    _embed_a_blank(reader)

        with pacer.window(other_seconds + readers.seconds(embedding=True), progress, keep_busy):
            yield embed


def _embedded(approved: FileList, reader: InputReader, progress: Progress) -> dict[str, str]:
    """Few examples are read at once, so that no memory or disk depends on how many there are."""
    files, problems = approved.files, {}
    step = 1 if reader.kind.per.has_several_views else _IMAGES_AT_ONCE

    def skip(start: int, place: int, error: ImageError) -> None:
        problems[files[start + place].place] = str(error)

    for start in range(0, len(files), step):
        progress(EMBEDDING, start, len(files))
        some = files[start : start + step]
        sources, hashes = [file.source for file in some], [file.sha256 for file in some]
        reader.read(sources, hashes=hashes, private=True, skip=functools.partial(skip, start))
        _embed_a_blank(reader)  # If the machine has failed meanwhile, that must not count against the records.
    progress(EMBEDDING, len(files), len(files))
    return problems


def _embed_a_blank(reader: InputReader) -> None:
    with trying_the_machine():
        reader.of_resized([blanks.blank_image(reader.kind)])


def progress_of_side(progress: Progress, held_out: bool) -> Progress:
    return progress_as(READING_HELD_OUT, progress) if held_out else progress


def progress_as(job: str, progress: Progress) -> Progress:
    return lambda _, done, total: progress(job, done, total)
