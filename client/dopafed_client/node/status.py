"""`node status`: what a running node notes of itself, and whether all is well. It is quick, and sends nothing."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from dopafed_client.boundary.caps import percent
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.standing import CONFIRM_EXCLUSIONS
from dopafed_client.catalogue.skipped import problems_of
from dopafed_client.catalogue.stored import has_catalogue
from dopafed_client.consent.allowance import Allowance
from dopafed_client.home.folder import STATUS, NodeHome, network_disk
from dopafed_client.home.register import read_register
from dopafed_client.node.participant import EXCLUSION_FAILED, MIN_ROOM
from dopafed_client.node.troubles import Line, Troubles
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, unset
from dopafed_common.storage import read_document, write_whole

_INTERVAL = 0.5


class Connection(Document):
    """The state of the connection to one server."""

    trouble: str | None = "it is starting"
    """Why there is no connection, or None if there is one."""
    is_fault: bool = False


class Report(Connection):
    """What a running node writes of itself. Its own `trouble` is that of the connection to the first server."""

    format: Literal[1] = 1
    further: Annotated[dict[str, Connection], Field(exclude_if=unset)] = Field(default={})
    """The other connections, by the name of each server's folder."""
    faults: dict[str, str] = Field(default={})
    """The node's troubles by subject, which for a study is its digest."""


@contextmanager
def reporting(home: NodeHome, lines: dict[Path, Line], troubles: Troubles) -> Iterator[None]:
    """Keep the node's report on the disk up to date while the block runs."""
    path, stop = home.folder / STATUS, threading.Event()

    def keep_up() -> None:
        written = None
        while not stop.is_set():
            connections = {
                folder.name: Connection(trouble=line.trouble, is_fault=line.is_fault)
                for folder, line in lines.copy().items()
            }
            first = connections.pop(home.folder.name, Connection())
            report = Report(**dict(first), further=connections, faults=troubles.current.copy())
            with suppress(OSError):  # `node status` looks at the disk itself.
                if report != written:
                    write_whole(path, report.encoded(), private=True)
                    written = report
            stop.wait(_INTERVAL)

    thread = threading.Thread(target=keep_up, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def status_of(home: NodeHome) -> dict[str, Any]:
    """Return what `node status --json` prints."""
    is_running, path = home.is_running(), home.folder / STATUS
    report = read_document(Report, path, "Restart the node.") if is_running and path.exists() else Report()
    status: dict[str, Any] = {"format": 1, "version": version("dopafed"), "hospital": home.membership.hospital}
    status |= {"running": is_running, "requests": [], "studies": [], "datasets": [], "excluded": 0}
    status |= {"trusted": [], "notes": []}
    problems, servers, lines = list(_of_the_disk(home)), [], {}
    for view in home.servers():
        address, expires = view.membership.address, None
        is_first = view.server_folder == home.folder
        line = report if is_first else report.further.get(view.server_folder.name, Connection())
        lines[address] = line
        try:
            credentials = view.credentials()
            expires = credentials.require_sound().not_valid_after_utc.isoformat()
            problems += filter(None, [credentials.out_of_date()])
        except UserError as error:
            problems.append(str(error))
        servers.append({"server": address, "connected": line.trouble is None, "certificate_expires": expires})
    status |= servers[0] if servers else {"server": None, "connected": False, "certificate_expires": None}
    status["servers"] = servers
    if servers and not is_running:
        problems.append("The node is not running. Start it with `dopafed node run`.")
    try:
        with home.ledger() as ledger:
            status |= _from_the_ledger(home, ledger)
            problems += _of_the_work(home, ledger, report)
            if is_running:
                problems += _of_the_connections(ledger, lines)
            ledger.require_writable()
            exclusions = ledger.exclusions()
            if exclusions:
                status["excluded"] = len(read_register(home, exclusions).patients)
    except UserError as error:
        problems.append(str(error))
    return status | {"healthy": not problems, "problems": list(dict.fromkeys(problems))}


def _of_the_disk(home: NodeHome) -> Iterator[str]:
    if shutil.disk_usage(home.folder).free < MIN_ROOM:
        yield f"The disk of {home.folder} is full."
    yield from filter(None, [network_disk(home.folder)])
    if home.failed_exclusions():
        yield EXCLUSION_FAILED


def _from_the_ledger(home: NodeHome, ledger: Ledger) -> dict[str, Any]:
    accounts, caps = ledger.accounts(), ledger.caps()
    decided = {*accounts, *ledger.declined()}
    latest = next(reversed(accounts.values()), None)
    allowances = [Allowance(caps, name) for name in caps.datasets]
    return {
        "requests": [digest for digest in home.proposal_digests() if digest not in decided],
        "notes": problems_of(home, latest.approval) if latest and latest.closed else [],
        "trusted": sorted(ledger.trusted()),
        "studies": [
            {"name": account.approval.study, "digest": digest, "releases": account.releases, "planned": account.planned}
            for digest, account in accounts.items()
            if not account.closed
        ],
        "datasets": [
            {
                "name": allowance.name,
                "share_spent": float(allowance.share_spent()),
                "patients": allowance.patients,
                "patients_with_budget": allowance.with_budget(),
            }
            for allowance in allowances
        ],
    }


def _of_the_work(home: NodeHome, ledger: Ledger, report: Report) -> Iterator[str]:
    accounts = ledger.accounts()
    for name, dataset in ledger.datasets().items():
        if not Path(dataset.path).exists():
            yield f"The dataset {name} is absent from {dataset.path}. Mount it, or run `dopafed node move`."
        if not has_catalogue(home, ledger, name):
            yield f"The dataset {name} has no catalogue, which approval needs. Run `dopafed node update {name}`."
        if ledger.is_blocked(name):
            yield f"The dataset {name} is blocked since a restore, until its spending is entered."
    for account in accounts.values():
        if not account.closed:
            yield from problems_of(home, account.approval)
    if ledger.has_unconfirmed_exclusions():
        yield CONFIRM_EXCLUSIONS
    if not home.mark_file.write(ledger.mark()):
        yield (
            f"This node cannot write to {home.mark_file.path.parent}, so it may not notice if an older copy of its "
            "home is put back. Set DOPAFED_MARKS to a folder outside the home that it can write."
        )
    for subject, words in report.faults.items():
        if subject not in accounts or not accounts[subject].closed:
            yield words.partition("\n")[0]


def _of_the_connections(ledger: Ledger, lines: dict[str | None, Connection]) -> Iterator[str]:
    """Yield the connections' problems. A server may be silent between studies, but an open study needs one."""
    waiting = [account.approval.study for account in ledger.accounts().values() if not account.closed]
    is_stalled = waiting and all(line.trouble for line in lines.values())
    during = f", although {waiting[0]} is approved and not finished" if is_stalled else ""
    for address, line in lines.items():
        if line.trouble and (line.is_fault or is_stalled):
            server = f"the server {address}" if len(lines) > 1 else "the server"
            yield f"There is no connection to {server}{during}: {line.trouble}"


def status_words(status: dict[str, Any]) -> str:
    """Return the text of `node status`, from what `status_of` has returned."""
    if not status["server"]:
        state = "has joined no dopafed server, and works only under a SuperNode"
    elif status["connected"]:
        state = f"is running, and connected to {status['server']}"
    elif status["running"]:
        state = f"is running, and waiting for {status['server']}"
    else:
        state = "is not running"
    lines = [f"The node of {status['hospital']} {state}."]
    lines += [
        f"It has also joined {one['server']}, and is {'connected' if one['connected'] else 'not connected'} to it."
        for one in status["servers"][1:]
    ]
    lines.append(f"It holds the cards of: {', '.join(status['trusted']) or 'no other hospital'}.")
    waiting = len(status["requests"])
    if waiting:
        lines.append(f"Requests that wait for a decision: {waiting}. Read them with `dopafed node review`.")
    lines += [f"Study {one['name']}: {one['releases']} of {one['planned']} releases sent." for one in status["studies"]]
    lines += [
        f"Dataset {one['name']}: {one['patients_with_budget']:,} of {one['patients']:,} have budget left, and the most "
        f"that one has spent is {percent(one['share_spent'])}."
        for one in status["datasets"]
        if one["patients"] is not None
    ]
    lines += [f"Note: {words}" for words in status["notes"]]
    lines += [f"Problem: {words}" for words in status["problems"]]
    if not status["problems"]:
        lines.append("All is well.")
    return "\n".join(lines)
