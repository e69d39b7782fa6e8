"""Datasets of nnU-Net and of the Medical Segmentation Decathlon, which a dataset.json describes.

The scans lie in imagesTr, imagesTs and perhaps imagesVal, and each case's mask in the matching folder of labels. A case
is one file, whose fourth axis may be its channels, or the files CASE_0000, CASE_0001 and so on. The description names
the channels and the masks' values. It may also list the cases, and then they may lie anywhere in the dataset.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dopafed_common.data.files import files_under, is_volume_file
from dopafed_common.data.labels import Scans
from dopafed_common.data.labels.cases import numbered, stem_of
from dopafed_common.data.records import Mask, Row
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError

DESCRIPTION = "dataset.json"
UNLABELLED = "test images that have no mask"
FLAT_CHANNELS = "further channels of flat images, of which a model takes only the first"
_SPLITS = {"tr": "train", "ts": "test", "va": "val", "val": "val"}
_LISTS = {"training": "train", "validation": "val", "test": "test"}
_MAX_VALUE = 2**16 - 1


class _Case(NamedTuple):
    name: str
    """The path that its files have in common."""
    split: str
    files: dict[Path, int | None]
    """Each file's channel, or None for a file that has them all."""
    mask: Path | None


def scans_in(folder: Path) -> Scans | None:
    """Return the scans of the dataset in a folder, or None if it is not laid out like this."""
    if not os.path.isfile(folder / DESCRIPTION):
        return None
    entries = {name.casefold(): folder / name for name in os.listdir(folder)}
    has_folders = any(f"images{ending}" in entries for ending in _SPLITS)
    try:
        description = _Description(folder / DESCRIPTION)
    except UserError:
        if has_folders:
            raise
        return None  # Other programs have a file of this name too.
    if not (has_folders or description.lists_cases):
        return None
    scans = Scans(f"{DESCRIPTION} describes an nnU-Net or Decathlon dataset.")
    in_folders = list(_cases_in_folders(entries, description, scans))
    cases = list(_listed_cases(description, in_folders, scans)) if description.lists_cases else in_folders
    if not cases and not scans.problems:
        ending = f" with the file_ending {description.ending!r}" if description.ending else ""
        raise UserError(f"{description.path} describes a dataset, and imagesTr has no files{ending}.")
    has_splits = any(case.split == "test" and case.mask for case in cases)
    for case in cases:
        _add(case, description, scans, has_splits)
    known = {row.path for row in (*scans.rows, *scans.unlabelled)}
    if description.lists_cases:
        unlisted = (path for case in in_folders for path in case.files if path not in known)
        scans.left_out[f"images that {DESCRIPTION} does not list"] += unlisted
    scans.left_out[UNLABELLED] += [row.path for row in scans.unlabelled]
    repeated = Counter(path for case in cases for path in case.files)
    scans.problems += [f"{DESCRIPTION} lists {path} twice; keep one" for path, count in repeated.items() if count > 1]
    return scans


class _Description:
    """A dataset.json of any version. The first has `modality`, and its labels lead from values to names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.keys = json.loads(read_text(path), object_pairs_hook=self._without_repeats)
        except (ValueError, RecursionError, OSError) as error:
            raise UserError(f"{path} cannot be read as JSON: {error!s:.200}. Correct it.") from None
        if not isinstance(self.keys, dict):
            raise UserError(f"{path} should be a JSON object, with the keys 'channel_names' and 'labels'.")
        self.channels = self._channels("channel_names" if "channel_names" in self.keys else "modality")
        values: dict[str, list[int]] = defaultdict(list)
        for name, own in self._pairs("labels"):
            values["background" if own == [0] else name] += own
        self.labels = tuple((name, tuple(own)) for name, own in values.items())
        self.ending = str(self.keys.get("file_ending") or "").strip()
        # Version 2 takes no notice of the first version's lists, so any that are left may be out of date.
        lists = ["dataset"] if self.ending else ["dataset", *_LISTS]
        self.lists = {key: self.keys[key] for key in lists if isinstance(self.keys.get(key), dict | list)}
        self.lists_cases = bool(self.labels and (self.lists.get("dataset") or self.lists.get("training")))

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key.strip() in found and found[key.strip()] != value:
                raise UserError(f"{self.path} gives the key {key!r:.60} two values. Keep one.")
            found[key.strip()] = value
        return found

    def _channels(self, key: str) -> tuple[str, ...]:
        pairs = sorted(self._pairs(key), key=lambda pair: pair[1])
        if [numbers for _, numbers in pairs] != [[number] for number in range(len(pairs))]:
            raise UserError(f"In {self.path}, {key!r} should number the channels from 0, each once and without a gap.")
        # nnU-Net chooses a normalisation by the name, so several channels are often called 'CT' or 'zscore'.
        counts = Counter(name.casefold() for name, _ in pairs)
        return tuple(name if counts[name.casefold()] == 1 else f"{number:04}" for name, (number,) in pairs)

    def _pairs(self, key: str) -> Iterator[tuple[str, list[int]]]:
        """Yield each name under a key with its numbers, whichever way round they are written."""
        table = self.keys.get(key) or {}
        if not isinstance(table, dict):
            names = table if isinstance(table, list) else [table]
            table = {str(number): name for number, name in enumerate(names)}
        for left, right in table.items():
            name, value = (right, left) if isinstance(right, str) and left.isdecimal() else (left, right)
            texts = [str(one).strip() for one in (value if isinstance(value, list) else [value])]
            numbers = [int(float(text)) for text in texts if re.fullmatch(r"[0-9]{1,5}(\.0)?", text)]
            if not name.strip() or not numbers or len(numbers) < len(texts) or max(numbers) > _MAX_VALUE:
                raise UserError(
                    f"In {self.path}, {key!r} has {left!r:.60}: {right!r:.60}. It should pair a name with a whole "
                    f"number from 0 to {_MAX_VALUE:,}, or with a list of them."
                )
            yield name.strip(), numbers


def _cases_in_folders(entries: dict[str, Path], description: _Description, scans: Scans) -> Iterator[_Case]:
    def files(name: str) -> dict[Path, str]:
        """Return a folder's files, each with its path in there, less the extension."""
        folder, found = entries.get(name), {}
        for path in files_under(folder) if folder and folder.is_dir() else ():
            if path.name.casefold().endswith(description.ending.casefold()):
                found[path] = os.path.relpath(path.parent / stem_of(path), folder).casefold()
            else:
                scans.left_out[f"files that lack the file_ending {description.ending!r} of {DESCRIPTION}"].append(path)
        return found

    for ending, split in _SPLITS.items():
        labels, images = files(f"labels{ending}"), files(f"images{ending}")
        scans.left_out["masks"] += labels
        masks, keys = {key: path for path, key in labels.items()}, set(images.values())
        cases: dict[str, _Case] = {}
        for path, key in images.items():
            # Some datasets number their cases with four digits too. Such a case has a mask of its very name.
            channel, case = numbered(path), key.rpartition("_")[0]
            has_first = f"{case}_0000" in keys and f"{case}_0000" not in masks
            if (
                channel
                and key not in masks
                and (case in masks or (has_first and _is_declared(channel.name, description)))
            ):
                own = cases.setdefault(case, _Case(channel.case, split, {}, masks.get(case)))
                own.files[path] = int(channel.name)
            else:
                own = cases.setdefault(key, _Case(str(path.parent / stem_of(path)), split, {}, masks.get(key)))
                own.files[path] = None
        for own_files, what in ((labels, "mask"), (images, "image")):
            twice = [key for key, count in Counter(own_files.values()).items() if count > 1]
            scans.problems += [f"the {what} {key!r} is there in two formats; keep one" for key in twice]
        yield from cases.values()


def _is_declared(number: str, description: _Description) -> bool:
    return not description.channels or int(number) < len(description.channels)


def _listed_cases(description: _Description, in_folders: list[_Case], scans: Scans) -> Iterator[_Case]:
    """Yield the cases that the description lists. Version 1 lists a case as one file, though it has numbered ones."""
    by_name = {case.name: case for case in in_folders}
    if description.lists.get("dataset"):
        yield from (case for case in in_folders if case.split == "test")
    for key, entries in description.lists.items():
        split = _LISTS.get(key, "train")
        for name, entry in entries.items() if isinstance(entries, dict) else ((None, one) for one in entries):
            fields = entry if isinstance(entry, dict) else {"image": entry}
            written = fields.get("images") or fields.get("image")
            try:
                images = [_inside(one, description) for one in (written if isinstance(written, list) else [written])]
                first = images[0].parent / (name or stem_of(images[0]))
                case = by_name.get(str(first)) if len(images) == 1 and not images[0].exists() else None
                files = {path: number if len(images) > 1 else None for number, path in enumerate(images)}
                mask = _inside(fields["label"], description) if fields.get("label") else None
                if not mask and str(first) in by_name:
                    mask = by_name[str(first)].mask
                missing = [path for path in (*(case.files if case else files), mask) if path and not path.is_file()]
                if missing and (mask or split == "train"):
                    raise UserError(f"{missing[0]}, and there is no such file")
            except UserError as error:
                scans.problems.append(f"{DESCRIPTION} lists {error}")
                continue
            if not missing:
                yield _Case(str(first), split, case.files if case else files, mask)


def _inside(written: object, description: _Description) -> Path:
    folder = description.path.parent
    if not isinstance(written, str) or not written.strip() or "\0" in written or len(written) > 1000:
        raise UserError(f"{written!r:.60} where a file's path should be; correct it")
    path = Path(os.path.normpath(folder / written.strip().replace("\\", "/")))
    if not path.is_relative_to(folder):
        raise UserError(f"{written!r:.200}, which lies outside {folder}; put the file or a link to it in there")
    return path


def _add(case: _Case, description: _Description, scans: Scans, has_splits: bool) -> None:
    names = description.channels
    rows = scans.unlabelled if case.split != "train" and not case.mask else scans.rows
    for path, number in sorted(case.files.items()):
        channels = names
        if number is not None and names and number >= len(names):
            scans.problems.append(f"{path} is channel {number}, which {DESCRIPTION} does not name; add it there")
            continue
        if number is not None:
            channels = (names[number] if names else f"{number:04}",)
        if not is_volume_file(path):
            channels = ()  # One image has its own colours.
            if number:
                scans.left_out[FLAT_CHANNELS].append(path)
                continue
        rows.append(Row(path, "", case.split if has_splits else None, folder=case.name, channels=channels))
        scans.cases[os.path.basename(case.name)].append(path)
        if case.mask:
            scans.masks[path] = (Mask(str(case.mask), labels=description.labels),)
