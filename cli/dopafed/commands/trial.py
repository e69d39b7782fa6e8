"""`dopafed trial`: the two commands that docker-compose.yml needs beside `server run`."""

from pathlib import Path
from typing import Annotated

import typer

from dopafed.commands.options import Home, command_group
from dopafed.commands.overruling import AcceptIds
from dopafed_common.places import home_folder

app = command_group("A deployment for trying out, in which no person approves the study.")


@app.command()
def setup(
    server: Annotated[Path, typer.Argument(help="The server's home.")],
    hospitals: Annotated[list[Path], typer.Argument(help="Each hospital's home, whose name it takes.")],
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the hospitals reach the server.")],
    data: Annotated[Path | None, typer.Option(envvar="DOPAFED_TRIAL_DATA", help="Default: generated cells.")] = None,
    model: Annotated[str | None, typer.Option(envvar="DOPAFED_TRIAL_MODEL", help="As for simulate.")] = None,
    accept_ids: AcceptIds = None,
) -> None:
    """Make a server and a study, and give each hospital an invitation and a share of the data."""
    from dopafed.simulation.trial.setup import set_up
    from dopafed_common.display import showing

    with showing():
        set_up(server, hospitals, address, data, model, accept_ids)


@app.command()
def hospital(home: Home = None) -> None:
    """Join, add the share, approve the study, and stop when it is finished."""
    from dopafed.simulation.trial.hospital import take_part
    from dopafed_common.display import showing

    with showing(with_times=True) as progress:
        typer.echo(take_part(home_folder(home), progress))
