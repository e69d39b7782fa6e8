"""Cutting an example's files into instances, which are the square images that a network sees.

Every instance has one layout, whatever the files were: float32 values from 0 to 1, in channels × size × size.

The cut has two steps. The first reads headers, and sorts an example's `Files` into instance sources: images, loops and
volumes. A source knows how many instances it has and their cache keys, so a reader can skip the second step, which
decodes one source by itself. An image gives one instance, a loop up to eight and a volume three.

Neither step sees any file but the example's own. pydicom and nibabel are slow to import, so they wait for their files.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.channels import RGB
from dopafed_common.data.decoding.pixels import CtWindow, is_dicom, is_volume_content
from dopafed_common.data.files import read_file
from dopafed_common.data.images import as_png, decode_resized, decode_to, resized
from dopafed_common.data.limits import MAX_EXAM_FILES, MAX_EXAM_SOURCES, ImageError, explained, within_budget
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.records import Source, files_of, joint_hash

if TYPE_CHECKING:
    from dopafed_common.data.decoding.dicom_series import SeriesKey, Slice
    from dopafed_common.data.decoding.volume import Geometry, Volume

PLANES = (("axial", "head"), ("coronal", "front"), ("sagittal", "right"))
"""For each axis of a volume, the name of its slices and the end from which they are counted."""
INSTANCES_OF_A_VOLUME = 3
FRAMES_OF_A_LOOP = 8
MAX_TILES = 16
_STRIP = b"dopafed views 1\n"
_MAX_IN_A_STRIP = 32
_MIN_SLICES_IN_AN_EXAM = 4
"""A series with fewer slices counts as images, where a study takes both images and volumes."""


@dataclass(frozen=True)
class Instance:
    """One square image that a network sees of an example."""

    name: str
    pixels: NDArray[np.float32]
    """The layout is channels × size × size, with values from 0 to 1."""

    @property
    def is_as_taken(self) -> bool:
        """Return whether a viewer would show this as an image or as slices, and not as a reformatted plane."""
        return True

    def halves(self) -> Sequence["Instance"]:
        """Return an instance for each half of this one's slices, if it has several."""
        return ()


@dataclass(frozen=True)
class _Slab(Instance):
    """The mean of a range of a volume's slices along one axis."""

    volume: "Volume"
    title: str
    axis: int
    slices: range
    gain: float

    @property
    def is_as_taken(self) -> bool:
        return self.volume.axes[self.axis].is_stacked

    def halves(self) -> Sequence[Instance]:
        middle, size = len(self.slices) // 2, self.pixels.shape[-1]
        if not middle:
            return []
        parts = self.slices[:middle], self.slices[middle:]
        return [_slab(self.volume, self.title, self.axis, part, self.gain, size) for part in parts]


def volume_instances(volume: "Volume", title: str, size: int) -> list[Instance]:
    """Return a volume's mean along each axis. bench/views.py chose these.

    By validation, the mean did better than the maximum, the middle slice and thinner slabs (an AUC of 0.89 against 0.79
    to 0.87 on vessels). One gain brightens all three, since a thin structure is faint in a mean.
    """
    gain = 1 / (max(float(volume.voxels.mean(axis).max()) for axis in range(3)) or 1)
    all_slices = (range(len(axis.edges) - 1) for axis in volume.axes)
    return [_slab(volume, title, axis, slices, gain, size) for axis, slices in enumerate(all_slices)]


def _slab(volume: "Volume", title: str, axis: int, slices: range, gain: float, size: int) -> _Slab:
    own, (plane, end) = volume.axes[axis], PLANES[axis]
    start, stop = own.edges[[slices.start, slices.stop]] * volume.voxels.shape[axis]
    voxels = np.moveaxis(volume.voxels, axis, 0)[math.floor(start + 1e-6) : math.ceil(stop - 1e-6)]
    image = np.minimum(gain * voxels.mean(axis=0), 1)
    pixels = _in_proportion(image, [other.length for other in volume.axes if other is not own], size)
    if len(slices) > 1:
        name = f"{plane} slices {slices.start + 1} to {slices.stop}"
    else:
        name = f"{plane} slice {slices.stop}" + (f" ({own.files[slices.start]})" if own.files else "")
    return _Slab(f"{title}: {name} of {len(own.edges) - 1} from the {end}", pixels, volume, title, axis, slices, gain)


def _in_proportion(image: NDArray[np.float32], lengths: Sequence[float], size: int) -> NDArray[np.float32]:
    """Put an image in the middle of a black square, with a millimetre as long down as across."""
    height, width = (max(1, round(size * round(length / max(lengths), 4))) for length in lengths)
    top, left = (size - height) // 2, (size - width) // 2
    square = np.zeros((len(RGB), size, size), np.float32)
    scaled = Image.fromarray(np.ascontiguousarray(image)).resize((width, height), Image.Resampling.BICUBIC)
    square[:, top : top + height, left : left + width] = np.asarray(scaled).clip(0, 1)
    return square


def spread(count: int, limit: int) -> list[int]:
    """Return at most `limit` indices that are spread evenly over `count`."""
    kept = min(count, limit)
    return [(2 * number + 1) * count // (2 * kept) for number in range(kept)]


def mosaic(images: Sequence[NDArray[np.float32]], size: int | None = None) -> NDArray[np.float32]:
    """Return one square image of up to 16 others, row by row. It has their size unless `size` is given.

    The images are repeated to fill the square, so that a blank tile never stands for a count.
    """
    kept = [images[index] for index in spread(len(images), MAX_TILES)]
    size = size or images[0].shape[-1]
    across = math.ceil(math.sqrt(len(kept)))
    if across == 1 and size == kept[0].shape[-1]:
        return kept[0]
    rows = [[kept[(row * across + column) % len(kept)] for column in range(across)] for row in range(across)]
    return resized(np.block(rows).transpose(1, 2, 0), size)


class Files:
    """One example's files. Each is hashed when it is first read, and must be the same whenever it is read again."""

    def __init__(self, source: Source, read: Callable[[Path], bytes] = read_file, sha256: str | None = None) -> None:
        """`sha256` is the joint hash with which the files were approved, if they were."""
        self.source, self.paths = source, files_of(source)
        self._read, self._approved_hash = read, sha256
        self.hashes: dict[Path, str] = {}
        self._only_content: bytes | None = None

    def content(self, path: Path) -> bytes:
        """Return a file's bytes, or raise ImageError if it cannot be read or has changed since it was first read."""
        if self._only_content is not None:
            return self._only_content
        content = self._read(path)
        sha256 = hashlib.sha256(content).hexdigest()
        if self.hashes.setdefault(path, sha256) != sha256:
            raise ImageError(f"{path} changed while it was being read.")
        if len(self.paths) == 1:
            self._only_content = content
        return content

    def require_unchanged(self) -> None:
        """Raise ImageError unless the files that have been read so far are exactly the approved ones."""
        if self._approved_hash is not None and joint_hash(self.hashes.values()) != self._approved_hash:
            raise ImageError(f"{self.source} has changed since the study was approved.")


class InstanceSource(ABC):
    """An image, a loop or a volume among an example's files. It is decoded by itself, into one or more instances."""

    count = 1
    """The number of its instances, which is known before it is decoded."""
    is_large = True
    """Large sources are decoded one at a time."""
    kind = ""
    """The word that tells the instances of one file apart in a cache key."""

    def __init__(self, files: Files, paths: Sequence[Path], takes_window: bool, size: int = 0) -> None:
        """`takes_window` says whether a CT window may change its pixels, and `size` is its file's size in bytes."""
        self.paths, self.takes_window, self.size = paths, takes_window, size
        self._files = files

    def keys(self, window: CtWindow | None) -> list[str]:
        """Return a cache key for each instance. It names all that the instance depends on, but for its size."""
        key = joint_hash(self._files.hashes[path] for path in self.paths)
        if window and self.takes_window:
            key += f"@{window.centre},{window.width}"
        if not self.kind:
            return [key]
        return [f"{key} {self.kind} {number}" for number in range(self.count)]

    def needs_trial(self, window: CtWindow | None) -> bool:
        """Return whether decoding this source could fail although each of its files has been decoded by itself."""
        return self.takes_window and (window is not None or self.count > 1)

    @abstractmethod
    def instances(self, window: CtWindow | None, size: int) -> list[Instance]:
        """Decode the instances in a CT window, and resize them to `size`. This raises ImageError if it cannot."""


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


def single_image(files: Files) -> list[InstanceSource]:
    """Return an example's only file as an image."""
    (path,) = files.paths
    content = files.content(path)
    return [_Image(files, [path], takes_window=is_dicom(content), size=len(content))]


def images_and_volumes(files: Files) -> list[InstanceSource]:
    """Return all the images, loops and volumes in an exam's files."""
    return _sources_in_exam(files, _MIN_SLICES_IN_AN_EXAM)


def volumes_only(files: Files) -> list[InstanceSource]:
    """Return the volumes in an exam's files. This raises ImageError if there is none."""
    found = [source for source in _sources_in_exam(files, 2) if isinstance(source, VolumeSource | _Strip)]
    if not found:
        raise ImageError(
            f"{files.source} holds no volume: no NIfTI, NRRD or MHA file, and no DICOM series whose slices give their "
            'ImagePositionPatient and ImageOrientationPatient. Images and loops need per = "exam" (--per exam).'
        )
    return list(found)


def as_strip(instances: Sequence[NDArray[np.float32]]) -> bytes:
    """Pack the pixels of an exam's instances into one file, which a server can send in place of the exam."""
    kept = [instances[index] for index in spread(len(instances), _MAX_IN_A_STRIP)]
    return _STRIP + bytes([len(kept)]) + as_png(np.concatenate(kept, axis=1).transpose(1, 2, 0))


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
