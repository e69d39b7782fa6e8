"""Which structure each value or colour of a mask means."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from dopafed_common.data.limits import NotReadable
from dopafed_common.data.text import class_key
from dopafed_common.schema import Text

MOST_STRUCTURES = 16
BACKGROUND = "background"
Flags = NDArray[np.uint16]
"""For each pixel, a bit for each structure that it lies in."""
_Value = Annotated[int, Field(ge=0, lt=2**16)] | Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")]
_Values = Annotated[
    list[_Value],
    BeforeValidator(lambda one: one if isinstance(one, list) else [one]),
    Field(min_length=1, max_length=256),
]
MaskValues = Annotated[dict[Text, _Values], Field(max_length=MOST_STRUCTURES + 1)]
_APART, _JPEG_NOISE = 64, 32
"""Values that are this far apart can be told from a blurred edge, and JPEG moves them by less than the second."""
_PLATEAU = np.ones((5, 5), bool)
_DECLARE = "Say what each means in the study's mask_values (--structures NAME=VALUE,...)."


@dataclass(frozen=True)
class Structures:
    names: Sequence[str]
    values: Mapping[str, Sequence[int | str]] | None = None

    @property
    def has_colours(self) -> bool:
        return any(isinstance(value, str) for values in (self.values or {}).values() for value in values)

    def flag_of(self, name: str) -> int:
        return sum(1 << place for place, own in enumerate(self.names) if class_key(own) == class_key(name))

    def table(self) -> dict[tuple[int, ...], int]:
        """The flags of each declared value, as red, green and blue. Black is the background unless it is declared."""
        found: dict[tuple[int, ...], int] = {(0, 0, 0): 0}
        for name, values in (self.values or {}).items():
            for value in values:
                colour = (value,) * 3 if isinstance(value, int) else tuple(bytes.fromhex(value[1:]))
                found[colour] = found.get(colour, 0) | self.flag_of(name)
        return found

    def of_file(self, path: str) -> int:
        """The flag of a mask that has only one structure: the study's only one, or the one that its path names."""
        words = [re.sub(r"[\W_]+", " ", part).casefold() for part in (os.path.dirname(path), os.path.basename(path))]
        endings = {name: re.sub(r"[\W_]+", " ", name).casefold() for name in sorted(self.names, key=len, reverse=True)}
        for text in reversed(words):
            for name, ending in endings.items():
                if len(self.names) == 1 or re.search(
                    rf"\b{ending}( (masks?|seg|[0-9]+|png|jpe?g|tiff?|bmp|nii|gz))*$", text
                ):
                    return self.flag_of(name)
        raise NotReadable(
            f"is not named after one of {', '.join(self.names)}, and the study declares no values. {_DECLARE}"
        )


def flags_by_table(pixels: NDArray[np.generic], table: Mapping[tuple[int, ...], int], blur: int | None) -> Flags:
    """`pixels` are rows × columns × 1 or 3. `blur` is how far a value may be off, or None if no edge can be blurred."""
    from scipy import ndimage

    known, flags = np.array(list(table), np.float32), np.array(list(table.values()), np.uint16)
    inside = pixels.any(axis=2)
    values = pixels[inside].astype(np.float32)
    nearest, distance = np.zeros(len(values), np.intp), np.full(len(values), np.inf, np.float32)
    for place, colour in enumerate(known):
        own = np.abs(values - colour).max(axis=1, initial=0)
        nearest[own < distance], distance = place, np.minimum(own, distance)
    gaps = np.abs(known[:, None] - known).max(axis=2)[flags[:, None] != flags]
    is_blurred = blur is not None and gaps.min(initial=_APART) >= _APART
    if blur and not is_blurred:
        raise NotReadable("is a JPEG, which cannot keep values apart that lie so close. Save it as PNG.")
    stray = np.zeros(inside.shape, bool)
    stray[inside] = distance > (blur or 1e-3)
    if (stray := ndimage.binary_erosion(stray, _PLATEAU) if is_blurred and stray.any() else stray).any():
        beside = ", ".join(_words(colour) for colour in known)
        raise NotReadable(f"has the value {_words(pixels[stray][0])} beside {beside}. {_DECLARE}")
    found = np.full(inside.shape, flags[0])
    found[inside] = flags[nearest]
    return found


def binary_table(pixels: NDArray[np.generic], flag: int, blur: int | None) -> dict[tuple[int, ...], int]:
    """For a mask whose values are not declared: black is the background, and its brightest value the structure."""
    brightness = pixels.sum(axis=2, dtype=np.float32)
    if not (top := brightness.max()):
        return {(0, 0, 0): 0}
    brightest = np.median(pixels[brightness > top / 2], axis=0) if blur else pixels[brightness == top][0]
    return {(0, 0, 0): 0, tuple(np.broadcast_to(brightest, 3).tolist()): flag}


def blur_of(is_jpeg: bool) -> int:
    return _JPEG_NOISE if is_jpeg else 0


def _words(colour: NDArray[np.generic]) -> str:
    values = colour.astype(float)
    return f"{values[0]:g}" if values.min() == values.max() else "#" + bytes(values.clip(0, 255).astype(np.uint8)).hex()
