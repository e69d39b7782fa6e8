"""What a DICOM file's header says about whose image it is."""

import os
from pathlib import Path
from typing import NamedTuple

from dopafed_common.data.decoding.picture import DICOM_MARK, is_dicom


class Header(NamedTuple):
    patient: str = ""
    birth_date: str = ""
    sex: str = ""
    study: str = ""


_KEYWORDS = ("PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID")
_EMPTY = Header()


def read_header(path: Path) -> Header:
    """The header is empty for any other kind of file, and for a damaged one, which decoding reports."""
    try:
        if not os.path.isfile(path):
            return _EMPTY
        with open(path, "rb") as file:
            if not is_dicom(file.read(DICOM_MARK)):
                return _EMPTY
            from dopafed_common.data.decoding.dicom_file import open_dicom  # pydicom is slow to import.

            file.seek(0)
            dataset = open_dicom(file, header_only=True)
            return Header(*(str(dataset.get(keyword) or "").strip() for keyword in _KEYWORDS))
    except Exception:  # pydicom raises all kinds.
        return _EMPTY
