"""How long `node add` and `node update` take on a large dataset, beside `node add` of an earlier release.

python bench/catalogue.py [--images 100000] [--size 224] [--before CHECKOUT] [--folder DIR]

The update finds 1% new images, of new patients. Each command is a process of its own, and is timed from its start to
its end, with the files in the system's cache. CHECKOUT is a copy of the earlier release's source.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write_images(folder: Path, count: int, size: int) -> None:
    """List `count` JPEG files, four to a patient and a thousand to a folder, and draw those that are not there yet."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["file", "label", "patient"])
        for number in range(count):
            path = folder / str(number // 1000) / f"{number:06}.jpg"
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
                Image.fromarray(pixels).resize((size, size)).save(path)
            rows.writerow([path.relative_to(folder), "ab"[number % 2], f"p{number // 4}"])


def seconds_of(arguments: list[object], home: Path, checkout: Path | None = None) -> float:
    environment = dict(os.environ)
    if checkout:
        environment["PYTHONPATH"] = os.pathsep.join(
            str(checkout / part) for part in ("cli", "client", "common", "server")
        )
    command = [sys.executable, "-m", "dopafed", "node", *map(str, arguments), "--home", str(home)]
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--folder", type=Path, help="Where to keep the images for another run.")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = (settings.folder or Path(scratch)) / f"images-{settings.size}"
        write_images(data, settings.images, settings.size)
        add, seconds = ["add", "scans", data, "--epsilon-cap", 8], {}
        for name, checkout in {"earlier add": settings.before, "add": None}.items():
            if checkout or name == "add":
                seconds_of(["init", "north"], Path(scratch, name), checkout)
                seconds[name] = seconds_of(add, Path(scratch, name), checkout)
        write_images(data, settings.images + settings.images // 100, settings.size)
        seconds["update"] = seconds_of(["update", "scans"], Path(scratch, "add"))
    reference = next(iter(seconds))
    for name, taken in seconds.items():
        print(f"{name:12} {taken:7.1f} s   {taken / seconds[reference]:.2f} of the {reference}")


if __name__ == "__main__":
    main()
