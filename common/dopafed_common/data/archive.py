"""MedMNIST's .npz files. An image in one has the path FILE.npz/train_images/NUMBER, and reads as a BMP file."""

import functools
import io
import math
import re
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.limits import MOST_BYTES, ImageError, NotReadable, check_pixels

IMAGES = "_images"


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def is_in_archive(path: Path) -> bool:
    return bool(re.fullmatch("[0-9]+", path.name)) and is_archive(path.parent.parent)


def archive_images(archive: Path) -> dict[str, list[Path]]:
    """By the name of their array."""
    with _explained(archive), zipfile.ZipFile(archive) as zipped:
        names = [name.removesuffix(".npy") for name in zipped.namelist() if name.endswith(f"{IMAGES}.npy")]
        return {name: [archive / name / str(n) for n in range(_images(archive / name).count)] for name in names}


def archive_labels(archive: Path, name: str) -> NDArray[np.generic] | None:
    with _explained(archive), zipfile.ZipFile(archive) as zipped:
        if f"{name}.npy" not in zipped.namelist():
            return None
        if zipped.getinfo(f"{name}.npy").file_size > MOST_BYTES:
            raise NotReadable(f"has too large an array {name}.")
        return npy.read_array(zipped.open(f"{name}.npy"), allow_pickle=False)


def read_archived(path: Path) -> bytes:
    """Quick when an array's images are read in their order. A step back starts from its beginning again."""
    with _explained(path):
        content = io.BytesIO()
        Image.fromarray(_images(path.parent).at(int(path.name))).save(content, "BMP", dpi=(96, 96))
        return content.getvalue()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except NotReadable as reason:
        raise ImageError(f"{path} {reason}") from None
    except Exception as error:  # zipfile, zlib and NumPy each raise their own.
        raise ImageError(f"{path} cannot be read as a MedMNIST file: {error}") from None


class _Images:
    """One array, which is never in memory whole."""

    def __init__(self, array: Path) -> None:
        self._lock = threading.Lock()
        with zipfile.ZipFile(array.parent) as zipped:
            self._stream = zipped.open(f"{array.name}.npy")
        is_first_version = npy.read_magic(self._stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(self._stream)
        if len(shape) < 3 or shape[3:] not in ((), (1,), (3,)) or dtype != np.uint8 or is_fortran:
            raise NotReadable(
                f"has {array.name} of {dtype} with the shape {shape}. They should be uint8 in C order, and "
                "images × height × width, or that × 3. Volumes are not read."
            )
        check_pixels(*shape[1:3])
        self.count = shape[0]
        self._shape = shape[1:] if shape[3:] == (3,) else shape[1:3]
        self._start = self._stream.tell()

    def at(self, number: int) -> NDArray[np.uint8]:
        if number >= self.count:
            raise NotReadable("is beyond the end of its array.")
        size = math.prod(self._shape)
        with self._lock:
            self._stream.seek(self._start + number * size)
            return np.frombuffer(self._stream.read(size), np.uint8).reshape(self._shape)


def _images(array: Path) -> _Images:
    status = array.parent.stat()
    return _opened(array, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=8)
def _opened(array: Path, *version: int) -> _Images:
    return _Images(array)
