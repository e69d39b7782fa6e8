"""A deployment for trying out, in which no person approves the study.

`set_up` does what a researcher and the hospitals would do by hand. `take_part` then runs one hospital as a real node,
with a stand-in for its operator. Each home has a ticket, so that the stand-in never acts in a real hospital's home.
"""

import itertools
import logging
import shutil
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import tomli_w
from pydantic import Field

from dopafed.simulation.demo import write_demo_study
from dopafed.simulation.setup import add_share, approve_unreviewed, checked_reason, hand_out_cards, trust_cards
from dopafed.simulation.shares import SharedData, share_out, write_share
from dopafed_client.consent.statement import spending
from dopafed_client.home import folder as layout
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import join
from dopafed_client.node.service import run_node
from dopafed_common.data.files import is_in_archive, read_file
from dopafed_common.data.listing import LABEL_FILE, read_listing, require_no_problems
from dopafed_common.data.read_options import AS_FOUND
from dopafed_common.data.records import Exam, Record, channels_of, files_of
from dopafed_common.display import Progress
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, Name, Text, absent
from dopafed_common.storage import write_whole
from dopafed_common.study.file import read_plan
from dopafed_common.study.plan import Plan, PrivacyPlan
from dopafed_common.tasks.table import FINDINGS
from dopafed_server.enrolment.home import ServerHome

log = logging.getLogger(__name__)

TICKET = "trial.json"
DATA = "data"
_STUDY = "study.toml"
_PATIENCE = 600
# The server may be waiting for the reply that closed the study, or, after a restart, to offer its model again.
_LINGER = 2.0


class Ticket(Document):
    """Marks a home as a trial's. Only there is a study approved without a person."""

    format: Literal[1] = 1
    hospital: Name
    privacy: PrivacyPlan
    findings: Annotated[list[str] | None, Field(exclude_if=absent)] = None
    """The columns of a multi-label share. An empty share has no cells from which to tell them."""
    accept_ids: Annotated[Text | None, Field(exclude_if=absent)] = None


def set_up(
    server: Path,
    homes: Sequence[Path],
    address: str,
    data: Path | None,
    model: str | None,
    accept_ids: str | None = None,
) -> None:
    """Make a server with a study file in the home `server`, and give each of `homes` an invitation and a share.

    Without `data`, the study is the demo's. A trial that is set up already is left as it is.
    """
    if (server / _STUDY).exists():
        log.info("This trial is set up already, and goes on as it was. For a new one, remove its volumes.")
        return
    used = [str(home) for home in (server, *homes) if home.exists() and any(home.iterdir())]
    if used:
        raise UserError(f"A trial needs empty homes, and {', '.join(used)} are not. Remove the trial's volumes.")
    with tempfile.TemporaryDirectory() as scratch:
        study, reason = None, checked_reason(accept_ids)
        if data is None:
            data, study = write_demo_study(Path(scratch))
        shared = share_out(
            data,
            study,
            len(homes),
            "iid",
            {"model.name": model, "task": "classification"},
            refuse_warnings=reason is None,
        )
        plan = shared.plan.changed({"hospitals": [home.name for home in homes]})
        findings = plan.classes if plan.task == FINDINGS else None
        hub = ServerHome.create(server, address, None)
        for home, records in zip(homes, shared.shares.values(), strict=True):
            _copy(records, home / DATA, shared.listing.has_patients, plan)
            hub.invite(home.name, home)
            ticket = Ticket(hospital=home.name, privacy=plan.privacy, findings=findings, accept_ids=reason)
            write_whole(home / TICKET, ticket.encoded())
        hand_out_cards(homes)
        plan = plan.changed(_give_the_server_its_images(server, shared))
    settings = plan.model_dump(exclude={"evaluation"}, exclude_defaults=True)
    write_whole(server / _STUDY, tomli_w.dumps(settings).encode())
    log.info("Set up a server and %d hospitals for the study %s.", len(homes), read_plan(server / _STUDY).name)


def _give_the_server_its_images(server: Path, shared: SharedData) -> dict[str, str]:
    """Copy the public and the test images to the server's home, and return the study file's keys that name them."""
    if shared.plan.data.public:
        shutil.copytree(shared.plan.data.public, server / "public")
    for split in ("public", "test"):
        records = shared.listing.split(split)
        if records and not (server / split).exists():
            _copy(records, server / split, False, shared.plan)
    return {f"data.{split}": split for split in ("public", "test") if (server / split).exists()}


def _copy(records: Sequence[Record], folder: Path, has_patients: bool, plan: Plan) -> None:
    folder.mkdir(parents=True)
    copies, numbers = [], itertools.count()
    for record in records:
        names = tuple(Path(f"{next(numbers)}{_extension(path)}") for path in files_of(record.path))
        for path, name in zip(files_of(record.path), names, strict=True):
            if is_in_archive(path):
                (folder / name).write_bytes(read_file(path))
            else:
                shutil.copyfile(path, folder / name)
        copies.append(replace(record, path=Exam("", names, channels=channels_of(record.path))))
    write_share(folder / LABEL_FILE, copies, has_patients, plan)


def _extension(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix


def take_part(folder: Path, progress: Progress) -> str:
    """Run the hospital in `folder` until its study ends, and return its ledger in words. It resumes after a stop."""
    if not (folder / TICKET).is_file():
        raise UserError(f"{folder} is not a trial's hospital. A real one is run with `dopafed node`.")
    ticket = _ticket(folder)
    has_joined = (folder / layout.FOLDER / layout.MEMBERSHIP).exists()
    home = NodeHome(folder) if has_joined else join(folder, folder / f"{ticket.hospital}.invite", _PATIENCE)
    trust_cards(home)
    with closing(home.ledger()) as ledger:
        if not ledger.datasets():
            add_own_share(home, folder)
        node = _started(home, progress)
        while not any(account.closed for account in ledger.accounts().values()):
            if wait([node], timeout=0.2).done:
                node.result()
            name = None if ledger.accounts() else approve_unreviewed(home)
            if name:
                log.info("Approved %s without a review, as only a trial does.", name)
    wait([node], timeout=_LINGER)
    return spending(home)


def add_own_share(home: NodeHome, folder: Path) -> None:
    """Add the share in a trial's `folder` as the node's dataset."""
    ticket, data = _ticket(folder), folder / DATA
    listing = require_no_problems(
        FINDINGS.labels.list_examples(data, AS_FOUND, ticket.findings) if ticket.findings else read_listing(data)
    )
    add_share(home, listing, ticket.privacy, ticket.accept_ids)


def _ticket(folder: Path) -> Ticket:
    return Ticket.checked((folder / TICKET).read_bytes(), str(folder / TICKET))


def _started(home: NodeHome, progress: Progress) -> Future[None]:
    """Run the node on a thread. The future ends only if the node fails."""
    ended: Future[None] = Future()

    def run() -> None:
        try:
            run_node(home, home.machine("cpu"), progress)
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return ended
