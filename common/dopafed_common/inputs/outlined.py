"""The inputs of segmentation, and how they are read. Each slice is embedded alone, and cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.canvas import slices_of, the_piece
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Structures
from dopafed_common.data.pieces import Files
from dopafed_common.data.sources import Source, joint_hash, masks_of
from dopafed_common.errors import BackboneError
from dopafed_common.inputs.backbones.files import pinned_backbone
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.cache import FeatureCache, owner_tag
from dopafed_common.inputs.kinds import Input
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.points import Floats, sampled
from dopafed_common.inputs.reader import InputReader, room
from dopafed_common.inputs.scans import Scan, Scans
from dopafed_common.progress import EMBEDDING, Progress, silent

if TYPE_CHECKING:
    from torch import nn

    from dopafed_common.inputs.embedder import Embedder

COLOURS = 3


@dataclass(frozen=True)
class Slices(Input):
    """An example as a `Scan`."""

    backbone: BackbonePin
    grid: int
    width: int
    structures: tuple[str, ...]
    values: tuple[tuple[str, tuple[int | str, ...]], ...]
    """In the masks, for each structure."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one slice's tokens."""
        return self.grid, self.grid, self.width

    def embedder(self, machine: Machine, quick: bool) -> "Embedder":
        from dopafed_common.inputs.embedder import PatchEmbedder

        files = pinned_backbone(self.backbone, machine.backbones)
        embedder = PatchEmbedder(files, self.image_size, machine, self.grid, quick)
        embedder.require_width(self.width)
        return embedder

    def layer(self, machine: Machine) -> "nn.Module":
        from dopafed_common.inputs.backbones.embedding import PatchEmbedding

        return PatchEmbedding(pinned_backbone(self.backbone, machine.backbones))

    @property
    def summary_words(self) -> str:
        return f"the tokens of {self.backbone.name}"

    def own_reader(self) -> "type[OutlineReader]":
        return OutlineReader

    def held(self, inputs: Any) -> Any:
        return inputs

    def erase(self, held: Any, place: int) -> None:
        held.erase(place)

    def room(self, count: int, cache: Path | None) -> Any:
        return Scans(count, cache)

    def example(self, scan: Scan, tokens_of: Callable[[int], Floats]) -> Any:
        """`scan` has no tokens yet."""
        return Scan(scan.canvas, scan.pixels, np.stack(list(map(tokens_of, range(len(scan.pixels))))), scan.truth)


@dataclass(frozen=True)
class Points(Slices):
    """A sample of an example's pixels."""

    count: int

    def held(self, inputs: Any) -> Any:
        return Input.held(self, inputs)

    def erase(self, held: Any, place: int) -> None:
        Input.erase(self, held, place)

    def room(self, count: int, cache: Path | None) -> Any:
        return room((count, self.count, self.width + COLOURS + len(self.structures) + 1), cache)

    def example(self, scan: Scan, tokens_of: Callable[[int], Floats]) -> Any:
        return sampled(scan.canvas, scan.pixels, scan.truth, tokens_of, self.count, len(self.structures))

    def mean_features(self, inputs: Floats) -> Floats:
        return 2**0.5 * (inputs[..., : self.width] * inputs[..., -1:]).sum(axis=-2)


class OutlineReader(InputReader):
    _kind: Slices

    def read(
        self,
        sources: Sequence[Source | str],
        *,
        hashes: Sequence[str] | None = None,
        private: bool = False,
        skip: Callable[[int, ImageError], None] | None = None,
        progress: Progress = silent,
    ) -> Any:
        assert self._embedder is not None
        inputs = self._kind.room(len(sources), self._cache)
        with self._embedder.cache() as cache:
            for index, source in enumerate(sources):
                progress(EMBEDDING, index, len(sources))
                files = Files(Path(source) if isinstance(source, str) else source)
                try:
                    example = self.example(files, None if hashes is None else hashes[index], private, cache)
                except ImageError as error:
                    if not skip:
                        raise
                    skip(index, ImageError(str(error)))
                else:
                    inputs[index] = example
        progress(EMBEDDING, len(sources), len(sources))
        return inputs

    def pictures(self, files: Files) -> Floats:
        kind = self._kind
        pixels = slices_of(files, the_piece(files, kind.per), kind.ct_window, kind.image_size)[1]
        return np.repeat(pixels, COLOURS // pixels.shape[1], axis=1)

    def example(
        self, files: Files, expected: str | None = None, private: bool = False, cache: FeatureCache | None = None
    ) -> Any:
        kind, embedder = self._kind, self._embedder
        assert embedder is not None
        piece = the_piece(files, kind.per)
        if expected is not None and joint_hash(files.hashes.values()) != expected:
            raise ImageError(f"{files.source} has changed since the study was approved.")
        canvas, pixels = slices_of(files, piece, kind.ct_window, kind.image_size)
        truth, _ = read_masks(masks_of(files.source), files, canvas, Structures(kind.structures, dict(kind.values)))
        owner = f" {owner_tag(piece.paths[0])}" if private else ""
        whole = piece.keys(kind.ct_window)[0] + owner

        def tokens_of(number: int) -> Floats:
            known = cache.get(embedder.key(f"{whole} {number}")) if cache else None
            if known is None:
                shown = np.broadcast_to(pixels[number], (COLOURS, *pixels.shape[2:]))
                try:
                    known = embedder.embed(shown, f"{whole} {number}", cache)
                except BackboneError as error:  # The server chose it, and must not learn that this image is here.
                    raise ImageError(f"The backbone fails on {files.source}: {error}") from None
            return known.reshape(kind.shape)

        try:
            return kind.example(Scan(canvas, pixels, np.zeros(0, np.float32), truth), tokens_of)
        except MemoryError:
            raise ImageError(f"{files.source} does not fit in the memory that is free.") from None
