"""The node that a command works on, and who is giving the command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dopafed_common.places import home_folder

if TYPE_CHECKING:
    from dopafed_client.home.folder import NodeHome

DatasetName = Annotated[str | None, typer.Option(metavar="NAME", help="Needed if the node has several datasets.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decides, for the ledger. Default: your account.")]
Note = Annotated[str | None, typer.Option(metavar="TEXT", help="A note for the ledger. Name no patient.")]


def node_in(home: Path | None) -> "NodeHome":
    from dopafed_client.home.folder import NodeHome

    return NodeHome(home_folder(home))


def deciding_in(home: Path | None, by: str | None, note: str | None) -> "NodeHome":
    from dopafed.node import deciding_home

    return deciding_home(home_folder(home), by, note)
