"""Writing a model's mask as a file, in its input's own size and geometry, which is that of its first channel.

An image gets a PNG file, a DICOM series a SEG, and any other volume NIfTI. highdicom writes the SEG, and copies the
patient, the study and the geometry from the images. A series that a SEG cannot refer to gets NIfTI too. The sizes of
the structures are always those in the file.
"""

import gzip
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.valuerep import DA, TM, format_number_as_ds

from dopafed_common.data.decoding import nifti
from dopafed_common.data.decoding.dicom_file import open_dicom
from dopafed_common.data.decoding.dicom_series import Slice, series_of, slices_of, stacked
from dopafed_common.data.decoding.pixels import is_dicom
from dopafed_common.data.decoding.volume import Geometry
from dopafed_common.data.instances import Files
from dopafed_common.data.masks.canvas import Canvas, Size
from dopafed_common.data.masks.structures import IGNORED, Flags, Structures
from dopafed_common.data.text import class_key

NOT_FOR_DIAGNOSIS = "not for diagnosis"
"""The description of every series that a model has made ends with this."""
LONG_STRING = 64
_MAX_REFINEMENT = 8
"""Uneven slices become at most so many times as many even ones, however short their shortest step is."""

# highdicom would print a patient's name if it has only one part.
warnings.filterwarnings("ignore", module=r"highdicom\.")

# An anonymiser may have removed these, and a SEG must have them, if only empty.
_COPIED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
)
_DATES_AND_TIMES = {"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM}
_REFERENCES = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")


@dataclass(frozen=True)
class MaskFile:
    """A mask, encoded as a file."""

    extension: str
    content: bytes
    flags: Flags
    """What the file says, on the canvas."""
    sizes: dict[str, Size]
    seg: Callable[[], bytes]
    """It returns the mask as a DICOM SEG, whatever the file is, or raises NoSeg."""
    note: str = ""
    """Why it is not in the format that its input would have."""


def write_mask(structures: Structures, files: Files, canvas: Canvas, flags: Flags) -> MaskFile:
    """Return the file for a model's answer. Structures overlap in it only where the format and the study let them."""
    values, said = _as_values(structures, flags, is_volume=canvas.geometry is not None)
    stored, sizes = canvas.as_stored(values), canvas.sizes(said, structures.names)
    source, in_seg = files.content(canvas.paths[0]), said if structures.values else flags
    seg = partial(_seg_file, structures, files, canvas, in_seg)
    if canvas.geometry is None:
        file = io.BytesIO()
        Image.fromarray(stored).save(file, "PNG")
        return MaskFile(".png", file.getvalue(), said, sizes, seg)
    if not is_dicom(source):
        return MaskFile(".nii.gz", _like_nifti(source, stored), said, sizes, seg)
    try:
        content = seg()
    except NoSeg as reason:
        note = f"The mask is NIfTI and no DICOM SEG, because the series {reason}."
    else:
        return MaskFile(".dcm", content, in_seg, canvas.sizes(in_seg, structures.names), lambda: content)
    geometry, kept = _evenly_spaced(canvas.geometry)
    if canvas.geometry.edges is not None:
        even = Canvas.of_volume(geometry)
        sizes = even.sizes(even.from_stored(canvas.as_stored(said)[kept], geometry), structures.names)
        note += " Its slices are evenly spaced, which those of the series are not."
    return MaskFile(".nii.gz", _on_geometry(geometry, stored[kept]), said, sizes, seg, note)


def _as_values(structures: Structures, flags: Flags, is_volume: bool) -> tuple[NDArray[Any], Flags]:
    """Return the value that best says each pixel's structures, and the structures that those values mean.

    If no value means all of a pixel's structures, the smallest covers the others, so that none is lost inside another.
    """
    count = len(structures.names)
    table = {value: meaning for value, meaning in structures.table().items() if meaning != IGNORED}
    if not structures.values or (structures.has_colours and is_volume):
        numbers = [255] if count == 1 and not is_volume else range(1, count + 1)
        table = {(0, 0, 0): 0} | {(number,) * 3: 1 << place for place, number in enumerate(numbers)}
    pixels = {meaning: int(np.count_nonzero(flags & meaning)) for meaning in set(table.values())}
    chosen = np.zeros((int(flags.max()) + 1, 3), np.uint8 if max(map(max, table)) < 256 else np.uint16)
    meant = np.zeros(len(chosen), np.uint16)
    for own in {int(one) for part in flags for one in np.unique(part)}:
        fits = {
            value: ((meaning & own).bit_count(), -(meaning & ~own), -pixels[meaning], meaning)
            for value, meaning in table.items()
        }
        best = max(fits, key=fits.__getitem__)
        chosen[own], meant[own] = best, table[best]
    has_colours = any(len(set(value)) > 1 for value in table)
    return (chosen if has_colours else chosen[:, 0])[flags], meant[flags]


def _like_nifti(original: bytes, values: NDArray[Any]) -> bytes:
    theirs = nifti.opened(original, 0)[0]
    image: Any = nibabel.Nifti1Image(values.T, theirs.get_best_affine())
    image.set_sform(*theirs.get_sform(coded=True))
    image.set_qform(*theirs.get_qform(coded=True))
    image.header["xyzt_units"] = theirs["xyzt_units"]
    return gzip.compress(image.to_bytes(), 6, mtime=0)


def _on_geometry(geometry: Geometry, values: NDArray[Any]) -> bytes:
    affine = nifti.TO_DICOM @ np.column_stack([geometry.steps[:, ::-1], geometry.origins[0]])
    image: Any = nibabel.Nifti1Image(values.T, np.vstack([affine, [0, 0, 0, 1]]))
    image.header.set_xyzt_units("mm")
    return gzip.compress(image.to_bytes(), 6, mtime=0)


def _evenly_spaced(geometry: Geometry) -> tuple[Geometry, NDArray[np.intp]]:
    """Return a geometry that NIfTI can hold, and for each of its slices the one of `geometry` in which it lies."""
    edges = geometry.all_edges[0]
    count = min(round(edges[-1]), _MAX_REFINEMENT * geometry.shape[0])
    middles = (np.arange(count) + 0.5) * edges[-1] / count
    origins = geometry.origins[0] + np.outer(middles - edges[1] / 2, geometry.steps[:, 0])
    steps = geometry.steps * [edges[-1] / count, 1, 1]
    even = Geometry((count, *geometry.shape[1:]), steps, origins)
    return even, np.searchsorted(edges, middles) - 1


class NoSeg(Exception):
    """These images cannot have a SEG. The message gives the reason, in words that follow their name."""


def _seg_file(structures: Structures, files: Files, canvas: Canvas, flags: Flags) -> bytes:
    """Return a SEG of a canvas's image, or of its first series."""
    contents = ((path, files.content(path)) for path in canvas.paths)
    headers = {path: open_dicom(content, header_only=True) for path, content in contents if is_dicom(content)}
    if canvas.paths[0] not in headers:
        raise NoSeg("is not DICOM")
    if canvas.geometry is not None:
        return _seg_of_series(structures, headers, canvas.as_stored(flags))
    source = headers[canvas.paths[0]]
    require_references(source)
    with _copying():
        fix_copied_fields(source)
        return _encoded(structures, [source], flags)


@contextmanager
def _copying() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # highdicom raises all kinds for a header that it does not expect.
        raise NoSeg(f"has a header that a SEG cannot copy ({' '.join(str(error).split()):.200})") from None


def _seg_of_series(structures: Structures, headers: dict[Path, Dataset], flags: Flags) -> bytes:
    """Return a SEG of the first file's series. `flags` has its slices in the order of their positions."""
    slices = {path: slices_of(path, header) for path, header in headers.items()}
    series = {path: series_of(header, slices[path]) for path, header in headers.items()}
    headers = {path: header for path, header in headers.items() if series[path] == next(iter(series.values()))}
    ordered, geometry = stacked([one for path in headers for one in slices[path]])
    if len(headers) > 1 and any(one.frame is not None for one in ordered):
        raise NoSeg("has its frames in several files")
    for header in headers.values():
        require_references(header, "FrameOfReferenceUID")
    # A program that measures the SEG by itself takes the thickness for the step from slice to slice.
    thickness = abs(np.linalg.det(geometry.steps)) / np.prod(ordered[0].spacing)
    sources = [headers[path] for path in dict.fromkeys(one.path for one in ordered)]
    if ordered[0].frame is not None:
        order = np.argsort([one.frame or 0 for one in ordered])
        ordered, flags = [ordered[place] for place in order], flags[order]
    with _copying():
        for source in sources:
            fix_copied_fields(source)
        _describe_geometry(sources, ordered, thickness)
        return _encoded(structures, sources, flags)


def require_references(header: Dataset, *further: str) -> None:
    """Raise NoSeg unless an image has the UIDs by which another DICOM file can refer to it."""
    for keyword in (*further, *_REFERENCES):
        if not header.get(keyword):
            raise NoSeg(f"has no {keyword}, by which a SEG would refer to it")
    kind = uid.UID(str(header.SOPClassUID))
    if not re.search("Image Storage|Volume Storage", kind.name):
        raise NoSeg("has a SOPClassUID that is no known kind of image, as when an anonymiser has replaced it")


def fix_copied_fields(source: Any) -> None:
    """Leave empty the fields that are absent or that DICOM does not allow, such as the sex 'U'."""
    source.update({keyword: "" for keyword in _COPIED if keyword not in source})
    if source.PatientSex not in ("M", "F", "O"):
        source.PatientSex = ""
    for keyword, kind in _DATES_AND_TIMES.items():
        try:
            kind(source.get(keyword))
        except ValueError:
            setattr(source, keyword, "")


def _describe_geometry(sources: Sequence[Any], slices: Sequence[Slice], thickness: float) -> None:
    """Put the geometry, as it was read, where highdicom looks for it."""
    measures = {"PixelSpacing": _decimals(slices[0].spacing), "SliceThickness": _decimals([thickness])[0]}
    orientation = {"ImageOrientationPatient": _decimals(slices[0].orientation)}
    if slices[0].frame is None:
        for source, one in zip(sources, slices, strict=True):
            source.update(measures | orientation | {"ImagePositionPatient": _decimals(one.position)})
            source.pop("SpacingBetweenSlices", None)
        return
    sources[0].SharedFunctionalGroupsSequence = _sequence(
        PixelMeasuresSequence=_sequence(**measures), PlaneOrientationSequence=_sequence(**orientation)
    )
    positions = (_sequence(ImagePositionPatient=_decimals(one.position)) for one in slices)
    sources[0].PerFrameFunctionalGroupsSequence = [_sequence(PlanePositionSequence=one)[0] for one in positions]


def _decimals(values: Sequence[float]) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _sequence(**fields: Any) -> list[Dataset]:
    item: Any = Dataset()
    item.update(fields)
    return [item]


def short_text(text: str, length: int = LONG_STRING) -> str:
    """Return a name as a DICOM long string, in which a backslash would separate values."""
    return text.replace("\\", "/").encode()[:length].decode(errors="ignore")


def _category_and_type(structures: Structures, name: str) -> tuple[Any, Any]:
    """Return a structure's two codes. DICOM's own lists say whether a code is of anatomy or of a lesion."""
    from pydicom.sr.codedict import codes
    from pydicom.sr.coding import Code

    written = next((code for key, code in (structures.codes or {}).items() if class_key(key) == class_key(name)), None)
    if written is None:
        return codes.SCT.Tissue, codes.SCT.Tissue
    scheme, value = written.split(":", 1)
    lists = {codes.SCT.MorphologicallyAbnormalStructure: codes.cid7194, codes.SCT.AnatomicalStructure: codes.cid7192}
    for category, members in lists.items():
        for known in members.concepts.values():
            if (known.scheme_designator, known.value) == (scheme, value):
                return category, known
    return codes.SCT.Tissue, Code(value, scheme, short_text(name))


def _encoded(structures: Structures, sources: Sequence[Dataset], flags: Flags) -> bytes:
    import highdicom
    from pydicom.sr.codedict import codes

    release = version("dopafed")
    algorithm = highdicom.AlgorithmIdentificationSequence("dopafed", codes.DCM.ArtificialIntelligence, release)
    segments = [
        highdicom.seg.SegmentDescription(
            number, short_text(name), *_category_and_type(structures, name), "AUTOMATIC", algorithm
        )
        for number, name in enumerate(structures.names, 1)
    ]
    seg = highdicom.seg.Segmentation(
        source_images=sources,
        pixel_array=np.stack([(flags >> place & 1).astype(np.uint8) for place in range(len(segments))], axis=-1),
        segmentation_type="BINARY",
        segment_descriptions=segments,
        series_instance_uid=highdicom.UID(),
        series_number=900,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="dopafed",
        manufacturer_model_name="dopafed",
        software_versions=release,
        device_serial_number="0",
        series_description=f"Research outline, {NOT_FOR_DIAGNOSIS}",
        specific_character_set="ISO_IR 192",
    )
    file = io.BytesIO()
    seg.save_as(file)
    return file.getvalue()
