"""A verdict in words, as JSON, and as a contact sheet.

The sheet has some images of each class, decoded and resized as for the model. An example with channels has a row, with
a tile for each.
"""

import io
import json
import math
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dopafed.checking.verdict import Demands, Verdict
from dopafed_common.data.example_types import ROW, SLIDE, ExampleType
from dopafed_common.data.instances import MAX_TILES, Files, mosaic
from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.canvas import Size, masked_source, slices_of
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import Structures
from dopafed_common.data.read_options import IGNORE
from dopafed_common.data.records import Exam, Source, channels_of, files_of, masks_of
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
        "channels": verdict.channels,
        "inputs": {covariate.name: count for covariate, count in verdict.inputs.items()},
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
    if verdict.per.name in (SLIDE.name, ROW.name):
        lines = [f"{len(verdict.records):,} usable {verdict.per.name}s{patients}"]
    tables = {
        verdict.task.words.classes: _classes(verdict),
        "Channels": verdict.channels,
        "Input columns that have a value": {f"{one.name}: {one.words}": count for one, count in verdict.inputs.items()},
        "Splits": _splits(verdict),
    }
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
    return sum(len(files_of(record.path)) for record in verdict.records) if verdict.per.has_images else 0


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
    if not verdict.per.has_images:
        raise UserError("The data has no images, so there is no contact sheet.")
    groups = {name: records for name, records in verdict.classes.items() if records}
    shown = {id(record) for records in groups.values() for record in records}
    for record in verdict.records:
        if id(record) not in shown:
            groups.setdefault("public" if record.split == "public" else "no finding", []).append(record)
    if verdict.mask_sizes:
        demands = replace(demands, task=verdict.task, classes=list(verdict.mask_sizes))
    columns = len(verdict.channels) or _COLUMNS
    limit = (1 if verdict.channels else _COLUMNS) * max(1, _ROWS // len(groups))
    # Spread over the list, since an export's first images often come from one device.
    samples = {}
    for name, group in list(groups.items())[:_MAX_CLASSES]:
        count = min(limit, len(group))
        sources = (group[number * len(group) // count].path for number in range(count))
        samples[f"{name}: {len(group):,}"] = [tile for one in sources for tile in _tiles(one, verdict.per, demands)]
    across, down = _TILE + _GAP, _TILE + _LINE + _GAP
    height = sum(_LINE + _GAP + math.ceil(len(sample) / columns) * down for sample in samples.values())
    sheet = Image.new("RGB", (_GAP + min(columns, max(map(len, samples.values()))) * across, _GAP + height), "white")
    pen, top = ImageDraw.Draw(sheet), _GAP
    for heading, sample in samples.items():
        pen.text((_GAP, top), _drawable(heading), "black", ImageFont.load_default(18))
        top += _LINE + _GAP
        for place, (tile, name) in enumerate(sample):
            left, upper = _GAP + place % columns * across, top + place // columns * down
            sheet.paste(tile, (left, upper))
            pen.text((left, upper + _TILE + 2), _drawable(name), "#444", ImageFont.load_default(12))
        top += math.ceil(len(sample) / columns) * down
    content = io.BytesIO()
    sheet.save(content, "PNG")
    write_whole(path, content.getvalue(), private=True)


def _tiles(source: Source, per: ExampleType, demands: Demands) -> Iterator[tuple[Image.Image, str]]:
    """Yield an example's tile with its caption, or one for each of the study's channels."""
    if not (isinstance(source, Exam) and source.declared):
        draw = _mask_tile if masks_of(source) else _tile
        yield draw(source, per, demands), "/".join(files_of(source)[0].parts[-2:])[-32:]
        return
    for channel in source.declared:
        if channel in source.missing_channels:
            yield Image.new("RGB", (_TILE, _TILE)), f"{channel}: missing"
            continue
        alone, tile = _one_channel(source, channel), None
        with suppress(ImageError):  # The masks may lie on another channel's grid.
            tile = _mask_tile(alone, per, demands) if alone.masks else None
        yield tile or _tile(alone, per, demands), f"{channel:.10}: {alone.files[0].name[-24:]}"


def _one_channel(exam: Exam, channel: str) -> Exam:
    by_file = {path: names or exam.declared for path, names in zip(exam.files, channels_of(exam), strict=True)}
    kept = {
        path: tuple(name if name == channel else IGNORE for name in names)
        for path, names in by_file.items()
        if channel in names
    }
    return replace(exam, files=tuple(kept), channels=tuple(kept.values()), declared=(channel,))


def _tile(source: Source, per: ExampleType, demands: Demands) -> Image.Image:
    """Return an example's tile, which an exam's instances share."""
    size = demands.image_size or ModelPlan(per=per.name).size
    limit = MAX_TILES if per.name == SLIDE.name else per.max_instances
    instances = [instance.pixels for instance in per.instances(Files(source), demands.ct_window, size, limit)]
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
