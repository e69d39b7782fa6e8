"""`dopafed data`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dopafed.commands.options import Data, command_group
from dopafed.commands.overruling import AcceptIds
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
from dopafed_common.errors import MAX_LISTED, UserError, grouped

app = command_group("Look at a dataset before any study does. Nothing leaves this machine.")


@app.command()
@with_reading
def check(
    data: Data,
    json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    study: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check against this study file's classes, unit and images.")
    ] = None,
    contact_sheet: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Draw a sample of each class, as the model will see it.")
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
    accept_ids: AcceptIds = None,
    *,
    reading: ReadingFlags,
) -> None:
    """Count a dataset, decode every image and list every problem. The status is 2 if there are any."""
    from dopafed.checking.report import as_json, in_words
    from dopafed.checking.sheet import refuse_place, write_sheet
    from dopafed.checking.verdict import Demands, check_data
    from dopafed_common.data.reading import Reading
    from dopafed_common.display import showing

    wanted, declared = parsed_series(modality, body_part, series), parsed_task(task, bounds, measured_in, structures)
    demands = Demands.of(study, multi_label, parsed_window(ct_window), per, wanted, declared)
    if contact_sheet:
        refuse_place(contact_sheet, data)
    with showing() as progress:
        verdict = check_data(data, Reading.checked(reading, "The command"), demands, progress, bool(accept_ids))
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
        raise UserError(f"The data has {causes:,} problem{'s' * (causes > 1)}{where}.{hint}")
