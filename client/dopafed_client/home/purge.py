"""Removing what the ledger no longer needs. It goes by what may stay, so it also ends a purge that was cut short."""

import shutil
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import image_pseudonym
from dopafed_client.home.folder import CATALOGUES, FILE_LISTS, PATIENTS, REGISTERS, SKIPPED, NodeFolder
from dopafed_client.home.register import read_register
from dopafed_common.errors import UserError
from dopafed_common.formats.ledger import CENSUS_FOLDER, census_name
from dopafed_common.inputs.cache import keep_only, owner_tag
from dopafed_common.storage import sweep

_SECONDS_TO_DELETE_A_BYTE, _SECONDS_TO_REWRITE_A_BYTE = 1e-9, 4e-8


@contextmanager
def locked(home: NodeFolder) -> Iterator[Ledger]:
    """Open the ledger under the lock `approving`, and purge on any way out, since a study may have closed meanwhile."""
    with home.approving, home.ledger() as ledger:
        try:
            yield ledger
        finally:
            with suppress(UserError, OSError):  # A home that cannot be written can still be read.
                purge(home, ledger)


def purge(home: NodeFolder, ledger: Ledger) -> None:
    """Remove the stored files and the features that the ledger no longer needs.

    The caller holds the lock `approving`, since a new file is written before the ledger names it.
    """
    for path in list(leftovers(home, ledger)):
        path.unlink()
    for folder in (CATALOGUES, FILE_LISTS, PATIENTS, REGISTERS, SKIPPED):
        sweep(home.folder / folder)
    purge_features(home, ledger)


def clear_up(home: NodeFolder, ledger: Ledger) -> None:
    """Purge after a study has closed. If another command holds the lock, that one purges when it ends."""
    with suppress(Timeout), home.approving.acquire(timeout=1):
        purge(home, ledger)


def purging_seconds(ledger: Ledger) -> float:
    """Return how long a purge may take: to rewrite the open studies' features, and to erase one closed study's."""
    accounts = ledger.accounts().values()
    kept = [account.approval for account in accounts if not account.closed]
    closed = max((account.approval.cache_bytes for account in accounts if account.closed), default=0)
    listing = max((account.approval.capacity.listing_seconds for account in accounts), default=0)
    if not kept:
        return listing + closed * _SECONDS_TO_DELETE_A_BYTE
    size = closed + sum(approval.cache_bytes for approval in kept)
    return listing * (1 + len(kept)) + size * _SECONDS_TO_REWRITE_A_BYTE


def leftovers(home: NodeFolder, ledger: Ledger) -> Iterator[Path]:
    """Find the stored files that the ledger does not name, and those of closed studies that have ids or paths."""
    accounts = ledger.accounts()
    kept: dict[str, Set[str | None]] = {
        CATALOGUES: set(ledger.catalogues().values()),
        FILE_LISTS: {account.approval.files for account in accounts.values() if account.has_file_list},
        PATIENTS: {*ledger.indexes().values(), *(account.participants for account in accounts.values())},
        REGISTERS: {exclusion.register_hash for exclusion in ledger.exclusions()[-1:]},
        SKIPPED: {digest for digest, account in accounts.items() if not account.closed},
        CENSUS_FOLDER: {Path(census_name(name)).stem for name in ledger.datasets() if name not in ledger.indexes()},
    }
    for folder, names in kept.items():
        yield from (path for path in (home.folder / folder).glob("*.json") if path.stem not in names)


def purge_features(home: NodeFolder, ledger: Ledger) -> None:
    """Keep only the features that the open studies' backbones have made of their files.

    While an approval is embedding, only those of excluded patients go. That approval purges when it ends.
    """
    if not home.cache.exists():
        return
    approvals = [account.approval for account in ledger.accounts().values() if not account.closed]
    is_embedding = home.is_embedding()
    if not approvals and not is_embedding:
        shutil.rmtree(home.cache, ignore_errors=True)
        return
    tags, documents = set[str](), b""
    for approval in approvals:
        with suppress(UserError):  # The features of a damaged study go too.
            documents += home.proposal(approval.digest).document
            tags |= {owner_tag(part.path) for file in home.file_list(approval).files for part in file.files}
    key, barred = b"", set[str]()
    with suppress(UserError):  # A later export may have given an excluded patient's file name to another's image.
        key, barred = home.patient_key(), read_register(home, ledger.exclusions()).image_hashes

    def is_kept(tag: str) -> bool:
        return (is_embedding or tag in tags) and not (barred and image_pseudonym(key, tag) in barred)

    keep_only(home.cache, is_kept, lambda backbone: is_embedding or backbone.encode() in documents)
