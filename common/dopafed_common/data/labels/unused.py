"""What looks like a patient id, a split or a file and is not used. Each is named with the option that uses it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from dopafed_common.data.headers import PATIENT_FIELDS
from dopafed_common.data.labels.columns import bare
from dopafed_common.data.labels.entry import Entries
from dopafed_common.data.labels.roles import Roles
from dopafed_common.data.labels.strays import is_mask, kind_by_name
from dopafed_common.data.reading import NONE, Reading
from dopafed_common.data.records import SPLITS, Owner

SAMPLE = 2000
"""So many rows or files are looked at."""
_PERSON = "(patient|patienten|paciente|subject|subj|participant|person|individual|proband|donor|case|lesion|animal|nhs)"
_ID = "(ids?|code|key|no|nr|num|number|nummer|uid|hash|identifier|name)"
_ID_COLUMN = re.compile(f".*{_PERSON}{_ID}|(pat|pt|sub){_ID}|(id)?{_PERSON}|.*(mrn|pseudonym)|e?id|empi|pid")
_SPLIT_COLUMN = re.compile("(is|in|for|use)?(train|training|test|testing|val|holdout|heldout)(set|flag)?|k?fold")
_IMAGE_NAME = re.compile(r".+\.(png|jpe?g|tiff?|bmp|webp|dcm|dicom|nii|nii\.gz)", re.IGNORECASE)
_ID_IN_PATH = re.compile(r"(?:^|[/_ -])((?:patient|pat|pt|subject|subj|sub|case|person|p)[_ -]?)[0-9]+", re.IGNORECASE)
_NUMBER_FIRST = "^([0-9]+)[_-]"


def unused_columns(roles: Roles, rows: Sequence[Sequence[str]], reading: Reading) -> Iterator[str]:
    for place in roles.unused if rows else ():
        name, cells = roles.header[place], [row[place] for row in rows]
        if reading.patient_column != NONE and _ID_COLUMN.fullmatch(bare(name)) and _joins_rows(roles, place, rows):
            yield _unused_id(f"The column {name!r}", f"--patient-column {name!r}")
        if "split" not in roles.places and reading.split_column != NONE:
            if 2 * sum(cell.casefold() in SPLITS for cell in cells) > len(cells):
                yield f"The column {name!r} holds splits, and is not used. Use it with --split-column {name!r}."
            elif _SPLIT_COLUMN.fullmatch(bare(name)):
                yield f"The column {name!r} may hold splits, and is unused. Call it 'split', with train and test in it."
        if not is_mask(name, "") and any(_IMAGE_NAME.fullmatch(cell) and not is_mask(cell, "") for cell in cells):
            names = ",".join(roles.header[one] for one in (*roles.files, place))
            yield f"The column {name!r} names images too, which are not used. Add them with --file-column {names!r}."


def _joins_rows(roles: Roles, place: int, rows: Sequence[Sequence[str]]) -> bool:
    """Whether the column could matter: no other names the patients, or it puts several of them together."""
    ids = defaultdict(set)
    for number, row in enumerate(rows):
        ids[row[place]].add(row[roles.places["patient"]] if "patient" in roles.places else number)
    is_first = "patient" not in roles.places and bare(roles.header[place]) != "id"
    return is_first or any(len(own) > 1 for cell, own in ids.items() if len(cell) > 1)


def unused_in_files(found: Entries, owners: Sequence[Owner] | None, reading: Reading) -> Iterator[str]:
    """`owners` are None if the data has no ids."""
    entries = found.entries[:: len(found.entries) // SAMPLE + 1]
    names = [os.path.relpath(entry.path, found.root).replace(os.sep, "/") for entry in entries]
    kinds = ((entry, kind_by_name(entry.path, found.root) or found.header(entry.path).no_example) for entry in entries)
    for kind, entry in {kind: entry for entry, kind in kinds if kind}.items() if found.source.is_file() else ():
        yield f"Line {entry.line} names {entry.path.name!r}, so it is used, though it looks like one of the {kind}."
    if not found.has_splits and reading.split_column != NONE and found.source.is_file():
        folders = {SPLITS[part] for name in names for part in name.casefold().split("/")[:-1] if part in SPLITS}
        if len(folders) > 1:
            yield f"The folders {' and '.join(sorted(folders))} are not used as splits. Add a column 'split' to say so."
    if reading.patient_column == NONE or len({owner.patient for owner in owners or ()}) > 1:
        return
    first = [entry.path for entry in found.entries[:SAMPLE]]
    if not owners and (pattern := _pattern(names, [path.name for path in first])):
        yield _unused_id("A part of the files' paths", f"--patient-pattern '{pattern}'")
    for keyword, field in PATIENT_FIELDS.items():
        if len({getattr(found.header.if_read(entry.path), field, "") for entry in entries} - {""}) > 1:
            yield _unused_id(f"DICOM's {keyword}", f"--patient-field {keyword}")


def _unused_id(what: str, option: str) -> str:
    return f"{what} looks like a patient id, and is not used. This decides who is protected. Use it with {option}"


def _pattern(paths: Sequence[str], first_names: Sequence[str]) -> str | None:
    words = Counter(match[1] for path in paths if (match := _ID_IN_PATH.search(path)))
    if 4 * words.total() > len(paths):
        return f"(?:^|[/_ -])({words.most_common(1)[0][0]}[0-9]+)"
    numbers = Counter(match[1] for name in first_names if (match := re.match(_NUMBER_FIRST, name)))
    return _NUMBER_FIRST if 1 < len(numbers) < numbers.total() == len(first_names) < 50 * len(numbers) else None
