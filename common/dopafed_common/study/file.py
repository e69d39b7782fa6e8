"""The study file: reading one, and the commented one to start from."""

import json
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dopafed_common.data.links import refuse_loop
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.schema import named_character
from dopafed_common.study.plan import Plan

# tomllib takes memory by the square of the number of a key's dotted parts. The template below has under 100 dots.
_MAX_DOTS = 2**12

_TEMPLATE = """\
# A dopafed study. Check it with: dopafed study plan FILE
format = 1
name = {name}

# Agree on the classes beforehand: they are never read from a hospital's data.
classes = {classes}
# Whether the classes are findings, of which an image can have any number.
# multi_label = false
# Whether they are grades, listed in their order. The scores then include quadratic kappa.
# ordered = false
# To predict a number, name it as the one class, and declare its range.
# task = "regression"
# range = [0, 100]
# measured_in = "years"
# To segment structures, name them as the classes. A mask of several needs their values or colours.
# task = "segmentation"
# mask_values = {{ liver = [1, 2], tumour = 2 }}
# codes = {{ liver = "SCT:10200004" }}

# The names given to `dopafed server invite`.
hospitals = {hospitals}

# What each hospital's officer reads first. A hospital's policy can require any of these.
[about]
purpose = ""
institution = ""
contact = ""
# The reference of the ethics committee's approval.
ethics = ""

[privacy]
# The budget of the whole study. Smaller is more private.
epsilon = 3.0
delta = 1e-5
# "patient" protects all of a patient's images together, and needs patient ids. "image" or "exam" protects one.
unit = "patient"
# The budget holds even if this many hospitals share all they know with the server.
colluders = 1
# No round runs with fewer hospitals. The default is 3, or one more than colluders.
# min_hospitals = 3
# The budget holds for a patient who is at up to this many of the hospitals. The noise grows with it.
# hospitals_per_patient = 1

[model]
# A Hugging Face vision backbone, by name or folder, or a network that is trained whole: "cnn" or "squeezenet".
name = "{backbone}"
# Only a head on the backbone is trained, unless you add tune = "whole", "blocks" or "lora". Those cannot distil.
# Images are resized to a square of this many pixels. The default is 224, 112 for volumes, or 32 for cnn.
# image_size = 224
# What has one label: each "image", each "exam" with all its images and volumes, or each exam's "volume".
# per = "image"
# Use only these DICOM series. A * stands for any text, and each hospital can map its own names to them.
# series = {{ modality = "CT", body_part = "chest", description = "*lung*" }}
# Show every hospital's DICOM CT images through one window, in Hounsfield units, and not through each file's own.
# ct_window = {{ centre = 40, width = 400 }}

# Clinical columns that the model learns from, beside the images. With per = "row" above, it has no images.
# [model.inputs]
# age = {{ range = [18, 100], unit = "years" }}
# sex = {{ categories = ["female", "male"] }}

[training]
# The defaults need no tuning, and trying settings on private data spends privacy.
# rounds = 100
# clip = 0.1
# sampling_rate = 1.0
# Find more of the rare classes, at some cost to the common ones: "weights" or "thresholds".
# balance = "weights"
# Begin from the model of an earlier study, given as its run folder. The settings under [model] then come from there.
# start_from = "runs/first"

# To distil a student from teachers' noisy votes on data.public, uncomment this table.
# [distillation]
# The part of the budget for the votes. Training gets the rest. With 1.0, the default, there is only a student.
# share = 0.5
# "patch-gat" on the backbone's tokens; or on pixels, "gat-lite", "gat" or "cnn".
# student = "patch-gat"

# The finished model is scored on patients whom each hospital holds out. These are the defaults.
# [evaluation]
# Its part of those patients' budget. They train nothing, so it takes nothing from training. 0 turns it off.
# share = 1.0
# held_out = 0.2
# Score each group of one of the columns below.
# by = "sex"
# Train nothing, and score this finished run's model on all patients instead.
# validate = "runs/first"

# To count patients by class and by the columns below. With a share of 1.0, nothing is trained.
# [survey]
# share = 1.0

# The values of each column, or the edges of its bins. Each hospital must have offered the column.
# Values that are codes need quotes: ["1", "2"].
# [columns]
# sex = ["female", "male"]
# age = [40, 60, 80]

[data]
# The server's own images, relative to this file. The privacy guarantee does not cover them.
# Unlabelled images like the hospitals' improve a backbone's head when patients are few. Distillation needs them.
# public = "public-images"
# Labelled images to score the finished model on.
# test = "test-images"
"""


def template(name: str, classes: Sequence[str], hospitals: Sequence[str]) -> str:
    """Return the text of a new study file, whose comments explain the usual keys."""
    Plan.checked({"name": name, "classes": list(classes), "hospitals": list(hospitals)}, "The study")
    # The JSON of printable text is also TOML.
    return _TEMPLATE.format(
        name=json.dumps(name),
        classes=json.dumps(list(classes), ensure_ascii=False),
        hospitals=json.dumps(list(hospitals)),
        backbone=DEFAULT_BACKBONE,
    )


def read_toml(path: Path) -> dict[str, Any]:
    """Return the content of a user's TOML file, or raise UserError with the cause."""
    text = read_text(path)
    if text.count(".") > _MAX_DOTS:
        raise UserError(
            f"{path} has more than the limit of {_MAX_DOTS:,} dots, as when keys are nested too deeply. Take some out."
        )
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error!s:.300}{_invisible_cause(text, error)}") from None
    except RecursionError:
        raise UserError(f"{path} has lists or tables that are nested too deeply. Take out the extra levels.") from None
    except ValueError:  # Python refuses to read a whole number of thousands of digits.
        raise UserError(f"{path} has a number with too many digits. Correct it.") from None


def _invisible_cause(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Name the character at which reading stopped, if an editor would not show it."""
    place = re.search(r"at line ([0-9]+), column ([0-9]+)", str(error))
    if not place:
        return ""
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    return "" if character.isprintable() else f". Delete the invisible {named_character(character)} there."


def read_plan(path: Path) -> Plan:
    """Read a study file. The paths in the result are absolute."""
    refuse_loop(path)
    if not path.is_file():
        raise UserError(f"There is no study file at {path}. Make one with: dopafed study new {path}")
    plan = Plan.checked(read_toml(path), str(path))

    def beside(name: str | None) -> str | None:
        if name is None:
            return None
        place = path.parent / os.path.expanduser(name)
        refuse_loop(place)
        return os.path.realpath(place)

    backbone = beside(plan.model.name) if plan.model.family.has_backbone else None
    return plan.changed(
        {
            "data.public": beside(plan.data.public),
            "data.test": beside(plan.data.test),
            "model.checkpoint": beside(plan.model.checkpoint),
            "training.start_from": beside(plan.training.start_from),
            "evaluation.validate": beside(plan.validates),
            "model.name": backbone if backbone and os.path.isdir(backbone) else None,
        }
    )
