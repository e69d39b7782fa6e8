"""The officer's commands about studies."""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from dopafed.commands.node.home import By, DatasetName, Note, deciding_in, node_in
from dopafed.commands.options import Home
from dopafed.commands.reading import Aliases, ColumnAliases, SeriesAliases
from dopafed_client.consent.typed_values import parsed_aliases
from dopafed_common.errors import MAX_LISTED, UserError

Digest = Annotated[str, typer.Argument(help="The study's digest, from `dopafed node review`.")]


def review(
    digest: Annotated[str | None, typer.Argument(help="Show only this study, in full.")] = None, home: Home = None
) -> None:
    """Show the proposed studies, and what they would cost."""
    from dopafed_client.consent import review as words

    typer.echo(words.review(node_in(home), digest))


def approve(
    digest: Digest,
    dataset: DatasetName = None,
    changed_keys: Annotated[
        bool, typer.Option("--changed-keys", help="Approve although a fingerprint differs from its card.")
    ] = False,
    alias: Aliases = None,
    series_alias: SeriesAliases = None,
    column_alias: ColumnAliases = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for a confirmation on a terminal.")] = False,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Take part in a study: embed its images, charge it to the patients who can pay, and freeze its files."""
    from dopafed_client.consent import approval, outcomes
    from dopafed_common.display import showing

    node = deciding_in(home, by, note)
    with ExitStack() as display:

        def confirm(uses: list[str]) -> bool:
            if yes or not sys.stdin.isatty():
                return True
            display.close()  # Its bars would draw over the question.
            typer.echo("\n".join(uses[: MAX_LISTED + 1]), err=True)
            return typer.confirm("Approve the study? The server has not been told of anything yet.", True, err=True)

        entry = approval.approve(
            node,
            digest,
            dataset,
            changed_keys=changed_keys,
            aliases=parsed_aliases(alias),
            series_aliases=parsed_aliases(series_alias, "--series-alias"),
            column_aliases=parsed_aliases(column_alias, "--column-alias"),
            confirm=confirm,
            progress=display.enter_context(showing()),
        )
    typer.echo(outcomes.approved(node, entry))


def decline(digest: Digest, by: By = None, note: Note = None, home: Home = None) -> None:
    """Record that this hospital will not take part in a study, and tell the server."""
    from dopafed_client.consent import approval, outcomes

    typer.echo(outcomes.declined(approval.decline(deciding_in(home, by, note), digest)))


def withdraw(digest: Digest, by: By = None, note: Note = None, home: Home = None) -> None:
    """Release nothing more to a study."""
    from dopafed_client.consent import approval, outcomes

    typer.echo(outcomes.withdrawn(approval.withdraw(deciding_in(home, by, note), digest)))


def policy(
    min_hospitals: Annotated[int | None, typer.Option(help="The fewest hospitals that a round may have.")] = None,
    min_colluders: Annotated[int | None, typer.Option(help="The fewest colluders that a study must allow for.")] = None,
    patient_ids: Annotated[
        bool | None,
        typer.Option("--require-patient-ids/--allow-images", help="Refuse studies by image or exam, or not."),
    ] = None,
    require: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...", help="What a study must state: purpose, institution, contact, ethics; or all, or none."
        ),
    ] = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Show or change what a study must offer before it can be approved here."""
    from dopafed_client.consent.approval import change_policy

    changes = {"min_hospitals": min_hospitals, "min_colluders": min_colluders, "patient_ids": patient_ids}
    now = change_policy(
        deciding_in(home, by, note), changes | {"stated": None if require is None else _subjects(require)}
    )
    typer.echo(f"Fewest hospitals in a round: {now.min_hospitals}\nFewest colluders: {now.min_colluders}")
    typer.echo(f"Patient ids: {'required' if now.patient_ids else 'not required'}")
    typer.echo(f"A study must state: {', '.join(now.stated) or 'nothing'}")
    typer.echo("This applies to approvals from now on. To stop a study that is approved already, withdraw.")


def _subjects(text: str) -> list[str]:
    from dopafed_common.study.about import SUBJECTS

    asked = set(text.lower().replace(",", " ").split())
    if asked not in ({"all"}, {"none"}) and not (asked and asked <= SUBJECTS.keys()):
        raise UserError(f"--require takes some of {', '.join(SUBJECTS)}; or all, or none (found {text!r}).")
    return [subject for subject in SUBJECTS if asked & {subject, "all"}]
