"""`data pull`: fetch the exams that a table names, into a folder that `node add` takes as it is.

Each row is looked up by itself, and a row's problem leaves the others alone. Nothing is asked about a patient whom the
node has excluded, and nothing of theirs is fetched. A row counts only when every series that it asks for is whole.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.uid import UID

from dopafed_client.pacs.archive import Archive, RequestFailed, matches, text_of
from dopafed_client.pacs.exclusions import Exclusions
from dopafed_client.pacs.mirror import Mirror
from dopafed_client.pacs.wanted import PATIENT, STUDY, Wanted, WantedRow
from dopafed_common.data.example_types import Series
from dopafed_common.data.headers import Header, read_header
from dopafed_common.data.identity import normalised
from dopafed_common.data.masks.writing import NOT_FOR_DIAGNOSIS
from dopafed_common.display import Progress
from dopafed_common.errors import UserError

_SERIES, _INSTANCE, _COUNT = "SeriesInstanceUID", "SOPInstanceUID", "NumberOfSeriesRelatedInstances"
_OF_A_PERSON = PATIENT, "IssuerOfPatientID", "PatientBirthDate"
_MASKS = "SEG", "RTSTRUCT"
_NO_IMAGES = {"SR", "DOC", "KO", "PR", "REG", "RTPLAN", "RTDOSE", "RTRECORD", "ECG", "AU"}
_HAS_NO_IMAGES = re.compile(r"(?!.*(Image|Volume|Segmentation|RT Structure Set) Storage).* Storage.*")
"""It matches the name of a SOP class. That of a private class is its UID, so such a series is fetched."""
_PIXELS = "PixelData", "FloatPixelData", "DoubleFloatPixelData"
_UNDEFINED_LENGTH = 0xFFFFFFFF


class _Excluded(Exception):
    """A row is about an excluded patient."""


class _Unfit(Exception):
    """The PACS has answered, and a row cannot be used."""


@dataclass
class Outcome:
    """What a pull has done."""

    rows: int = 0
    """How many of the table's rows are in the label file."""
    counts: Counter[str] = field(default_factory=Counter)
    """Series that were `fetched`, `present` or `set aside`, the `files` fetched, and the exams `deleted`."""
    excluded_lines: list[int] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass
class Pull:
    """One run of the command. With `has_own_ids`, the table's patient ids need not be those of the PACS."""

    archive: Archive
    wanted: Wanted
    mirror: Mirror
    series: Series
    exclusions: Exclusions
    has_own_ids: bool = False
    outcome: Outcome = field(default_factory=Outcome)
    _has_answered: bool = False

    def run(self, progress: Progress) -> Outcome:
        """Fetch what is missing, and write the label file. If this raises, the label file is left as it was."""
        outcome, listed, before = self.outcome, [], self.mirror.listed()
        for done, row in enumerate(self.wanted.rows):
            progress("Pulling rows", done, len(self.wanted.rows))
            found = []
            try:
                found = list(self._series_of(row))
            except _Excluded:
                outcome.excluded_lines.append(row.line)
            except _Unfit as error:
                outcome.problems.append(f"line {row.line}: {error}")
            except RequestFailed as error:
                if not self._has_answered:
                    raise UserError(f"The first query has failed: {error}.") from None
                found = before.get(row.key, [])  # A passing fault must not take a patient out of the dataset.
                outcome.problems.append(f"line {row.line}: {error}" + ", so the row stays as it was" * bool(found))
            listed += [(row, *one) for one in found]
        progress("Pulling rows", len(self.wanted.rows), len(self.wanted.rows))
        deleted = self._delete_the_excluded()
        listed = [(row, folder, patient, study) for row, folder, patient, study in listed if study not in deleted]
        outcome.rows = len({row.line for row, *_ in listed})
        if listed or deleted or not outcome.problems:  # The wrong table must not empty a dataset.
            self.mirror.write_labels(self.wanted.label_file(listed))
        return outcome

    def _series_of(self, row: WantedRow) -> Iterator[tuple[str, str, str]]:
        """Fetch a row's exams, and yield the folder, the patient and the study of each series of images."""
        self.exclusions.refresh()
        self._refuse_excluded(row.patient, row.key if self.wanted.keyword == PATIENT else "")
        if row.problem:
            raise _Unfit(row.problem)
        patient, studies = self._studies_of(row)
        found, descriptions = False, set[str]()
        for study in studies:
            fields = "Modality", "SeriesDescription", "BodyPartExamined", _COUNT
            offered = matches(self.archive, "SERIES", {STUDY: study}, fields)
            descriptions.update(text_of(series, "SeriesDescription") for series in offered)
            for folder in self._fetch_study(study, offered, row, patient):
                found = True
                yield folder.relative_to(self.mirror.folder).as_posix(), row.patient or patient, study
        if not found and self.series == Series():
            raise _Unfit(f"{row.key!r} has no series of images")
        if not found:
            described = ", ".join(map(repr, sorted(descriptions - {""})))
            raise _Unfit(f"{row.key!r} has no images with {self.series.words}; its series are {described:.200}")

    def _studies_of(self, row: WantedRow) -> tuple[str, list[str]]:
        """Return the PACS's id of a row's patient, and the row's studies."""
        keyword = self.wanted.keyword
        studies = matches(self.archive, "STUDY", {keyword: row.key}, _OF_A_PERSON)
        self._has_answered = True
        if not studies:
            hint = "; a spreadsheet may have dropped zeros from its start" * row.key.isdecimal()
            raise _Unfit(f"the PACS has no exam with the {keyword} {row.key!r}{hint}")
        if any(len({text_of(study, one) for study in studies} - {""}) > 1 for one in _OF_A_PERSON):
            raise _Unfit(f"{row.key!r} is in exams of several patients")
        patient = max(text_of(study, PATIENT) for study in studies)
        self._refuse_excluded(patient)
        if row.patient and normalised(row.patient) != normalised(patient) and not self.has_own_ids:
            raise _Unfit(
                f"the PACS has {row.key!r} under another id than {row.patient!r}; check the row, or if all the "
                "table's ids are pseudonyms, give --own-ids"
            )
        if not (row.patient or patient):
            raise _Unfit(f"the PACS has no {PATIENT} for {row.key!r}; add a column 'patient', and give --own-ids")
        return patient, list(dict.fromkeys(text_of(study, STUDY) for study in studies))

    def _fetch_study(self, study: str, offered: list[Dataset], row: WantedRow, patient: str) -> list[Path]:
        """Fetch those of a study's series that are wanted, and return the folders that have images to learn from."""
        wanted = list(filter(self._is_wanted, offered))
        if all(text_of(series, "Modality") in _MASKS for series in wanted):
            return []
        self.mirror.note(study, row.key, row.patient, patient)
        for series in wanted:
            self._fetch_series(study, series, patient)
        known = {text_of(series, _SERIES) for series in offered}
        self.outcome.counts["set aside"] += self.mirror.set_aside_others(study, known)
        folders = [self.mirror.place(study, text_of(series, _SERIES)) for series in wanted]
        return [one for one in folders if any(not read_header(path).no_example for path in one.glob("*.dcm"))]

    def _is_wanted(self, series: Dataset) -> bool:
        """Say whether to fetch a series. Masks always are, unless a model drew them: it must not learn its own."""
        modality, description = text_of(series, "Modality"), text_of(series, "SeriesDescription")
        if modality in _NO_IMAGES or description.endswith(NOT_FOR_DIAGNOSIS):
            return False
        header = Header(modality=modality, description=description, body_part=text_of(series, "BodyPartExamined"))
        return modality in _MASKS or self.series.includes(header, {})

    def _fetch_series(self, study: str, series: Dataset, patient: str) -> None:
        uid, count = text_of(series, _SERIES), text_of(series, _COUNT)
        present, counts = self.mirror.instances(study, uid), self.outcome.counts
        if present and count == str(len(present)):
            counts["present"] += 1
            return
        instances = matches(self.archive, "IMAGE", {STUDY: study, _SERIES: uid}, ["SOPClassUID"])
        expected, arrived = {text_of(one, _INSTANCE) for one in instances}, set[str]()
        if count.isdecimal() and len(expected) < int(count):
            raise RequestFailed(f"the PACS lists only {len(expected):,} of the {int(count):,} instances of a series")
        if expected == present:
            counts["present"] += bool(present)
            return
        classes = {text_of(one, "SOPClassUID") for one in instances} - {""}
        if classes and all(_HAS_NO_IMAGES.fullmatch(UID(one).name) for one in classes):
            return
        with self.mirror.receiving(study, uid) as keep:

            def take(instance: Dataset) -> None:
                is_whole = _is_whole(instance)
                own, whose = text_of(instance, _INSTANCE), text_of(instance, PATIENT)
                if not is_whole or text_of(instance, _SERIES) != uid:
                    return
                if whose and normalised(whose) != normalised(patient):
                    raise _Unfit(f"its exam has files with another {PATIENT} than the PACS gives it; fix that there")
                if own not in expected:
                    raise RequestFailed("the PACS sends more instances of a series than it lists")
                keep(own, instance)
                arrived.add(own)

            self.archive.retrieve(study, uid, classes, take)
            if arrived != expected:
                raise RequestFailed(
                    f"only {len(arrived):,} of the {len(expected):,} instances of a series have arrived"
                )
        counts.update({"fetched": 1, "files": len(arrived)})

    def _refuse_excluded(self, *patients: str) -> None:
        if any(patient in self.exclusions for patient in patients):
            raise _Excluded

    def _delete_the_excluded(self) -> set[str]:
        """Delete what was pulled of patients before they were excluded, and return those studies."""
        self.exclusions.refresh()
        patients = {study: self.mirror.named(study).patients for study in self.mirror.studies()}
        theirs = {study for study, ids in patients.items() if any(one in self.exclusions for one in ids)}
        for study in theirs:
            self.mirror.delete(study)
        self.outcome.counts["deleted"] = len(theirs)
        return theirs


def _is_whole(instance: Dataset) -> bool:
    """Say whether an instance has its end. pydicom reads one that was cut short without complaint."""
    last = instance.get_item(max(instance.keys(), default=0), keep_deferred=True)
    if isinstance(last, RawDataElement) and last.length not in (_UNDEFINED_LENGTH, len(last.value or b"")):
        return False
    is_an_image = "Image Storage" in getattr(instance.get("SOPClassUID"), "name", "")
    return not is_an_image or any(keyword in instance for keyword in _PIXELS)
