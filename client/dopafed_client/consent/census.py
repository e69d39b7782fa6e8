"""Who a dataset's patients are: whether its ids are sound, and which other datasets have the same ones.

A census is taken when a dataset is added, and again before each approval, since the data may have changed. It reads
every id in the dataset and nothing of a study, so the server has no say in its outcome.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import Field

from dopafed_client.boundary.entries import Dataset, IdsAccepted, OtherNumbering, Overlap
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import keyed_hash, pseudonym
from dopafed_client.consent.charges import record_conversions, record_rules
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.register import read_register
from dopafed_common.data.identity import Doubt, doubts_about, normalised, refusal
from dopafed_common.data.per import PER
from dopafed_common.data.records import Listing
from dopafed_common.errors import UserError
from dopafed_common.privacy.integers import MOST_PATIENTS
from dopafed_common.schema import Document
from dopafed_common.storage import write_whole

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overruling:
    """The operator's reasons for going on."""

    ids: str | None = None
    """Why the ids are sound, in spite of the identity check."""
    numberings: Mapping[str, str] = field(default_factory=dict)
    """By the name of another dataset, why the same id means another person there."""


NO_OVERRULING = Overruling()


class PatientHashes(Document):
    """A dataset's last census. Without it, the patients who have been in a study are known from the file lists."""

    format: Literal[1] = 1
    patients: list[str] = Field(default=[])
    accepted: list[str] = Field(default=[])
    """The doubts that the operator has overruled."""


def take_census(
    home: NodeHome, ledger: Ledger, dataset: Dataset, listing: Listing, overruling: Overruling = NO_OVERRULING
) -> None:
    """Record what has changed, or raise if the operator must act first. A new dataset is recorded too."""
    name, caps, key = dataset.name, ledger.caps(), home.patient_key()
    is_new, ids = name not in caps.datasets, {owner.patient for owner in listing.owners}
    images = len(listing.records if PER[listing.per].has_several_views else listing.every_file)
    if (len(ids) if dataset.unit == "patient" else images) > MOST_PATIENTS:
        raise UserError(f"A dataset can have at most {MOST_PATIENTS:,} {dataset.unit}s, and {name!r} has more.")

    before = PatientHashes() if is_new else _stored(home, name)
    found = doubts_about(listing.owners)
    accepted = set(before.accepted)
    doubts = [doubt for doubt in found if _doubt_hash(key, doubt) not in accepted]
    if doubts and overruling.ids is None:
        same = "" if is_new else " They are new since the ids were last checked, and would stop any study alike."
        raise refusal(doubts, listing.source, same)
    decisions = _decisions(name, overruling, found, doubts, caps.datasets)

    patients = _patient_hashes(key, ids) - read_register(home, ledger.exclusions()).pseudonyms(name, caps)
    apart = caps.other_numberings[name] | set(overruling.numberings)
    others = [other for other in caps.datasets if other not in {name, *apart, *caps.overlaps[name]}]
    own = patients | _studied(home, ledger, name, key) if others else set()
    common = {
        other: len(own & {*_stored(home, other).patients, *_studied(home, ledger, other, key)})
        for other in (others if own else ())
    }
    overlaps = [other for other, count in common.items() if count]
    if is_new:
        _refuse_spent_cap(home, ledger, dataset, overlaps)
        ledger.record(dataset)
    for entry in (*decisions, *(Overlap(dataset=name, other=other) for other in overlaps)):
        ledger.record(entry)
    record_rules(ledger, caps.group(name))
    record_conversions(home, ledger, caps.group(name))
    accepted |= {_doubt_hash(key, doubt) for doubt in doubts}
    now = PatientHashes(patients=sorted(patients), accepted=sorted(accepted))
    if now != before or is_new:
        write_whole(_path(home, name), now.encoded(), private=True)

    if before.patients and now.patients != before.patients:
        added, gone = len(patients - set(before.patients)), len(set(before.patients) - patients)
        log.warning("Since %s was last checked, %d patient ids are new and %d have gone.", name, added, gone)
    for other in overlaps:
        log.warning(
            "%d patient ids of %s are in %s too, so the studies on each now count against the caps of both. %s",
            *(common[other], name, other, _way_apart(other)),
        )


def counted_patients(home: NodeHome, name: str) -> set[str]:
    """The pseudonyms that the dataset's last census found."""
    return set(_stored(home, name).patients)


def drop_from_census(home: NodeHome, name: str, excluded: set[str]) -> None:
    before = _stored(home, name)
    if len(kept := sorted(set(before.patients) - excluded)) < len(before.patients):
        write_whole(_path(home, name), before.model_copy(update={"patients": kept}).encoded(), private=True)


def _decisions(
    name: str, overruling: Overruling, found: Sequence[Doubt], new: Sequence[Doubt], datasets: Mapping[str, Dataset]
) -> list[IdsAccepted | OtherNumbering]:
    doubted = {normalised(patient) for doubt in found if doubt.kind != "placeholder" for patient in doubt.ids}
    doubted -= {normalised(patient) for doubt in found if doubt.kind == "placeholder" for patient in doubt.ids}
    for reason in (overruling.ids or "", *overruling.numberings.values()):
        if named := [word for word in re.split(r"[\s,;]+", reason) if normalised(word) in doubted]:
            raise UserError(f"The ledger must hold no patient id, so give the reason without {named[0]!r}.")
    decisions: list[IdsAccepted | OtherNumbering] = []
    if new:
        values = {"dataset": name, "doubts": dict(Counter(doubt.kind for doubt in new)), "reason": overruling.ids}
        decisions.append(IdsAccepted.checked(values, "--accept-ids"))
    for other, reason in overruling.numberings.items():
        if other == name or other not in datasets:
            raise UserError(f"--other-numbering needs the name of another dataset of this node (found {other!r}).")
        decisions.append(OtherNumbering.checked({"dataset": name, "other": other, "reason": reason}, "The numbering"))
    return decisions


def _refuse_spent_cap(home: NodeHome, ledger: Ledger, dataset: Dataset, overlaps: list[str]) -> None:
    """A cap lasts for life, and one that is spent from the start would stop the studies on the whole group."""
    caps = ledger.caps()
    group = caps.group(*overlaps)
    record_conversions(home, ledger, group, dataset)
    if min(caps.balance(dataset, group).left) <= 0:
        raise UserError(
            f"This data has patient ids in common with {overlaps[0]!r}, whose studies would leave nothing of its cap. "
            f"A new name does not renew the patients' budget. {_way_apart(overlaps[0])}"
        )


def _way_apart(other: str) -> str:
    return (
        f"If an id means different people in the two, say so with --other-numbering '{other}=REASON', "
        "at `node add` or `node approve`."
    )


def _path(home: NodeHome, name: str) -> Path:
    # Some file systems take two names that differ in case for one.
    return home.folder / "patient-hashes" / f"{name.encode().hex()}.json"


def _stored(home: NodeHome, name: str) -> PatientHashes:
    path = _path(home, name)
    return (
        PatientHashes.checked(path.read_bytes(), f"{path}, which is safe to delete,")
        if path.exists()
        else PatientHashes()
    )


def _studied(home: NodeHome, ledger: Ledger, name: str, key: bytes) -> set[str]:
    """The patients who have spent from a dataset's cap, even if they have since been taken out of it."""
    lists = {approval.files: approval for approval in ledger.caps().studies([name])}
    ids = {file.patient for approval in lists.values() for file in home.file_list(approval).files if file.patient}
    return _patient_hashes(key, ids)


def _patient_hashes(key: bytes, ids: Iterable[str]) -> set[str]:
    return {pseudonym(key, patient) for patient in ids}


def _doubt_hash(key: bytes, doubt: Doubt) -> str:
    return keyed_hash(key, "doubt", ascii((doubt.kind, doubt.ids)))
