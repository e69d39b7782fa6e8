"""Which structure each value or colour of a mask means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from dopafed_common.data.decoding.picture import bands
from dopafed_common.data.limits import NotReadable
from dopafed_common.data.text import class_key
from dopafed_common.schema import Text

MAX_STRUCTURES = 16
BACKGROUND, DEFAULT_STRUCTURE = "background", "lesion"
Flags = NDArray[np.uint16]
"""For each pixel, a bit for each structure that it lies in."""
_Value = Annotated[int, Field(ge=0, lt=2**16)] | Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")]
_Values = Annotated[
    list[_Value],
    BeforeValidator(lambda one: one if isinstance(one, list) else [one]),
    Field(min_length=1),
]
_MAX_VALUES = 256


def _few(values: dict[str, list[int | str]]) -> dict[str, list[int | str]]:
    if sum(map(len, values.values())) > _MAX_VALUES:
        raise ValueError(f"should have at most {_MAX_VALUES} values in all")
    return values


MaskValues = Annotated[dict[Text, _Values], Field(max_length=MAX_STRUCTURES + 1), AfterValidator(_few)]
_APART, _JPEG_NOISE = 64, 32
"""Values that are this far apart can be told from a blurred edge, and JPEG moves them by less than the second."""
_EDGE, _PLATEAU = 11, 5
"""Sides of squares. The first, around a blurred pixel, holds a clean one of a structure. No blur fills the second."""
_MIN_BLURRED_VALUES = 3
"""A blurred edge has at least so many values between the clean ones. Fewer are labels, such as a rim to be ignored."""
DECLARE = "Say what each means in the study's mask_values (--structures NAME=VALUE,...)."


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

    def with_overlaps(self, flag: int) -> int:
        """Also the structures that the declared values say this one always lies in."""
        own = [flags for flags in self.table().values() if flags & flag]
        return int(np.bitwise_and.reduce(own)) if own else flag


def flags_by_table(pixels: NDArray[np.generic], table: Mapping[tuple[int, ...], int], blur: int | None) -> Flags:
    """`pixels` are rows × columns × 1 or 3. `blur` is how far a value may be off, or None if no edge can be blurred."""
    from scipy import ndimage

    known, flags = np.array(list(table), np.float32), np.array(list(table.values()), np.uint16)
    gaps = np.abs(known[:, None] - known).max(axis=2)[flags[:, None] != flags]
    is_blurred = blur is not None and gaps.min(initial=_APART) >= _APART
    if blur and not is_blurred:
        raise NotReadable("is a JPEG, which cannot keep values apart that lie so close. Save it as PNG.")
    found, stray = np.full(pixels.shape[:2], flags[0]), np.zeros(pixels.shape[:2], bool)
    for rows in bands(len(pixels), len(pixels[0])):
        inside = pixels[rows].any(axis=2)
        values = pixels[rows][inside].astype(np.float32)
        nearest, distance = np.zeros(len(values), np.intp), np.full(len(values), np.inf, np.float32)
        for place, colour in enumerate(known):
            own = np.abs(values - colour).max(axis=1, initial=0)
            nearest[own < distance], distance = place, np.minimum(own, distance)
        found[rows][inside], stray[rows][inside] = flags[nearest], distance > (blur or 1e-3)
    if is_blurred and stray.any() and (blur or _could_be_blur(pixels[stray], known)):
        at_an_edge = ndimage.maximum_filter(~stray & (found != flags[0]), _EDGE)
        stray = ndimage.minimum_filter(stray, _PLATEAU) | (stray & ~at_an_edge)
    if stray.any():
        beside = ", ".join(_words(colour) for colour in known)
        raise NotReadable(f"has the value {_words(pixels[stray][0])} beside {beside:.200}. {DECLARE}")
    return found


def _could_be_blur(values: NDArray[np.generic], known: NDArray[np.float32]) -> bool:
    """Return whether undeclared values are many and spread out, as labels such as 1, 2 and 3 are not.

    A palette may also have dithered a structure's colour into its nearest shades.
    """
    distinct = np.unique(values, axis=0).astype(np.float32)
    if np.ptp(distinct, axis=1).all() and np.abs(distinct - known[-1]).max() < _APART:
        return True
    return len(distinct) >= _MIN_BLURRED_VALUES and bool(np.abs(distinct - known[0]).max() > _JPEG_NOISE)


def binary_table(pixels: NDArray[np.generic], flag: int, blur: int | None) -> dict[tuple[int, ...], int]:
    """For a mask whose values are not declared: black is the background, and its brightest value the structure."""
    brightness = pixels.sum(axis=2, dtype=np.float32)
    top = brightness.max()
    if not top:
        return {(0, 0, 0): 0}
    brightest = np.median(pixels[brightness > top / 2], axis=0) if blur else pixels[brightness == top][0]
    return {(0, 0, 0): 0, tuple(np.broadcast_to(brightest, 3).tolist()): flag}


def blur_of(is_jpeg: bool) -> int:
    return _JPEG_NOISE if is_jpeg else 0


def _words(colour: NDArray[np.generic]) -> str:
    values = colour.astype(float)
    return f"{values[0]:g}" if values.min() == values.max() else "#" + bytes(values.clip(0, 255).astype(np.uint8)).hex()
