"""From image files to what a network takes: a backbone's features or tokens, or pixels."""

import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.picture import is_dicom
from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode_resized
from dopafed_common.data.limits import ImageError
from dopafed_common.data.parallel import in_parallel
from dopafed_common.inputs.cache import FeatureCache
from dopafed_common.inputs.embedder import BackboneError
from dopafed_common.inputs.kinds import Input
from dopafed_common.inputs.machine import Machine
from dopafed_common.progress import EMBEDDING, READING, Progress, silent
from dopafed_common.storage import private_folder

_MOST_IN_MEMORY = 2**29


def _room(shape: tuple[int, ...], cache: Path | None) -> NDArray[np.float32]:
    """Zeros. Many pictures go to a file without a name in the cache's folder, which ends with the process."""
    size = 4 * math.prod(shape)
    if cache is None or len(shape) < 4 or size <= _MOST_IN_MEMORY:
        return np.zeros(shape, dtype=np.float32)
    with tempfile.TemporaryFile(dir=private_folder(cache)) as file:
        for _ in range(shape[0]):  # Written out, so that a full disk is an error here and not a crash later.
            file.write(bytes(size // shape[0]))
        file.flush()
        return np.memmap(file, np.float32, "r+", shape=shape)


class _Loaded(NamedTuple):
    key: str | None
    """In the cache, if `values` are pixels that are still to be embedded."""
    values: NDArray[np.float32]


class InputReader:
    """Each image is decoded and embedded on its own, so its input is the same whatever else is read."""

    def __init__(self, kind: Input, machine: Machine, *, quick: bool = False) -> None:
        self._kind = kind
        self._cache = machine.cache
        self._embedder = kind.embedder(machine, quick)

    def read(
        self,
        paths: Sequence[Path | str],
        *,
        hashes: Sequence[str] | None = None,
        private: bool = False,
        skip: Callable[[int, ImageError], None] | None = None,
        progress: Progress = silent,
    ) -> NDArray[np.float32]:
        """One input for each path.

        A file that cannot be read, or whose content is not what `hashes` says, raises ImageError. With `skip`, its
        index goes there instead and its input is zero.

        With `private`, a cache entry belongs to one path. Two patients' copies of an image must not share one, since
        the entry may be from another device or library, which rounds differently.
        """
        embedder = self._embedder
        inputs = _room((len(paths), *self._kind.shape), self._cache)
        job = EMBEDDING if embedder else READING
        with embedder.cache() if embedder else nullcontext() as cache:
            for index, loaded in enumerate(in_parallel(self._jobs(paths, hashes, private, cache))):
                progress(job, index, len(paths))
                found = loaded if isinstance(loaded, ImageError) else self._input(loaded, paths[index], cache)
                if not isinstance(found, ImageError):
                    inputs[index] = found.reshape(inputs.shape[1:])
                elif skip:
                    skip(index, found)
                else:
                    raise found
        progress(job, len(paths), len(paths))
        return inputs

    def of_resized(self, pixels: list[NDArray[np.float32]]) -> NDArray[np.float32]:
        """The inputs of pictures that are in memory. Nothing of them is cached."""
        if self._embedder is None:
            return np.stack(pixels)
        return np.stack([self._embedder.embed(one, "", None) for one in pixels])

    def _jobs(
        self, paths: Sequence[Path | str], hashes: Sequence[str] | None, private: bool, cache: FeatureCache | None
    ) -> Iterator[tuple[int, Callable[[], _Loaded | ImageError]]]:
        window = self._kind.ct_window
        for index, path in enumerate(paths):
            try:
                content = read_file(path)
                key = hashlib.sha256(content).hexdigest()
                if hashes is not None and key != hashes[index]:
                    raise ImageError(f"{path} has changed since the study was approved.")
            except ImageError as error:
                yield 0, partial(ImageError, str(error))
                continue
            key += f"@{window.centre},{window.width}" if window and is_dicom(content) else ""
            key += f" {hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}" if private else ""
            if self._embedder and cache and (known := cache.get(self._embedder.key(key))) is not None:
                yield 0, partial(_Loaded, None, known)
            else:
                # What a job holds is first the file and then the resized picture.
                size = max(len(content), 12 * self._kind.image_size**2)
                yield size, partial(self._decoded, key if self._embedder else None, content, str(path))

    def _decoded(self, key: str | None, content: bytes, name: str) -> _Loaded | ImageError:
        try:
            return _Loaded(key, decode_resized(content, name, self._kind.ct_window, self._kind.image_size))
        except ImageError as error:
            return ImageError(str(error))  # Without the traceback, which holds the file.

    def _input(self, loaded: _Loaded, path: Path | str, cache: FeatureCache | None) -> NDArray[np.float32] | ImageError:
        """The server chose the backbone. One that fails on a certain image must not tell it that the image is here."""
        if loaded.key is None or self._embedder is None:
            return loaded.values
        try:
            return self._embedder.embed(loaded.values, loaded.key, cache)
        except BackboneError as error:
            return ImageError(f"The backbone fails on {path}: {error}")
