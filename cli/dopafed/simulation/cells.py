"""Synthetic blood cells for the demo. They are drawn by this file, and show nothing about real patients."""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.listing import LABEL_FILE

CLASSES = ("synthetic-clear", "synthetic-infected")
_SIZE = 32


def write_cells(folder: Path, patients: int, images_each: int, seed: int = 0) -> Path:
    """Write images and a label file with patient ids, and return the folder."""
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

    picture = stain + 0.12 * spot(2, 5)
    for _ in range(random.integers(3)):  # Grey dust, so that darkness alone does not tell the class.
        picture -= random.uniform(0.05, 0.25) * spot(8, random.uniform(0.7, 1.3))
    if infected:
        picture += random.uniform(0.6, 1) * spot(7, random.uniform(1.8, 2.8)) * (np.array((0.50, 0.12, 0.55)) - stain)
    height, width = random.uniform(11, 15, 2)
    picture *= np.clip(8 * (1 - np.hypot(rows / height, columns / width)), 0, 1)[..., None]
    return (255 * np.clip(picture + random.normal(0, 0.02, picture.shape), 0, 1)).astype(np.uint8)
