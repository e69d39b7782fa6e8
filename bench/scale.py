"""How reading a dataset grows from 20,000 to 200,000 images, and what a second thread gains.

python bench/scale.py [--images 20000 200000] [--folder DIR]

Each step runs in a process of its own, whose peak memory is measured. The backbone is a tiny one with random weights,
so that reading is what takes the time.
"""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from dopafed.checking.verdict import Demands, check_data
from dopafed_common.data import parallel
from dopafed_common.data.files import files_under
from dopafed_common.data.inspection import inspect
from dopafed_common.data.listing import read_listing
from dopafed_common.data.read_options import AS_FOUND
from dopafed_common.display import silent

STEPS = ("check", "select", "embed")


def write_images(folder: Path, count: int) -> None:
    """JPEG files of 64 pixels, a thousand to a folder, which the label file names without folder or extension."""
    random = np.random.default_rng(count)
    folder.mkdir(parents=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["image id", "diagnosis", "patient id"])
        for number in range(count):
            (folder / str(number // 1000)).mkdir(exist_ok=True)
            image = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((64, 64))
            image.save(folder / str(number // 1000) / f"{number:06}.jpg")
            rows.writerow([f"{number:06}", "ab"[number % 2], f"p{number // 4}"])


def write_backbone(folder: Path) -> None:
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8)
    Dinov2Model(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')


def prepared(step: str, data: Path, scratch: Path) -> Callable[[], object]:
    """The step, with its libraries loaded."""
    if step == "check":
        return lambda: check_data(data, AS_FOUND, Demands(), silent)
    from dopafed_client.boundary.cohort import load_cohort
    from dopafed_client.boundary.faults import Presence
    from dopafed_client.boundary.file_list import FileList
    from dopafed_client.catalogue.reading import KnownFiles, catalogued
    from dopafed_client.catalogue.selection import select
    from dopafed_common.inputs.machine import Machine
    from dopafed_common.inputs.reader import InputReader
    from dopafed_common.study.plan import Plan
    from dopafed_server.planning.models import model_spec
    from dopafed_server.planning.proposal import propose

    values = {"classes": ["a", "b"], "hospitals": ["x", "y", "z"], "model.name": str(scratch / "backbone")}
    plan = Plan().changed(values | {"model.image_size": 32})
    model = model_spec(plan, 0, Machine())
    terms = propose(plan, {name: str(place) * 64 for place, name in enumerate("xyz")}, model, None).terms
    kept, machine = scratch / f"{data.name}.json", Machine(scratch / f"{data.name}-cache")

    def add_and_select() -> object:
        listing = read_listing(data)
        images = catalogued(listing, KnownFiles([], AS_FOUND, bytes(32)), silent)
        return kept.write_bytes(select(images, set(), listing.layout, AS_FOUND, terms, bytes(32)).file_list.encoded())

    if step == "select":
        return add_and_select

    def load() -> object:
        files = FileList.read(kept.read_bytes(), "The list")
        return load_cohort(files, InputReader(model.input, machine), "patient", silent, Presence(files))

    return load


def measure(step: str, data: Path, scratch: Path) -> None:
    work, start = prepared(step, data, scratch), time.perf_counter()
    work()
    print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))


def threads_gain(folder: Path) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(24):
        smooth = np.asarray(Image.fromarray(random.random((40, 30), np.float32)).resize((3000, 4000))).clip(0, 1)
        levels = 3000 * smooth + random.integers(32, size=smooth.shape)
        Image.fromarray(levels.astype(np.uint16)).save(folder / f"{number}.png", compress_level=1)
    seconds = []
    for parallel.THREADS in (1, 2):
        start = time.perf_counter()
        list(inspect(files_under(folder)))
        seconds.append(time.perf_counter() - start)
    print(f"16-bit PNG files of 12 megapixels: two threads are {seconds[0] / seconds[1]:.2f} times as fast as one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs=2, default=[20_000, 200_000])
    parser.add_argument("--folder", type=Path, help="Where to keep the images between runs.")
    parser.add_argument("--step", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    # In a process of its own too, since a child's peak memory starts from its parent's.
    if arguments.step and arguments.step[0] == "backbone":
        return write_backbone(Path(arguments.step[2], "backbone"))
    if arguments.step:
        return measure(arguments.step[0], *map(Path, arguments.step[1:]))
    with tempfile.TemporaryDirectory() as name:
        scratch, (few, many) = Path(name), arguments.images
        folders = [(arguments.folder or scratch) / str(count) for count in (few, many)]
        for folder in folders:
            if not folder.exists():
                write_images(folder, int(folder.name))
        subprocess.run([sys.executable, __file__, "--step", "backbone", "", name], check=True)
        print(f"| Step | Seconds, {few:,} | Seconds, {many:,} | Ratio | Peak MB | Peak MB | More bytes an image |")
        for step in STEPS:
            runs = [subprocess.check_output([sys.executable, __file__, "--step", step, f, name]) for f in folders]
            (short, small), (long, large) = map(json.loads, runs)
            sizes = f"{small / 1e6:,.0f} | {large / 1e6:,.0f} | {(large - small) / (many - few):,.0f}"
            print(f"| {step} | {short:.1f} | {long:.1f} | {long / short:.1f} | {sizes} |", flush=True)
        threads_gain(scratch / "large")


if __name__ == "__main__":
    main()
