"""Hospital IT's commands, which set a node up, say where its data is and keep it running."""

import itertools
import sys
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from dopafed.commands import options
from dopafed.commands.node.officer import By, Note, deciding_in, node_in
from dopafed.commands.options import Home, text_option
from dopafed_client.consent.typed_values import parsed_overruling
from dopafed_common.errors import UserError
from dopafed_common.places import home_folder

_HAS_PROBLEM, _NOT_RUNNING = 1, 3
_VERDICTS = {None: "not tried", True: "ok", False: "FAILED"}


def join(invite: Annotated[Path, typer.Argument(help="The NAME.invite file.")], home: Home = None) -> None:
    """Make this hospital's keys, and enrol with a server. One home serves any number of them."""
    from dopafed_client.node import join as enrolment
    from dopafed_common.identity.keys import public_identity

    node = enrolment.join(home_folder(home), invite)
    typer.echo(f"Joined {node.membership.address} as {node.membership.hospital}.")
    typer.echo(f"This hospital's fingerprint is {public_identity(node.identity)}")
    typer.echo("Give the other hospitals what `dopafed node card` prints, and `dopafed node trust` theirs.")
    typer.echo("Next: dopafed node add NAME DATA --epsilon-cap E")


def init(name: Annotated[str, typer.Argument(help="The hospital's name in studies.")], home: Home = None) -> None:
    """Instead of join, for a Flower SuperNode: make this hospital's keys."""
    from dopafed_client.node import join as enrolment
    from dopafed_common.identity.keys import public_identity

    node = enrolment.init(home_folder(home), name)
    typer.echo("Send the researcher this line, which has the hospital's fingerprint:", err=True)
    typer.echo(f'hospitals."{name}" = "{public_identity(node.identity)}"')


def run(
    device: options.DeviceOption = "cpu",
    on_request: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", envvar="DOPAFED_ON_REQUEST", help="Run this whenever a study is proposed."),
    ] = None,
    home: Home = None,
) -> None:
    """Stay connected, and work on approved studies."""
    node = node_in(home)

    from dopafed_client.node.service import Notifier, run_node
    from dopafed_common.display import showing

    notifier = Notifier(on_request) if on_request else None
    with showing(with_times=True) as progress:
        run_node(node, node.machine(device), progress, on_request=notifier)


def status(json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False, home: Home = None) -> None:
    """Say whether all is well. The exit status is 0 if so, 1 for a problem, and 3 if the node is not running."""
    from dopafed_client.node.status import status_of, status_words

    found = status_of(node_in(home))
    typer.echo(dumps(found, indent=2) if json else status_words(found))
    if not found["healthy"]:
        is_stopped = found["server"] and not found["running"]
        raise typer.Exit(_NOT_RUNNING if is_stopped else _HAS_PROBLEM)


def backup(
    file: Annotated[Path, typer.Argument(help="The .tar.gz file to make, or - for standard output.")], home: Home = None
) -> None:
    """Save the node's keys, ledger and models, even while it runs."""
    from dopafed_client.consent.recovery import save_backup, write_backup

    node = node_in(home)
    if str(file) == "-":
        if sys.stdout.isatty():
            raise UserError("A backup holds keys, and is not text. Send it to a file or a pipe.")
        entries = write_backup(node, sys.stdout.buffer)
    else:
        entries = save_backup(node, file)
    typer.echo(f"Saved the node with its {entries:,} ledger entries. It holds the node's keys, so guard it.", err=True)


def console(
    port: Annotated[int, typer.Option(min=1, max=65535, help="It listens there, on loopback only.")] = 8002,
    url: Annotated[str | None, text_option("https://HOST", "Where the hospital's own proxy shows the console.")] = None,
    add_user: Annotated[
        str | None, text_option("NAME", "Instead of serving, ask for this person's new password.")
    ] = None,
    remove_user: Annotated[str | None, text_option("NAME", "Instead, end this person's login.")] = None,
    home: Home = None,
) -> None:
    """Serve a page on which the data-protection officer reviews, decides and excludes."""
    from dopafed_client.console.sessions import Users

    node = node_in(home)
    users = Users(node)
    if add_user is not None:
        if sys.stdin.isatty():
            password = typer.prompt("Password", hide_input=True, confirmation_prompt=True)
        else:
            password = sys.stdin.readline()
        name = users.add(add_user, password.rstrip("\r\n"))
        typer.echo(f"{name} can now log in to the console.")
    elif remove_user is not None:
        typer.echo(f"{users.remove(remove_user)} can no longer log in, and is logged out.")
    else:
        from dopafed_client.console.serving import serve_console
        from dopafed_common.display import showing

        with showing(with_times=True):
            serve_console(node, port, url)


def check(
    invite: Annotated[Path | None, typer.Argument(help="An invitation, to try the connection before joining.")] = None,
    home: Home = None,
) -> None:
    """Try DNS, proxy, TLS, clock, disk, backbone and data, and say how to fix what fails."""
    from dopafed_client.node.check import check_connection, check_machine, is_between_studies
    from dopafed_client.node.join import read_invite

    if invite:
        findings = check_connection(read_invite(invite)[1])
    else:
        node = node_in(home)
        connections = (
            check_connection(one.credentials(), between_studies=is_between_studies(node)) for one in node.servers()
        )
        findings = itertools.chain(*connections, check_machine(node))
    failed = []
    for finding in findings:
        typer.echo(f"{finding.subject:<9} {_VERDICTS[finding.passed]:<10} {finding.words}")
        if finding.passed is False:
            failed.append(finding.subject)
    if failed:
        raise UserError(f"These checks failed: {', '.join(failed)}.")


def backbone(
    folder: Annotated[Path, typer.Argument(help="With the backbone's weights and settings.")],
    home: Home = None,
) -> None:
    """Keep a copy of a backbone, for a node without internet."""
    from dopafed_common.inputs.backbones.files import keep_backbone

    sha256 = keep_backbone(folder, node_in(home).backbones)
    typer.echo(f"Kept the backbone with hash {sha256}. A study that pins it now needs no download.")


def cluster(
    address: Annotated[str | None, typer.Argument(help="The Dask scheduler, as tls://HOST:PORT.")] = None,
    ca_file: Annotated[Path | None, options.text_option("FILE", "The cluster's own certificate authority.")] = None,
    certificate: Annotated[Path | None, options.text_option("FILE", "This node's certificate from it.")] = None,
    key: Annotated[Path | None, options.text_option("FILE", "Its key, if that is not in the same file.")] = None,
    off: Annotated[bool, typer.Option("--off", help="Embed on this machine again.")] = False,
    home: Home = None,
) -> None:
    """Hand the embedding of later approvals to the hospital's Dask cluster. Without an address, check that cluster."""
    from dopafed_client.home.cluster import Cluster, cluster_of, connected, keep_cluster

    node = node_in(home)
    if bool(address) != bool(ca_file and certificate) or (off and address):
        raise UserError("Give an address with --ca-file and --certificate, or give --off, or give nothing.")
    chosen = None
    if address and ca_file and certificate:
        files = {"ca_file": ca_file, "certificate": certificate, "key": key or certificate}
        values = {name: str(path.absolute()) for name, path in files.items()}
        chosen = Cluster.checked({"address": address, **values}, "The cluster")
    elif not off:
        chosen = cluster_of(node)
    words = "This node embeds on its own machine."
    if chosen:
        with node.ledger() as ledger, connected(chosen, [one.path for one in ledger.datasets().values()]) as client:
            words = f"Approvals embed on the cluster at {chosen.address}. Its workers now: {len(client.nthreads()):,}."
    keep_cluster(node, chosen)
    typer.echo(words)


@options.with_reading
def add(
    name: Annotated[str, typer.Argument(help="A local name for the dataset.")],
    data: options.Data,
    epsilon_cap: Annotated[
        float, typer.Option(help="The most that all studies may ever spend of one patient's privacy.")
    ],
    delta_cap: Annotated[float, typer.Option(help="Likewise for delta.")] = 1e-4,
    unit: Annotated[
        options.Unit | None, typer.Option(help="The cap's unit. Default: patient. Data without ids needs it.")
    ] = None,
    colluders: Annotated[int, typer.Option(help="Charge studies as if this many hospitals side with the server.")] = 1,
    plain_sums: Annotated[
        bool, typer.Option("--plain-sums", help="Add up the studies' epsilon and delta, which allows fewer studies.")
    ] = False,
    per: options.PerOption = None,
    task: options.TaskOption = None,
    multi_label: options.MultiLabel = None,
    accept_ids: options.AcceptIds = None,
    other_numbering: options.OtherNumbering = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
    *,
    reading: options.ReadingFlags,
) -> None:
    """Read a dataset into a catalogue, and set each of its patients' lifetime cap. The ids are checked."""
    from dopafed_client.catalogue.reading import with_its_task
    from dopafed_client.consent import datasets, outcomes
    from dopafed_common.data.listing import require_no_problems
    from dopafed_common.data.read_options import ReadOptions
    from dopafed_common.display import showing

    node = deciding_in(home, by, note)
    how = ReadOptions.checked(reading | {"multi_label": multi_label}, "The command")
    overruling = parsed_overruling(accept_ids, other_numbering)
    with showing("Reading the dataset") as progress:
        listing, how = with_its_task(data, how, task, per, unit)
        require_no_problems(listing).require_training_images()
        added = datasets.add_dataset(
            node,
            name,
            listing,
            epsilon_cap=epsilon_cap,
            delta_cap=delta_cap,
            unit=unit,
            colluders=colluders,
            plain_sums=plain_sums,
            reading=how,
            overruling=overruling,
            progress=progress,
        )
    typer.echo("\n".join(outcomes.read(node, added)))


@options.with_reading
def update(
    name: Annotated[str, typer.Argument(help="The dataset's name.")],
    task: options.TaskOption = None,
    multi_label: options.MultiLabel = None,
    new_layout: Annotated[
        bool, typer.Option("--new-layout", help="Accept that its labels, ids or splits now come from elsewhere.")
    ] = False,
    anew: Annotated[
        bool, typer.Option("--anew", help="The record of who has spent what is lost. Count all studies for everybody.")
    ] = False,
    accept_ids: options.AcceptIds = None,
    other_numbering: options.OtherNumbering = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
    *,
    reading: options.ReadingFlags,
) -> None:
    """Read a dataset again: new, changed and gone patients. Options that you give are kept from now on."""
    from dopafed_client.consent import datasets, outcomes
    from dopafed_common.display import showing

    node, overruling = deciding_in(home, by, note), parsed_overruling(accept_ids, other_numbering)
    declared = {"task": task, "multi_label": multi_label}
    changes = reading | {key: value for key, value in declared.items() if value is not None}
    with showing("Reading the dataset") as progress:
        updated = datasets.update_dataset(
            node, name, changes, overruling=overruling, new_layout=new_layout, anew=anew, progress=progress
        )
    typer.echo("\n".join(outcomes.read(node, updated)))


def move(
    name: Annotated[str, typer.Argument(help="The dataset's name.")],
    data: options.Data,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Follow a dataset to a new path, with its cap and its approved studies. Move the files yourself first."""
    from dopafed_client.consent.datasets import move_dataset

    entry = move_dataset(deciding_in(home, by, note), name, data)
    typer.echo(f"{name} is now at {entry.path}. It keeps its cap, its spending and its exclusions.")
