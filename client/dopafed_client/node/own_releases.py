"""A hospital's own row in its copy of a report, for which it does not take the server's word."""

from dopafed_client.boundary.entries import Failure, Release
from dopafed_client.boundary.ledger import Ledger
from dopafed_common.reports.result import OwnReleases, Stretch


def own_releases(ledger: Ledger, digest: str, hospital: str) -> OwnReleases | None:
    """Return a study's released and failed rounds, or None after a restore, since the ledger may then lack some."""
    if ledger.accounts()[digest].closed == "restored":
        return None
    released: list[Stretch] = []
    failed: list[Stretch] = []
    for _, entry in ledger.entries():
        if isinstance(entry, Release | Failure) and entry.digest == digest:
            rounds = released if isinstance(entry, Release) else failed
            rounds.append(Stretch(stage=entry.stage, first=entry.round, last=entry.round))
    return OwnReleases(hospital=hospital, released=Stretch.joined(released), failed=Stretch.joined(failed))
