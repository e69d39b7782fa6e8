"""Which of a study's structures each mask file, segment or ROI means.

A mask file, one segment of a SEG or one ROI of an RTSTRUCT is a `Segment`. Its name counts first, then its code, then
the values that the study declares. One that names nothing is the study's only structure. Anything else is refused,
since another organ's mask looks just like the right one. An RTSTRUCT has ROIs for many purposes, so only their whole
names count. All of this follows from one example's own files.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dopafed_common.data.limits import NotReadable, explained
from dopafed_common.data.masks.structures import BACKGROUND, DEFAULT_STRUCTURE, IGNORED, Structures, name_key, union
from dopafed_common.data.read_options import IGNORE
from dopafed_common.data.sequences import split_sequence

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


class Segment(NamedTuple):
    """One thing that a mask file marks, with what the file calls it."""

    path: str
    number: int | None
    """Its number in its file. None stands for a whole file, whose values have no names."""
    label: str
    codes: tuple[str, ...] = ()
    """The meaning and the value of the code that says what it is."""
    is_roi: bool = False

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


def matched(segments: Sequence[Segment], structures: Structures, settled: int = 0) -> dict[Segment, Match]:
    """Return what each segment that is used marks. It raises ImageError for one that is unclear.

    `settled` has the flags of the structures that the example's other masks are known to mark.
    """
    found = {one: Match(structures.ignored, is_named=True) for one in segments if _is_ignored(one, structures)}
    rois = [segment for segment in segments if segment.is_roi]
    segments = [one for one in segments if one not in found and not _is_background(one, structures)]
    names = _by_name(segments, structures)
    named = union(names.values())
    found |= {segment: Match(structures.with_overlaps(flag), is_named=True) for segment, flag in names.items()}
    missing = structures.every_flag & ~(named | settled | structures.excused)
    if rois and missing:
        with explained(f"The mask {rois[0].path}"):
            return found | {_only_roi(rois, segments, missing, structures): Match(1)}
    others = [segment for segment in segments if segment not in names and not segment.is_roi]
    for segment in others:
        is_spare_file = named and segment.number is None and not structures.values
        if not missing or is_spare_file:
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


def _only_roi(rois: Sequence[Segment], segments: Sequence[Segment], missing: int, structures: Structures) -> Segment:
    """Return the one ROI that can be the study's one structure. A structure without an ROI may only be misspelt."""
    name = structures.names_in(missing)[0]
    if len(rois) == len(structures.names) == 1 and list(segments) == list(rois):
        label, sequence = split_sequence(rois[0].label)
        while sequence:  # GTV_CT and GTV_MR_T1 are both the GTV.
            label, sequence = split_sequence(label)
        bare = rois[0]._replace(label=label)
        is_open = name == DEFAULT_STRUCTURE or not bare.words
        if structures.flag(bare.label) or (is_open and not names_another(bare, name)):
            return rois[0]
    listed = ", ".join(repr(roi.label) for roi in rois)
    raise NotReadable(
        f"has no ROI named {name!r}, only {listed:.600}. Name the study's structures so (--structures NAME,...), or "
        f"say which ROI it is (--alias 'ROI={name}'), that it is not delineated here (--alias '{name}=unknown'), or "
        f"that it is absent where it has no ROI (--alias '{name}=none')."
    )


def _by_name(segments: Sequence[Segment], structures: Structures) -> dict[Segment, int]:
    """Return the segments that name a structure. A weaker sign counts only for structures that no stronger one has."""
    if structures.values and len({segment.words for segment in segments}) == 1:
        # A lone file with declared values holds all the structures, whichever of them it is named after.
        segments = [segment for segment in segments if segment.number is not None]
    found: dict[Segment, int] = {}
    for sign in (_label_flag, _code_flag):
        taken = union(found.values())
        flags = {segment: sign(segment, structures) & ~taken for segment in segments if segment not in found}
        found |= {segment: flag for segment, flag in flags.items() if flag}
    return found


def _label_flag(segment: Segment, structures: Structures) -> int:
    if segment.number is None:
        return _ending_flag(_stem(segment.path), structures)
    if segment.is_roi:  # PTV_60 and PTV_70 are different things.
        return structures.flag(segment.label)
    return structures.flag(segment.label) or structures.flag(re.sub(r"[ _#-]*[0-9]+$", "", segment.label))


def _code_flag(segment: Segment, structures: Structures) -> int:
    """Return the flag that a segment's code names. A whole file has no code, and its folder's name stands in."""
    if segment.number is not None:
        return max((structures.flag(code) for code in segment.codes), default=0)
    if structures.values or any(map(_is_a_thing, segment.words)):
        return 0
    return _ending_flag(os.path.dirname(segment.path), structures)


def _without_name(segment: Segment, segments: Sequence[Segment], structures: Structures) -> Match:
    delineated = structures.every_flag & ~structures.unknown
    names = structures.names_in(delineated)
    is_alone = len(names) == 1 and not structures.values
    if segment.number is None:
        if structures.values:
            return Match(0, is_by_value=True)
        if is_alone and not names_another(segment, names[0]):
            return Match(delineated)
        expected = names[0] if is_alone else f"one of {', '.join(structures.names)}"
        raise NotReadable(
            f"is not named after {expected}, and the study declares no values. Name the study's structures as the "
            "masks are named (--structures NAME,...), or give their values (--structures NAME=VALUE,...)."
        )
    declared = structures.table().get((segment.number,) * 3)
    if declared is not None:
        return Match(declared)
    own = [one for one in segments if one.path == segment.path]
    is_one_kind = len({re.sub(r"[0-9]+$", "", "".join(_words(one.label))) for one in own}) == 1
    if is_alone and is_one_kind and not names_another(segment, names[0]):
        return Match(delineated)
    listed = ", ".join(f"{one.number} {one.label!r}" for one in own)
    raise NotReadable(
        f"has the segments {listed:.300}, and the study has {', '.join(structures.names)}. Name the study's structures "
        f"so (--structures NAME,...), or give each number to a structure or to {BACKGROUND} in its mask_values."
    )


def names_another(segment: Segment, structure: str) -> bool:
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


def are_different_things(first: str, second: str) -> bool:
    """Return whether two names are known to be of different things, as those of two organs are."""

    def things(name: str) -> set[str]:
        words = filter(_is_a_thing, _words(name))
        return {DEFAULT_STRUCTURE if _LESION.fullmatch(word) else word.removesuffix("s") for word in words}

    return bool(things(first) and things(second)) and things(first).isdisjoint(things(second))


def _is_a_thing(word: str) -> bool:
    return bool(_ANATOMY.fullmatch(word) or _LESION.fullmatch(word))


def _is_ignored(segment: Segment, structures: Structures) -> bool:
    if segment.number is None:
        return segment.words[-1:] == (IGNORE,) and structures.ignores(IGNORE)
    is_declared = not segment.is_roi and structures.table().get((segment.number,) * 3) == IGNORED
    return structures.ignores(segment.label) or (is_declared and not _label_flag(segment, structures))


def _is_background(segment: Segment, structures: Structures) -> bool:
    if segment.number is None:
        return bool(segment.words) and structures.passes_over(" ".join(segment.words))
    if structures.passes_over(segment.label):
        return True
    if segment.is_roi or _label_flag(segment, structures):
        return False
    says_so = _BACKGROUND_CODE in segment.codes or _words(segment.label) == [BACKGROUND]
    return says_so or segment.number == 0


def _ending_flag(text: str, structures: Structures) -> int:
    """Return the flag of the structure whose name ends a text, but for numbers and words such as 'mask'."""
    for name in sorted([*structures.names, *structures.aliases], key=len, reverse=True):
        if re.search(rf"\b{re.escape(name_key(name))}( (masks?|seg|segmentation|gt|labels?|[0-9]+))*$", name_key(text)):
            return structures.flag(name)
    return 0


def _stem(path: str) -> str:
    return _EXTENSION.sub("", os.path.basename(path))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d]+", name_key(text))
