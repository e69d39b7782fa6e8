"""Excluding patients: recording it, and purging what the home has of them.

The ledger's entry is the one step that decides. The new register and the new lists of files are written before it, and
the old ones are removed after it. A running node obeys the register from its next round.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace

from filelock import Timeout

from dopafed_client.boundary.entries import Approval, Exclusion
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import picture_hash, pseudonym
from dopafed_client.consent.census import counted_patients, drop_from_census
from dopafed_client.consent.other_ids import out_of_reach
from dopafed_client.consent.reuse import hashes_of
from dopafed_client.consent.uses import Patients, files_by_patient, use_of
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.purge import purge
from dopafed_client.home.register import Excluded, Register, keep_register, read_register
from dopafed_common.data.identity import normalised
from dopafed_common.data.records import Listing
from dopafed_common.errors import UserError
from dopafed_common.inputs.cache import owner_tag

log = logging.getLogger(__name__)

_MOST_WORDS_IN_AN_ID = 4


@dataclass(frozen=True)
class Outcome:
    new: int
    already: int
    unknown: list[str]
    """The ids that no dataset had when it was last read. They are excluded all the same."""
    cautions: list[str]
    """Where the patients may still be, under another id or none."""


def exclude(home: NodeHome, ids: Sequence[str], dataset: str | None = None, *, anew: bool = False) -> Outcome:
    """`dataset` says in whose numbering the ids are. With `anew`, they are all those of a lost register."""
    with _turn(home), closing(home.ledger()) as ledger:
        patients, caps = Patients.of(home, ledger, ids, dataset), ledger.caps()
        _refuse_id_in_note(home, ids)
        before, number = _register(home, ledger, anew).patients, len(ledger.exclusions()) + 1
        already = {one.pseudonym for one in before if one.dataset in (None, dataset)} & patients.ids.keys()
        new = [
            Excluded(pseudonym=one, dataset=dataset, exclusion=number) for one in sorted(patients.ids.keys() - already)
        ]
        excluded, file_lists = [*before, *new], {}
        for approval in (account.approval for account in ledger.accounts().values()):
            files = _readable(home, approval)
            found, gone = files_by_patient(files, patients.key), set[str | None]()
            for place, one in enumerate(excluded):
                if (own := found.get(one.pseudonym)) and one.holds_for(approval.dataset, caps):
                    excluded[place] = _with_study(one, approval.digest, own, patients.key)
                    gone |= {file.patient for file in own}
            if gone:
                kept = [file for file in files.files if file.patient not in gone]
                file_lists[approval.files] = home.keep_file_list(FileList(files=kept))
        register = Register.of(patients.key, excluded)
        if new or file_lists:
            sha256 = keep_register(home, register)
            ledger.record(Exclusion(patients=len(new), register_hash=sha256, file_lists=file_lists, anew=anew))
        named = [one for one in excluded if one.pseudonym in patients.ids]
        known = already.union(*(counted_patients(home, name) for name in patients.datasets))
        known |= {one.pseudonym for one in named if one.studies}
        cautions = list(out_of_reach(home, ledger, patients, named))
        for name in ledger.datasets():
            drop_from_census(home, name, register.pseudonyms(name, caps))
        purge(home, ledger)
    return Outcome(len(new), len(already), [given for one, given in patients.ids.items() if one not in known], cautions)


def _turn(home: NodeHome) -> AbstractContextManager[object]:
    try:
        return home.approving.acquire(timeout=1)
    except Timeout:
        log.warning(
            "Waiting for an approval, a move or a backup. The patients are NOT excluded until this has finished."
        )
        return home.approving.acquire()


def without_excluded(home: NodeHome, ledger: Ledger, dataset: str, listing: Listing) -> Listing:
    key, excluded = home.patient_key(), read_register(home, ledger.exclusions()).pseudonyms(dataset, ledger.caps())
    if not excluded:
        return listing
    kept = [
        record for record in listing.records if not record.patient or pseudonym(key, record.patient) not in excluded
    ]
    if left_out := len(listing.records) - len(kept):
        log.info("%s still has %d examples of excluded patients. They are left out.", dataset, left_out)
    if nameless := sum(not record.patient for record in kept):
        log.warning("%s has %d examples with no patient id, which no exclusion reaches.", dataset, nameless)
    return replace(listing, records=kept)


def _register(home: NodeHome, ledger: Ledger, anew: bool) -> Register:
    try:
        register = read_register(home, ledger.exclusions())
    except UserError:
        if anew:
            return Register.of(home.patient_key(), [])
        raise
    if anew:
        raise UserError("The node's register of excluded patients is sound. Leave out --anew, which would empty it.")
    return register


def _readable(home: NodeHome, approval: Approval) -> FileList:
    """A damaged list must not stand in the way of a patient who withdraws."""
    try:
        return home.file_list(approval)
    except UserError as error:
        log.warning("%s Then run this command again, to purge that list. The exclusion holds meanwhile.", error)
        return FileList(files=[])


def _with_study(patient: Excluded, digest: str, files: Sequence[ApprovedFile], key: bytes) -> Excluded:
    known = [
        one for file in files for one in (*hashes_of(file), *(owner_tag(part.path) for part in file.parts or [file]))
    ]
    pictures = {*patient.pictures, *(picture_hash(key, one) for one in known)}
    return patient.model_copy(
        update={"studies": patient.studies | {digest: use_of(files)}, "pictures": sorted(pictures)}
    )


def _refuse_id_in_note(home: NodeHome, ids: Sequence[str]) -> None:
    note, spellings = (home.decider and home.decider.note) or "", set(map(normalised, ids))
    words = list(re.finditer(r"[^\W_]+", note))
    for place, first in enumerate(words):
        for last in words[place : place + _MOST_WORDS_IN_AN_ID]:
            if normalised(phrase := note[first.start() : last.end()]) in spellings:
                raise UserError(f"The ledger must hold no patient id, so give the note without {phrase!r}.")
