"""Keeping images that have spent one dataset's cap from starting afresh under another."""

from collections.abc import Sequence
from pathlib import Path

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.inspection import Inspected, inspect_files
from dopafed_common.errors import UserError


def spent_images(home: NodeHome, ledger: Ledger, dataset: str) -> dict[str, str]:
    """The other dataset under which an image has been in a study, by the hash of its file and that of its picture."""
    charged = [account.approval for account in ledger.accounts().values() if account.is_charged]
    others = {approval.files: approval for approval in charged if approval.dataset != dataset}
    return {
        known: approval.dataset
        for approval in others.values()
        for file in home.file_list(approval).files
        for part in file.parts or [file]
        for known in (part.sha256, part.pixels)
        if known
    }


def refuse_reuse(spent: dict[str, str], paths: Sequence[Path], inspected: Sequence[Inspected] | None = None) -> None:
    """The images are decoded here if that is needed and `inspected` is None.

    To skip them instead would let a patient of another dataset decide which images of many patients are used here.
    """
    if not spent:
        return
    reused = [
        (path, owner)
        for path, one in zip(paths, inspect_files(paths) if inspected is None else inspected, strict=True)
        # Many patients can have the same blank picture.
        if isinstance(one, Inspected) and not one.is_blank and (owner := spent.get(one.sha256) or spent.get(one.pixels))
    ]
    if reused:
        path, owner = reused[0]
        raise UserError(
            f"{len(reused):,} of these images, such as {path.name}, have been in a study as part of the dataset "
            f"{owner!r}. A new name does not renew their budget. Use that dataset, or leave them out."
        )
