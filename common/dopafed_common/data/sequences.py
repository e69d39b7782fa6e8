"""Which of a study's channels a name means, whether it is a file's name, a series description or a dataset's own.

A name has at most one weighting or modality, which is found in any of the field's usual spellings. A channel fits a
name that has its weighting and the rest of its words, and of several that fit, the one with most words is meant. So
"AX T2 FS" is `T2` in a study of T1 and T2, and `T2 FS` in a study that also has that.

Contrast makes T1 another weighting, `T1c`, wherever the name mentions it. Neither ever fits the other.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from dopafed_common.data.text import class_key

_GAP = "[ _.-]?"
_WEIGHTINGS = {
    "T1c": rf"t1w?(c|{_GAP}(\+ ?c|ce|gd|gado?|km|post|contrast))|t1w?[_-]c|(ce|gd){_GAP}t1w?",
    "T1": f"t1w?{_GAP}(n|pre|flair)|t1(wi?)?|mp{_GAP}rage",
    "FLAIR": f"(t2w?{_GAP})?flair|t2f|dark{_GAP}fluid",
    "T2*": rf"t2{_GAP}(\*|star)w?",
    "T2": "t2(wi?)?",
    "PD": "pdw?",
    "PET": r"pet|suv|pt(?=$|\.[a-z])",  # Elsewhere in a name, "pt" is short for patient.
    "CT": "ct(res)?",
    **{name: name.lower() for name in ("STIR", "DWI", "ADC", "HBV", "SWI", "DCE")},
}
"""The spellings of each weighting or modality. Where two fit, the first counts."""
_OVERRULES = {"T1c": {"T1", "FLAIR"}, "T1": {"FLAIR"}, "FLAIR": {"T2"}, "STIR": {"T2"}, "ADC": {"DWI"}}
"""A name that has both a key and one of its values, as "T2 TSE FLAIR" has, means the key."""
_PHASES = "native|arterial|venous|portal|delayed"


def _word(pattern: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])(?:{pattern})(?![a-z0-9])", re.IGNORECASE)


_WEIGHTING = _word("|".join(_WEIGHTINGS.values()))
_SEQUENCE = _word("|".join([*_WEIGHTINGS.values(), "mri?", _PHASES]))
_AGENT = "contrast[a-z]*|con|gd|gad[a-z]*|km|ce"
_CONTRAST = re.compile(rf"\+ ?c(?![a-z])|(?<![a-z])(c ?\+|(post)?({_AGENT})|post|enh[a-z]*)(?![a-z])")
_AFTER_CONTRAST = _word("arterial|venous|portal|delayed|dotarem|multihance|prohance|magnevist|clariscan")
# These look like contrast and are none. BIDS labels its subjects and sessions freely, as in ses-post.
_NO_CONTRAST = _word(
    f"(pre|non?|w/?o|without|ohne|sans|sin){_GAP}({_AGENT}|c|enh[a-z]*)({_GAP}enh[a-z]*)?|"
    f"post{_GAP}(op|treat|fossa)[a-z]*|c{_GAP}spine|(sub|ses)-[a-z0-9]+"
)
# Scanners run words together, as in AxT1FS.
_JOINED = re.compile(r"(?<![a-z])(?:3d|ax|sag|cor|[se])?(t[12]w?)(?=(fs|t?se|post|pre|gad|flair|mprage)|[^a-z0-9]|$)")
_IS_CT = _word("(nc|ce|cb|ld)?cta?(res)?")


class _Name(NamedTuple):
    """A name, taken apart."""

    weighting: str
    rest: str
    """Its other words."""


def split_sequence(name: str) -> tuple[str, str]:
    """Return a file's name without its last word for a sequence, and that word as it is written, which may be empty.

    `case7_T1ce.nii.gz` gives `case7_.nii.gz` and `T1ce`, so the sequences of one scan have the first part in common.
    """
    found = list(_SEQUENCE.finditer(name))
    if not found:
        return name, ""
    return name[: found[-1].start()] + name[found[-1].end() :], found[-1][0]


def weighting_of(name: str) -> str:
    """Return the field's usual word for the weighting or modality in a name, such as T1c for t1ce, or an empty text."""
    return _parsed(name).weighting


def usual_name(name: str) -> str:
    """Return the name by which a study would declare a dataset's channel: T1c for t1ce, and DAPI as it is."""
    weighting, rest = _parsed(name)
    if weighting and not _words(rest):
        return weighting
    return name


def without_modalities(description: str) -> str:
    """Return a series description without the words CT and PET, for which a header's modality is the better witness."""
    return _word(f"{_WEIGHTINGS['CT']}|{_WEIGHTINGS['PET']}").sub(" ", description)


def channel_named(name: str, channels: Sequence[str]) -> str | None:
    """Return the one of `channels` that a name means, or None if none fits or two fit equally well."""
    own, fitting = _parsed(name), []
    for channel in channels:
        weighting, words = signature(channel)
        if weighting and weighting != own.weighting:
            continue
        phrase = re.compile(_phrase(words))
        if not words or phrase.search(own.rest) or phrase.search(class_key(name)):
            fitting.append(((len("".join(words)), bool(weighting)), channel))
    fitting.sort(reverse=True)
    if not fitting or (len(fitting) > 1 and fitting[0][0] == fitting[1][0]):
        return None
    return fitting[0][1]


def signature(channel: str) -> tuple[str, tuple[str, ...]]:
    """Return a channel's weighting and its other words, which all spellings of it have in common."""
    weighting, rest = _parsed(channel)
    return weighting, _words(rest)


def takes_ct_window(channel: str, channels: Sequence[str]) -> bool:
    """Return whether a study's CT window is for this channel, in a file that names no modality.

    It is if the channel is called CT. A name that says nothing of the modality, such as "arterial", counts as CT unless
    another channel is called so.
    """
    if _IS_CT.search(channel) and weighting_of(channel) != "PET":
        return True
    if weighting_of(channel) or _word("mri?").search(channel):
        return False
    return bool(_word(_PHASES).search(channel)) or not any(map(_IS_CT.search, channels))


@functools.lru_cache(maxsize=1024)
def _parsed(name: str) -> _Name:
    text = _JOINED.sub(_apart, _NO_CONTRAST.sub(" ", class_key(name)))
    found = [
        next(weighting for weighting, pattern in _WEIGHTINGS.items() if re.fullmatch(pattern, word[0]))
        for word in _WEIGHTING.finditer(text)
    ]
    overruled = {other for weighting in found for other in _OVERRULES.get(weighting, ())}
    # A file's name starts with its case, which may be called anything, and ends with its sequence.
    weighting = next((one for one in reversed(found) if one not in overruled), "")
    if not weighting:
        return _Name("", class_key(name))
    rest = _word("weighted|mri?").sub(" ", _WEIGHTING.sub(" ", text))
    if weighting in ("T1", "T1c") and (_CONTRAST.search(rest) or _AFTER_CONTRAST.search(rest)):
        return _Name("T1c", _CONTRAST.sub(" ", rest))
    return _Name(weighting, rest)


def _apart(match: re.Match[str]) -> str:
    return match[1] + " " * bool(match[2])


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+|\d+|\+", text))


def _phrase(words: Sequence[str]) -> str:
    """Return a pattern for some words in their order, however they are spaced, and not as a part of longer ones."""
    if not words:
        return ""
    before, after = (r"\d" if word.isdecimal() else r"[^\W\d_]" for word in (words[0], words[-1]))
    return f"(?<!{before})" + r"[\W_]*".join(map(re.escape, words)) + f"(?!{after})"
