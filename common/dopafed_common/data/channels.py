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
_SEQUENCE = re.compile(
    "(?<![a-z])(t1(ce|c|n|gd|w|pre|post)?|t2(w|f|star)?|flair|stir|dwi|adc|hbv|swi|pdw?|dce|mri?|pet|suv|ct|ctres|"
    "native|arterial|venous|portal|delayed)(?![a-z0-9])"
)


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
