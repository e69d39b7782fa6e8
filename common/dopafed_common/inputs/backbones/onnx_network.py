"""A consortium's own frozen network, as an ONNX graph.

`onnx_graph` holds the file to the list of what is allowed, `onnx_plan` fixes its shapes and bounds its cost, and
`onnx_runtime` runs the plan. A graph may be right only for one image, so it gets one at a time, even in an export.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dopafed_common.inputs.backbones.onnx_graph import read_graph
from dopafed_common.inputs.backbones.onnx_plan import Plan, plan_of
from dopafed_common.inputs.backbones.onnx_runtime import OPSET, Session, constants_of
from dopafed_common.inputs.backbones.readouts import Layout, States, maximum_and_mean


class OnnxNetwork:
    """An ONNX file as a `Network`. It is planned and loaded when it first sees an image of some size."""

    def __init__(self, path: Path) -> None:
        self.model = nn.Module()  # It has no weights that a study could tune.
        self._graph = read_graph(path, "It")
        self._loaded: dict[tuple[int, ...], tuple[Plan, Session]] = {}

    def states(self, scaled: Tensor, with_inner: bool) -> States:
        shape = (1, *map(int, scaled.shape[1:]))
        if shape not in self._loaded:
            self._loaded[shape] = self._load(shape)
        plan, session = self._loaded[shape]
        if torch.compiler.is_exporting():
            output = _exported_loop(plan, scaled)
        else:
            # Each image gets memory of its own, so that its place in a batch cannot change how it is aligned.
            results = [session.run([image.clone().cpu().numpy()])[0] for image in scaled.split(1)]
            output = torch.tensor(np.concatenate(results), device=scaled.device)
        if output.dim() == 4 and output.shape[2:] != (1, 1):
            return maximum_and_mean(output)
        return States([output.flatten(1)], None, Layout())

    def plain_blocks(self) -> None:
        return None

    def _load(self, shape: tuple[int, ...]) -> tuple[Plan, Session]:
        plan = plan_of(self._graph, shape)
        output = plan.output
        if len(output.shape) not in (2, 4) or output.shape[0] != 1 or not output.size or output.dtype != np.float32:
            raise ValueError(
                f"its output has the shape {list(output.shape)}; it should be float32, and either 1 × features or "
                "1 × features × rows × columns"
            )
        return plan, Session([plan.image], plan.steps, [output], torch.get_num_threads())


def _exported_loop(plan: Plan, images: Tensor) -> Tensor:
    """Record the plan's steps in the export that torch is making, inside a Scan over the images."""
    constants = constants_of(plan.steps)

    def one_image(unused: Tensor, image: Tensor, *weights: Tensor) -> list[Tensor]:
        tensors = dict(zip(constants, weights, strict=True))
        tensors[plan.image.name] = image[None]
        for step in plan.steps:
            results = torch.onnx.ops.symbolic_multi_out(
                step.operator,
                [tensors[value.name] if value else None for value in step.inputs],
                step.attributes,
                dtypes=[getattr(torch, result.dtype.name) for result in step.outputs],
                shapes=[result.shape for result in step.outputs],
                version=OPSET,
            )
            tensors.update(zip([result.name for result in step.outputs], results, strict=True))
        return [unused.clone(), tensors[plan.output.name][0].clone()]

    # The exporter passes a tensor into a loop only if it was computed, hence the copies.
    weights = tuple(torch.tensor(value.array).clone() for value in constants.values())
    return torch.ops.higher_order.scan(one_image, [torch.zeros(1)], [images], weights)[1]
