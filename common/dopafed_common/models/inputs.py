"""From image files to what a network takes: a backbone's features or tokens, or pixels."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.images import ImageError, decode, read_file, resized
from dopafed_common.errors import UserError
from dopafed_common.models.backbone import Backbone
from dopafed_common.models.backbone_files import BackboneFiles, pinned_backbone
from dopafed_common.models.cache import FeatureCache
from dopafed_common.models.machine import Machine
from dopafed_common.models.spec import HeadSpec, NetworkSpec, PatchGatSpec
from dopafed_common.progress import EMBEDDING, READING, Progress, silent


def input_shape(spec: NetworkSpec) -> tuple[int, ...]:
    if isinstance(spec, PatchGatSpec):
        return spec.grid**2, spec.features
    return (spec.features,) if isinstance(spec, HeadSpec) else (3, spec.image_size, spec.image_size)


class Embedder:
    """A backbone at one image size. It is loaded only when the cache lacks something."""

    def __init__(self, files: BackboneFiles, image_size: int, machine: Machine) -> None:
        self._files = files
        self._image_size = image_size
        self._machine = machine

    @cached_property
    def backbone(self) -> Backbone:
        return Backbone(self._files, self._image_size, self._machine.device)

    def cache(self) -> closing[FeatureCache] | nullcontext[None]:
        folder = self._machine.cache
        return closing(FeatureCache(folder, self._files.pin.sha256, self._image_size)) if folder else nullcontext()

    def feature_count(self) -> int:
        """The first time, finding this out also shows that the backbone works at this size."""
        with self.cache() as cache:
            if cache is None or (blank := cache.get("blank")) is None:
                blank = self.backbone.embed([np.zeros((3, self._image_size, self._image_size), dtype=np.float32)])[0]
                if cache:
                    cache.put({"blank": blank})
        return len(blank)


class InputReader:
    def __init__(self, spec: NetworkSpec, machine: Machine) -> None:
        self._spec = spec
        self._embedder = None
        self._grid = spec.grid if isinstance(spec, PatchGatSpec) else None
        if isinstance(spec, HeadSpec | PatchGatSpec):
            self._embedder = Embedder(pinned_backbone(spec.backbone, machine.backbones), spec.image_size, machine)
            # Tried here on a blank, or an unfit backbone would stop only those hospitals that have an image.
            if self._embedder.feature_count() != spec.features * (2 if self._grid else 1):
                raise UserError(f"{spec.backbone.name} does not give the {spec.features} features that the study says.")
            if self._grid:
                self._try_tokens(self._embedder)

    def read(
        self,
        paths: Sequence[Path],
        *,
        hashes: Sequence[str] | None = None,
        skip: Callable[[int, ImageError], None] | None = None,
        progress: Progress = silent,
    ) -> NDArray[np.float32]:
        """One input for each path.

        A file that cannot be read, or whose content is not what `hashes` says, raises ImageError. With `skip`, its
        index goes there instead and its input is zero.
        """
        size, embedder = self._spec.image_size, self._embedder
        inputs = np.zeros((len(paths), *input_shape(self._spec)), dtype=np.float32)
        job = EMBEDDING if embedder else READING
        with embedder.cache() if embedder else nullcontext() as cache:
            waiting: list[tuple[int, str, NDArray[np.float32]]] = []
            for index, path in enumerate(paths):
                progress(job, index - len(waiting), len(paths))
                try:
                    content = read_file(path)
                    content_hash = hashlib.sha256(content).hexdigest()
                    if hashes is not None and content_hash != hashes[index]:
                        raise ImageError(f"{path} has changed since the study was approved.")
                    if not embedder:
                        inputs[index] = resized(decode(content, str(path)), size)
                    elif cache and (known := cache.get(self._key(content_hash))) is not None:
                        inputs[index] = known.reshape(inputs.shape[1:])
                    else:
                        waiting.append((index, content_hash, resized(decode(content, str(path)), size)))
                except ImageError as error:
                    if skip is None:
                        raise
                    skip(index, error)
                if embedder and waiting and (len(waiting) == embedder.backbone.batch_size or index == len(paths) - 1):
                    indices, contents, pixels = zip(*waiting, strict=True)
                    inputs[list(indices)] = self._embed(embedder.backbone, list(pixels), contents, cache)
                    waiting.clear()
        progress(job, len(paths), len(paths))
        return inputs

    def _try_tokens(self, embedder: Embedder) -> None:
        """Likewise on a blank: a backbone can give features and still fail to give a grid."""
        blank = np.zeros((3, self._spec.image_size, self._spec.image_size), dtype=np.float32)
        with embedder.cache() as cache:
            if cache is None or cache.get(self._key("blank")) is None:
                try:
                    self._embed(embedder.backbone, [blank], ["blank"], cache)
                except (RuntimeError, ValueError) as error:
                    raise UserError(f"The backbone gives no grid of tokens: {error!r:.300}") from None

    def _key(self, content_hash: str) -> str:
        return f"{content_hash}/{self._grid}" if self._grid else content_hash

    def _embed(
        self, backbone: Backbone, pixels: list[NDArray[np.float32]], contents: Sequence[str], cache: FeatureCache | None
    ) -> NDArray[np.float32]:
        """Tokens bring the features with them, so both are cached."""
        if self._grid:
            features, inputs = backbone.embed_with_tokens(pixels, self._grid)
        else:
            features = inputs = backbone.embed(pixels)
        if cache:
            keys = [*contents, *map(self._key, contents)]
            cache.put(dict(zip(keys, [*features, *inputs], strict=True)))
        return inputs
