"""`dopafed server`."""

from contextlib import ExitStack
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from dopafed.commands.options import Device, DeviceOption, Home, command_group
from dopafed_common.errors import UserError
from dopafed_common.places import home_folder

app = command_group("The researcher's side: enrol hospitals and run a study.")

_PAGE = "127.0.0.1:8001"

Hospital = Annotated[str, typer.Argument(help="The hospital's name in studies.")]


@app.command()
def init(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where hospitals will reach this server.")],
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen. Default: that port, on every interface.")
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
    days: Annotated[int, typer.Option(min=1, max=90, help="How long the invitation is good for.")] = 14,
    home: Home = None,
) -> None:
    """Write NAME.invite, which lets one hospital join once."""
    from dopafed_server.enrolment.home import ServerHome

    path = ServerHome(home_folder(home)).invite(name, Path(), days)
    typer.echo(f"Wrote {path}. Send it privately: whoever has it can join as {name}, once, within {days} days.")


@app.command()
def run(
    study: Annotated[Path | None, typer.Argument(help="A study file. Without one, only enrolment is served.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: in the home.")] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Propose the study anew, without this hospital. Repeatable."),
    ] = None,
    round_timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long a round waits for answers.")] = 1800,
    page: Annotated[bool, typer.Option("--page", help=f"Show the report live, at {_PAGE}.")] = False,
    page_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Show it there instead. It has no login.")
    ] = None,
    device: DeviceOption = Device.cpu,
    home: Home = None,
) -> None:
    """Serve enrolment, and run or resume a study."""
    from dopafed_common.display import showing
    from dopafed_common.reports.folder import closing_words
    from dopafed_common.study.file import read_plan
    from dopafed_server.enrolment.home import ServerHome

    server, plan = ServerHome(home_folder(home)), study and read_plan(study)
    if not 0 < round_timeout <= 86_400:
        raise UserError("--round-timeout should be above 0 and at most 86400 seconds.")
    if (page or page_listen or without) and not plan:
        raise UserError("The page and --without are for a study. Give a study file too.")
    absent = sorted(set(without or ()))
    plan = plan and plan.without(absent)

    from dopafed_common.inputs.machine import Machine
    from dopafed_server.service import run_study, serve_enrolment

    with showing(with_times=True) as progress, ExitStack() as pages:
        if not plan:
            serve_enrolment(server)
        folder = out or server.folder / "runs" / "-without-".join([plan.name, *absent])
        typer.echo(f"The run folder is {folder}. If this stops, the same command resumes it.", err=True)
        if page or page_listen:
            from dopafed.web.live import live_page

            url = pages.enter_context(live_page(folder, server, page_listen or _PAGE))
            typer.echo(f"While this runs, its report is at {url}", err=True)
        run_study(server, plan, folder, Machine(server.cache, device.value), progress, round_timeout=round_timeout)
    typer.echo(closing_words(folder))


@app.command()
def status(
    json: Annotated[
        bool, typer.Option("--json", help="Print it as JSON, and exit with 1 if a person is needed.")
    ] = False,
    home: Home = None,
) -> None:
    """Show who is enrolled and connected, and who is awaited and why."""
    from dopafed_server.enrolment.home import ServerHome
    from dopafed_server.status import status_of, status_words

    server = ServerHome(home_folder(home))
    if not json:
        typer.echo(status_words(server))
        return
    typer.echo(dumps(found := status_of(server), indent=2))
    raise typer.Exit(0 if found["healthy"] else 1)


@app.command()
def finish(home: Home = None) -> None:
    """End the latest study now, and keep the model so far."""
    from dopafed_server.enrolment.home import ServerHome

    server = ServerHome(home_folder(home))

    from dopafed_common.display import showing
    from dopafed_common.reports.folder import closing_words
    from dopafed_server.service import finish_study

    with showing() as progress:
        folder = finish_study(server, progress)
    typer.echo(closing_words(folder))


@app.command()
def revoke(name: Hospital, home: Home = None) -> None:
    """End a hospital's enrolment and its connection, or void its invitation."""
    from dopafed_server.enrolment.home import ServerHome

    ServerHome(home_folder(home)).revoke(name)
    typer.echo(f"Revoked {name}. A running study goes on without it, if enough hospitals are left.")
