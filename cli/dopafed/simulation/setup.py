"""What people would do by hand before a study: the researcher's steps, and those of each hospital's operator.

`lay_out` makes a workspace with a home for the server and for each hospital. The functions after it stand in for an
operator, and approve a study without a review. Only a simulation and a trial use them, and their server has all the
data.
"""

import itertools
import logging
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from dopafed.simulation.shares import SharedData, column_headers, write_share
from dopafed_client.boundary.entries import IdsAccepted
from dopafed_client.consent.approval import approve_at_once
from dopafed_client.consent.cards import trust
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.consent.identity import Overruling
from dopafed_client.home.folder import FOLDER, IDENTITY_KEY, NodeHome
from dopafed_client.home.key_files import read_identity_key
from dopafed_common.data.listing import Listing
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import Card
from dopafed_common.schema import Document, Text
from dopafed_common.storage import private_folder, write_whole
from dopafed_common.study.plan import Plan, PrivacyPlan
from dopafed_server.enrolment.home import ServerHome

log = logging.getLogger(__name__)

WORKSPACE = "simulation"
SERVER = "the server"  # No hospital's name has a space.
SETUP = "setup.json"
SHARE = "share.csv"
SERVER_RUN = "run"
_DATASET = "share"
_CARDS = "cards"


class Setup(Document):
    """What every process of a simulation reads when it starts."""

    plan: Plan
    hospitals: list[str]
    cache: str
    device: str
    test_source: str
    patients: int
    """How many patients train, or how many images if those are the unit."""
    accept_ids: Text | None = None
    adapt: bool = False
    test_owners: dict[str, str] = Field(default={})
    reading: ReadOptions = AS_FOUND
    """How the hospitals read their shares."""


def checked_reason(accept_ids: str | None) -> str | None:
    """Return the reason for --accept-ids. One that each hospital's ledger would refuse later is refused now."""
    if accept_ids is None:
        return None
    return IdsAccepted.checked({"dataset": "share", "doubts": {}, "reason": accept_ids.strip()}, "--accept-ids").reason


def make_room(out: Path) -> None:
    """Refuse a folder that holds anything but unfinished simulations, and keep the last of those under a new name."""
    if any(not path.name.startswith((".", WORKSPACE)) for path in out.iterdir()):
        raise UserError(f"{out} is not empty. Choose another --out.")
    if (out / WORKSPACE).exists():
        names = (out / f"{WORKSPACE}-unfinished-{number}" for number in itertools.count(1))
        kept = (out / WORKSPACE).rename(next(name for name in names if not name.exists()))
        log.info("Starting afresh. The unfinished run is kept in %s", kept)


def hospital_home(workspace: Path, name: str) -> Path:
    """Return the home of a simulated hospital."""
    return workspace / "hospitals" / name


def lay_out(
    workspace: Path,
    shared: SharedData,
    cache: Path,
    device: str,
    test_source: str,
    accept_ids: str | None = None,
    adapt: bool = False,
) -> Setup:
    """Do what the researcher would before `server run`, and give each hospital its invitation, share and cards."""
    listing = shared.listing
    server = ServerHome.create(private_folder(workspace), f"127.0.0.1:{free_port()}", None)
    for name, records in shared.shares.items():
        home = private_folder(hospital_home(workspace, name))
        server.invite(name, home)
        write_share(home / SHARE, records, listing.has_patients, shared.plan)
    hand_out_cards([hospital_home(workspace, name) for name in shared.shares])
    own: dict[str, Any] = {}
    aliased = shared.reading.with_columns(column_headers(shared.plan), {})
    for split in ("public", "test"):
        records = listing.split(split)
        if records and getattr(shared.plan.data, split) is None:
            has_patients = listing.has_patients and split == "test"
            path = write_share(server.folder / f"{split}.csv", records, has_patients, shared.plan)
            own[f"data.{split}"] = str(path)
            if split == "test":
                own["data.test_reading"] = aliased
    training = listing.split("train")
    setup = Setup(
        plan=shared.plan.changed(own),
        hospitals=list(shared.shares),
        cache=str(cache),
        device=device,
        test_source=test_source,
        patients=len({record.patient for record in training} if shared.plan.privacy.unit == "patient" else training),
        accept_ids=accept_ids,
        adapt=adapt,
        reading=aliased if shared.plan.unit == "patient" else aliased.without_patients(),
        test_owners=shared.test_owners if adapt else {},
    )
    write_whole(workspace / SETUP, setup.encoded())
    return setup


def free_port() -> int:
    """Return a port of the loopback interface on which nothing listens now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def hand_out_cards(homes: Sequence[Path]) -> None:
    """Make the identity key of each home, which is named after its hospital, and give every home all the cards."""
    for owner in homes:
        identity = read_identity_key(private_folder(owner / FOLDER) / IDENTITY_KEY, may_make=True)
        card = Card.sign(owner.name, identity).encoded()
        for home in homes:
            (home / _CARDS).mkdir(exist_ok=True)
            (home / _CARDS / f"{owner.name}.card").write_bytes(card)


def trust_cards(home: NodeHome) -> None:
    """Trust the cards that `hand_out_cards` left in a hospital's home."""
    trust(home, sorted(map(str, (home.folder.parent / _CARDS).glob("*.card"))))


def add_share(
    home: NodeHome, listing: Listing, privacy: PrivacyPlan, accept_ids: str | None, reading: ReadOptions = AS_FOUND
) -> None:
    """Add a hospital's share as its dataset, with a cap that is just enough for the one study."""
    add_dataset(
        home,
        _DATASET,
        listing,
        epsilon_cap=privacy.epsilon,
        delta_cap=privacy.delta,
        unit=privacy.unit,
        colluders=privacy.colluders,
        plain_sums=True,
        reading=reading,
        overruling=Overruling(accept_ids),
    )


def approve_unreviewed(home: NodeHome) -> str | None:
    """Approve the newest proposal, if there is one, and return its name."""
    proposals = home.proposals()
    if not proposals:
        return None
    approve_at_once(home, proposals[-1].digest, _DATASET)
    return proposals[-1].terms.name
