"""The demo's study and its synthetic blood cells. The cells are drawn here, and show nothing about real patients."""

import csv
import itertools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.listing import LABEL_FILE

CLASSES = ("synthetic-clear", "synthetic-infected")
_SIZE = 32
HOSPITALS = 5
_PATIENTS, _IMAGES_EACH, _PUBLIC_IMAGES = 2000, 2, 500
# The model does not join the teachers, so that the student shows what votes alone can do.
_STUDY = """\
name = "synthetic-demo"
model.name = "cnn"
training.rounds = 60
data.public = "public/images"
distillation = { share = 0.1, model_weight = 0.0, epochs = 20 }
"""


def free_folder() -> Path:
    """Return runs/demo, or else the first of runs/demo-2, runs/demo-3 and so on that does not exist."""
    names = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def write_demo_study(folder: Path) -> tuple[Path, Path]:
    """Write the demo's data and its study file in `folder`, and return their paths."""
    (folder / "study.toml").write_text(_STUDY)
    write_cells(folder / "public", _PUBLIC_IMAGES, 1, seed=2)
    return write_cells(folder / "cells", _PATIENTS, _IMAGES_EACH), folder / "study.toml"


def write_new_cells(run: Path) -> Path:
    """Write a few cells that the demo's model has not seen in its run folder, and return the folder of the images."""
    return write_cells(run / "synthetic-cells", 5, _IMAGES_EACH, seed=1) / "images"


def write_cells(folder: Path, patients: int, images_each: int, seed: int = 0) -> Path:
    """Write images of cells and a label file with patient ids in `folder`, and return it."""
    random = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True)
    with (folder / LABEL_FILE).open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["file", "label", "patient"])
        for patient in range(patients):
            stain = np.clip(random.normal((0.80, 0.58, 0.60), 0.05), 0, 1)
            for number in range(images_each):
                infected = int(random.integers(2))
                name = f"images/synthetic-{patient:04}-{number}.png"
                Image.fromarray(_cell(random, stain, bool(infected))).save(folder / name)
                rows.writerow([name, CLASSES[infected], f"synthetic-{patient:04}"])
    return folder


def _cell(random: np.random.Generator, stain: NDArray[np.float64], infected: bool) -> NDArray[np.uint8]:
    rows, columns = np.mgrid[:_SIZE, :_SIZE] - (_SIZE - 1) / 2

    def spot(reach: float, radius: float) -> NDArray[np.float64]:
        row, column = random.uniform(-reach, reach, 2)
        return np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / (2 * radius**2))[..., None]

    image = stain + 0.12 * spot(2, 5)
    for _ in range(random.integers(3)):  # Grey dust, so that darkness alone does not tell the class.
        image -= random.uniform(0.05, 0.25) * spot(8, random.uniform(0.7, 1.3))
    if infected:
        image += random.uniform(0.6, 1) * spot(7, random.uniform(1.8, 2.8)) * (np.array((0.50, 0.12, 0.55)) - stain)
    height, width = random.uniform(11, 15, 2)
    image *= np.clip(8 * (1 - np.hypot(rows / height, columns / width)), 0, 1)[..., None]
    return (255 * np.clip(image + random.normal(0, 0.02, image.shape), 0, 1)).astype(np.uint8)
