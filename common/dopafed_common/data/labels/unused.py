"""What looks like a patient id, a split or a file and is not used. Each is named with the option that uses it."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from dopafed_common.data.headers import PATIENT_FIELDS
from dopafed_common.data.identity import IdWarning, is_placeholder
from dopafed_common.data.labels import FoundRows
from dopafed_common.data.labels.columns import Roles, bare
from dopafed_common.data.labels.references import is_mask, kind_by_name
from dopafed_common.data.meanings import is_missing
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import SPLITS, Row

SAMPLE = 2000
"""So many rows or files are looked at for unused splits and files. For unused ids, all are."""
_PERSON = "(patient|patienten|paciente|subject|subj|participant|person|individual|proband|donor|case|lesion|animal|nhs)"
_ID = "(ids?|code|key|no|nr|num|number|nummer|uid|hash|identifier|name)"
_ID_COLUMN = re.compile(
    f".*{_PERSON}{_ID}|(pat|pt|sub){_ID}|(id)?{_PERSON}|.*(mrn|pseudonym){_ID}?|e?id|empi|pid|ssn|"
    f"(medicalrecord|hospital|insurance|national|socialsecurity|chi)(no|nr|number)|(pseudo|anon|national)id"
)
_SPLIT_COLUMN = re.compile("(is|in|for|use)?(train|training|test|testing|val|holdout|heldout)(set|flag)?|k?fold")
_IMAGE_NAME = re.compile(r".+\.(png|jpe?g|tiff?|bmp|webp|dcm|dicom|nii|nii\.gz)", re.IGNORECASE)
_ID_IN_PATH = re.compile(r"(?:^|[/_ -])((patient|pat|pt|subject|subj|sub|case|person|p)[_ -]?)([0-9]+)", re.IGNORECASE)
# In a dataset that has ids, these words number a patient's cases or pages as often as they number people.
_WEAK_WORDS = ("case", "p")
_NUMBER_FIRST = "^([0-9]+)[_-]"
# Since 2023, BraTS ends a case's name with the number of the patient's visit.
_BEFORE_A_VISIT = "^(BraTS-[A-Za-z]+-[0-9]{5})-[0-9]{3}"


def id_columns(roles: Roles) -> list[int]:
    """Return the places of the unused columns that are named like a patient id."""
    return [place for place in roles.unused if _ID_COLUMN.fullmatch(bare(roles.header[place]))]


def unused_columns(roles: Roles, rows: Sequence[Sequence[str]], options: ReadOptions) -> Iterator[str]:
    """Warn of columns that hold splits or name images."""
    for place in roles.unused if rows else ():
        name, cells = roles.header[place], [row[place] for row in rows]
        if "split" not in roles.places and options.split_column != NONE:
            if 2 * sum(cell.casefold() in SPLITS for cell in cells) > len(cells):
                yield f"The column {name!r} holds splits, and is not used. Use it with --split-column {name!r}."
            elif _SPLIT_COLUMN.fullmatch(bare(name)):
                yield f"The column {name!r} may hold splits, and is unused. Call it 'split', with train and test in it."
        if not is_mask(name, "") and any(_IMAGE_NAME.fullmatch(cell) and not is_mask(cell, "") for cell in cells):
            names = ",".join(roles.header[one] for one in (*roles.files, place))
            yield f"The column {name!r} names images too, which are not used. Add them with --file-column {names!r}."


def unused_files_and_splits(found: FoundRows, options: ReadOptions) -> Iterator[str]:
    """Warn of what a label file's paths suggest and its columns do not say."""
    if not (found.source.is_file() and found.layout.has_images):
        return
    rows, root = found.rows[:: len(found.rows) // SAMPLE + 1], found.root
    by_kind = {kind_by_name(row.path, root) or found.header(row.path).no_example: row for row in rows}
    for kind, row in by_kind.items():
        if kind:
            yield f"Line {row.line} names {row.path.name!r}, so it is used, though it looks like one of the {kind}."
    if not found.layout.has_splits and options.split_column != NONE:
        parts = {part for name in _relative_paths(found, rows) for part in name.casefold().split("/")[:-1]}
        folders = sorted({SPLITS[part] for part in parts if part in SPLITS})
        if len(folders) > 1:
            yield f"The folders {' and '.join(folders)} are not used as splits. Add a column 'split' to say so."


def unused_ids(found: FoundRows, options: ReadOptions) -> Iterator[IdWarning]:
    """Find the columns, parts of paths and DICOM fields that look like a patient id and would change who is one.

    That is so if the data has no ids to tell patients apart, or if one value joins several of its ids.
    """
    if options.patient_column == NONE:
        return
    rows = [row for row in found.rows if row.split != "public"]
    has_ids = len({row.patient for row in rows}) > 1

    for name, cells in found.id_columns.items():
        values = [cells[row.line or 0] for row in rows]
        # A column that is called just 'id' usually numbers the rows.
        if _joins(values, rows) or (not has_ids and bare(name) != "id" and not all(map(is_missing, values))):
            yield _unused_id(f"The column {name!r}", f"--patient-column {name!r}")

    pattern = None if options.patient_pattern else _pattern_in_paths(found, rows, has_ids)
    if pattern:
        yield _unused_id("A part of the files' paths", f"--patient-pattern '{pattern}'")

    headers = [(found.header.if_read(row.path), row) for row in rows]
    dicoms = [(header, row) for header, row in headers if header]
    for keyword, field in PATIENT_FIELDS.items():
        values = [getattr(header, field) for header, _ in dicoms]
        if len(set(values) - {""}) < 2:  # An export that gives all its files one value has replaced the real ones.
            continue
        if not has_ids or (keyword == "OtherPatientIDs" and _joins(values, [row for _, row in dicoms])):
            yield _unused_id(f"DICOM's {keyword}", f"--patient-field {keyword}")


def _joins(values: Iterable[str], rows: Sequence[Row]) -> bool:
    """Return whether one value is in the rows of several patients, or without ids in several lines."""
    first: dict[str, object] = {}
    for value, row in zip(values, rows, strict=True):
        owner = row.patient or row.line or row.path
        # A single character numbers something within a patient, such as a lesion.
        if first.setdefault(value, owner) != owner and len(value) > 1 and not is_placeholder(value):
            return True
    return False


def _unused_id(what: str, option: str) -> IdWarning:
    words = f"{what} looks like a patient id, and is not used. This decides who is protected. Use it with {option}"
    return IdWarning("unused", (what,), words)


def _relative_paths(found: FoundRows, rows: Sequence[Row]) -> list[str]:
    """Return the rows' paths within the dataset. A file outside its folder is known by its name alone."""
    root = os.path.join(found.root, "")
    inside = (str(row.path) if str(row.path).startswith(root) else row.path.name for row in rows)
    return [path.removeprefix(root).replace(os.sep, "/") for path in inside]


def _pattern_in_paths(found: FoundRows, rows: Sequence[Row], has_ids: bool) -> str | None:
    matches = [_ID_IN_PATH.search(path) for path in _relative_paths(found, rows)]
    words = Counter(match[1] for match in matches if match)
    if has_ids:
        values = [match[1] + match[3] if match and match[2].lower() not in _WEAK_WORDS else "" for match in matches]
        is_id = _joins(values, rows)
    else:
        is_id = 4 * words.total() > len(rows)
    if is_id:
        return f"(?:^|[/_ -])({words.most_common(1)[0][0]}[0-9]+)"
    if has_ids:
        return None
    # A further channel repeats its case's name, and is in that case's exam already.
    rows = list({(row.channels and (row.exam or row.folder)) or row.path: row for row in rows}.values())
    visits = Counter(match[1] for match in (re.match(_BEFORE_A_VISIT, row.path.name) for row in rows) if match)
    if len(visits) < visits.total():
        return _BEFORE_A_VISIT
    names = [re.match(_NUMBER_FIRST, row.path.name) for row in rows]
    numbers = {match[1] for match in names if match}
    return _NUMBER_FIRST if all(names) and 1 < len(numbers) < len(rows) < 50 * len(numbers) else None
