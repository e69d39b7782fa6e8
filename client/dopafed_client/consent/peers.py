"""Other hospitals' fingerprints. To approve a study is to confirm them, so the approved studies remember them."""

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.home.folder import NodeHome
from dopafed_common.study.terms import Terms

CHANGED = "CHANGED"


def fingerprints(home: NodeHome, ledger: Ledger, terms: Terms) -> dict[str, str]:
    """For each of the study's hospitals, how its identity key compares with the last one confirmed under its name."""
    confirmed: dict[str, str] = {}
    for digest in ledger.accounts():
        confirmed |= home.proposal(digest).terms.hospitals

    def mark(name: str, key: str) -> str:
        if name == home.membership.hospital:
            return "this hospital"
        if name not in confirmed:
            return "new"
        return "confirmed before" if confirmed[name] == key else CHANGED

    return {name: mark(name, key) for name, key in terms.hospitals.items()}
