"""Keeping images that have spent one dataset's cap from starting afresh under another."""

from collections.abc import Sequence

from dopafed_client.consent.ledger import Ledger
from dopafed_client.node.home import NodeHome
from dopafed_common.data.inspection import Inspected, inspect_or_refuse
from dopafed_common.data.records import Record
from dopafed_common.errors import UserError


def spent_images(home: NodeHome, ledger: Ledger, dataset: str) -> dict[str, str]:
    """The other dataset under which an image has been in a study, by the hash of its file and that of its picture."""
    charged = [account.approval for account in ledger.accounts().values() if account.is_charged]
    others = {approval.files: approval for approval in charged if approval.dataset != dataset}
    return {
        known: approval.dataset
        for approval in others.values()
        for file in home.file_list(approval).files
        for known in (file.sha256, file.pixels)
        if known
    }


def refuse_reuse(spent: dict[str, str], records: Sequence[Record], inspected: Sequence[Inspected] | None) -> None:
    """The images are decoded here if that is needed and `inspected` is None."""
    if not spent:
        return
    found = inspect_or_refuse([record.path for record in records]) if inspected is None else inspected
    reused = [
        (record.path, owner)
        for record, one in zip(records, found, strict=True)
        if not one.is_blank and (owner := spent.get(one.sha256) or spent.get(one.pixels))
    ]
    if reused:
        path, owner = reused[0]
        raise UserError(
            f"{len(reused):,} of these images, such as {path.name}, have been in a study as part of the dataset "
            f"{owner!r}. A new name does not renew their budget. Use that dataset, or leave them out."
        )
