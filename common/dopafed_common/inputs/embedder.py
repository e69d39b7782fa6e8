"""From one resized image to a backbone's features or tokens, through the cache."""

import threading
from contextlib import closing, nullcontext
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dopafed_common.errors import BackboneError, RunError, UserError
from dopafed_common.inputs.backbones.embedding import Backbone
from dopafed_common.inputs.backbones.files import BackboneFiles
from dopafed_common.inputs.backbones.pin import Layers
from dopafed_common.inputs.backbones.runtimes import runtime_for
from dopafed_common.inputs.cache import FeatureCache
from dopafed_common.inputs.machine import Machine

_BLANK = "blank"
_Entries = dict[str, NDArray[np.float32]]


class Embedder:
    """A backbone at one image size. It is loaded only when the cache lacks something."""

    def __init__(
        self, files: BackboneFiles, image_size: int, machine: Machine, layers: Layers = "last", quick: bool = False
    ) -> None:
        self.runtime = runtime_for(files, machine.device, quick)
        self.cluster = ""
        """The hash of a cluster's hardware and software, if its workers made the features. It names their cache."""
        self._files = files
        self._layers = layers
        self._image_size = image_size
        self._machine = machine
        self._loaded: dict[bool, Backbone] = {}
        self._loading, self._alone = threading.Lock(), threading.Lock()

    def backbone(self, side_by_side: bool = False) -> Backbone:
        """Return the backbone for one image alone, or the one that the runtime's `at_once` threads share."""
        side_by_side = side_by_side and self.runtime.at_once > 1
        with self._loading:
            if side_by_side not in self._loaded:
                self._loaded[side_by_side] = self.runtime.backbone(
                    self._files, self._image_size, self._layers, side_by_side
                )
        return self._loaded[side_by_side]

    def cache(self) -> closing[FeatureCache] | nullcontext[None]:
        """Open the cache for this backbone, image size and runtime, if the machine keeps one."""
        return self.cache_of(self.cluster)

    def cache_of(self, cluster: str) -> closing[FeatureCache] | nullcontext[None]:
        """Open that cache for one cluster's features, or with an empty name for the machine's own."""
        folder = self._machine.cache
        kind = f"{self._files.pin.sha256[:32]}-{self._image_size}"
        if self._files.pin.kind.cache_name:
            kind += f"-{self._files.pin.kind.cache_name}"
        if self._layers != "last":
            kind += f"-{self._layers}"
        kind += f"-{self.runtime.name}"
        if cluster:
            kind += f"-{cluster}"
        return closing(FeatureCache(folder, kind)) if folder else nullcontext()

    def feature_count(self) -> int:
        """Return how many numbers an image becomes. The first time, this also shows that the backbone works."""
        with self.cache() as cache:
            known = cache.get(self.key(_BLANK)) if cache else None
            if known is None:
                blank = np.zeros((3, self._image_size, self._image_size), np.float32)
                known = self._embedded(blank, _BLANK, cache, side_by_side=False)
        return known.size

    def checked(self, width: int) -> Self:
        """Return this embedder, or raise a UserError unless its vectors have the `width` that the study says.

        This is tried on a blank, or an unfit backbone would stop only those hospitals that have an image.
        """
        if self._width() != width:
            raise UserError(f"{self._files.pin.name} does not give the {width} features that the study says.")
        return self

    def key(self, image_key: str) -> str:
        """Return the key under which the cache keeps this embedding of an image."""
        return image_key

    def cached(self, image_key: str, cache: FeatureCache) -> NDArray[np.float32] | None:
        """Return an image's flattened embedding, if the cache has it."""
        return cache.get(self.key(image_key))

    def embed(
        self, pixels: NDArray[np.float32], image_key: str, cache: FeatureCache | None, side_by_side: bool = False
    ) -> NDArray[np.float32]:
        """Embed one image of 3 × size × size, and cache the result. This raises BackboneError if it fails."""
        return self._embedded(pixels, image_key, cache, side_by_side)

    def _embedded(
        self, pixels: NDArray[np.float32], image_key: str, cache: FeatureCache | None, side_by_side: bool
    ) -> NDArray[np.float32]:
        backbone = self.backbone(side_by_side)  # A backbone that cannot be loaded is no single image's fault.
        try:
            with nullcontext() if side_by_side else self._alone:
                entries = self._entries(backbone, pixels, image_key)
        except RunError:
            raise
        except Exception as error:  # It can fail anywhere in transformers.
            raise BackboneError(f"{error!r:.300}") from None
        if cache is not None:  # A worker's stand-in for the cache is false while it is empty.
            cache.put(entries)
        return entries[self.key(image_key)]

    def _width(self) -> float:
        return self.feature_count()

    def _entries(self, backbone: Backbone, pixels: NDArray[np.float32], image_key: str) -> _Entries:
        return {image_key: backbone.embed(pixels, image_key)}


class TokenEmbedder(Embedder):
    """A backbone's tokens on a coarse grid. They bring the last layer's features with them, so both are cached."""

    def __init__(self, files: BackboneFiles, image_size: int, machine: Machine, grid: int, quick: bool) -> None:
        super().__init__(files, image_size, machine, "last", quick)
        self._grid = grid

    def key(self, image_key: str) -> str:
        return f"{image_key}/{self._grid}"

    def _width(self) -> float:
        try:
            return self.feature_count() / self._grid**2
        except BackboneError as error:
            raise UserError(f"The backbone gives no grid of tokens: {error}") from None

    def _entries(self, backbone: Backbone, pixels: NDArray[np.float32], image_key: str) -> _Entries:
        features, tokens = backbone.embed_with_tokens(pixels, self._grid, image_key)
        return {image_key: features, self.key(image_key): tokens}


class PatchEmbedder(TokenEmbedder):
    """Every token of the backbone's own grid, with inner layers mixed in."""

    def key(self, image_key: str) -> str:
        return f"{image_key}/patches"

    def _entries(self, backbone: Backbone, pixels: NDArray[np.float32], image_key: str) -> _Entries:
        return {self.key(image_key): backbone.patches(pixels, image_key)}

    def grid_and_width(self) -> tuple[int, ...]:
        """Return the side of the backbone's own grid of tokens, and the length of a token."""
        try:
            shape = self.backbone().patches(np.zeros((3, self._image_size, self._image_size), np.float32)).shape
        except RuntimeError as error:
            raise UserError(f"The backbone gives no grid of tokens: {error}") from None
        if shape[0] != shape[1]:
            raise UserError(f"The backbone's grid of tokens should be square, and is {shape[0]} × {shape[1]}.")
        return shape[1:]
