"""Sorting an example's files into images, loops and volumes, which are the instance sources that `instances` describes.

An image gives one instance, a loop up to eight and a volume those of `volume_instances`. pydicom and nibabel are slow
to import, so they wait for their files.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.pixels import CtWindow, is_dicom, is_volume_content
from dopafed_common.data.images import as_png, decode_resized, decode_to, resized
from dopafed_common.data.limits import MAX_EXAM_FILES, MAX_EXAM_SOURCES, ImageError, explained, within_budget
from dopafed_common.data.parallel import in_parallel

if TYPE_CHECKING:
    from dopafed_common.data.decoding.dicom_series import SeriesKey, Slice
    from dopafed_common.data.decoding.volume import Geometry, Volume

from dopafed_common.data.instances import Cut, Files, Instance, InstanceSource, spread
from dopafed_common.data.volume_instances import INSTANCES_OF_A_VOLUME, volume_instances

FRAMES_OF_A_LOOP = 8
_STRIP = b"dopafed views 1\n"
_MAX_IN_A_STRIP = 128
_MIN_SLICES_IN_AN_EXAM = 4
"""A series with fewer slices counts as images, where a study takes both images and volumes."""


class _Image(InstanceSource):
    is_large = False

    def instances(self, window: CtWindow | None, size: int) -> list[Instance]:
        (path,) = self.paths
        return [Instance(path.name, decode_resized(self._files.content(path), str(path), window, size))]


class _Loop(InstanceSource):
    """A file's frames in time, or other frames that have no place in space."""

    kind = "frame"

    def __init__(self, files: Files, path: Path, frames: int) -> None:
        super().__init__(files, [path], takes_window=True)
        self._frames = spread(frames, FRAMES_OF_A_LOOP)
        self.count = len(self._frames)

    def instances(self, window: CtWindow | None, size: int) -> list[Instance]:
        from dopafed_common.data.decoding.dicom import frame_image
        from dopafed_common.data.decoding.dicom_file import open_dicom

        def instance(frame: int) -> Instance:
            pixels = within_budget(lambda room: resized(frame_image(dataset, frame, window, room).pixels, size))
            return Instance(f"{path.name}: frame {frame + 1}", pixels)

        (path,) = self.paths
        with explained(path):
            dataset = open_dicom(self._files.content(path))
            return list(map(instance, self._frames))


class _Strip(InstanceSource):
    """An exam's instances as a server sends them: a mark, their number in one byte, and a PNG of one above another."""

    kind = "strip"

    def __init__(self, files: Files, path: Path, count: int) -> None:
        super().__init__(files, [path], takes_window=False)
        self.count = min(max(count, 1), _MAX_IN_A_STRIP)

    def instances(self, window: CtWindow | None, size: int) -> list[Instance]:
        (path,) = self.paths
        png = self._files.content(path)[len(_STRIP) + 1 :]
        if is_dicom(png):
            raise ImageError(f"{path} does not hold a PNG.")
        parts = decode_to(lambda image: [resized(one, size) for one in np.split(image.pixels, self.count)], png, path)
        return [Instance(f"view {number}", one) for number, one in enumerate(parts, 1)]


class VolumeSource(InstanceSource):
    """A volume, whose instances are its means along the three axes."""

    kind, count = "volume-2", INSTANCES_OF_A_VOLUME
    title: str

    def instances(self, window: CtWindow | None, size: int) -> list[Instance]:
        return volume_instances(self.volume(window), self.title, size)

    def needs_trial(self, window: CtWindow | None) -> bool:
        return True

    @property
    def parts(self) -> Sequence["VolumeSource"]:
        """The volumes that it is made of, each on its own grid. The first has the grid of the whole."""
        return [self]

    @abstractmethod
    def volume(self, window: CtWindow | None) -> "Volume":
        """Decode the voxels, in a CT window or else in their own range."""

    @abstractmethod
    def geometry(self) -> "Geometry":
        """Return where the voxels lie, from the headers alone."""


class _VolumeFile(VolumeSource):
    """A NIfTI, NRRD or MHA file."""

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


class _Series(VolumeSource):
    """The slices of a DICOM series."""

    def __init__(self, files: Files, slices: Sequence["Slice"], key: "SeriesKey") -> None:
        super().__init__(files, list(dict.fromkeys(one.path for one in slices)), takes_window=key.is_ct)
        self._slices = slices
        self.title = self.paths[0].name
        if len(self.paths) > 1:
            self.title = key.description or self.paths[0].parent.name

    def volume(self, window: CtWindow | None) -> "Volume":
        from dopafed_common.data.decoding.dicom import frame_values
        from dopafed_common.data.decoding.dicom_file import open_dicom
        from dopafed_common.data.decoding.dicom_series import stacked
        from dopafed_common.data.decoding.volume import assembled

        window = window if self.takes_window else None
        with_frames: dict[Path, Any] = {}

        def values(one: "Slice") -> NDArray[Any]:
            with explained(one.path):
                dataset = with_frames.get(one.path) or open_dicom(self._files.content(one.path))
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


def single_image(files: Files, cut: Cut) -> list[InstanceSource]:
    """Return an example's only file as an image."""
    (path,) = files.paths
    content = files.content(path)
    return [_Image(files, [path], takes_window=is_dicom(content), size=len(content))]


def images_and_volumes(files: Files, cut: Cut) -> list[InstanceSource]:
    """Return all the images, loops and volumes in an exam's files."""
    return _sources_in_exam(files, _MIN_SLICES_IN_AN_EXAM)


def volumes_only(files: Files, cut: Cut) -> list[InstanceSource]:
    """Return the volumes in an exam's files. This raises ImageError if there is none."""
    found = [source for source in _sources_in_exam(files, 2) if isinstance(source, VolumeSource | _Strip)]
    if not found:
        raise ImageError(
            f"{files.source} holds no volume: no NIfTI, NRRD or MHA file, and no DICOM series whose slices give their "
            'ImagePositionPatient and ImageOrientationPatient. Images and loops need per = "exam" (--per exam).'
        )
    return list(found)


def as_strip(instances: Sequence[NDArray[np.float32]]) -> bytes:
    """Pack the pixels of up to 128 instances into one file, which a server can send in place of their exam."""
    return _STRIP + bytes([len(instances)]) + as_png(np.concatenate(instances, axis=1).transpose(1, 2, 0))


def _sources_in_exam(files: Files, min_slices: int) -> list[InstanceSource]:
    """Return the sources in the order of their files. A series of fewer than `min_slices` counts as images.

    DICOM series come last, by description and UID, since uploads lose their folders.
    """
    _check_count(files, len(files.paths), MAX_EXAM_FILES, "files")
    series: dict[SeriesKey, list[Slice]] = defaultdict(list)
    sources = [source for path in files.paths for source in _sources_in_file(files, path, series)]
    volumes: list[InstanceSource] = []
    for key, slices in sorted(series.items(), key=lambda item: (item[0].description, item[0].series)):
        if len(slices) >= min_slices:
            volumes.append(_Series(files, slices, key))
        elif slices[0].frame is None:
            sources += [_Image(files, [one.path], takes_window=True) for one in slices]
        else:
            sources.append(_Loop(files, slices[0].path, len(slices)))
    _check_count(files, len(sources) + len(volumes), MAX_EXAM_SOURCES, "images")
    return sorted(sources, key=lambda source: min(source.paths)) + volumes


def _check_count(files: Files, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ImageError(f"{files.source} has more than the limit of {limit:,} {things}. Give each exam its own name.")


def _sources_in_file(files: Files, path: Path, series: dict["SeriesKey", list["Slice"]]) -> Iterator[InstanceSource]:
    """Yield the source that a file holds, or add the file's slices to their `series`."""
    content = files.content(path)
    if content.startswith(_STRIP):
        yield _Strip(files, path, int.from_bytes(content[len(_STRIP) : len(_STRIP) + 1]))
    elif not is_dicom(content):
        if is_volume_content(content):
            yield _VolumeFile(files, path)
        else:
            yield _Image(files, [path], takes_window=False, size=len(content))
    else:
        from dopafed_common.data.decoding.dicom_file import frame_count, open_dicom
        from dopafed_common.data.decoding.dicom_series import series_of, slices_of

        with explained(path):
            header = open_dicom(content, header_only=True)
            slices = slices_of(path, header)
            if slices:
                series[series_of(header, slices)] += slices
            elif frame_count(header) > 1:
                yield _Loop(files, path, frame_count(header))
            else:
                yield _Image(files, [path], takes_window=True, size=len(content))
