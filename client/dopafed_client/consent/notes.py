"""Keeping patients' ids out of the notes in the ledger, which are there for good and go to auditors.

Ids match without their leading zeros, so any number in a note could be one. The numbers in a date, a time or a decimal
are not taken for ids. Nor is a number up to 31, unless the note calls it a patient or the decision is about that
patient.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress

from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.catalogue.upgrade import upgrade_home
from dopafed_client.consent.id_matching import known_pseudonyms
from dopafed_client.home.folder import NodeFolder
from dopafed_client.home.purge import locked
from dopafed_client.home.register import read_register
from dopafed_common.data.identity import normalised
from dopafed_common.errors import UserError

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


def refuse_known_id(home: NodeFolder) -> None:
    """Raise UserError if the decision's note has the id of anybody whom the node has read or excluded."""
    note = note_of(home)
    if not note:
        return
    with closing(home.ledger()) as ledger:
        needs_upgrade = ledger.datasets().keys() - ledger.indexes().keys()
    if needs_upgrade:
        with locked(home) as ledger, suppress(UserError):
            upgrade_home(home, ledger)
    with closing(home.ledger()) as ledger:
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
    if home.decider is None:
        return ""
    return home.decider.note or ""


def refuse_id(text: str, is_id: Callable[[str], bool], *, with_small_numbers: bool = False) -> None:
    """Raise UserError if some text for the ledger has an id."""
    for phrase in _possible_ids(text, with_small_numbers):
        if is_id(phrase):
            raise UserError(f"The ledger must hold no patient id, so word it without {phrase!r}, which is one.")


def _possible_ids(text: str, with_small_numbers: bool) -> Iterator[str]:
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
