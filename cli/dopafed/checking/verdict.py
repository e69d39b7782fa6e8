"""Everything that is wrong with a dataset, found in one pass.

The dataset is listed as a node would list it, and then every file is decoded. A *problem* must be fixed before the data
is used. A *note* is about something that may be right or wrong, which only the data's owner can tell.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dopafed.simulation.declarations import (
    SEGMENTATION,
    chosen_inputs,
    declared_type,
    found_channels,
    found_structures,
    list_for_any_task,
    unused_sequences,
)
from dopafed_common.data.categories import unknown_classes
from dopafed_common.data.column_values import declared_by
from dopafed_common.data.decoding.pixels import CtWindow, ct_window_of
from dopafed_common.data.example_types import ANY, EXAMPLE_TYPES, IMAGE, ExampleType, Scope, example_type_named
from dopafed_common.data.examples import Series
from dopafed_common.data.files import is_archive, iter_files
from dopafed_common.data.identity import id_warnings
from dopafed_common.data.input_columns import Covariate, InputColumn, covariates_of
from dopafed_common.data.inspection import Inspected, inspect, inspect_files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import Listing, left_out_words
from dopafed_common.data.masks.canvas import Size
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Exam, Record, Source, channels_of, masks_of, values_of
from dopafed_common.data.text import class_key
from dopafed_common.display import Progress
from dopafed_common.errors import UserError
from dopafed_common.study.file import read_plan
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.table import SINGLE_LABEL, task_of
from dopafed_common.tasks.task import Task
from dopafed_server.planning.earlier import continued

_SHOWN, _SERIES_SHOWN, _MAX_UNLISTED = 3, 20, 10_003


@dataclass(frozen=True)
class Demands:
    """What a study asks of the data."""

    classes: Sequence[str] | None = None
    multi_label: bool | None = None
    ct_window: CtWindow | None = None
    image_size: int | None = None
    needs_patients: bool = False
    scope: Scope = ANY
    task: Task | None = None
    """It is None for classes and findings, which `multi_label` or the data tells apart."""
    is_open: bool = False
    """Whether there is no study file, so that the data may give its channels, as it does in a simulation."""
    finds_structures: bool = False
    """Whether the data may give the structures too."""
    inputs: Mapping[str, InputColumn] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        study: Path | None,
        multi_label: bool | None,
        window: tuple[float, float] | None,
        per: str | None = None,
        series: dict[str, str] | None = None,
        declared: Mapping[str, Any] | None = None,
    ) -> "Demands":
        """Return the demands of a study file, if there is one, as the command's own options change them."""
        asked = Scope(example_type_named(per), None if series is None else Series.checked(series, "The series"))
        plan, changes = read_plan(study) if study else Plan(), dict(declared or {})
        plan = continued(plan.changed(changes | {"model.inputs": chosen_inputs(plan, changes.get("model.inputs"))}))
        inputs = plan.model.inputs
        task = plan.task if plan.task_name else None
        classes = plan.classes or plan.task.labels.default_classes
        asked = replace(asked, per=declared_type(plan, per))
        if study is None:
            size = plan.image_size if plan.task.family else None
            finds_structures = not (plan.classes or plan.mask_values)
            ct_window = ct_window_of(window)
            return cls(classes, multi_label, ct_window, size, False, asked, task, True, finds_structures, inputs)
        multi_label = plan.multi_label if multi_label is None else multi_label
        ct_window = ct_window_of(window) or plan.model.ct_window
        scope = Scope(asked.per or plan.model.example, asked.series or plan.model.series)
        return cls(classes, multi_label, ct_window, plan.image_size, plan.unit == "patient", scope, task, inputs=inputs)


@dataclass(frozen=True)
class Verdict:
    """What `data check` has found."""

    problems: list[str]
    notes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    """The records with a sound label and a readable image."""
    patients: int | None = None
    classes: dict[str, list[Record]] = field(default_factory=dict)
    task: Task = SINGLE_LABEL
    per: ExampleType = IMAGE
    left_out: dict[str, int] = field(default_factory=dict)
    mask_sizes: dict[str, list[Size]] = field(default_factory=dict)
    """Each structure's size in each of the records."""
    channels: dict[str, int] = field(default_factory=dict)
    """How many of the records have each channel."""
    inputs: dict[Covariate, int] = field(default_factory=dict)
    """How many of the records have a value in each input column."""


def check_data(
    data: Path, reading: ReadOptions, demands: Demands, progress: Progress, accept_ids: bool = False
) -> Verdict:
    """Return the verdict on a dataset. With `accept_ids`, what the identity check finds is a note and no problem."""
    try:
        reading = reading.offering(demands.inputs)
        listing, demands = _listing(data, reading, demands)
        covariates = covariates_of(declared_by(listing.records, demands.inputs, reading)) if listing.records else ()
        if not demands.scope.covariates:
            listing = listing.with_values(covariates, reading)
    except UserError as error:
        return Verdict([str(error)])
    task, per = demands.task or task_of(listing), demands.scope.per or EXAMPLE_TYPES[listing.per]
    found = _Decoded(listing, demands, task, progress)
    problems = [*listing.problems, *_unmet(listing, demands, task), *found.problems]
    repeats = []
    for same in found.duplicates():
        harm = _harm(same)
        if harm:
            problems.append(f"{_names(same)} {'have' if per.unit == 'exam' else 'are'} the same image, {harm}")
        else:
            repeats.append(_names(same))
    patients = {record.patient for record in found.records if record.patient}
    notes = [
        *listing.notes,
        *(f"{words} `node add` stops until then." for words in listing.ambiguities),
        *(f"{unused.words}, or `node add` and `simulate` stop." for unused in listing.unused_ids),
        *listing.cautions,
        *left_out_words(listing),
    ]
    for warning in id_warnings(listing.identified, listing.header):
        if accept_ids:
            notes.append(f"Overruled: {warning.words}.")
        else:
            problems.append(f"{warning.words}, or overrule this with --accept-ids REASON")
    notes += _notes_on_patients(listing, patients)
    if per.has_images:
        notes += _notes_on_files(listing, found.marked, demands.ct_window)
    if task.labels.are_masks:
        classes = demands.classes or ()
        notes += task.labels.cautions(found.records, task.labels.targets(found.records, classes, data), classes)
    notes += _notes_on_layout(listing, task)
    if repeats:
        notes.append(f"Images that one patient has more than once, which does no harm: {_some(repeats)}.")
    left_out = {**listing.left_out, "other series": listing.unwanted}
    return Verdict(
        problems=problems,
        notes=notes,
        records=found.records,
        patients=len(patients) if listing.has_patients else None,
        classes=task.labels.groups(found.records, listing, demands.classes or ()),
        task=task,
        per=per,
        left_out={kind: len(paths) for kind, paths in left_out.items() if paths},
        mask_sizes=found.mask_sizes,
        channels=_channel_counts(found.records),
        inputs={
            covariate: sum(values_of(record.path)[place] is not None for record in found.records)
            for place, covariate in enumerate(covariates)
        },
    )


def _listing(data: Path, reading: ReadOptions, demands: Demands) -> tuple[Listing, Demands]:
    """List the data, and complete the demands from it as a simulation would."""
    if demands.task:
        listing = demands.task.labels.list_examples(data, reading, demands.classes, demands.scope)
    else:
        listing = list_for_any_task(
            data, reading, demands.scope, classes=demands.classes, multi_label=demands.multi_label
        )
    if demands.is_open and not (demands.scope.per and demands.scope.per.cut.channels):
        listing = listing.with_channels(found_channels(listing, reading.channel_aliases), reading.channel_aliases)
    if listing.layout.has_masks and (demands.finds_structures or not demands.task):
        plan = Plan().changed({"task": SEGMENTATION.name, **found_structures(SEGMENTATION, listing, reading)})
        demands = replace(demands, task=plan.task, classes=plan.classes)
    return listing, demands


def _channel_counts(records: Sequence[Record]) -> dict[str, int]:
    exams = [record.path for record in records if isinstance(record.path, Exam)]
    lacking = Counter(name for exam in exams for name in exam.missing_channels)
    return {name: len(exams) - lacking[name] for exam in exams[:1] for name in exam.declared}


def _notes_on_layout(listing: Listing, task: Task) -> Iterator[str]:
    """Say what the dataset itself calls its channels and its masks' values."""
    own = {row.path: row.channels for row in listing.rows}
    exams = [record.path for record in listing.records if isinstance(record.path, Exam)]
    pairs = dict.fromkeys(
        f"{name!r} is {channel}"
        for exam in exams
        for path, channels in zip(exam.files, channels_of(exam), strict=True)
        if exam.declared and len(own[path]) == len(channels)
        for name, channel in zip(own[path], channels, strict=True)
        if channel in exam.declared and name != channel
    )
    if pairs:
        yield f"Channels by the dataset's own names: {_some(list(pairs), _SERIES_SHOWN)}."
    tables = dict.fromkeys(mask.labels for exam in exams for mask in masks_of(exam))
    labels = dict.fromkeys(f"{name} {' or '.join(map(str, values))}" for table in tables for name, values in table)
    if labels:
        yield f"The dataset's labels: {_some(list(labels), _SERIES_SHOWN)}."
    yield from unused_sequences(listing)
    if listing.left_out.get("masks") and not task.labels.are_masks:
        yield "To learn to segment the masks, add --task segmentation."


class _Decoded:
    """What decoding every file of a listing shows."""

    def __init__(self, listing: Listing, demands: Demands, task: Task, progress: Progress) -> None:
        self.problems: list[str] = []
        self.records: list[Record] = []
        self.marked: dict[str, list[Source]] = defaultdict(list)
        self.mask_sizes: dict[str, list[Size]] = {name: [] for name in demands.classes or () if task.labels.are_masks}
        self._first: dict[bytes, Record] = {}
        self._repeated: dict[bytes, list[Record]] = defaultdict(list)
        per = demands.scope.per or EXAMPLE_TYPES[listing.per]
        inspected = inspect([record.path for record in listing.records], demands.ct_window, progress, per)
        for record, found in zip(listing.records, inspected, strict=True):
            if isinstance(found, ImageError):
                self.problems.append(str(found))
                continue
            try:
                self._add(*task.labels.inspect(record, demands.classes or (), per), found)
            except ImageError as error:
                self.problems.append(str(error))
        self.problems += [str(found) for found in inspect_files(listing.faulty) if isinstance(found, ImageError)]

    def _add(self, record: Record, sizes: Mapping[str, Size], found: Inspected) -> None:
        self.records.append(record)
        for name, size in sizes.items():
            self.mask_sizes[name].append(size)
        for pixels in map(bytes.fromhex, found.pieces if found.files else [found.pixels]):
            if self._first.setdefault(pixels, record) is not record:
                self._repeated[pixels].append(record)
        marks = {
            "blank": found.is_blank,
            "faint": found.is_faint,
            "frames": found.frames > 1,
            "ct": found.is_ct,
            "unused": found.unused > 0,
        }
        for mark, applies in marks.items():
            if applies:
                self.marked[mark].append(record.path)

    def duplicates(self) -> list[tuple[Record, ...]]:
        """Return each set of records that have the same image."""
        return list(dict.fromkeys((self._first[pixels], *others) for pixels, others in self._repeated.items()))


def _unmet(listing: Listing, demands: Demands, task: Task) -> Iterator[str]:
    """Yield what the study needs and the dataset lacks."""
    if not listing.records and not listing.problems:
        yield f"{listing.source} lists no images"
    if demands.classes and task.labels.are_names:
        for name in unknown_classes(listing.records, demands.classes):
            yield f"the label {name!r} is not among the study's classes; give it a meaning with --alias '{name}=CLASS'"
    if demands.needs_patients and not listing.has_patients:
        yield "the study protects by patient, and there are no ids; add a 'patient' column, or use --patient-pattern"


def _harm(same: Sequence[Record]) -> str | None:
    """Return what harm it does that these records have the same image, or None if it does none."""
    harms = []
    if len({frozenset(map(class_key, record.names)) for record in same if record.label}) > 1:
        harms.append(f"with conflicting labels ({_some(sorted({str(record.label) for record in same}))})")
    splits = {str(record.split) for record in same}
    if len(splits) > 1:
        harms.append(f"in the splits {' and '.join(sorted(splits))}")
    owners = {record.patient for record in same}
    if splits != {"public"} and (len(owners) > 1 or owners == {None}):
        harms.append("counted apart, which protects it less" if None in owners else "under different patients")
    return f"{', '.join(harms)}; keep one" if harms else None


def _names(same: Sequence[Record]) -> str:
    return " and ".join(str(record.path) for record in same)


def _some(names: Sequence[object], shown: int = _SHOWN) -> str:
    more = f", and {len(names) - shown:,} more" if len(names) > shown else ""
    return "; ".join(map(str, names[:shown])) + more


def _notes_on_patients(listing: Listing, patients: set[str]) -> Iterator[str]:
    count, unit = sum(record.patient is not None for record in listing.records), EXAMPLE_TYPES[listing.per].unit
    if not listing.has_patients:
        yield f"There are no patient ids, so a study can protect only single {unit}s."
    elif len(patients) == 1 < count:
        yield f"All {unit}s have one patient id, so they would count as one patient. Was it replaced in the export?"
    elif len(patients) == count > 1 and listing.layout.has_images:
        yield f"No patient has two {unit}s. If the export gave each {unit} a new id, only {unit}s are protected."


def _notes_on_files(listing: Listing, marked: Mapping[str, list[Source]], window: CtWindow | None) -> Iterator[str]:
    own_scale = EXAMPLE_TYPES[listing.per].wording.own_scale
    headings = {
        "blank": "Of one colour throughout",
        "faint": "Nearly black or nearly white, which a wrong window, table or bit depth can cause",
        "frames": "With several frames, of which one is used (DICOM's middle one, otherwise the first)",
        "ct": "CT in the study's window" if window else f"CT, each in its {own_scale} since no CT window is set",
        "unused": "With images that are no part of a volume, and are used only with --per exam",
    }
    for mark, heading in headings.items():
        paths = marked.get(mark)
        if paths:
            yield f"{heading}: {_some(paths)}."
    series = listing.series
    if len(series) > 1:
        kinds = [f"{name} ({count:,} files)" for name, count in sorted(series.items(), key=lambda item: -item[1])]
        yield f"DICOM series, among which --modality, --body-part and --series choose: {_some(kinds, _SERIES_SHOWN)}."
    if window and not marked.get("ct"):
        yield "The CT window changes nothing here: it applies only to DICOM files of the modality CT, and to NIfTI."
    if listing.ignored:
        yield f"Left out by an alias: {_some(listing.ignored)}."
    if listing.source.is_file() and not is_archive(listing.source):
        listed = {str(path) for path in chain(listing.every_file, listing.masks, *listing.left_out.values())}
        try:
            # A label file may lie in a home folder, which is not worth searching whole.
            unlisted = list(
                islice((path for path in iter_files(listing.source.parent) if path not in listed), _MAX_UNLISTED)
            )
        except UserError as error:
            yield str(error)
        else:
            if unlisted:
                at_least = " at least" * (len(unlisted) == _MAX_UNLISTED)
                yield f"Beside the label file but not in it, and so not used: {_some(unlisted)}{at_least}."
