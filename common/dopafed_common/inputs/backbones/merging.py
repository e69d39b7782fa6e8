"""Less work for a vision transformer: its later blocks get the mean of each 2 × 2 patches in place of the four.

Which patches are merged follows from the image's size alone, so every image takes the same steps.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from dopafed_common.inputs.backbones.states import Network


def merge_patches(network: Network, twelfths: int) -> None:
    """From now on, the network merges its patches after so much of its depth."""
    plain = network.plain_blocks()
    if plain is None:
        raise ValueError('its patches cannot be merged, so model.layers should be "mixed" and not "merged"')

    def merged(block: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        tokens, *others = arguments
        patches = avg_pool2d(plain.layout.as_map(tokens), 2, ceil_mode=True).flatten(2).transpose(1, 2)
        return torch.cat([tokens[:, : plain.layout.before], patches], dim=1), *others

    later = plain.blocks[len(plain.blocks) * twelfths // 12 :]
    later[0].register_forward_pre_hook(merged)
    for block in later:
        block.register_forward_pre_hook(_without_a_mask)


def _without_a_mask(block: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    """During an export, transformers gives each block an attention mask that hides nothing, sized for all patches."""
    return arguments[0], *[None] * (len(arguments) - 1)
