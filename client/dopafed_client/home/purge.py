"""Removing what the ledger no longer names. It goes by what may stay, so it also ends a purge that was cut short."""

from contextlib import suppress

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import picture_hash
from dopafed_client.home.folder import NodeFolder
from dopafed_client.home.register import read_register, register_path
from dopafed_common.errors import UserError
from dopafed_common.inputs.cache import keep_only, owner_tag
from dopafed_common.storage import sweep


def purge(home: NodeFolder, ledger: Ledger) -> None:
    """The caller holds the lock `approving`, since a new list or register is written before the ledger names it."""
    named = {home.file_list_path(account.approval.files) for account in ledger.accounts().values()}
    named |= {register_path(home, exclusion.register_hash) for exclusion in ledger.exclusions()[-1:]}
    for folder in (home.file_list_path("").parent, register_path(home, "").parent):
        sweep(folder)
        for path in set(folder.glob("*.json")) - named:
            path.unlink()
    purge_features(home, ledger)


def purge_features(home: NodeFolder, ledger: Ledger) -> None:
    tags: set[str] = set()
    for approval in {account.approval.files: account.approval for account in ledger.accounts().values()}.values():
        with suppress(UserError):  # The features of a damaged list's files go too.
            tags |= {owner_tag(part.path) for file in home.file_list(approval).files for part in file.parts or [file]}
    with suppress(UserError):  # A later export may have given an excluded patient's file name to another's image.
        key, barred = home.patient_key(), read_register(home, ledger.exclusions()).pictures
        tags = {tag for tag in tags if picture_hash(key, tag) not in barred}
    keep_only(home.cache, tags)
