"""Vision transformers and ResNets that were saved by timm, under timm's names for their tensors.

A network is laid out from the shapes of its weights, so no setting can ask for more memory than the file fills, and
every tensor must fit. Neither network has dropout, or keeps anything of an image. Tests hold both to timm's outputs.

timm itself needs torchvision. transformers' networks cannot stand in: its ResNet has no groups, deep stem or pooling
shortcut, and its ViTs split the one `qkv` layer that a tuned model names and adds its low-rank weights to.
"""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.inputs.backbones import readouts
from dopafed_common.inputs.backbones.readouts import Layout, PlainBlocks, States, normalised_after_pooling

_FOR_OTHER_HEADS = ("fc.", "head.", "mask_token")
_FOR_TRAINING = ".num_batches_tracked"
_MAX_BLOCKS = 64
_MAX_REGISTERS = 64
_MIN_PATCH = 4
_STAGES = ("layer1", "layer2", "layer3", "layer4")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "quick_gelu": lambda values: values * torch.sigmoid(1.702 * values),
    "silu": functional.silu,
}


class TimmNetwork:
    """One of timm's networks as a `Network`, in evaluation mode and with its weights frozen."""

    def __init__(self, config: dict[str, Any], path: Path) -> None:
        weights = {
            name: tensor
            for name, tensor in load_file(path).items()
            if not (name.startswith(_FOR_OTHER_HEADS) or name.endswith(_FOR_TRAINING))
        }
        if sum(tensor.numel() for tensor in weights.values()) > readouts.MAX_NUMBERS:
            raise ValueError(f"its weights hold more than {readouts.MAX_NUMBERS:,} numbers")
        empty = sorted(name for name, tensor in weights.items() if not tensor.numel())
        if empty:
            raise ValueError(f"its tensor {empty[0]} is empty")
        architecture: Any = {"resnet": _ResNet, "vit": _VisionTransformer}[config["network"]]
        with torch.device("meta"):  # Tensors on this device have a shape and take no memory.
            model = architecture(_Weights(weights), config)
        expected = model.state_dict()
        counters = {name: torch.tensor(0) for name in expected if name.endswith(_FOR_TRAINING)}
        missing = sorted(expected.keys() - weights.keys() - counters.keys())
        if missing:
            raise ValueError(f"its weights lack {missing[0]}")
        # To leave out a layer that timm would run gives wrong features, and nothing would show it.
        unknown = sorted(weights.keys() - expected.keys())
        if unknown:
            raise ValueError(f"its weights have a layer that dopafed does not build: {unknown[0]}")
        # They are copied, so that a later change to the file cannot reach the network.
        copies = {name: tensor.to(torch.float32, copy=True) for name, tensor in weights.items()}
        model.load_state_dict(copies | counters, assign=True)
        # In evaluation mode, batch normalisation is a fixed affine layer.
        self.model = model.eval().requires_grad_(False)

    def states(self, scaled: torch.Tensor, with_inner: bool) -> States:
        return self.model(scaled, with_inner)

    def plain_blocks(self) -> PlainBlocks | None:
        return self.model.plain_blocks


class _Weights:
    """The tensors whose names begin with a prefix. It makes layers of their shapes."""

    def __init__(self, weights: dict[str, Tensor], prefix: str = "") -> None:
        self._weights = weights
        self._prefix = prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._weights

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ValueError(f"its weights lack {self._prefix}{name}")
        return tuple(self._weights[self._prefix + name].shape)

    def blocks(self, name: str, tensor: str) -> Iterator["_Weights"]:
        """Yield the weights of each block in the list `name`. A block is there if it has this tensor."""
        self.shape(f"{name}.0.{tensor}")
        for number in range(_MAX_BLOCKS):
            if f"{name}.{number}.{tensor}" in self:
                yield _Weights(self._weights, f"{self._prefix}{name}.{number}.")

    def linear(self, name: str) -> nn.Linear:
        outputs, inputs = self.shape(f"{name}.weight")
        return nn.Linear(inputs, outputs, bias=f"{name}.bias" in self)

    def convolution(self, name: str, channels: int, stride: int = 1) -> nn.Conv2d:
        """Return a convolution of `channels`, in as many groups as its weights imply, padded to keep their size."""
        outputs, in_a_group, side, _ = self.shape(f"{name}.weight")
        return nn.Conv2d(channels, outputs, side, stride, side // 2, groups=channels // in_a_group, bias=False)

    def batch_norm(self, name: str) -> nn.BatchNorm2d:
        return nn.BatchNorm2d(self.shape(f"{name}.weight")[0])


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gamma * tokens


class _Attention(nn.Module):
    def __init__(self, weights: _Weights, heads: int) -> None:
        super().__init__()
        self.qkv = weights.linear("attn.qkv")
        self.proj = weights.linear("attn.proj")
        self._heads = heads

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(2, (self._heads, -1)).transpose(1, 2) for part in self.qkv(tokens).chunk(3, dim=2)
        )
        return self.proj(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class _Mlp(nn.Module):
    """Two linear layers. If the first gives twice what the second takes, one half gates the other (SwiGLU)."""

    def __init__(self, weights: _Weights, activation: str | None) -> None:
        super().__init__()
        self.fc1 = weights.linear("mlp.fc1")
        self.fc2 = weights.linear("mlp.fc2")
        self._is_gated = self.fc1.out_features == 2 * self.fc2.in_features
        usual = "silu" if self._is_gated else "gelu"
        self._activation = _ACTIVATIONS[activation or usual]

    def forward(self, tokens: Tensor) -> Tensor:
        if not self._is_gated:
            return self.fc2(self._activation(self.fc1(tokens)))
        gate, values = self.fc1(tokens).chunk(2, dim=2)
        return self.fc2(self._activation(gate) * values)


class _TransformerBlock(nn.Module):
    def __init__(self, weights: _Weights, width: int, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(width, config["epsilon"]) for _ in range(2))
        self.attn = _Attention(weights, config["num_heads"])
        self.mlp = _Mlp(weights, config["act_layer"])
        self.ls1, self.ls2 = (_LayerScale(width) if "ls1.gamma" in weights else nn.Identity() for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class _VisionTransformer(nn.Module):
    """A vision transformer (arXiv:2010.11929), with the additions of DeiT III, DINOv2 and CLIP."""

    def __init__(self, weights: _Weights, config: dict[str, Any]) -> None:
        super().__init__()
        width, _, patch, _ = weights.shape("patch_embed.proj.weight")
        if width != config.get("embed_dim", width):  # The wrong number of heads would run, and give poor features.
            raise ValueError(
                f"its weights are {width} wide, and its config.json implies {config['embed_dim']}. In a copy of that "
                "file, give the publisher's num_heads and embed_dim in model_args"
            )
        registers = weights.shape("reg_token")[1] if "reg_token" in weights else 0
        if patch < _MIN_PATCH or registers > _MAX_REGISTERS:
            raise ValueError(f"its patches are under {_MIN_PATCH} pixels, or its registers over {_MAX_REGISTERS}")
        self.cls_token = nn.Parameter(torch.empty(1, 1, width)) if "cls_token" in weights else None
        self.reg_token = nn.Parameter(torch.empty(1, registers, width)) if registers else None
        self._layout = Layout(("cls_token" in weights) + registers)

        positions = weights.shape("pos_embed")[1]
        self._side = config["img_size"] // patch
        if positions - self._side**2 not in (0, self._layout.before):
            raise ValueError(
                f"its {positions} positions do not suit images of {config['img_size']} pixels. In a copy of its "
                "config.json, give the publisher's img_size in model_args"
            )
        self.pos_embed = nn.Parameter(torch.empty(1, positions, width))
        projection = nn.Conv2d(3, width, patch, patch, bias="patch_embed.proj.bias" in weights)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        self.blocks = nn.ModuleList(
            _TransformerBlock(own, width, config) for own in weights.blocks("blocks", "norm1.weight")
        )
        self.norm_pre, self.norm, self.fc_norm = (
            nn.LayerNorm(width, config["epsilon"]) if f"{name}.weight" in weights else nn.Identity()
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
            if with_inner:
                inner.append(tokens)
        last = self.norm(tokens)
        layout = self._layout
        summary = layout.maximum(last) if self.cls_token is None else last[:, 0]
        return normalised_after_pooling(States((summary, layout.mean(last)), last, layout, inner), self.fc_norm)

    def _positions(self, side: int) -> Tensor:
        """Return the positions for a grid of this side. A class token or register that has none gets zeros."""
        special, grid = self.pos_embed.tensor_split([self.pos_embed.shape[1] - self._side**2], dim=1)
        if side != self._side:
            weights = torch.tensor(_resampling(self._side, side), device=grid.device)
            rows = (weights @ grid.reshape(self._side, -1)).reshape(side, self._side, -1)
            grid = (weights @ rows).reshape(1, side * side, -1)
        missing = self._layout.before - special.shape[1]
        return functional.pad(torch.cat([special, grid], dim=1), (0, 0, missing, 0))


@cache
def _resampling(before: int, after: int) -> NDArray[np.float32]:
    """Return timm's bicubic resizing with antialiasing as a matrix, in which form it can be exported to ONNX."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.asarray(identity.resize((before, after), Image.Resampling.BICUBIC))


class _ResidualBlock(nn.Module):
    """Two convolutions, or three in a bottleneck. The one before the last has the stride."""

    def __init__(self, weights: _Weights, channels: int, stride: int) -> None:
        super().__init__()
        self._count = 3 if "conv3.weight" in weights else 2
        self.downsample = _shortcut(weights, channels, stride)
        for number in range(1, self._count + 1):
            layer = weights.convolution(f"conv{number}", channels, stride if number == self._count - 1 else 1)
            self.add_module(f"conv{number}", layer)
            self.add_module(f"bn{number}", weights.batch_norm(f"bn{number}"))
            channels = layer.out_channels
        self.channels = channels

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.get_submodule("bn1")(self.get_submodule("conv1")(maps))
        for number in range(2, self._count + 1):
            inner = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(inner.relu()))
        return (inner + self.downsample(maps)).relu()


def _shortcut(weights: _Weights, channels: int, stride: int) -> nn.Module:
    if "downsample.0.weight" in weights:
        return nn.Sequential(weights.convolution("downsample.0", channels, stride), weights.batch_norm("downsample.1"))
    if "downsample.1.weight" in weights:
        pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
        return nn.Sequential(pool, weights.convolution("downsample.1", channels), weights.batch_norm("downsample.2"))
    return nn.Identity()


def _stem(weights: _Weights) -> nn.Module:
    if "conv1.0.weight" not in weights:
        return weights.convolution("conv1", 3, 2)
    first = weights.convolution("conv1.0", 3, 2)
    second = weights.convolution("conv1.3", first.out_channels)
    third = weights.convolution("conv1.6", second.out_channels)
    return nn.Sequential(
        first, weights.batch_norm("conv1.1"), nn.ReLU(), second, weights.batch_norm("conv1.4"), nn.ReLU(), third
    )


class _ResNet(nn.Module):
    """A ResNet (arXiv:1512.03385), also wide or with groups, a deep stem or pooling shortcuts."""

    plain_blocks = None

    def __init__(self, weights: _Weights, config: dict[str, Any]) -> None:
        super().__init__()
        self.conv1 = _stem(weights)
        self.bn1 = weights.batch_norm("bn1")
        channels = self.bn1.num_features
        for name in _STAGES:
            stage = nn.Sequential()
            self.add_module(name, stage)
            for own in weights.blocks(name, "conv1.weight"):
                downsamples = len(stage) == 0 and name != _STAGES[0]
                block = _ResidualBlock(own, channels, stride=2 if downsamples else 1)
                stage.append(block)
                channels = block.channels

    def forward(self, scaled: Tensor, with_inner: bool) -> States:
        layers = [functional.max_pool2d(self.bn1(self.conv1(scaled)).relu(), 3, 2, 1)]
        for name in _STAGES:
            layers.append(self.get_submodule(name)(layers[-1]))
        return readouts.maximum_and_mean(layers[-1], layers)
