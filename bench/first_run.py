"""A whole `dopafed simulate` with an empty feature cache, beside plain transformers embedding the same images.

    python bench/first_run.py DATA_FOLDER/aptos NEW_CACHE_FOLDER

The baseline uses float32 and all cores, at the batch size that is fastest on a few images. Its time covers decoding and
embedding, and not its imports or the loading of the backbone. Ours covers the whole command. It runs twice: as it
is, and with the same backbone named by its folder, which dopafed embeds in float32 on any processor.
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
from huggingface_hub import hf_hub_download

from computing import min_seconds, pixels_of
from dopafed_common.data.listing import read_listing
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE

BATCH_SIZES, TRIAL_IMAGES = (1, 4, 16), 16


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


def our_seconds(data: Path, cache: Path, flags: list[str]) -> tuple[float, dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "dopafed", "simulate", str(data), "--out", f"{scratch}/run", *flags]
        environment, started = os.environ | {"DOPAFED_CACHE": str(cache)}, time.monotonic()
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - started, json.loads(Path(scratch, "run/result.json").read_text())["seconds"]


if __name__ == "__main__":
    folder, cache = map(Path, sys.argv[1:3])
    cache.mkdir()  # It is kept for other benchmarks.
    images = [record.path for split in ("train", "public", "test") for record in read_listing(folder).split(split)]
    plain = plain_seconds(images)  # This comes first, and so downloads the backbone for both.
    print(f"{len(images):,} images took plain transformers {plain:.0f} s.", flush=True)
    with tempfile.TemporaryDirectory() as other:
        weights = Path(hf_hub_download(DEFAULT_BACKBONE, "model.safetensors"))
        hf_hub_download(DEFAULT_BACKBONE, "preprocessor_config.json")
        (study := Path(other, "study.toml")).write_text('format = 1\n[model]\nlayers = "merged"\n')
        in_float32 = ["--study", str(study), "--model", str(weights.parent)]
        for name, own, flags in (("As it is", cache, []), ("In float32", Path(other, "cache"), in_float32)):
            ours, parts = our_seconds(folder, own, flags)
            print(f"{name}, the run took {ours:.0f} s, and is {plain / ours:.2f} times as fast: {parts}", flush=True)
