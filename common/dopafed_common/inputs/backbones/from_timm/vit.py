"""A vision transformer (arXiv:2010.11929) under timm's names, with the additions of DeiT III, DINOv2 and CLIP."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.inputs.backbones.from_timm.layers import Saved
from dopafed_common.inputs.backbones.readouts import normalised_after_pooling
from dopafed_common.inputs.backbones.states import Layout, PlainBlocks, States

_MIN_PATCH, _MAX_REGISTERS = 4, 64
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "quick_gelu": lambda values: values * torch.sigmoid(1.702 * values),
    "silu": functional.silu,
}


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gamma * tokens


class _Attention(nn.Module):
    def __init__(self, saved: Saved, heads: int) -> None:
        super().__init__()
        self.qkv, self.proj, self._heads = saved.linear("attn.qkv"), saved.linear("attn.proj"), heads

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(2, (self._heads, -1)).transpose(1, 2) for part in self.qkv(tokens).chunk(3, dim=2)
        )
        return self.proj(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class _Perceptron(nn.Module):
    """If its first layer gives twice what its second takes, one half is a gate for the other (SwiGLU)."""

    def __init__(self, saved: Saved, activation: str | None) -> None:
        super().__init__()
        self.fc1, self.fc2 = saved.linear("mlp.fc1"), saved.linear("mlp.fc2")
        self._is_gated = self.fc1.out_features == 2 * self.fc2.in_features
        self._activation = _ACTIVATIONS[activation or ("silu" if self._is_gated else "gelu")]

    def forward(self, tokens: Tensor) -> Tensor:
        if not self._is_gated:
            return self.fc2(self._activation(self.fc1(tokens)))
        gate, values = self.fc1(tokens).chunk(2, dim=2)
        return self.fc2(self._activation(gate) * values)


class _Block(nn.Module):
    def __init__(self, saved: Saved, width: int, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(width, config["epsilon"]) for _ in range(2))
        self.attn, self.mlp = _Attention(saved, config["num_heads"]), _Perceptron(saved, config["act_layer"])
        self.ls1, self.ls2 = (_LayerScale(width) if "ls1.gamma" in saved else nn.Identity() for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class VisionTransformer(nn.Module):
    def __init__(self, saved: Saved, config: dict[str, Any]) -> None:
        super().__init__()
        width, _, patch, _ = saved.shape("patch_embed.proj.weight")
        if width != config.get("embed_dim", width):  # The wrong number of heads would run, and give poor features.
            raise ValueError(
                f"its weights are {width} wide, and its config.json implies {config['embed_dim']}. In a copy of that "
                "file, give the publisher's num_heads and embed_dim in model_args"
            )
        registers = saved.shape("reg_token")[1] if "reg_token" in saved else 0
        if patch < _MIN_PATCH or registers > _MAX_REGISTERS:
            raise ValueError(f"its patches are under {_MIN_PATCH} pixels, or its registers over {_MAX_REGISTERS}")
        self.cls_token = nn.Parameter(torch.empty(1, 1, width)) if "cls_token" in saved else None
        self.reg_token = nn.Parameter(torch.empty(1, registers, width)) if registers else None
        self._layout = Layout(("cls_token" in saved) + registers)

        positions, self._side = saved.shape("pos_embed")[1], config["img_size"] // patch
        if positions - self._side**2 not in (0, self._layout.before):
            raise ValueError(
                f"its {positions} positions do not suit images of {config['img_size']} pixels. In a copy of its "
                "config.json, give the publisher's img_size in model_args"
            )
        self.pos_embed = nn.Parameter(torch.empty(1, positions, width))
        projection = nn.Conv2d(3, width, patch, patch, bias="patch_embed.proj.bias" in saved)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        self.blocks = nn.ModuleList(_Block(own, width, config) for own in saved.members("blocks", "norm1.weight"))
        self.norm_pre, self.norm, self.fc_norm = (
            nn.LayerNorm(width, config["epsilon"]) if f"{name}.weight" in saved else nn.Identity()
            for name in ("norm_pre", "norm", "fc_norm")
        )

    @property
    def plain_blocks(self) -> PlainBlocks:
        return PlainBlocks(self.blocks, self._layout)

    def forward(self, scaled: Tensor, with_inner: bool) -> States:
        patches = self.patch_embed["proj"](scaled)
        special = [
            part.expand(scaled.shape[0], -1, -1) for part in (self.cls_token, self.reg_token) if part is not None
        ]
        tokens = torch.cat([*special, patches.flatten(2).transpose(1, 2)], dim=1)
        tokens = self.norm_pre(tokens + self._positions(patches.shape[2]))
        inner = [tokens] if with_inner else []
        for block in self.blocks:
            tokens = block(tokens)
            inner += [tokens] if with_inner else []
        last, layout = self.norm(tokens), self._layout
        summary = layout.maximum(last) if self.cls_token is None else last[:, 0]
        return normalised_after_pooling(States((summary, layout.mean(last)), last, layout, inner), self.fc_norm)

    def _positions(self, side: int) -> Tensor:
        """For a grid of this side. Where the class token and the registers have none, they get zeros."""
        special, grid = self.pos_embed.tensor_split([self.pos_embed.shape[1] - self._side**2], dim=1)
        if side != self._side:
            weights = torch.tensor(_resampling(self._side, side), device=grid.device)
            rows = (weights @ grid.reshape(self._side, -1)).reshape(side, self._side, -1)
            grid = (weights @ rows).reshape(1, side * side, -1)
        missing = self._layout.before - special.shape[1]
        return functional.pad(torch.cat([special, grid], dim=1), (0, 0, missing, 0))


@cache
def _resampling(before: int, after: int) -> NDArray[np.float32]:
    """Bicubic resizing with antialiasing, as timm does it. As a matrix, it can be exported to ONNX."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.asarray(identity.resize((before, after), Image.Resampling.BICUBIC))
