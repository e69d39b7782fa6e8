"""Compare the masks that dopafed draws from RTSTRUCT files with the NIfTI masks of the IBSI validation set.

    python bench/rtstruct.py ibsi_validation

The set is the folder `ibsi_validation` of github.com/theibsi/data_sets: 51 patients with a CT, an MR and a PET. Its
makers drew the NIfTI masks from the same files with MIRP. No image is decoded, since the headers give the grid.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pydicom

from dopafed_common.data.example_types import VOLUME
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.canvas import canvas_of, masked_source
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Structures
from dopafed_common.data.records import Exam, Mask


def compared(series: Path, nifti: Path) -> tuple[int, int, int]:
    """Return the voxels that are in both masks, only in ours, and only in theirs."""
    files = Files(Exam(series.name, tuple(sorted((series / "image").iterdir()))))
    canvas = canvas_of(files, masked_source(files, VOLUME))
    (structure_set,) = (series / "mask").iterdir()
    (roi,) = pydicom.dcmread(structure_set).StructureSetROISequence
    ours = read_masks([Mask(str(structure_set))], files, canvas, Structures([roi.ROIName]))[0] > 0
    theirs = read_masks([Mask(str(nifti))], files, canvas, Structures(["mask"], {"mask": [1]}))[0] > 0
    return int(np.sum(ours & theirs)), int(np.sum(ours & ~theirs)), int(np.sum(theirs & ~ours))


def main() -> None:
    """Print each series that differs, and a line for each modality."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--patients", default="*", help="a pattern for the patients' folders")
    arguments = parser.parse_args()
    counts = defaultdict(list)
    for series in sorted(arguments.folder.glob(f"dicom/{arguments.patients}/*/")):
        name = f"{series.parent.name} {series.name}"
        try:
            own = compared(series, arguments.folder / "nifti" / series.parent.name / f"{series.name}_mask.nii.gz")
        except ImageError as error:
            print(f"{name} is refused: {error}", flush=True)
            continue
        counts[series.name].append(own)
        if any(own[1:]):
            print(f"{name}: {own[0]:,} voxels in both, {own[1]:,} only in ours, {own[2]:,} only in theirs", flush=True)
    for modality, rows in counts.items():
        both, ours, theirs = np.transpose(rows)
        dice = 2 * both / (2 * both + ours + theirs)
        print(
            f"{modality}: {np.sum(dice == 1)} of {len(rows)} are identical. {np.sum(ours + theirs):,} of "
            f"{both.sum():,} voxels differ. Dice has a mean of {dice.mean():.6f}, and is at least {dice.min():.6f}."
        )


if __name__ == "__main__":
    main()
