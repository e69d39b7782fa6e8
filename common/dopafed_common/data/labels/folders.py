"""Class folders, which may lie inside split folders."""

import os
from pathlib import Path

from dopafed_common.data.files import TABLES, is_clutter, walk
from dopafed_common.data.labels.entry import Entries, Entry
from dopafed_common.data.links import refuse_loop
from dopafed_common.data.records import SPLITS
from dopafed_common.errors import UserError


def from_folders(data: Path) -> Entries:
    has_splits = has_split_folders(data)
    tables = sorted(path.name for path in data.iterdir() if path.suffix.lower() in TABLES and not is_clutter(path.name))
    hint = f"If the labels are in {' or '.join(tables)}, give that file's path." if tables else ""
    entries, loose = [], []
    for folder, split in [(f, SPLITS[f.name.casefold()]) for f in _subfolders(data)] if has_splits else [(data, None)]:
        start = len(os.path.join(folder, ""))
        for path in walk(folder):
            name, inside, _ = path[start:].partition(os.sep)
            if inside or split == "public":
                entries.append(Entry(Path(path), "" if split == "public" else name, split))
            else:
                refuse_loop(path)
                loose.append(path)
    fix = hint or "Put each image in a folder named after its class, or add a labels.csv with 'file' and 'label'."
    if not entries:
        raise UserError(f"{loose[0]} has no label. {fix}" if loose else f"{data} has no images. {fix}")
    problems = [f"{path} has no label. {fix}" for path in loose]
    return Entries(data, entries, has_splits, problems, [f"Labels are the folders' names. {hint}".strip()])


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
