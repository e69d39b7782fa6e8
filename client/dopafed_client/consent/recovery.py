"""After a restore: taking back the spending and the exclusions from a filed export of the ledger."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from dopafed_client.boundary.chain import START
from dopafed_client.boundary.entries import CapRule, Entry, Recovered, Restored
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.standing import Account, Standing
from dopafed_client.consent.exclusion import exclude_again
from dopafed_client.consent.export import register_sealer
from dopafed_client.consent.verifying import Export, read_export, verified
from dopafed_client.home.folder import PATIENT_KEY, NodeHome
from dopafed_client.home.purge import locked
from dopafed_client.home.register import Register
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import public_identity


def take_back(home: NodeHome, path: Path) -> list[str]:
    """Return what was done, in words. Only the operator knows whether the export is the last word."""
    export = read_export(path)
    filed, _ = verified(export, path, public_identity(home.identity))
    assert export.seal is not None
    with locked(home) as ledger:
        doubt = _doubt(ledger, export, filed)
        lines = [_exclusions(home, ledger, export, filed)]
        lines += [
            _spending(ledger, export, filed, name, not doubt) for name in filed.datasets() if name in ledger.datasets()
        ]
        blocked = [name for name in ledger.datasets() if ledger.is_blocked(name)]
    if blocked:
        lines.append(
            f"{doubt or 'The export does not have every dataset.'} Give a later export, or enter all that has been "
            f"spent with --spent. Until then these stay blocked: {', '.join(blocked)}."
        )
    return [
        *lines,
        f"The export was made at {export.seal.time}. Enter any later spending with --spent, and repeat any later "
        "exclusion. Then run: dopafed node ledger --exclusions-confirmed",
    ]


def _doubt(ledger: Ledger, export: Export, filed: Standing) -> str | None:
    """Return why the export cannot be taken to have all the spending, if anything shows that."""
    entries, hashes = ledger.entries(), {entry["hash"] for entry in export.entries}
    restores = [(place, entry) for place, (_, entry) in enumerate(entries) if isinstance(entry, Restored)]
    if not restores:
        raise UserError("This node has not been restored, so it has nothing to take back.")
    place, restore = restores[-1]
    kept = [link.hash for link, entry in entries[:place] if not isinstance(entry, Restored)]
    needed = {*_lost_entries(entry for _, entry in entries), *([] if restore.lost_entry else kept[-1:])}
    if not needed <= hashes:
        return "The export lacks entries that this node's ledger once had."
    for name in filed.datasets():
        if filed.is_blocked(name):
            return "The export was made after a restore, before the spending was entered."
        if name not in ledger.datasets() and any(filed.caps().own_spending(name)):
            return f"This node has forgotten the dataset {name}, which has spending. Add it again, and repeat this."
    return None


def _lost_entries(entries: Iterable[Entry]) -> set[str]:
    """Return the entries that marks have shown to be lost, since the last time that every dataset was settled."""
    standing, lost = Standing(), set[str]()
    for entry in entries:
        if isinstance(entry, Restored):
            if standing.datasets() and not standing.caps().blocked:
                lost.clear()
            if entry.lost_entry:
                lost.add(entry.lost_entry)
        standing.take(entry)
    return lost


def _exclusions(home: NodeHome, ledger: Ledger, export: Export, filed: Standing) -> str:
    if not filed.exclusions():
        return "The export has no exclusions."
    if export.sealed_register is None:
        return "The export has exclusions, and does not say whose. Repeat them from your own records."
    content = register_sealer(home).open(export.sealed_register)
    if content is None or hashlib.sha256(content).hexdigest() != filed.exclusions()[-1].register_hash:
        raise UserError(f"The export's exclusions are damaged, or were made under another {PATIENT_KEY}.")
    count = exclude_again(home, ledger, Register.checked(content, "The export's exclusions"))
    return f"Excluded {count:,} patient{'s' * (count != 1)} again."


def _spending(ledger: Ledger, export: Export, filed: Standing, name: str, is_complete: bool) -> str:
    caps, theirs = ledger.caps(), filed.caps()
    known = caps.study_charges(name)
    studies = [study for digest, study in theirs.study_charges(name).items() if digest not in known]
    # A study that was withdrawn and approved again has the same digest, and may have read other patients.
    own = {_identity(account) for account in ledger.accounts().values() if account.approval.dataset == name}
    begun = [digest for digest, account in filed.accounts().items() if account.has_begun and _identity(account) in own]
    if theirs.empty(name).rule != caps.empty(name).rule and any(theirs.own_spending(name)):
        ledger.record(CapRule(dataset=name, rule="both"))
    unlisted = list(map(float, theirs.unlisted(name)))
    epochs = [START, *(entry["hash"] for entry in export.entries if entry["kind"] == "restored")]
    ledger.record(
        Recovered(
            dataset=name,
            studies=studies,
            begun=begun,
            unlisted=unlisted,
            export_length=len(export.entries),
            export_epoch=epochs[-1],
            is_complete=is_complete,
        )
    )
    epsilon, delta = map(float, ledger.caps().own_spending(name))
    return (
        f"{name}: took back {len(studies):,} forgotten stud{'y' if len(studies) == 1 else 'ies'}. It has now spent "
        f"ε = {epsilon} and δ = {delta}."
    )


def _identity(account: Account) -> tuple[str, int, str | None]:
    return account.approval.digest, account.number, account.approval.participants
