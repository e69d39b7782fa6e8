"""`dopafed`: the tree of commands, and how every command ends."""

import errno
import importlib.metadata
import io
import os
import signal
import sys
from typing import Annotated

import click
import typer

from dopafed.commands import node, preparing, server, simulating, use
from dopafed.commands.options import command_group
from dopafed_common import tune_garbage_collector
from dopafed_common.data.links import LOOP
from dopafed_common.errors import RunError, UserError

app = command_group("Private federated learning on medical images. Start with: dopafed demo")
app.command()(simulating.demo)
app.command(cls=simulating.SimulateCommand)(simulating.simulate)
for _command in (
    *(simulating.compare, simulating.audit),
    *(use.adapt, use.predict, use.evaluate, use.calibrate, use.export, use.serve, use.report),
):
    app.command()(_command)
app.add_typer(preparing.data_app, name="data")
app.add_typer(preparing.study_app, name="study")
app.add_typer(server.app, name="server")
app.add_typer(node.app, name="node")
app.add_typer(simulating.trial_app, name="trial")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"dopafed {importlib.metadata.version('dopafed')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    tune_garbage_collector()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Threads that spin while they wait make torch several times slower on a machine that has other work.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for stream in (sys.stdout, sys.stderr):  # A locale without ε must not cost a finished run its summary.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(_status(sys.argv[1:]))


def _status(arguments: list[str]) -> int:
    """Run a command. Return 0 for success, 2 for a user's mistake, 1 for another failure, or 128 plus a signal."""
    command = typer.main.get_command(app)
    try:
        with command.make_context("dopafed", arguments) as context:
            command.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as early:
        return early.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, RunError, OSError, RuntimeError) as error:
        # Path.resolve turns the system's error for a loop into a RuntimeError.
        cause = error.__context__ if type(error) is RuntimeError else error
        if isinstance(cause, OSError) and cause.errno == errno.ELOOP:
            typer.echo(f"Error: {cause.filename} {LOOP}", err=True)
            return 2
        if isinstance(error, RuntimeError):
            raise
        typer.echo(f"Error: {error}", err=True)
        wrong_path = PermissionError | FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError
        is_too_long = isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG
        return 2 if isinstance(error, UserError | wrong_path) or is_too_long else 1
    except KeyboardInterrupt:
        typer.echo("Interrupted. Everything that this command started has stopped.", err=True)
        return 130
    return 0
