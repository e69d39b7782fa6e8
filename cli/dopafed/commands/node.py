"""`dopafed node`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dopafed.commands.options import Data, Device, DeviceOption, Home, Unit, command_group
from dopafed.places import home_folder
from dopafed_common.errors import UserError

if TYPE_CHECKING:
    from dopafed_client.node.home import NodeHome

app = command_group("A hospital's side: join a server, approve studies and take part.")

Digest = Annotated[str, typer.Argument(help="The study's digest, from `dopafed node review`.")]


def _node(home: Path | None) -> "NodeHome":
    from dopafed_client.node.home import NodeHome

    return NodeHome(home_folder(home))


@app.command()
def join(invite: Annotated[Path, typer.Argument(help="The NAME.invite file.")], home: Home = None) -> None:
    """Make this hospital's keys, and enrol with the server."""
    from dopafed_client.node import join as enrolment
    from dopafed_common.identity.keys import public_identity

    node = enrolment.join(home_folder(home), invite)
    typer.echo(f"Joined {node.membership.address} as {node.membership.hospital}.")
    typer.echo(f"This hospital's identity key is {public_identity(node.identity)}")
    typer.echo("Next: dopafed node add NAME DATA --epsilon-cap E")


@app.command()
def add(
    name: Annotated[str, typer.Argument(help="A local name for the dataset.")],
    data: Data,
    epsilon_cap: Annotated[float, typer.Option(help="The most that all studies on it may ever spend.")],
    delta_cap: Annotated[float, typer.Option(help="Likewise for delta.")] = 1e-4,
    unit: Annotated[Unit | None, typer.Option(help="The cap's unit. Default: patient, if the data has ids.")] = None,
    colluders: Annotated[int, typer.Option(help="Charge studies as if this many hospitals side with the server.")] = 1,
    home: Home = None,
) -> None:
    """Register a dataset, with its lifetime privacy cap."""
    from dopafed_client.consent.approval import add_dataset
    from dopafed_common.data.listing import read_listing

    node, listing = _node(home), read_listing(data)
    if not (images := len(listing.split("train"))):
        raise UserError(f"{listing.source} has no images to train on.")
    dataset = add_dataset(
        node, name, listing, epsilon_cap=epsilon_cap, delta_cap=delta_cap, unit=unit and unit.value, colluders=colluders
    )
    typer.echo(
        f"Added {name}: {images:,} images, capped at ε = {epsilon_cap:g} and δ = {delta_cap:g} by {dataset.unit}."
    )


@app.command()
def run(device: DeviceOption = Device.cpu, home: Home = None) -> None:
    """Stay connected, and work on approved studies."""
    node = _node(home)

    from dopafed.display import showing
    from dopafed_client.node.service import run_node
    from dopafed_common.models.inputs import Machine

    with showing() as progress:
        run_node(node, Machine(node.cache, device.value, node.cache / "public"), progress)


@app.command()
def review(home: Home = None) -> None:
    """Show the proposed studies, and what they would cost."""
    from dopafed_client.consent import review as words

    typer.echo(words.review(_node(home)))


@app.command()
def approve(
    digest: Digest,
    dataset: Annotated[str | None, typer.Option(metavar="NAME", help="Needed if the node has several.")] = None,
    home: Home = None,
) -> None:
    """Take part in a study: reserve its budget and freeze its files."""
    from dopafed.display import showing
    from dopafed_client.consent import approval

    with showing():
        entry = approval.approve(_node(home), digest, dataset)
    typer.echo(f"Approved {entry.study} on {entry.dataset}, and reserved ε = {entry.epsilon:g} of its cap.")


@app.command()
def withdraw(digest: Digest, home: Home = None) -> None:
    """Release nothing more to a study."""
    from dopafed_client.consent import approval

    account = approval.withdraw(_node(home), digest)
    if account.releases:
        outcome = f"The {account.releases} releases already sent cannot be recalled, so its budget stays spent."
    else:
        outcome = "Nothing was released, so its budget is returned."
    typer.echo(f"Withdrew from {account.approval.study}. {outcome}")


@app.command()
def ledger(home: Home = None) -> None:
    """Verify the ledger, and show what each dataset has spent."""
    from dopafed_client.consent.review import spending

    typer.echo(spending(_node(home)))
