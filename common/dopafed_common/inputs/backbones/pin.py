"""How a study names a backbone."""

from typing import Annotated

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
