"""Kill the server or a hospital with SIGKILL at random moments, restart it, and check what must still hold.

    python bench/faults.py [--kills 100] [--seed 0]
    python bench/faults.py --flapping [--runs 3]

With --flapping, one hospital keeps failing and returning in one of three ways, during a study of 67 rounds. That gives
the rounds that are lost, and the time from the first round to the model as a multiple of that in a calm run.

Each run has four hospitals, on generated cells. The processes run dopafed's own commands. They are
forked from one that has imported the libraries, so that a restart takes a moment. It needs Linux.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import safetensors.numpy
from flwr.app import Message

from dopafed.simulation.demo import CLASSES, write_cells
from dopafed_client.boundary.entries import Release
from dopafed_client.consent.approval import approve
from dopafed_client.consent.cards import own_card, trust
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.consent.statement import verification
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import join
from dopafed_common.data.listing import read_listing
from dopafed_common.privacy import accounting
from dopafed_common.reports.folder import RESULT, read_products, read_result, read_study
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import ROUND, unpack
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.transport.grid import Link, StreamGrid
from warm_start import forking

SERVER, HOSPITALS, EPSILON = "server", ["a", "b", "c", "d"], 3.0
_KILLS_IN_A_RUN, _MAX_CALM = 25, 2.0
_PLAN = f"""
classes = {list(CLASSES)}
hospitals = {HOSPITALS}
privacy.epsilon = {EPSILON}
model = {{ name = "cnn", image_size = 8 }}
training = {{ rounds = 220, sampling_rate = 1.0 }}
distillation = {{ share = 0.3, rounds = 40, epochs = 1, teachers = 20 }}
data.public = "public/images"
"""
_SHORT_PLAN = f"""
classes = {list(CLASSES)}
hospitals = {HOSPITALS}
model = {{ name = "cnn", image_size = 32 }}
training = {{ rounds = 60, sampling_rate = 1.0 }}
"""
_FLAPS = {
    "calm": None,
    "frozen for 20 s, and back for 2": (signal.SIGSTOP, 20, 2),
    "frozen for 3 s, and back for 1": (signal.SIGSTOP, 3, 1),
    "killed and restarted every 4 s": (signal.SIGKILL, 0, 4),
}
"""The signal, and the seconds for which the hospital is away and then back."""


def _tap(path: Path) -> None:
    """Note every release that reaches the server."""
    notes, deliver = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), StreamGrid.deliver

    def noting(grid: StreamGrid, link: Link, reply: Message) -> None:
        if reply.metadata.message_type == ROUND and reply.has_content():
            os.write(notes, f"{link.hospital} {hashlib.sha256(unpack(reply.content)[1]).hexdigest()}\n".encode())
        deliver(grid, link, reply)

    StreamGrid.deliver = noting


class _Processes:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str) -> None:
        folder, arguments, tap = self._folder, ["node", "run"], None
        if name == SERVER:
            arguments = ["server", "run", str(folder / "study.toml"), "--out", str(folder / "out")]
            tap = partial(_tap, folder / "received")
        with (folder / f"{name}.log").open("a") as log:
            # A forked program keeps what `preexec_fn` has changed.
            self.running[name] = subprocess.Popen(
                ["dopafed", *arguments, "--home", folder / name], stdout=log, stderr=log, preexec_fn=tap
            )

    def is_running(self, name: str) -> bool:
        return self.running[name].poll() is None

    def kill(self, name: str) -> None:
        self.running[name].kill()
        self.running[name].wait()

    def close(self) -> None:
        for name in self.running:
            self.kill(name)


def _until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


@contextmanager
def _approved_study(folder: Path, plan: str) -> Iterator[tuple[_Processes, list[NodeHome]]]:
    """Start a server and the hospitals, and have each approve the study."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = ServerHome.create(folder / SERVER, f"127.0.0.1:{probe.getsockname()[1]}", None)
    write_cells(folder / "public", 40, 1, seed=9)
    (folder / "study.toml").write_text(plan)
    with closing(_Processes(folder)) as processes:
        processes.start(SERVER)
        homes = [join(folder / name, server.invite(name, folder), patience=200) for name in HOSPITALS]
        for name, home in zip(HOSPITALS, homes, strict=True):
            (folder / f"{name}.card").write_bytes(own_card(home).encoded())
        for number, (name, home) in enumerate(zip(HOSPITALS, homes, strict=True)):
            trust(home, list(map(str, folder.glob("*.card"))))
            listing = read_listing(write_cells(folder / f"{name}-cells", 20, 2, seed=number))
            add_dataset(home, "cells", listing, epsilon_cap=EPSILON, delta_cap=1e-5, unit=None, colluders=1)
            processes.start(name)
        for home in homes:
            _until(home.proposals, "the proposal")
            approve(home, home.proposals()[0].digest, None)
        yield processes, homes


def flapping_run(folder: Path, flap: tuple[int, float, float] | None) -> tuple[float, int, int]:
    """Return the seconds from the first release to the result, the rounds that were lost, and those with all four."""
    result = folder / "out" / RESULT

    def wait(seconds: float) -> None:
        end = time.monotonic() + seconds
        _until(lambda: result.exists() or time.monotonic() > end, "the study to finish")

    with _approved_study(folder, _SHORT_PLAN) as (processes, _):
        _until(lambda: (folder / "received").stat().st_size, "the first round")
        start = time.time()
        while flap and not result.exists():
            stop, away, back = flap
            wait(back)
            processes.running["d"].send_signal(stop)
            wait(away)
            if stop == signal.SIGKILL:
                processes.kill("d")
                processes.start("d")
            else:
                processes.running["d"].send_signal(signal.SIGCONT)
        _until(result.exists, "the study to finish")
    found = read_result(result.parent)
    with_all = sum(span.length for span in found.history if len(span.hospitals) == 4 and not span.lost)
    return result.stat().st_mtime - start, found.rounds.lost, with_all


def flapping(runs: int) -> None:
    found: dict[str, list[tuple[float, int, int]]] = {name: [] for name in _FLAPS}
    for _ in range(runs):
        for name, flap in _FLAPS.items():
            with tempfile.TemporaryDirectory(prefix="faults-") as folder:
                found[name].append(flapping_run(Path(folder), flap))
    calm = statistics.mean(seconds for seconds, _, _ in found["calm"])
    for name, rows in found.items():
        seconds, lost, with_all = zip(*rows, strict=True)
        times = ", ".join(f"{one / calm:.2f}" for one in seconds)
        print(f"| {name} | lost {lost} | with all four {with_all} | {times} times the calm run's {calm:.0f} s |")


def one_run(folder: Path, max_kills: int, seed: int) -> Counter[str]:
    """Raises AssertionError if anything that must hold does not. Returns what happened."""
    generator, counts, out = random.Random(seed), Counter[str](runs=1), folder / "out"
    with _approved_study(folder, _PLAN) as (processes, homes):
        while counts["kills"] < max_kills:
            time.sleep(generator.uniform(0, _MAX_CALM))
            if not processes.is_running(SERVER):
                break
            victim = SERVER if generator.random() < 0.4 else generator.choice(HOSPITALS)
            processes.kill(victim)
            counts.update(["kills", "of the server" if victim == SERVER else "of a hospital"])
            _check_files(folder, victim)
            processes.start(victim)
        _until(lambda: not processes.is_running(SERVER), "the study to finish")
        assert processes.running[SERVER].returncode == 0, (folder / f"{SERVER}.log").read_text()
        study = read_study(out)
        if not all((home.run_folder(study) / RESULT).exists() for home in homes):
            processes.start(SERVER)  # As the manual says for a hospital that missed the model.
            _until(lambda: not processes.is_running(SERVER), "the model to be offered again")
        # While the nodes live, since the last kills can cut a write short too, and no restart clears up after those.
        being_written = set(folder.rglob("*.unfinished"))
        time.sleep(3 * bool(being_written))
        assert not (left := [path for path in being_written if path.exists()]), f"half-written files were left: {left}"
    return counts + _check_outcome(folder, study, homes)


def _check_files(folder: Path, name: str) -> None:
    """Straight after a kill, every file that the process keeps is whole."""
    for path in [*(folder / name).rglob("*"), *((folder / "out").glob("*") if name == SERVER else ())]:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safetensors.numpy.load(path.read_bytes())


def _check_outcome(folder: Path, study: Study, homes: list[NodeHome]) -> Counter[str]:
    result, products = read_result(folder / "out"), read_products(folder / "out")
    assert result.rounds.done + result.rounds.lost == sum(stage.rounds for stage in study.terms.stages)
    received = [line.split() for line in (folder / "received").read_text().splitlines()]
    for name, home in zip(HOSPITALS, homes, strict=True):
        verification(home)
        with closing(home.ledger()) as ledger:
            releases = [entry for _, entry in ledger.entries() if isinstance(entry, Release)]
            assert not ledger.has_unconfirmed_exclusions(), "a kill was taken for a restore"
        rounds = Counter(release.stage for release in releases)
        assert len({(release.stage, release.round) for release in releases}) == len(releases), "answered twice"
        sent = [sha256 for hospital, sha256 in received if hospital == name]
        assert sent, "nothing was released"
        assert set(sent) <= {release.sha256 for release in releases}, "a release is not in the ledger"
        spent, held_out = (
            [s.model_copy(update={"rounds": rounds[s.name]}) for s in side if rounds[s.name]]
            for side in study.terms.sides
        )
        assert accounting.epsilon(spent, study.terms.privacy.delta, held_out=held_out) <= EPSILON
        assert read_products(home.run_folder(study)).items() <= products.items()
        assert read_result(home.run_folder(study)) == result
    for log in folder.glob("*.log"):
        assert "Traceback" not in log.read_text(), f"{log.name}:\n{log.read_text()}"
    return Counter({"rounds done": result.rounds.done, "rounds lost": result.rounds.lost, "releases": len(received)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flapping", action="store_true")
    parser.add_argument("--runs", type=int, default=3)
    arguments, counts = parser.parse_args(), Counter[str]()
    if arguments.flapping:
        return flapping(arguments.runs)
    while left := min(arguments.kills - counts["kills"], _KILLS_IN_A_RUN):
        folder = tempfile.TemporaryDirectory(prefix="faults-")
        with folder:
            counts += one_run(Path(folder.name), left, 1000 * arguments.seed + counts["runs"])
        print(", ".join(f"{count:,} {what}" for what, count in counts.items()), flush=True)


if __name__ == "__main__":
    import faults  # A forked server finds `_tap` by its module's name, which therefore cannot be __main__.

    with forking():
        faults.main()
