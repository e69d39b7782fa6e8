"""`dopafed study`."""

from pathlib import Path
from typing import Annotated

import typer

from dopafed.commands.options import Home, command_group
from dopafed_common.errors import UserError

app = command_group("Write a study file, and see what it would cost.")


@app.command()
def new(
    file: Annotated[Path | None, typer.Argument(help="The file to make. Default: standard output.")] = None,
    name: Annotated[str, typer.Option(help="The study's name.")] = "my-study",
    classes: Annotated[str, typer.Option(help="Separated by commas.")] = "normal,abnormal",
    hospitals: Annotated[str, typer.Option(help="Separated by commas.")] = "north,east,south",
) -> None:
    """Write a commented study file."""
    from dopafed_common.storage import write_whole
    from dopafed_common.study.file import template

    text = template(name, *([part.strip() for part in names.split(",")] for names in (classes, hospitals)))
    if file is None:
        typer.echo(text, nl=False)
    elif file.exists():
        raise UserError(f"{file} already exists. Choose another name.")
    else:
        write_whole(file, text.encode())
        typer.echo(f"Wrote {file}. Edit it, then check it with `dopafed study plan`.")


@app.command()
def plan(
    file: Annotated[Path, typer.Argument(help="The study file.")] = Path("study.toml"),
    patients: Annotated[
        int | None, typer.Option(min=1, help="Expected over all hospitals. In a study by image, the images.")
    ] = None,
    survey: Annotated[Path | None, typer.Option(metavar="RUN_DIR", help="Or take that number from a survey.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the forecast as JSON.")] = False,
    home: Home = None,
) -> None:
    """Show a study's epsilon and traffic, what its noise will cost, and how many patients are enough."""
    from dopafed.planning import planned

    forecast, words = planned(file, patients, survey, home)
    typer.echo(forecast.model_dump_json(indent=2) if json else words)
