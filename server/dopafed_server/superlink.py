"""The ServerApp under a stock Flower SuperLink, which gives it paths in the run configuration."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import closing_words
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.storage import sole_use
from dopafed_common.study.file import read_plan, read_toml
from dopafed_common.wire.messages import NAME, Introduction, pack, unpack
from dopafed_server.app import server_app
from dopafed_server.control import LiveRun
from dopafed_server.planning.earlier import continued
from dopafed_server.planning.proposal import require_complete
from dopafed_server.rounds.delays import Limits
from dopafed_server.rounds.requests import Requests
from dopafed_server.run_folder import RunFolder

log = logging.getLogger(__name__)

_ASKING_INTERVAL = 1.0

app = ServerApp()


class _Fingerprints(Document):
    format: Literal[1] = 1
    hospitals: dict[Name, Hex32]


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the study that the run configuration names, among the hospitals in its file of fingerprints."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dopafed_server").setLevel(logging.INFO)
    study, fingerprints, folder = (_path(context, key) for key in ("study", "fingerprints", "out"))
    plan = continued(read_plan(study))
    identities = _Fingerprints.checked(read_toml(fingerprints), str(fingerprints)).hospitals
    missing = [name for name in require_complete(plan)[1] if name not in identities]
    if missing:
        raise UserError(f"{fingerprints} lacks {', '.join(missing)}. `dopafed node init` prints a hospital's line.")
    folder.mkdir(parents=True, exist_ok=True)
    with sole_use(folder / ".lock", f"A study is already running in {folder}."):
        run = RunFolder(folder, plan, lambda name, identity: identities.get(name) == identity)
        limits = Limits.fixed(float(context.run_config["round-timeout"]))  # A SuperLink's own delays hide a pace.
        job = run.job(lambda: identities, Machine(), silent, limits, superlink=True)
        server_app(job, Requests(grid, _Names(grid).connected), silent, LiveRun())(grid, context)
    log.info("%s", closing_words(folder))


def _path(context: Context, key: str) -> Path:
    path = Path(str(context.run_config[key]))
    if not path.is_absolute():
        raise UserError(f"The run configuration's {key} should be an absolute path on the SuperLink's machine.")
    return path


class _Names:
    """A SuperNode says which hospital it is. One that lies cannot sign that hospital's key, so it is never ready."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._asked: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._nodes: set[int] = set()
        self._next_look = 0.0

    def connected(self) -> dict[int, str]:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _ASKING_INTERVAL
            self._nodes = set(self._grid.get_node_ids())
            for node in self._nodes - self._asked.keys():
                (self._asked[node],) = self._grid.push_messages([Message(pack(), node, NAME)])
            for node in self._nodes - self._names.keys():
                for reply in self._grid.pull_messages([self._asked[node]]):
                    self._take(node, reply)
        return {node: name for node, name in self._names.items() if node in self._nodes}

    def _take(self, node: int, reply: Message) -> None:
        self._names[node] = ""
        if reply.has_content():
            with suppress(UserError):
                self._names[node] = Introduction.checked(unpack(reply.content)[0], "The name").hospital
        if not self._names[node]:
            log.warning("The SuperNode %d is no dopafed node. Its own log says why.", node)
