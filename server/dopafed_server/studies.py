"""The list of a server's studies, in studies.json. The researcher's commands change it, and a running server obeys it.

A study is known by its run folder. It is on the list from when it is submitted, or run with `server run FILE`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import Field

from dopafed_common.errors import UserError
from dopafed_common.reports.folder import RESULT
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.storage import read_document, read_stored, stored_document, write_whole
from dopafed_common.study.plan import Plan
from dopafed_server.enrolment.home import ServerHome

_FIX = "Remove that file. Then run or submit each unfinished study again, with the same --out, and it resumes."
_MIN_DIGEST = 8


class Listed(Document):
    """One study on the list."""

    plan: Plan
    folder: str
    digest: Hex32 | None = None
    """It is None until the study has been proposed."""
    is_submitted: bool = False
    """Whether a server that is given no study file runs it."""
    state: Literal["open", "finishing", "finished", "withdrawn"] = "open"
    problem: str | None = None
    """Why a submitted study has stopped. It is not run again by itself, since that could use up its rounds."""
    untold: list[Name] = Field(default=[])
    """The hospitals that have not had the model, or the news of the withdrawal."""

    @property
    def is_finished(self) -> bool:
        return self.state == "finished" or (self.state == "open" and (Path(self.folder) / RESULT).exists())

    @property
    def is_open(self) -> bool:
        return self.state != "withdrawn" and not self.is_finished


class _List(Document):
    format: Literal[1] = 1
    studies: list[Listed]


class _LastRun(Document):
    """The content of last-run.json, in which a server kept its one study."""

    format: Literal[1] = 1
    plan: Plan
    folder: str
    digest: Hex32


class Studies:
    """That list, oldest first. Any thread and any process may change it."""

    def __init__(self, home: ServerHome) -> None:
        self._path = home.folder / "studies.json"
        self._last_run = home.folder / "last-run.json"
        self.lock = FileLock(home.folder / "studies.lock")
        self._parsed: tuple[bytes, list[Listed]] = b"", []

    def all(self) -> list[Listed]:
        """Return the studies."""
        if self._path.exists():
            content, parsed = read_stored(self._path, _FIX), self._parsed
            if not content or content != parsed[0]:
                parsed = self._parsed = content, stored_document(_List, content, self._path, _FIX).studies
            return list(parsed[1])
        if self._last_run.exists():
            last = read_document(_LastRun, self._last_run, _FIX)
            return [Listed(plan=last.plan, folder=last.folder, digest=last.digest)]
        return []

    def at(self, folder: Path | str) -> Listed | None:
        """Return the study that has this run folder, if one has."""
        return next((one for one in self.all() if Path(one.folder).resolve() == Path(folder).resolve()), None)

    def named(self, name: str) -> Listed:
        """Return the study with this run folder, name or start of a digest. Of several, one that is open is meant."""
        studies, by_folder = self.all(), self.at(name)
        if by_folder:
            return by_folder
        found = [
            one
            for one in studies
            if one.plan.name == name or (len(name) >= _MIN_DIGEST and (one.digest or "").startswith(name.lower()))
        ]
        found = [one for one in found if one.is_open] or found[-1:]
        if not found:
            raise UserError(f"This server has no study {name!r}. `dopafed server studies` lists them.")
        if len(found) > 1:
            folders = ", ".join(one.folder for one in found)
            raise UserError(f"{len(found)} open studies are called {name}. Give one's run folder instead: {folders}")
        return found[0]

    def add(self, study: Listed) -> None:
        """Put a study last on the list, in place of any with its run folder."""
        self._change(lambda studies: [*(one for one in studies if one != self.at(study.folder)), study])

    def remove(self, folder: str) -> None:
        """Take a study off the list."""
        self._change(lambda studies: [one for one in studies if one.folder != folder])

    def update(self, folder: str, **values: Any) -> None:
        """Set some fields of a study."""
        self._change(
            lambda studies: [one.model_copy(update=values) if one.folder == folder else one for one in studies]
        )

    def told(self, folder: str, hospital: str) -> None:
        """Note that a hospital has had a study's last message."""
        with self.lock:
            study = self.at(folder)
            if study:
                self.update(folder, untold=[name for name in study.untold if name != hospital])

    def _change(self, change: Callable[[list[Listed]], list[Listed]]) -> None:
        with self.lock:
            write_whole(self._path, _List(studies=change(self.all())).encoded())
            self._last_run.unlink(missing_ok=True)
