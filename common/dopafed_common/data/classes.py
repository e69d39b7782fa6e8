"""Matching a dataset's labels to a study's classes, by name."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dopafed_common.data.records import Findings, Record
from dopafed_common.data.text import class_key
from dopafed_common.errors import listed

PRESENT, ABSENT, UNKNOWN = 1, 0, -1

Target = int | tuple[int, ...]
"""A place among the classes; or in a multi-label study, PRESENT, ABSENT or UNKNOWN for each."""


def classes_of(records: Iterable[Record], columns: Iterable[str] = ()) -> list[str]:
    """In the order of the alphabet, or of numbers if all are whole numbers."""
    spellings = {class_key(name): name for name in columns}
    for label in dict.fromkeys(record.label for record in records):
        for name in label.present + label.unknown if isinstance(label, Findings) else [label] * bool(label):
            spellings.setdefault(class_key(name), " ".join(name.split()))
    are_numbers = all(re.fullmatch("-?[0-9]{1,9}", key) for key in spellings)
    return [spellings[key] for key in (sorted(spellings, key=int) if are_numbers else sorted(spellings))]


def unknown_classes(records: Iterable[Record], classes: Sequence[str]) -> list[str]:
    known = set(map(class_key, classes))
    return [name for name in classes_of(records) if class_key(name) not in known]


def targets_of(records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
    places = {class_key(name): place for place, name in enumerate(classes)}
    unknown = unknown_classes(records, classes)
    if unknown:
        raise listed(
            f"{source} has labels that are not among the study's classes ({', '.join(classes)}). "
            "Give each a meaning with --alias NAME=CLASS, or pass over it with --alias NAME=ignore:",
            [repr(name) for name in unknown],
        )

    @functools.cache
    def target(label: str | Findings) -> Target:
        if isinstance(label, str):
            return places[class_key(label)]
        marks = [UNKNOWN if label.others_unknown else ABSENT] * len(classes)
        for names, mark in ((label.unknown, UNKNOWN), (label.present, PRESENT)):
            for name in names:
                marks[places[class_key(name)]] = mark
        return tuple(marks)

    return [target(record.label) for record in records]
