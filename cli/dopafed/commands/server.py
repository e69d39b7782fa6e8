"""`dopafed server`: the researcher's commands for a real deployment."""

from json import dumps
from pathlib import Path
from typing import Annotated

import typer

import dopafed
from dopafed.commands.options import DeviceOption, Home, command_group, text_option
from dopafed_common.errors import UserError
from dopafed_common.places import home_folder

app = command_group("The researcher's side: enrol hospitals and run studies.")

_PAGE = "127.0.0.1:8001"

Hospital = Annotated[str, typer.Argument(help="The hospital's name in studies.")]
RunFolder = Annotated[Path | None, text_option("DIR", "The run folder. Default: one in the server's home.")]
Without = Annotated[list[str] | None, text_option("NAME", "Propose the study anew, without this hospital. Repeatable.")]
_NAMING = "The study's name, the start of its digest, or its run folder."


@app.command()
def init(
    address: Annotated[str, text_option("HOST:PORT", "Where hospitals will reach this server.")],
    listen: Annotated[
        str | None, text_option("HOST:PORT", "Where to listen. Default: that port, on every interface.")
    ] = None,
    home: Home = None,
) -> None:
    """Make the server's keys and certificate authority."""
    from dopafed_server.enrolment.home import ServerHome

    server = ServerHome.create(home_folder(home), address, listen)
    typer.echo(f"Made a server for {address} in {server.folder}. Next: dopafed server invite NAME")


@app.command()
def invite(
    name: Hospital,
    days: Annotated[int, typer.Option(min=1, max=90, help="How many days the invitation is good for.")] = 14,
    home: Home = None,
) -> None:
    """Write NAME.invite, which lets one hospital join once."""
    from dopafed.researcher import server_in

    path = server_in(home).invite(name, Path(), days)
    typer.echo(f"Wrote {path}. Send it privately: whoever has it can join as {name}, once, within {days} days.")


@app.command()
def run(
    study: Annotated[
        Path | None, typer.Argument(help="A study file. Without one, the server runs those that are submitted.")
    ] = None,
    out: RunFolder = None,
    without: Without = None,
    round_timeout: Annotated[float, text_option("SECONDS", "How long a round waits for answers, at most.")] = 1800,
    patience: Annotated[float, text_option("SECONDS", "How far any hospital may fall behind its usual pace.")] = 5,
    page: Annotated[bool, typer.Option("--page", help=f"Show the report live, at {_PAGE}.")] = False,
    page_listen: Annotated[
        str | None, text_option("HOST:PORT", "Show the live report at this address. It has no login.")
    ] = None,
    device: DeviceOption = "cpu",
    home: Home = None,
) -> None:
    """Serve enrolment, and run or resume one study, or all that are submitted."""
    from dopafed.researcher import run_study, serve
    from dopafed_common.display import showing

    limits = {"round_timeout": round_timeout, "patience": patience}
    for name, seconds in limits.items():
        if not 0 < seconds <= 86_400:
            raise UserError(f"--{name.replace('_', '-')} should be above 0 and at most 86400 seconds.")
    if page:
        page_listen = page_listen or _PAGE
    if study is None:
        if out or without:
            raise UserError("--out and --without are for one study. Give a study file too, or use `server submit`.")
        with showing(with_times=True) as progress:
            serve(home, device, progress, page_listen, **limits)
    with showing("Running the study", with_times=True) as progress:
        result = run_study(study, out, home, device, progress, without or (), page_listen, **limits)
    typer.echo(result.words)


@app.command()
def submit(
    study: Annotated[Path, typer.Argument(help="A study file.")],
    out: RunFolder = None,
    without: Without = None,
    home: Home = None,
) -> None:
    """Add a study to a server that runs without a study file, or resume one that has stopped."""
    from dopafed.researcher import submit_study
    from dopafed_common.display import showing

    with showing("Checking the study"):
        submitted = submit_study(study, out, home, without or ())
    typer.echo(submitted.words)


@app.command()
def studies(
    json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False, home: Home = None
) -> None:
    """List the server's studies, and how each stands."""
    from dopafed.researcher import list_studies

    found = list_studies(home)
    typer.echo(dumps(found, indent=2) if json else found.words)


@app.command()
def status(
    json: Annotated[
        bool, typer.Option("--json", help="Print the status as JSON, and exit with 1 if a person is needed.")
    ] = False,
    home: Home = None,
) -> None:
    """Show who is enrolled and connected, and who is awaited and why."""
    found = dopafed.server_status(home)
    typer.echo(dumps(found, indent=2) if json else found.words)
    if json and not found["healthy"]:
        raise typer.Exit(1)


@app.command()
def finish(
    study: Annotated[str | None, typer.Argument(help=f"{_NAMING} Default: the only one that is open.")] = None,
    home: Home = None,
) -> None:
    """End a study now, and keep the model so far."""
    from dopafed.researcher import finish_study
    from dopafed_common.display import showing

    with showing("Finishing the study") as progress:
        result = finish_study(study, home, progress)
    typer.echo(result.words)


@app.command()
def withdraw(study: Annotated[str, typer.Argument(help=_NAMING)], home: Home = None) -> None:
    """End a study without a model, and tell its hospitals."""
    from dopafed.researcher import withdraw_study

    typer.echo(withdraw_study(study, home).words)


@app.command()
def revoke(name: Hospital, home: Home = None) -> None:
    """End a hospital's enrolment and its connection, or void its invitation."""
    from dopafed.researcher import server_in

    server_in(home).revoke(name)
    typer.echo(f"Revoked {name}. A running study goes on without it, if enough hospitals are left.")
