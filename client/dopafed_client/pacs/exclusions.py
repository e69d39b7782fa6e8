"""The patients whom nothing is fetched for, and nothing is stored for."""

from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.register import read_register
from dopafed_common.errors import UserError


class Exclusions:
    """The patients whom a node has excluded, in any of its numberings. `refresh` finds later exclusions."""

    def __init__(self, home: NodeHome | None) -> None:
        self._home = home
        self._ledger = home.ledger() if home else None
        self._key = home.patient_key() if home else b""
        self._count = 0
        self._pseudonyms: set[str] = set()

    def refresh(self) -> None:
        """Read the register if it has changed. Raise UserError if it may lack somebody."""
        if not (self._home and self._ledger):
            return
        if self._home.failed_exclusions() or self._ledger.has_unconfirmed_exclusions():
            raise UserError("The node is not sure who is excluded, so it stops here. See `dopafed node status`.")
        exclusions = self._ledger.exclusions()
        if len(exclusions) != self._count:
            self._pseudonyms = {one.pseudonym for one in read_register(self._home, exclusions).patients}
            self._count = len(exclusions)

    def __contains__(self, patient: str) -> bool:
        return bool(patient and self._pseudonyms) and pseudonym(self._key, patient) in self._pseudonyms

    def close(self) -> None:
        """Close the node's ledger."""
        if self._ledger:
            self._ledger.close()
