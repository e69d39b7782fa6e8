"""Whether a label file is multi-label where nobody has said so, and which rows or columns made it so."""

import functools
import itertools
import re
from collections.abc import Iterator

from dopafed_common.data.labels.columns import bare
from dopafed_common.data.labels.entry import Cells, Entries, Entry
from dopafed_common.data.labels.meanings import Meanings, Unclear, marks_among

_FEW = 0.05
"""Rows that decide for all others are named if they are fewer than this share, or only one."""
_NO_FINDING = re.compile("(is)?(male|female|sex|gender|left|right|train|test|val|valid|holdout)")


def multi_label_rows(found: Entries, meanings: Meanings) -> list[Entry]:
    """Those with columns of which not just one is marked, or with several labels of which one also stands alone."""
    labelled = [entry for entry in found.entries if entry.split != "public"]
    labels = {entry.cells for entry in labelled}

    @functools.cache
    def has_several(label: Cells) -> bool:
        if isinstance(label, str):
            is_list = bool(re.search(r"[|;]|^\[.*\]$", label))
            return is_list and (label[0] == "[" or bool(labels & set(meanings.parts(label)) - {label}))
        try:
            return meanings.class_in_columns(found.finding_columns, label) is None
        except Unclear:
            return True

    return [entry for entry in labelled if has_several(entry.cells)]


def cautions_on_task(found: Entries, deciding: list[Entry]) -> Iterator[str]:
    lines, rows = sorted({entry.line for entry in deciding if entry.line}), len({entry.line for entry in found.entries})
    if 0 < len(lines) <= max(1, _FEW * rows) < rows:
        more = f", with {len(lines) - 1:,} more," if len(lines) > 1 else " alone"
        yield (
            f"In {found.source.name}, line {lines[0]}{more} makes the data multi-label, since it has not just one "
            "label. Mend it, or say what you mean with --multi-label or --single-label."
        )


def cautions_on_columns(found: Entries) -> Iterator[str]:
    """For columns that were taken as classes because of their cells alone."""
    labelled = [entry for entry in found.entries if entry.split != "public"]
    marks = [dict(marks_among(cells)).keys() for cells in {entry.cells for entry in labelled}]
    columns, is_one_hot = found.finding_columns, all(len(own) == 1 for own in marks)
    for place, name in enumerate(columns):
        others = ",".join(other for other in columns if other != name)
        way_out = f"If it is none, name the classes with --finding-columns {others!r}."
        if not is_one_hot and _NO_FINDING.fullmatch(bare(name)):
            yield f"The column {name!r} is read as a finding, since it holds 0 and 1. {way_out}"
        elif not is_one_hot and len(columns) > 2 and all(len(own - {place}) == 1 for own in marks):
            yield f"The column {name!r} alone makes the data multi-label. {way_out}"
        elif len(filled := [*itertools.islice((entry.line for entry in labelled if entry.cells[place]), 2)]) == 1:
            yield f"The column {name!r} is read as a class only because of line {filled[0]}. {way_out}"
