"""Which of a study's structures each mask, segment, value or colour means.

A mask file, or one segment of a SEG, is a `Segment`. Its name counts first, then its code, then the values that the
study declares. One that names nothing is the study's only structure. Anything else is refused, since another organ's
mask looks just like the right one. All of this follows from one example's own files.
"""

import functools
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from dopafed_common.data.limits import NotReadable, explained
from dopafed_common.data.text import class_key, composed
from dopafed_common.schema import Text

MAX_STRUCTURES = 16
BACKGROUND, DEFAULT_STRUCTURE = "background", "lesion"
Flags = NDArray[np.uint16]
"""For each pixel, a bit for each structure that it lies in."""
IGNORED = 0xFFFF
"""The flags of a pixel that a mask leaves undecided. It counts in no loss and in no score."""
_Value = Annotated[int, Field(ge=0, lt=2**16)] | Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")]
_Listed = BeforeValidator(lambda one: one if isinstance(one, list) else [one])
_Values = Annotated[list[_Value], _Listed, Field(min_length=1)]
_MAX_VALUES = 256

_BACKGROUND_CODE = "125040"
"""The code for the background in DICOM's own scheme, PS3.16."""
_EXTENSION = re.compile(r"(\.nii\.gz|\.[a-z][a-z0-9]+)$", re.IGNORECASE)
_SAYS_NOTHING = re.compile(
    ".{1,2}|masks?|segs?|segments?|segmentations?|labels?|labelmaps?|ground|truths?|groundtruths?|annotations?|"
    "rois?|voi|outlines?|contours?|regions?|foreground|binary|manual|final|images?|img"
)
_LESION = re.compile(
    "(lesion|tumor|nodule|polyp|cyst|gtv[pn]?|neoplasm|cancer|carcinoma|glioma|meningioma|sarcoma|melanoma|infarct|"
    "stroke|h(a?e)morrhage|h(a?e)matoma|ulcer|wound|infection|plaque|fracture|aneurysm)s?|mass(es)?|metastas[ie]s"
)
_ANATOMY = re.compile(
    "(liver|spleen|kidney|pancreas|gallbladder|stomach|o?esophagus|duodenum|bowel|colon|rectum|bladder|prostate|uterus|"
    "adrenal|lung|lobe|airway|trachea|heart|ventricle|atrium|myocardium|aorta|artery|vein|vessel|brain|brainstem|"
    "hippocampus|skull|bone|rib|vertebrae?|spine|cord|femur|muscle|fat|skin|body|breast|thyroid|parotid|eye|disc|cup|"
    "o?edema|necrosis|ctv|ptv|instrument)s?"
)


def _few(values: dict[str, list[int | str]]) -> dict[str, list[int | str]]:
    if sum(map(len, values.values())) > _MAX_VALUES:
        raise ValueError(f"should have at most {_MAX_VALUES} values in all")
    return values


MaskValues = Annotated[dict[Text, _Values], Field(max_length=MAX_STRUCTURES + 1), AfterValidator(_few)]


@dataclass(frozen=True)
class Structures:
    """A study's structures, and the mask values or colours that it declares for them."""

    names: Sequence[str]
    values: Mapping[str, Sequence[int | str]] | None = None

    @property
    def has_colours(self) -> bool:
        return any(isinstance(value, str) for values in (self.values or {}).values() for value in values)

    def table(self) -> dict[tuple[int, ...], int]:
        """Return the flags of each declared value, as red, green and blue.

        Black is the background unless it is declared.
        """
        found: dict[tuple[int, ...], int] = {(0, 0, 0): 0}
        for name, values in (self.values or {}).items():
            flag = sum(1 << place for place, own in enumerate(self.names) if class_key(own) == class_key(name))
            for value in values:
                colour = (value,) * 3 if isinstance(value, int) else tuple(bytes.fromhex(value[1:]))
                found[colour] = found.get(colour, 0) | flag
        return found

    def with_overlaps(self, flag: int) -> int:
        """Return a structure's flag, with those of the structures that it always lies in by the declared values."""
        own = [flags for flags in self.table().values() if flags & flag]
        return int(np.bitwise_and.reduce(own)) if own else flag


class Segment(NamedTuple):
    """One thing that a mask file marks, with what the file calls it."""

    path: str
    number: int | None
    """Its number in its file. None stands for a whole file, whose values have no names."""
    label: str
    codes: tuple[str, ...] = ()
    """The meaning and the value of the code that says what it is."""

    @property
    def words(self) -> tuple[str, ...]:
        """Return the words of its label that could name something."""
        return tuple(word for word in _words(self.label) if not _SAYS_NOTHING.fullmatch(word))


class Match(NamedTuple):
    """What one segment means in a study."""

    flags: int
    """The structures that it marks."""
    is_by_value: bool = False
    """Whether it is a whole file that is read by the study's declared values instead."""
    is_named: bool = False


def whole_file(path: str, image: Path) -> Segment:
    """Return the segment that a mask file is. Its label is its name, less what it shares with its image's."""
    shared = {*_words(image.name), *_words(image.parent.name)}
    return Segment(path, None, " ".join(word for word in _words(_stem(path)) if word not in shared))


def matched(segments: Sequence[Segment], structures: Structures) -> dict[Segment, Match]:
    """Return what each segment that is used marks. It raises ImageError for one that is unclear."""
    segments = [segment for segment in segments if not _is_background(segment, structures)]
    names = _by_name(segments, structures)
    named = _union(names.values())
    found = {segment: Match(structures.with_overlaps(flag), is_named=True) for segment, flag in names.items()}
    others = [segment for segment in segments if segment not in names]
    for segment in others:
        is_spare_file = named and segment.number is None and not structures.values
        if named == 2 ** len(structures.names) - 1 or is_spare_file:
            continue
        with explained(f"The mask {segment.path}"):
            match = _without_name(segment, segments, structures)
        if match.is_by_value or match.flags & ~named:
            found[segment] = match
        elif match.flags:
            refuse_rivals([next(one for one in names if names[one] & match.flags), segment], structures)
    return found


def refuse_rivals(segments: Sequence[Segment], structures: Structures) -> None:
    """Refuse segments of different files that mark one structure, if their names say that they are different things."""
    first = next((segment for segment in segments if segment.words), None)
    for other in segments:
        if first and other.words and other.words != first.words and other.path != first.path:
            with explained(f"The mask {first.path}"):
                raise NotReadable(
                    f"is of {first.label!r:.60} and {other.path} of {other.label!r:.60}, and both would be one of "
                    f"{', '.join(structures.names)}. Name the study's structures after those that you want "
                    "(--structures NAME,...), or give them one name."
                )


def _by_name(segments: Sequence[Segment], structures: Structures) -> dict[Segment, int]:
    """Return the segments that name a structure. A weaker sign counts only for structures that no stronger one has."""
    if structures.values and len({segment.words for segment in segments}) == 1:
        # A lone file with declared values holds all the structures, whichever of them it is named after.
        segments = [segment for segment in segments if segment.number is not None]
    found: dict[Segment, int] = {}
    for sign in (_label_flag, _code_flag):
        taken = _union(found.values())
        flags = {segment: sign(segment, structures) & ~taken for segment in segments if segment not in found}
        found |= {segment: flag for segment, flag in flags.items() if flag}
    return found


def _label_flag(segment: Segment, structures: Structures) -> int:
    if segment.number is None:
        return _ending_flag(_stem(segment.path), structures)
    return _flag(segment.label, structures) or _flag(re.sub(r"[ _#-]*[0-9]+$", "", segment.label), structures)


def _code_flag(segment: Segment, structures: Structures) -> int:
    """Return the flag that a segment's code names. A whole file has no code, and its folder's name stands in."""
    if segment.number is not None:
        return max((_flag(code, structures) for code in segment.codes), default=0)
    if structures.values or any(map(_is_a_thing, segment.words)):
        return 0
    return _ending_flag(os.path.dirname(segment.path), structures)


def _without_name(segment: Segment, segments: Sequence[Segment], structures: Structures) -> Match:
    is_alone = len(structures.names) == 1 and not structures.values
    if segment.number is None:
        if structures.values:
            return Match(0, is_by_value=True)
        if is_alone and not _names_another(segment, structures.names[0]):
            return Match(1)
        names = structures.names[0] if is_alone else f"one of {', '.join(structures.names)}"
        raise NotReadable(
            f"is not named after {names}, and the study declares no values. Name the study's structures as the masks "
            "are named (--structures NAME,...), or give their values (--structures NAME=VALUE,...)."
        )
    declared = structures.table().get((segment.number,) * 3)
    if declared is not None:
        return Match(declared)
    own = [one for one in segments if one.path == segment.path]
    is_one_kind = len({re.sub(r"[0-9]+$", "", "".join(_words(one.label))) for one in own}) == 1
    if is_alone and is_one_kind and not _names_another(segment, structures.names[0]):
        return Match(1)
    listed = ", ".join(f"{one.number} {one.label!r}" for one in own)
    raise NotReadable(
        f"has the segments {listed:.300}, and the study has {', '.join(structures.names)}. Name the study's structures "
        f"so (--structures NAME,...), or give each number to a structure or to {BACKGROUND} in its mask_values."
    )


def _names_another(segment: Segment, structure: str) -> bool:
    """Return whether a segment that is not named after the only structure says that it is something else."""
    own_words = _words(structure)
    words = [word for word in segment.words if word not in own_words]
    if not words:
        return False
    if own_words == [DEFAULT_STRUCTURE] and _LESION.fullmatch(words[-1]):
        return False
    if words == [DEFAULT_STRUCTURE] and _LESION.fullmatch(own_words[-1] if own_words else ""):
        return False
    if segment.number is not None:
        return True
    # A file's name often has its reader's or its tool's name too, so a word counts if it is known, or is all there is.
    is_bare = re.fullmatch(r"[\W_]+".join(words), _stem(segment.path), re.IGNORECASE)
    return bool(is_bare) or any(map(_is_a_thing, words))


def _is_a_thing(word: str) -> bool:
    return bool(_ANATOMY.fullmatch(word) or _LESION.fullmatch(word))


def _is_background(segment: Segment, structures: Structures) -> bool:
    if segment.number is None:
        return segment.words == (BACKGROUND,)
    if _label_flag(segment, structures):
        return False
    says_so = _BACKGROUND_CODE in segment.codes or _words(segment.label) == [BACKGROUND]
    return says_so or segment.number == 0


def _flag(name: str, structures: Structures) -> int:
    return next((1 << place for place, own in enumerate(structures.names) if _key(own) == _key(name)), 0)


def _ending_flag(text: str, structures: Structures) -> int:
    """Return the flag of the structure whose name ends a text, but for numbers and words such as 'mask'."""
    for name in sorted(structures.names, key=len, reverse=True):
        if re.search(rf"\b{re.escape(_key(name))}( (masks?|seg|segmentation|gt|labels?|[0-9]+))*$", _key(text)):
            return _flag(name, structures)
    return 0


def _stem(path: str) -> str:
    return _EXTENSION.sub("", os.path.basename(path))


def _key(text: str) -> str:
    return re.sub(r"[\W_]+", " ", composed(text).casefold()).strip().replace("tumour", "tumor")


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d]+", _key(text))


def _union(flags: Iterable[int]) -> int:
    return functools.reduce(operator.or_, flags, 0)
