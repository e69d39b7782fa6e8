"""Backing a home up, and recovering from a restore.

A backup is one tar file, consistent even while the node runs. It holds no id, file name or feature. A restored ledger
has forgotten every study and exclusion since the backup, so it approves nothing until it knows them again. The operator
either types the spending in and repeats the exclusions, or gives a filed export, from which both are taken back. An
export unblocks a dataset only if nothing shows that it lacks some spending.
"""

import hashlib
import tarfile
import tempfile
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from dopafed_client.boundary.chain import START, Chain
from dopafed_client.boundary.entries import CapRule, Entry, ExclusionsConfirmed, Recovered, Restored, Spent
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.standing import Account, Standing
from dopafed_client.catalogue.patients import require_records, upgrade_home
from dopafed_client.consent.datasets import chosen_dataset
from dopafed_client.consent.exclusion import exclude_again
from dopafed_client.consent.export import Export, read_export, register_sealer, verified
from dopafed_client.home import folder as layout
from dopafed_client.home.folder import FOLDER, LEDGER, PATIENT_KEY, NodeHome
from dopafed_client.home.purge import clear_up, locked, purge
from dopafed_client.home.register import Register
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import public_identity
from dopafed_common.storage import writing_whole

# A restore closes the open studies, and `node update` makes the catalogues again.
_LEFT_OUT = (layout.CACHE, layout.CATALOGUES, layout.FILE_LISTS, layout.POOLS, layout.SKIPPED, layout.STATUS)


def save_backup(home: NodeHome, file: Path) -> int:
    """Write a backup to a new file outside the home, and return how many entries the ledger had."""
    if file.exists():
        raise UserError(f"{file} exists already. Give each backup a name of its own.")
    if file.resolve().is_relative_to(home.folder.resolve()):
        raise UserError(f"A backup inside {home.folder} would be lost with it. Choose another place.")
    with writing_whole(file, private=True) as output:
        return write_backup(home, output)


def write_backup(home: NodeHome, output: BinaryIO) -> int:
    """Write the home as a gzipped tar file, and return how many entries the ledger had.

    The copy of the ledger ends with the entry that says that it was restored. So whoever restores it cannot forget to
    say so, which would let the same budget be spent twice.
    """
    with locked(home) as original, tempfile.TemporaryDirectory(dir=home.folder, prefix=".backup") as scratch:
        upgrade_home(home, original)
        purge(home, original)
        copy = Path(scratch) / LEDGER
        with closing(Chain(home.folder / LEDGER)) as chain:
            chain.copy_to(copy)
        with Ledger(copy) as ledger:
            length, _ = ledger.head()
            require_records(home, ledger)  # The backup of a damaged home could displace the last sound one.
            for digest in ledger.accounts():
                home.proposal(digest)
            ledger.record(Restored())
        with tarfile.open(fileobj=output, mode="w|gz", dereference=True) as archive:
            archive.add(home.folder, FOLDER, recursive=False)
            archive.add(copy, f"{FOLDER}/{LEDGER}")
            for path in sorted(home.folder.iterdir()):
                if path.name not in _LEFT_OUT and not path.name.startswith(LEDGER):
                    _add(archive, path, f"{FOLDER}/{path.name}")
    return length


def _add(archive: tarfile.TarFile, path: Path, name: str) -> None:
    if path.name.startswith(".") or path.suffix == ".lock":
        return
    with suppress(FileNotFoundError):  # A running node drops old proposals.
        if path.is_dir():
            archive.add(path, name, recursive=False)
            for inner in sorted(path.iterdir()):
                _add(archive, inner, f"{name}/{inner.name}")
        else:
            with path.open("rb") as file:  # The size comes from the open file, which a running node may replace.
                archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)


def mark_restored(home: NodeHome) -> None:
    """Record that the home is an older copy, which closes all studies and blocks all datasets."""
    with home.ledger() as ledger:
        ledger.record(Restored())
        clear_up(home, ledger)


def confirm_exclusions(home: NodeHome) -> None:
    """Record the operator's word that everybody who should be excluded is."""
    with home.ledger() as ledger:
        ledger.record(ExclusionsConfirmed())
    for flag in home.failed_exclusions():
        flag.unlink(missing_ok=True)


def enter_spending(home: NodeHome, dataset: str | None, epsilon: float, delta: float) -> None:
    """Record all that a dataset has ever spent, as the operator knows it. That unblocks the dataset."""
    with home.ledger() as ledger:
        values = {"dataset": chosen_dataset(ledger, dataset).name, "epsilon": epsilon, "delta": delta}
        spent = Spent.checked(values, "The spending")
        ledger.check(spent)
        if (spent.epsilon or spent.delta) and ledger.caps().may_have_had_another_rule(spent.dataset):
            ledger.record(CapRule(dataset=spent.dataset, rule="both"))
        ledger.record(spent)


def take_back(home: NodeHome, path: Path) -> list[str]:
    """Take the spending and the exclusions back from a filed export, and return what was done in words.

    Only the operator knows whether anything came after the export, so they must still confirm the exclusions.
    """
    export = read_export(path)
    filed, _ = verified(export, path, public_identity(home.identity))
    assert export.seal is not None
    with locked(home) as ledger:
        gap = _gap_in(ledger, export, filed)
        lines = [_exclusions(home, ledger, export, filed)]
        known = [name for name in filed.datasets() if name in ledger.datasets()]
        lines += [_spending(ledger, export, filed, name, not gap) for name in known]
        blocked = [name for name in ledger.datasets() if ledger.is_blocked(name)]
    if blocked:
        lines.append(
            f"{gap or 'The export does not have every dataset.'} Give a later export, or enter all that has been "
            f"spent with --spent. Until then these stay blocked: {', '.join(blocked)}."
        )
    return [
        *lines,
        f"The export was made at {export.seal.time}. Enter any later spending with --spent, and repeat any later "
        "exclusion. Then run: dopafed node ledger --exclusions-confirmed",
    ]


def _gap_in(ledger: Ledger, export: Export, filed: Standing) -> str | None:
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
