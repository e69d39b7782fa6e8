"""The channels of an instance, and the file names that mark files as channels or sequences of one scan."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dopafed_common.schema import Text

RGB = ("red", "green", "blue")
"""The channels that a viewer shows. A grey image has the same values in all three."""

MAX_CHANNELS = 8
Channels = Annotated[list[Text], Field(min_length=1, max_length=MAX_CHANNELS)]

_CHANNEL = re.compile(r"(?P<case>.+)_000(?P<number>[0-9])(?P<extension>(\.[A-Za-z]+){1,2})")
_NNUNET_FOLDER = re.compile("images(tr|ts|va|val)")
_GAP = "[ _.-]?"
_SPELLINGS = {
    "T1c": f"t1w?{_GAP}(\\+ ?)?(ce?|gd|gado?|km|post|contrast)|(ce|gd){_GAP}t1w?|ct1",
    "T1": f"t1w?{_GAP}(n|pre|flair)|t1(wi?)?|mp{_GAP}rage",
    "FLAIR": f"(t2w?{_GAP})?flair|t2f|dark{_GAP}fluid",
    "T2*": f"t2{_GAP}(\\*|star)w?",
    "T2": "t2(wi?)?",
    "PD": "pdw?",
    "PET": "pet|suv",
    "CT": "ct(res)?",
    "MR": "mri?",
    **{name: name.lower() for name in ("STIR", "DWI", "ADC", "HBV", "SWI", "DCE")},
    **{name: name for name in ("native", "arterial", "venous", "portal", "delayed")},
}
"""The field's spellings of each sequence, modality or phase. Where two fit, the first counts."""
_SEQUENCE = re.compile(f"(?<![a-z])({'|'.join(_SPELLINGS.values())})(?![a-z0-9])", re.IGNORECASE)


def as_colours(planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return channels × ... as 3 × ..., from 0 to 1, which is what a backbone takes.

    One channel is grey, and three are red, green and blue. Any other number get evenly spaced hues, as stains do in a
    fluorescence image, so that whatever shows in only one of them still shows.
    """
    if len(planes) in (1, len(RGB)):
        return np.broadcast_to(planes, (len(RGB), *planes.shape[1:]))
    turns = np.arange(len(planes)) / len(planes) - np.arange(len(RGB))[:, None] / len(RGB)
    shares = np.cos(2 * np.pi * turns).clip(0)
    return np.tensordot((shares / shares.sum(axis=1, keepdims=True)).astype(np.float32), planes, 1)


def split_sequence(name: str) -> tuple[str, str]:
    """Return a file's name without its last word for a sequence, and that word as it is written, which may be empty.

    `case7_T1ce.nii.gz` gives `case7_.nii.gz` and `T1ce`, so the sequences of one scan have the first part in common.
    """
    found = list(_SEQUENCE.finditer(name))
    if not found:
        return name, ""
    return name[: found[-1].start()] + name[found[-1].end() :], found[-1][0]


def first_channel(path: Path) -> Path | None:
    """Return CASE_0000 for a file that nnU-Net would call a further channel of it, such as CASE_0001."""
    match = _CHANNEL.fullmatch(path.name)
    if match is None or match["number"] == "0":
        return None
    return path.with_name(f"{match['case']}_0000{match['extension']}")


def case_of(path: Path) -> str:
    """Return the name of a channel's case."""
    return _CHANNEL.sub(r"\g<case>", path.name)


def in_nnunet_folder(path: Path) -> bool:
    """Return whether a file lies in one of nnU-Net's folders of images, such as imagesTr."""
    return bool(_NNUNET_FOLDER.fullmatch(path.parent.name.casefold()))


def are_channels(paths: Sequence[Path]) -> bool:
    """Return whether all the paths after the first are further channels of that one."""
    return len(paths) > 1 and all(first_channel(path) == paths[0] for path in paths[1:])


def without_sequence(path: Path) -> str:
    """Return a path without the words, such as T1 and FLAIR, in which a scan's sequences differ."""
    return _SEQUENCE.sub("", os.fspath(path).casefold())
