"""Telling which of the ids that an operator has typed are those of the node's patients."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.catalogue.patients import read_index
from dopafed_client.catalogue.stored import read_catalogue
from dopafed_client.home.folder import NodeFolder
from dopafed_common.errors import UserError

_LIST_NUMBER = re.compile(r"\(?\d{1,4}[.):]\s+")
_LOOK_ALIKES = str.maketrans("OoIl", "0011")

IsKnown = Callable[[str], bool]


@dataclass
class Matches:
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
    candidates = []
    for part in [patient, *patient.split(), *re.split(r"[\s/+&.)]+", patient)]:
        candidates += [part, part.translate(_LOOK_ALIKES)]
    return list(dict.fromkeys(filter(is_known, candidates)))


def matches_in_words(matches: Matches) -> list[str]:
    """List every id, the unknown ones first."""
    lines = []
    if matches.unknown:
        lines.append(f"Ids that match NO patient of this node ({len(matches.unknown):,}):")
    for patient, meant in matches.unknown.items():
        lines.append(f"  {patient!r} {suggestion(meant)}".rstrip())
    lines.append(f"Ids that match a patient ({len(matches.matched):,}): {_quoted(matches.matched) or 'none'}")
    return lines


def suggestion(meant: list[str]) -> str:
    """Ask whether an unknown id was a slip for some known ones."""
    if not meant:
        return ""
    if len(meant) == 1:
        return f"(Did you mean {meant[0]!r}?)"
    return f"(Did you mean {_quoted(meant)}? Give each by itself.)"


def _quoted(ids: list[str]) -> str:
    return ", ".join(map(repr, ids))
