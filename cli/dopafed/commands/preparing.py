"""The commands that come before a study: `data pull`, `data check`, `study new` and `study plan`."""

from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import dopafed
from dopafed.commands import options
from dopafed.commands.options import text_option
from dopafed_common.errors import MAX_LISTED, UserError, grouped, listed

data_app = options.command_group("Fetch a dataset, and look at it before any study does. Nothing leaves the hospital.")
study_app = options.command_group("Write a study file, and see what it would cost.")


@data_app.command()
@options.with_pacs
def pull(
    table: Annotated[Path, typer.Argument(help="Labels by accession number, StudyInstanceUID or patient id.")],
    url: Annotated[
        str, typer.Option("--from", metavar="URL", help="The PACS: https://HOST/PATH, or dicom://HOST:PORT/AE_TITLE.")
    ],
    out: Annotated[Path, text_option("DIR", "The folder to fill. Give the same one again to resume or to update.")],
    by: Annotated[
        Literal["study", "accession", "patient"] | None,
        typer.Option(help="What names a row's exams. Default: the first of these that the table has."),
    ] = None,
    key_column: Annotated[str | None, text_option("NAME", "The column that has it, if its header is unusual.")] = None,
    patient_column: Annotated[str | None, text_option("NAME", "The column of patient ids, or none.")] = None,
    own_ids: Annotated[
        bool, typer.Option("--own-ids", help="The table's patient ids are not the PACS's, so do not compare them.")
    ] = False,
    sheet: Annotated[str | None, text_option("NAME", "The sheet of an xlsx file.")] = None,
    modality: options.Modality = None,
    body_part: options.BodyPart = None,
    series: options.Description = None,
    move_listen: Annotated[
        str | None, text_option("HOST:PORT", "Use C-MOVE and not C-GET, and receive the images at this address.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the counts and the problems as JSON.")] = False,
    home: options.Home = None,
    *,
    access: dict[str, Any],
) -> None:
    """Fetch a table's exams from a PACS, into a folder for `node add`. The status is 2 if any row is left out."""
    from dopafed.pacs import pull_data
    from dopafed_common.display import showing

    columns = {"by": by, "key_column": key_column, "patient_column": patient_column, "sheet": sheet}
    wanted_series = options.parsed_series(modality, body_part, series) or {}
    pulled = pull_data(
        table,
        url,
        out,
        columns,
        wanted_series,
        access | {"move_listen": move_listen},
        own_ids,
        home,
        showing("Pulling"),
    )
    typer.echo(dumps(pulled, indent=2) if json else pulled.words)
    if pulled["problems"]:
        raise listed(f"Some rows of {table} were not pulled. The same command tries them again:", pulled["problems"])


@data_app.command()
@options.with_reading
@options.with_task
def check(
    data: options.Data,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    study: Annotated[
        Path | None, text_option("FILE", "Check against this study file's classes, unit and images.")
    ] = None,
    contact_sheet: Annotated[
        Path | None, text_option("FILE.png", "Draw a sample of each class, as the model will see it.")
    ] = None,
    multi_label: options.MultiLabel = None,
    ct_window: options.CtWindowOption = None,
    per: options.PerOption = None,
    channels: options.ChannelsOption = None,
    inputs: options.InputsOption = None,
    modality: options.Modality = None,
    body_part: options.BodyPart = None,
    series: options.Description = None,
    accept_ids: options.AcceptIds = None,
    *,
    declared: options.TaskFlags,
    reading: options.ReadingFlags,
) -> None:
    """Count a dataset, decode every image and list every problem. The status is 2 if there are any."""
    from dopafed_common.display import showing

    wanted_series = options.parsed_series(modality, body_part, series)
    if channels is not None:
        declared["model.channels"] = options.parsed_names(channels)
    if inputs is not None:
        declared["model.inputs"] = options.parsed_names(inputs)
    with showing("Checking the data") as progress:
        from dopafed.checking.report import as_json, in_words, refuse_place, write_sheet
        from dopafed.checking.verdict import Demands, check_data
        from dopafed_common.data.read_options import ReadOptions

        demands = Demands.of(study, multi_label, options.parsed_window(ct_window), per, wanted_series, declared)
        if contact_sheet:
            refuse_place(contact_sheet, data)
        verdict = check_data(data, ReadOptions.checked(reading, "The command"), demands, progress, bool(accept_ids))
    limit = None if json else MAX_LISTED
    shown = replace(verdict, problems=grouped(verdict.problems, limit), notes=grouped(verdict.notes, limit))
    typer.echo(as_json(shown) if json else in_words(shown))
    if contact_sheet and verdict.records:
        write_sheet(verdict, demands, contact_sheet)
        typer.echo(f"Wrote {contact_sheet}. It shows patients' images, so keep it with them.", err=True)
    places, causes = len(verdict.problems), len(shown.problems)
    if causes:
        where = f", in {places:,} places" if places > causes else ""
        hint = " With --json, all are named." if limit and places > limit and where else ""
        problems = "1 problem" if causes == 1 else f"{causes:,} problems"
        raise UserError(f"The data has {problems}{where}.{hint}")


@study_app.command()
def new(
    file: Annotated[Path | None, typer.Argument(help="The file to make. Default: standard output.")] = None,
    name: Annotated[str, typer.Option(help="The study's name.")] = "my-study",
    classes: Annotated[str, typer.Option(help="The classes, with commas between.")] = "normal,abnormal",
    hospitals: Annotated[str, typer.Option(help="The hospitals' names, with commas between.")] = "north,east,south",
) -> None:
    """Write a commented study file."""
    from dopafed_common.storage import write_whole
    from dopafed_common.study.file import template

    text = template(name, options.parsed_names(classes), options.parsed_names(hospitals))
    if file is None:
        typer.echo(text, nl=False)
    elif file.exists():
        raise UserError(f"{file} already exists. Choose another name.")
    else:
        write_whole(file, text.encode())
        typer.echo(f"Wrote {file}. Edit it, then check it with `dopafed study plan`.")


@study_app.command()
def plan(
    file: Annotated[Path, typer.Argument(help="The study file.")] = Path("study.toml"),
    patients: Annotated[
        int | None, typer.Option(min=1, help="How many patients all the hospitals have, or images in a study by image.")
    ] = None,
    survey: Annotated[Path | None, text_option("RUN_DIR", "Take the number of patients from a survey instead.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the forecast as JSON.")] = False,
    home: options.Home = None,
) -> None:
    """Show a study's epsilon and traffic, what its noise will cost, and how many patients are enough."""
    from dopafed_common.display import showing

    with showing("Planning"):
        forecast = dopafed.plan_study(file, patients=patients, survey=survey, home=home)
    typer.echo(dumps(forecast, indent=2, ensure_ascii=False) if json else forecast.words)
