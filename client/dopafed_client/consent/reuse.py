"""Keeping images that have spent one dataset's cap from starting afresh under another."""

from collections.abc import Callable, Iterable
from pathlib import Path

from dopafed_client.consent.ledger import Ledger
from dopafed_client.node.home import NodeHome
from dopafed_common.errors import UserError


def refuse_reuse(home: NodeHome, ledger: Ledger, dataset: str, files: Callable[[], Iterable[tuple[str, str]]]) -> None:
    """`files` gives paths, each with the hash of its file or of its picture, and a path may come with both.

    It is not called unless another dataset has been charged.
    """
    charged = [account.approval for account in ledger.accounts().values() if account.is_charged]
    others = {approval.files: approval for approval in charged if approval.dataset != dataset}
    spent = {
        known: approval.dataset
        for approval in others.values()
        for file in home.file_list(approval).files
        for known in (file.sha256, file.pixels)
    }
    if spent and (reused := list({path: spent[known] for path, known in files() if known in spent}.items())):
        path, owner = reused[0]
        raise UserError(
            f"{len(reused):,} of these images, such as {Path(path).name}, have been in a study as part of the dataset "
            f"{owner!r}. A new name does not renew their budget. Use that dataset, or leave them out."
        )
