"""A trial's hospital: a real node, and a stand-in for its operator."""

import logging
import threading
from concurrent.futures import Future, wait
from contextlib import closing
from pathlib import Path

from dopafed.simulation.operator import add_share, approve_unreviewed, trust_cards
from dopafed.simulation.trial.setup import DATA, TICKET, Ticket
from dopafed_client.consent.statement import spending
from dopafed_client.home import folder as layout
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import join
from dopafed_client.node.service import run_node
from dopafed_common.data.listing import read_listing
from dopafed_common.data.reading import AS_FOUND
from dopafed_common.errors import UserError
from dopafed_common.progress import Progress
from dopafed_common.tasks.table import FINDINGS

log = logging.getLogger(__name__)

_PATIENCE = 600
# The server may be waiting for the reply that closed the study, or, after a restart, to offer its model again.
_LINGER = 2.0


def take_part(folder: Path, progress: Progress) -> str:
    """Returns the ledger in words. After a stop, it goes on from where it was."""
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
            if not ledger.accounts() and (name := approve_unreviewed(home)):
                log.info("Approved %s without a review, as only a trial does.", name)
    wait([node], timeout=_LINGER)
    return spending(home)


def add_own_share(home: NodeHome, folder: Path) -> None:
    ticket, data = _ticket(folder), folder / DATA
    listing = FINDINGS.listing(data, AS_FOUND, ticket.findings) if ticket.findings else read_listing(data)
    add_share(home, listing, ticket.privacy, ticket.accept_ids)


def _ticket(folder: Path) -> Ticket:
    return Ticket.checked((folder / TICKET).read_bytes(), str(folder / TICKET))


def _started(home: NodeHome, progress: Progress) -> Future[None]:
    ended: Future[None] = Future()

    def run() -> None:
        try:
            run_node(home, home.machine("cpu"), progress)
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return ended
