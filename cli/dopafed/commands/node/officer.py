"""The data-protection officer's commands: about studies, patients, cards and the ledger."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dopafed.commands.options import Aliases, ChannelAliases, ColumnAliases, Home, SeriesAliases, text_option
from dopafed_client.consent.typed_values import parsed_aliases
from dopafed_common.errors import MAX_LISTED, UserError, listed
from dopafed_common.places import home_folder

if TYPE_CHECKING:
    from dopafed_client.consent.patient_ids import Matches
    from dopafed_client.home.folder import NodeHome

DatasetName = Annotated[str | None, text_option("NAME", "Needed if the node has several datasets.")]
By = Annotated[str | None, text_option("NAME", "Who decides, for the ledger. Default: your account.")]
Note = Annotated[str | None, text_option("TEXT", "A note for the ledger. Name no patient.")]
Digest = Annotated[str, typer.Argument(help="The study's digest, from `dopafed node review`.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="[PATIENT]...", help="Ids, as the dataset has them.")]
IdFile = Annotated[
    Path | None, typer.Option(help="A file with one id on each line, or a CSV or xlsx file with a column patient.")
]
Sheet = Annotated[str | None, text_option("NAME", "Which sheet, if the xlsx file has several.")]
Numbering = Annotated[
    str | None, text_option("NAME", "Whose ids they are, if the datasets number patients differently.")
]


def node_in(home: Path | None) -> "NodeHome":
    """Open the node in a home, for a command that records no decision."""
    from dopafed_client.home.folder import NodeHome

    return NodeHome(home_folder(home))


def deciding_in(home: Path | None, by: str | None, note: str | None) -> "NodeHome":
    """Open the node in a home, for a command whose decision the ledger records with `by` and `note`."""
    from dopafed.node import deciding_home

    return deciding_home(home_folder(home), by, note)


def review(
    digest: Annotated[str | None, typer.Argument(help="Show only this study, in full.")] = None, home: Home = None
) -> None:
    """Show the proposed studies, and what they would cost."""
    from dopafed_client.consent.review import review as review_text

    typer.echo(review_text(node_in(home), digest))


def approve(
    digest: Digest,
    dataset: DatasetName = None,
    changed_keys: Annotated[
        bool, typer.Option("--changed-keys", help="Approve although a fingerprint differs from its card.")
    ] = False,
    alias: Aliases = None,
    series_alias: SeriesAliases = None,
    channel_alias: ChannelAliases = None,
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
            channel_aliases=parsed_aliases(channel_alias, "--channel-alias"),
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
        text_option("A,B,...", "What a study must state: purpose, institution, contact, ethics; or all, or none."),
    ] = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Show or change what a study must offer before it can be approved here."""
    from dopafed_client.consent.approval import change_policy

    changes = {"min_hospitals": min_hospitals, "min_colluders": min_colluders, "patient_ids": patient_ids}
    stated = None if require is None else _subjects(require)
    now = change_policy(deciding_in(home, by, note), changes | {"stated": stated})
    typer.echo(f"Fewest hospitals in a round: {now.min_hospitals}\nFewest colluders: {now.min_colluders}")
    typer.echo(f"Patient ids: {'required' if now.patient_ids else 'not required'}")
    typer.echo(f"A study must state: {', '.join(now.stated) or 'nothing'}")
    typer.echo("This applies to approvals from now on. To stop a study that is approved already, withdraw.")


def _subjects(text: str) -> list[str]:
    from dopafed_common.study.plan import SUBJECTS

    asked = set(text.lower().replace(",", " ").split())
    if asked not in ({"all"}, {"none"}) and not (asked and asked <= SUBJECTS.keys()):
        raise UserError(f"--require takes some of {', '.join(SUBJECTS)}; or all, or none (found {text!r}).")
    return [subject for subject in SUBJECTS if asked & {subject, "all"}]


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


def card(home: Home = None) -> None:
    """Print this hospital's card, to give to the other hospitals directly."""
    from dopafed_client.consent.cards import own_card

    typer.echo(own_card(node_in(home)).encoded().decode(), nl=False)


def trust(
    cards: Annotated[list[str], typer.Argument(metavar="CARD...", help="A file, or the hospital's own https address.")],
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Share the noise with other hospitals. Take each card from that hospital, and never from the researcher."""
    from dopafed_client.consent import cards as consent

    typer.echo("\n".join(consent.trust(deciding_in(home, by, note), cards)))


def distrust(
    name: Annotated[str, typer.Argument(help="The hospital's name on its card.")],
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Stop sharing the noise with a hospital."""
    from dopafed_client.consent import cards as consent

    typer.echo(consent.distrust(deciding_in(home, by, note), name))


def ledger(
    verify: Annotated[bool, typer.Option("--verify", help="Also check the files that it names by hash.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print every entry, each release included.")] = False,
    html: Annotated[bool, typer.Option("--html", help="Print a page for the data-protection officer to file.")] = False,
    restored: Annotated[
        bool, typer.Option("--restored", help="After a restore from backup: close open studies, and block new ones.")
    ] = False,
    spent: Annotated[
        float | None, text_option("EPSILON", "Enter all that a dataset has spent, which unblocks it.")
    ] = None,
    spent_delta: Annotated[float | None, text_option("DELTA", "Likewise for delta.")] = None,
    from_export: Annotated[
        Path | None, text_option("FILE", "Or take the spending and the exclusions from a filed --json.")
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
    from dopafed_client.consent import export, ledger_page, recovery, statement

    node = deciding_in(home, by, note)
    if (spent is None) != (spent_delta is None) or (dataset and spent is None):
        raise UserError("--spent and --spent-delta go together, and --dataset goes with them.")
    if json and html:
        raise UserError("Choose one of --json and --html.")
    if restored:
        recovery.mark_restored(node)
    if from_export:
        typer.echo("\n".join(recovery.take_back(node, from_export)), err=True)
    if spent is not None and spent_delta is not None:
        recovery.enter_spending(node, dataset, spent, spent_delta)
    if exclusions_confirmed:
        recovery.confirm_exclusions(node)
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
    elif json:
        typer.echo(export.as_json(node))
    elif not verify:
        typer.echo(statement.spending(node))


def verify(
    file: Annotated[Path, typer.Argument(help="What `dopafed node ledger --json` printed.")],
    fingerprint: Annotated[str | None, text_option("HEX", "The hospital's, as you know it.")] = None,
    after: Annotated[
        str | None, text_option("HASH", "A last hash that you kept, which the ledger must go on from.")
    ] = None,
    unsigned: Annotated[
        bool, typer.Option("--unsigned", help="Accept an earlier dopafed's export, which has no signature.")
    ] = False,
) -> None:
    """For an auditor: check an exported ledger, on any machine."""
    from dopafed_client.consent import export

    typer.echo(export.verify(file, fingerprint, after, unsigned=unsigned))
