"""Putting the images of each exam together as one record. An exam never reaches across two patients."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dopafed_common.data.files import is_volume_file
from dopafed_common.data.labels.details import agreed
from dopafed_common.data.labels.entry import Entries, Entry
from dopafed_common.data.labels.meanings import all_findings
from dopafed_common.data.reading import NONE, Reading
from dopafed_common.data.records import Findings, Listing, Record
from dopafed_common.data.sources import Exam
from dopafed_common.data.text import class_key


class Image(NamedTuple):
    entry: Entry
    patient: str | None
    label: str | Findings | None
    """None if the image has a problem."""


def as_images(listing: Listing, images: Sequence[Image], found: Entries, reading: Reading) -> Listing:
    records = [
        Record(entry.path, label, patient, entry.split, entry.extra, entry.details)
        for entry, patient, label in images
        if label is not None
    ]
    faulty = [image.entry.path for image in images if image.label is None]
    return replace(listing, records=records, faulty=faulty, notes=[*listing.notes, *_exams_passed_over(images, found)])


def _exams_passed_over(images: Sequence[Image], found: Entries) -> Iterator[str]:
    headers = (found.header.if_read(image.entry.path) for image in images)
    if any(count > 3 for count in Counter(one.series for one in headers if one and one.is_slice).values()):
        yield "Each slice is an example. To learn from whole series, use --per volume."
    elif any(image.entry.exam for image in images):
        yield "Each image is an example. To learn from whole exams, use --per exam."


def as_exams(listing: Listing, images: Sequence[Image], found: Entries, reading: Reading) -> Listing:
    """One image with a problem keeps its whole exam out."""
    exams: dict[tuple[str | None, str], list[Image]] = defaultdict(list)
    names, unplaced, pictures = dict[tuple[str | None, str], str](), [], 0
    for image in images:
        entry = image.entry
        name, is_picture = entry.exam or found.header(entry.path).study or entry.folder, not is_volume_file(entry.path)
        pictures += is_picture
        if not name and (is_picture or found.has_exam_column) and reading.exam_column != NONE:
            unplaced.append(entry.path)
            if found.has_exam_column:
                continue
        key = image.patient, class_key(entry.exam) if entry.exam else name or str(entry.path)
        names.setdefault(key, name or str(entry.path))
        exams[key].append(image)
    # Where ids come from the files, a row without a file could be any patient's.
    incomplete = {
        (patient, class_key(name)) for patient, name in found.incomplete if patient or not listing.has_patients
    }
    records, faulty, problems = [], list[Path](), list(listing.problems)
    for key, own in exams.items():
        exam = Exam(names[key], tuple(sorted(image.entry.path for image in own)))
        labels = [image.label for image in own if image.label is not None]
        first, details = own[0].entry, agreed([image.entry.details for image in own])
        problems += (conflicts := list(_conflicts(exam, own, labels)))
        if conflicts or len(labels) < len(own) or key in incomplete:
            faulty += exam.files
        else:
            records.append(Record(exam, _joined(labels), key[0], first.split, first.extra, details))
    if found.has_exam_column:
        problems += [f"{path} has no exam; give it one in the label file" for path in unplaced]
        faulty += unplaced
    elif len(unplaced) == pictures > 1:
        problems.append(
            "nothing says which images make an exam; add a column 'exam', name yours with --exam-column, or if each "
            "image is a whole exam, say so with --exam-column none"
        )
    cautions = [*listing.cautions, *_parted_studies(records, found)]
    return replace(listing, records=records, faulty=faulty, problems=problems, cautions=cautions)


def with_and_without_id(records: Sequence[Record]) -> list[str]:
    """The exams that would count twice, since some of their images have a patient and others none."""
    exams = [(record.path.name, bool(record.patient)) for record in records if isinstance(record.path, Exam)]
    having, without = ({class_key(name) for name, has in exams if has == side} for side in (True, False))
    return sorted(map(repr, having & without))


def _conflicts(exam: Exam, images: Sequence[Image], labels: Sequence[str | Findings]) -> Iterator[str]:
    if len(classes := {class_key(label): label for label in labels if isinstance(label, str)}) > 1:
        yield (
            f"{exam} has images with the labels {' and '.join(map(repr, sorted(classes.values())))}; give an exam one "
            "label, or learn from single images with --per image"
        )
    elif len(splits := {image.entry.split for image in images} - {None}) > 1:
        yield f"{exam} is in the splits {' and '.join(sorted(map(str, splits)))}; keep each exam in one"


def _joined(labels: Sequence[str | Findings]) -> str | Findings:
    """A finding in any image is the exam's."""
    findings = [label for label in labels if isinstance(label, Findings)]
    return all_findings(findings) if findings else labels[0]


def _parted_studies(records: Sequence[Record], found: Entries) -> Iterator[str]:
    studies: dict[str, list[Exam]] = defaultdict(list)
    for record in records:
        if isinstance(exam := record.path, Exam) and record.split != "public":
            studies[found.header(exam.files[0]).study].append(exam)
    if parted := [exams for study, exams in studies.items() if study and len(exams) > 1]:
        yield (
            f"{parted[0][0].name!r} and {parted[0][1].name!r} count as two exams, but are one DICOM study "
            f"({len(parted):,} such), so a study by exam protects it less. Give them one name in a column 'exam'."
        )
