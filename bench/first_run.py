"""A whole `dopafed simulate` with an empty feature cache, beside plain transformers embedding the same images.

    python bench/first_run.py DATA_FOLDER/aptos NEW_CACHE_FOLDER

The baseline uses float32 and all cores, at the batch size that is fastest on a few images. Its time covers decoding and
embedding, and not its imports or the loading of the backbone. Ours covers the whole command. On a processor with
bfloat16 it runs a second time, without that.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from computing import min_seconds, pixels_of
from dopafed_common.data.listing import read_listing
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.machine import has_bfloat16

BATCH_SIZES, TRIAL_IMAGES = (1, 4, 16), 16
_WITHOUT_BFLOAT16 = "import dopafed_common.inputs.machine as it\nit.has_bfloat16 = lambda device: False"


def plain_seconds(paths: list[Path]) -> float:
    network = transformers.AutoModel.from_pretrained(DEFAULT_BACKBONE).eval()

    @torch.inference_mode()
    def embed(some: list[Path], size: int) -> None:
        for start in range(0, len(some), size):
            network(pixels_of(some[start : start + size]))

    trials = min_seconds(*(lambda size=size: embed(paths[:TRIAL_IMAGES], size) for size in BATCH_SIZES))
    started = time.monotonic()
    embed(paths, BATCH_SIZES[trials.index(min(trials))])
    return time.monotonic() - started


def our_seconds(data: Path, cache: Path, variables: dict[str, str]) -> tuple[float, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "dopafed", "simulate", str(data), "--out", f"{scratch}/run"]
        environment, started = os.environ | {"DOPAFED_CACHE": str(cache)} | variables, time.monotonic()
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        result = json.loads(Path(scratch, "run/result.json").read_text())
        return time.monotonic() - started, result["seconds"] | {"accuracy": result["test"]["accuracy"]}


if __name__ == "__main__":
    folder, cache = map(Path, sys.argv[1:3])
    cache.mkdir()  # It is kept for other benchmarks.
    images = [record.path for split in ("train", "public", "test") for record in read_listing(folder).split(split)]
    plain = plain_seconds(images)  # This comes first, and so downloads the backbone for both.
    print(f"{len(images):,} images took plain transformers {plain:.0f} s.", flush=True)
    with tempfile.TemporaryDirectory() as other:
        Path(other, "sitecustomize.py").write_text(_WITHOUT_BFLOAT16)
        in_float32 = {"PYTHONPATH": os.pathsep.join([other, *sys.path])}
        runs = [("As it is", cache, {}), ("In float32", Path(other, "cache"), in_float32)]
        for name, own, variables in runs if has_bfloat16("cpu") else runs[:1]:
            ours, parts = our_seconds(folder, own, variables)
            print(f"{name}, the run took {ours:.0f} s, and is {plain / ours:.2f} times as fast: {parts}", flush=True)
