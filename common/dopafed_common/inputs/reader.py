"""From image files to what a network takes: a backbone's features or tokens, or pixels."""

import hashlib
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.picture import is_dicom
from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode_resized
from dopafed_common.data.limits import ImageError
from dopafed_common.data.parallel import in_parallel
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Backbone, suits_bfloat16
from dopafed_common.inputs.backbones.files import BackboneFiles, pinned_backbone
from dopafed_common.inputs.cache import FeatureCache
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.spec import HeadSpec, NetworkSpec, PatchGatSpec
from dopafed_common.progress import EMBEDDING, READING, Progress, silent
from dopafed_common.storage import private_folder
from dopafed_common.study.plan import Layers

_MOST_IN_MEMORY = 2**29


def input_shape(spec: NetworkSpec) -> tuple[int, ...]:
    if isinstance(spec, PatchGatSpec):
        return spec.grid**2, spec.features
    return (spec.features,) if isinstance(spec, HeadSpec) else (3, spec.image_size, spec.image_size)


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


class Embedder:
    """A backbone at one image size. It is loaded only when the cache lacks something."""

    def __init__(
        self, files: BackboneFiles, image_size: int, machine: Machine, layers: Layers = "last", quick: bool = False
    ) -> None:
        self._bfloat16 = quick and suits_bfloat16(files, machine.device)
        self._files = files
        self._layers = layers
        self._image_size = image_size
        self._machine = machine

    @cached_property
    def backbone(self) -> Backbone:
        return Backbone(self._files, self._image_size, self._machine.device, self._layers, self._bfloat16)

    def cache(self) -> closing[FeatureCache] | nullcontext[None]:
        folder = self._machine.cache
        kind = f"{self._files.pin.sha256[:32]}-{self._image_size}"
        kind += "" if self._layers == "last" else f"-{self._layers}"
        kind += "-bfloat16" if self._bfloat16 else ""
        return closing(FeatureCache(folder, kind)) if folder else nullcontext()

    def feature_count(self) -> int:
        """The first time, finding this out also shows that the backbone works at this size."""
        with self.cache() as cache:
            if cache is None or (blank := cache.get("blank")) is None:
                blank = self.backbone.embed(np.zeros((3, self._image_size, self._image_size), dtype=np.float32))
                if cache:
                    cache.put({"blank": blank})
        return len(blank)


class _BackboneError(UserError):
    """The backbone raised an error."""


class _Loaded(NamedTuple):
    key: str | None
    """In the cache, if `values` are pixels that are still to be embedded."""
    values: NDArray[np.float32]


class InputReader:
    def __init__(self, spec: NetworkSpec, machine: Machine, *, quick: bool = False) -> None:
        """`quick` allows fewer digits. It is not for images that are scored: a score is of the model as it is used."""
        self._spec = spec
        self._cache = machine.cache
        self._embedder = None
        self._grid = spec.grid if isinstance(spec, PatchGatSpec) else None
        if isinstance(spec, HeadSpec | PatchGatSpec):
            files = pinned_backbone(spec.backbone, machine.backbones)
            layers = spec.layers if isinstance(spec, HeadSpec) else "last"
            self._embedder = Embedder(files, spec.image_size, machine, layers, quick)
            # Tried here on a blank, or an unfit backbone would stop only those hospitals that have an image.
            if self._embedder.feature_count() != spec.features * (2 if self._grid else 1):
                raise UserError(f"{spec.backbone.name} does not give the {spec.features} features that the study says.")
            if self._grid:
                self._try_tokens(self._embedder)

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
        inputs = _room((len(paths), *input_shape(self._spec)), self._cache)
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
        return np.stack([self._embed(self._embedder.backbone, one, "", None) for one in pixels])

    def _jobs(
        self, paths: Sequence[Path | str], hashes: Sequence[str] | None, private: bool, cache: FeatureCache | None
    ) -> Iterator[tuple[int, Callable[[], _Loaded | ImageError]]]:
        window = self._spec.ct_window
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
            if cache and (known := cache.get(self._key(key))) is not None:
                yield 0, partial(_Loaded, None, known)
            else:
                # What a job holds is first the file and then the resized picture.
                size = max(len(content), 12 * self._spec.image_size**2)
                yield size, partial(self._decoded, key if self._embedder else None, content, str(path))

    def _decoded(self, key: str | None, content: bytes, name: str) -> _Loaded | ImageError:
        try:
            return _Loaded(key, decode_resized(content, name, self._spec.ct_window, self._spec.image_size))
        except ImageError as error:
            return ImageError(str(error))  # Without the traceback, which holds the file.

    def _input(self, loaded: _Loaded, path: Path | str, cache: FeatureCache | None) -> NDArray[np.float32] | ImageError:
        """The server chose the backbone. One that fails on a certain image must not tell it that the image is here."""
        if loaded.key is None or self._embedder is None:
            return loaded.values
        try:
            return self._embed(self._embedder.backbone, loaded.values, loaded.key, cache)
        except _BackboneError as error:
            return ImageError(f"The backbone fails on {path}: {error}")

    def _try_tokens(self, embedder: Embedder) -> None:
        """Likewise on a blank: a backbone can give features and still fail to give a grid."""
        blank = np.zeros((3, self._spec.image_size, self._spec.image_size), dtype=np.float32)
        with embedder.cache() as cache:
            if cache is None or cache.get(self._key("blank")) is None:
                try:
                    self._embed(embedder.backbone, blank, "blank", cache)
                except _BackboneError as error:
                    raise UserError(f"The backbone gives no grid of tokens: {error}") from None

    def _key(self, content_hash: str) -> str:
        return f"{content_hash}/{self._grid}" if self._grid else content_hash

    def _embed(
        self, backbone: Backbone, pixels: NDArray[np.float32], key: str, cache: FeatureCache | None
    ) -> NDArray[np.float32]:
        """Tokens bring the features with them, so both are cached."""
        try:
            if self._grid:
                features, inputs = backbone.embed_with_tokens(pixels, self._grid)
            else:
                features = inputs = backbone.embed(pixels)
        except Exception as error:  # It can fail anywhere in transformers.
            raise _BackboneError(f"{error!r:.300}") from None
        if cache:
            cache.put({key: features, self._key(key): inputs})
        return inputs
