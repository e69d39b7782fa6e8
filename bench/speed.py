"""dopafed's speed beside its baselines, as ratios within one run.

    python bench/speed.py DATA_FOLDER/aptos [--only rounds embedding squeezenet]

The first simulation fills the feature cache, and is not timed. It needs Linux, and takes about ten minutes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from accuracy import import_seconds
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.reports.folder import read_study

HERE = Path(__file__).parent


class Row(NamedTuple):
    what: str
    seconds: float
    baseline: str
    baseline_seconds: float

    def __str__(self) -> str:
        ratio = self.seconds / self.baseline_seconds
        words = f"{ratio:.3g} times as long" if ratio > 1 else f"{1 / ratio:.3g} times as fast"
        times = f"{1000 * self.seconds:,.1f} | {self.baseline} | {1000 * self.baseline_seconds:,.1f}"
        return f"| {self.what} | {times} | {words} |"


class Timing(NamedTuple):
    startup: float
    round: float
    sizes: tuple[int, int]
    """The numbers in a reply, and the bytes of a query."""


def simulated(data: Path, hospitals: int) -> Timing:
    with tempfile.TemporaryDirectory() as out:
        started = time.monotonic()
        command = [sys.executable, "-m", "dopafed", "simulate", str(data), "--hospitals", str(hospitals), "--out", out]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            # The server writes its journal just before it sends the first round.
            while process.poll() is None and not Path(out, "simulation/server/run/journal.safetensors").exists():
                time.sleep(0.02)
            startup = time.monotonic() - started
        result, terms = json.loads(Path(out, "result.json").read_text()), read_study(Path(out)).terms
    sizes = terms.stage("training").dimension, len(weights_of(build(terms.model, terms.outputs)))
    assert not result["rounds"]["lost"]
    return Timing(startup, result["seconds"]["training"] / result["rounds"]["done"], sizes)


def output_of(program: str, *arguments: object) -> list[float]:
    printed = subprocess.check_output([sys.executable, str(HERE / program), *map(str, arguments)], text=True)
    return list(map(float, printed.split()))


def rounds(data: Path) -> Iterator[Row]:
    sizes = simulated(data, 10).sizes

    def one_of_each() -> tuple[float, ...]:
        ours = simulated(data, 10)
        baselines = (output_of("federation.py", kind, 10, *sizes)[0] for kind in ("empty", "secagg"))
        return ours.startup, ours.round, *baselines, import_seconds()

    startup, ten, empty, secagg, imports = map(statistics.median, zip(*(one_of_each() for _ in range(5)), strict=True))
    yield Row("A round, 10 hospitals", ten, "Flower's SecAgg+", secagg)
    yield Row("A round, 10 hospitals", ten, "An empty round", empty)
    yield Row("`simulate` up to its first round", startup, "`import torch, opacus`", imports)
    yield Row("A round, 3 hospitals", simulated(data, 3).round, "Stock SuperLink", *output_of("superlink.py", *sizes))
    yield Row("A round, 100 hospitals", simulated(data, 100).round, "Ten times that of 10", 10 * ten)


def embedding(data: Path) -> Iterator[Row]:
    ours, plain = output_of("computing.py", "embedding", data)
    yield Row("Embedding an image", ours, "Plain transformers", plain)


def squeezenet(data: Path) -> Iterator[Row]:
    ours, opacus = output_of("computing.py", "squeezenet", data)
    yield Row("A private SqueezeNet step", ours, "Stock Opacus", opacus)


def main() -> None:
    parts: dict[str, Callable[[Path], Iterator[Row]]] = {
        part.__name__: part for part in (rounds, embedding, squeezenet)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    print("| What | ms | Baseline | ms | Ours is |\n" + "|---" * 5 + "|", flush=True)
    for name in arguments.only:
        for row in parts[name](arguments.data):
            print(row, flush=True)


if __name__ == "__main__":
    main()
