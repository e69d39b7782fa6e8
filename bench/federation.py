"""Rounds that dopafed's are compared with: empty ones and Flower's SecAgg+, on dopafed's own transport.

    python bench/federation.py empty|secagg HOSPITALS NUMBERS QUERY_BYTES

It prints the median seconds of a round. Each hospital is a process that has enrolled and dials over mutual TLS.
"""

import gc
import itertools
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from dopafed.simulation.setup import free_port
from dopafed_client.node.connection import session
from dopafed_client.node.join import join
from dopafed_common.wire.flower import SERVER_NODE
from dopafed_common.wire.messages import ROUND, pack
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.transport.endpoint import listening

# isort: split
# After dopafed, which turns Flower's telemetry off.
from flwr.app import Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid


class Idle(NumPyClient):
    def fit(self, parameters: Any, config: Any) -> Any:
        return [np.ones_like(parameters[0])], 1000, {}


def hospital(folder: Path, kind: str, numbers: int) -> None:
    if kind == "secagg":
        app = ClientApp(client_fn=lambda context: Idle().to_client(), mods=[secaggplus_mod])
    else:
        app = ClientApp()

        @app.train("round")
        def answer(message: Message, context: Context) -> Message:
            return Message(pack(payload=bytes(8 * numbers)), reply_to=message)

    session(join(folder, folder.parent / f"{folder.name}.invite", patience=600), app)


def empty_rounds(grid: Grid, query: bytes) -> list[float]:
    ends = []
    for _ in range(200):
        requests = [Message(pack(payload=query), node, ROUND) for node in grid.get_node_ids()]
        assert all(reply.has_content() for reply in grid.send_and_receive(requests))
        ends.append(time.monotonic())
    return ends


def secagg_rounds(grid: Grid, hospitals: int, numbers: int) -> list[float]:
    """Every hospital masks against every other, as in dopafed. They do no training, and add no noise."""
    ends = []

    def note(number: int, weights: Any, _: Any) -> None:
        assert np.allclose(weights[0], bool(number), atol=1e-3)
        ends.append(time.monotonic())

    first = ndarrays_to_parameters([np.zeros(numbers, np.float32)])
    strategy = FedAvg(fraction_evaluate=0, min_available_clients=hospitals, initial_parameters=first, evaluate_fn=note)
    context = Context(grid.run.run_id, SERVER_NODE, {}, RecordDict(), {})
    workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.7))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=8), strategy))
    return ends


def main(kind: str, hospitals: int, numbers: int, query: int) -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folder, processes = Path(scratch), []
        server = ServerHome.create(folder, f"127.0.0.1:{free_port()}", None)
        gc.freeze()
        try:
            for name in (f"h{number}" for number in range(hospitals)):
                server.invite(name, folder)
                processes.append(
                    multiprocessing.get_context("fork").Process(target=hospital, args=(folder / name, kind, numbers))
                )
                processes[-1].start()
            with listening(server) as grid:
                grid.expect(2**20)
                while len(grid.connected()) < hospitals:
                    time.sleep(0.05)
                ends = secagg_rounds(grid, hospitals, numbers) if kind == "secagg" else empty_rounds(grid, bytes(query))
        finally:
            for process in processes:
                process.kill()
    print(statistics.median(later - earlier for earlier, later in itertools.pairwise(ends)))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
