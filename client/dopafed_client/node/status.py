"""`node status`: what a running node notes of itself, and whether all is well. It is quick, and sends nothing."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from dopafed_client.boundary.caps import percent
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.catalogue.stored import has_catalogue
from dopafed_client.consent.allowance import Allowance
from dopafed_client.home.disk import network_disk
from dopafed_client.home.folder import STATUS, NodeHome
from dopafed_client.home.register import read_register
from dopafed_client.node.line import Line
from dopafed_client.node.participant import LEAST_ROOM
from dopafed_client.node.troubles import Troubles
from dopafed_common.errors import UserError
from dopafed_common.schema import Document
from dopafed_common.storage import read_document, write_whole

_INTERVAL = 0.5


class Report(Document):
    format: Literal[1] = 1
    trouble: str | None = "it is starting"
    """Why there is no connection, or None if there is one."""
    is_fault: bool = False
    faults: dict[str, str] = Field(default={})
    """By subject, which for a study is its digest."""


@contextmanager
def reporting(home: NodeHome, line: Line, troubles: Troubles) -> Iterator[None]:
    path, stop = home.folder / STATUS, threading.Event()

    def keep_up() -> None:
        written = None
        while not stop.is_set():
            report = Report(trouble=line.trouble, is_fault=line.is_fault, faults=troubles.current.copy())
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
    is_running, member, path = home.is_running(), home.membership, home.folder / STATUS
    report = read_document(Report, path, "Restart the node.") if is_running and path.exists() else Report()
    status: dict[str, Any] = {"format": 1, "version": version("dopafed"), "hospital": member.hospital}
    status |= {"server": member.address, "running": is_running, "connected": report.trouble is None}
    status |= {"certificate_expires": None, "requests": [], "studies": [], "datasets": [], "excluded": 0}
    status |= {"trusted": []}
    problems = list(_of_the_disk(home))
    if member.address:
        try:
            status["certificate_expires"] = home.credentials().require_sound().not_valid_after_utc.isoformat()
            problems += filter(None, [home.credentials().out_of_date()])
        except UserError as error:
            problems.append(str(error))
        if not is_running:
            problems.append("The node is not running. Start it with `dopafed node run`.")
    try:
        with closing(home.ledger()) as ledger:
            status |= _from_the_ledger(home, ledger)
            problems += _of_the_work(home, ledger, report, is_running)
            ledger.require_writable()
            if exclusions := ledger.exclusions():
                status["excluded"] = len(read_register(home, exclusions).patients)
    except UserError as error:
        problems.append(str(error))
    return status | {"healthy": not problems, "problems": problems}


def _of_the_disk(home: NodeHome) -> Iterator[str]:
    if shutil.disk_usage(home.folder).free < LEAST_ROOM:
        yield f"The disk of {home.folder} is full."
    if problem := network_disk(home.folder):
        yield problem


def _from_the_ledger(home: NodeHome, ledger: Ledger) -> dict[str, Any]:
    accounts, caps = ledger.accounts(), ledger.caps()
    decided = {*accounts, *ledger.declined()}
    return {
        "requests": [digest for digest in home.proposal_digests() if digest not in decided],
        "trusted": sorted(ledger.trusted()),
        "studies": [
            {"name": account.approval.study, "digest": digest, "releases": account.releases}
            | {"planned": sum(stage.rounds for stage in account.approval.stages)}
            for digest, account in accounts.items()
            if not account.closed
        ],
        "datasets": [
            {"name": name, "share_spent": float(own.share_spent())}
            | {"patients": own.patients, "patients_with_budget": own.with_budget()}
            for name in caps.datasets
            for own in [Allowance(caps, name)]
        ],
    }


def _of_the_work(home: NodeHome, ledger: Ledger, report: Report, is_running: bool) -> Iterator[str]:
    accounts = ledger.accounts()
    for name, dataset in ledger.datasets().items():
        if not Path(dataset.path).exists():
            yield f"The dataset {name} is absent from {dataset.path}. Mount it, or run `dopafed node move`."
        if not has_catalogue(home, ledger, name):
            yield f"The dataset {name} has no catalogue, which approval needs. Run `dopafed node update {name}`."
        if ledger.is_blocked(name):
            yield f"The dataset {name} is blocked since a restore, until its spending is entered."
    for subject, words in report.faults.items():
        if subject not in accounts or not accounts[subject].closed:
            yield words.partition("\n")[0]
    waiting = [account.approval.study for account in accounts.values() if not account.closed]
    if is_running and report.trouble and (report.is_fault or waiting):
        during = f", although {waiting[0]} is approved and not finished" if waiting else ""
        yield f"There is no connection to the server{during}: {report.trouble}"


def status_words(status: dict[str, Any]) -> str:
    if not status["server"]:
        state = "has joined no dopafed server, and works only under a SuperNode"
    elif status["connected"]:
        state = f"is running, and connected to {status['server']}"
    else:
        state = f"is running, and waiting for {status['server']}" if status["running"] else "is not running"
    lines = [f"The node of {status['hospital']} {state}."]
    lines.append(f"It holds the cards of: {', '.join(status['trusted']) or 'no other hospital'}.")
    if waiting := len(status["requests"]):
        lines.append(f"Requests that wait for a decision: {waiting}. Read them with `dopafed node review`.")
    lines += [f"Study {one['name']}: {one['releases']} of {one['planned']} releases sent." for one in status["studies"]]
    lines += [
        f"Dataset {one['name']}: {one['patients_with_budget']:,} of {one['patients']:,} have budget left, and the most "
        f"that one has spent is {percent(one['share_spent'])}."
        for one in status["datasets"]
        if one["patients"] is not None
    ]
    return "\n".join([*lines, *([f"Problem: {words}" for words in status["problems"]] or ["All is well."])])
