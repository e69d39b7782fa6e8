"""A hospital's node in the Python API. docs/python.md describes it."""

import getpass
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dopafed.places import home_folder
from dopafed.tools.shown import Shown
from dopafed_client.boundary.entries import Decider
from dopafed_client.consent import approval, cards, exclusion, outcomes
from dopafed_client.consent.backup import save_backup
from dopafed_client.consent.datasets import move_dataset, update_dataset
from dopafed_client.consent.id_lists import checked_ids
from dopafed_client.consent.identity import Overruling
from dopafed_client.home.folder import NodeHome

Place = str | os.PathLike[str]


class Node:
    """Each method does what the `dopafed node` command of its name does."""

    def __init__(self, home: Place | None = None, *, by: str | None = None) -> None:
        self._folder = home_folder(Path(home) if home else None)
        self._by = by

    def status(self) -> dict[str, Any]:
        from dopafed_client.node.status import status_of, status_words

        return Shown(found := status_of(NodeHome(self._folder)), words=status_words(found))

    def card(self) -> str:
        return cards.own_card(NodeHome(self._folder)).encoded().decode()

    def trust(self, *sources: Place, note: str | None = None) -> None:
        cards.trust(deciding_home(self._folder, self._by, note), [os.fspath(source) for source in sources])

    def distrust(self, name: str, *, note: str | None = None) -> None:
        cards.distrust(deciding_home(self._folder, self._by, note), name)

    def decline(self, digest: str, *, note: str | None = None) -> None:
        approval.decline(deciding_home(self._folder, self._by, note), digest)

    def exclude(
        self, patients: str | Iterable[str], *, dataset: str | None = None, note: str | None = None
    ) -> dict[str, Any]:
        ids = checked_ids([patients] if isinstance(patients, str) else map(str, patients))
        outcome = exclusion.exclude(deciding_home(self._folder, self._by, note), ids, dataset)
        return Shown(
            asdict(outcome), words="\n".join([*outcomes.excluded(outcome), *outcomes.exclusion_warnings(outcome)])
        )

    def update(
        self,
        name: str,
        *,
        reading: Mapping[str, Any] | None = None,
        accept_ids: str | None = None,
        note: str | None = None,
    ) -> dict[str, Any]:
        home = deciding_home(self._folder, self._by, note)
        updated = update_dataset(home, name, reading, overruling=Overruling(accept_ids))
        counts = updated.version.model_dump(include={"added", "changed", "gone"})
        found = {"version": updated.version.number, **counts, "renamed": updated.renamed}
        return Shown(found, words="\n".join(outcomes.read(home, updated)))

    def move(self, name: str, data: Place, *, note: str | None = None) -> None:
        move_dataset(deciding_home(self._folder, self._by, note), name, Path(data))

    def backup(self, file: Place) -> None:
        save_backup(NodeHome(self._folder), Path(file))

    def console(self, port: int = 8002, url: str | None = None) -> AbstractContextManager[str]:
        from dopafed.tools.console.serving import console

        return console(NodeHome(self._folder), port, url)


def deciding_home(folder: Path, by: str | None, note: str | None) -> NodeHome:
    account = _account()
    return NodeHome(folder, Decider.of(by or account, f"account {account}", note))


def _account() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container can run as a user who has only a number.
        return str(os.getuid())
