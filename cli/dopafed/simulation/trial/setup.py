"""What a researcher and three hospitals would do by hand before a study."""

import itertools
import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import tomli_w
from pydantic import Field

from dopafed.simulation.demo import write_demo_study
from dopafed.simulation.operator import hand_out_cards
from dopafed.simulation.setup import SharedData, checked_reason, share_out
from dopafed.simulation.shares import write_share
from dopafed_common.data.files import read_file
from dopafed_common.data.listing import LABEL_FILE
from dopafed_common.data.records import Record
from dopafed_common.data.sources import Exam, files_of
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
        shared = share_out(data, study, len(homes), "iid", {"model.name": model}, refuse_doubts=reason is None)
        plan = shared.plan.changed({"hospitals": [home.name for home in homes]})
        findings = plan.classes if plan.task is FINDINGS else None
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
    """Returns where they are, as the study file says it."""
    pool = shared.plan.data.public
    if pool:
        shutil.copytree(pool, server / "public")
    elif records := shared.listing.split("public"):
        _copy(records, server / "public", False, shared.plan)
    records = shared.listing.split("test")
    if records:
        _copy(records, server / "test", False, shared.plan)
    return {f"data.{split}": split for split in ("public", "test") if (server / split).exists()}


def _copy(records: Sequence[Record], folder: Path, has_patients: bool, plan: Plan) -> None:
    folder.mkdir(parents=True)
    copies, numbers = [], itertools.count()
    for record in records:
        names = tuple(Path(f"{next(numbers)}{path.suffix}") for path in files_of(record.path))
        for path, name in zip(files_of(record.path), names, strict=True):
            (folder / name).write_bytes(read_file(path))
        copies.append(replace(record, path=Exam("", names)))
    write_share(folder / LABEL_FILE, copies, has_patients, plan)
