"""Running a checked graph on one image.

Before the first image, a rehearsal takes every step on tensors that have a shape and no memory. It refuses results that
are too large, and computes whatever does not depend on the image. What is left is the same for every image.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dopafed_common.inputs.backbones.from_onnx.arithmetic import FUNCTIONS
from dopafed_common.inputs.backbones.from_onnx.graph import Graph, Step, read_graph
from dopafed_common.inputs.backbones.from_onnx.operators import OPERATORS
from dopafed_common.inputs.backbones.states import Layout, States, maximum_and_mean

_MAX_HELD = 2**29
"""Numbers at one time, besides those in the file."""
_MAX_LISTED = 2**20
"""Indices and sizes, in one input and in all the steps that follow the image."""


class Program:
    """A graph at one size of image, on one device."""

    def __init__(self, graph: Graph, shape: Sequence[int], device: torch.device) -> None:
        if any(wanted not in (None, given) for wanted, given in zip(graph.input_shape, shape, strict=True)):
            wanted = " × ".join(str(length or "any") for length in graph.input_shape)
            raise ValueError(f"its input has the shape {wanted}; it should take one image of the study's image_size")
        self._input, self._output = graph.input, graph.output
        # Each step that follows the image, with its inputs that are not data and the values that no later one uses.
        self._steps: list[tuple[Step, list[Any], list[str]]] = []
        values = {name: torch.tensor(array) for name, array in graph.constants.items()}
        kept: dict[str, Tensor] = {}
        values[graph.input] = torch.empty(shape, device="meta")
        uses, held = Counter([graph.output, *(name for step in graph.steps for name in step.inputs)]), Counter[str]()
        listed = 0
        for step in graph.steps:
            try:
                if step.follows_the_image:
                    listed += sum(values[name].numel() for name in step.inputs[OPERATORS[step.operator].data :] if name)
                if listed > _MAX_LISTED:
                    raise ValueError(f"the graph has more than {_MAX_LISTED:,} indices or sizes")
                arguments = _arguments(step, values)
                results = _rehearsed(step, arguments)
                held.update({name: result.numel() for name, result in zip(step.outputs, results, strict=True)})
                if held.total() > _MAX_HELD:
                    raise ValueError(f"it would hold more than {_MAX_HELD:,} numbers")
                values |= zip(step.outputs, results if step.follows_the_image else _taken(step, arguments), strict=True)
            except Exception as error:  # torch has errors of many types for inputs that do not fit.
                raise ValueError(f"its {step.operator} for {step.outputs[0]!r:.60} fails: {error!s:.150}") from None
            uses.subtract(step.inputs)
            finished = [name for name in {*step.inputs, *step.outputs} if name and not uses[name]]
            if step.follows_the_image:
                data = OPERATORS[step.operator].data
                self._steps.append((step, arguments[data:], []))
                for name in step.inputs[:data]:
                    if name and not values[name].is_meta and name not in kept:
                        kept[name] = values[name].to(device)
            for name in finished:
                if values[name].is_meta and self._steps:
                    self._steps[-1][2].append(name)
                if name not in kept:
                    del values[name], held[name]
        self.constants = kept
        """The tensors that those steps take."""
        self.result = values[graph.output]
        """It has the shape and the type of every image's."""

    def __call__(self, image: Tensor, constants: dict[str, Tensor] | None = None) -> Tensor:
        values = (constants or self.constants) | {self._input: image}
        for step, others, finished in self._steps:
            given = [values[name] if name else None for name in step.inputs[: OPERATORS[step.operator].data]] + others
            values |= zip(step.outputs, _taken(step, given), strict=True)
            for name in finished:
                del values[name]
        return values[self._output]


def _arguments(step: Step, values: dict[str, Tensor]) -> list[Any]:
    given, data = [values[name] if name else None for name in step.inputs], OPERATORS[step.operator].data
    if any(one is not None and one.numel() > _MAX_LISTED for one in given[data:]):
        raise ValueError(f"it has more than {_MAX_LISTED:,} indices or sizes")
    # With nothing to compute from, a function might leave its result as it found the memory.
    if any(one is not None and one.is_floating_point() and not one.numel() for one in given[:data]):
        raise ValueError("an input is empty")
    return [*given[:data], *(None if one is None else one.tolist() for one in given[data:])]


def _rehearsed(step: Step, arguments: list[Any]) -> Sequence[Tensor]:
    with torch.device("meta"):
        results = _taken(step, [one.to("meta") if isinstance(one, Tensor) else one for one in arguments])
    # Arithmetic on integers can fail for some values, as a division by zero does, and that on floats cannot.
    if step.follows_the_image and any(result.dtype not in (torch.float32, torch.bool) for result in results):
        raise ValueError("whatever depends on the image should be float32 or bool")
    return results


def _taken(step: Step, arguments: list[Any]) -> Sequence[Tensor]:
    results = FUNCTIONS[step.operator](*arguments, **step.attributes)
    return [_apart(result) for result in ([results] if isinstance(results, Tensor) else results)]


def _apart(result: Tensor) -> Tensor:
    """A small view would keep all of a large tensor in memory, where the rehearsal counts only the view."""
    if result.is_meta or torch.compiler.is_exporting():
        return result
    return result.clone() if result.untyped_storage().nbytes() > 2 * result.nbytes else result


def _as_a_loop(program: Program, images: Tensor) -> Tensor:
    """An export takes any number of images, and a graph may be right only for one. This becomes ONNX's Scan."""

    def step(unused: Tensor, image: Tensor, *tensors: Tensor) -> list[Tensor]:
        return [unused.clone(), program(image[None], dict(zip(program.constants, tensors, strict=True)))[0].clone()]

    traced = tuple(tensor.clone() for tensor in program.constants.values())  # The exporter sees only what is computed.
    return torch.ops.higher_order.scan(step, [torch.zeros(1)], [images], traced)[1]


class OnnxNetwork:
    def __init__(self, path: Path) -> None:
        self.model = nn.Module()  # It has no weights that a study could tune.
        self._graph = read_graph(path, "It")
        self._programs: dict[tuple[Any, ...], Program] = {}

    def states(self, scaled: Tensor, with_inner: bool) -> States:
        program = self._program((1, *map(int, scaled.shape[1:])), scaled.device)
        is_exporting = torch.compiler.is_exporting()
        output = _as_a_loop(program, scaled) if is_exporting else torch.cat([program(one) for one in scaled.split(1)])
        if output.dim() == 4 and output.shape[2:] != (1, 1):
            return maximum_and_mean(output)
        return States([output.flatten(1)], None, Layout())

    def plain_blocks(self) -> None:
        return None

    def _program(self, shape: tuple[int, ...], device: torch.device) -> Program:
        if (shape, device) not in self._programs:
            result = (program := Program(self._graph, shape, device)).result
            if result.dim() not in (2, 4) or len(result) != 1 or not result.numel() or not result.is_floating_point():
                raise ValueError(
                    f"its output has the shape {list(result.shape)}; it should be float32, and either 1 × features or "
                    "1 × features × rows × columns"
                )
            self._programs[shape, device] = program
        return self._programs[shape, device]
