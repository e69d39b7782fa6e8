"""Accuracy, time and memory of `dopafed simulate` with its defaults.

    python bench/accuracy.py DATA_FOLDER [--runs 5] [--only aptos] [--larger]

DATA_FOLDER holds aptos, malaria and covid-ct, as docs/benchmarks.md describes. A dataset's first run fills the feature
cache. Time is reported for the fastest run, beside one `import torch, opacus` on the same machine. Memory is read from
/proc, so this needs Linux. With --larger, the rows are those of aptos on DINOv2 base.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Case:
    data: str
    epsilon: float
    flags: tuple[str, ...] = ()


GRADES = ("--ordered", "none,mild,moderate,severe,proliferative")
CASES = (
    Case("aptos", 1, GRADES),
    Case("aptos", 3, GRADES),
    Case("aptos", 3, (*GRADES, "--balance", "weights")),
    Case("aptos", 3, (*GRADES, "--balance", "thresholds")),
    Case("malaria", 1, ("--image-size", "112")),
    Case("covid-ct", 3, ("--hospitals", "5")),
)
ON_THE_LARGER = (*GRADES, "--study", str(Path(__file__).parents[1] / "examples" / "larger-backbone.toml"))
LARGER = (
    Case("aptos", 1, ON_THE_LARGER),
    Case("aptos", 3, ON_THE_LARGER),
    Case("aptos", 3, (*ON_THE_LARGER, "--balance", "weights")),
)


def hospital_peak(out: Path) -> int:
    """The most memory, in bytes, that any running hospital process has held, shared pages included."""
    peaks = [0]
    try:
        for name, process in json.loads((out / "simulation" / "processes.json").read_text()).items():
            if name.startswith("hospital"):
                peaks += map(int, re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()))
    except OSError:
        pass  # They have not started yet, or have just ended.
    return 1024 * max(peaks)


def simulate(data: Path, case: Case, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        command = [sys.executable, "-m", "dopafed", "simulate", str(data / case.data), "--out", str(out)]
        command += ["--epsilon", str(case.epsilon), "--seed", str(seed), "--no-adapt", *case.flags]
        started, peak = time.monotonic(), 0
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, hospital_peak(out))
                time.sleep(0.2)
        if process.returncode:
            sys.exit(f"{case.data} failed with status {process.returncode}")
        return json.loads((out / "result.json").read_text()) | {"wall": time.monotonic() - started, "peak": peak}


def import_seconds() -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch, opacus"], check=True)
    return time.monotonic() - started


def row(case: Case, results: list[dict[str, Any]], baseline: float) -> str:
    def mean(score: str) -> float:
        return statistics.mean(result["test"][score] for result in results)

    def singly(score: str) -> str:
        return f"{mean(score):.1%} ({', '.join(format(100 * r['test'][score], '.1f') for r in results)})"

    walls = [result["wall"] for result in results]
    cells = (
        case.data + (f", {case.flags[-1]}" if "--balance" in case.flags else ""),
        results[0]["hospitals"],
        results[0]["privacy"]["unit"],
        results[0]["privacy"]["epsilon"],
        singly("accuracy"),
        singly("balanced_accuracy"),
        f"{mean('kappa'):.3f}" if "kappa" in results[0]["test"] else "",
        f"{mean('auc'):.3f}",
        f"{min(walls):.0f} s = {min(walls) / baseline:.1f} imports",
        f"{max(walls):.0f} s",
        f"{max(result['peak'] for result in results) / 1e6:.0f} MB",
    )
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=sorted({case.data for case in CASES}))
    parser.add_argument("--larger", dest="cases", action="store_const", const=LARGER, default=CASES)
    arguments = parser.parse_args()
    baseline = min(import_seconds() for _ in range(3))
    print(f"One import of torch and opacus: {baseline:.1f} s\n")
    print("| Data | Hospitals | Unit | ε | Accuracy | Balanced | Kappa | AUC | Fastest | Slowest | Memory |")
    print("|---" * 11 + "|", flush=True)
    for case in arguments.cases:
        if arguments.only in (None, case.data):
            results = [simulate(arguments.data, case, seed) for seed in range(arguments.runs)]
            print(row(case, results, baseline), flush=True)


if __name__ == "__main__":
    main()
