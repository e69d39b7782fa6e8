"""Patient ids as an operator types or saves them.

A misread id leaves a patient in a study that they have withdrawn from, so nothing here guesses. `read_ids` and
`checked_ids` take lists of ids, and refuse what is ambiguous. `match_ids` tells which are the node's patients, and
points out likely slips. The `refuse_` functions keep ids out of the ledger's notes, which are there for good and go to
auditors.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.catalogue.patients import read_index, upgrade_home
from dopafed_client.catalogue.stored import read_catalogue
from dopafed_client.home.folder import NodeFolder
from dopafed_client.home.purge import locked
from dopafed_client.home.register import read_register
from dopafed_common.data.identity import normalised
from dopafed_common.data.labels.columns import bare, candidates
from dopafed_common.data.labels.sheets import Rows, read_rows
from dopafed_common.data.read_options import AS_FOUND
from dopafed_common.data.text import is_mangled
from dopafed_common.errors import UserError

log = logging.getLogger(__name__)

_Row = tuple[int, list[str]]
_LONE_HEADERS = {"id", "ids", "patients", "patientids"}
"""Further headers that name the patients, in a file with only one column."""
_LIST_NUMBER = re.compile(r"\(?\d{1,4}[.):]\s+")
_LOOK_ALIKES = str.maketrans("OoIl", "0011")

IsKnown = Callable[[str], bool]
_MAX_WORDS_IN_AN_ID = 16
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_NAMED_DAY = rf"{_DAY}(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20)\d\d"
_MONTH = (
    "(?:jan(?:uary?)?|feb(?:ruary?)?|mar(?:ch)?|märz|apr(?:il)?|ma[iy]|jun[ei]?|jul[iy]?|aug(?:ust)?|sep(?:t|tember)?"
    "|o[ck]t(?:ober)?|nov(?:ember)?|de[cz](?:ember)?)"
)
_NUMBER_FORMS = [
    rf"{_NAMED_DAY}[. -]*(?:of )?{_MONTH}(?:[., -]+{_YEAR})?",
    rf"{_MONTH}\.? {_NAMED_DAY}(?:,? {_YEAR})?",
    rf"{_MONTH}\.? {_YEAR}",
    rf"{_YEAR}[-/.]{_DAY}[-/.]{_DAY}",
    rf"{_DAY}[-/.]{_DAY}[-/.](?:{_YEAR}|\d\d)",
    rf"(?:in|since|until) {_YEAR}",
    r"[012]?\d:[0-5]\d(?::[0-5]\d)?",
    r"\d\.\d{1,2}",
]
_OTHER_NUMBERS = re.compile(rf"\b(?:{'|'.join(_NUMBER_FORMS)})\b", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"(?:[12]?\d|3[01])(?:\.0+)?")
_CALLED_A_PATIENT = re.compile(
    r"(?:#|\b(?:patients?|pat|pt|ids?|mrn|case|subject|participant)(?: no| number)?)[\s:.(-]*$"
)
_PREFIXED_NUMBER = re.compile(r"\b[^\W\d_]+(\d{3,})\b")


def read_ids(path: Path, sheet: str | None = None) -> list[str]:
    """Read a file with one id on each line, or a table with a column of patients. No line is skipped in silence."""
    if not path.is_file():
        raise UserError(f"There is no file at {path}.")
    lines = _filled(read_rows(path, lambda cells: any(map(str.strip, cells)), sheet))
    table = _filled(read_rows(path, _fitness, sheet))
    if table:
        _pass_over_title(path, [(line, cells) for line, cells in lines if line < table[0][0]])
        ids = _column(path, table[0][1], table[1:])
    else:
        ids = [_only_id(path, line, cells) for line, cells in lines]
        if ids and bare(ids[0]) in _LONE_HEADERS:
            del ids[0]
    ids = checked_ids(ids)
    if not ids:
        raise UserError(f"{path} has no patient ids. Write one on each line.")
    return ids


def checked_ids(ids: Iterable[str]) -> list[str]:
    """Return the ids, stripped and without blank ones. Raise UserError for any that looks like something else."""
    found = [patient.strip() for patient in ids if patient.strip()]
    mangled = list(filter(is_mangled, found))
    if mangled:
        raise UserError(f"{mangled[0]!r} is what a spreadsheet made of an id. Export the ids again, as text.")
    list_numbers = [patient for patient in found if re.fullmatch(r"\(?\d{1,4}[.):]", patient)]
    if list_numbers:
        raise UserError(f"{list_numbers[0]!r} looks like the number of an item in a list. Give only the ids.")
    several = [patient for patient in found if set(patient) & set(",;\t|")]
    if several:
        raise UserError(
            f"{several[0]!r} could be several ids. Give each by itself. If it is one id, write a space in place of "
            "the comma or other mark."
        )
    return found


def _filled(rows: Rows) -> list[_Row]:
    return [(line, cells) for line, cells in rows if any(map(str.strip, cells))]


def _pass_over_title(path: Path, rows: list[_Row]) -> None:
    for line, cells in rows:
        if any(re.fullmatch(r"\S*\d\S*", cell.strip()) for cell in cells):
            raise UserError(
                f"Line {line} of {path} may hold an id, and comes before the header. Keep one header, on top."
            )
        log.warning("Passed over line %d of %s, before the header: %r", line, path, " ".join(cells).strip()[:80])


def _column(path: Path, header: list[str], rows: list[_Row]) -> list[str]:
    place, *others = candidates(header, "patient", AS_FOUND)
    if others:
        raise UserError(f"In {path}, several columns could hold the patients. Keep only one of them.")
    width = max(number for number, name in enumerate(header, 1) if name.strip())
    for line, cells in rows:
        runs_on = path.suffix.lower() != ".xlsx" and any("\n" in cell for cell in cells)
        if runs_on or any(map(str.strip, cells[width:])):
            raise UserError(f"Line {line} of {path} has more cells than the header, or a quote that runs on. Fix it.")
        if not "".join(cells[place : place + 1]).strip():
            raise UserError(f"Line {line} of {path} has no id in the column {header[place]!r}. Fix it or remove it.")
    return [cells[place] for _, cells in rows if cells != header]


def _fitness(header: list[str]) -> int:
    return len(header) if candidates(header, "patient", AS_FOUND) else 0


def _only_id(path: Path, line: int, cells: list[str]) -> str:
    first, *others = filter(str.strip, cells)
    if others:
        raise UserError(
            f"{path} has several cells in line {line}. Write one id on each line, or name a column patient."
        )
    return first


@dataclass
class Matches:
    """The ids that an operator has given, sorted by whether the node knows them."""

    matched: list[str] = field(default_factory=list)
    """The ids that a dataset has or has had, without the numbers of a numbered list."""
    unknown: dict[str, list[str]] = field(default_factory=dict)
    """The other ids, each with the known ids that it may have been meant for."""

    @property
    def ids(self) -> list[str]:
        return [*self.matched, *self.unknown]


def known_pseudonyms(home: NodeFolder, ledger: Ledger, datasets: Iterable[str]) -> set[str]:
    """Return everybody who has been in some datasets. Where an index is damaged, the catalogue has the present ones."""
    known: set[str] = set()
    for name in datasets:
        try:
            known.update(read_index(home, ledger, name).members)
        except UserError:
            with suppress(UserError):
                key = home.patient_key()
                known.update(pseudonym(key, one.patient) for one in read_catalogue(home, ledger, name) if one.patient)
    return known


def match_ids(ids: Iterable[str], is_known: IsKnown) -> Matches:
    """Sort ids into known and unknown ones. A likely slip is pointed out and never corrected, since it is a guess."""
    matches = Matches()
    for given in ids:
        patient = _without_list_number(given, is_known)
        if not is_known(patient):
            matches.unknown[patient] = _possibly_meant(patient, is_known)
            continue
        # Spaces do not count in an id, so "1 2" would be taken for the patient 12.
        words = patient.split()
        if len(words) > 1 and all(map(is_known, words)):
            raise UserError(
                f"{patient!r} could be one patient or several. Give each id by itself, or one id without its spaces."
            )
        matches.matched.append(patient)
    matches.matched = list(dict.fromkeys(matches.matched))
    return matches


def _without_list_number(given: str, is_known: IsKnown) -> str:
    number = _LIST_NUMBER.match(given)
    if number is None:
        return given
    rest = given[number.end() :]
    if not is_known(given):
        return rest
    if is_known(rest):
        raise UserError(f"{given!r} could be one id, or an item of a list. Give it without the space or the number.")
    return given


def _possibly_meant(patient: str, is_known: IsKnown) -> list[str]:
    spellings = []
    for part in [patient, *patient.split(), *re.split(r"[\s/+&.)]+", patient)]:
        spellings += [part, part.translate(_LOOK_ALIKES)]
    return list(dict.fromkeys(filter(is_known, spellings)))


def matches_in_words(matches: Matches) -> list[str]:
    """List every id, the unknown ones first."""
    lines = []
    if matches.unknown:
        lines.append(f"Ids that match NO patient of this node ({len(matches.unknown):,}):")
    for patient, meant in matches.unknown.items():
        lines.append(f"  {patient!r} {suggestion(meant)}".rstrip())
    matched = ", ".join(map(repr, matches.matched)) or "none"
    return [*lines, f"Ids that match a patient ({len(matches.matched):,}): {matched}"]


def suggestion(meant: list[str]) -> str:
    """Ask whether an unknown id was a slip for some known ones."""
    if not meant:
        return ""
    if len(meant) == 1:
        return f"(Did you mean {meant[0]!r}?)"
    return f"(Did you mean {', '.join(map(repr, meant))}? Give each by itself.)"


def refuse_known_id(home: NodeFolder) -> None:
    """Raise UserError if the decision's note has the id of anybody whom the node has read or excluded."""
    note = note_of(home)
    if not note:
        return
    with home.ledger() as ledger:
        needs_upgrade = ledger.datasets().keys() - ledger.indexes().keys()
    if needs_upgrade:
        with locked(home) as ledger, suppress(UserError):
            upgrade_home(home, ledger)
    with home.ledger() as ledger:
        known = known_pseudonyms(home, ledger, ledger.datasets())
        with suppress(UserError):  # A decision that needs the register says that it is damaged.
            known.update(one.pseudonym for one in read_register(home, ledger.exclusions()).patients)
    if known:
        key = home.patient_key()
        refuse_id(note, lambda phrase: pseudonym(key, phrase) in known)


def refuse_given_id(home: NodeFolder, ids: Iterable[str]) -> None:
    """Raise UserError if the decision's note has one of the ids that the decision is about."""
    spellings = set(map(normalised, ids))
    refuse_id(note_of(home), lambda phrase: normalised(phrase) in spellings, with_small_numbers=True)


def note_of(home: NodeFolder) -> str:
    """Return the note that goes with this home's decisions, which may be empty."""
    if home.decider is None:
        return ""
    return home.decider.note or ""


def refuse_id(text: str, is_id: Callable[[str], bool], *, with_small_numbers: bool = False) -> None:
    """Raise UserError if some text for the ledger has an id."""
    for phrase in _possible_ids(text, with_small_numbers):
        if is_id(phrase):
            raise UserError(f"The ledger must hold no patient id, so word it without {phrase!r}, which is one.")


def _possible_ids(text: str, with_small_numbers: bool) -> Iterator[str]:
    """Yield each run of words that could be an id.

    Ids match without their leading zeros, so any number could be one. The numbers in a date, a time or a decimal are
    not taken for ids. Nor is a number up to 31, unless the text calls it a patient or `with_small_numbers` is set.
    """
    other_numbers = [found.span() for found in _OTHER_NUMBERS.finditer(text)]
    words = list(re.finditer(r"[^\W_]+", text))
    for place, first in enumerate(words):
        before = text[: first.start()].lower()
        for last in words[place : place + _MAX_WORDS_IN_AN_ID]:
            start, end = first.start(), last.end()
            phrase = text[start:end]
            is_part_of_number = any(
                low <= start and end <= high and len(phrase) < high - low for low, high in other_numbers
            )
            is_small = _SMALL_NUMBER.fullmatch(phrase) and not with_small_numbers
            is_called_a_patient = _CALLED_A_PATIENT.search(before) if before else phrase == text
            if not is_part_of_number and (is_called_a_patient or not is_small):
                yield phrase
    yield from _PREFIXED_NUMBER.findall(text)
