"""The channels that a study may declare, and how they are shown as the colours of one image."""

import re
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from dopafed_common.data.read_options import IGNORE
from dopafed_common.data.sequences import signature
from dopafed_common.schema import Text

RGB = ("red", "green", "blue")
"""The channels that a viewer shows. A grey image has the same values in all three."""

MAX_CHANNELS = 8


def _distinct(channels: list[str]) -> list[str]:
    """Refuse names that files could not be matched to."""
    seen: dict[tuple[str, str], str] = {}
    for name in channels:
        weighting, words = signature(name)
        if not (weighting or words) or words == (IGNORE,) or not set(",|").isdisjoint(name):
            raise ValueError(f"should each name one sequence, without a comma or a |, and {name!r} does not")
        key = weighting, "".join(words)
        if key in seen:
            raise ValueError(f"should differ, and {seen[key]!r} and {name!r} mean the same")
        seen[key] = name
    return channels


Channels = Annotated[list[Text], Field(min_length=1, max_length=MAX_CHANNELS), AfterValidator(_distinct)]

_CHANNEL = re.compile(r"(?P<case>.+)_000(?P<number>[0-9])(?P<extension>(\.[A-Za-z]+){1,2})")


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
