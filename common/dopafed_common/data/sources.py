"""Sorting an example's files into images, loops and volumes, which are the instance sources that `instances` describes.

An image gives one instance, a loop up to eight and a volume those of `volume_instances`. pydicom and nibabel are slow
to import, so they wait for their files.

In a study with channels, an exam is one source. Each channel is decoded by itself, and so on its own scale, and is then
brought onto the grid of the first channel that the exam has. A channel that it lacks is all zeros.
"""

import hashlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.channels import as_colours
from dopafed_common.data.decoding.pixels import CtWindow, DecodedImage, is_dicom, is_volume_content
from dopafed_common.data.images import as_png, decode_resized, decode_to, resized
from dopafed_common.data.limits import (
    MAX_EXAM_FILES,
    MAX_EXAM_SOURCES,
    ImageError,
    NotReadable,
    explained,
    within_budget,
)
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.records import Exam
from dopafed_common.data.sequences import takes_ct_window

if TYPE_CHECKING:
    from dopafed_common.data.decoding.dicom_series import SeriesKey, Slice
    from dopafed_common.data.decoding.volume import Geometry, Volume

from dopafed_common.data.instances import Cut, Files, Instance, InstanceSource, spread
from dopafed_common.data.volume_instances import INSTANCES_OF_A_VOLUME, region_instances, volume_instances

FRAMES_OF_A_LOOP = 8
_STRIP = b"dopafed views 1\n"
_MAX_IN_A_STRIP = 128
_MIN_SLICES_IN_AN_EXAM = 4
"""A series with fewer slices counts as images, where a study takes both images and volumes."""
_MIN_OVERLAP = 0.1
"""Two channels show the same place if the larger covers this share of the smaller."""


class ImageSource(InstanceSource):
    """A file that is one image."""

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

    def __init__(self, files: Files, path: Path, content: bytes) -> None:
        super().__init__(files, [path], takes_window=False)
        count = int.from_bytes(content[len(_STRIP) : len(_STRIP) + 1])
        self.count = min(max(count, 1), _MAX_IN_A_STRIP)

    def instances(self, window: CtWindow | None, size: int) -> list[Instance]:
        (path,) = self.paths
        png = self._files.content(path)[len(_STRIP) + 1 :]
        if is_dicom(png):
            raise ImageError(f"{path} does not hold a PNG.")
        parts = decode_to(lambda image: [resized(one, size) for one in np.split(image.pixels, self.count)], png, path)
        return [Instance(f"view {number}", one) for number, one in enumerate(parts, 1)]


class VolumeSource(InstanceSource):
    """A volume, whose instances are its means along the three axes, and then any regions."""

    kind, count = "volume-2", INSTANCES_OF_A_VOLUME
    title: str

    def instances(self, window: CtWindow | None, size: int) -> list[Instance]:
        """Return the means alone. They are all that a trial needs, and regions come only from `stream`."""
        return volume_instances(self.volume(window), self.title, size)

    def stream(self, window: CtWindow | None, size: int, numbers: Iterable[int]) -> Iterator[Instance]:
        wanted, volume = list(numbers), self.volume(window)
        decoded = volume_instances(volume, self.title, size)
        if max(wanted, default=0) >= len(decoded):
            with explained(self._files.source):
                decoded += region_instances(volume, self.title, size, self.count - len(decoded))
        for number in wanted:
            yield decoded[number]

    def keys(self, window: CtWindow | None) -> list[str]:
        """Add the version of the search to a region's key. How many regions follow it changes nothing of it."""
        keys = super().keys(window)
        return keys[:INSTANCES_OF_A_VOLUME] + [f"{key} region-1" for key in keys[INSTANCES_OF_A_VOLUME:]]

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
    """A NIfTI, NRRD or MHA file, or the volume with this `number` along its fourth axis."""

    def __init__(self, files: Files, path: Path, number: int | None = None, takes_window: bool = True) -> None:
        super().__init__(files, [path], takes_window)
        self.title, self._number = path.name, number

    def volume(self, window: CtWindow | None) -> "Volume":
        from dopafed_common.data.decoding import nifti

        with explained(self.paths[0]):
            content = self._files.content(self.paths[0])
            if self._number is None and nifti.volume_count(content) > 1:
                raise NotReadable(
                    f"is a 4-D series of {nifti.volume_count(content)} volumes. If they are channels, name them with "
                    "--channels (model.channels). Otherwise export the one to use."
                )
            return nifti.volume(content, window if self.takes_window else None, self._number or 0, fills_padding=True)

    def geometry(self) -> "Geometry":
        from dopafed_common.data.decoding import nifti

        with explained(self.paths[0]):
            return nifti.opened(self._files.content(self.paths[0]), 0)[1]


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


S = TypeVar("S", bound=InstanceSource)


class _Channel(NamedTuple, Generic[S]):
    """Where an exam has one of the study's channels: in a source, as the one with this number of so many."""

    source: S
    number: int
    among: int


class _Joined(InstanceSource, Generic[S]):
    """All of a study's channels in one exam, by their names and in their order. A missing one is None."""

    def __init__(self, files: Files, channels: Mapping[str, _Channel[S] | None]) -> None:
        self._channels = channels
        self._present = {name: channel.source for name, channel in channels.items() if channel}
        paths = dict.fromkeys(path for source in self._present.values() for path in source.paths)
        super().__init__(files, list(paths), any(source.takes_window for source in self._present.values()))
        self.title = ", ".join(self._present)

    def keys(self, window: CtWindow | None) -> list[str]:
        places = [one and (one.source.keys(window)[0], one.number, one.among) for one in self._channels.values()]
        assignment = hashlib.sha256(repr(places).encode()).hexdigest()
        return [f"{key} channels {assignment}" for key in super().keys(window)]

    def needs_trial(self, window: CtWindow | None) -> bool:
        return True


class _JoinedVolumes(_Joined[VolumeSource], VolumeSource):
    @property
    def parts(self) -> Sequence[VolumeSource]:
        return list(self._present.values())

    def volume(self, window: CtWindow | None) -> "Volume":
        from dopafed_common.data.decoding.resampling import overlap, resampled

        first, *others = self._present
        grid = self._present[first].volume(window)
        voxels = {first: grid.voxels}
        for name in others:
            own = self._present[name].volume(window)
            with explained(self._files.source):
                if overlap(own, grid) < _MIN_OVERLAP:
                    raise NotReadable(
                        f"has channels that do not overlap in space: by their coordinates, {first} and {name} show "
                        "different places. Register them to each other, or leave one out."
                    )
                voxels[name] = resampled(own.voxels, own.affine, grid.voxels.shape, grid.affine)
        zeros = np.zeros(grid.voxels.shape, np.float32)
        channels = [voxels.get(name, zeros) for name in self._channels]
        return replace(grid, voxels=channels[0], others=channels[1:])

    def geometry(self) -> "Geometry":
        return self.parts[0].geometry()


class _JoinedImages(_Joined[ImageSource]):
    """Images have no coordinates, so they must be of one size. A colour image may hold three channels."""

    def instances(self, window: CtWindow | None, size: int) -> list[Instance]:
        def plane(channel: _Channel[ImageSource], image: DecodedImage) -> NDArray[np.float32]:
            shapes.add(image.pixels.shape[:2])
            if channel.among == 1:  # A stain may have been saved in its colour.
                return np.asarray(resized(image.pixels, size).max(axis=0))
            if channel.among != image.pixels.shape[2]:
                raise _wrong_count(image.pixels.shape[2], channel.among)
            return np.asarray(resized(image.pixels, size)[channel.number])

        shapes: set[tuple[int, ...]] = set()
        planes = np.zeros((len(self._channels), size, size), np.float32)
        for place, channel in enumerate(self._channels.values()):
            if channel:
                (path,) = channel.source.paths
                planes[place] = decode_to(partial(plane, channel), self._files.content(path), path, window)
        if len(shapes) > 1:
            sizes = " and ".join(f"{columns} × {rows}" for rows, columns in sorted(shapes))
            raise ImageError(f"{self._files.source} has channels of {sizes} pixels. Export them at one size.")
        return [Instance(self.title, np.array(as_colours(planes)).clip(0, 1))]


def _wrong_count(found: int, named: int) -> NotReadable:
    return NotReadable(
        f"holds {found} channel{'s' * (found != 1)}, and is taken for {named} of the study's. Say what it holds with "
        "--channel-alias 'PATTERN=NAME', or for several 'PATTERN=NAME,NAME,...'."
    )


def _joined(files: Files, exam: Exam, min_slices: int) -> InstanceSource:
    """Return the one source of an exam whose files have been matched to the study's channels."""
    paths: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for path, names in zip(exam.files, exam.channels, strict=True):
        paths[names].append(path)
    channels: dict[str, Any] = dict.fromkeys(exam.declared)
    for given, own in paths.items():
        names, sources = given or exam.declared, _sorted_sources(files, own, min_slices)
        source = sources[0]
        if len(sources) > 1 or not isinstance(source, VolumeSource | ImageSource):
            raise ImageError(f"{exam} has several images or frames as its channel {names[0]!r}. Keep one, or a volume.")
        if isinstance(source, VolumeSource):
            _check_fourth_axis(files, source, len(names), is_named=bool(given))
        for number, name in enumerate(names):
            if isinstance(source, _VolumeFile):
                source = _VolumeFile(files, own[0], number, takes_ct_window(name, exam.declared))
            if name in channels:
                channels[name] = _Channel(source, number, len(names))
    are_volumes = {isinstance(channel.source, VolumeSource) for channel in channels.values() if channel}
    if len(are_volumes) > 1:
        raise ImageError(f"{exam} has a volume as one channel and a single image as another. Export all as volumes.")
    return _JoinedVolumes(files, channels) if are_volumes.pop() else _JoinedImages(files, channels)


def _check_fourth_axis(files: Files, source: VolumeSource, channels: int, is_named: bool) -> None:
    """Refuse a source that does not hold so many channels, or whose volumes may be moments that nobody has named."""
    from dopafed_common.data.decoding import nifti

    with explained(source.paths[0]):
        count = 1
        if isinstance(source, _VolumeFile):
            content = files.content(source.paths[0])
            count = nifti.volume_count(content)
            if count > 1 and not is_named and nifti.is_time_series(content):
                raise NotReadable(
                    f"is a 4-D series of {count} volumes in time, as its header says. If they are channels all the "
                    "same, name them in their order with --channel-alias 'PATTERN=NAME,NAME,...'."
                )
        if count != channels:
            raise _wrong_count(count, channels)


def single_image(files: Files, cut: Cut) -> list[InstanceSource]:
    """Return an example's only file as an image."""
    (path,) = files.paths
    content = files.content(path)
    return [ImageSource(files, [path], takes_window=is_dicom(content), size=len(content))]


def images_and_volumes(files: Files, cut: Cut) -> list[InstanceSource]:
    """Return all the images, loops and volumes in an exam's files."""
    return _sources_in_exam(files, cut, _MIN_SLICES_IN_AN_EXAM)


def volumes_only(files: Files, cut: Cut) -> list[InstanceSource]:
    """Return the volumes in an exam's files. This raises ImageError if there is none."""
    found = [source for source in _sources_in_exam(files, cut, 2) if isinstance(source, VolumeSource | _Strip)]
    for source in found:
        if isinstance(source, VolumeSource):
            source.count += cut.regions
    if not found:
        raise ImageError(
            f"{files.source} holds no volume: no NIfTI, NRRD or MHA file, and no DICOM series whose slices give their "
            'ImagePositionPatient and ImageOrientationPatient. Images and loops need per = "exam" (--per exam).'
        )
    return list(found)


def as_strip(instances: Sequence[NDArray[np.float32]]) -> bytes:
    """Pack the pixels of up to 128 instances into one file, which a server can send in place of their exam."""
    return _STRIP + bytes([len(instances)]) + as_png(np.concatenate(instances, axis=1).transpose(1, 2, 0))


def strip_in(files: Files, path: Path) -> InstanceSource | None:
    """Return the instances that `as_strip` has packed into a file, or None for any other file."""
    content = files.content(path)
    return _Strip(files, path, content) if content.startswith(_STRIP) else None


def _sources_in_exam(files: Files, cut: Cut, min_slices: int) -> list[InstanceSource]:
    _check_count(files, len(files.paths), MAX_EXAM_FILES, "files")
    if isinstance(files.source, Exam) and files.source.declared:
        return [_joined(files, files.source, min_slices)]
    sources = _sorted_sources(files, files.paths, min_slices)
    if cut.channels and not all(isinstance(source, _Strip) for source in sources):
        raise ImageError(f"The files of {files.source} have not been matched to the study's channels.")
    return sources


def _sorted_sources(files: Files, paths: Sequence[Path], min_slices: int) -> list[InstanceSource]:
    """Return the sources in the order of their files. A series of fewer than `min_slices` counts as images.

    DICOM series come last, by description and UID, since uploads lose their folders.
    """
    series: dict[SeriesKey, list[Slice]] = defaultdict(list)
    sources = [source for path in paths for source in _sources_in_file(files, path, series)]
    volumes: list[InstanceSource] = []
    for key, slices in sorted(series.items(), key=lambda item: (item[0].description, item[0].series)):
        if len(slices) >= min_slices:
            volumes.append(_Series(files, slices, key))
        elif slices[0].frame is None:
            sources += [ImageSource(files, [one.path], takes_window=True) for one in slices]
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
        yield _Strip(files, path, content)
    elif not is_dicom(content):
        if is_volume_content(content):
            yield _VolumeFile(files, path)
        else:
            yield ImageSource(files, [path], takes_window=False, size=len(content))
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
                yield ImageSource(files, [path], takes_window=True, size=len(content))
