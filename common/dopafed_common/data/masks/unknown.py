"""The structures that an example's masks say nothing about, because nobody delineated them.

An operator says so for a whole dataset with an alias, and for one example with a cell such as `ignore:tumour` in a
column of masks. The labels that a dataset declares may show it too. All of this is known without reading a mask, so an
example's target can carry it.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.labels import labelled
from dopafed_common.data.masks.structures import NOT_DELINEATED, Structures, name_key, union
from dopafed_common.data.read_options import IGNORE
from dopafed_common.data.records import Exam, Findings, Mask, Record, masks_of

_HAS_MASK = "outlined"
"""The label of a row whose masks are its label."""
_BEFORE_A_NAME = re.compile(rf"(?:^|[|;])\s*(?:{IGNORE}|{NOT_DELINEATED})\s*:", re.IGNORECASE)


def as_cell(structure: str) -> str:
    """Return the cell which says that an example does not delineate a structure."""
    return f"{IGNORE}:{structure}"


def split_cells(cells: Sequence[str]) -> tuple[list[str], str]:
    """Return the cells that name a row's masks, and the row's label, which lists the structures that it lacks."""
    parts = [_BEFORE_A_NAME.split(cell) for cell in cells]
    names = sorted({name.strip() for own in parts for name in own[1:]})
    return [own[0].strip() for own in parts if own[0].strip()], "|".join([_HAS_MASK, *map(as_cell, names)])


def unknown_names(record: Record) -> Sequence[str]:
    """Return the names that a record's label calls unknown."""
    if isinstance(record.label, Findings):
        return record.label.unknown
    return _BEFORE_A_NAME.split(record.label)[1:]


def with_aliases(record: Record, aliases: Mapping[str, str]) -> Record:
    """Return a record whose masks carry the operator's aliases, and whose label lists all that is called unknown."""
    meanings = {name_key(name): name_key(meaning) for name, meaning in aliases.items() if name_key(name)}
    meanings |= dict.fromkeys(map(name_key, unknown_names(record)), NOT_DELINEATED)
    if not meanings or not record.label or not isinstance(record.path, Exam):
        return record
    unknown = tuple(name for name, meaning in meanings.items() if meaning in (IGNORE, NOT_DELINEATED))
    masks = tuple(mask._replace(aliases=tuple(sorted(meanings.items()))) for mask in record.path.masks)
    return replace(record, path=replace(record.path, masks=masks), label=Findings(unknown=unknown))


def for_masks(structures: Structures, masks: Sequence[Mask]) -> Structures:
    """Return the structures with the aliases that an example's masks carry."""
    return replace(structures, aliases=dict(alias for mask in masks for alias in mask.aliases))


def unknown_flags(record: Record, structures: Structures) -> int:
    """Return the flags of the structures that an example does not delineate. This reads no file, and never raises."""
    masks = masks_of(record.path)
    unknown = union(map(structures.flag, unknown_names(record)))
    structures = for_masks(structures, masks)
    if masks and all(mask.labels for mask in masks):
        with suppress(ImageError):  # Reading the masks says why, and leaves the example out.
            unknown |= structures.every_flag & ~(labelled(masks, structures).known | structures.excused)
    return unknown | structures.unknown
