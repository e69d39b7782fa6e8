"""Everything that is wrong with a dataset, found in one pass."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dopafed.checking.remarks import marks_of, remarks_on_files, remarks_on_patients, some
from dopafed_common.data.decoding.pixels import CtWindow, ct_window_of
from dopafed_common.data.example_types import ANY, EXAMPLE_TYPES, IMAGE, ExampleType, Scope, example_type_named
from dopafed_common.data.examples import Series
from dopafed_common.data.identity import id_warnings
from dopafed_common.data.inspection import inspect, inspect_files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import Listing, left_out_words, list_examples
from dopafed_common.data.masks.canvas import Size
from dopafed_common.data.masks.finding import naming_masks
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Record, Source
from dopafed_common.data.text import class_key
from dopafed_common.display import Progress
from dopafed_common.errors import UserError
from dopafed_common.study.file import read_plan
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.segmentation import Segmentation
from dopafed_common.tasks.table import SINGLE_LABEL, task_of
from dopafed_common.tasks.task import Task
from dopafed_server.planning.earlier import continued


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
    """Unless the labels are classes."""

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
        asked = Scope(example_type_named(per), None if series is None else Series.checked(series, "The series"))
        plan = continued((read_plan(study) if study else Plan()).changed(declared or {}))
        task, classes = plan.task if plan.task_name else None, plan.classes or plan.task.default_classes
        if study is None:
            size = plan.image_size if plan.task.family else None
            return cls(classes, multi_label, ct_window_of(window), size, scope=asked, task=task)
        multi_label = plan.task.multi_label if multi_label is None else multi_label
        ct_window = ct_window_of(window) or plan.model.ct_window
        scope = Scope(asked.per or plan.model.example, asked.series or plan.model.series)
        return cls(classes, multi_label, ct_window, plan.image_size, plan.unit == "patient", scope, task)


@dataclass(frozen=True)
class Verdict:
    problems: list[str]
    notes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    """Those with a sound label and a readable image."""
    patients: int | None = None
    classes: dict[str, list[Record]] = field(default_factory=dict)
    task: Task = SINGLE_LABEL
    per: ExampleType = IMAGE
    left_out: dict[str, int] = field(default_factory=dict)
    mask_sizes: dict[str, list[Size]] = field(default_factory=dict)
    """Each structure's size in each of the records."""


def check_data(
    data: Path, reading: ReadOptions, demands: Demands, progress: Progress, accept_ids: bool = False
) -> Verdict:
    """With `accept_ids`, what the identity check finds is a note and no problem."""
    try:
        if demands.task:
            listing = demands.task.survey(data, reading, demands.classes, demands.scope)
        else:
            with naming_masks(data, reading, demands.scope):
                listing = list_examples(
                    data, reading, classes=demands.classes, multi_label=demands.multi_label, scope=demands.scope
                )
    except UserError as error:
        return Verdict([str(error)])
    task, per = demands.task or task_of(listing), EXAMPLE_TYPES[listing.per]
    problems, records = [*listing.problems, *_unmet(listing, demands, task)], []
    first: dict[bytes, Record] = {}
    twins: dict[bytes, list[Record]] = defaultdict(list)
    marked: dict[str, list[Source]] = defaultdict(list)
    mask_sizes: dict[str, list[Size]] = {name: [] for name in demands.classes or () if task.has_masks}
    inspected = inspect([record.path for record in listing.records], demands.ct_window, progress, per)
    for record, found in zip(listing.records, inspected, strict=True):
        if isinstance(found, ImageError):
            problems.append(str(found))
            continue
        try:
            if isinstance(task, Segmentation):
                record, sizes = task.measured(record, demands.classes or (), per)
                for name, size in sizes.items():
                    mask_sizes[name].append(size)
        except ImageError as error:
            problems.append(str(error))
            continue
        records.append(record)
        for picture in map(bytes.fromhex, found.pieces if found.files else [found.pixels]):
            if first.setdefault(picture, record) is not record:
                twins[picture].append(record)
        for mark, applies in marks_of(found).items():
            marked[mark] += [record.path] * applies
    problems += [str(found) for found in inspect_files(listing.faulty) if isinstance(found, ImageError)]
    sets = list(dict.fromkeys((first[picture], *others) for picture, others in twins.items()))
    harms, same_as = [_harm(same) for same in sets], per.wording.share_an_image
    problems += [f"{_names(same)} {same_as} the same picture, {h}" for same, h in zip(sets, harms, strict=True) if h]
    repeats = [_names(same) for same, harm in zip(sets, harms, strict=True) if not harm]
    patients = {record.patient for record in records if record.patient}
    doubts = [doubt.words for doubt in id_warnings(listing.identified, listing.header)]
    if not accept_ids:
        problems += [f"{words}, or overrule this with --accept-ids REASON" for words in doubts]
    notes = [
        *listing.notes,
        *(f"{words} `node add` stops until then." for words in listing.ambiguities),
        *(f"{doubt.words}, or `node add` and `simulate` stop." for doubt in listing.unused_ids),
        *listing.cautions,
        *left_out_words(listing),
        *[f"Overruled: {words}." for words in doubts if accept_ids],
        *remarks_on_patients(listing, patients),
        *remarks_on_files(listing, marked, demands.ct_window),
        *[f"Pictures that one patient has more than once, which does no harm: {some(repeats)}."] * bool(repeats),
    ]
    classes = task.grouped(records, listing, demands.classes or ())
    left_out = {
        kind: len(paths) for kind, paths in {**listing.left_out, "other series": listing.unwanted}.items() if paths
    }
    count = len(patients) if listing.has_patients else None
    return Verdict(problems, notes, records, count, classes, task, per, left_out, mask_sizes)


def _unmet(listing: Listing, demands: Demands, task: Task) -> Iterator[str]:
    if not listing.records and not listing.problems:
        yield f"{listing.source} lists no images"
    for name in task.unknown(listing.records, demands.classes) if demands.classes else ():
        yield f"the label {name!r} is not among the study's classes; give it a meaning with --alias '{name}=CLASS'"
    if demands.needs_patients and not listing.has_patients:
        yield "the study protects by patient, and there are no ids; add a 'patient' column, or use --patient-pattern"


def _harm(same: Sequence[Record]) -> str | None:
    harms = []
    if len({frozenset(map(class_key, record.names)) for record in same if record.label}) > 1:
        harms.append(f"with conflicting labels ({some(sorted({str(record.label) for record in same}))})")
    splits = {str(record.split) for record in same}
    if len(splits) > 1:
        harms.append(f"in the splits {' and '.join(sorted(splits))}")
    if splits != {"public"} and (len(owners := {record.patient for record in same}) > 1 or owners == {None}):
        harms.append("counted apart, which protects it less" if None in owners else "under different patients")
    return f"{', '.join(harms)}; keep one" if harms else None


def _names(same: Sequence[Record]) -> str:
    return " and ".join(str(record.path) for record in same)
