"""The commands that show a ledger, and check one."""

from pathlib import Path
from typing import Annotated

import typer

from dopafed.commands.node.home import By, DatasetName, Note, deciding_in
from dopafed.commands.options import Home
from dopafed_common.errors import UserError


def ledger(
    verify: Annotated[bool, typer.Option("--verify", help="Also check the files that it names by hash.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print every entry, each release included.")] = False,
    html: Annotated[bool, typer.Option("--html", help="Print a page for the data-protection officer to file.")] = False,
    restored: Annotated[
        bool, typer.Option("--restored", help="After a restore from backup: close open studies, and block new ones.")
    ] = False,
    spent: Annotated[
        float | None, typer.Option(metavar="EPSILON", help="Enter all that a dataset has spent, which unblocks it.")
    ] = None,
    spent_delta: Annotated[float | None, typer.Option(metavar="DELTA", help="Likewise for delta.")] = None,
    from_export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Or take the spending and the exclusions from a filed --json.")
    ] = None,
    exclusions_confirmed: Annotated[
        bool,
        typer.Option("--exclusions-confirmed", help="After a restore: say that every exclusion has been repeated."),
    ] = False,
    dataset: DatasetName = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Show every study and its releases, and what each dataset's patients have left."""
    from dopafed_client.consent import export, ledger_page, recovery, settings, statement

    node = deciding_in(home, by, note)
    if (spent is None) != (spent_delta is None) or (dataset and spent is None):
        raise UserError("--spent and --spent-delta go together, and --dataset goes with them.")
    if json and html:
        raise UserError("Choose one of --json and --html.")
    if restored:
        settings.mark_restored(node)
    if from_export:
        typer.echo("\n".join(recovery.take_back(node, from_export)), err=True)
    if spent is not None and spent_delta is not None:
        settings.enter_spending(node, dataset, spent, spent_delta)
    if exclusions_confirmed:
        settings.confirm_exclusions(node)
    elif restored or spent is not None:
        typer.echo(
            "A restored node has also forgotten every exclusion since its backup. Repeat those, and then run: dopafed "
            "node ledger --exclusions-confirmed",
            err=True,
        )
    if verify:
        typer.echo(statement.verification(node), err=json or html)
    if html:
        typer.echo(ledger_page.ledger_page(node))
    elif json or not verify:
        typer.echo(export.as_json(node) if json else statement.spending(node))


def verify(
    file: Annotated[Path, typer.Argument(help="What `dopafed node ledger --json` printed.")],
    fingerprint: Annotated[str | None, typer.Option(metavar="HEX", help="The hospital's, as you know it.")] = None,
    after: Annotated[
        str | None, typer.Option(metavar="HASH", help="A last hash that you kept, which the ledger must go on from.")
    ] = None,
    unsigned: Annotated[
        bool, typer.Option("--unsigned", help="Accept an earlier dopafed's export, which has no signature.")
    ] = False,
) -> None:
    """For an auditor: check an exported ledger, on any machine."""
    from dopafed_client.consent import verifying

    typer.echo(verifying.verify(file, fingerprint, after, unsigned=unsigned))
