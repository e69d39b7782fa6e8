"""Decoding every example of a dataset once, to find what is wrong before a study depends on it."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.picture import CtWindow, Picture, is_dicom, is_volume_content
from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode_to, pixel_hash
from dopafed_common.data.limits import ImageError, explained
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.per import IMAGE, Per
from dopafed_common.data.pieces import Files, VolumePiece
from dopafed_common.data.sources import Source, files_of, joint_hash
from dopafed_common.errors import listed
from dopafed_common.progress import CHECKING, Progress, silent

MEND = "Mend these files, or take them out of the dataset:"
_LARGE_FILE = 2**26
_TRIAL_SIZE = 16
# A picture is faint if all but this share of its pixels lie this close to black, or to white.
_OUTLIERS, _FAINT = 0.002, 0.1


@dataclass(frozen=True, slots=True)
class Inspected:
    sha256: str
    """Of the file, or jointly of an exam's files."""
    pixels: str
    """Likewise, the hash of the picture. An exam's is taken without any CT window."""
    frames: int
    """How many the file has, if only one is used."""
    is_ct: bool
    is_blank: bool
    is_faint: bool = False
    files: tuple["Inspected", ...] = ()
    """Each file of an exam."""
    pieces: tuple[str, ...] = ()
    """The hash of each picture and each volume of an exam."""
    unused: int = 0
    """How many of an exam's files are in none of those."""


def inspect(
    sources: Sequence[Source], ct_window: CtWindow | None = None, progress: Progress = silent, per: Per = IMAGE
) -> Iterator[Inspected | ImageError]:
    """One for each example, in their order."""
    paths = [path for source in sources for path in files_of(source)]
    if not per.has_several_views:
        yield from _files(paths, ct_window, progress, takes_volumes=False)
        return
    found = _files(paths, None, progress, takes_volumes=True)
    for source in sources:
        yield _exam(source, list(itertools.islice(found, len(files_of(source)))), per, ct_window)
    next(found, None)


def inspect_files(paths: Sequence[Path], progress: Progress = silent) -> Iterator[Inspected | ImageError]:
    """Each file by itself, as a picture or a volume, and so apart from any study."""
    return _files(paths, None, progress, takes_volumes=True)


def all_readable(found: Iterator[Inspected | ImageError], heading: str = MEND) -> list[Inspected]:
    """Or an error that names every unreadable one."""
    results = list(found)
    problems = [str(one) for one in results if isinstance(one, ImageError)]
    if problems:
        raise listed(heading, problems)
    return [one for one in results if isinstance(one, Inspected)]


def _files(
    paths: Sequence[Path], window: CtWindow | None, progress: Progress, takes_volumes: bool
) -> Iterator[Inspected | ImageError]:
    def job(path: Path) -> tuple[int, Callable[[], Inspected | ImageError]]:
        try:
            content = read_file(path)
        except ImageError as error:
            return 0, partial(ImageError, str(error))
        is_volume = takes_volumes and not is_dicom(content) and is_volume_content(content)
        work = partial(_inspected, content, str(path), window, is_volume)
        if takes_volumes and (is_volume or len(content) > _LARGE_FILE):  # Two at once could take too much memory.
            done = work()
            return 0, lambda: done
        return len(content), work

    for done, result in enumerate(in_parallel(map(job, paths))):
        progress(CHECKING, done, len(paths))
        yield result
    progress(CHECKING, len(paths), len(paths))


def _inspected(content: bytes, name: str, window: CtWindow | None, is_volume: bool) -> Inspected | ImageError:
    def described(picture: Picture) -> Inspected:
        pixels, sha256 = picture.pixels, hashlib.sha256(content).hexdigest()
        is_blank = bool(pixels.min() == pixels.max())
        is_faint = not (is_blank or is_volume) and _is_faint(pixels)
        return Inspected(sha256, pixel_hash(pixels), picture.frames, picture.is_ct, is_blank, is_faint)

    try:
        if not is_volume:
            return decode_to(described, content, name, window)
        from dopafed_common.data.decoding import nifti  # nibabel is slow to import.

        with explained(name):
            voxels = nifti.volume(content, None).voxels
        return described(Picture(voxels.reshape(-1, voxels.shape[2], 1)))
    except ImageError as error:
        return ImageError(str(error))  # Without the traceback, which holds the file.


def _is_faint(pixels: NDArray[np.float32]) -> bool:
    some = pixels[:: len(pixels) // 256 + 1, :: pixels.shape[1] // 256 + 1]
    return bool(min(np.mean(some > _FAINT), np.mean(some < 1 - _FAINT)) <= _OUTLIERS)


def _exam(
    source: Source, found: list[Inspected | ImageError], per: Per, window: CtWindow | None
) -> Inspected | ImageError:
    own = {path: one for path, one in zip(files_of(source), found, strict=True) if isinstance(one, Inspected)}
    errors = [one for one in found if isinstance(one, ImageError)]
    if errors:
        return errors[0]
    hashes, is_faint, is_ct, frames, used = [], False, False, 1, 0
    try:
        for piece in per.pieces(Files(source)):
            first, is_volume = own[piece.paths[0]], isinstance(piece, VolumePiece)
            if is_volume or (piece.takes_window and (window or piece.count > 1)):
                views = np.concatenate([view.pixels for view in piece.views(window, _TRIAL_SIZE)], axis=1)
                is_faint |= _is_faint(views.transpose(1, 2, 0))
            else:
                is_faint, frames = is_faint or first.is_faint, max(frames, first.frames)
            is_ct |= first.is_ct or (is_volume and piece.takes_window and window is not None)
            used += len(piece.paths)
            if not all(own[path].is_blank for path in piece.paths):
                hashes.append(joint_hash(own[path].pixels for path in piece.paths))
    except ImageError as error:
        return ImageError(str(error))
    sha256, pixels = joint_hash(one.sha256 for one in own.values()), joint_hash(one.pixels for one in own.values())
    is_blank = not hashes
    return Inspected(
        sha256,
        pixels,
        frames,
        is_ct,
        is_blank,
        is_faint and not is_blank,
        (*own.values(),),
        (*hashes,),
        len(own) - used,
    )
