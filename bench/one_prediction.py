"""`dopafed predict` on one image, from the command to the answer, in this clone and in another.

    python bench/one_prediction.py RUN_DIR IMAGE [OTHER_CLONE]

The two take turns, and each figure is the least of five.
"""

import os
import subprocess
import sys
import time
from pathlib import Path


def seconds(clone: Path, run: str, image: str) -> float:
    packages = os.pathsep.join(str(clone / name) for name in ("common", "client", "server", "cli"))
    command, started = [sys.executable, "-m", "dopafed", "predict", run, image], time.monotonic()
    subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, check=True, capture_output=True)
    return time.monotonic() - started


if __name__ == "__main__":
    clones = [Path(__file__).parents[1], *map(Path, sys.argv[3:])]
    tries = [[seconds(clone, *sys.argv[1:3]) for clone in clones] for _ in range(5)]
    for clone, times in zip(clones, zip(*tries, strict=True), strict=True):
        print(f"{clone}: {min(times):.2f} s")
