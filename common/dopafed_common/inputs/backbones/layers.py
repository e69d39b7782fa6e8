"""The table of choices for `model.layers`. docs/training.md says how they were chosen."""

from dataclasses import dataclass, replace
from typing import Literal

Layers = Literal["last", "middle", "mixed", "merged"]
"""The layers of a backbone that its features come from."""


@dataclass(frozen=True, kw_only=True)
class LayerChoice:
    """How a backbone's layers become features. A place in the network is given in twelfths of its depth."""

    inner: tuple[int, ...] = ()
    """The places whose mean patch is taken. With none, the features are the last layer's."""
    mix: tuple[float, ...] = ()
    """The weights with which those and the last class token are added. With none, the means stand side by side."""
    merges_after: int | None = None
    """From this place on, each 2 × 2 patches are one token, so the later blocks have a quarter of the work."""
    words: str | None = None
    """What a review says of the choice, unless the features are the last layer's."""


_MIXED = LayerChoice(inner=(6, 8, 10), mix=(1.0, 1.0, 0.5, 0.6), words="a mix of four layers of the backbone")
LAYERS: dict[Layers, LayerChoice] = {
    "last": LayerChoice(),
    "middle": LayerChoice(inner=(6, 9), words="two inner layers of the backbone"),
    "mixed": _MIXED,
    "merged": replace(_MIXED, merges_after=6, words=f"{_MIXED.words}, whose later half works on merged patches"),
}
