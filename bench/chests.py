"""Generated chest CTs, of which every second has one solid nodule of 8 mm.

    python bench/chests.py OUT_FOLDER [--train 600] [--test 200]

A chest has fat, muscle, a heart, a liver, a spine, ribs, a windpipe, gas in the stomach and a few small calcifications.
Each lung has two trees of vessels, which branch from 13 mm down to under 2 mm and are as dense as the nodule. The
nodule lies anywhere within a lung, so it may touch the chest wall or merge with a vessel. The body, the voxels (2 to
4 mm) and the noise differ from chest to chest. Real lungs also have scars, lymph nodes and motion, so they are harder.
"""

import argparse
import csv
import itertools
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np
from numpy.typing import NDArray

AIR, FAT, MUSCLE, BLOOD, BONE = -1000, -100, 45, 40, 700
NODULE_MM = 8
FIELD_MM = np.array([270, 250, 340])
"""From head to feet, from front to back, and from right to left."""


class Chest:
    """One generated scan in Hounsfield units. Places are in millimetres from its middle."""

    def __init__(self, seed: int, has_nodule: bool, spacing: Sequence[float] | None = None) -> None:
        self._random = random = np.random.default_rng(seed)
        self.spacing = np.array(spacing or [random.uniform(2, 4), *[random.uniform(1.9, 2.6)] * 2])
        self._size = random.uniform(0.8, 1) * random.uniform(0.93, 1, 3)
        shape = np.round(FIELD_MM * self._size.max() / self.spacing).astype(int)
        self._axes = [np.float32((np.arange(n) - (n - 1) / 2) * mm) for n, mm in zip(shape, self.spacing, strict=True)]
        self.voxels = np.full(shape, AIR, np.float32)
        self._body()
        is_lung = self.voxels < (self._lung + MUSCLE) / 2
        lungs = (np.argwhere(self.voxels[::2, ::2, ::2] == self._lung) * 2 - (shape - 1) / 2) * self.spacing
        for side in (-1, 1):
            own = lungs[lungs[:, 2] * side > 0]
            for shift in (-9, 9):
                self._tree(self._size * [-15, 5 + shift, 28 * side], own[random.integers(len(own), size=110)], 6.5)
        self._bones()
        self.nodule = None
        if has_nodule:
            places = lungs[random.integers(len(lungs), size=100)] + random.uniform(-0.5, 0.5, (100, 3)) * self.spacing
            rims = places[:, None] + NODULE_MM / 2 * np.concatenate([np.eye(3), -np.eye(3)])
            indices = np.rint(rims / self.spacing + (shape - 1) / 2).astype(int).clip(0, shape - 1)
            self.nodule = places[is_lung[*indices.T].all(axis=0).argmax()]
            self._ellipsoid(self.nodule, NODULE_MM / 2 * random.uniform(0.85, 1.15, 3), random.uniform(-40, 60))
        self.voxels += random.uniform(10, 40) * random.standard_normal(shape, np.float32)

    def _body(self) -> None:
        random, size = self._random, self._size
        self._lung = round(random.uniform(-900, -780))
        for radii, value in (([900, 118, 165], FAT), ([900, 106, 150], MUSCLE)):
            self._ellipsoid(np.zeros(3), size * radii, value)
        for side in (-1, 1):
            self._ellipsoid(size * [25, 3, 68 * side], size * [150, 82, 60], self._lung)
            self._ellipsoid(size * [random.uniform(135, 160), 0, 62 * side], size * [75, 90, 72], 55)
        self._ellipsoid(size * [45, -25, 18], size * random.uniform(42, 58, 3), BLOOD)
        self._tube(size * [-160, -8, 0], size * [-25, 0, 0], 8, AIR)
        for _ in range(random.integers(4)):
            self._ellipsoid(size * random.normal([120, -10, 60], [6, 20, 15]), random.uniform(3, 14, 3), AIR)

    def _tree(self, start: NDArray, targets: NDArray, radius: float) -> None:
        """Grow a vessel towards the middle of its targets, and give each of two branches a part of them."""
        share = 0.45 if len(targets) > 1 else 1
        end = start + share * (targets.mean(axis=0) - start)
        self._tube(start, end, radius, BLOOD)
        if len(targets) > 1:
            order = np.argsort(targets[:, targets.std(axis=0).argmax()])
            for part in np.split(targets[order], [max(1, int(len(order) * self._random.uniform(0.35, 0.65)))]):
                self._tree(end, part, radius * (len(part) / len(targets)) ** 0.42)

    def _bones(self) -> None:
        random, size = self._random, self._size
        self._tube(size * [-90, -96, 0], size * [40, -98, 0], 8, 350)
        for height in np.arange(-150, 150, 25) + random.uniform(0, 25):
            self._tube(size * [height - 3, 68, 0], size * [height + 3, 68, 0], 12, 300)
            for side in (-1, 1):
                angles = np.linspace(0.15, 2.5, 9)
                rib = size * np.stack([height + 16 * angles, 97 * np.cos(angles), 140 * side * np.sin(angles)], axis=1)
                for start, end in itertools.pairwise(rib):
                    self._tube(start, end, 4.5, BONE)
        for _ in range(random.integers(4)):
            self._ellipsoid(size * random.normal([0, 0, 0], [40, 25, 15]), random.uniform(1.5, 3, 3), BONE)

    def _ellipsoid(self, centre: NDArray, radii: NDArray, value: float) -> None:
        box, offsets = self._around(centre - radii, centre + radii, centre)
        reach = np.sqrt(sum((one / np.float32(radius)) ** 2 for one, radius in zip(offsets, radii, strict=True)))
        self._paint(box, (1 - reach) * float(radii.min()), value)

    def _tube(self, start: NDArray, end: NDArray, radius: float, value: float) -> None:
        box, offsets = self._around(np.minimum(start, end) - radius, np.maximum(start, end) + radius, start)
        way = np.float32(end - start)
        along = (sum(one * step for one, step in zip(offsets, way, strict=True)) / (way @ way + 1e-9)).clip(0, 1)
        distance = np.sqrt(sum((one - along * step) ** 2 for one, step in zip(offsets, way, strict=True)))
        self._paint(box, radius - distance, value)

    def _around(self, low: NDArray, high: NDArray, origin: NDArray) -> tuple[tuple[slice, ...], Sequence[NDArray]]:
        ends = zip(self._axes, low - self.spacing, high + self.spacing, strict=True)
        box = tuple(slice(*axis.searchsorted([first, last])) for axis, first, last in ends)
        offsets = (axis[part] - np.float32(at) for axis, part, at in zip(self._axes, box, origin, strict=True))
        return box, np.ix_(*offsets)

    def _paint(self, box: tuple[slice, ...], depth: NDArray, value: float) -> None:
        """Blend in a shape by each voxel's depth in it, as a scanner blurs an edge."""
        share = (depth / max(float(self.spacing.mean()), 1.5) + 0.5).clip(0, 1)
        self.voxels[box] += share * (value - self.voxels[box])

    def nifti(self) -> nibabel.Nifti1Image:
        return nibabel.Nifti1Image(self.voxels.T.astype(np.int16), np.diag([*-self.spacing[::-1], 1]))


def write_chests(folder: Path, train: int, test: int) -> None:
    """Write the scans and their label file, which also has each nodule's place."""
    folder.mkdir(parents=True)
    with (folder / "labels.csv").open("w") as file:
        rows = csv.writer(file)
        rows.writerow(["file", "patient", "label", "split", "nodule_mm"])
        for number in range(train + test):
            chest, name = Chest(number, has_nodule=number % 2 == 1), f"chest{number}"
            chest.nifti().to_filename(folder / f"{name}.nii")
            place = "" if chest.nodule is None else " ".join(f"{one:.1f}" for one in chest.nodule)
            rows.writerow(
                [f"{name}.nii", name, "nodule" if place else "clear", ("train", "test")[number >= train], place]
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", type=int, default=600)
    parser.add_argument("--test", type=int, default=200)
    arguments = parser.parse_args()
    write_chests(arguments.out, arguments.train, arguments.test)
