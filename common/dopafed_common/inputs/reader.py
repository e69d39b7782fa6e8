"""From an example's files to what a network takes: a backbone's features or tokens, or pixels."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.limits import ImageError
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.pieces import Files, Piece
from dopafed_common.data.sources import Source, joint_hash
from dopafed_common.data.views import View, spread
from dopafed_common.errors import BackboneError
from dopafed_common.inputs.cache import FeatureCache, owner_tag
from dopafed_common.inputs.kinds import Input
from dopafed_common.inputs.machine import Machine
from dopafed_common.progress import EMBEDDING, READING, Progress, silent
from dopafed_common.storage import private_folder

MAX_IN_MEMORY = 2**29


def room(shape: tuple[int, ...], cache: Path | None) -> NDArray[np.float32]:
    """Zeros. Many pictures or tokens go to a file without a name in the cache's folder, which ends with the process."""
    size = 4 * math.prod(shape)
    if cache is None or len(shape) < 3 or size <= MAX_IN_MEMORY:
        return np.zeros(shape, dtype=np.float32)
    with tempfile.TemporaryFile(dir=private_folder(cache)) as file:
        for _ in range(shape[0]):  # Written out, so that a full disk is an error here and not a crash later.
            file.write(bytes(size // shape[0]))
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=shape)


class _Loaded(NamedTuple):
    """One piece of an example."""

    example: int
    keys: Sequence[str] | None
    """In the cache, if `values` are pixels that are still to be embedded."""
    values: Sequence[NDArray[np.float32]] | ImageError


_Job = tuple[int, Callable[[], _Loaded]]


class InputReader:
    """Each view is decoded and embedded on its own, so an example's input is the same whatever else is read."""

    def __new__(cls, kind: Input, machine: Machine, *, quick: bool = False) -> "InputReader":
        return super().__new__(kind.own_reader() or cls)

    def __init__(self, kind: Input, machine: Machine, *, quick: bool = False) -> None:
        self._kind = kind
        self._cache = machine.cache
        self._embedder = kind.embedder(machine, quick)

    def read(
        self,
        sources: Sequence[Source | str],
        *,
        hashes: Sequence[str] | None = None,
        private: bool = False,
        skip: Callable[[int, ImageError], None] | None = None,
        progress: Progress = silent,
    ) -> NDArray[np.float32]:
        """One input for each example.

        An example that cannot be read, or whose content is not what `hashes` says, raises ImageError. With `skip`, its
        index goes there instead and its input is zero.

        With `private`, a cache entry belongs to one path. Two patients' copies of an image must not share one, since
        the entry may be from another device or library, which rounds differently.
        """
        embedder = self._embedder
        inputs = room((len(sources), *self._kind.shape), self._cache)
        job = EMBEDDING if embedder else READING
        with embedder.cache() if embedder else nullcontext() as cache:
            jobs = (
                one
                for index, source in enumerate(sources)
                for one in self._jobs(index, source, None if hashes is None else hashes[index], private, cache)
            )
            for index, pieces in itertools.groupby(in_parallel(jobs), lambda loaded: loaded.example):
                progress(job, index, len(sources))
                found = self._input(pieces, sources[index], cache)
                if not isinstance(found, ImageError):
                    inputs[index] = found
                elif skip:
                    skip(index, found)
                else:
                    raise found
        progress(job, len(sources), len(sources))
        return inputs

    @property
    def kind(self) -> Input:
        return self._kind

    @property
    def embeds(self) -> bool:
        return self._embedder is not None

    def is_noted(self, note: str) -> bool:
        """Return whether the cache has this note. It goes when the cache does, so it can stand for a full cache."""
        with self._embedder.cache() if self._embedder else nullcontext() as cache:
            return cache is not None and cache.get(f"note:{note}") is not None

    def leave_note(self, note: str) -> None:
        with self._embedder.cache() if self._embedder else nullcontext() as cache:
            if cache:
                cache.put({f"note:{note}": np.zeros(1, np.float32)})

    def views(self, files: Files) -> list[View]:
        kind = self._kind
        pieces = self._with_places(kind.per.pieces(files))
        return [
            views[n] for piece, used in pieces for views in [piece.views(kind.ct_window, kind.image_size)] for n in used
        ]

    def pictures(self, files: Files) -> NDArray[np.float32]:
        """What an exported model takes of one example."""
        return self._kind.for_export([view.pixels for view in self.views(files)])

    def _with_places(self, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, list[int]]]:
        """The pieces that are used, each with the places of its views that are."""
        *starts, total = itertools.accumulate((piece.count for piece in pieces), initial=0)
        kept = set(spread(total, self._kind.most_views))
        for piece, start in zip(pieces, starts, strict=True):
            used = [place for place in range(piece.count) if start + place in kept]
            if used:
                yield piece, used

    def of_resized(self, pixels: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """The input of each of some pictures that are in memory. Nothing of them is cached."""
        if self._embedder is None:
            return np.stack(pixels)
        return np.stack([self._embedder.embed(one, "", None) for one in pixels])

    def _jobs(
        self, index: int, source: Source | str, expected: str | None, private: bool, cache: FeatureCache | None
    ) -> Iterator[_Job]:
        try:
            pieces = self._kind.per.pieces(files := Files(Path(source) if isinstance(source, str) else source))
            if expected is not None and joint_hash(files.hashes.values()) != expected:
                raise ImageError(f"{source} has changed since the study was approved.")
        except ImageError as error:
            yield 0, partial(_Loaded, index, None, ImageError(str(error)))
            return
        for piece, used in self._with_places(pieces):
            owner = f" {owner_tag(piece.paths[0])}" if private else ""
            keys = {place: key + owner for place, key in enumerate(piece.keys(self._kind.ct_window)) if place in used}
            known = (
                [cache.get(self._embedder.key(key)) for key in keys.values()] if self._embedder and cache else [None]
            )
            found = [one for one in known if one is not None]
            if len(found) == len(known):
                yield 0, partial(_Loaded, index, None, found)
            elif piece.is_large:
                loaded = self._decoded(index, keys, piece)
                yield 12 * piece.count * self._kind.image_size**2, partial(_Loaded, *loaded)
            else:  # What a job holds is first the file and then the resized picture.
                yield max(piece.size, 12 * self._kind.image_size**2), partial(self._decoded, index, keys, piece)

    def _decoded(self, index: int, keys: dict[int, str], piece: Piece) -> _Loaded:
        try:
            views = piece.views(self._kind.ct_window, self._kind.image_size)
        except ImageError as error:
            return _Loaded(index, None, ImageError(str(error)))  # Without the traceback, which holds the file.
        return _Loaded(index, list(keys.values()), [views[place].pixels for place in keys])

    def _input(
        self, pieces: Iterable[_Loaded], source: Source | str, cache: FeatureCache | None
    ) -> NDArray[np.float32] | ImageError:
        """The server chose the backbone. One that fails on a certain image must not tell it that the image is here."""
        rows: list[NDArray[np.float32]] = []
        for _, keys, values in pieces:
            if isinstance(values, ImageError):
                return values
            if keys and self._embedder:
                try:
                    values = [self._embedder.embed(one, key, cache) for one, key in zip(values, keys, strict=True)]
                except BackboneError as error:
                    return ImageError(f"The backbone fails on {source}: {error}")
            rows += [one.reshape(self._kind.shape) for one in values]
        return self._kind.joined(rows)
