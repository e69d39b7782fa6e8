"""The rounds of a default study over slow lines, with a real node's pacing and without it.

    python bench/wide_area.py DATA [--hospitals 10] [--runs 5]

It is a simulation whose hospitals dial a relay on loopback in place of the server. The relay gives each connection a
line of its own, with 25 ms of delay and 20 Mbit/s in each direction. It loses no packet.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import warm_start
from dopafed.simulation.run import _follow
from dopafed.simulation.setup import SERVER_RUN, free_port, lay_out
from dopafed.simulation.shares import SharedData, share_out
from dopafed.simulation.watch import Watch
from dopafed_client.boundary.embedding import Readers
from dopafed_client.boundary.pacing import Pacer
from dopafed_client.node.worker import Worker
from dopafed_common.display import silent
from dopafed_common.identity.certificates import split_address
from dopafed_common.places import cache_folder
from dopafed_common.reports.folder import read_result
from dopafed_server.enrolment.home import ServerHome

ROUND_TRIP, BYTES_A_SECOND = 0.05, 20e6 / 8


async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    loop, free_at = asyncio.get_running_loop(), 0.0
    with suppress(OSError):
        while content := await source.read(2**14):
            free_at = max(free_at, loop.time()) + len(content) / BYTES_A_SECOND
            loop.call_at(free_at + ROUND_TRIP / 2, sink.write, content)
    loop.call_at(max(free_at, loop.time()) + ROUND_TRIP, sink.close)


def relay(dialled: str, served: str) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection(*split_address(served))
        except OSError:  # The server is still starting.
            return writer.close()
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async def serve() -> None:
        await (await asyncio.start_server(connect, *split_address(dialled))).serve_forever()

    asyncio.run(serve())


def pace() -> None:
    """Give a simulation's hospitals the windows of real ones."""
    Worker._pacer = lambda _, capacity: Pacer(capacity)
    Readers.are_cached = lambda _: True  # A real approval has embedded the images.


def rounds_and_seconds(shared: SharedData) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as scratch:
        setup = lay_out(workspace := Path(scratch), shared, cache_folder(), "cpu", "the held-out split")
        server = ServerHome(workspace)
        settings = server.settings.model_copy(update={"listen": f"127.0.0.1:{free_port()}"})
        (server.folder / "server.json").write_bytes(settings.encoded())
        lines = multiprocessing.Process(target=relay, args=(settings.address, settings.listen))
        lines.start()
        try:
            _follow(workspace, watch := Watch(workspace, setup, 0, silent, time.monotonic()))
        finally:
            lines.kill()
        rounds = read_result(server.folder / SERVER_RUN).rounds
    assert not rounds.lost
    return rounds.done, watch.seconds().training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--hospitals", type=int, default=10)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    # As in a deployment, the study ends with a private evaluation.
    shared = share_out(arguments.data, None, arguments.hospitals, "iid", {"evaluation.share": 1.0})
    seconds: dict[str, list[float]] = {"unpaced": [], "paced": []}
    for _ in range(arguments.runs):
        for name, found in seconds.items():
            warm_start.preparations = [pace] if name == "paced" else []
            rounds, taken = rounds_and_seconds(shared)
            found.append(taken)
            trips = taken / (rounds * ROUND_TRIP)
            print(f"{name}: {rounds} rounds took {taken:.1f} s, or {trips:.2f} round trips each.", flush=True)
    ratio = statistics.median(seconds["paced"]) / statistics.median(seconds["unpaced"])
    print(f"By the medians, pacing makes the rounds {ratio:.2f} times as long.")


if __name__ == "__main__":
    import wide_area  # A forked hospital finds `pace` by its module's name, which therefore cannot be __main__.

    with warm_start.forking():
        wide_area.main()
