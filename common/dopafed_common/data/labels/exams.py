"""What a whole dataset shows about its exams: whether it is meant by exam, and whether its exams are sound."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from dopafed_common.data.example_types import EXAM, IMAGE, ROW, SLIDE, VOLUME, ExampleType
from dopafed_common.data.examples import Examples, LabelledRow, exam_key, exam_name, place_in_words
from dopafed_common.data.files import is_volume_file
from dopafed_common.data.identity import normalised
from dopafed_common.data.labels import FoundRows
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import Exam, Record, Row
from dopafed_common.data.slide_formats import is_slide_file
from dopafed_common.data.slide_sources import is_photograph
from dopafed_common.data.text import class_key, how_mangled, is_mangled
from dopafed_common.errors import grouped


def example_type_of(found: FoundRows, rows: Sequence[LabelledRow]) -> ExampleType:
    """Return images, unless the data cannot be meant so: it has slides or volumes, or rows that label many files."""
    if not found.layout.has_images:
        return ROW
    paths = [row.path for row, _ in rows]
    if any(map(is_slide_file, paths)):
        return SLIDE
    if not found.labels_exams and not any(map(is_volume_file, paths)):
        return IMAGE
    return VOLUME if all(is_volume_file(path) or found.header(path).is_slice for path in paths) else EXAM


class CheckedExamples(NamedTuple):
    """A dataset's examples, with what the operator should know about its exams."""

    rows: list[LabelledRow]
    """The rows that a node keeps, if they still have a label."""
    examples: Examples
    problems: Sequence[str] = ()
    cautions: Sequence[str] = ()
    notes: Sequence[str] = ()


def checked_examples(
    found: FoundRows, rows: Sequence[LabelledRow], per: ExampleType, options: ReadOptions
) -> CheckedExamples:
    """Make a whole dataset's examples, and check the ids of its exams.

    A row with a mangled id is faulty if exams have the labels. Otherwise it only loses the id, since a node keeps the
    row for later studies.
    """

    def has_mangled_id(row: Row) -> bool:
        return bool(found.layout.has_exam_column and row.exam and is_mangled(row.exam))

    if per.name == SLIDE.name:
        rows = _without_photographs(found, rows)
    mangled = [row for row, _ in rows if has_mangled_id(row)]
    flaws = [f"{place_in_words(row)} has the exam {how_mangled(str(row.exam))}" for row in mangled]
    if per.unit == "image":
        kept = [LabelledRow(replace(row, exam=None) if has_mangled_id(row) else row, label) for row, label in rows]
        examples = per.examples(kept, found.layout, found.header)
        cautions = [f"A study by exam could not use this id: {words}." for words in grouped(flaws, limit=3)]
        return CheckedExamples(kept, examples, cautions=cautions, notes=list(_notes_on_single_images(found, kept)))
    kept = [LabelledRow(row, None if has_mangled_id(row) else label) for row, label in rows]
    kept = _without_incomplete_exams(found, kept)
    problems = [*flaws, *_problems_of_exams(found, kept, options)]
    examples = per.examples(kept, found.layout, found.header)
    return CheckedExamples(kept, examples, problems, list(_cautions_on_exams(found, examples.records)))


def _without_photographs(found: FoundRows, rows: Sequence[LabelledRow]) -> list[LabelledRow]:
    """Leave out the images that an export puts beside a slide, since they can show the patient's name."""
    kind = "label and overview images of slides"
    paths = {row.path for row, _ in rows if is_photograph(row.path) and not is_slide_file(row.path)}
    if paths:
        found.left_out = {**found.left_out, kind: [*found.left_out.get(kind, ()), *sorted(paths)]}
    return [labelled for labelled in rows if labelled.row.path not in paths]


def _notes_on_single_images(found: FoundRows, rows: Sequence[LabelledRow]) -> Iterator[str]:
    """Say so if images that are read one by one belong to series or exams."""
    headers = (found.header.if_read(row.path) for row, _ in rows)
    if any(count > 3 for count in Counter(one.series for one in headers if one and one.is_slice).values()):
        yield "Each slice is an example. To learn from whole series, use --per volume."
    elif any(row.exam for row, _ in rows):
        yield "Each image is an example. To learn from whole exams, use --per exam."


def _without_incomplete_exams(found: FoundRows, rows: Sequence[LabelledRow]) -> list[LabelledRow]:
    """Mark the rows of each exam that has lost a file as faulty."""
    # Where ids come from the files, a row without a file could be any patient's.
    has_patients = found.layout.has_patients
    incomplete = {(patient, class_key(name)) for patient, name in found.incomplete if patient or not has_patients}
    return [LabelledRow(row, None if exam_key(row, found.header) in incomplete else label) for row, label in rows]


def _problems_of_exams(found: FoundRows, rows: Sequence[LabelledRow], options: ReadOptions) -> Iterator[str]:
    images = [row for row, _ in rows if not is_volume_file(row.path)]
    if options.exam_column == NONE or found.layout.has_exam_column or len(images) < 2 or not found.layout.has_images:
        return
    if not any(exam_name(row, found.header) or is_slide_file(row.path) for row in images):
        yield (
            "nothing says which images make an exam; add a column 'exam', name yours with --exam-column, or if each "
            "image is a whole exam, say so with --exam-column none"
        )


def _cautions_on_exams(found: FoundRows, records: Sequence[Record]) -> Iterator[str]:
    """Warn of a DICOM study, or of nearly equal ids, that count as several exams."""
    spellings: dict[tuple[str | None, str], str] = {}
    for record in records if found.layout.has_exam_column else ():
        name = record.path.name
        other = spellings.setdefault((record.patient, normalised(name)), name)
        if other != name:
            yield f"{other!r} and {name!r} count as two exams. If they are one, write them alike."
            break
    studies: dict[str, list[Exam]] = defaultdict(list)
    for record in records:
        if isinstance(record.path, Exam) and record.split != "public":
            studies[found.header(record.path.files[0]).study].append(record.path)
    parted = [exams for study, exams in studies.items() if study and len(exams) > 1]
    if parted:
        yield (
            f"{parted[0][0].name!r} and {parted[0][1].name!r} count as two exams, but are one DICOM study "
            f"({len(parted):,} such), so a study by exam protects it less. Give them one name in a column 'exam'."
        )
