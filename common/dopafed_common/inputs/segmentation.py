"""The inputs of segmentation, whose instances are an example's slices. Each is embedded alone, and none is pooled.

To segment or score an example, a network takes all its `Slices`, as a `Scan`. To train, it takes `Points`: a sample of
the example's pixels, whose weighted sum stands for all of them. So an example takes the same room and the same time in
every round, whether it is one image or a CT. `volumes` has the same two inputs for a head with context in 3-D.
"""

import io
import math
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.example_types import Bounds
from dopafed_common.data.instances import Files, InstanceSource
from dopafed_common.data.limits import ImageError, result_of
from dopafed_common.data.masks.canvas import Canvas, masked_source, slices_of
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Flags, Structures
from dopafed_common.data.records import masks_of
from dopafed_common.errors import DopafedError
from dopafed_common.inputs.kinds import BackboneInput
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.points import MAX_SLICES, as_columns, between, drawn
from dopafed_common.inputs.reader import FLOAT_BYTES, MAX_IN_MEMORY, Encoder, Floats, Footprint, Results
from dopafed_common.storage import private_folder

if TYPE_CHECKING:
    from torch import nn

    from dopafed_common.inputs.embedder import Embedder

COLOURS = 3
MIN_STD = 0.02

Embed = Callable[[str, Callable[[], Floats]], Floats]
"""It takes the name of one of an example's images and a function that makes it, and returns grid × grid × width."""


@dataclass(frozen=True)
class Scan:
    """All the slices of one example, with their tokens and its masks. An image has one slice."""

    canvas: Canvas
    pixels: Floats
    """Slices × channels × rows × columns. Each slice fills the canvas."""
    tokens: Floats
    """Slices, or sheets of slices, × grid × grid × width."""
    truth: Flags
    """The masks, on the canvas."""

    def clone(self) -> Self:
        """Return this scan, which `Scans` has already read into memory of its own."""
        return self


class Scans:
    """A list of scans in a file without a name, since they differ in size and many would not fit in memory."""

    def __init__(self, count: int, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder and private_folder(folder))  # noqa: SIM115
        self._kept: list[tuple[Canvas, int, int] | None] = [None] * count
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Scan]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: int, scan: Scan) -> None:
        content = io.BytesIO()
        np.save(content, scan.pixels)
        np.save(content, scan.tokens)
        flat = scan.truth.ravel()  # A mask is stored as its runs.
        starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
        np.save(content, np.stack([flat[starts], np.diff(starts, append=len(flat))]))
        with self._lock:
            start = self._file.seek(0, io.SEEK_END)
            size = self._file.write(content.getbuffer())
            self._kept[index] = scan.canvas, start, size

    def __getitem__(self, index: int) -> Scan:
        kept = self._kept[index]
        assert kept is not None
        canvas, start, size = kept
        with self._lock:
            self._file.seek(start)
            content = io.BytesIO(self._file.read(size))
        pixels, tokens, (values, lengths) = (np.load(content) for _ in range(3))
        return Scan(canvas, pixels, tokens, np.repeat(values.astype(np.uint16), lengths).reshape(canvas.shape))

    @property
    def nbytes(self) -> int:
        with self._lock:
            return self._file.seek(0, io.SEEK_END)

    def erase(self, index: int) -> None:
        """Overwrite one scan in the file, and forget it."""
        with self._lock:
            kept = self._kept[index]
            if kept:
                _, start, size = kept
                self._file.seek(start)
                self._file.write(bytes(size))
                self._file.flush()
            self._kept[index] = None

    def __del__(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class SliceInput(BackboneInput):
    """An input that is made of an example's slices, their tokens and its masks."""

    grid: int
    width: int
    structures: tuple[str, ...]
    values: tuple[tuple[str, tuple[int | str, ...]], ...]
    """For each structure, the values that it has in the masks."""

    @abstractmethod
    def assemble(self, canvas: Canvas, pixels: Floats, truth: Flags, embed: Embed) -> Any:
        """Return one example's input. Only the slices that `embed` is asked for are embedded."""

    def decoded(self, files: Files, source: InstanceSource) -> tuple[Canvas, Floats]:
        """Return an example's canvas, and the pixels of its `Scan`."""
        return slices_of(files, source, self.ct_window, self.image_size)

    @property
    def slice_shape(self) -> tuple[int, int, int]:
        """Return the largest shape that one slice of those pixels can have."""
        return self.image_shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid, self.grid, self.width

    def embedder(self, machine: Machine, quick: bool) -> "Embedder":
        from dopafed_common.inputs.embedder import PatchEmbedder

        files = self.backbone_files(machine)
        return PatchEmbedder(files, self.image_size, machine, self.grid, quick).checked(self.width)

    def layer(self, machine: Machine) -> "nn.Module":
        from dopafed_common.inputs.backbones.embedding import PatchEmbedding

        return PatchEmbedding(self.backbone_files(machine))

    def export_images(self, files: Files) -> Floats:
        _, pixels = self.decoded(files, masked_source(files, self.per))
        return np.repeat(pixels, COLOURS // pixels.shape[1], axis=1)

    def read_each(self, examples: Iterable[Files], encoder: Encoder) -> Results:
        return (self._result(files, encoder) for files in examples)

    def _result(self, files: Files, encoder: Encoder) -> Any:
        try:
            return result_of(self._read, files, encoder)
        except DopafedError:  # The machine or the backbone has failed, whatever the example.
            raise
        except Exception as error:  # No record may stop a node. torch lacks memory with a plain RuntimeError.
            return ImageError(f"{files.source} cannot be read on this machine ({error!r:.300}).")

    def _read(self, files: Files, encoder: Encoder) -> Any:
        source = masked_source(files, self.per)
        files.require_unchanged()
        canvas, pixels = self.decoded(files, source)
        truth, _ = read_masks(masks_of(files.source), files, canvas, Structures(self.structures, dict(self.values)))
        source_key = encoder.keys(source, self.ct_window)[0]

        def embed(name: str, image: Callable[[], Floats]) -> Floats:
            key = f"{source_key} {name}"
            tokens = encoder.cached(key)
            if tokens is None:
                tokens = encoder.encode(np.broadcast_to(image(), self.image_shape), key, files.source)
            return tokens.reshape(self.shape)

        return self.assemble(canvas, pixels, truth, embed)

    def max_instances(self, bounds: Bounds) -> int:
        return bounds.slices

    def decoding_cost(self, threads: int) -> int:
        # Examples are read one at a time, and the catalogue has neither decoded their masks nor resampled a channel.
        return 2 * threads * max(1, len(self.per.cut.channels))

    def rehearse(self) -> None:
        self._blank()

    def _blank(self) -> Any:
        tokens, pixels = (np.random.default_rng().random(shape, np.float32) for shape in (self.shape, self.slice_shape))
        canvas = Canvas((1, self.image_size, self.image_size), np.array([0.0, 1.0]), None)

        def embed(name: str, image: Callable[[], Floats]) -> Floats:
            image()
            return tokens

        return self.assemble(canvas, pixels[None], np.zeros(canvas.shape, np.uint16), embed)

    def appearance(self, example: Any) -> NDArray[Any]:
        """Return the mean token of a sample or of a whole scan. A server has only scans, whichever input it asks."""
        if isinstance(example, Scan):
            return example.tokens.mean(axis=(0, 1, 2))
        return self.mean_features(example)

    @property
    def summary_words(self) -> str:
        return f"the tokens of {self.backbone.name}"


@dataclass(frozen=True)
class Slices(SliceInput):
    """A whole example, as a `Scan`."""

    has_one_size = False

    def assemble(self, canvas: Canvas, pixels: Floats, truth: Flags, embed: Embed) -> Scan:
        return Scan(canvas, pixels, np.stack([embed(str(n), one.copy) for n, one in enumerate(pixels)]), truth)

    def allocate(self, count: int, folder: Path | None) -> Scans:
        return Scans(count, folder)

    def held(self, inputs: Scans) -> Scans:
        return inputs

    def erase(self, held: Scans, index: int) -> None:
        held.erase(index)

    def footprint(self, bounds: Bounds) -> Footprint:
        size = FLOAT_BYTES * (math.prod(self.shape) + math.prod(self.slice_shape)) * bounds.slices
        return Footprint(memory=min(size, MAX_IN_MEMORY), disk=size)

    def bytes_on_disk(self, held: Scans) -> int:
        return held.nbytes

    def blanks(self, count: int) -> list[Scan]:
        return [self._blank()] * count


@dataclass(frozen=True)
class Points(SliceInput):
    """A sample of `count` of an example's pixels, with a row for each.

    A row has the token, the colour, whether the pixel is in each structure, and its weight.
    """

    count: int

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.count, self.width + COLOURS + len(self.structures) + 1

    def assemble(self, canvas: Canvas, pixels: Floats, truth: Flags, embed: Embed) -> Floats:
        shown = canvas.nearest(truth, len(pixels), self.image_size)
        at, weights = drawn(shown, self.count)
        slices, rows, columns = at
        tokens = []
        for number in np.unique(slices):
            down, across = ((axis[slices == number] + 0.5) / self.image_size for axis in (rows, columns))
            tokens.append(between(embed(str(number), pixels[number].copy), down, across))
        colours = standardised(pixels)[slices, :, rows, columns]
        truths = as_columns(shown[at], len(self.structures))
        return np.hstack([np.concatenate(tokens), colours, truths, weights[:, None]], dtype=np.float32)

    def max_embeddings(self, bounds: Bounds) -> int:
        return min(bounds.slices, MAX_SLICES * bounds.examples)

    def blanks(self, count: int) -> Any:
        return self.held(self._blank()).expand(count, *self.example_shape)

    def mean_features(self, inputs: Floats) -> Floats:
        return 2**0.5 * (inputs[..., : self.width] * inputs[..., -1:]).sum(axis=-2)


def standardised(pixels: Floats) -> Floats:
    """Return slices × 3 × size × size, standardised by the mean and the std of the whole example."""
    centred = pixels - pixels.mean(axis=(0, 2, 3), keepdims=True)
    centred /= centred.std() + MIN_STD
    return np.broadcast_to(centred, (len(pixels), 3, *pixels.shape[2:]))
