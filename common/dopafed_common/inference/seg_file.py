"""Writing a DICOM SEG through highdicom, which copies the patient, the study and the geometry from the images."""

import io
import re
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.valuerep import DA, TM, format_number_as_ds

from dopafed_common.data.decoding.dicom_file import open_dicom
from dopafed_common.data.decoding.dicom_series import Slice, slices_of, stacked
from dopafed_common.data.masks.structures import Flags
from dopafed_common.data.pieces import Files

# highdicom would print a patient's name if it has only one part.
warnings.filterwarnings("ignore", module=r"highdicom\.")

# An anonymiser may have removed these, and a SEG must have them, if only empty.
_COPIED = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
)
_DATES_AND_TIMES = {"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM}
_REFERENCES = ("FrameOfReferenceUID", "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")


class NoSeg(Exception):
    """Why these images cannot have a SEG, in words that follow their name."""


def seg_file(names: Sequence[str], files: Files, paths: Sequence[Path], flags: Flags) -> bytes:
    """Return a SEG of the series in `paths`. `flags` has its slices in the order of their positions."""
    headers = {path: open_dicom(io.BytesIO(files.content(path)), header_only=True) for path in paths}
    ordered, geometry = stacked([one for path, header in headers.items() for one in slices_of(path, header)])
    if len(headers) > 1 and any(one.frame is not None for one in ordered):
        raise NoSeg("has its frames in several files")
    for header in headers.values():
        _require_references(header)
    # A program that measures the SEG by itself takes the thickness for the step from slice to slice.
    thickness = abs(np.linalg.det(geometry.steps)) / np.prod(ordered[0].spacing)
    sources = [headers[path] for path in dict.fromkeys(one.path for one in ordered)]
    if ordered[0].frame is not None:
        order = np.argsort([one.frame or 0 for one in ordered])
        ordered, flags = [ordered[place] for place in order], flags[order]
    try:
        for source in sources:
            _fix_copied_fields(source)
        _describe_geometry(sources, ordered, thickness)
        return _encoded(names, sources, flags)
    except MemoryError:
        raise
    except Exception as error:  # highdicom raises all kinds for a header that it does not expect.
        raise NoSeg(f"has a header that a SEG cannot copy ({' '.join(str(error).split()):.200})") from None


def _require_references(header: Dataset) -> None:
    for keyword in _REFERENCES:
        if not header.get(keyword):
            raise NoSeg(f"has no {keyword}, by which a SEG would refer to it")
    kind = uid.UID(str(header.SOPClassUID))
    if not re.search("Image Storage|Volume Storage", kind.name):
        raise NoSeg("has a SOPClassUID that is no known kind of image, as when an anonymiser has replaced it")


def _fix_copied_fields(source: Any) -> None:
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


def _encoded(names: Sequence[str], sources: Sequence[Dataset], flags: Flags) -> bytes:
    import highdicom
    from pydicom.sr.codedict import codes

    algorithm = highdicom.AlgorithmIdentificationSequence(
        "dopafed", codes.DCM.ArtificialIntelligence, version("dopafed")
    )
    tissue = codes.SCT.Tissue
    segments = [
        highdicom.seg.SegmentDescription(number, name[:64], tissue, tissue, "AUTOMATIC", algorithm)
        for number, name in enumerate(names, 1)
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
        software_versions=version("dopafed"),
        device_serial_number="0",
        series_description="Research outline, not for diagnosis",
        specific_character_set="ISO_IR 192",
    )
    file = io.BytesIO()
    seg.save_as(file)
    return file.getvalue()
