"""The identity check: signs that a dataset's ids do not each mean one person.

A guarantee by patient bounds what one id's images can do. A person whose images lie under two ids, of which one may be
a placeholder that they share with others, is protected less than the stated ε says.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from dopafed_common.data.headers import read_header
from dopafed_common.data.records import Owner
from dopafed_common.errors import UserError, listed

Kind = Literal["placeholder", "birth_dates", "sexes", "study", "header_id", "near_equal"]
KINDS: dict[Kind, str] = {
    "placeholder": "ids that look like placeholders",
    "birth_dates": "ids with several birth dates",
    "sexes": "ids with several sexes",
    "study": "DICOM studies with several ids",
    "header_id": "DICOM PatientIDs with several ids",
    "near_equal": "sets of near-equal ids",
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
class Doubt:
    kind: Kind
    ids: tuple[str, ...]
    words: str


def normalised(patient: str) -> str:
    """What the spellings of one id have in common, whatever their case, spaces, punctuation, zeros and Unicode form."""
    text = "".join(unicodedata.normalize("NFKC", patient).casefold().split())
    if not text.isascii():
        text = "".join(str(unicodedata.decimal(c, c)) for c in text if unicodedata.category(c) != "Cf")
    text = re.sub(r"(?<=[0-9])[.,]0+$", "", text)
    # Punctuation counts only between digits, where it tells 1-11 from 11-1.
    text = re.sub(r"(?<![0-9])-|-(?![0-9])", "", re.sub(r"[\W_]+", "-", text))
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", text)


def doubts_about(owners: Sequence[Owner]) -> list[Doubt]:
    images = Counter(owner.patient for owner in owners)
    doubts, spellings = [], defaultdict(list)
    for patient in sorted(images):
        if _PLACEHOLDER.fullmatch(key := normalised(patient)) or patient == "-1":
            doubts.append(_placeholder(patient, images[patient]))
        else:
            spellings[key].append(patient)
    for ids in spellings.values():
        if len(ids) > 1:
            words = f"the ids {_some(ids)} count as different patients; if they are one person, write them alike"
            doubts.append(Doubt("near_equal", tuple(ids), words))
    return [*doubts, *_in_headers(owners)]


def refusal(doubts: Sequence[Doubt], what: object, way_on: str = "") -> UserError:
    return listed(
        f"The ids of {what} may not each mean one person, and then the stated ε would be false. Mend them. Or, if you "
        f"know that they are sound, say why with --accept-ids REASON, which the ledger records.{way_on}",
        [doubt.words for doubt in doubts],
    )


def _placeholder(patient: str, images: int) -> Doubt:
    unless = "it is one person's number" if re.search("[0-9]", patient) else "it is one person's id"
    words = f"the id {patient!r} looks like a placeholder; unless {unless}, give its images ({images:,}) their real ids"
    return Doubt("placeholder", (patient,), words)


def _in_headers(owners: Sequence[Owner]) -> Iterator[Doubt]:
    """The messages name files, so that no birth date is printed."""
    births: dict[str, dict[str, str]] = defaultdict(dict)
    sexes: dict[str, dict[str, str]] = defaultdict(dict)
    studies: dict[str, dict[str, str]] = defaultdict(dict)
    header_ids: dict[str, dict[str, str]] = defaultdict(dict)
    for owner in owners:
        header = read_header(owner.path) if owner.header is None else owner.header
        if (birth := re.sub("[^0-9]", "", header.birth_date)).strip("0"):
            births[owner.patient].setdefault(birth, owner.path.name)
        if (sex := header.sex[:1].upper()) in ("M", "F"):
            sexes[owner.patient].setdefault(sex, owner.path.name)
        if header.study:
            studies[header.study].setdefault(owner.patient, owner.path.name)
        if not _PLACEHOLDER.fullmatch(normalised(header.patient)):
            header_ids[header.patient].setdefault(owner.patient, owner.path.name)
    conflicts: tuple[tuple[Kind, dict[str, dict[str, str]]], ...] = (("birth_dates", births), ("sexes", sexes))
    for kind, values in conflicts:
        for patient, files in values.items():
            if len(files) > 1:
                words = f"the id {patient!r} has several {kind.replace('_', ' ')}, in {_some([*files.values()])}"
                yield Doubt(kind, (patient,), f"{words}; give each person an id of their own")
    for files in studies.values():
        if len(ids := sorted(files)) > 1:
            words = f"the ids {_some(ids)} share a StudyInstanceUID, in {_some([files[patient] for patient in ids])}"
            yield Doubt("study", tuple(ids), f"{words}; a study is of one person, so give its images one id")
    # An export that gives all its files one PatientID has replaced the real ones.
    for files in header_ids.values() if len(header_ids) > 1 else ():
        if len(ids := sorted(files)) > 1:
            words = f"the ids {_some(ids)} have one DICOM PatientID, in {_some([files[patient] for patient in ids])}"
            yield Doubt("header_id", tuple(ids), f"{words}; give one person one id, as --patient-field PatientID does")


def _some(names: Sequence[str]) -> str:
    return " and ".join(map(repr, names[:_SHOWN])) + f" and {len(names) - _SHOWN:,} more" * (len(names) > _SHOWN)
