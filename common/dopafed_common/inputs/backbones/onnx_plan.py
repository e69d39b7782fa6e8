"""From a checked ONNX graph to the plan that onnxruntime runs for images of one size.

The nodes are taken in order. ONNX's shape inference gives the shape of each result, which is charged to the limits on
memory and work before anything is computed. A node that does not depend on the image is then computed, once. What is
left is the plan: the same steps for every image, in one opset, with fixed shapes and names of our own.

A graph must not be quick on blank images and slow on a patient's (docs/privacy.md, "Time"). bench/operators.py finds
three of onnxruntime's kernels whose time depends on their numbers. Where and Pow are replaced by other steps, and
MaxPool may not be dilated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from dopafed_common.inputs.backbones.onnx_graph import OPERATORS, Graph, Node
from dopafed_common.inputs.backbones.onnx_runtime import OPSET, Session, Step, Value, node_proto

_MAX_HELD = 2**29
"""The numbers in use at one time, besides those in the file."""
_MAX_OPERATIONS = 2**42
"""The numbers read and written, and the multiplications, for one image."""
_MAX_INDICES = 2**20
"""The indices and sizes that all the nodes take together."""
_MAX_AXES = 8
_MAX_WINDOW = 1024
"""The largest kernel, stride, dilation or padding."""
_POOLS = ("AveragePool", "MaxPool")


@dataclass(frozen=True)
class Plan:
    """The steps from one image to the graph's output."""

    image: Value
    steps: list[Step]
    output: Value


def plan_of(graph: Graph, shape: tuple[int, ...]) -> Plan:
    """Return the plan for an input of this shape. Raise ValueError if the graph does not suit it or passes a limit."""
    if any(length not in (None, given) for length, given in zip(graph.input_shape, shape, strict=True)):
        expected = " × ".join(str(length or "any") for length in graph.input_shape)
        raise ValueError(f"its input has the shape {expected}; it should take one image of the study's image_size")
    planner = _Planner()
    values = {name: planner.constant(array) for name, array in graph.constants.items()}
    values[graph.input] = planner.new_value(np.dtype(np.float32), shape)
    for node in graph.nodes:
        try:
            results = planner.add_node(node, [values.get(name) for name in node.inputs])
        except Exception as error:  # onnx and onnxruntime have errors of many types for inputs that do not fit.
            raise ValueError(f"its {node.operator} for {node.outputs[0]!r:.60} fails: {error!s:.200}") from None
        values.update(zip(node.outputs, results, strict=True))
    plan = Plan(values[graph.input], planner.steps, values[graph.output])
    _require_room(planner.computed_numbers + _peak_numbers(plan))
    return plan


class _Planner:
    """Collects the steps that depend on the image, computes the others, and counts what both cost."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.computed_numbers = 0
        self._values = 0
        self._operations = 0
        self._indices = 0

    def new_value(self, dtype: np.dtype[Any], shape: Sequence[int], array: NDArray[Any] | None = None) -> Value:
        self._values += 1
        return Value(f"value_{self._values}", dtype, tuple(shape), array)

    def constant(self, array: NDArray[Any]) -> Value:
        return self.new_value(array.dtype, array.shape, array)

    def add_node(self, node: Node, inputs: list[Value | None]) -> list[Value]:
        """Return the results of one of the graph's nodes."""
        step = self._step(*self._checked(node, inputs), outputs=len(node.outputs))
        if step.operator == "Shape":
            axes = slice(step.attributes.get("start"), step.attributes.get("end"))
            return [self.constant(np.array(step.given[0].shape[axes], np.int64))]
        if step.depends_on_image:
            # Arithmetic on integers can fail for some values, as a division by zero does. That on floats cannot.
            if any(result.dtype not in (np.float32, np.bool_) for result in step.outputs):
                raise ValueError("whatever depends on the image should be float32 or bool")
            if step.operator == "Where":
                return [self._where(*step.given, shape=step.outputs[0].shape)]
            if step.operator == "Pow":
                return [self._power(*step.given)]
        return self._take(step)

    def _checked(self, node: Node, inputs: list[Value | None]) -> tuple[str, list[Value | None], dict[str, Any]]:
        """Return a node's operator, inputs and attributes as `OPSET` has them, if its kernel can be given those."""
        operator, attributes = node.operator, dict(node.attributes)
        if "axes" in attributes:  # Before opset 18, a reduction's axes were an attribute.
            inputs = [*inputs, self._integers(attributes.pop("axes"))]
        if operator == "Split" and not any(inputs[1:]):
            attributes["num_outputs"] = len(node.outputs)
        if operator == "Squeeze":  # The kernel takes an empty list for all axes, and inference takes it for none.
            inputs = [inputs[0], *(axes for axes in inputs[1:] if axes and axes.size)]
        if operator == "Slice":  # Its ends may be the largest integer, where a kernel's own sums could overflow.
            inputs = [inputs[0], *map(self._clipped, inputs[1:])]
        if operator in ("Conv", *_POOLS):
            attributes = _checked_window(operator, inputs, attributes)
        for sizes in _arrays(inputs[OPERATORS[operator].data_inputs :]):
            self._indices += sizes.size
            if self._indices > _MAX_INDICES:
                raise ValueError(f"the graph has more than {_MAX_INDICES:,} indices or sizes")
            if sizes.dtype.kind == "i" and ((sizes < -_MAX_HELD) | (sizes > _MAX_HELD)).any():
                raise ValueError(f"an index or a size is beyond {_MAX_HELD:,}")
        _require_safe_inputs(operator, inputs, attributes)
        return operator, inputs, attributes

    def _step(
        self, operator: str, inputs: Sequence[Value | None], attributes: dict[str, Any], outputs: int = 1
    ) -> Step:
        """Return a step whose results have their inferred types and shapes. Nothing is computed."""
        names = [f"result_{number}" for number in range(outputs)]
        given = [value for value in inputs if value]
        # Inference needs the numbers of sizes and axes, and not those of weights.
        sizes = inputs[OPERATORS[operator].data_inputs :] if operator in OPERATORS else []
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(operator, OPSET),
            node_proto(operator, inputs, names, attributes),
            {value.name: value.info.type for value in given},
            {value.name: value.tensor for value in sizes if value},
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        )
        results = [self.new_value(*_type_and_shape(inferred[name].tensor_type)) for name in names]
        return Step(operator, list(inputs), results, attributes)

    def _take(self, step: Step) -> list[Value]:
        """Add a step to the plan, or compute it now if it does not depend on the image. Return its results."""
        numbers = sum(result.size for result in step.outputs)
        _require_room(self.computed_numbers + numbers)
        self._operations += _operations(step)
        if self._operations > _MAX_OPERATIONS:
            raise ValueError(f"the graph would take more than {_MAX_OPERATIONS:,} operations")
        if step.depends_on_image:
            self.steps.append(step)
            return step.outputs
        self.computed_numbers += numbers
        # A result that is not copied would keep all of its session's memory alive.
        return [self.constant(array.copy()) for array in Session([], [step], step.outputs).run([])]

    def _add(self, operator: str, *inputs: Value, **attributes: Any) -> Value:
        return self._take(self._step(operator, inputs, attributes))[0]

    def _integers(self, numbers: Sequence[int]) -> Value:
        return self.constant(np.array(numbers, np.int64))

    def _clipped(self, value: Value | None) -> Value | None:
        if value is None or value.array is None:
            return value
        return self.constant(np.asarray(value.array.clip(-_MAX_HELD, _MAX_HELD)))

    def _where(self, condition: Value, if_true: Value, if_false: Value, *, shape: tuple[int, ...]) -> Value:
        """Choose by index. The kernel of Where branches, so it is five times slower on an irregular condition."""
        stackable = self._integers([1, *shape])
        choices = [self._add("Expand", choice, stackable) for choice in (if_false, if_true)]
        indices = self._add("Expand", self._add("Cast", condition, to=onnx.TensorProto.INT32), stackable)
        chosen = self._add("GatherElements", self._add("Concat", *choices, axis=0), indices, axis=0)
        return self._add("Squeeze", chosen, self._integers([0]))

    def _power(self, base: Value, exponent: Value) -> Value:
        """Raise to a fixed power. The kernel of Pow is not used, since its time depends on its numbers."""
        if exponent.array is None or exponent.size != 1:
            raise ValueError("its exponent should be one number that does not depend on the image")
        power = exponent.array.item()
        if power in (2, 3):
            # The exponent may have more axes than the base, and the result then has them too.
            result = self._add("Mul", base, self.constant(np.ones(exponent.shape, np.float32)))
            for _ in range(int(power) - 1):
                result = self._add("Mul", result, base)
            return result
        if power % 1 == 0:  # The logarithm would lose the powers of negative numbers.
            raise ValueError("its exponent should be 2, 3 or a fraction. Write other powers with Mul and Reciprocal")
        factor = self.constant(exponent.array.astype(np.float32))
        return self._add("Exp", self._add("Mul", self._add("Log", base), factor))


def _arrays(values: Sequence[Value | None]) -> list[NDArray[Any]]:
    return [value.array for value in values if value and value.array is not None]


def _require_safe_inputs(operator: str, inputs: list[Value | None], attributes: dict[str, Any]) -> None:
    """Refuse inputs on which a kernel might end the process, or read memory that it has not written."""
    data = [value for value in inputs[: OPERATORS[operator].data_inputs] if value]
    # An empty list of integers is an ordinary part of the arithmetic on shapes.
    if any(not value.size and value.dtype.kind != "i" for value in data):
        raise ValueError("an input is empty")
    if operator == "Mod" and data[0].dtype.kind != "i":
        raise ValueError("it should be of integers")
    # A division of the least integer by −1 would end the process, as one by zero would.
    divisors = [array for array in _arrays(inputs[1:]) if array.dtype.kind == "i"]
    if operator in ("Div", "Mod") and any((divisor < 1).any() for divisor in divisors):
        raise ValueError("an integer divisor should be above zero")
    if operator == "Conv" and len(data) == 3 and data[2].shape != data[1].shape[:1]:
        raise ValueError("its bias should have one number for each output channel")
    if operator == "Gather":
        length = data[0].shape[attributes.get("axis", 0)]
        if any(((indices < -length) | (indices >= length)).any() for indices in _arrays(inputs[1:])):
            raise ValueError("an index is out of range")
    if operator == "Slice" and len(_arrays(inputs[2::2])) == 2:
        ends, steps = _arrays(inputs[2::2])
        if ((steps < 0) & (ends >= _MAX_HELD)).any():  # onnxruntime and ONNX's specification disagree on this.
            raise ValueError("a backward slice should not end at the largest integer")
    if operator == "Pad" and any((pads < 0).any() for pads in _arrays(inputs[1:2])):
        raise ValueError("its padding should not be negative. Crop with Slice")
    if operator == "Resize":
        sizes = [tuple(array.flat) for array in _arrays(inputs[3:])]
        if not sizes or len(sizes[0]) != 4 or sizes[0][:2] != data[0].shape[:2] or "mode" not in attributes:
            raise ValueError("it should be linear or cubic, and give new sizes for the rows and columns alone")


def _checked_window(operator: str, inputs: list[Value | None], attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a convolution or a pool, with its kernel's shape and its padding written out."""
    maps, *weights = (value for value in inputs if value)
    window = {"pads": [0] * 4, "strides": [1, 1], "dilations": [1, 1]} | attributes
    if operator == "Conv":
        window["kernel_shape"] = list(weights[0].shape[2:])
    kernel, strides, dilations = window["kernel_shape"], window["strides"], window["dilations"]
    if [len(part) for part in (maps.shape, window["pads"], kernel, strides, dilations)] != [4, 4, 2, 2, 2]:
        raise ValueError("only windows of two dimensions are allowed")
    if operator in _POOLS and dilations != [1, 1]:
        raise ValueError("it should have no dilation")
    numbers = [*kernel, *strides, *dilations]
    if min(numbers) < 1 or min(window["pads"]) < 0 or max(*numbers, *window["pads"]) > _MAX_WINDOW:
        raise ValueError(f"its kernel, strides, dilations and padding should be positive, and at most {_MAX_WINDOW:,}")

    lengths = np.array(maps.shape[2:])
    spans = (np.array(kernel) - 1) * dilations + 1
    if window.pop("auto_pad", None) == "SAME_UPPER":
        total = np.maximum(spans - 1 - (lengths - 1) % strides, 0)
        window["pads"] = np.concatenate([total // 2, total - total // 2]).tolist()
    if window.pop("ceil_mode", 0):
        window = _rounded_up(window, lengths)
    if (spans > lengths + window["pads"][:2] + window["pads"][2:]).any():
        raise ValueError("its kernel is larger than its padded input")
    return window


def _rounded_up(pool: dict[str, Any], lengths: NDArray[np.int64]) -> dict[str, Any]:
    """Return a pool's attributes with padding in place of `ceil_mode`, on which inference and the kernels disagree."""
    before, after = np.reshape(pool["pads"], (2, 2))
    last_start = lengths + before + after - pool["kernel_shape"]
    extra = -last_start % pool["strides"]
    extra[last_start + extra >= before + lengths] = 0  # No window starts beyond the input.
    if not extra.any():
        return pool
    rounded = pool | {"pads": np.concatenate([before, after + extra]).tolist()}
    if rounded.pop("count_include_pad", 0) and any(pool["pads"]):  # The extra padding must not count in a mean.
        raise ValueError("a mean that counts its padding should not also round its size up")
    return rounded


def _type_and_shape(inferred: onnx.TypeProto.Tensor) -> tuple[np.dtype[Any], list[int]]:
    axes = inferred.shape.dim
    if not inferred.HasField("shape") or any(not axis.HasField("dim_value") or axis.dim_value < 0 for axis in axes):
        raise ValueError("the shape of its result cannot be worked out")
    if len(axes) > _MAX_AXES:
        raise ValueError(f"its result has more than {_MAX_AXES} axes")
    return onnx.helper.tensor_dtype_to_np_dtype(inferred.elem_type), [axis.dim_value for axis in axes]


def _operations(step: Step) -> int:
    """Return how many numbers a step reads and writes, plus the terms that it adds up."""
    terms = 0
    if step.operator == "Conv":
        terms = math.prod(step.given[1].shape[1:])
    elif step.operator in _POOLS:
        terms = math.prod(step.attributes["kernel_shape"])
    elif step.operator in ("Gemm", "MatMul"):
        terms = step.given[0].shape[0 if step.attributes.get("transA") else -1]
    return sum(value.size for value in (*step.given, *step.outputs)) + terms * step.outputs[0].size


def _peak_numbers(plan: Plan) -> int:
    """Return the most numbers that the steps' results hold at one time.

    onnxruntime frees a result after its last use, but keeps one that no step uses until the run ends.
    """
    used = {value.name for step in plan.steps for value in step.given} | {plan.output.name}
    unused = sum(result.size for step in plan.steps for result in step.outputs if result.name not in used)
    needed = {plan.output.name}
    held = plan.output.size
    peak = 0
    for step in reversed(plan.steps):
        for value in (*step.given, *step.outputs):
            if value.array is None and value.name not in needed:
                needed.add(value.name)
                held += value.size
        peak = max(peak, held)
        held -= sum(result.size for result in step.outputs)
    return peak + unused


def _require_room(numbers: int) -> None:
    if numbers > _MAX_HELD:
        raise ValueError(f"it would hold more than {_MAX_HELD:,} numbers")
