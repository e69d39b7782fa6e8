"""From a first question to a paper's tables, on generated images. Each step also works as a cell of a notebook.

    python examples/survey_to_report.py FOLDER

The images show nothing about real patients. Nothing is downloaded.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import dopafed

STUDY = """
classes = ["clear", "spotted"]
hospitals = ["north", "east", "south"]
model = { name = "cnn", image_size = 16 }
training = { rounds = 40, sampling_rate = 1.0 }
"""


def generated(folder: Path, patients: int, seed: int) -> Path:
    """One image for each patient. The spot is fainter on the older scanner."""
    random = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    with (folder / "labels.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["file", "label", "patient", "scanner", "age"])
        for number in range(patients):
            is_spotted, is_new = random.random(2) < 0.5
            pixels, (top, left) = random.normal(90, 20, (16, 16, 3)), random.integers(12, size=2)
            pixels[top : top + 4, left : left + 4, 0] += is_spotted * (30 if is_new else 15)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
            label, scanner = "spotted" if is_spotted else "clear", "new" if is_new else "old"
            rows.writerow([f"{number}.png", label, f"p{seed}-{number}", scanner, random.integers(20, 90)])
    return folder


def main(out: Path) -> None:
    ours, theirs, study = generated(out / "ours", 900, 1), generated(out / "theirs", 600, 2), out / "study.toml"
    study.write_text(STUDY)
    print("Problems in the data:", dopafed.check_data(ours, study=study)["problems"])

    counted = dopafed.survey(ours, out / "survey", ["scanner", "age"], hospitals=3, epsilon=0.5)
    print("Patients:", counted["survey"]["patients"])
    print("The plan's verdict:", dopafed.plan_study(study, survey=out / "survey")["training"]["verdict"])

    trained = dopafed.simulate(ours, out / "training", study=study, adapt=False)
    print("AUC on the test split:", trained["test"]["auc"])

    scored = dopafed.validate(out / "training", theirs, out / "validation", hospitals=3, by="scanner")
    for scanner, scores in scored["evaluation"]["by"]["scanner"].items():
        print(f"Accuracy elsewhere, {scanner}:", scores["accuracy"] or "too few to tell")

    print(dopafed.calibrate(out / "validation", out / "final", of="spotted", specificity=0.9)["decision"])
    print("For the paper:", *(path.name for path in dopafed.write_paper(out / "validation", out / "paper")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
