"""Keeping images from starting afresh: under another dataset once they have spent a cap, or under another id once
their patient is excluded.
"""

from collections.abc import Sequence
from pathlib import Path

from dopafed_client.boundary.file_list import ApprovedFile
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import picture_hash, pseudonym
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.register import read_register
from dopafed_common.data.inspection import Inspected, inspect_files
from dopafed_common.data.records import Listing
from dopafed_common.errors import UserError


def hashes_of(file: ApprovedFile) -> list[str]:
    """Of each of its files and of their pictures."""
    return [known for part in file.parts or [file] for known in (part.sha256, part.pixels) if known]


def refuse_reuse(
    home: NodeHome, ledger: Ledger, dataset: str, listing: Listing, inspected: Sequence[Inspected] | None = None
) -> None:
    """`inspected` is for `listing.files`. Without it, the images are decoded here if that is needed.

    To skip them instead would let another patient's records decide which images of a patient are used here.
    """
    key, register = home.patient_key(), read_register(home, ledger.exclusions())
    spent, barred = _spent(home, ledger, dataset), register.pictures
    if not spent and not barred:
        return
    excluded = register.pseudonyms(dataset, ledger.caps())
    unused = {owner.path for owner in listing.owners if excluded and pseudonym(key, owner.patient) in excluded}
    paths = [path for path in listing.every_file if path not in unused] if inspected is None else listing.files
    found: list[tuple[Path, tuple[str, str]]] = [
        (path, (one.sha256, one.pixels))
        for path, one in zip(paths, inspect_files(paths) if inspected is None else inspected, strict=True)
        if isinstance(one, Inspected) and not one.is_blank and path not in unused  # Many have the same blank picture.
    ]
    if back := [path for path, hashes in found if barred and any(picture_hash(key, one) in barred for one in hashes)]:
        raise UserError(
            f"{len(back):,} of these images, such as {back[0].name}, are those of an excluded patient, under another "
            "id or none. Exclude that id too, or leave the images out."
        )
    if reused := [(path, owner) for path, (file, pixels) in found if (owner := spent.get(file) or spent.get(pixels))]:
        path, owner = reused[0]
        raise UserError(
            f"{len(reused):,} of these images, such as {path.name}, have been in a study as part of the dataset "
            f"{owner!r}. A new name does not renew their budget. Use that dataset, or leave them out. If it has "
            f"moved, run: dopafed node move {owner} DATA"
        )


def _spent(home: NodeHome, ledger: Ledger, dataset: str) -> dict[str, str]:
    """The other dataset under which an image has been in a study, by the hash of its file and that of its picture."""
    charged = [account.approval for account in ledger.accounts().values() if account.is_charged]
    others = {approval.files: approval for approval in charged if approval.dataset != dataset}
    return {
        known: approval.dataset
        for approval in others.values()
        for file in home.file_list(approval).files
        for known in hashes_of(file)
    }
