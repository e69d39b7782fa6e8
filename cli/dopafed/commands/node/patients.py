"""The officer's commands about single patients."""

from pathlib import Path
from typing import Annotated

import typer

from dopafed.commands.node.home import By, Note, deciding_in, node_in
from dopafed.commands.options import Home
from dopafed_common.errors import UserError

Ids = Annotated[list[str] | None, typer.Argument(metavar="[PATIENT]...", help="Ids, as the dataset has them.")]
IdFile = Annotated[
    Path | None, typer.Option(help="A file with one id on each line, or a CSV or xlsx file with a column patient.")
]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="Which sheet, if the xlsx file has several.")]
Numbering = Annotated[
    str | None, typer.Option(metavar="NAME", help="Whose ids they are, if the datasets number patients differently.")
]


def exclude(
    patients: Ids = None,
    file: IdFile = None,
    sheet: Sheet = None,
    dataset: Numbering = None,
    anew: Annotated[
        bool, typer.Option("--anew", help="The node's register is lost, and these are all excluded patients.")
    ] = False,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Use these patients no more, from the next round on and for good, and purge them from the node."""
    from dopafed.display import showing
    from dopafed_client.consent import exclusion, outcomes

    with showing():
        outcome = exclusion.exclude(deciding_in(home, by, note), _ids(patients, file, sheet), dataset, anew=anew)
    typer.echo("\n".join([*outcomes.excluded(outcome), "`dopafed node lookup` says which studies have used them."]))
    for warning in outcomes.exclusion_warnings(outcome):
        typer.echo(f"Warning: {warning}", err=True)


def lookup(
    patients: Ids = None, file: IdFile = None, sheet: Sheet = None, dataset: Numbering = None, home: Home = None
) -> None:
    """Say which studies have used these patients."""
    from dopafed_client.consent.uses import histories, history_in_words

    for history in histories(node_in(home), _ids(patients, file, sheet), dataset):
        typer.echo("\n  ".join(history_in_words(history)))


def _ids(patients: list[str] | None, file: Path | None, sheet: str | None) -> list[str]:
    from dopafed_client.consent.id_lists import checked_ids, read_ids

    if lists := [one for one in patients or () if one.lower().endswith((".csv", ".tsv", ".txt", ".xlsx"))]:
        raise UserError(f"{lists[0]} looks like a file. Give it with --file.")
    return [*checked_ids(patients or ()), *(read_ids(file, sheet) if file else ())]
