"""Which files are the channels of one case, where only their names say so.

The sequences of a scan have one path but for a word, such as T1 or FLAIR, in the file's name or as a folder's. That is
how BraTS and most sets of CT and PET are kept. nnU-Net numbers a case's channels instead, from CASE_0000. A case is
known by that common path, without an extension. Its name is no patient id, since one person may have several cases.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dopafed_common.data.files import is_volume_file
from dopafed_common.data.records import Row
from dopafed_common.data.sequences import split_sequence

_EXTENSION = re.compile(r"(\.nii\.gz|\.[a-z][a-z0-9]+)$", re.IGNORECASE)
_NUMBERED = re.compile("(?P<case>.+)_(?P<number>[0-9]{4})")
_NNUNET_FOLDER = re.compile("images(tr|ts|va|val)")
_GAPS = "_ .-"
_MAX_NUMBERED = 10
"""Files that are numbered as far as this are cases or slices, and no channels."""


class Channel(NamedTuple):
    """A file's case, and the dataset's own name for its channel."""

    case: str
    name: str


def stem_of(path: Path | str) -> str:
    """Return a file's name without its extension."""
    return _EXTENSION.sub("", os.path.basename(path))


def numbered(path: Path) -> Channel | None:
    """Return the case and the four digits of a file that is named as nnU-Net names a channel."""
    match = _NUMBERED.fullmatch(stem_of(path))
    return Channel(str(path.parent / match["case"]), match["number"]) if match else None


def by_number(paths: Iterable[Path]) -> dict[Path, Channel]:
    """Return the files that may be numbered channels: their case has a CASE_0000, and only a few others."""
    cases: dict[str, dict[Path, Channel]] = defaultdict(dict)
    for path in paths:
        channel = numbered(path)
        if channel:
            cases[channel.case][path] = channel
    found: dict[Path, Channel] = {}
    for own in cases.values():
        numbers = [int(channel.name) for channel in own.values()]
        if min(numbers) == 0 and max(numbers) < _MAX_NUMBERED:
            found |= own
    return found


def is_surely_numbered(path: Path, channel: Channel) -> bool:
    """Return whether a file's number is a channel's, where no mask can tell. In scan_0001 it is the case's own."""
    is_plausible = is_volume_file(path) or _NNUNET_FOLDER.fullmatch(path.parent.name.casefold())
    return bool(is_plausible and re.search("[0-9]", os.path.basename(channel.case)))


def further_channels(paths: Collection[Path]) -> set[Path]:
    """Return each CASE_0001 and so on that lies beside its CASE_0000."""
    return {path for path, one in by_number(paths).items() if int(one.name) and is_surely_numbered(path, one)}


def by_sequence(paths: Collection[Path], root: Path) -> dict[Path, Channel]:
    """Return the files whose paths below `root` name a sequence, and the others in the folders of their cases."""
    found = {path: channel for path in paths for channel in [_with_sequence(path, root)] if channel}
    cases = Counter(channel.case for channel in found.values())
    # Alone, the word MRI names no sequence, and such a file may hold several.
    found = {
        path: one for path, one in found.items() if cases[one.case] > 1 or not one.name.casefold().startswith("mr")
    }
    for path in paths:
        if path in found:
            continue
        folder, stem = path.parent, stem_of(path)
        rest = re.fullmatch(rf"{re.escape(folder.name)}[{_GAPS}]+([^\W\d]\w*)", stem)
        if rest and str(folder / folder.name) in cases:
            found[path] = Channel(str(folder / folder.name), rest[1])
        elif stem.isalpha() and str(folder) in cases:
            found[path] = Channel(str(folder), stem)
    return found


def _with_sequence(path: Path, root: Path) -> Channel | None:
    rest, word = split_sequence(stem_of(path))
    folders = list(path.parent.parts)
    first = len(root.parts) if path.is_relative_to(root) else len(folders) - 1
    for place in reversed(range(first, len(folders))):
        others, own = split_sequence(folders[place])
        if own and not others and word.casefold() in ("", own.casefold()):
            word = folders.pop(place)
            break
    name = re.sub(f"([{_GAPS}])[{_GAPS}]+", r"\1", rest).strip(_GAPS)
    return Channel(str(Path(*folders, name)), word) if word else None


def named(rows: Sequence[Row], channels: Mapping[Path, Channel]) -> list[Row]:
    """Give the rows the names of their channels, unless they have some."""
    return [
        replace(row, channels=(channels[row.path].name,)) if row.path in channels and not row.channels else row
        for row in rows
    ]


def joined(rows: Sequence[Row], cases: Mapping[Path, str]) -> list[Row]:
    """Make an exam of each case whose rows have none yet, if they agree and none has another's channel."""
    by_case: dict[tuple[str | None, str], list[Row]] = defaultdict(list)
    for row in rows:
        if row.path in cases and not row.exam and not row.folder:
            by_case[row.patient, cases[row.path]].append(row)
    folders: dict[Path, str] = {}
    for (_, case), own in by_case.items():
        agree = len({row.cells for row in own if any(row.cells)}) < 2 and len({row.split for row in own}) == 1
        if agree and len({row.channels for row in own}) == len(own) > 1:
            folders |= {row.path: case for row in own}
    return [replace(row, folder=folders[row.path]) if row.path in folders else row for row in rows]


def cases_by_name(rows: Sequence[Row], root: Path, *, with_numbers: bool = False) -> dict[Path, Channel]:
    """Return the rows' volumes whose names make them channels of a case."""
    volumes = [row.path for row in rows if is_volume_file(row.path)]
    channels = by_sequence(volumes, root)
    if with_numbers:
        channels |= {path: one for path, one in by_number(volumes).items() if is_surely_numbered(path, one)}
    return channels


def as_cases(rows: Sequence[Row], channels: Mapping[Path, Channel]) -> list[Row]:
    """Name the rows' channels, and join those of each case."""
    return joined(named(rows, channels), {path: channel.case for path, channel in channels.items()})
