"""`predict --store`: send each answer to the PACS, as a SEG or a structured report in its images' own study.

An answer's UIDs follow from the model and the input, so a command that is repeated finds its answers there already.
"""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.uid import UID

from dopafed_client.pacs.archive import Archive, RequestFailed, is_uid, matches, text_of
from dopafed_client.pacs.exclusions import Exclusions
from dopafed_client.pacs.structured_report import structured_report
from dopafed_common.data.decoding.dicom_file import open_dicom
from dopafed_common.data.decoding.pixels import DICOM_MARK, is_dicom
from dopafed_common.data.files import open_file
from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.writing import LONG_STRING, NOT_FOR_DIAGNOSIS, NoSeg, require_references, short_text
from dopafed_common.data.records import values_of
from dopafed_common.models.classifier import Classifier, ModelInput
from dopafed_common.tasks.task import Answer

_STUDY, _SERIES, _INSTANCE = "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"


@dataclass(frozen=True)
class Store:
    """A PACS that takes one model's answers."""

    archive: Archive
    exclusions: Exclusions
    model: Classifier
    name: str
    version: str
    """The start of the SHA-256 of the model's file."""

    def __call__(self, example: ModelInput, answer: Answer) -> str:
        """Store an answer, and return "stored", "already stored" or "excluded patient". Or raise ImageError."""
        try:
            return self._store(example, answer)
        except RequestFailed as error:
            raise ImageError(f"The answer for {example.files.source} was not stored: {error}.") from None
        except NoSeg as error:
            raise ImageError(f"The answer for {example.files.source} was not stored: the series {error}.") from None

    def _store(self, example: ModelInput, answer: Answer) -> str:
        sources = _sources_of(example)
        self.exclusions.refresh()
        if text_of(sources[0], "PatientID") in self.exclusions:
            return "excluded patient"
        instance = self._seg(answer) if answer.mask else self._report(sources, answer)
        study = text_of(instance, _STUDY)
        # A SEG needs a series for its own frame of reference. A study's reports share one.
        inputs = [*sorted(text_of(one, _INSTANCE) for one in sources), repr(values_of(example.files.source))]
        self._stamp(instance, self._uid("series", study, *inputs * bool(answer.mask)), self._uid("instance", *inputs))
        found = matches(self.archive, "STUDY", {_STUDY: study}, ["PatientID"]) if is_uid(study) else []
        if [text_of(one, "PatientID") for one in found] != [text_of(instance, "PatientID")]:
            raise RequestFailed(
                "the PACS does not have its study under its PatientID, as happens with an anonymised copy"
            )
        keys = {keyword: text_of(instance, keyword) for keyword in (_STUDY, _SERIES, _INSTANCE)}
        has_series = matches(self.archive, "SERIES", {_STUDY: study, _SERIES: keys[_SERIES]})
        if has_series and matches(self.archive, "IMAGE", keys):
            return "already stored"
        self.archive.store(instance)
        return "stored"

    def _seg(self, answer: Answer) -> Dataset:
        assert answer.mask is not None
        seg = pydicom.dcmread(io.BytesIO(answer.mask.seg()))
        for segment in seg.SegmentSequence:
            (algorithm,) = segment.SegmentationAlgorithmIdentificationSequence
            segment.SegmentAlgorithmName = algorithm.AlgorithmName = short_text(self.name)
            algorithm.AlgorithmVersion = self.version
        return seg

    def _report(self, sources: Sequence[Dataset], answer: Answer) -> Dataset:
        try:
            return structured_report(sources, answer, self.model, short_text(self.name), self.version, self._uid)
        except (ValueError, TypeError, AttributeError) as error:  # highdicom has found a header that it cannot copy.
            raise RequestFailed(f"no report can refer to it ({' '.join(str(error).split()):.200})") from None

    def _stamp(self, instance: Any, series_uid: UID, instance_uid: UID) -> None:
        """Give an answer its UIDs, and say in it where it is from and what it is for."""
        instance.SeriesInstanceUID = series_uid
        instance.SOPInstanceUID = instance.file_meta.MediaStorageSOPInstanceUID = instance_uid
        ending = f": research, {NOT_FOR_DIAGNOSIS}"
        instance.SeriesDescription = short_text(self.name, LONG_STRING - len(ending)) + ending
        instance.ManufacturerModelName = short_text(self.name)
        instance.SoftwareVersions = [f"model {self.version}", f"dopafed {instance.SoftwareVersions}"]
        instance.ContentQualification = "RESEARCH"

    def _uid(self, *parts: str) -> UID:
        digest = hashlib.sha256(repr((self.version, *parts)).encode()).digest()
        return UID(f"2.25.{int.from_bytes(digest[:16])}")


def _sources_of(example: ModelInput) -> list[Dataset]:
    """Return the headers of an example's files, which must be DICOM and of one patient."""
    sources = []
    for path in example.files.paths:
        with open_file(path) as file:
            if not is_dicom(file.read(DICOM_MARK)):
                raise RequestFailed("it is not DICOM, so it has no study in a PACS")
            sources.append(open_dicom(file, header_only=True))
    if len({text_of(one, "PatientID") for one in sources}) > 1:
        raise RequestFailed("its files have several PatientIDs")
    for source in sources:
        require_references(source)
    return sources
