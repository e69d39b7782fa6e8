"""`data pull`: fetch the exams that a table names, into a folder that `node add` takes as it is.

Each row is looked up by itself, and a row's problem leaves the others alone. Nothing is asked about a patient whom the
node has excluded, and nothing of theirs is fetched. A row counts only when every series that it asks for is whole.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset
from pydicom.dataelem import RawDataElement

from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.register import read_register
from dopafed_client.pacs.archive import Archive, RequestFailed, matches, text_of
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
_PIXELS = "PixelData", "FloatPixelData", "DoubleFloatPixelData"
_UNDEFINED_LENGTH = 0xFFFFFFFF


class Exclusions:
    """The patients whom a node has excluded, in any of its numberings. It follows exclusions made during a pull."""

    def __init__(self, home: NodeHome | None) -> None:
        self._home = home
        self._ledger = home.ledger() if home else None
        self._key = home.patient_key() if home else b""
        self._count = 0
        self._pseudonyms: set[str] = set()

    def refresh(self) -> None:
        """Read the register if it has changed. Raise UserError if it may lack somebody."""
        if not (self._home and self._ledger):
            return
        if self._home.failed_exclusions() or self._ledger.has_unconfirmed_exclusions():
            raise UserError("The node is not sure who is excluded, so nothing is pulled. See `dopafed node status`.")
        exclusions = self._ledger.exclusions()
        if len(exclusions) != self._count:
            self._pseudonyms = {one.pseudonym for one in read_register(self._home, exclusions).patients}
            self._count = len(exclusions)

    def __contains__(self, patient: str) -> bool:
        return bool(patient and self._pseudonyms) and pseudonym(self._key, patient) in self._pseudonyms

    def close(self) -> None:
        if self._ledger:
            self._ledger.close()


class _Excluded(Exception):
    """A row is about an excluded patient."""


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

    def run(self, progress: Progress) -> Outcome:
        """Fetch what is missing, and write the label file. If this raises, the label file is left as it was."""
        outcome, listed, before = self.outcome, [], self.mirror.listed()
        earlier = set[str]().union(*before.values())
        self.exclusions.refresh()
        for done, row in enumerate(self.wanted.rows):
            progress("Pulling rows", done, len(self.wanted.rows))
            try:
                listed += [(row, *one) for one in list(self._series_of(row, earlier))]
            except _Excluded:
                outcome.excluded_lines.append(row.line)
            except RequestFailed as error:
                outcome.problems.append(f"line {row.line}: {error}")
        progress("Pulling rows", len(self.wanted.rows), len(self.wanted.rows))
        for _, _, patient, study in listed:
            before.setdefault(patient, set()).add(study)
        deleted = self._delete_the_excluded(before)
        listed = [(row, folder, patient, study) for row, folder, patient, study in listed if study not in deleted]
        outcome.rows = len({row.line for row, *_ in listed})
        if listed or deleted or not outcome.problems:  # A wrong address must not empty a dataset.
            self.mirror.write_labels(self.wanted.label_file(listed))
        return outcome

    def _series_of(self, row: WantedRow, earlier: set[str]) -> Iterator[tuple[str, str, str]]:
        """Fetch a row's exams, and yield the folder, the patient and the study of each series of images."""
        self.exclusions.refresh()
        self._refuse_excluded(row.patient, row.key if self.wanted.keyword == PATIENT else "")
        if row.problem:
            raise RequestFailed(row.problem)
        patient, studies = self._studies_of(row)
        found = False
        for study in studies:
            for folder in self._fetch_study(study, row, study in earlier):
                found = True
                yield folder.relative_to(self.mirror.folder).as_posix(), row.patient or patient, study
        if not found:
            which = f" with {self.series.words}" * (self.series != Series())
            raise RequestFailed(f"{row.key!r} has no series of images{which}")

    def _studies_of(self, row: WantedRow) -> tuple[str, list[str]]:
        """Return the PACS's id of a row's patient, and the row's studies."""
        keyword = self.wanted.keyword
        studies = matches(self.archive, "STUDY", {keyword: row.key}, _OF_A_PERSON)
        if not studies:
            raise RequestFailed(f"the PACS has no exam with the {keyword} {row.key!r}")
        if any(len({text_of(study, one) for study in studies} - {""}) > 1 for one in _OF_A_PERSON):
            raise RequestFailed(f"{row.key!r} is in exams of several patients; name each by its {STUDY}")
        patient = max(text_of(study, PATIENT) for study in studies)
        self._refuse_excluded(patient)
        if row.patient and normalised(row.patient) != normalised(patient) and not self.has_own_ids:
            raise RequestFailed(
                f"the PACS has {row.key!r} under another id than {row.patient!r}; if the table has its own ids, "
                "give --own-ids"
            )
        if not (row.patient or patient):
            raise RequestFailed(
                f"the PACS has no {PATIENT} for {row.key!r}; add a column 'patient', and give --own-ids"
            )
        return patient, [text_of(study, STUDY) for study in studies]

    def _fetch_study(self, study: str, row: WantedRow, was_listed: bool) -> list[Path]:
        """Fetch a study's series, and return the folders of those that have images to learn from."""
        fields = "Modality", "SeriesDescription", "BodyPartExamined", _COUNT
        offered = matches(self.archive, "SERIES", {STUDY: study}, fields)
        folders = []
        for series in filter(self._is_wanted, offered):
            folders.append(self.mirror.place(study, text_of(series, _SERIES)))
            try:
                self._fetch_series(study, series)
            except RequestFailed as error:
                if not was_listed:
                    raise
                self.outcome.problems.append(f"line {row.line}: {error}, so its exam stays as it was")
        if offered:
            self.outcome.counts["set aside"] += self.mirror.set_aside_others(
                study, {text_of(one, _SERIES) for one in offered}
            )
        return [one for one in folders if any(not read_header(path).no_example for path in one.glob("*.dcm"))]

    def _is_wanted(self, series: Dataset) -> bool:
        """Say whether to fetch a series. Masks always are, unless a model drew them: it must not learn its own."""
        modality, description = text_of(series, "Modality"), text_of(series, "SeriesDescription")
        if modality in _NO_IMAGES or description.endswith(NOT_FOR_DIAGNOSIS):
            return False
        header = Header(modality=modality, description=description, body_part=text_of(series, "BodyPartExamined"))
        return modality in _MASKS or self.series.includes(header, {})

    def _fetch_series(self, study: str, series: Dataset) -> None:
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
        with self.mirror.receiving(study, uid) as keep:

            def take(instance: Dataset) -> None:
                is_whole = _is_whole(instance)
                self._refuse_excluded(text_of(instance, PATIENT))
                own = text_of(instance, _INSTANCE)
                if own in expected and text_of(instance, _SERIES) == uid and is_whole:
                    keep(own, instance)
                    arrived.add(own)

            self.archive.retrieve(study, uid, {text_of(one, "SOPClassUID") for one in instances} - {""}, take)
            if arrived != expected:
                raise RequestFailed(
                    f"only {len(arrived):,} of the {len(expected):,} instances of a series have arrived"
                )
        counts.update({"fetched": 1, "files": len(arrived)})

    def _refuse_excluded(self, *patients: str) -> None:
        if any(patient in self.exclusions for patient in patients):
            raise _Excluded

    def _delete_the_excluded(self, studies_of: dict[str, set[str]]) -> set[str]:
        """Delete what was pulled of patients before they were excluded, and return those studies."""
        self.exclusions.refresh()
        theirs = {study for patient, studies in studies_of.items() if patient in self.exclusions for study in studies}
        for study in self.mirror.studies():
            file = self.mirror.a_file_of(study)
            if study in theirs or (file and read_header(file).patient in self.exclusions):
                self.mirror.delete(study)
                theirs.add(study)
                self.outcome.counts["deleted"] += 1
        return theirs


def _is_whole(instance: Dataset) -> bool:
    """Say whether an instance has its end. pydicom reads one that was cut short without complaint."""
    last = instance.get_item(max(instance.keys(), default=0), keep_deferred=True)
    if isinstance(last, RawDataElement) and last.length not in (_UNDEFINED_LENGTH, len(last.value or b"")):
        return False
    is_an_image = "Image Storage" in getattr(instance.get("SOPClassUID"), "name", "")
    return not is_an_image or any(keyword in instance for keyword in _PIXELS)
