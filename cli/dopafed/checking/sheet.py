"""A contact sheet: some images of each class, decoded and resized as for the model."""

import io
import math
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dopafed.checking.verdict import Demands, Verdict
from dopafed_common.data.example_types import ExampleType
from dopafed_common.data.instances import Files, mosaic
from dopafed_common.data.masks.canvas import masked_source, slices_of
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Structures
from dopafed_common.data.records import Source, files_of, masks_of
from dopafed_common.errors import UserError
from dopafed_common.storage import write_whole
from dopafed_common.study.plan import ModelPlan

_COLUMNS, _ROWS, _MAX_CLASSES = 8, 8, 40
_TILE, _GAP, _LINE = 224, 6, 20


def refuse_place(sheet: Path, data: Path) -> None:
    if sheet.suffix.lower() != ".png" or sheet.exists():
        raise UserError(f"--contact-sheet needs the name of a new .png file (found {sheet}).")
    if data.is_dir() and sheet.resolve().is_relative_to(data.resolve()):
        raise UserError("Put the contact sheet outside the dataset, or it would be read as one of its images.")


def write_sheet(verdict: Verdict, demands: Demands, path: Path) -> None:
    groups = {name: records for name, records in verdict.classes.items() if records}
    shown = {id(record) for records in groups.values() for record in records}
    for record in verdict.records:
        if id(record) not in shown:
            groups.setdefault("public" if record.split == "public" else "no finding", []).append(record)
    most = _COLUMNS * max(1, _ROWS // len(groups))
    # Spread over the list, since an export's first images often come from one device.
    samples = {
        f"{name}: {len(group):,}": [
            group[n * len(group) // min(most, len(group))] for n in range(min(most, len(group)))
        ]
        for name, group in list(groups.items())[:_MAX_CLASSES]
    }
    across, down = _TILE + _GAP, _TILE + _LINE + _GAP
    height = sum(_LINE + _GAP + math.ceil(len(sample) / _COLUMNS) * down for sample in samples.values())
    sheet = Image.new("RGB", (_GAP + min(_COLUMNS, max(map(len, samples.values()))) * across, _GAP + height), "white")
    pen, top = ImageDraw.Draw(sheet), _GAP
    for heading, sample in samples.items():
        pen.text((_GAP, top), _drawable(heading), "black", ImageFont.load_default(18))
        top += _LINE + _GAP
        for place, record in enumerate(sample):
            left, upper = _GAP + place % _COLUMNS * across, top + place // _COLUMNS * down
            tile = _outlined if masks_of(record.path) else _tile
            sheet.paste(tile(record.path, verdict.per, demands), (left, upper))
            name = "/".join(files_of(record.path)[0].parts[-2:])[-32:]
            pen.text((left, upper + _TILE + 2), _drawable(name), "#444", ImageFont.load_default(12))
        top += math.ceil(len(sample) / _COLUMNS) * down
    content = io.BytesIO()
    sheet.save(content, "PNG")
    write_whole(path, content.getvalue(), private=True)


def _tile(source: Source, per: ExampleType, demands: Demands) -> Image.Image:
    """An exam's views share its tile."""
    size = demands.image_size or ModelPlan(per=per.name).size
    views = [view.pixels for view in per.instances(Files(source), demands.ct_window, size)]
    seen = mosaic(views, size if len(views) == 1 else min(2 * size, _TILE))
    image = Image.fromarray(np.rint(255 * seen.transpose(1, 2, 0)).astype(np.uint8))
    return image.resize((_TILE, _TILE), Image.Resampling.NEAREST if image.width < _TILE else Image.Resampling.BOX)


def _outlined(source: Source, per: ExampleType, demands: Demands) -> Image.Image:
    """The slice with most of the structures."""
    from dopafed_common.reports.overlays import fullest, overlay  # It imports torch.

    files, values = Files(source), demands.task.spelling.get("mask_values") if demands.task else None
    canvas, pixels = slices_of(files, masked_source(files, per), demands.ct_window, demands.image_size or _TILE)
    flags, _ = read_masks(masks_of(source), files, canvas, Structures(demands.classes or (), values))
    return overlay(canvas, pixels, flags, fullest(flags), _TILE)


def _drawable(text: str) -> str:
    """Pillow's own font has no accents."""
    letters = (letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return "".join(letter if letter.isascii() and letter.isprintable() else "?" for letter in letters)
