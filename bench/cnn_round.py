"""The time of a round of `cnn`, in this clone and in another.

    python bench/cnn_round.py DATA_FOLDER/aptos OTHER_CLONE [--runs 2]

Each runs the default study in turn. The time is that of all its rounds over their number, in the quickest run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def round_seconds(clone: Path, data: Path) -> float:
    packages = os.pathsep.join(str(clone / name) for name in ("common", "client", "server", "cli"))
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "dopafed", "simulate", data, "--model", "cnn"]
        environment = os.environ | {"PYTHONPATH": packages}
        subprocess.run([*command, "--out", f"{scratch}/run"], env=environment, check=True, capture_output=True)
        result = json.loads(Path(scratch, "run/result.json").read_text())
    return float(result["seconds"]["training"] / result["rounds"]["done"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--runs", type=int, default=2)
    arguments = parser.parse_args()
    clones = Path(__file__).parents[1], arguments.other
    tries = [[round_seconds(clone, arguments.data) for clone in clones] for _ in range(arguments.runs)]
    ours, theirs = map(min, zip(*tries, strict=True))
    print(f"A round takes {1000 * ours:.0f} ms, which is {ours / theirs:.2f} times as long as in the other clone.")
