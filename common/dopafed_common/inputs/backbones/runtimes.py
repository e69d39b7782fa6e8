"""The table of the ways in which a machine runs a frozen backbone.

The choice follows from the backbone and the machine, and never from an image. Any backbone runs in torch, one image
after another. The default one, whose weights are known, has a faster way on x86 processors and on a GPU.

    Runtime    One image alone     Many images side by side
    torch      on all threads      no
    openvino   on all threads      each on one thread, with a request of its own
    slots      a batch of one      in a batch of one fixed shape, in a row that its own key chooses
"""

import importlib.util
import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch

from dopafed_common.inputs.backbones.embedding import Backbone, Embedding, inner_layers, merged_from
from dopafed_common.inputs.backbones.files import BackboneFiles
from dopafed_common.inputs.backbones.pin import Layers
from dopafed_common.inputs.backbones.slots import SLOTS, SlottedBackbone
from dopafed_common.inputs.machine import device_named, has_bfloat16


@dataclass(frozen=True)
class Runtime:
    """One of those ways, on one device and at one precision."""

    library: str
    device: str
    bfloat16: bool = False
    at_once: int = 0
    """How many threads may each give it an image. With 0, images are not run side by side."""

    @property
    def name(self) -> str:
        """Return its name in the feature cache, since each runtime rounds in its own way."""
        return f"{self.library}-{self.device}-{'bfloat16' if self.bfloat16 else 'float32'}"

    def backbone(self, files: BackboneFiles, image_size: int, layers: Layers, side_by_side: bool) -> Backbone:
        """Load a backbone for one image alone, or for `at_once` of them."""
        return _LOADERS[self.library](self, files, image_size, layers, side_by_side)


def runtime_for(files: BackboneFiles, device: str, quick: bool) -> Runtime:
    """Return this machine's fastest runtime for a backbone. `quick` allows bfloat16, which costs no accuracy there."""
    device = device_named(device)
    if files.pin.is_default and device == "cuda":
        return Runtime("slots", device, at_once=2 * SLOTS)
    if files.pin.is_default and has_openvino():
        return Runtime("openvino", device, quick and has_bfloat16(device), torch.get_num_threads())
    return Runtime("torch", device)


def has_openvino() -> bool:
    """Say whether OpenVINO is installed, on the one kind of processor where it has been measured."""
    return platform.machine() in ("x86_64", "AMD64") and importlib.util.find_spec("openvino") is not None


def _in_torch(runtime: Runtime, files: BackboneFiles, image_size: int, layers: Layers, side_by_side: bool) -> Backbone:
    kind = SlottedBackbone if side_by_side else Backbone
    return kind(files, image_size, runtime.device, layers)


def _in_openvino(
    runtime: Runtime, files: BackboneFiles, image_size: int, layers: Layers, side_by_side: bool
) -> Backbone:
    def embedding() -> Embedding:
        from dopafed_common.inputs.backbones.openvino_network import OpenVinoNetwork, compiled, graph_of

        depth, images = files.config["num_hidden_layers"], runtime.at_once if side_by_side else 1
        inner = inner_layers(layers, depth)
        graph = graph_of(files.config, files.weights, image_size, inner, merged_from(layers, depth))
        network = OpenVinoNetwork(compiled(graph, runtime.bfloat16, images, runtime.at_once), depth, inner, images)
        return Embedding(files, layers=layers, network=network)

    return Backbone(files, image_size, runtime.device, layers, embedding)


_LOADERS: dict[str, Callable[[Runtime, BackboneFiles, int, Layers, bool], Backbone]] = {
    "torch": _in_torch,
    "slots": _in_torch,
    "openvino": _in_openvino,
}
