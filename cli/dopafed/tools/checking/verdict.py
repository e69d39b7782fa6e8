"""Everything that is wrong with a dataset, found in one pass."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dopafed.tools.checking.remarks import marks_of, remarks_on_files, remarks_on_patients, some
from dopafed_common.data.classes import classes_of, unknown_classes
from dopafed_common.data.decoding.picture import CtWindow, ct_window_of
from dopafed_common.data.identity import doubts_about
from dopafed_common.data.inspection import inspect, inspect_files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import left_out_words, survey
from dopafed_common.data.per import ANY, IMAGE, PER, Per, Scope, per_named
from dopafed_common.data.reading import Reading
from dopafed_common.data.records import Listing, Record
from dopafed_common.data.series import Series
from dopafed_common.data.sources import Source
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError
from dopafed_common.progress import Progress
from dopafed_common.study.file import read_plan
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

    @classmethod
    def of(
        cls,
        study: Path | None,
        multi_label: bool | None,
        window: tuple[float, float] | None,
        per: str | None = None,
        series: dict[str, str] | None = None,
    ) -> "Demands":
        asked = Scope(per_named(per), None if series is None else Series.checked(series, "The series"))
        if study is None:
            return cls(multi_label=multi_label, ct_window=ct_window_of(window), scope=asked)
        plan = continued(read_plan(study))
        multi_label = plan.task.multi_label if multi_label is None else multi_label
        ct_window = ct_window_of(window) or plan.model.ct_window
        scope = Scope(asked.per or plan.model.example, asked.series or plan.model.series)
        return cls(plan.classes, multi_label, ct_window, plan.model.size, plan.unit == "patient", scope)


@dataclass(frozen=True)
class Verdict:
    problems: list[str]
    notes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    """Those with a sound label and a readable image."""
    patients: int | None = None
    classes: dict[str, int] = field(default_factory=dict)
    task: Task = SINGLE_LABEL
    per: Per = IMAGE
    left_out: dict[str, int] = field(default_factory=dict)


def check_data(data: Path, reading: Reading, demands: Demands, progress: Progress, accept_ids: bool = False) -> Verdict:
    """With `accept_ids`, what the identity check finds is a note and no problem."""
    try:
        listing = survey(data, reading, classes=demands.classes, multi_label=demands.multi_label, scope=demands.scope)
    except UserError as error:
        return Verdict([str(error)])
    problems, records, per = [*listing.problems, *_unmet(listing, demands)], [], PER[listing.per]
    first: dict[bytes, Record] = {}
    twins: dict[bytes, list[Record]] = defaultdict(list)
    marked: dict[str, list[Source]] = defaultdict(list)
    inspected = inspect([record.path for record in listing.records], demands.ct_window, progress, per)
    for record, found in zip(listing.records, inspected, strict=True):
        if isinstance(found, ImageError):
            problems.append(str(found))
            continue
        records.append(record)
        for picture in map(bytes.fromhex, found.pieces if found.files else [found.pixels]):
            if first.setdefault(picture, record) is not record:
                twins[picture].append(record)
        for mark, applies in marks_of(found).items():
            marked[mark] += [record.path] * applies
    problems += [str(found) for found in inspect_files(listing.faulty) if isinstance(found, ImageError)]
    sets = list(dict.fromkeys((first[picture], *others) for picture, others in twins.items()))
    harms, same_as = [_harm(same) for same in sets], "have" if per.has_several_views else "are"
    problems += [f"{_names(same)} {same_as} the same picture, {h}" for same, h in zip(sets, harms, strict=True) if h]
    repeats = [_names(same) for same, harm in zip(sets, harms, strict=True) if not harm]
    patients = {record.patient for record in records if record.patient}
    doubts = [doubt.words for doubt in doubts_about(listing.owners)]
    if not accept_ids:
        problems += [f"{words}, or overrule this with --accept-ids REASON" for words in doubts]
    notes = [
        *listing.notes,
        *listing.cautions,
        *left_out_words(listing),
        *[f"Overruled: {words}." for words in doubts if accept_ids],
        *remarks_on_patients(listing, patients),
        *remarks_on_files(listing, marked, demands.ct_window),
        *[f"Pictures that one patient has more than once, which does no harm: {some(repeats)}."] * bool(repeats),
    ]
    counts = Counter(class_key(name) for record in records for name in record.names)
    spellings = {class_key(n): n for n in [*classes_of(listing.records, listing.columns), *(demands.classes or ())]}
    classes = {name: counts[key] for key, name in spellings.items()}
    left_out = {
        kind: len(paths) for kind, paths in {**listing.left_out, "other series": listing.unwanted}.items() if paths
    }
    count = len(patients) if listing.has_patients else None
    return Verdict(problems, notes, records, count, classes, task_of(listing), per, left_out)


def _unmet(listing: Listing, demands: Demands) -> Iterator[str]:
    if not listing.records and not listing.problems:
        yield f"{listing.source} lists no images"
    for name in unknown_classes(listing.records, demands.classes) if demands.classes else ():
        yield f"the label {name!r} is not among the study's classes; give it a meaning with --alias '{name}=CLASS'"
    if demands.needs_patients and not listing.has_patients:
        yield "the study protects by patient, and there are no ids; add a 'patient' column, or use --patient-pattern"


def _harm(same: Sequence[Record]) -> str | None:
    harms = []
    if len({frozenset(map(class_key, record.names)) for record in same if record.label}) > 1:
        harms.append(f"with conflicting labels ({some(sorted({str(record.label) for record in same}))})")
    if len(splits := {str(record.split) for record in same}) > 1:
        harms.append(f"in the splits {' and '.join(sorted(splits))}")
    if splits != {"public"} and (len(owners := {record.patient for record in same}) > 1 or owners == {None}):
        harms.append("counted apart, which protects it less" if None in owners else "under different patients")
    return f"{', '.join(harms)}; keep one" if harms else None


def _names(same: Sequence[Record]) -> str:
    return " and ".join(str(record.path) for record in same)
