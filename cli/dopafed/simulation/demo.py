"""The demo: a real simulation on generated images."""

import itertools
import tempfile
from pathlib import Path

from dopafed.simulation.cells import write_cells
from dopafed.simulation.run import simulate

_PATIENTS, _IMAGES_EACH, _HOSPITALS, _PUBLIC = 3000, 2, 5, 500
# The model does not join the teachers, so that the student shows what votes alone can do.
_STUDY = """\
name = "synthetic-demo"
model.name = "cnn"
data.public = "public/images"
distillation = { share = 0.1, model_weight = 0.0, epochs = 20 }
"""


def free_folder() -> Path:
    names = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def write_demo_study(folder: Path) -> tuple[Path, Path]:
    """Returns the data, and the study file."""
    (folder / "study.toml").write_text(_STUDY)
    write_cells(folder / "public", _PUBLIC, 1, seed=2)
    return write_cells(folder / "cells", _PATIENTS, _IMAGES_EACH), folder / "study.toml"


def run_demo(out: Path) -> Path:
    """Train and distil on synthetic cells, and return a folder of new ones to classify."""
    with tempfile.TemporaryDirectory() as scratch:
        cells, study = write_demo_study(Path(scratch))
        simulate(cells, out, study=study, hospitals=_HOSPITALS, adapt=False)
    return write_cells(out / "synthetic-cells", 5, _IMAGES_EACH, seed=1) / "images"
