"""A study's structures, and the flags by which a pixel says which of them it lies in.

A study declares the structures' names, and may declare their values in the masks. A hospital's aliases say what its own
names mean, and which structures it does not delineate. `matching` and `labels` find them in a mask's file.
"""

import functools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from dopafed_common.data.read_options import IGNORE, NONE
from dopafed_common.data.text import class_key, composed
from dopafed_common.schema import Text

MAX_STRUCTURES = 16
BACKGROUND, DEFAULT_STRUCTURE = "background", "lesion"
NOT_DELINEATED = "unknown"
"""The alias of a structure that a hospital does not delineate."""
Flags = NDArray[np.uint16]
"""For each pixel, a bit for each structure that it lies in."""
IGNORED = 0xFFFF
"""The flags of a pixel that a mask leaves undecided. It counts in no loss and in no score.

A true mask that puts a pixel in all of 16 structures is refused, so these flags have no other meaning there.
"""
_Value = Annotated[int, Field(ge=0, lt=2**16)] | Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")]
_Listed = BeforeValidator(lambda one: one if isinstance(one, list) else [one])
_Values = Annotated[list[_Value], _Listed, Field(min_length=1)]
MAX_VALUES = 256


def _few(values: dict[str, list[int | str]]) -> dict[str, list[int | str]]:
    if sum(map(len, values.values())) > MAX_VALUES:
        raise ValueError(f"should have at most {MAX_VALUES} values in all")
    return values


MaskValues = Annotated[dict[Text, _Values], Field(max_length=MAX_STRUCTURES + 2), AfterValidator(_few)]


def _is_a_code(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,16}:[A-Za-z0-9._-]{1,32}", text):
        raise ValueError('should be a coding scheme and a code with a colon between, such as "SCT:10200004"')
    return text


Codes = Annotated[dict[Text, Annotated[str, AfterValidator(_is_a_code)]], Field(max_length=MAX_STRUCTURES)]


@dataclass(frozen=True)
class Structures:
    """A study's structures, and the mask values or colours that it declares for them."""

    names: Sequence[str]
    values: Mapping[str, Sequence[int | str]] | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    """What a hospital says that a name means, by the `name_key` of each."""
    ignored: int = IGNORED
    """The flags that a pixel gets if a mask says to ignore it."""
    codes: Mapping[str, str] | None = None
    """What a SEG calls each structure, as SCHEME:CODE."""

    @property
    def has_colours(self) -> bool:
        return any(isinstance(value, str) for values in (self.values or {}).values() for value in values)

    @property
    def every_flag(self) -> int:
        return (1 << len(self.names)) - 1

    @property
    def unknown(self) -> int:
        """The flags of the structures that an alias says are not delineated."""
        return self._aliased_to(NOT_DELINEATED, IGNORE)

    @property
    def excused(self) -> int:
        """The flags of the structures that a file need not name, since they are then unknown or absent."""
        return self._aliased_to(NOT_DELINEATED, IGNORE, NONE)

    def _aliased_to(self, *meanings: str) -> int:
        return union(1 << place for place, own in enumerate(self.names) if self.aliases.get(name_key(own)) in meanings)

    def names_in(self, flags: int) -> list[str]:
        """Return the names of the structures that have these flags."""
        return [name for place, name in enumerate(self.names) if flags >> place & 1]

    def flag(self, name: str) -> int:
        """Return the flag of the structure that a name or its alias means, or else 0."""
        flags = {name_key(own): 1 << place for place, own in reversed(list(enumerate(self.names)))}
        return flags.get(self.aliases.get(name_key(name), "")) or flags.get(name_key(name), 0)

    def passes_over(self, name: str) -> bool:
        """Return whether a name is the background's, or has an alias which says that it is of no structure."""
        is_aliased_away = self.aliases.get(name_key(name)) in (BACKGROUND, NONE, IGNORE, NOT_DELINEATED)
        return not self.flag(name) and (is_aliased_away or name_key(name) == BACKGROUND)

    def ignores(self, name: str) -> bool:
        """Return whether a name is that of the pixels to ignore."""
        return name_key(name) == IGNORE and not self.flag(name) and not self.passes_over(name)

    def table(self) -> dict[tuple[int, ...], int]:
        """Return the flags of each declared value, as red, green and blue, with `IGNORED` for those to ignore.

        Black is the background unless it is declared.
        """
        found: dict[tuple[int, ...], int] = {(0, 0, 0): 0}
        for name, values in (self.values or {}).items():
            flag = sum(1 << place for place, own in enumerate(self.names) if class_key(own) == class_key(name))
            if not flag and class_key(name) == IGNORE:
                flag = self.ignored
            for value in values:
                colour = (value,) * 3 if isinstance(value, int) else tuple(bytes.fromhex(value[1:]))
                found[colour] = found.get(colour, 0) | flag
        return found

    def combinations(self) -> list[int] | None:
        """Return the flags that a pixel of a label map can have, from the background's 0 up. These exclude each other.

        With liver = [1, 2] and tumour = 2 they are 0, liver, and liver with tumour. Return None if the study declares
        no values for its several structures, which may then overlap in any way.
        """
        if not self.values:
            return [0, 1] if len(self.names) == 1 else None
        return sorted({0, *self.table().values()} - {IGNORED})

    def with_overlaps(self, flag: int) -> int:
        """Return a structure's flag, with those of the structures that it always lies in by the declared values."""
        own = [flags for flags in self.combinations() or () if flags & flag]
        return int(np.bitwise_and.reduce(own)) if own else flag


def decided(flags: Flags) -> Flags:
    """Return a true mask's flags, with its ignored pixels as background."""
    return np.where(flags == IGNORED, np.uint16(0), flags)


def name_key(text: str) -> str:
    """Return what the spellings of a structure's name have in common, in a file's name or in its header."""
    return re.sub(r"[\W_]+", " ", composed(text).casefold()).strip().replace("tumour", "tumor")


def union(flags: Iterable[int]) -> int:
    """Return all these flags together."""
    return functools.reduce(operator.or_, flags, 0)
