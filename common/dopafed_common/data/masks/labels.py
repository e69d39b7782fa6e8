"""Masks whose values the dataset itself has named, as nnU-Net's dataset.json and BIDS's dseg.tsv do.

A label's name counts first. The study's values count for the other labels, and only if they agree with every label that
is named, since hospitals may number their structures differently. Whatever is read against a name or a value is told to
the operator. A structure without a label is unknown, unless a label is left over that may be another word for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dopafed_common.data.limits import NotReadable, explained
from dopafed_common.data.masks.matching import Segment, are_different_things, names_another
from dopafed_common.data.masks.structures import (
    BACKGROUND,
    DEFAULT_STRUCTURE,
    IGNORED,
    MAX_STRUCTURES,
    MAX_VALUES,
    NOT_DELINEATED,
    Structures,
    name_key,
    union,
)
from dopafed_common.data.read_options import IGNORE, NONE
from dopafed_common.data.records import Mask
from dopafed_common.errors import UserError

_Labels = Mapping[str, Sequence[int]]


@dataclass
class Labelled:
    """What the dataset's labels mean in a study, for the masks of one example."""

    values: dict[str, Structures] = field(default_factory=dict)
    """For the path of each mask that has labels, the study's structures with their values in that file."""
    known: int = 0
    """The flags of the structures that those masks delineate."""
    unused: list[str] = field(default_factory=list)
    """The labels that mean nothing in the study."""
    cautions: list[str] = field(default_factory=list)


def labelled(masks: Sequence[Mask], structures: Structures) -> Labelled:
    """Return what the masks' labels mean, without reading a file. It raises ImageError if that is unclear."""
    found = Labelled()
    for mask in masks:
        if mask.labels:
            with explained(f"The mask {mask.path}"):
                found.values[mask.path] = _with_values(_table(dict(mask.labels), structures, found), structures)
    missing = structures.names_in(~(found.known | structures.excused))
    if missing and found.unused and len(found.values) == len(masks):
        with explained(f"The mask {masks[0].path}"):
            raise NotReadable(
                f"has no label {missing[0]!r} in its dataset, and the study has no {', '.join(found.unused):.300}. "
                f"Name the study's structures so (--structures NAME,...), or say which label it is (--alias "
                f"'LABEL={missing[0]}'), or that it is not delineated here (--alias '{missing[0]}=unknown')."
            )
    return found


def _table(labels: _Labels, structures: Structures, found: Labelled) -> dict[int, int]:
    """Return the flags of each value in one file, and add to `found` what its labels say."""
    declared = {colour[0]: flags for colour, flags in structures.table().items() if len(set(colour)) == 1}
    conflicts = list(_conflicts(labels, structures, declared)) if structures.values else []
    found.cautions += conflicts
    if conflicts or not structures.values:
        declared = {}
    table = {value: flags for value, flags in declared.items() if flags in (0, IGNORED)}
    things = [name for name in labels if not structures.passes_over(name) and not structures.ignores(name)]
    for name, values in labels.items():
        flag = structures.flag(name)
        if not flag and things == [name] and _is_the_only_structure(name, structures):
            found.cautions.append(f"The dataset's only label, {name!r}, is read as {structures.names[0]}.")
            flag = 1
        found.known |= flag
        for value in values:
            flags = 0
            if flag:
                flags = declared.get(value) or structures.with_overlaps(flag)
            elif structures.ignores(name):
                flags = IGNORED
            elif name in things and value in declared:
                flags = _by_value(name, value, declared, labels, structures, found)
            elif name in things:
                found.unused.append(repr(name))
            table[value] = table.get(value, 0) | flags
            if flag and table[value] == IGNORED:
                raise NotReadable(f"has the value {value} for too many of its dataset's labels. Give it one meaning.")
    # A structure that is made of others, as a whole tumour is of its parts, needs no label of its own.
    in_part = union(declared[value] for value in declared.keys() - table.keys())
    found.known |= union(flags for flags in declared.values() if flags != IGNORED) & ~in_part
    found.unused = list(dict.fromkeys(found.unused))
    return table


def _conflicts(labels: _Labels, structures: Structures, declared: Mapping[int, int]) -> Iterator[str]:
    for name, values in labels.items():
        flag = structures.flag(name)
        marked = [declared.get(value, 0) for value in values if declared.get(value) != IGNORED]
        is_elsewhere = flag and (len(marked) < len(values) or not all(flags & flag for flags in marked))
        is_a_structure = (structures.ignores(name) or name_key(name) == BACKGROUND) and any(marked)
        if is_elsewhere or is_a_structure:
            yield (
                f"The dataset gives {name!r} the value {' or '.join(map(str, values))}, and the study's mask_values do "
                "not. Its masks are read by the dataset's own names and values."
            )


def _is_the_only_structure(name: str, structures: Structures) -> bool:
    if len(structures.names) > 1 or structures.values:
        return False
    return structures.names[0] == DEFAULT_STRUCTURE or not names_another(Segment("", 1, name), structures.names[0])


def _by_value(
    name: str, value: int, declared: Mapping[int, int], labels: _Labels, structures: Structures, found: Labelled
) -> int:
    """Return the flags that the study gives one value of a label whose name it does not have."""
    flags = declared[value]
    if flags in (0, IGNORED):
        return flags
    for own in structures.names_in(flags):
        own_values = {one for one, marks in declared.items() if marks != IGNORED and marks & structures.flag(own)}
        if own_values == set(labels[name]) and are_different_things(name, own):
            raise NotReadable(
                f"has the value {value} for {name!r} in its dataset, and the study has it for {own!r}. Say what the "
                f"label means (--alias '{name}=STRUCTURE', or '{name}={BACKGROUND}')."
            )
    found.known |= flags
    meant = " and ".join(structures.names_in(flags))
    found.cautions.append(f"The dataset's label {name!r} has the value {value}, which the study reads as {meant}.")
    return flags


def _with_values(table: Mapping[int, int], structures: Structures) -> Structures:
    decided = {value: flags for value, flags in table.items() if flags != IGNORED}
    values: dict[str, list[int]] = {BACKGROUND: list(table), IGNORE: list(table.keys() - decided.keys())}
    for place, name in enumerate(structures.names):
        values[name] = [value for value, flags in decided.items() if flags >> place & 1]
    return replace(structures, values=values)


def declared_keys(masks: Sequence[Mask], aliases: Mapping[str, str], source: Path) -> dict[str, Any]:
    """Return the `classes` of a study of all that these masks' labels name, and their `mask_values` if all agree."""
    meanings = {name_key(name): meaning for name, meaning in aliases.items()}
    values: dict[str, list[int]] = {}
    spellings: dict[str, str] = {}
    tables = dict.fromkeys(mask.labels for mask in masks)
    for name, own in (label for labels in tables for label in labels):
        meaning = meanings.get(name_key(name), name)
        if name_key(meaning) in (NONE, NOT_DELINEATED):  # It is one of the study's structures all the same.
            meaning = name
        elif name_key(meaning) == IGNORE and name_key(name) != IGNORE:
            meaning = BACKGROUND
        if name_key(meaning) != BACKGROUND:
            meaning = spellings.setdefault(name_key(meaning), " ".join(meaning.split()))
            values[meaning] = sorted({*values.get(meaning, ()), *own})
    classes = [name for name in values if name_key(name) != IGNORE]
    if not 0 < len(classes) <= MAX_STRUCTURES:
        raise UserError(
            f"{source} declares {len(classes):,} structures, and a study has 1 to {MAX_STRUCTURES}. Choose them with "
            "--structures NAME,..."
        )
    if len(tables) > 1 or sum(map(len, values.values())) > MAX_VALUES:
        return {"classes": classes}
    return {"classes": classes, "mask_values": values}
