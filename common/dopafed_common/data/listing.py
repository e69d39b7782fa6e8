"""A dataset's list of images, from a label file or from class folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dopafed_common.data.files import FileFinder, files_under, is_clutter
from dopafed_common.data.table import Row, read_table
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError, listed

LABEL_FILE = "labels.csv"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "public": "public",
}


@dataclass(frozen=True)
class Record:
    path: Path
    label: str
    """Empty only in the public split."""
    patient: str | None = None
    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Listing:
    source: Path
    records: list[Record]
    has_patients: bool
    has_splits: bool

    def split(self, name: str) -> list[Record]:
        """The records of one split, or all of them if the data has no splits."""
        return [record for record in self.records if record.split in (name, None)]


def read_listing(data: Path) -> Listing:
    """List the labelled images at `data`, or name every problem with them."""
    data = Path(os.path.abspath(data))
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Give a folder of class folders, or one with a {LABEL_FILE}.")
    table = label_file(data)
    listing = _from_table(table) if table else _from_folders(data)
    # Python gives the bytes of a name in another encoding as surrogates, which JSON and CSV cannot hold.
    if odd := [ascii(str(r.path)) for r in listing.records if re.search("[\ud800-\udfff]", str(r.path))]:
        raise listed("These file names are not in this system's encoding. Rename them:", odd)
    return listing


def label_file(data: Path) -> Path | None:
    if not data.is_dir():
        return data
    return next((path for path in sorted(data.iterdir()) if path.name.lower() == LABEL_FILE), None)


def read_pool(data: Path) -> list[Path]:
    """Public images: the public split of a labelled dataset, or every image in a folder. Labels are never returned."""
    if data.is_dir() and not label_file(data) and not _has_split_folders(_subfolders(data)):
        paths = files_under(data)
    else:
        paths = [record.path for record in read_listing(data).split("public")]
    if not paths:
        raise UserError(f"{data} has no public images. Where there are splits, only the split 'public' counts.")
    return paths


def classes_of(records: Iterable[Record]) -> list[str]:
    spellings: dict[str, str] = {}
    for record in records:
        spellings.setdefault(class_key(record.label), " ".join(record.label.split()))
    return [spellings[key] for key in sorted(spellings)]


def class_indices(records: Sequence[Record], classes: Sequence[str], source: Path) -> list[int]:
    """Each record's place in the study's classes, by name."""
    places = {class_key(name): place for place, name in enumerate(classes)}
    if unknown := [name for name in classes_of(records) if class_key(name) not in places]:
        raise listed(
            f"{source} has labels that are not among the study's classes ({', '.join(classes)}). "
            "Rename them, or leave those images out:",
            [repr(name) for name in unknown],
        )
    return [places[class_key(record.label)] for record in records]


def _from_table(path: Path) -> Listing:
    columns, rows = read_table(path)
    finder = FileFinder(path.parent)
    records: dict[Path, tuple[int, Record]] = {}
    problems = []
    for row in rows:
        matches = finder.matches(row.cells["file"]) if row.cells["file"] else []
        if found := _problems(row, matches):
            problems += [f"line {row.line}: {problem}" for problem in found]
            continue
        cells = row.cells
        split = _SPLITS.get(cells.get("split", "").casefold())
        record = Record(matches[0], cells["label"], cells.get("patient"), split, cells)
        first_line, _ = records.setdefault(record.path, (row.line, record))
        if first_line != row.line:
            problems.append(f"lines {first_line} and {row.line}: both are about {cells['file']!r}; keep one")
    kept = [record for _, record in records.values()]
    if problems := problems + _patients_in_two_splits(kept):
        raise listed(f"{path} has problems:", problems)
    return Listing(path, kept, "patient" in columns, "split" in columns)


def _problems(row: Row, matches: list[Path]) -> list[str]:
    name, split = row.cells["file"], row.cells.get("split")
    public = split is not None and split.casefold() == "public"
    problems = []
    if row.overflows:
        problems.append("more cells than the header has; put quotes around a cell that holds the separator")
    if not matches:
        problems.append(f"there is no file {name!r}")
    if len(matches) > 1:
        problems.append(f"{name!r} could mean {' or '.join(map(str, matches[:5]))}; give its path")
    if not row.cells["label"] and not public:
        problems.append(f"{name!r} has no label")
    if row.cells.get("patient") == "" and not public:
        problems.append(f"{name!r} has no patient, so it could not be protected by patient")
    if split is not None and split.casefold() not in _SPLITS:
        problems.append(f"the split {split!r} is none of train, val, test and public")
    return problems


def _patients_in_two_splits(records: list[Record]) -> list[str]:
    splits = defaultdict(set)
    for record in records:
        if record.patient and record.split:
            splits[record.patient].add(record.split)
    return [
        f"patient {patient!r} is in the splits {' and '.join(sorted(names))}; keep each patient in one"
        for patient, names in splits.items()
        if len(names) > 1
    ]


def _from_folders(data: Path) -> Listing:
    top = _subfolders(data)
    has_splits = _has_split_folders(top)
    records = []
    for folder, split in [(f, _SPLITS[f.name.casefold()]) for f in top] if has_splits else [(data, None)]:
        for path in files_under(folder):
            if split != "public" and path.parent == folder:
                raise UserError(
                    f"{path} has no label. Put each image in a folder named after its class, or add a {LABEL_FILE} "
                    "with the columns 'file' and 'label'."
                )
            records.append(Record(path, "" if split == "public" else path.relative_to(folder).parts[0], None, split))
    if not records:
        raise UserError(f"{data} has no images. It should hold a folder for each class, or a {LABEL_FILE}.")
    return Listing(data, records, False, has_splits)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_clutter(path.name))


def _has_split_folders(folders: list[Path]) -> bool:
    others = [folder.name for folder in folders if folder.name.casefold() not in _SPLITS]
    if others and any(_SPLITS.get(folder.name.casefold()) == "train" for folder in folders):
        raise UserError(
            f"{folders[0].parent} mixes split folders with {', '.join(map(repr, others))}. "
            "Keep only train, val, test and public there, or only class folders."
        )
    return bool(folders) and not others
