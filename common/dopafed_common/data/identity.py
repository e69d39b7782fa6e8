"""The identity check: signs that a dataset's ids do not each mean one person.

A guarantee by patient bounds what one id's images can do. A person whose images lie under two ids, of which one may be
a placeholder that they share with others, is protected less than the stated ε says.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dopafed_common.data.headers import NOT_DICOM, Header
from dopafed_common.data.records import Row
from dopafed_common.errors import UserError, listed

Kind = Literal[
    "placeholder", "birth_dates", "sexes", "study", "header_id", "near_equal", "unused", "same_image", "one_person"
]
KINDS: dict[Kind, str] = {
    "placeholder": "ids that look like placeholders",
    "birth_dates": "ids with several birth dates",
    "sexes": "ids with several sexes",
    "study": "DICOM studies with several ids",
    "header_id": "DICOM PatientIDs with several ids",
    "near_equal": "sets of near-equal ids",
    "unused": "unused columns, paths or DICOM fields that look like ids",
    "same_image": "images that several ids or exams have in common",
    "one_person": "sets of ids whose images were once under one id",
}
_WORDS = (
    "anon|anonym|anonyme|anonymous|anonymi[sz]ed|anonymisiert|deidentified|deid|removed|redacted|deleted|hidden|masked|"
    "withheld|unknown|unk|missing|empty|blank|none|null|nil|no|not|na|available|applicable|specified|unspecified|"
    "undefined|unassigned|patient|id|name|test|dummy|default|placeholder|tbd"
)
# It is matched against a normalised id, in which 000000 is 0, and *** is empty.
_PLACEHOLDER = re.compile(f"({_WORDS}){{0,4}}|x{{2,}}|0|0(-0){{2,}}|9{{4,}}|123456(7(8(90?)?)?)?")
_SHOWN = 3


@dataclass(frozen=True)
class IdWarning:
    """One sign that `ids` are not one for each person. `words` gives the cause and the fix."""

    kind: Kind
    ids: tuple[str, ...]
    words: str


def normalised(patient: str) -> str:
    """Return what the spellings of one id share, whatever their case, spaces, punctuation, zeros and Unicode form."""
    text = "".join(unicodedata.normalize("NFKC", patient).casefold().split())
    if not text.isascii():
        text = "".join(str(unicodedata.decimal(c, c)) for c in text if unicodedata.category(c) != "Cf")
    text = re.sub(r"(?<=[0-9])[.,]0+$", "", text)
    # Punctuation counts only between digits, where it tells 1-11 from 11-1.
    text = re.sub(r"(?<![0-9])-|-(?![0-9])", "", re.sub(r"[\W_]+", "-", text))
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", text)


def is_placeholder(text: str) -> bool:
    """Return whether an id looks like a placeholder, such as "anonymous" or 000000."""
    return bool(_PLACEHOLDER.fullmatch(normalised(text))) or text == "-1"


def id_warnings(rows: Sequence[Row], header_of: Callable[[Path], Header]) -> list[IdWarning]:
    """Return the signs that the rows' ids do not each mean one person. Every row must have an id."""
    images = Counter(str(row.patient) for row in rows)
    warnings, spellings = [], defaultdict(list)
    for patient in sorted(images):
        if is_placeholder(patient):
            what = "number" if re.search("[0-9]", patient) else "id"
            fix = f"unless it is one person's {what}, give its images ({images[patient]:,}) their real ids"
            warnings.append(IdWarning("placeholder", (patient,), f"the id {patient!r} looks like a placeholder; {fix}"))
        else:
            spellings[normalised(patient)].append(patient)
    for ids in spellings.values():
        if len(ids) > 1:
            words = f"the ids {_some(ids)} count as different patients; if they are one person, write them alike"
            warnings.append(IdWarning("near_equal", tuple(ids), words))
    return [*warnings, *_in_headers(rows, header_of)]


def images_in_common(images: Iterable[tuple[str, str, Path]], *, are_ids: bool = True) -> list[IdWarning]:
    """Find the images that several owners have. Each of `images` is a hash of its content, its owner and its file."""
    first: dict[str, tuple[str, Path]] = {}
    shared: dict[str, dict[str, Path]] = defaultdict(dict)
    for content, owner, path in images:
        other, twin = first.setdefault(content, (owner, path))
        if other != owner:
            shared[content] |= {other: twin, owner: path}
    # A scan that is there twice has hundreds of slices in common, and gets one warning.
    by_owners = {tuple(sorted(files)): files for files in shared.values()}
    warnings = []
    for names, files in by_owners.items():
        whose = f"the ids {_some(names)}" if are_ids else f"{len(names)} exams"
        words = f"{whose} have the same image, in {_some(sorted(path.name for path in files.values()))}; keep one"
        warnings.append(IdWarning("same_image", names, words))
    return warnings


def refusal(warnings: Sequence[IdWarning], what: object, way_on: str = "") -> UserError:
    """Return the error that lists the warnings about the dataset `what`. `way_on` is further advice."""
    return listed(
        f"The ids of {what} may not each mean one person, and then the stated ε would be false. Fix them. Or, if you "
        f"know that they are sound, say why with --accept-ids REASON, which the ledger records.{way_on}",
        [warning.words for warning in warnings],
    )


def _in_headers(rows: Sequence[Row], header_of: Callable[[Path], Header]) -> Iterator[IdWarning]:
    """Yield the conflicts between ids and DICOM headers. The messages name files, so that no birth date is printed."""
    # Each maps what should have one value to a file for each value that it has.
    births, sexes, studies, header_ids = (defaultdict[str, dict[str, str]](dict) for _ in range(4))
    for row in rows:
        header = header_of(row.path)
        if header is NOT_DICOM:
            continue
        patient, name = str(row.patient), row.path.name
        if header.birth_date:
            births[patient].setdefault(header.birth_date, name)
        if header.sex:
            sexes[patient].setdefault(header.sex, name)
        if header.study:
            studies[header.study].setdefault(patient, name)
        header_ids[header.patient].setdefault(patient, name)
    yield from _several_values("birth_dates", births)
    yield from _several_values("sexes", sexes)
    fix = "a study is of one person, so give its images one id"
    yield from _several_ids("study", studies.values(), "share a StudyInstanceUID", fix)
    real = [files for written, files in header_ids.items() if not is_placeholder(written)]
    if len(real) > 1:  # An export that gives all its files one PatientID has replaced the real ones.
        fix = "give one person one id, as --patient-field PatientID does"
        yield from _several_ids("header_id", real, "have one DICOM PatientID", fix)


def _several_values(kind: Kind, by_patient: dict[str, dict[str, str]]) -> Iterator[IdWarning]:
    for patient, files in by_patient.items():
        if len(files) > 1:
            words = f"the id {patient!r} has several {kind.replace('_', ' ')}, in {_some([*files.values()])}"
            yield IdWarning(kind, (patient,), f"{words}; give each person an id of their own")


def _several_ids(kind: Kind, groups: Iterable[dict[str, str]], cause: str, fix: str) -> Iterator[IdWarning]:
    for files in groups:
        ids = tuple(sorted(files))
        if len(ids) > 1:
            yield IdWarning(kind, ids, f"the ids {_some(ids)} {cause}, in {_some([files[one] for one in ids])}; {fix}")


def _some(names: Sequence[str]) -> str:
    shown = [repr(name) for name in names[:_SHOWN]]
    if len(names) > _SHOWN:
        shown.append(f"{len(names) - _SHOWN:,} more")
    return " and ".join(shown)
