"""`dopafed`: the commands for one machine, and how every command ends."""

import errno
import importlib.metadata
import io
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import click
import typer

from dopafed.commands import audit, compare, data, node, options, server, study, trial, use
from dopafed.commands.arguments import with_checked_arguments
from dopafed.commands.grouped_help import GroupedHelp
from dopafed.commands.options import Balance, Data, Device, DeviceOption, Student, command_group
from dopafed.commands.reading import (
    BodyPart,
    CtWindowOption,
    Description,
    MeasuredIn,
    Modality,
    MultiLabel,
    PerOption,
    Range,
    ReadingFlags,
    StructuresOption,
    TaskOption,
    parsed_series,
    parsed_task,
    parsed_window,
    with_reading,
)
from dopafed_common.data.links import LOOP
from dopafed_common.errors import RunError, UserError
from dopafed_common.startup import tune_garbage_collector

app = command_group("Private federated learning on medical images. Start with: dopafed demo")
app.add_typer(data.app, name="data")
app.add_typer(study.app, name="study")
app.add_typer(server.app, name="server")
app.add_typer(node.app, name="node")
app.add_typer(trial.app, name="trial")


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


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: runs/demo.")] = None,
) -> None:
    """Train and distil on generated cell images, with no download."""
    from dopafed.simulation.demo import free_folder, run_demo

    out = out or free_folder()
    typer.echo("The demo's images are synthetic. Its scores say nothing about real patients.", err=True)
    samples = run_demo(out)
    _report(out)
    typer.echo(f"Try it on new synthetic cells: {shlex.join(['dopafed', 'predict', str(out), str(samples)])}")
    typer.echo("Add --student to ask the student, and --attention DIR to see where it looks.")


@app.command(cls=GroupedHelp)
@with_reading
def simulate(
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder to make.")],
    study: options.StudyFile = None,
    hospitals: options.Hospitals = None,
    epsilon: Annotated[float | None, typer.Option(help="The privacy budget. Default: 3.")] = None,
    delta: options.Delta = None,
    colluders: options.Colluders = None,
    unit: options.UnitOption = None,
    model: options.Model = None,
    image_size: options.ImageSize = None,
    checkpoint: options.Checkpoint = None,
    tune: options.TuneOption = None,
    start_from: Annotated[
        Path | None, typer.Option(metavar="RUN_DIR", help="Begin from an earlier study's model.")
    ] = None,
    partition: options.Partition = "iid",
    distill: Annotated[
        bool, typer.Option("--distill", help="Spend the budget on teachers' votes, which train a student.")
    ] = False,
    student: Student = None,
    seed: Annotated[int | None, typer.Option(help="Fixes splits and first weights, never noise. Default: 0.")] = None,
    device: DeviceOption = Device.cpu,
    balance: Annotated[Balance | None, typer.Option(help="Find more of the rare classes.")] = None,
    ordered: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The classes as grades in their order, which adds kappa.")
    ] = None,
    multi_label: MultiLabel = None,
    ct_window: CtWindowOption = None,
    per: PerOption = None,
    modality: Modality = None,
    body_part: BodyPart = None,
    series: Description = None,
    task: TaskOption = None,
    bounds: Range = None,
    measured_in: MeasuredIn = None,
    structures: StructuresOption = None,
    survey: Annotated[
        str | None,
        typer.Option(metavar="COLUMN,...", help="Count patients by label and by these columns, and train nothing."),
    ] = None,
    validate: Annotated[
        Path | None, typer.Option(metavar="RUN_DIR", help="Score a finished model at the hospitals, and train nothing.")
    ] = None,
    by: use.By = None,
    adapt: Annotated[bool, typer.Option(help="Score each hospital's own model, alone and adapted.")] = True,
    *,
    reading: ReadingFlags,
) -> None:
    """Run a real server and hospital processes on this machine."""
    from dopafed.simulation import run

    run.simulate(
        data,
        out,
        study=study,
        hospitals=hospitals,
        epsilon=epsilon,
        delta=delta,
        colluders=colluders,
        unit=unit and unit.value,
        model=model,
        image_size=image_size,
        checkpoint=checkpoint,
        tune=tune,
        start_from=start_from,
        partition=partition,
        distill=distill,
        student=student,
        seed=seed,
        device=device.value,
        balance=balance and balance.value,
        ordered=None if ordered is None else [name.strip() for name in ordered.split(",")],
        multi_label=multi_label,
        ct_window=parsed_window(ct_window),
        per=per,
        series=parsed_series(modality, body_part, series),
        survey=None if survey is None else [name.strip() for name in survey.split(",") if name.strip()],
        validate=validate,
        by=by,
        reading=reading,
        **parsed_task(task, bounds, measured_in, structures),
        adapt=adapt,
    )
    _report(out)


for _command in (
    compare.compare,
    audit.audit,
    use.adapt,
    use.predict,
    use.evaluate,
    use.calibrate,
    use.export,
    use.serve,
    use.report,
):
    app.command()(_command)


def _report(out: Path) -> None:
    from dopafed_common.reports.folder import closing_words

    typer.echo(closing_words(out))


def main() -> None:
    tune_garbage_collector()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Threads that spin while they wait make torch several times slower on a machine that has other work.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for stream in (sys.stdout, sys.stderr):  # A locale without ε must not cost a finished run its summary.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(_status(sys.argv[1:]))


def _status(arguments: list[str]) -> int:
    command = with_checked_arguments(typer.main.get_command(app))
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
