"""How a study names a backbone and its layers. docs/benchmarks.md says how the choices of layers compare."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.inputs.backbones.kinds import KINDS, BackboneKind
from dopafed_common.schema import Document, Hex32, Text, one_of

KindName = Annotated[str, one_of([name for name in KINDS if name])]

DEFAULT_BACKBONE = "facebook/dinov2-small"
# The hashes of the files that these names had on Hugging Face, at the revisions ed25f3a, 3f49326, 34c2154,
# 491b427 and 7672686.
PUBLISHED_BACKBONES = {
    DEFAULT_BACKBONE: "25d6758d37475b3b3cc4e63992b15153ea90a6b0fc417edc9ce89ce972661618",
    "google/vit-base-patch16-224": "2b332ccb74322acf20bae191095d9c2770ab7a4f36bab0db03e252cf40dc6b1a",
    "microsoft/resnet-50": "fdd6640a62329bffbcc7332da744f59048f8a4920bbcc8aedbd0ba57eb80f84f",
    "timm/resnet18.a1_in1k": "0ebf2e3bffb04f48961707027cde6f997b999fb7c7fdaf5cc19b7064493b0819",
    "timm/resnet50.a1_in1k": "6b4912dae7b6f6923b99012c6f33e43d84dcfa3a3980f7268134c3b6a136888e",
}


class BackbonePin(Document):
    """A backbone's name, and the hash that its files must have."""

    name: Text
    """A Hugging Face name, or an absolute folder. It is the server's word, unless `is_verified`."""
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None
    sha256: Hex32
    """The hash of the weights, the configuration and the preprocessing together."""
    kind_name: Annotated[KindName | None, Field(alias="kind")] = None

    @property
    def kind(self) -> BackboneKind:
        """Return how the files become features. The same files give other features under another kind."""
        return KINDS[self.kind_name]

    @property
    def is_verified(self) -> bool:
        """Say whether the files are known to be those that were published under the name.

        A download would not show it: a revision can be anybody's unmerged pull request in a trusted repository. Nor
        need there be one, since a pin is also satisfied by a folder or by the node's own store.
        """
        return PUBLISHED_BACKBONES.get(self.name) == self.sha256

    @property
    def is_default(self) -> bool:
        """Say whether these are the default backbone's published files, under whatever name."""
        return self.sha256 == PUBLISHED_BACKBONES[DEFAULT_BACKBONE] and self.kind_name is None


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
