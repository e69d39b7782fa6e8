"""The ledger's entries in words, but for its rounds and its conversions."""

from collections.abc import Iterable
from typing import NamedTuple

from dopafed_client.boundary.chain import Link
from dopafed_client.boundary.entries import (
    Approval,
    CapRule,
    Closing,
    Dataset,
    Decision,
    Decline,
    Distrust,
    Entry,
    Exclusion,
    ExclusionsConfirmed,
    IdsAccepted,
    Lost,
    Move,
    OtherNumbering,
    Policy,
    Recovered,
    Restored,
    Retired,
    Spent,
    Trust,
    Version,
)
from dopafed_client.consent.allowance import RULES_IN_WORDS
from dopafed_common.data.identity import KINDS

HEADER = ("Time", "Decision", "By", "Note")


class Told(NamedTuple):
    time: str
    what: str
    who: str
    note: str


def study_label(name: str, digest: str) -> str:
    """Two studies can have one name."""
    return f"{name} ({digest[:12]})"


def decisions(entries: Iterable[tuple[Link, Entry]]) -> list[Told]:
    told, studies = [], {}
    for link, entry in entries:
        if isinstance(entry, Approval | Decline):
            studies[entry.digest] = study_label(entry.study, entry.digest)
        words = _in_words(entry, studies)
        if words:
            decider = entry.decided if isinstance(entry, Decision) else None
            who = f"{decider.by} ({decider.login})" if decider else ""
            told.append(Told(link.time, words, who, (decider and decider.note) or ""))
    return told


def overruling_in_words(entry: IdsAccepted | OtherNumbering) -> str:
    if isinstance(entry, OtherNumbering):
        return f"Recorded that {entry.dataset} and {entry.other} number their patients differently: {entry.reason}"
    doubts = ", ".join(f"{KINDS[kind]}: {count:,}" for kind, count in entry.doubts.items())
    return f"Overruled the identity check of {entry.dataset} ({doubts}): {entry.reason}"


def _in_words(entry: Entry, studies: dict[str, str]) -> str | None:
    match entry:
        case Dataset():
            return f"Added {entry.name}, with a cap of ε = {entry.epsilon_cap:g} and δ = {entry.delta_cap:g}."
        case CapRule():
            return f"Charged the cap of {entry.dataset} from now on by {RULES_IN_WORDS[entry.rule]}."
        case Approval():
            return f"Approved {studies[entry.digest]} on {entry.dataset}."
        case Decline():
            return f"Declined {studies[entry.digest]}."
        case Exclusion():
            again = ", which were all entered again after their register was lost" * entry.anew
            return f"Excluded {entry.patients:,} patient id{'s' * (entry.patients != 1)}{again}."
        case Move():
            return f"Moved {entry.dataset} to {entry.path}."
        case Closing(reason="withdrawn"):
            return f"Withdrew from {studies.get(entry.digest)}."
        case Closing():
            return f"Closed {studies.get(entry.digest)} as {entry.reason}."
        case Policy():
            ids = "required" if entry.patient_ids else "optional"
            stated = f" A study must state: {', '.join(entry.stated)}." * bool(entry.stated)
            least = f"{entry.min_hospitals} hospitals and {entry.min_colluders} colluders"
            return f"Set the policy to at least {least}, with patient ids {ids}.{stated}"
        case Restored():
            how = (
                "Found that the home is an older copy"
                if entry.forgotten
                else "Marked the node as restored from a backup"
            )
            return f"{how}, which closed all open studies and ended all trust."
        case ExclusionsConfirmed():
            return "Confirmed that everybody who should be excluded is."
        case Recovered():
            return f"Took back {len(entry.studies):,} of the studies on {entry.dataset} from a filed export."
        case Trust():
            cards = (f"{card.hospital} ({card.fingerprint}, from {card.source})" for card in entry.cards)
            return f"Trusted {', '.join(cards)}."
        case Distrust():
            return f"Stopped trusting {entry.hospital}."
        case Spent():
            return f"Entered that {entry.dataset} has spent ε = {entry.epsilon:g} and δ = {entry.delta:g}."
        case IdsAccepted() | OtherNumbering():
            return overruling_in_words(entry)
        case Version():
            changes = f"{entry.added:,} added, {entry.changed:,} changed and {entry.gone:,} gone"
            return f"Read {entry.dataset} into version {entry.number} of its catalogue: {changes}."
        case Lost():
            return f"Charged {len(entry.studies)} of the studies on {entry.dataset} to all who may have been in them."
        case Retired():
            return entry.words
    return None
