"""Time and memory at a usual size and at ten times that: the feature cache, the catalogue, and a study's hospitals.

    python bench/growth.py [cache] [catalogue] [hospitals]

Each step is a process of its own. Its memory is the most that it and its children held together, with shared pages
counted once, in samples that are a tenth of the elapsed time apart. It needs Linux.
"""

import hashlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil

from dopafed_common.inputs.cache import FeatureCache, keep_only, owner_tag

Steps = Iterator[tuple[str, list[object]]]
DOPAFED = sys.executable, "-m", "dopafed"


def use_cache(step: str, folder: Path, count: int) -> None:
    tags = (owner_tag(str(number // 4)) for number in range(count))
    keys = (f"{hashlib.sha256(str(number).encode()).hexdigest()} {tag}" for number, tag in enumerate(tags))
    if step == "purge":
        gone = owner_tag("0")
        return keep_only(folder, lambda tag: tag != gone, lambda _: True)
    with closing(FeatureCache(folder, "kind")) as cache:
        for key in keys:
            if step == "fill":
                cache.put({key: np.ones(384, np.float32)})
            else:
                assert cache.get(key) is not None


def cache(folder: Path, factor: int) -> Steps:
    for step, words in (("fill", "Filling"), ("read", "Reading"), ("purge", "Purging a patient from")):
        yield f"{words} a cache of 30,000 images", [sys.executable, __file__, "--cache", step, folder, 30_000 * factor]


def catalogue(folder: Path, factor: int) -> Steps:
    from catalogue import write_images

    node, home, count = (*DOPAFED, "node"), ("--home", folder / "home"), 10_000 * factor
    subprocess.run([*node, "init", "north", *home], check=True, capture_output=True)
    write_images(folder / "data", count, 32)
    yield "`node add` of 10,000 images", [*node, "add", "data", folder / "data", "--epsilon-cap", 8, *home]
    write_images(folder / "data", count + count // 100, 32)
    yield "`node update` of those, with 1% more", [*node, "update", "data", *home]


def hospitals(folder: Path, factor: int) -> Steps:
    from dopafed.simulation.demo import write_cells

    data = write_cells(folder / "data", 25 * 10 * factor, 1)
    flags = "--hospitals", 10 * factor, "--model", "cnn", "--image-size", 16, "--no-adapt"
    yield "A simulated study of 10 hospitals", [*DOPAFED, "simulate", data, "--out", folder / "run", *flags]


def measured(command: list[object]) -> tuple[float, float]:
    """Return a command's seconds and megabytes."""
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.monotonic(), 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.returncode is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True)))
                )
            with suppress(psutil.TimeoutExpired):
                process.wait(0.02 + (time.monotonic() - started) / 10)
        log.seek(0)
        assert process.returncode == 0, log.read()
    return time.monotonic() - started, peak / 1e6


def main(names: list[str]) -> None:
    for steps in (cache, catalogue, hospitals):
        rows: dict[str, list[tuple[float, float]]] = {}
        for factor in (1, 10) if steps.__name__ in names or not names else ():
            with tempfile.TemporaryDirectory() as folder:
                for words, command in steps(Path(folder), factor):
                    rows.setdefault(words, []).append(measured(command))
        for words, ((seconds, size), (more_seconds, more_size)) in rows.items():
            grown = f"{more_seconds / seconds:.1f} times the time, {more_size:,.0f} MB"
            print(f"| {words} | {seconds:.1f} s, {size:,.0f} MB | {grown} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--cache"]:
        use_cache(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
    else:
        main(sys.argv[1:])
