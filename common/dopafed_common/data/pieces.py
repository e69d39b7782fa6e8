"""The pictures, loops and volumes in one example's files. Each piece is decoded by itself, and gives some views."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.picture import CtWindow, is_dicom, is_volume_content
from dopafed_common.data.files import read_file
from dopafed_common.data.images import as_png, decode_resized, decode_to, resized
from dopafed_common.data.limits import MAX_EXAM_FILES, MAX_EXAM_PIECES, ImageError, explained
from dopafed_common.data.memory import within_budget
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.sources import Source, files_of, joint_hash
from dopafed_common.data.views import VIEWS_OF_A_VOLUME, View, spread, views_of

if TYPE_CHECKING:
    from dopafed_common.data.decoding.dicom_series import SeriesKey, Slice
    from dopafed_common.data.decoding.volume import Geometry, Volume

_STRIP = b"dopafed views 1\n"
_MAX_IN_A_STRIP, FRAMES_OF_A_LOOP = 32, 8
_MIN_SLICES_IN_AN_EXAM = 4
"""Fewer are taken as pictures, where a study takes both."""


class Files:
    """One example's files. Each is hashed when it is first read, and must be the same whenever it is read again."""

    def __init__(self, source: Source, read: Callable[[Path], bytes] = read_file) -> None:
        self.source, self.paths, self._read = source, files_of(source), read
        self.hashes: dict[Path, str] = {}
        self._only: bytes | None = None

    def content(self, path: Path) -> bytes:
        if self._only is not None:
            return self._only
        content = self._read(path)
        if self.hashes.setdefault(path, found := hashlib.sha256(content).hexdigest()) != found:
            raise ImageError(f"{path} changed while it was being read.")
        self._only = content if len(self.paths) == 1 else None
        return content


class Piece(ABC):
    count = 1
    """How many views it gives."""
    is_large = True
    """Large pieces are decoded one at a time."""
    kind = ""
    """It tells the views of one file apart in a cache."""

    def __init__(self, files: Files, paths: Sequence[Path], takes_window: bool, size: int = 0) -> None:
        self.paths, self.takes_window, self.size, self._files = paths, takes_window, size, files

    def keys(self, window: CtWindow | None) -> list[str]:
        """For each view, all that it depends on but for its size."""
        key = joint_hash(self._files.hashes[path] for path in self.paths)
        key += f"@{window.centre},{window.width}" if window and self.takes_window else ""
        return [f"{key} {self.kind} {number}" if self.kind else key for number in range(self.count)]

    @abstractmethod
    def views(self, window: CtWindow | None, size: int) -> list[View]:
        """It raises ImageError if they cannot be decoded."""


class _Picture(Piece):
    is_large = False

    def views(self, window: CtWindow | None, size: int) -> list[View]:
        (path,) = self.paths
        return [View(path.name, decode_resized(self._files.content(path), str(path), window, size))]


class _Loop(Piece):
    """Frames in time, or others that have no place in space."""

    kind = "frame"

    def __init__(self, files: Files, path: Path, frames: int) -> None:
        super().__init__(files, [path], takes_window=True)
        self._frames = spread(frames, FRAMES_OF_A_LOOP)
        self.count = len(self._frames)

    def views(self, window: CtWindow | None, size: int) -> list[View]:
        from dopafed_common.data.decoding.dicom import frame_picture

        def view(frame: int) -> View:
            pixels = within_budget(lambda room: resized(frame_picture(dataset, frame, window, room).pixels, size))
            return View(f"{path.name}: frame {frame + 1}", pixels)

        with explained(path := self.paths[0]):
            dataset = _dataset(self._files.content(path))
            return list(map(view, self._frames))


class _Strip(Piece):
    """An exam's views, as a server sends them: a mark, their number in one byte, and a PNG of one above another."""

    kind = "strip"

    def __init__(self, files: Files, path: Path, count: int) -> None:
        super().__init__(files, [path], takes_window=False)
        self.count = min(max(count, 1), _MAX_IN_A_STRIP)

    def views(self, window: CtWindow | None, size: int) -> list[View]:
        def parts(picture: Any) -> list[NDArray[np.float32]]:
            return [resized(part, size) for part in np.split(picture.pixels, self.count)]

        (path,) = self.paths
        picture = self._files.content(path)[len(_STRIP) + 1 :]
        if is_dicom(picture):
            raise ImageError(f"{path} does not hold a PNG.")
        return [View(f"view {n}", one) for n, one in enumerate(decode_to(parts, picture, str(path), None), 1)]


class VolumePiece(Piece):
    kind, count = "volume-2", VIEWS_OF_A_VOLUME
    title: str

    def views(self, window: CtWindow | None, size: int) -> list[View]:
        return views_of(self.volume(window), self.title, size)

    @abstractmethod
    def volume(self, window: CtWindow | None) -> "Volume": ...

    @abstractmethod
    def geometry(self) -> "Geometry":
        """From the headers alone."""


class _Nifti(VolumePiece):
    def __init__(self, files: Files, path: Path) -> None:
        super().__init__(files, [path], takes_window=True)
        self.title = path.name

    def volume(self, window: CtWindow | None) -> "Volume":
        from dopafed_common.data.decoding import nifti

        with explained(self.paths[0]):
            return nifti.volume(self._files.content(self.paths[0]), window, fills_padding=True)

    def geometry(self) -> "Geometry":
        from dopafed_common.data.decoding import nifti

        with explained(self.paths[0]):
            return nifti.opened(self._files.content(self.paths[0]))[1]


class _Series(VolumePiece):
    def __init__(self, files: Files, slices: Sequence["Slice"], key: "SeriesKey") -> None:
        super().__init__(files, list(dict.fromkeys(one.path for one in slices)), takes_window=key.is_ct)
        self._slices = slices
        self.title = self.paths[0].name if len(self.paths) == 1 else key.description or self.paths[0].parent.name

    def volume(self, window: CtWindow | None) -> "Volume":
        from dopafed_common.data.decoding.dicom import frame_values
        from dopafed_common.data.decoding.dicom_series import stacked
        from dopafed_common.data.decoding.volume import assembled

        window = window if self.takes_window else None
        with_frames: dict[Path, Any] = {}

        def values(one: "Slice") -> NDArray[Any]:
            with explained(one.path):
                dataset = with_frames.get(one.path) or _dataset(self._files.content(one.path))
                if one.frame is not None:
                    with_frames.clear()
                    with_frames[one.path] = dataset
                return within_budget(lambda room: frame_values(dataset, one.frame or 0, window is not None, room))

        def slices() -> Iterator[NDArray[Any]]:
            jobs = ((4 * one.size[0] * one.size[1], partial(values, one)) for one in ordered)
            # Frames share one parsed file, which pydicom does not promise to be safe on several threads.
            return in_parallel(jobs, 1 if ordered[0].frame is not None else None)

        with explained(self._name):
            ordered, geometry = stacked(self._slices)
            return assembled(slices, geometry, window, fills_padding=True)

    def geometry(self) -> "Geometry":
        from dopafed_common.data.decoding.dicom_series import stacked

        with explained(self._name):
            return stacked(self._slices)[1]

    @property
    def _name(self) -> object:
        return self.paths[0] if len(self.paths) == 1 else f"The series {self.title!r} of {self._files.source}"


def one_picture(files: Files) -> list[Piece]:
    (path,) = files.paths
    content = files.content(path)
    return [_Picture(files, [path], is_dicom(content), len(content))]


def pictures_and_volumes(files: Files) -> list[Piece]:
    return _pieces(files, _MIN_SLICES_IN_AN_EXAM)


def volumes(files: Files) -> list[Piece]:
    found = [piece for piece in _pieces(files, 2) if isinstance(piece, VolumePiece | _Strip)]
    if not found:
        raise ImageError(
            f"{files.source} holds no volume: no NIfTI, NRRD or MHA file, and no DICOM series whose slices give their "
            'ImagePositionPatient and ImageOrientationPatient. Pictures and loops need per = "exam" (--per exam).'
        )
    return list(found)


def as_strip(views: Sequence[NDArray[np.float32]]) -> bytes:
    kept = [views[place] for place in spread(len(views), _MAX_IN_A_STRIP)]
    return _STRIP + bytes([len(kept)]) + as_png(np.concatenate(kept, axis=1).transpose(1, 2, 0))


def _pieces(files: Files, least_slices: int) -> list[Piece]:
    """In the order of their files. DICOM series come last, by description and UID, since uploads lose their folders."""
    _check_count(files, len(files.paths), MAX_EXAM_FILES, "files")
    series: dict[SeriesKey, list[Slice]] = defaultdict(list)
    pieces = [piece for path in files.paths for piece in _of_file(files, path, series)]
    volumes: list[Piece] = []
    for key, slices in sorted(series.items(), key=lambda item: (item[0].description, item[0].series)):
        if len(slices) >= least_slices:
            volumes.append(_Series(files, slices, key))
        elif slices[0].frame is None:
            pieces += [_Picture(files, [one.path], takes_window=True) for one in slices]
        else:
            pieces.append(_Loop(files, slices[0].path, len(slices)))
    _check_count(files, len(pieces) + len(volumes), MAX_EXAM_PIECES, "pictures")
    return sorted(pieces, key=lambda piece: min(piece.paths)) + volumes


def _check_count(files: Files, count: int, most: int, things: str) -> None:
    if count > most:
        raise ImageError(f"{files.source} has more than the limit of {most:,} {things}. Give each exam its own name.")


def _of_file(files: Files, path: Path, series: dict["SeriesKey", list["Slice"]]) -> Iterator[Piece]:
    """A piece, unless the file's slices go to their `series`."""
    content = files.content(path)
    if content.startswith(_STRIP):
        yield _Strip(files, path, int.from_bytes(content[len(_STRIP) : len(_STRIP) + 1]))
    elif not is_dicom(content):
        yield _Nifti(files, path) if is_volume_content(content) else _Picture(files, [path], False, len(content))
    else:
        from dopafed_common.data.decoding.dicom_series import frame_count, series_of, slices_of

        with explained(path):
            header = _dataset(content, header_only=True)
            slices = slices_of(path, header)
            if slices:
                series[series_of(header, slices)] += slices
            elif (frames := frame_count(header)) > 1:
                yield _Loop(files, path, frames)
            else:
                yield _Picture(files, [path], True, len(content))


def _dataset(content: bytes, header_only: bool = False) -> Any:
    from dopafed_common.data.decoding.dicom_file import open_dicom  # pydicom is slow to import.

    return open_dicom(io.BytesIO(content), header_only=header_only)
