"""Finding a dataset's image files, reading their bytes, and knowing them by their content.

An image or volume in one of MedMNIST's .npz files counts as a file too. It has the path FILE.npz/train_images/NUMBER,
and reads as a BMP or NIfTI file, so that no other code needs to know of archives.
"""

import errno
import functools
import hashlib
import io
import math
import os
import re
import stat
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data import limits
from dopafed_common.data.limits import Allowance, ImageError, NotReadable, within_budget
from dopafed_common.data.links import LOOP
from dopafed_common.data.records import Source, files_of, joint_hash
from dopafed_common.data.slide_formats import IS_A_SLIDE, has_slide_suffix, is_slide
from dopafed_common.data.table_rows import is_table_row
from dopafed_common.errors import UserError

TABLES = {".csv", ".tsv", ".xlsx"}
_NOT_IMAGES = {*TABLES, ".txt", ".md", ".json", ".toml", ".xml", ".ini", ".db", ".identifier", ".ndpa", ".geojson"}
_CLUTTER = {"__macosx", "@eadir", "dicomdir"}

_PART = 2**18
_MAX_ARRAYS = 16
_MAX_NPY_HEADER = 2**14
_SPLIT_IT = "Split it into several files."


def is_clutter(name: str) -> bool:
    """Return whether a file or folder of this name is hidden, or was left by an operating system or a PACS."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def files_under(folder: Path) -> list[Path]:
    """Return the paths that `iter_files` yields."""
    return list(map(Path, iter_files(folder)))


def iter_files(folder: Path) -> Iterator[str]:
    """Yield every file in a folder that should be an image, at any depth and in a fixed order."""
    visited: set[str] = set()
    top = os.path.realpath(folder)
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_folder):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        if real != top and Path(top).is_relative_to(real):  # Its other folders would be read as if they lay in here.
            raise UserError(f"{parent} is a loop of symbolic links: it leads to {real}, which holds it. Remove it.")
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        for name in sorted(names):
            if not is_clutter(name) and os.path.splitext(name)[1].lower() not in _NOT_IMAGES:
                yield os.path.join(parent, name)


def _refuse_folder(error: OSError) -> None:
    raise UserError(f"The folder {error.filename} cannot be read: {error.strerror}.")


@contextmanager
def open_file(path: Path | str) -> Iterator[BinaryIO]:
    """Open an image file. This raises ImageError with the cause if it cannot be opened or read."""
    try:
        if is_in_archive(Path(path)):
            yield io.BytesIO(_read_archived(Path(path)))
            return
        if is_table_row(Path(path)):
            yield io.BytesIO(Path(path).name.encode(errors="replace"))
            return
        if not stat.S_ISREG(os.stat(path).st_mode):  # Reading a pipe would never end.
            raise ImageError(f"{path} is not an ordinary file.")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ImageError(f"{path} {LOOP}") from None
        raise ImageError(f"{path} cannot be read: {error.strerror}.") from None


def read_file(path: Path | str) -> bytes:
    """Return the content of an image file, or raise ImageError with the cause. A slide is never read whole."""
    with open_file(path) as file:
        if has_slide_suffix(path) or is_slide(file):
            raise ImageError(f"{path} {IS_A_SLIDE}")
        _check_size(path, file)
        file.seek(0)
        return file.read()


def file_hash(path: Path | str) -> str:
    """Return the hash of a file's content, which is read as a stream."""
    with open_file(path) as file:
        if file.seek(0, os.SEEK_END) > limits.MAX_BYTES and not (has_slide_suffix(path) or is_slide(file)):
            _check_size(path, file)
        file.seek(0)
        sha256 = hashlib.sha256()
        for part in iter(functools.partial(file.read, _PART), b""):
            sha256.update(part)
        return sha256.hexdigest()


def _check_size(path: Path | str, file: BinaryIO) -> None:
    if file.seek(0, os.SEEK_END) > limits.MAX_BYTES:
        raise ImageError(f"{path} is larger than the limit of {limits.MAX_BYTES // 2**30} GiB. Export less of it.")


def content_hash(source: Source) -> str:
    """Return the hash of the content of an example's files."""
    return joint_hash(map(file_hash, files_of(source)))


def is_volume_file(path: Path) -> bool:
    """Return whether a path's name is that of NIfTI, NRRD or MetaImage, or of a volume in a MedMNIST file."""
    if path.name.lower().endswith((".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")):
        return True
    try:
        return is_in_archive(path) and _images(path.parent).are_volumes
    except Exception:  # Reading it will say what is wrong.
        return False


def is_archive(path: Path) -> bool:
    """Return whether a path is a MedMNIST file."""
    return path.suffix.lower() == ".npz" and os.path.isfile(path)


def is_in_archive(path: Path) -> bool:
    """Return whether a path names one image or volume in a MedMNIST file."""
    return bool(re.fullmatch("[0-9]+", path.name)) and is_archive(path.parent.parent)


def archive_images(archive: Path) -> dict[str, list[Path]]:
    """Return the paths of a MedMNIST file's images, by the name of their array."""
    with _explained(archive), zipfile.ZipFile(archive) as zipped:
        names = [name.removesuffix(".npy") for name in zipped.namelist() if name.endswith("_images.npy")]
        if len(names) > _MAX_ARRAYS:
            raise NotReadable(f"has more than {_MAX_ARRAYS} arrays of images. Keep one for each split.")
        counts = {name: _images(archive / name).count for name in names}
        if sum(counts.values()) > limits.MAX_ARCHIVED:
            raise NotReadable(f"has more than the limit of {limits.MAX_ARCHIVED:,} images. {_SPLIT_IT}")
        return {name: [archive / name / str(n) for n in range(count)] for name, count in counts.items()}


def archive_labels(archive: Path, name: str) -> NDArray[np.generic] | None:
    """Return the array of labels called `name` in a MedMNIST file, or None if there is none."""
    with _explained(archive), zipfile.ZipFile(archive) as zipped:
        if f"{name}.npy" not in zipped.namelist():
            return None
        stream, shape, _, dtype = _array(zipped, name)
        if math.prod(shape) > limits.MAX_ARCHIVED_LABELS or math.prod(shape) * dtype.itemsize > limits.MAX_TABLE_BYTES:
            raise NotReadable(
                f"has more in {name} than the limit of {limits.MAX_ARCHIVED_LABELS:,} labels or "
                f"{limits.in_units(limits.MAX_TABLE_BYTES)}. {_SPLIT_IT}"
            )
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def _read_archived(path: Path) -> bytes:
    """Return one example of a MedMNIST file as the content of a BMP or NIfTI file.

    This is quick when an array's images are read in their order. A step back starts from its beginning again.
    """

    def as_file(allowance: Allowance) -> bytes:
        images, content = _images(path.parent), io.BytesIO()
        allowance.claim(4 * images.size)
        if images.are_volumes:
            from dopafed_common.data.decoding.nifti import as_nifti  # nibabel is slow to import.

            return as_nifti(images.at(int(path.name)))
        Image.fromarray(images.at(int(path.name))).save(content, "BMP", dpi=(96, 96))
        return content.getvalue()

    with _explained(path):
        return within_budget(as_file)


def _array(zipped: zipfile.ZipFile, name: str) -> tuple[IO[bytes], tuple[int, ...], bool, np.dtype[np.generic]]:
    """Return a stream at the start of an array's values, and its header: shape, fortran_order and dtype."""
    stream = limits.open_member(zipped, f"{name}.npy")
    start = io.BytesIO(stream.read(_MAX_NPY_HEADER))
    read_header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(start)
    held = zipped.getinfo(f"{name}.npy").file_size - stream.seek(start.tell())
    if min(shape, default=0) < 0 or (math.prod(shape) * dtype.itemsize > held and not dtype.hasobject):
        raise NotReadable(
            f"says that {name} has the shape {shape!s:.80}, but holds only {held:,} bytes. Save it again."
        )
    return stream, shape, is_fortran, dtype


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except NotReadable as reason:
        raise ImageError(f"{path} {reason}") from None
    except Exception as error:  # zipfile, zlib and NumPy each raise their own.
        raise ImageError(f"{path} cannot be read as a MedMNIST file: {error}") from None


class _Images:
    """One array of images, which is never in memory whole."""

    def __init__(self, array: Path) -> None:
        self._lock = threading.Lock()
        with zipfile.ZipFile(array.parent) as zipped:
            self._stream, shape, is_fortran, dtype = _array(zipped, array.name)
        if len(shape) not in (3, 4) or dtype != np.uint8 or is_fortran:
            raise NotReadable(
                f"has {array.name} of {dtype} with the shape {shape}. They should be uint8 in C order, and "
                "images × height × width, or that × 3, or volumes × slices × height × width."
            )
        # Four channels are an image with transparency, far more often than a volume that is four voxels wide.
        self.are_volumes = shape[3:] > (4,)
        if self.are_volumes:
            limits.check_voxels(*shape[1:])
        elif shape[3:] in ((), (1,), (3,)):
            limits.check_pixels(*shape[1:3])
        else:
            raise NotReadable(f"has {array.name} with the shape {shape}. An image should have 1 or 3 channels.")
        self.count = shape[0]
        self._shape = shape[1:3] if shape[3:] == (1,) else shape[1:]
        self.size = math.prod(self._shape)
        self._start = self._stream.tell()

    def at(self, number: int) -> NDArray[np.uint8]:
        if number >= self.count:
            raise NotReadable("is beyond the end of its array.")
        with self._lock:
            self._stream.seek(self._start + number * self.size)
            return np.frombuffer(self._stream.read(self.size), np.uint8).reshape(self._shape)


def _images(array: Path) -> _Images:
    status = array.parent.stat()  # A file that has changed is opened again.
    return _opened(array, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=8)
def _opened(array: Path, *version: int) -> _Images:
    return _Images(array)
