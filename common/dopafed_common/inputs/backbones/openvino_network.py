"""DINOv2 on OpenVINO, which on x86 processors is the fastest runtime that bench/runtimes.py has found.

The graph is written here, from the checked settings and the weights. That takes a fraction of a second, where exporting
the torch module would take many, and it needs no import of transformers. The tests hold it to that library's network.

Only weights that are known to be the published ones run here. A runtime keeps its buffers from one image to the next,
and weights that overflow could leave a NaN in a buffer's padding, through which one patient would reach another.
"""

import queue
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file
from torch.nn.functional import interpolate

from dopafed_common.inputs.backbones.readouts import Layout, PlainBlocks, States

# OpenVINO's converter reports to its maker when it is imported. Without it, the package loads no telemetry at all.
_CONVERTER = "openvino.tools.ovc"
_was_imported = _CONVERTER in sys.modules
sys.modules.setdefault(_CONVERTER, None)  # type: ignore[arg-type]
try:
    import openvino
    from openvino import opset13 as op
finally:
    if not _was_imported:
        del sys.modules[_CONVERTER]

_LAYOUT = Layout(before=1)


class _Graph:
    """The operations of a DINOv2 for one image of a fixed size."""

    def __init__(self, config: dict[str, Any], weights: dict[str, NDArray[np.float32]], image_size: int) -> None:
        self._weights, self._config = weights, config
        self._width, self._heads = config["hidden_size"], config["num_attention_heads"]
        self._side = image_size // config["patch_size"]
        self.pixels = op.parameter([1, 3, image_size, image_size], np.float32)

    def layers(self, merged_from: int | None) -> list[Any]:
        """Return the input of the first block and the output of each. From one block on, 2 × 2 patches are one."""
        layers = [self._embedded()]
        for number in range(self._config["num_hidden_layers"]):
            tokens = self._merged(layers[-1]) if number == merged_from else layers[-1]
            layers.append(self._block(tokens, f"encoder.layer.{number}"))
        return layers

    def normalised(self, tokens: Any, name: str) -> Any:
        unit = op.mvn(tokens, _whole([2]), True, self._config["layer_norm_eps"], "inside_sqrt")
        return op.add(op.multiply(unit, self._constant(f"{name}.weight")), self._constant(f"{name}.bias"))

    def _embedded(self) -> Any:
        name, patch = "embeddings.patch_embeddings.projection", self._config["patch_size"]
        maps = op.convolution(self.pixels, self._constant(f"{name}.weight"), [patch] * 2, [0, 0], [0, 0], [1, 1])
        tokens = op.concat([self._constant("embeddings.cls_token"), self._as_tokens(maps)], 1)
        positions = self._positions()
        positions[:, 1:] += self._weights[f"{name}.bias"]
        return op.add(tokens, op.constant(positions))

    def _positions(self) -> NDArray[np.float32]:
        stored = torch.tensor(self._weights["embeddings.position_embeddings"])
        maps = interpolate(_LAYOUT.as_map(stored), (self._side, self._side), mode="bicubic")
        return torch.cat([stored[:, :1], _LAYOUT.patches(maps)], dim=1).numpy()

    def _block(self, tokens: Any, name: str) -> Any:
        normalised = self.normalised(tokens, f"{name}.norm1")
        query, key, value = (
            self._by_head(self._linear(normalised, f"{name}.attention.attention.{part}"))
            for part in ("query", "key", "value")
        )
        attended = op.transpose(op.scaled_dot_product_attention(query, key, value), _whole([0, 2, 1, 3]))
        attended = op.reshape(attended, _whole([1, -1, self._width]), False)
        tokens = op.add(tokens, self._linear(attended, f"{name}.attention.output.dense", f"{name}.layer_scale1"))
        hidden = op.gelu(self._linear(self.normalised(tokens, f"{name}.norm2"), f"{name}.mlp.fc1"), "erf")
        return op.add(tokens, self._linear(hidden, f"{name}.mlp.fc2", f"{name}.layer_scale2"))

    def _linear(self, tokens: Any, name: str, layer_scale: str | None = None) -> Any:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        if layer_scale:
            scale = self._weights[f"{layer_scale}.lambda1"]
            weight, bias = weight * scale[:, None], bias * scale
        return op.add(
            op.matmul(tokens, op.constant(weight, shared_memory=True), False, True), op.constant(bias[None, None])
        )

    def _by_head(self, tokens: Any) -> Any:
        heads = op.reshape(tokens, _whole([1, -1, self._heads, self._width // self._heads]), False)
        return op.transpose(heads, _whole([0, 2, 1, 3]))

    def _merged(self, tokens: Any) -> Any:
        first, patches = op.variadic_split(tokens, _whole(1), _whole([1, -1])).outputs()
        rows = op.reshape(patches, _whole([1, self._side, self._side, self._width]), False)
        means = op.avg_pool(op.transpose(rows, _whole([0, 3, 1, 2])), [2, 2], [0, 0], [0, 0], [2, 2], True, "ceil")
        return op.concat([first, self._as_tokens(means)], 1)

    def _as_tokens(self, maps: Any) -> Any:
        return op.transpose(op.reshape(maps, _whole([1, self._width, -1]), False), _whole([0, 2, 1]))

    def _constant(self, name: str) -> Any:
        return op.constant(self._weights[name])


def _whole(numbers: int | list[int]) -> Any:
    return op.constant(np.array(numbers, np.int64))


def graph_of(config: dict[str, Any], weights: Path, image_size: int, inner: set[int], merged_from: int | None) -> Any:
    """Return the model whose outputs are the last layer after its norm, and then the `inner` ones in their order."""
    graph = _Graph(config, load_file(weights), image_size)
    layers = graph.layers(merged_from)
    outputs = [graph.normalised(layers[-1], "layernorm"), *(layers[number] for number in sorted(inner))]
    return openvino.Model(outputs, [graph.pixels])


def compiled(model: Any, bfloat16: bool, images: int, threads: int) -> Any:
    """Compile a model for so many images at once, which share `threads`."""
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "NUM_STREAMS": images,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # Several processes would all choose the same cores.
    }
    return openvino.Core().compile_model(model, "CPU", settings)


class OpenVinoNetwork:
    """A compiled DINOv2 as a `Network`. Each image has a request to itself, and several threads may call at once."""

    model = None

    def __init__(self, network: Any, depth: int, inner: set[int], images: int) -> None:
        self._depth, self._inner = depth, sorted(inner)
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(images):
            self._idle.put(network.create_infer_request())

    def states(self, scaled: torch.Tensor, with_inner: bool) -> States:
        request = self._idle.get()
        try:
            last, *inner = map(torch.from_numpy, request.infer([scaled.numpy()]).to_tuple())
        finally:
            self._idle.put(request)
        by_number: Any = dict(zip(self._inner, inner, strict=True))
        layers = [by_number.get(number) for number in range(self._depth + 1)]
        return States((last[:, 0], _LAYOUT.mean(last)), last, _LAYOUT, layers)

    def plain_blocks(self) -> PlainBlocks | None:
        return None
