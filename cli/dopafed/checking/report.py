"""A verdict in words, and as JSON."""

import json
import statistics
from collections import Counter
from collections.abc import Sequence

from dopafed.checking.verdict import Verdict
from dopafed_common.data.masks.canvas import Size
from dopafed_common.data.records import files_of
from dopafed_common.display import harmless


def as_json(verdict: Verdict) -> str:
    report = {
        "format": 1,
        "images": _images(verdict),
        "exams": len(verdict.records) if verdict.per.unit == "exam" else None,
        "per": verdict.per.name,
        "patients": verdict.patients,
        "classes": _classes(verdict),
        "multi_label": verdict.task.multi_label,
        "mask_pixels": {name: sum(size.pixels for size in sizes) for name, sizes in verdict.mask_sizes.items()},
        "splits": _splits(verdict),
        "left_out": verdict.left_out,
        "problems": verdict.problems,
        "notes": verdict.notes,
    }
    return json.dumps(report, indent=2, ensure_ascii=False)


def in_words(verdict: Verdict) -> str:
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
    return "\n".join(map(harmless, lines + ["", "No problems."] * (not verdict.problems)))


def _size_words(sizes: Sequence[Size], verdict: Verdict) -> str:
    """Give a structure's total, and for each unit its size in the examples that have it."""
    words = f"{sum(size.pixels for size in sizes):,} {verdict.per.wording.pixels} in all"
    for unit in sorted({size.unit for size in sizes if size.pixels}):
        amounts = [size.amount for size in sizes if size.pixels and size.unit == unit]
        least, median, most = (f"{amount:,.6g}" for amount in (min(amounts), statistics.median(amounts), max(amounts)))
        spread = f"{least} {unit}" if least == most else f"{least} to {most} {unit}, with a median of {median},"
        words += f"; {spread} in an example"
    return words


def _images(verdict: Verdict) -> int:
    return sum(len(files_of(record.path)) for record in verdict.records)


def _classes(verdict: Verdict) -> dict[str, int]:
    return {name: len(records) for name, records in verdict.classes.items()}


def _splits(verdict: Verdict) -> dict[str, int]:
    return dict(Counter(record.split for record in verdict.records if record.split))
