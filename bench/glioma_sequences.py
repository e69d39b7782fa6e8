"""Write `glioma` with its three sequences, from the TIFF files of the LGG segmentation dataset (Buda et al., 2019).

    python bench/glioma_sequences.py KAGGLE_3M DATA_FOLDER OUT_FOLDER/glioma-3

The patients, their splits, the grid and the masks are those of DATA_FOLDER/glioma. The dataset repeats FLAIR in place
of a sequence that a patient lacks. Such a sequence is left out here, so it counts as a missing channel.
"""

import csv
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

SEQUENCES = ("T1", "FLAIR", "T1c")


def colours_of(case: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Return sequences × columns × rows × slices."""
    images = [Image.open(case / f"{case.name}_{number + 1}.tif") for number in range(shape[2])]
    return np.stack([image.resize(shape[:2], Image.Resampling.BOX) for image in images]).T


def main(source: Path, data: Path, out: Path) -> None:
    shutil.copytree(data / "glioma" / "masks", out / "masks")
    with (data / "glioma" / "labels.csv").open() as old, (out / "labels.csv").open("w") as new:
        table = csv.writer(new)
        table.writerow(["file", "channel", "mask", "patient", "site", "split"])
        for row, case in zip(csv.DictReader(old), sorted(source.glob("TCGA_*")), strict=True):
            flair = nibabel.load(data / "glioma" / row["file"])
            volumes = dict(zip(SEQUENCES, colours_of(case, flair.shape), strict=True))
            assert np.corrcoef(volumes["FLAIR"].ravel(), flair.get_fdata().ravel())[0, 1] > 0.98, case
            for name, voxels in volumes.items():
                if name == "FLAIR" or not np.array_equal(voxels, volumes["FLAIR"]):
                    file = f"{row['patient']}_{name}.nii.gz"
                    nibabel.Nifti1Image(voxels, flair.affine).to_filename(out / file)
                    table.writerow([file, name, row["mask"], row["patient"], row["site"], row["split"]])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
