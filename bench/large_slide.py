"""The memory and the time that a generated slide of 100,000 × 100,000 pixels takes.

    python bench/large_slide.py BACKBONE [--tissue SHARE] [--levels 1]

The slide is a pyramidal TIFF at 0.5 µm, in which a row repeats one compressed tile. A process of its own inspects it
as `node add` does, and reads it into a bag as a study does, with `--max-instances` of its tiles at most.
"""

import argparse
import math
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile

SIDE, TILE = 100_000, 512
PINK = np.array([200, 110, 170])


def write_slide(path: Path, tissue: float, levels: int) -> None:
    """Write a slide whose upper `tissue` share is stained."""
    texture = np.random.default_rng(0).integers(-30, 30, (TILE // 16, TILE // 16, 1)).repeat(16, 0).repeat(16, 1)

    def tile(stained_rows: float) -> bytes:
        is_stained = np.arange(TILE)[:, None, None] < stained_rows
        return bytes(imagecodecs.jpeg_encode(np.where(is_stained, texture + PINK, 242).astype(np.uint8)))

    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for level in range(levels):
            side = SIDE // 4**level
            across = math.ceil(side / TILE)
            tiles = (one for row in range(across) for one in [tile(tissue * side - row * TILE)] * across)
            tiff.write(
                tiles,
                shape=(side, side, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="jpeg",
                subfiletype=min(level, 1),
                resolution=(2e4, 2e4),
                resolutionunit="CENTIMETER",
            )


def measure(path: Path, backbone: str, max_instances: int) -> None:
    """Print the time of each step, and the process's peak of memory after it."""
    from dopafed_common.data.inspection import inspect_files
    from dopafed_common.inputs.machine import Machine
    from dopafed_common.inputs.reader import InputReader
    from dopafed_common.study.plan import Plan
    from dopafed_server.planning.models import model_spec

    def report(words: str, start: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{words}: {time.process_time() - start:.1f} s of processor time, peak {peak:,.0f} MB", flush=True)

    start = time.process_time()
    (found,) = inspect_files([path])
    if isinstance(found, Exception):
        report(str(found), start)
        return
    report(f"Inspected, with {found.squares:,} squares and {found.further_seconds:.0f} s set aside", start)
    values = {"model.name": backbone, "model.per": "slide", "model.image_size": 224}
    plan = Plan().changed({**values, "model.max_instances": max_instances, "classes": ["normal", "tumour"]})
    machine = Machine(cache=path.parent / "cache")
    reader = InputReader(model_spec(plan, 0, machine).input, machine)
    start = time.process_time()
    (bag,) = reader.read([path])
    report(f"Read into a bag of {bag.shape[0]:,} × {bag.shape[1]}", start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbone")
    parser.add_argument("--tissue", type=float, default=0.05)
    parser.add_argument("--levels", type=int, default=4)
    parser.add_argument("--max-instances", type=int, default=2**16)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "slide.tif"
        write_slide(path, arguments.tissue, arguments.levels)
        print(f"The file has {path.stat().st_size / 2**20:,.0f} MB.", flush=True)
        work = (path, arguments.backbone, arguments.max_instances)
        process = multiprocessing.get_context("spawn").Process(target=measure, args=work)
        process.start()
        process.join()


if __name__ == "__main__":
    main()
