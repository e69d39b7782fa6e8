"""`node status`: what a running node notes of itself, and whether all is well. It is quick, and sends nothing."""

import shutil
import threading
import time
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
from dopafed_client.node.worker import Work
from dopafed_common.display import duration
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, absent, unset
from dopafed_common.storage import keep_fresh, read_document, seconds_stale

_INTERVAL = 0.5
_WORTH_TELLING, _FROZEN = 12, 15
"""In seconds. A server asks an undecided hospital every ten, and an import can keep a worker from its heartbeat."""

_Since = Annotated[float | None, Field(exclude_if=absent)]


class Connection(Document):
    """The state of the connection to one server."""

    trouble: str | None = "it is starting"
    """Why there is no connection, or None if there is one."""
    is_fault: bool = False
    answering_since: _Since = None
    """The Unix time at which the current request arrived, unless that was a moment ago."""
    idle_since: _Since = None
    """The same for the last answer, if no request has come since."""

    @classmethod
    def of(cls, line: Line) -> "Connection":
        """Return what there is to tell of a connection."""
        is_answering, since = line.activity
        found = cls(trouble=line.trouble, is_fault=line.is_fault)
        if line.trouble or time.time() - since < _WORTH_TELLING:
            return found
        return found.model_copy(update={"answering_since" if is_answering else "idle_since": since})


class Report(Connection):
    """What a running node writes of itself. Its own `trouble` is that of the connection to the first server."""

    format: Literal[1] = 1
    worker_frozen_since: _Since = None
    further: Annotated[dict[str, Connection], Field(exclude_if=unset)] = Field(default={})
    """The other connections, by the name of each server's folder."""
    faults: dict[str, str] = Field(default={})
    """The node's troubles by subject, which for a study is its digest."""


@contextmanager
def reporting(home: NodeHome, lines: dict[Path, Line], troubles: Troubles, work: Work) -> Iterator[None]:
    """Keep the node's report on the disk up to date while the block runs."""
    path, stop = home.folder / STATUS, threading.Event()

    def keep_up() -> None:
        while not stop.is_set():
            connections = {folder.name: Connection.of(line) for folder, line in lines.copy().items()}
            first, heard = connections.pop(home.folder.name, Connection()), work.silent_since()
            frozen_since = heard if heard and time.time() - heard > _FROZEN else None
            faults = troubles.current.copy()
            report = Report(**dict(first), worker_frozen_since=frozen_since, further=connections, faults=faults)
            with suppress(OSError):  # `node status` looks at the disk itself.
                keep_fresh(path, report.encoded(), private=True)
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
        servers.append(_of_a_server(address, line, expires))
    status |= servers[0] if servers else _of_a_server(None, Connection(), None)
    status["servers"] = servers
    if servers and not is_running:
        problems.append("The node is not running. Start it with `dopafed node run`.")
    if is_running:
        problems += _of_the_processes(path, report)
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


def _of_a_server(address: str | None, line: Connection, expires: str | None) -> dict[str, Any]:
    return {
        "server": address,
        "connected": line.trouble is None,
        "certificate_expires": expires,
        "answering_seconds": line.answering_since and round(time.time() - line.answering_since),
        "idle_seconds": line.idle_since and round(time.time() - line.idle_since),
    }


def _of_the_processes(path: Path, report: Report) -> Iterator[str]:
    advice = "The machine may lack memory. If this lasts, restart the node."
    stale = seconds_stale(path)
    if stale:
        yield f"The node has shown no sign of life for {duration(stale)}. {advice}"
    elif report.worker_frozen_since:
        silence = duration(time.time() - report.worker_frozen_since)
        yield f"The process that does the studies' work has not answered for {silence}. {advice}"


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
        "requests": [
            digest for digest in home.proposal_digests() if digest not in decided and not home.is_withdrawn(digest)
        ],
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
    lines += [
        f"Study {one['name']}: {one['releases']} of {one['planned']} releases sent. It has no model yet."
        for one in status["studies"]
    ]
    for one in status["servers"]:
        if one["answering_seconds"]:
            lines.append(f"{one['server']} has been waiting for this node for {duration(one['answering_seconds'])}.")
        elif one["idle_seconds"] and status["studies"]:
            lines.append(f"This node owes {one['server']} no answer, and has waited {duration(one['idle_seconds'])}.")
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
