"""The officer's commands about single patients."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dopafed.commands.node.home import By, Note, deciding_in, node_in
from dopafed.commands.options import Home
from dopafed_common.errors import UserError, listed

if TYPE_CHECKING:
    from dopafed_client.consent.patient_ids import Matches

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
    allow_unknown: Annotated[
        bool, typer.Option("--allow-unknown", help="Confirm the ids that match no patient, for a later export.")
    ] = False,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Use these patients no more, from the next round on and for good, and purge them from the node."""
    from dopafed_client.consent import exclusion, outcomes
    from dopafed_client.consent.patient_ids import matches_in_words
    from dopafed_common.display import showing

    # With its output sent elsewhere, a command could wait on a question that nobody sees.
    can_ask = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
    confirm = _confirm_unknown if can_ask and not allow_unknown else None
    with showing():
        ids = _ids(patients, file, sheet)
        outcome = exclusion.exclude(deciding_in(home, by, note), ids, dataset, anew=anew, confirm=confirm)
    typer.echo("\n".join([*matches_in_words(outcome.matches), *outcomes.excluded(outcome)]))
    if outcome.matches.matched:
        typer.echo("`dopafed node lookup` says which studies have used them.")
    for caution in outcome.cautions:
        typer.echo(f"Warning: {caution}", err=True)
    if outcome.matches.unknown and not (can_ask or allow_unknown):
        raise listed(
            "These ids match no patient. Correct them, or confirm with --allow-unknown that they are meant:",
            list(map(repr, outcome.matches.unknown)),
        )


def _confirm_unknown(matches: "Matches") -> bool:
    from dopafed_client.consent.patient_ids import matches_in_words

    typer.echo("\n".join(matches_in_words(matches)), err=True)
    try:
        return typer.confirm("Exclude them all, with the unknown ids for a later export?", err=True)
    except typer.Abort:
        return False


def lookup(
    patients: Ids = None, file: IdFile = None, sheet: Sheet = None, dataset: Numbering = None, home: Home = None
) -> None:
    """Say which studies have used these patients."""
    from dopafed_client.consent.uses import histories, history_in_words

    for history in histories(node_in(home), _ids(patients, file, sheet), dataset):
        typer.echo("\n  ".join(history_in_words(history)))


def _ids(patients: list[str] | None, file: Path | None, sheet: str | None) -> list[str]:
    from dopafed_client.consent.patient_ids import checked_ids, read_ids

    lists = [one for one in patients or () if one.lower().endswith((".csv", ".tsv", ".txt", ".xlsx"))]
    if lists:
        raise UserError(f"{lists[0]} looks like a file. Give it with --file.")
    return [*checked_ids(patients or ()), *(read_ids(file, sheet) if file else ())]
