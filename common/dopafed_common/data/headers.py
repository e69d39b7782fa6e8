"""What a DICOM file's header says about whose image it is, which exam and series it is of, and what it shows."""

import io
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dopafed_common.data.decoding.pixels import DICOM_MARK, is_dicom


class Header(NamedTuple):
    """The fields of a DICOM header that a listing uses. A catalogue stores them in this order."""

    patient: str = ""
    birth_date: str = ""
    """The date's digits, or an empty text if they are all zeros."""
    sex: str = ""
    """The patient's sex: M, F or an empty text."""
    study: str = ""
    series: str = ""
    accession: str = ""
    modality: str = ""
    body_part: str = ""
    description: str = ""
    patient_name: str = ""
    other_id: str = ""
    is_slice: bool = False
    """Whether the file is a volume, or says where it lies in one."""
    no_example: str = ""
    """What such files are called, such as "reports", if this is no image to learn from."""
    referenced_series: str = ""
    """The SeriesInstanceUID of the images that this SEG or RTSTRUCT refers to."""

    @property
    def series_words(self) -> str:
        """The modality, body part and description of the series, as one text for people."""
        return " ".join(filter(None, (self.modality, self.body_part, repr(self.description))))


NOT_DICOM = Header()
PATIENT_FIELDS = {"PatientID": "patient", "PatientName": "patient_name", "OtherPatientIDs": "other_id"}
_KEYWORDS = (
    *("PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "SeriesInstanceUID", "AccessionNumber"),
    *("Modality", "BodyPartExamined", "SeriesDescription", "PatientName", "OtherPatientIDs"),
)
_BY_MODALITY = {
    **dict.fromkeys(("SR", "DOC", "KO"), "reports"),
    **dict.fromkeys(("SEG", "RTSTRUCT"), "segmentations"),
    "RTDOSE": "dose maps",
}
_TO_REFERENCES = {
    "SEG": ("ReferencedSeriesSequence",),
    "RTSTRUCT": ("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"),
}
# Many real images are secondary captures, so that class of file says nothing.
_BY_TYPE_OR_DESCRIPTION = {
    "dose screens": re.compile(r"dose[ _]?(report|info|record|summary)|patient protocol|ct_som[0-9] prot"),
    "localizers": re.compile(r"locali[sz]er|(?<![a-z])(scout|topogram|surview|scanogram)"),
    "screen saves": re.compile(r"screen[ _]?(save|shot|capture)"),
}


class Headers:
    """A function from a path to its header, which reads each DICOM file once."""

    def __init__(self, read: Callable[[Path], Header] | None = None) -> None:
        self._read = read or read_header
        self._known: dict[Path, Header] = {}

    def __call__(self, path: Path) -> Header:
        header = self._known.get(path) or self._read(path)
        if header is not NOT_DICOM:
            self._known[path] = header
        return header

    def if_read(self, path: Path) -> Header | None:
        """Return a file's header if it is DICOM and has been read already."""
        return self._known.get(path)


def read_header(path: Path) -> Header:
    """Return a file's header, or NOT_DICOM for another kind of file and for a damaged one, which decoding reports."""
    if not os.path.isfile(path):
        return NOT_DICOM
    try:
        with open(path, "rb") as file:
            return _from(file)
    except OSError:
        return NOT_DICOM


def header_in(content: bytes) -> Header:
    """Return the header in a file's content, as `read_header` does."""
    return _from(io.BytesIO(content))


def _from(file: BinaryIO) -> Header:
    if not is_dicom(file.read(DICOM_MARK)):
        return NOT_DICOM
    from dopafed_common.data.decoding.dicom_file import open_dicom  # pydicom is slow to import.

    try:
        return _header_of(open_dicom(file, header_only=True))
    except Exception:  # pydicom raises all kinds.
        return NOT_DICOM


def _header_of(dataset: Any) -> Header:
    texts: list[Any] = [sys.intern(_text(dataset, keyword)) for keyword in _KEYWORDS]
    is_slice = "ImagePositionPatient" in dataset or "PerFrameFunctionalGroupsSequence" in dataset
    is_slice |= "RECON TOMO" in _text(dataset, "ImageType")
    referenced = referenced_series(dataset)
    header = Header(*texts)
    birth_date, sex = re.sub("[^0-9]", "", header.birth_date), header.sex[:1].upper()
    return header._replace(
        birth_date=birth_date if birth_date.strip("0") else "",
        sex=sex if sex in ("M", "F") else "",
        is_slice=is_slice,
        no_example=_no_example(dataset),
        referenced_series=referenced[0] if len(referenced) == 1 else "",
    )


def referenced_series(dataset: Any) -> list[str]:
    """Return the SeriesInstanceUID of each series that a SEG or an RTSTRUCT was drawn on."""
    items = [dataset]
    for keyword in _TO_REFERENCES.get(_text(dataset, "Modality"), ()):
        items = [inner for item in items for inner in item.get(keyword) or ()]
    return sorted({_text(item, "SeriesInstanceUID") for item in items if item is not dataset} - {""})


def _text(dataset: Any, keyword: str) -> str:
    try:
        return str(dataset.get(keyword) or "").strip()
    except Exception:  # One odd field must not hide the patient's id.
        return ""


def _no_example(dataset: Any) -> str:
    kind = _BY_MODALITY.get(_text(dataset, "Modality"))
    if kind:
        return kind
    sop_class = getattr(dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID"), "name", "")
    if sop_class and "Image" not in sop_class and "Rows" not in dataset:
        return "DICOM files that hold no picture"
    is_slide = _text(dataset, "Modality") == "SM" or "TotalPixelMatrixRows" in dataset
    if is_slide and re.search("LABEL|OVERVIEW|THUMBNAIL", _text(dataset, "ImageType")):
        return "label and overview images of slides"  # They can show the patient's name.
    words = f"{_text(dataset, 'ImageType')} {_text(dataset, 'SeriesDescription')}".casefold()
    return next((kind for kind, pattern in _BY_TYPE_OR_DESCRIPTION.items() if pattern.search(words)), "")
