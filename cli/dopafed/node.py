"""A hospital's node in the Python API. Reviewing and approving are left to a person."""

import getpass
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from dopafed_client.boundary.entries import Decider
from dopafed_client.consent import approval, cards, exclusion, outcomes
from dopafed_client.consent.datasets import move_dataset, update_dataset
from dopafed_client.consent.identity import Overruling
from dopafed_client.consent.patient_ids import checked_ids, matches_in_words, refuse_known_id
from dopafed_client.consent.recovery import save_backup
from dopafed_client.home.folder import NodeHome
from dopafed_common.display import Shown
from dopafed_common.places import home_folder

Place = str | os.PathLike[str]


class Node:
    """A hospital's node. Each method does what the `dopafed node` command of its name does."""

    def __init__(self, home: Place | None = None, *, by: str | None = None) -> None:
        """Work on the node in `home`, or in the default home. `by` is who decides, for the ledger."""
        self._folder = home_folder(Path(home) if home else None)
        self._by = by

    def status(self) -> dict[str, Any]:
        """Return whether all is well, with the keys of `dopafed node status --json`."""
        from dopafed_client.node.status import status_of, status_words

        found = status_of(NodeHome(self._folder))
        return Shown(found, words=status_words(found))

    def card(self) -> str:
        """Return this hospital's card, to give to the other hospitals directly."""
        return cards.own_card(NodeHome(self._folder)).encoded().decode()

    def trust(self, *sources: Place, note: str | None = None) -> None:
        """Trust the cards in these files, or at these https addresses."""
        cards.trust(deciding_home(self._folder, self._by, note), [os.fspath(source) for source in sources])

    def distrust(self, name: str, *, note: str | None = None) -> None:
        """Stop sharing the noise with the hospital of this name."""
        cards.distrust(deciding_home(self._folder, self._by, note), name)

    def decline(self, digest: str, *, note: str | None = None) -> None:
        """Record that this hospital will not take part in a study."""
        approval.decline(deciding_home(self._folder, self._by, note), digest)

    def exclude(
        self,
        patients: str | Iterable[str],
        *,
        dataset: str | None = None,
        note: str | None = None,
        confirm: Callable[[list[str]], bool] | None = None,
    ) -> dict[str, Any]:
        """Exclude patients. `confirm` gets the ids that match no patient, if there are any, and may stop it all."""
        ids = checked_ids(patients.splitlines() if isinstance(patients, str) else map(str, patients))
        home = deciding_home(self._folder, self._by, note)
        ask = None if confirm is None else lambda matches: confirm(list(matches.unknown))
        outcome = exclusion.exclude(home, ids, dataset, confirm=ask)
        unknown = list(outcome.matches.unknown)
        if unknown and confirm is None:
            warnings.warn(f"These ids match no patient, and took nobody out: {unknown}", stacklevel=2)
        found = {"matched": outcome.matches.matched, "unknown": unknown, "new": outcome.new, "already": outcome.already}
        lines = [*matches_in_words(outcome.matches), *outcomes.excluded(outcome), *outcome.cautions]
        return Shown(found | {"cautions": outcome.cautions}, words="\n".join(lines))

    def update(
        self,
        name: str,
        *,
        reading: Mapping[str, Any] | None = None,
        accept_ids: str | None = None,
        note: str | None = None,
    ) -> dict[str, Any]:
        """Read a dataset again, and return its new version with the counts of what has changed."""
        home = deciding_home(self._folder, self._by, note)
        updated = update_dataset(home, name, reading, overruling=Overruling(accept_ids))
        counts = updated.version.model_dump(include={"added", "changed", "gone"})
        found = {"version": updated.version.number, **counts, "renamed": updated.renamed}
        return Shown(found, words="\n".join(outcomes.read(home, updated)))

    def move(self, name: str, data: Place, *, note: str | None = None) -> None:
        """Follow a dataset to the path `data`, to which its files have been moved."""
        move_dataset(deciding_home(self._folder, self._by, note), name, Path(data))

    def backup(self, file: Place) -> None:
        """Save the node's keys, ledger and models to a new file."""
        save_backup(NodeHome(self._folder), Path(file))

    def console(self, port: int = 8002, url: str | None = None) -> AbstractContextManager[str]:
        """Return a context manager that serves the officer's console, and gives its URL."""
        from dopafed_client.console.serving import console

        return console(NodeHome(self._folder), port, url)


def deciding_home(folder: Path, by: str | None, note: str | None) -> NodeHome:
    """Open a home whose decisions are recorded with `by` and `note`. Refuse a note that has a patient's id."""
    account = _account()
    home = NodeHome(folder, Decider.of(by or account, f"account {account}", note))
    refuse_known_id(home)
    return home


def _account() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container can run as a user who has only a number.
        return str(os.getuid())
