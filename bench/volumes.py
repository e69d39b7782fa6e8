"""The memory that one large CT takes at a hospital, and how the time grows with the number of exams.

    python bench/volumes.py [--exams 40 400] [--only memory|time]

Each measurement is a process of its own, which lists the data, inspects it as approval does, and reads it as a node
does. For memory it has the default backbone. For time it trains on pixels, so that reading is what takes the time.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

SHAPE, SMALL = (600, 512, 512), (30, 64, 64)
AXIAL = [1, 0, 0, 0, 1, 0]


def scan(shape: tuple[int, int, int], seed: int) -> np.ndarray:
    plane = np.random.default_rng(seed).integers(-1000, 1000, shape[1:], dtype=np.int16)
    return plane + np.arange(shape[0], dtype=np.int16)[:, None, None]


def item(**tags: object) -> Dataset:
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_dicom(path: Path, frames: np.ndarray, number: int, **tags: object) -> None:
    dataset = item(SOPClassUID=uid.CTImageStorage, SOPInstanceUID=uid.generate_uid(), Modality="CT", **tags)
    dataset.update({"PatientID": f"K{number}", "AccessionNumber": f"A{number}", "SeriesInstanceUID": f"1.2.{number}"})
    dataset.update({"ImageOrientationPatient": AXIAL, "PixelSpacing": [0.7, 0.7], "RescaleIntercept": 0})
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(frames, "MONOCHROME2", 16)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def write_series(folder: Path, voxels: np.ndarray, number: int = 1) -> None:
    for height, plane in enumerate(voxels):
        write_dicom(folder / f"IM{height}", plane, number, ImagePositionPatient=[0, 0, height])


def write_enhanced(folder: Path, voxels: np.ndarray) -> None:
    frames = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])]) for z in range(len(voxels))]
    write_dicom(folder / "ct", voxels, 1, PerFrameFunctionalGroupsSequence=frames)


def write_nifti(path: Path, voxels: np.ndarray) -> None:
    path.parent.mkdir(parents=True)
    nibabel.Nifti1Image(voxels.T, np.diag([-0.7, -0.7, 1, 1])).to_filename(path)


FORMS = {
    "A DICOM file for each slice": write_series,
    "One enhanced DICOM file": write_enhanced,
    "NIfTI of 16 bits, packed": lambda folder, voxels: write_nifti(folder / "ct.nii.gz", voxels),
    "NIfTI of 32-bit floats": lambda folder, voxels: write_nifti(folder / "ct.nii", voxels.astype(np.float32)),
}


def work(data: Path, model: str) -> None:
    from dopafed_client.boundary.cohort import load_cohort
    from dopafed_client.boundary.faults import Presence
    from dopafed_client.catalogue.reading import KnownFiles, catalogued, read_dataset
    from dopafed_client.catalogue.selection import select
    from dopafed_common.data.read_options import AS_FOUND
    from dopafed_common.display import silent
    from dopafed_common.inputs.machine import Machine
    from dopafed_common.inputs.reader import InputReader
    from dopafed_common.study.plan import Plan
    from dopafed_server.planning.forecast import planned_terms

    changes = {"model.name": model, "model.per": "volume", "model.ct_window": {"centre": 40.0, "width": 400.0}}
    plan = Plan().changed({"classes": ["a", "b"], "hospitals": list("xyz"), "privacy.unit": "exam", **changes})
    terms, started = planned_terms(plan, Machine()), time.monotonic()
    listing = read_dataset(data, AS_FOUND, "volume", "exam")
    images = catalogued(listing, KnownFiles([], AS_FOUND, bytes(32)), silent)
    files = select(images, set(), listing.layout, AS_FOUND, terms, bytes(32)).file_list
    cohort = load_cohort(files, InputReader(terms.model.input, Machine()), "exam", silent, Presence(files))
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps([len(cohort.groups), time.monotonic() - started, int(peak) * 1024 / 1e6]))


def measured(data: Path, model: str) -> tuple[int, float, float]:
    done = subprocess.run([sys.executable, __file__, "--work", data, model], check=True, stdout=subprocess.PIPE)
    shutil.rmtree(data)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--exams", type=int, nargs="+", default=[40, 400])
    parser.add_argument("--only", choices=("memory", "time"))
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        return work(Path(arguments.work[0]), arguments.work[1])
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        for form, write in FORMS.items() if arguments.only != "time" else ():
            for number, name in enumerate("ab"):  # The second shows that the first has been let go.
                write(data / name / "exam", scan(SHAPE, number))
            exams, seconds, peak = measured(data, "facebook/dinov2-small")
            print(f"| {form} | {exams} exams | {seconds / exams:.0f} s each | {peak:.0f} MB |", flush=True)
        for count in arguments.exams if arguments.only != "memory" else ():
            for number in range(count):
                write_series(data / "DICOM" / f"ST{number}", scan(SMALL, number), number)
            (data / "labels.csv").write_text("accession,label\n" + "".join(f"A{n},a\n" for n in range(count)))
            exams, seconds, peak = measured(data, "cnn")
            print(f"| {exams} exams of {SMALL[0]} slices | {seconds:.1f} s | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
