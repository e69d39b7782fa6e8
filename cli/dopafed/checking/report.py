"""A verdict in words, as JSON, and as a contact sheet.

The sheet has some images of each class, decoded and resized as for the model.
"""

import io
import json
import math
import statistics
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dopafed.checking.verdict import Demands, Verdict
from dopafed_common.data.example_types import ExampleType
from dopafed_common.data.instances import Files, mosaic
from dopafed_common.data.masks.canvas import Size, masked_source, slices_of
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Structures
from dopafed_common.data.records import Source, files_of, masks_of
from dopafed_common.display import harmless
from dopafed_common.errors import UserError
from dopafed_common.storage import write_whole
from dopafed_common.study.plan import ModelPlan

_COLUMNS, _ROWS, _MAX_CLASSES = 8, 8, 40
_TILE, _GAP, _LINE = 224, 6, 20


def as_json(verdict: Verdict) -> str:
    """Return what `data check --json` prints."""
    report = {
        "format": 1,
        "images": _images(verdict),
        "exams": len(verdict.records) if verdict.per.unit == "exam" else None,
        "per": verdict.per.name,
        "patients": verdict.patients,
        "classes": _classes(verdict),
        "multi_label": verdict.task.spelling.get("multi_label", False),
        "mask_pixels": {name: sum(size.pixels for size in sizes) for name, sizes in verdict.mask_sizes.items()},
        "splits": _splits(verdict),
        "left_out": verdict.left_out,
        "problems": verdict.problems,
        "notes": verdict.notes,
    }
    return json.dumps(report, indent=2, ensure_ascii=False)


def in_words(verdict: Verdict) -> str:
    """Return what `data check` prints."""
    patients = "" if verdict.patients is None else f" of {verdict.patients:,} patients"
    exams = f" in {len(verdict.records):,} exams" if verdict.per.unit == "exam" else ""
    lines = [f"{_images(verdict):,} usable images{exams}{patients}"]
    tables = {verdict.task.words.classes: _classes(verdict), "Splits": _splits(verdict)}
    for heading, counts in tables.items():
        if counts:
            lines += ["", heading, *(f"  {count:>9,}  {name}" for name, count in counts.items())]
    if verdict.mask_sizes:
        lines += ["", "Sizes in the masks"]
        lines += [f"  {name}: {_size_words(sizes, verdict)}" for name, sizes in verdict.mask_sizes.items()]
    for heading, texts in (("Notes", verdict.notes), ("Problems", verdict.problems)):
        if texts:
            lines += ["", heading, *(f"  - {text}" for text in texts)]
    if not verdict.problems:
        lines += ["", "No problems."]
    return "\n".join(map(harmless, lines))


def _size_words(sizes: Sequence[Size], verdict: Verdict) -> str:
    """Give a structure's total, and for each unit its size in the examples that have it."""
    words = f"{sum(size.pixels for size in sizes):,} {verdict.per.wording.pixels} in all"
    for unit in sorted({size.unit for size in sizes if size.pixels}):
        amounts = [size.amount for size in sizes if size.pixels and size.unit == unit]
        low, median, high = (f"{amount:,.6g}" for amount in (min(amounts), statistics.median(amounts), max(amounts)))
        spread = f"{low} {unit}" if low == high else f"{low} to {high} {unit}, with a median of {median},"
        words += f"; {spread} in an example"
    return words


def _images(verdict: Verdict) -> int:
    return sum(len(files_of(record.path)) for record in verdict.records)


def _classes(verdict: Verdict) -> dict[str, int]:
    return {name: len(records) for name, records in verdict.classes.items()}


def _splits(verdict: Verdict) -> dict[str, int]:
    return dict(Counter(record.split for record in verdict.records if record.split))


def refuse_place(sheet: Path, data: Path) -> None:
    """Raise UserError unless `sheet` names a new PNG file outside the dataset."""
    if sheet.suffix.lower() != ".png" or sheet.exists():
        raise UserError(f"--contact-sheet needs the name of a new .png file (found {sheet}).")
    if data.is_dir() and sheet.resolve().is_relative_to(data.resolve()):
        raise UserError("Put the contact sheet outside the dataset, or it would be read as one of its images.")


def write_sheet(verdict: Verdict, demands: Demands, path: Path) -> None:
    """Write the contact sheet, which only its owner can read."""
    groups = {name: records for name, records in verdict.classes.items() if records}
    shown = {id(record) for records in groups.values() for record in records}
    for record in verdict.records:
        if id(record) not in shown:
            groups.setdefault("public" if record.split == "public" else "no finding", []).append(record)
    limit = _COLUMNS * max(1, _ROWS // len(groups))
    # Spread over the list, since an export's first images often come from one device.
    samples = {}
    for name, group in list(groups.items())[:_MAX_CLASSES]:
        count = min(limit, len(group))
        samples[f"{name}: {len(group):,}"] = [group[number * len(group) // count] for number in range(count)]
    across, down = _TILE + _GAP, _TILE + _LINE + _GAP
    height = sum(_LINE + _GAP + math.ceil(len(sample) / _COLUMNS) * down for sample in samples.values())
    sheet = Image.new("RGB", (_GAP + min(_COLUMNS, max(map(len, samples.values()))) * across, _GAP + height), "white")
    pen, top = ImageDraw.Draw(sheet), _GAP
    for heading, sample in samples.items():
        pen.text((_GAP, top), _drawable(heading), "black", ImageFont.load_default(18))
        top += _LINE + _GAP
        for place, record in enumerate(sample):
            left, upper = _GAP + place % _COLUMNS * across, top + place // _COLUMNS * down
            tile = _mask_tile if masks_of(record.path) else _tile
            sheet.paste(tile(record.path, verdict.per, demands), (left, upper))
            name = "/".join(files_of(record.path)[0].parts[-2:])[-32:]
            pen.text((left, upper + _TILE + 2), _drawable(name), "#444", ImageFont.load_default(12))
        top += math.ceil(len(sample) / _COLUMNS) * down
    content = io.BytesIO()
    sheet.save(content, "PNG")
    write_whole(path, content.getvalue(), private=True)


def _tile(source: Source, per: ExampleType, demands: Demands) -> Image.Image:
    """Return an example's tile, which an exam's instances share."""
    size = demands.image_size or ModelPlan(per=per.name).size
    instances = [instance.pixels for instance in per.instances(Files(source), demands.ct_window, size)]
    seen = mosaic(instances, size if len(instances) == 1 else min(2 * size, _TILE))
    image = Image.fromarray(np.rint(255 * seen.transpose(1, 2, 0)).astype(np.uint8))
    return image.resize((_TILE, _TILE), Image.Resampling.NEAREST if image.width < _TILE else Image.Resampling.BOX)


def _mask_tile(source: Source, per: ExampleType, demands: Demands) -> Image.Image:
    """Return the slice with most of the structures, with their masks drawn on it."""
    from dopafed_common.reports.overlays import fullest, overlay  # It imports torch.

    files = Files(source)
    values = demands.task.spelling.get("mask_values") if demands.task else None
    canvas, pixels = slices_of(files, masked_source(files, per), demands.ct_window, demands.image_size or _TILE)
    flags, _ = read_masks(masks_of(source), files, canvas, Structures(demands.classes or (), values))
    return overlay(canvas, pixels, flags, fullest(flags), _TILE)


def _drawable(text: str) -> str:
    """Return the text in ASCII, since Pillow's own font has no accents."""
    letters = (letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return "".join(letter if letter.isascii() and letter.isprintable() else "?" for letter in letters)
