"""Decoding every example of a dataset once, to find what is wrong before a study depends on it."""

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.pixels import CtWindow, DecodedImage, is_dicom, is_volume_content
from dopafed_common.data.decoding.slide import dicom_series_of
from dopafed_common.data.example_types import IMAGE, ExampleType
from dopafed_common.data.files import file_hash, read_file
from dopafed_common.data.images import decode_to, pixel_hash
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError, explained, result_of
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.records import Exam, Source, files_of, joint_hash
from dopafed_common.data.slide_formats import is_slide_file
from dopafed_common.data.slide_sources import ReadyTile, surveyed
from dopafed_common.data.sources import VolumeSource
from dopafed_common.data.table_rows import is_table_row
from dopafed_common.display import CHECKING, Progress, silent
from dopafed_common.errors import listed

FIX_FILES = "Fix these files, or take them out of the dataset:"
_LARGE_FILE = 2**26
TRIAL_SIZE = 16
"""The size to which instances are decoded when it only matters whether they can be."""
# An image is faint if all but this share of its pixels lie this close to black, or to white.
_OUTLIERS, _FAINT = 0.002, 0.1


@dataclass(frozen=True, slots=True)
class Inspected:
    """What decoding has found in one file or one exam."""

    sha256: str
    """The hash of the file, or the joint hash of an exam's files."""
    pixels: str
    """The hash of the pixels, likewise. An exam's is taken without any CT window."""
    frames: int
    """The number of frames in the file, if only one is used."""
    is_ct: bool
    is_blank: bool
    is_faint: bool = False
    files: tuple["Inspected", ...] = ()
    """What was found in each file of an exam."""
    pieces: tuple[str, ...] = ()
    """The hash of each image and each volume of an exam."""
    unused: int = 0
    """How many of an exam's files are in none of those."""
    squares: int = 0
    """A slide's squares with tissue. Of a DICOM slide's files, the first has them all."""
    further_seconds: float = 0.0
    """How long it would take to decode the rest of a slide, of which only a sample has been."""


def inspect(
    sources: Sequence[Source], ct_window: CtWindow | None = None, progress: Progress = silent, per: ExampleType = IMAGE
) -> Iterator[Inspected | ImageError]:
    """Decode each example, and yield in order what was found in it or why it cannot be read."""
    paths = [path for source in sources for path in files_of(source)]
    if per.unit == "image":
        yield from _files(paths, ct_window, progress, takes_volumes=False)
        return
    found = inspect_files(paths, progress)
    for source in sources:
        yield result_of(_exam, source, list(itertools.islice(found, len(files_of(source)))), per, ct_window)
    next(found, None)


def inspect_files(paths: Sequence[Path], progress: Progress = silent) -> Iterator[Inspected | ImageError]:
    """Decode each file by itself, as an image, a volume or a slide, and so apart from any study.

    Only the levels of a DICOM slide that lie in one folder are read together.
    """
    return _files(paths, None, progress, takes_volumes=True)


def all_readable(found: Iterator[Inspected | ImageError]) -> list[Inspected]:
    """Return what was found, or raise a UserError that names every unreadable example."""
    results = list(found)
    problems = [str(one) for one in results if isinstance(one, ImageError)]
    if problems:
        raise listed(FIX_FILES, problems)
    return [one for one in results if isinstance(one, Inspected)]


def _files(
    paths: Sequence[Path], window: CtWindow | None, progress: Progress, takes_volumes: bool
) -> Iterator[Inspected | ImageError]:
    slides = _Slides(paths)

    def job(path: Path) -> tuple[int, Callable[[], Inspected | ImageError]]:
        if is_table_row(path):  # It counts as blank, since equal rows are no sign of one person.
            name = file_hash(path)
            return 0, lambda: Inspected(name, name, frames=1, is_ct=False, is_blank=True)
        if takes_volumes and is_slide_file(path):
            found = result_of(slides.inspected, path)
            return 0, lambda: found
        content = result_of(read_file, path)
        if isinstance(content, ImageError):
            return 0, lambda: content
        is_volume = takes_volumes and not is_dicom(content) and is_volume_content(content)
        work = partial(result_of, _inspected, content, str(path), window, is_volume)
        if takes_volumes and (is_volume or len(content) > _LARGE_FILE):  # Two at once could take too much memory.
            done = work()
            return 0, lambda: done
        return len(content), work

    for done, result in enumerate(in_parallel(map(job, paths))):
        progress(CHECKING, done, len(paths))
        yield result
    progress(CHECKING, len(paths), len(paths))


class _Slides:
    """It inspects the slides among some files, and each only once, however many files it has."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._found: dict[Path, Inspected] = {}

    def inspected(self, path: Path) -> Inspected:
        if path not in self._found:
            with explained(path):
                series = dicom_series_of(path)
            files = Files(Exam(path.name, tuple(self._levels[path.parent, series]) if series else (path,)))
            survey = surveyed(files)
            first, *others = sorted(files.paths, key=files.hashes.__getitem__)
            alone = Inspected(files.hashes[first], survey.pixels, frames=1, is_ct=False, is_blank=False)
            self._found[first] = replace(alone, squares=survey.squares, further_seconds=survey.seconds)
            for other in others:
                self._found[other] = replace(alone, sha256=files.hashes[other], pixels=files.hashes[other])
        return self._found[path]

    @functools.cached_property
    def _levels(self) -> dict[tuple[Path, str | None], list[Path]]:
        levels = defaultdict(list)
        for path in filter(is_slide_file, dict.fromkeys(self._paths)):
            with suppress(ImageError), explained(path):
                levels[path.parent, dicom_series_of(path)].append(path)
        return levels


def _inspected(content: bytes, name: str, window: CtWindow | None, is_volume: bool) -> Inspected:
    def described(image: DecodedImage) -> Inspected:
        pixels, sha256 = image.pixels, hashlib.sha256(content).hexdigest()
        is_blank = bool(pixels.min() == pixels.max())
        is_faint = not (is_blank or is_volume) and _is_faint(pixels)
        return Inspected(sha256, pixel_hash(pixels), image.frames, image.is_ct, is_blank, is_faint)

    if not is_volume:
        return decode_to(described, content, name, window)
    from dopafed_common.data.decoding import nifti  # nibabel is slow to import.

    with explained(name):  # A 4-D file has the pixels' hash that an exam of its volumes would have.
        volumes = (nifti.volume(content, None, number).voxels for number in range(nifti.volume_count(content)))
        found = [described(DecodedImage(voxels.reshape(-1, voxels.shape[2], 1))) for voxels in volumes]
    return replace(found[0], pixels=joint_hash(one.pixels for one in found), is_blank=all(o.is_blank for o in found))


def _is_faint(pixels: NDArray[np.float32]) -> bool:
    some = pixels[:: len(pixels) // 256 + 1, :: pixels.shape[1] // 256 + 1]
    return bool(min(np.mean(some > _FAINT), np.mean(some < 1 - _FAINT)) <= _OUTLIERS)


def _exam(
    source: Source, found: list[Inspected | ImageError], per: ExampleType, window: CtWindow | None
) -> Inspected | ImageError:
    """Describe an exam, given what was found in each of its files."""
    errors = [one for one in found if isinstance(one, ImageError)]
    if errors:
        return errors[0]
    own = {path: one for path, one in zip(files_of(source), found, strict=True) if isinstance(one, Inspected)}
    hashes, frames, used = [], 1, 0
    is_faint = is_ct = False
    tiles = []
    for part in per.instance_sources(Files(source)):
        first = own[part.paths[0]]
        if isinstance(part, ReadyTile):
            used += 1
            if not first.is_blank:
                tiles.append(first.pixels)
            continue
        if part.needs_trial(window):
            pixels = np.concatenate([one.pixels for one in part.instances(window, TRIAL_SIZE)], axis=1)
            is_faint |= _is_faint(pixels.transpose(1, 2, 0))
        else:
            is_faint |= first.is_faint
            frames = max(frames, first.frames)
        is_ct |= first.is_ct or (isinstance(part, VolumeSource) and part.takes_window and window is not None)
        used += len(part.paths)
        if not all(own[path].is_blank for path in part.paths):
            hashes.append(joint_hash(own[path].pixels for path in part.paths))
    if tiles:  # Different slides have equal tiles, so a folder of them counts as one image.
        hashes.append(joint_hash(tiles))
    return Inspected(
        sha256=joint_hash(one.sha256 for one in own.values()),
        pixels=joint_hash(one.pixels for one in own.values()),
        frames=frames,
        is_ct=is_ct,
        is_blank=not hashes,
        is_faint=is_faint and bool(hashes),
        files=tuple(own.values()),
        pieces=tuple(hashes),
        unused=len(own) - used,
    )
