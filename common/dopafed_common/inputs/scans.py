"""What segmentation reads of an example: a sample of its pixels to train on, or all its slices to outline and score."""

import io
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.masks.structures import Flags
from dopafed_common.storage import private_folder


@dataclass(frozen=True)
class Scan:
    canvas: Canvas
    pixels: NDArray[np.float32]
    """Slices × 1 or 3 × size × size."""
    tokens: NDArray[np.float32]
    """Slices × grid × grid × width."""
    truth: Flags
    """On the canvas."""

    def clone(self) -> Self:
        """`Scans` reads each into memory of its own."""
        return self


class Scans:
    """They differ in size, and many would not fit in memory. So they lie in a file without a name, by their places."""

    def __init__(self, count: int, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder and private_folder(folder))  # noqa: SIM115
        self._kept: list[tuple[Canvas, int, int] | None] = [None] * count
        self._turn = threading.Lock()

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Scan]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, place: int, scan: Scan) -> None:
        np.save(content := io.BytesIO(), scan.pixels)
        np.save(content, scan.tokens)
        flat = scan.truth.ravel()  # A mask is stored as its runs.
        starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
        np.save(content, np.stack([flat[starts], np.diff(starts, append=len(flat))]))
        with self._turn:
            self._kept[place] = scan.canvas, self._file.seek(0, io.SEEK_END), self._file.write(content.getbuffer())

    def __getitem__(self, place: int) -> Scan:
        kept = self._kept[place]
        assert kept is not None
        canvas, start, size = kept
        with self._turn:
            self._file.seek(start)
            content = io.BytesIO(self._file.read(size))
        pixels, tokens, (values, lengths) = (np.load(content) for _ in range(3))
        return Scan(canvas, pixels, tokens, np.repeat(values.astype(np.uint16), lengths).reshape(canvas.shape))

    def erase(self, place: int) -> None:
        with self._turn:
            kept = self._kept[place]
            if kept:
                self._file.seek(kept[1])
                self._file.write(bytes(kept[2]))
                self._file.flush()
            self._kept[place] = None

    def __del__(self) -> None:
        self._file.close()
