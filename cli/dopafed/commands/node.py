"""`dopafed node`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dopafed.commands.options import Data, Device, DeviceOption, Home, Unit, command_group
from dopafed.commands.overruling import AcceptIds, OtherNumbering, parsed_overruling
from dopafed.commands.reading import (
    Aliases,
    ColumnAliases,
    Columns,
    PerOption,
    ReadingFlags,
    SeriesAliases,
    TaskOption,
    parsed_aliases,
    parsed_columns,
    with_reading,
)
from dopafed.places import home_folder
from dopafed_common.errors import UserError

if TYPE_CHECKING:
    from dopafed_client.home.folder import NodeHome

app = command_group("A hospital's side: join a server, approve studies and take part.")

Digest = Annotated[str, typer.Argument(help="The study's digest, from `dopafed node review`.")]
DatasetName = Annotated[str | None, typer.Option(metavar="NAME", help="Needed if the node has several datasets.")]


def _node(home: Path | None) -> "NodeHome":
    from dopafed_client.home.folder import NodeHome

    return NodeHome(home_folder(home))


@app.command()
def join(invite: Annotated[Path, typer.Argument(help="The NAME.invite file.")], home: Home = None) -> None:
    """Make this hospital's keys, and enrol with the server."""
    from dopafed_client.node import join as enrolment
    from dopafed_common.identity.keys import public_identity

    node = enrolment.join(home_folder(home), invite)
    typer.echo(f"Joined {node.membership.address} as {node.membership.hospital}.")
    typer.echo(f"This hospital's fingerprint is {public_identity(node.identity)}")
    typer.echo("Next: dopafed node add NAME DATA --epsilon-cap E")


@app.command()
def init(name: Annotated[str, typer.Argument(help="The hospital's name in studies.")], home: Home = None) -> None:
    """Instead of join, for a Flower SuperNode: make this hospital's keys."""
    from dopafed_client.node import join as enrolment
    from dopafed_common.identity.keys import public_identity

    node = enrolment.init(home_folder(home), name)
    typer.echo("Send the researcher this line, which has the hospital's fingerprint:", err=True)
    typer.echo(f'hospitals."{name}" = "{public_identity(node.identity)}"')


@app.command()
@with_reading
def add(
    name: Annotated[str, typer.Argument(help="A local name for the dataset.")],
    data: Data,
    epsilon_cap: Annotated[float, typer.Option(help="The most that all studies on it may ever spend.")],
    delta_cap: Annotated[float, typer.Option(help="Likewise for delta.")] = 1e-4,
    unit: Annotated[Unit | None, typer.Option(help="The cap's unit. Default: patient, if the data has ids.")] = None,
    colluders: Annotated[int, typer.Option(help="Charge studies as if this many hospitals side with the server.")] = 1,
    plain_sums: Annotated[
        bool, typer.Option("--plain-sums", help="Add up the studies' epsilon and delta, which allows fewer studies.")
    ] = False,
    per: PerOption = None,
    task: TaskOption = None,
    multi_label: Annotated[
        bool, typer.Option("--multi-label", help="An image can have several findings, such as one in each row.")
    ] = False,
    accept_ids: AcceptIds = None,
    other_numbering: OtherNumbering = None,
    home: Home = None,
    *,
    reading: ReadingFlags,
) -> None:
    """Register a dataset, with its lifetime privacy cap. Every image is decoded, and the ids are checked."""
    from dopafed.display import showing
    from dopafed_client.consent.approval import add_dataset, checked_listing, with_its_task
    from dopafed_common.data.per import Scope, per_named
    from dopafed_common.data.reading import Reading

    node, how = _node(home), Reading.checked(reading | {"multi_label": multi_label}, "The command")
    overruling = parsed_overruling(accept_ids, other_numbering)
    with showing() as progress:
        scope = Scope(per_named(per or ("exam" if unit == "exam" else None)))
        how = with_its_task(data, how, scope, task)
        listing, inspected = checked_listing(data, how, progress, scope)
        dataset = add_dataset(
            node,
            name,
            listing,
            epsilon_cap=epsilon_cap,
            delta_cap=delta_cap,
            unit=unit and unit.value,
            colluders=colluders,
            plain_sums=plain_sums,
            reading=how,
            overruling=overruling,
            inspected=inspected,
        )
    patients = f" of {len({r.patient for r in listing.split('train')}):,} patients" if listing.has_patients else ""
    typer.echo(" ".join(listing.notes), err=True)
    typer.echo(
        f"Added {name}: {len(listing.split('train')):,} {listing.per}s{patients}, "
        f"capped at ε = {epsilon_cap:g} and δ = {delta_cap:g} by {dataset.unit}."
    )


@app.command()
def run(device: DeviceOption = Device.cpu, home: Home = None) -> None:
    """Stay connected, and work on approved studies."""
    node = _node(home)

    from dopafed.display import showing
    from dopafed_client.node.service import run_node

    with showing() as progress:
        run_node(node, node.machine(device.value), progress)


@app.command()
def review(home: Home = None) -> None:
    """Show the proposed studies, and what they would cost."""
    from dopafed_client.consent import review as words

    typer.echo(words.review(_node(home)))


@app.command()
def approve(
    digest: Digest,
    dataset: DatasetName = None,
    changed_keys: Annotated[
        bool, typer.Option("--changed-keys", help="Accept fingerprints that have changed, once you know why.")
    ] = False,
    alias: Aliases = None,
    series_alias: SeriesAliases = None,
    columns: Columns = None,
    column_alias: ColumnAliases = None,
    even_if_empty: Annotated[
        bool, typer.Option("--even-if-empty", help="Take part even if no patient is left to train.")
    ] = False,
    accept_ids: AcceptIds = None,
    other_numbering: OtherNumbering = None,
    home: Home = None,
) -> None:
    """Take part in a study: reserve its budget and freeze its files."""
    from dopafed.display import showing
    from dopafed_client.consent import approval

    with showing() as progress:
        entry = approval.approve(
            _node(home),
            digest,
            dataset,
            changed_keys=changed_keys,
            aliases=parsed_aliases(alias),
            series_aliases=parsed_aliases(series_alias, "--series-alias"),
            columns=parsed_columns(columns),
            column_aliases=parsed_aliases(column_alias, "--column-alias"),
            overruling=parsed_overruling(accept_ids, other_numbering),
            even_if_empty=even_if_empty,
            progress=progress,
        )
    typer.echo(f"Approved {entry.study} on {entry.dataset}, and reserved ε = {entry.epsilon:g} of its cap.")


@app.command()
def withdraw(digest: Digest, home: Home = None) -> None:
    """Release nothing more to a study."""
    from dopafed_client.consent import approval

    account = approval.withdraw(_node(home), digest)
    if account.releases:
        outcome = f"The {account.releases} releases already sent cannot be recalled, so its budget stays spent."
    elif account.failures:
        outcome = "Nothing was released, but a round was begun on the patients' data, so its budget stays spent."
    else:
        outcome = "Nothing was released, so its budget is returned."
    typer.echo(f"Withdrew from {account.approval.study}. {outcome}")


@app.command()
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
    dataset: DatasetName = None,
    home: Home = None,
) -> None:
    """Show every study and its releases, and what each dataset has left."""
    from dopafed_client.consent import ledger_page, settings, statement

    node = _node(home)
    if (spent is None) != (spent_delta is None) or (dataset and spent is None):
        raise UserError("--spent and --spent-delta go together, and --dataset goes with them.")
    if json and html:
        raise UserError("Choose one of --json and --html.")
    if restored:
        settings.mark_restored(node)
    if spent is not None and spent_delta is not None:
        settings.enter_spending(node, dataset, spent, spent_delta)
    if verify:
        typer.echo(statement.verification(node), err=json or html)
    if html:
        typer.echo(ledger_page.ledger_page(node))
    elif json or not verify:
        typer.echo(statement.as_json(node) if json else statement.spending(node))


@app.command()
def policy(
    min_hospitals: Annotated[int | None, typer.Option(help="The fewest hospitals that a round may have.")] = None,
    min_colluders: Annotated[int | None, typer.Option(help="The fewest colluders that a study must allow for.")] = None,
    patient_ids: Annotated[
        bool | None,
        typer.Option("--require-patient-ids/--allow-images", help="Refuse studies by image or exam, or not."),
    ] = None,
    home: Home = None,
) -> None:
    """Show or change what a study must offer before it can be approved here."""
    from dopafed_client.consent.settings import change_policy

    changes = {"min_hospitals": min_hospitals, "min_colluders": min_colluders, "patient_ids": patient_ids}
    now = change_policy(_node(home), changes)
    typer.echo(f"Fewest hospitals in a round: {now.min_hospitals}\nFewest colluders: {now.min_colluders}")
    typer.echo(f"Patient ids: {'required' if now.patient_ids else 'not required'}")
    typer.echo("This applies to approvals from now on. To stop a study that is approved already, withdraw.")


@app.command()
def check(
    invite: Annotated[Path | None, typer.Argument(help="An invitation, to try the connection before joining.")] = None,
    home: Home = None,
) -> None:
    """Try DNS, proxy, TLS, clock, disk, backbone and data, and say how to mend what fails."""
    from dopafed_client.node.check import check_connection, check_machine
    from dopafed_client.node.join import read_invite

    if invite:
        findings = check_connection(read_invite(invite)[1])
    else:
        node = _node(home)
        connection = check_connection(node.credentials()) if node.membership.address else ()
        findings = itertools.chain(connection, check_machine(node))
    failed = []
    for finding in findings:
        verdict = "not tried" if finding.passed is None else "ok" if finding.passed else "FAILED"
        typer.echo(f"{finding.subject:<9} {verdict:<10} {finding.words}")
        failed += [finding.subject] * (finding.passed is False)
    if failed:
        raise UserError(f"These checks failed: {', '.join(failed)}.")


@app.command()
def backbone(
    folder: Annotated[Path, typer.Argument(help="With the backbone's weights and settings.")],
    home: Home = None,
) -> None:
    """Keep a copy of a backbone, for a node without internet."""
    from dopafed_common.inputs.backbones.files import keep_backbone

    sha256 = keep_backbone(folder, _node(home).backbones)
    typer.echo(f"Kept the backbone with hash {sha256}. A study that pins it now needs no download.")
