"""The bag of an example whose volumes have regions.

Every row begins with the mean of the backbone's features over the volumes' means, which is all that mean pooling sees.
A region's row goes on with a code of its measures, and a mean's row with zeros. So the pooling's weights choose among
the regions alone, and a finding that is spread over the volume keeps its full strength whichever they choose.

No region goes through the backbone. The cost of regions is the search for them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dopafed_common.data.example_types import Bounds
from dopafed_common.data.region_measures import REGION_FEATURES
from dopafed_common.data.regions import MAX_VOXELS, find_regions
from dopafed_common.data.volume_instances import INSTANCES_OF_A_VOLUME
from dopafed_common.inputs.bags import FeatureBags
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.pooling import NoPooling
from dopafed_common.inputs.reader import Floats

if TYPE_CHECKING:
    from torch import Tensor, nn

    from dopafed_common.inputs.embedder import Embedder

_CODE_LENGTH = 1.15
"""In bench/regions.py a longer code gains under 0.01, and it would leave less room for a finding in the means."""
_SCALE_OF_MEANS = math.sqrt(1 - _CODE_LENGTH**2 / 2)
"""It keeps a row at most √2 long, like a backbone's features."""


class RegionPooling(NoPooling):
    """The whole bag, with the mean of the backbone's features in every row."""

    def pool(self, instances: Sequence[Floats]) -> Floats:
        rows = np.stack(instances)
        features = rows[:, :-REGION_FEATURES]
        count = max(1, int(features.any(axis=1).sum()))
        features[:] = _SCALE_OF_MEANS * features.sum(axis=0, dtype=np.float64) / count
        rows[:, -REGION_FEATURES:] *= _CODE_LENGTH
        return rows

    def in_export(self, inputs: "Tensor") -> "Tensor":
        import torch

        features, codes = inputs[:, :-REGION_FEATURES], inputs[:, -REGION_FEATURES:]
        count = (features.abs().sum(dim=1) > 0).float().sum().clamp(min=1)
        mean = _SCALE_OF_MEANS * features.sum(dim=0, keepdim=True) / count
        return torch.cat([mean.expand_as(features), _CODE_LENGTH * codes], dim=1)[None]


@dataclass(frozen=True)
class RegionBags(FeatureBags):
    """Bags of means and regions. Its `width` includes a region's code, and its pooling must be a `RegionPooling`."""

    def embedder(self, machine: Machine, quick: bool) -> "Embedder":
        from dopafed_common.inputs.region_embedder import RegionEmbedder

        files = self.backbone_files(machine)
        embedder = RegionEmbedder(files, self.image_size, machine, self.layers, quick)
        return embedder.checked(self.width)

    def layer(self, machine: Machine) -> "nn.Module":
        from dopafed_common.inputs.region_embedder import RegionEmbedding

        return RegionEmbedding(super().layer(machine))

    def max_embeddings(self, bounds: Bounds) -> int:
        return min(INSTANCES_OF_A_VOLUME * self.max_rehearsals(bounds), self.max_instances(bounds))

    def max_rehearsals(self, bounds: Bounds) -> int:
        """Return the most volumes, of which an exam may have several."""
        return math.ceil(bounds.instances / (INSTANCES_OF_A_VOLUME + self.per.cut.regions))

    def rehearse(self) -> None:
        """Search the largest volume that is ever searched, from thick slices. Noise has as many blobs as any scan."""
        side, cut = round(MAX_VOXELS ** (1 / 3)), self.per.cut
        noise = np.random.default_rng().random((side // 4, 3 * side // 2, 3 * side // 2), np.float32)
        find_regions([noise] * max(1, len(cut.channels)), [side] * 3, cut.regions)
