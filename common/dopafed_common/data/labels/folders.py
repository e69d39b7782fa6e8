"""Datasets without a label file: class folders, MedMNIST files, and images that have no labels.

Class folders may lie inside split folders, or inside a folder for each patient. Folders that look like something other
than classes are refused until the operator says what they are.
"""

import itertools
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dopafed_common.data.files import TABLES, archive_images, archive_labels, is_clutter, is_volume_file, iter_files
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels import FoundRows
from dopafed_common.data.labels.cases import as_cases, cases_by_name
from dopafed_common.data.labels.patients import id_in_path
from dopafed_common.data.labels.references import ExampleFilter
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.limits import MAX_COLUMNS
from dopafed_common.data.links import refuse_loop
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import AS_FOUND, NONE, ReadOptions
from dopafed_common.data.records import SPLITS, Cells, Layout, Row
from dopafed_common.data.slide_formats import is_slide_file
from dopafed_common.errors import UserError

_HOLDER = "(images?|imgs?|set|data|dicoms?|scans?|volumes?|files|pngs?|jpe?gs?|nifti)"
_NO_CLASS = {
    "a split": re.compile(rf"({'|'.join(SPLITS)})([ _-]?({_HOLDER}|[0-9]+))+|images(tr|ts)"),
    "a patient": re.compile("(patient|pat|pt|subject|subj|sub|case|person)[ _-]?[0-9]+"),
    "a place for images": re.compile(rf"{_HOLDER}([ _-]?[0-9]+)?"),
}
_LIKE_AN_ID = re.compile(r".*[0-9]{3}.*|(patient|pat|pt|subject|subj|sub|case|person|p|id)[ _-]?[0-9]+")
_INSIDE_A_PATIENT = re.compile(
    r"(st|se|ses|study|series|visit|exam|scan)[ _-]?[0-9]+|left|right|od|os|ct|mri?|pet|us|xr|t[12]\w*|flair|anat|func"
)
_BODY_PART = re.compile(
    "((xr|ct|mr|us)[ _-]?)?(head|brain|neck|chest|thorax|abdomen|pelvis|spine|shoulder|humerus|elbow|forearm|wrist|"
    "hand|finger|hip|leg|knee|ankle|foot|breast)"
)
_IF_CLASSES = "If the folders are the classes, say so with --label-column none."
_MAX_TABLES, _MANY_CLASSES = 5, 50


class _File(NamedTuple):
    path: Path
    split: str | None
    prefix: tuple[str, ...]
    """The name of its split's folder, if it has one."""
    folders: tuple[str, ...]
    """The folders below the split's, in which the file lies."""


def from_folders(data: Path, options: ReadOptions, headers: Headers) -> FoundRows:
    """Return the rows of a dataset whose folders are named after its classes."""
    has_splits, example_filter = has_split_folders(data), ExampleFilter(data, headers)
    tables = sorted(path.name for path in data.iterdir() if path.suffix.lower() in TABLES and not is_clutter(path.name))
    hint = f"If the labels are in {' or '.join(tables)}, give that file's path." if tables else ""
    files = []
    for folder in _subfolders(data) if has_splits else [data]:
        split = SPLITS[folder.name.casefold()] if has_splits else None
        prefix = (folder.name,) if has_splits else ()
        start = len(os.path.join(folder, ""))
        for path in example_filter.examples(iter_files(folder)):
            files.append(_File(path, split, prefix, tuple(str(path)[start:].split(os.sep)[:-1])))
    labelled = [file for file in files if file.split != "public"]
    are_patients, conflict = _are_patients(labelled, data, options)
    has_ids = are_patients and not (options.patient_column or options.patient_field or options.patient_pattern)

    rows, loose = [], []
    for file in files:
        depth = 0 if file.split == "public" else 1 + are_patients
        if len(file.folders) < depth:
            refuse_loop(file.path)
            loose.append(file.path)
            continue
        exam = "/".join(file.prefix + file.folders[: depth + 1]) if len(file.folders) > depth else None
        label = file.folders[depth - 1] if depth else ""
        patient = file.folders[0] if depth and has_ids else None
        rows.append(Row(file.path, label, file.split, patient, folder=exam))
    rows = as_cases(rows, cases_by_name(rows, data))
    fix = hint or "Put each image in a folder named after its class, or add a labels.csv with 'file' and 'label'."
    if not rows:
        counts = [f"{kind} ({len(paths):,})" for kind, paths in example_filter.left_out.items()]
        others = "".join(f" It has {count}, which are left out." for count in counts)
        raise UserError(f"{loose[0]} has no label. {fix}" if loose else f"{data} has no images.{others} {fix}")
    origins = {"labels": "the names of the folders inside the patients'" if are_patients else "the folders' names"}
    cautions = []
    if options.label_column != NONE:
        conflict = conflict or next(itertools.chain(_contradicted(data, tables, rows), _no_classes(rows, headers)), "")
        if conflict:
            own = hint or "Add a labels.csv whose rows name the images, or their folders."
            raise UserError(f"In {data}, {conflict}. {own} {_IF_CLASSES}")
        cautions = list(_cautions({str(row.cells) for row in rows} - {""}))
        if hint:
            cautions.append(hint)
    return FoundRows(
        data,
        rows,
        Layout(has_splits=has_splits, origins=origins | ({"splits": "the folders' names"} if has_splits else {})),
        [f"{path} has no label. {fix}" for path in loose],
        [f"Labels are {origins['labels']}."],
        patient_origin="the names of the outer folders" if has_ids else None,
        cautions=cautions,
        left_out=example_filter.left_out,
        header=headers,
    )


def _are_patients(files: Sequence[_File], data: Path, options: ReadOptions) -> tuple[bool, str]:
    """Return whether the outer folders are patients with class folders inside, or else why that is unclear.

    They are if the operator's pattern finds the patients there, or if they are all named like ids and hold the same
    subfolders. Where the signs disagree, nothing is chosen.
    """
    inner: dict[str, set[str]] = defaultdict(set)
    for file in files:
        if file.folders:
            inner[file.folders[0]].update(file.folders[1:2])
    if options.patient_pattern and any(inner.values()):
        pattern, firsts = re.compile(options.patient_pattern), {file.folders[:1]: file for file in files}
        if all(id_in_path(firsts[name,].path, pattern, data) == name for name in inner):
            return True, ""
    counts = Counter(name for names in inner.values() for name in names)
    common = sorted(name for name, count in counts.items() if count > 1)
    like_ids = [name for name in inner if _LIKE_AN_ID.fullmatch(name.casefold())]
    are_all_ids = bool(counts) and len(like_ids) == len(inner)
    if options.label_column == NONE or not (are_all_ids or len(common) > 1):
        return False, ""
    if are_all_ids and common and not any(_INSIDE_A_PATIENT.fullmatch(name.casefold()) for name in counts):
        return True, ""
    if like_ids or (len(inner) > len(counts) and min(counts.values()) * 2 > len(inner)):
        first, pattern_text = min(like_ids or inner), "^[^/]+/([^/]+)/" if files[0].prefix else "^([^/]+)/"
        return False, (
            f"folders such as {first!r} each hold subfolders, such as {min(common or counts)!r}, so they "
            f"may be patients. If they are, and the subfolders are classes, give --patient-pattern '{pattern_text}'"
        )
    return False, ""


def without_labels(paths: Sequence[Path], headers: Headers | None = None) -> FoundRows:
    """Read files, and all that is in folders, as public images."""
    headers, rows = headers or Headers(), {}
    left_out: dict[str, list[Path]] = defaultdict(list)
    for given in paths:
        example_filter, root = ExampleFilter(given, headers), given.parent
        for path in example_filter.examples(iter_files(given)) if given.is_dir() else [given]:
            is_whole = is_volume_file(path) or is_slide_file(path)
            rows[path] = Row(path, "", "public", folder=None if is_whole else str(path.parent))
        for kind, found in example_filter.left_out.items():
            left_out[kind] += found
    source = paths[0] if len(paths) == 1 else root
    return FoundRows(source, [*rows.values()], Layout(has_splits=True), [], left_out=left_out, header=headers)


def _contradicted(data: Path, tables: Sequence[str], rows: Sequence[Row]) -> Iterator[str]:
    """Yield each table that gives one folder's images several labels. One that repeats the folders does no harm."""
    folders = {row.path: row.cells for row in rows if row.cells} if tables else {}
    for name in tables[:_MAX_TABLES]:
        labels: dict[Cells, set[Cells]] = defaultdict(set)
        try:
            lines = from_table(data / name, AS_FOUND, Meanings({})).rows
        except UserError:
            continue
        for row in lines:
            if row.path in folders and row.cells:
                labels[folders[row.path]].add(row.cells)
        mixed = [folder for folder, own in labels.items() if len(own) > 1]
        if mixed:
            yield f"{name} gives several labels to the images in the folder {mixed[0]!r}, so that may be no class"


def _no_classes(rows: Sequence[Row], headers: Headers) -> Iterator[str]:
    for row in rows:
        if row.channels and row.folder in (str(row.path.parent), str(row.path.parent / str(row.cells))) and row.cells:
            yield f"the folder {row.cells!r} holds the sequences of one case, and does not look like a class"
    for name, path in {str(row.cells): row.path for row in rows if row.cells}.items():
        kinds = [kind for kind, pattern in _NO_CLASS.items() if pattern.fullmatch(name.casefold())]
        if len(name) > 1 and headers(path).patient == name:
            kinds.append("a patient")
        if kinds:
            yield f"the folder {name!r} looks like {kinds[0]}, and not like a class"


def _cautions(names: set[str]) -> Iterator[str]:
    if names and all(_BODY_PART.fullmatch(name.casefold()) for name in names):
        yield f"The folders, such as {min(names)!r}, are body parts. If they are not the classes, add a labels.csv."
    elif len(names) > _MANY_CLASSES:
        yield f"Each of {len(names):,} folders is read as a class. If they are patients or exams, add a labels.csv."


def has_split_folders(data: Path) -> bool:
    """Return whether all of a dataset's subfolders are named after splits. A mixture with 'train' is refused."""
    folders = _subfolders(data)
    others = [folder.name for folder in folders if folder.name.casefold() not in SPLITS]
    if others and any(SPLITS.get(folder.name.casefold()) == "train" for folder in folders):
        raise UserError(
            f"{data} mixes split folders with {', '.join(map(repr, others))}. "
            "Keep only train, val, test and public there, or only class folders."
        )
    return bool(folders) and not others


def _subfolders(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.iterdir() if not is_clutter(path.name))
    for path in paths:
        refuse_loop(path)
    return [path for path in paths if path.is_dir()]


def from_archive(archive: Path, headers: Headers) -> FoundRows:
    """Return the rows of a MedMNIST file. Its classes are numbers, which aliases can name."""
    found, widths = [], set()
    for name, paths in archive_images(archive).items():
        part = name.removesuffix("_images")
        split = SPLITS.get(part)
        if split is None:
            raise UserError(f"{archive} has {name}, and {part!r} is none of train, val, test and public.")
        if split == "public" or not paths:
            found += [Row(path, "", split) for path in paths]
            continue
        labels = archive_labels(archive, f"{part}_labels")
        if labels is None or labels.ndim not in (1, 2) or len(labels) != len(paths) or labels.dtype.kind not in "biufU":
            raise UserError(f"{archive} needs {part}_labels, with a row for each of the {len(paths):,} in {name}.")
        if not 0 < labels.size // len(paths) <= MAX_COLUMNS:
            raise UserError(f"{archive} needs from 1 to {MAX_COLUMNS:,} columns in {part}_labels.")
        rows = labels.reshape(len(paths), -1).astype(np.uint8 if labels.dtype.kind == "b" else labels.dtype)
        widths.add(rows.shape[1])
        for path, row in zip(paths, rows, strict=True):
            # In words, since the findings are numbers too, and an alias of one must not change the marks.
            marks = tuple({0: "no", 1: "yes"}.get(cell) or sys.intern(str(cell)) for cell in row.tolist())
            found.append(Row(path, str(row[0]) if len(row) == 1 else marks, split))
    if not found or len(widths) > 1:
        raise UserError(
            f"{archive} is not a MedMNIST file: it needs train_images and train_labels, and other splits alike."
        )
    columns = [str(number) for width in widths if width > 1 for number in range(width)]
    layout = Layout(has_splits=True, finding_columns=columns, origins={"labels": "the file's arrays"})
    return FoundRows(archive, found, layout, [], ["Labels are the numbers in the file."], header=headers)
