"""Finding image files, reading them, and knowing them by content."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from dopafed_common.data.archive import is_archived_volume, is_in_archive, read_archived
from dopafed_common.data.limits import MAX_BYTES, ImageError
from dopafed_common.data.links import LOOP
from dopafed_common.data.sources import Source, files_of, joint_hash
from dopafed_common.errors import UserError

TABLES = {".csv", ".tsv", ".xlsx"}
_NOT_IMAGES = {*TABLES, ".txt", ".md", ".json", ".toml", ".xml", ".ini", ".db", ".identifier"}
_CLUTTER = {"__macosx", "@eadir", "dicomdir"}


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def files_under(folder: Path) -> list[Path]:
    return list(map(Path, walk(folder)))


def walk(folder: Path) -> Iterator[str]:
    """Every file that should be an image, at any depth and in a fixed order."""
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


def read_file(path: Path | str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would never end.
            raise ImageError(f"{path} is not an ordinary file.")
        if status.st_size > MAX_BYTES:
            raise ImageError(f"{path} is larger than the limit of {MAX_BYTES // 2**30} GiB. Export less of it.")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        if isinstance(error, NotADirectoryError) and is_in_archive(Path(path)):
            return read_archived(Path(path))
        if error.errno == errno.ELOOP:
            raise ImageError(f"{path} {LOOP}") from None
        raise ImageError(f"{path} cannot be read: {error.strerror}.") from None


def content_hash(source: Source) -> str:
    return joint_hash(hashlib.sha256(read_file(path)).hexdigest() for path in files_of(source))


def is_volume_file(path: Path) -> bool:
    """By its name alone: NIfTI, NRRD, MetaImage, or a volume in a MedMNIST file."""
    return path.name.lower().endswith((".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")) or is_archived_volume(path)
