"""`node move`: following a dataset to another path, with its cap and its approved files."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from dopafed_client.boundary.entries import Move
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.presence import DataAbsent, Presence
from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.consent.approval import checked_listing, chosen_dataset, path_of
from dopafed_client.consent.census import NO_OVERRULING, Overruling, counted_patients, take_census
from dopafed_client.consent.reuse import refuse_reuse
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.purge import purge
from dopafed_common.data.per import Scope, per_named
from dopafed_common.errors import UserError
from dopafed_common.progress import Progress, silent

_LABEL_FILES = (".csv", ".tsv", ".txt", ".xlsx")


def move_dataset(
    home: NodeHome, name: str, data: Path, overruling: Overruling = NO_OVERRULING, progress: Progress = silent
) -> Move:
    """The data is read with the dataset's own options, and checked as a new one is. No file of it is touched."""
    with home.approving, closing(home.ledger()) as ledger:
        dataset = chosen_dataset(ledger, name)
        scope = Scope(per_named("exam" if dataset.unit == "exam" else None))
        listing, inspected = checked_listing(data, dataset.reading, progress, scope)
        ledger.check(move := Move(dataset=name, path=path_of(listing), file_lists={}))
        if dataset.unit == "patient" and not listing.has_patients:
            raise UserError(f"The cap of {name!r} is by patient, and {listing.source} has no patient ids.")

        old, new = _root(Path(dataset.path)), _root(Path(move.path))
        accounts = [account for account in ledger.accounts().values() if account.approval.dataset == name]
        lists = {
            account.approval.files: FileList(
                files=[_moved(file, old, new) for file in home.file_list(account.approval).files]
            )
            for account in accounts
        }
        for account in accounts:
            if not account.closed and not _is_there(lists[account.approval.files]):
                raise UserError(
                    f"None of the files that were approved for {account.approval.study} is at its place under {new}. "
                    "Keep the data's layout, or first withdraw from that study."
                )
        key, before = home.patient_key(), counted_patients(home, name)
        if before and before.isdisjoint(pseudonym(key, owner.patient) for owner in listing.owners):
            raise UserError(
                f"{listing.source} has none of the patients of {name!r}. Check the path. Other patients are a dataset "
                "of their own, for `dopafed node add`."
            )
        refuse_reuse(home, ledger, name, listing, inspected)
        take_census(home, ledger, dataset, listing, overruling)
        hashes = {sha256: home.keep_file_list(files) for sha256, files in lists.items()}
        ledger.record(move := move.model_copy(update={"file_lists": hashes}))
        purge(home, ledger)
    return move


def _root(source: Path) -> Path:
    """What the paths of its files start from. The old source is usually gone, so its name has to tell."""
    return source.parent if source.suffix.lower() in _LABEL_FILES and not source.is_dir() else source


def _moved(file: ApprovedFile, old: Path, new: Path) -> ApprovedFile:
    def moved(path: str) -> str:
        """A file outside the dataset's folder may have stayed where it was."""
        there = os.path.normpath(new / os.path.relpath(path, old))
        return there if Path(path).is_relative_to(old) or os.path.exists(there) else path

    parts = tuple(part._replace(path=moved(part.path)) for part in file.parts)
    masks = tuple(mask._replace(path=moved(mask.path)) for mask in file.masks)
    return replace(file, path=moved(file.path), parts=parts, masks=masks)


def _is_there(files: FileList) -> bool:
    try:
        Presence(files).require()
    except DataAbsent:
        return False
    return True
