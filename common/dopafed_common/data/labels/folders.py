"""Class folders, which may lie inside split folders."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_common.data.files import TABLES, is_clutter, is_volume_file, walk
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels.entry import Cells, Entries, Entry
from dopafed_common.data.labels.meanings import Meanings
from dopafed_common.data.labels.strays import Sieve
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.links import refuse_loop
from dopafed_common.data.reading import AS_FOUND, NONE, Reading
from dopafed_common.data.records import SPLITS
from dopafed_common.errors import UserError

_HOLDER = "(images?|imgs?|set|data|dicoms?|scans?|volumes?|files|pngs?|jpe?gs?|nifti)"
_NO_CLASS = {
    "a split": re.compile(rf"({'|'.join(SPLITS)})([ _-]?({_HOLDER}|[0-9]+))+|images(tr|ts)"),
    "a patient": re.compile("(patient|pat|pt|subject|subj|sub|case|person)[ _-]?[0-9]+"),
    "a place for images": re.compile(rf"{_HOLDER}([ _-]?[0-9]+)?"),
}
_BODY_PART = re.compile(
    "((xr|ct|mr|us)[ _-]?)?(head|brain|neck|chest|thorax|abdomen|pelvis|spine|shoulder|humerus|elbow|forearm|wrist|"
    "hand|finger|hip|leg|knee|ankle|foot|breast)"
)
_IF_CLASSES = "If the folders are the classes, say so with --label-column none."
_MOST_TABLES, _MANY_CLASSES = 5, 50


def from_folders(data: Path, reading: Reading) -> Entries:
    has_splits, headers = has_split_folders(data), Headers()
    tables = sorted(path.name for path in data.iterdir() if path.suffix.lower() in TABLES and not is_clutter(path.name))
    hint = f"If the labels are in {' or '.join(tables)}, give that file's path." if tables else ""
    entries, loose, sieve = [], [], Sieve(data, headers)
    for folder, split in [(f, SPLITS[f.name.casefold()]) for f in _subfolders(data)] if has_splits else [(data, None)]:
        start = len(os.path.join(folder, ""))
        for path in sieve.examples(walk(folder)):
            name, *inside = str(path)[start:].split(os.sep)
            if inside or split == "public":
                below = [name, *inside][: 1 if split == "public" else 2]
                exam = folder.joinpath(*below).relative_to(data).as_posix() if len(inside) >= len(below) else None
                entries.append(Entry(path, "" if split == "public" else name, split, folder=exam))
            else:
                refuse_loop(path)
                loose.append(path)
    fix = hint or "Put each image in a folder named after its class, or add a labels.csv with 'file' and 'label'."
    if not entries:
        others = "".join(
            f" It has {kind} ({len(paths):,}), which are left out." for kind, paths in sieve.left_out.items()
        )
        raise UserError(f"{loose[0]} has no label. {fix}" if loose else f"{data} has no images.{others} {fix}")
    found = Entries(
        data,
        entries,
        has_splits,
        [f"{path} has no label. {fix}" for path in loose],
        ["Labels are the folders' names."],
        left_out=sieve.left_out,
        header=headers,
    )
    if reading.label_column == NONE:
        return found
    if doubt := next(itertools.chain(_contradicted(data, tables, entries), _no_classes(entries, headers)), ""):
        own = hint or "Add a labels.csv whose rows name the images, or their folders."
        return replace(found, doubt=f"In {data}, {doubt}. {own} {_IF_CLASSES}")
    return replace(found, cautions=[*_cautions({str(entry.cells) for entry in entries} - {""}), *[hint] * bool(hint)])


def without_labels(paths: Sequence[Path]) -> Entries:
    """Files, and all that is in folders, as public images."""
    headers, entries = Headers(), {}
    left_out: dict[str, list[Path]] = defaultdict(list)
    for given in paths:
        sieve, root = Sieve(given, headers), given.parent
        for path in sieve.examples(walk(given)) if given.is_dir() else [given]:
            entries[path] = Entry(path, "", "public", folder=None if is_volume_file(path) else str(path.parent))
        for kind, found in sieve.left_out.items():
            left_out[kind] += found
    return Entries(
        paths[0] if len(paths) == 1 else root, [*entries.values()], True, [], left_out=left_out, header=headers
    )


def _contradicted(data: Path, tables: Sequence[str], entries: Sequence[Entry]) -> Iterator[str]:
    """A table that only says again what the folders say does no harm."""
    folders = {entry.path: entry.cells for entry in entries if entry.cells} if tables else {}
    for name in tables[:_MOST_TABLES]:
        labels: dict[Cells, set[Cells]] = defaultdict(set)
        try:
            rows = from_table(data / name, AS_FOUND, Meanings({}, None, None)).entries
        except UserError:
            continue
        for row in rows:
            if row.path in folders and row.cells:
                labels[folders[row.path]].add(row.cells)
        if mixed := [folder for folder, own in labels.items() if len(own) > 1]:
            yield f"{name} gives several labels to the images in the folder {mixed[0]!r}, so that may be no class"


def _no_classes(entries: Sequence[Entry], headers: Headers) -> Iterator[str]:
    for name, path in {str(entry.cells): entry.path for entry in entries if entry.cells}.items():
        kinds = [kind for kind, pattern in _NO_CLASS.items() if pattern.fullmatch(name.casefold())]
        if kinds := kinds + ["a patient"] * (len(name) > 1 and headers(path).patient == name):
            yield f"the folder {name!r} looks like {kinds[0]}, and not like a class"


def _cautions(names: set[str]) -> Iterator[str]:
    if names and all(_BODY_PART.fullmatch(name.casefold()) for name in names):
        yield f"The folders, such as {min(names)!r}, are body parts. If they are not the classes, add a labels.csv."
    elif len(names) > _MANY_CLASSES:
        yield f"Each of {len(names):,} folders is read as a class. If they are patients or exams, add a labels.csv."


def has_split_folders(data: Path) -> bool:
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
