"""The commands with which hospitals exchange their cards."""

from typing import Annotated

import typer

from dopafed.commands.node.home import By, Note, deciding_in, node_in
from dopafed.commands.options import Home


def card(home: Home = None) -> None:
    """Print this hospital's card, to give to the other hospitals directly."""
    from dopafed_client.consent.cards import own_card

    typer.echo(own_card(node_in(home)).encoded().decode(), nl=False)


def trust(
    cards: Annotated[list[str], typer.Argument(metavar="CARD...", help="A file, or the hospital's own https address.")],
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Share the noise with other hospitals. Take each card from that hospital, and never from the researcher."""
    from dopafed_client.consent import cards as consent

    typer.echo("\n".join(consent.trust(deciding_in(home, by, note), cards)))


def distrust(
    name: Annotated[str, typer.Argument(help="The hospital's name on its card.")],
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Stop sharing the noise with a hospital."""
    from dopafed_client.consent import cards as consent

    typer.echo(consent.distrust(deciding_in(home, by, note), name))
