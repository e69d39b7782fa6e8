"""A hospital's own row in its copy of a report, for which it does not take the server's word."""

from dopafed_client.boundary.entries import Failure, Release
from dopafed_client.boundary.ledger import Ledger
from dopafed_common.reports.releases import OwnReleases, Stretch


def own_releases(ledger: Ledger, digest: str, hospital: str) -> OwnReleases | None:
    """None after a restore from a backup, since the ledger may then lack some."""
    if ledger.accounts()[digest].closed == "restored":
        return None
    rounds = [e for _, e in ledger.entries() if isinstance(e, Release | Failure) and e.digest == digest]
    released, failed = (
        Stretch.joined(Stretch(stage=e.stage, first=e.round, last=e.round) for e in rounds if isinstance(e, kind))
        for kind in (Release, Failure)
    )
    return OwnReleases(hospital=hospital, released=released, failed=failed)
