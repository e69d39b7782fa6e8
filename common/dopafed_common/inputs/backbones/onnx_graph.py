"""Reading an ONNX file as data, and refusing whatever is not on the list of what is allowed.

The server chooses the graph, so onnxruntime never sees its file. This module copies the operators, attributes and
tensors out of it, and `onnx_plan` builds a new graph from that copy. Three things follow from the checks here:

- An image's features depend on that image alone. No operator draws a number or keeps anything between runs.
- No image decides which nodes run, or whether one fails. There is no branch or loop, and shapes, indices and sizes
  never come from pixels.
- No file is opened. All tensors are in the graph's own bytes, which the study's hash covers.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray

from dopafed_common.errors import UserError

_OPSETS = range(13, 24)
_MAX_NODES = 50_000
_STANDARD_DOMAINS = ("", "ai.onnx")
# By ONNX's number for each type.
_TYPES = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 11: "float64"}
_NOTES = "doc_string metadata_props name"
# The fields of each message that may be filled in. Functions, subgraphs and external data are not among them.
_FIELDS = {
    onnx.ModelProto: f"{_NOTES} domain graph ir_version model_version opset_import producer_name producer_version",
    onnx.GraphProto: f"{_NOTES} initializer input node output value_info",
    onnx.NodeProto: f"{_NOTES} attribute domain input op_type output",
    onnx.AttributeProto: f"{_NOTES} f i ints s t type",
    onnx.TensorProto: f"{_NOTES} data_location data_type dims double_data float_data int32_data int64_data raw_data",
}
_HINTS = {"external_data": "Save it as one file, with external_data=False", "functions": "Inline them"}


@dataclass(frozen=True)
class Operator:
    """What a graph may give to one ONNX operator."""

    data_inputs: int
    """How many of its first inputs may depend on the image. The others hold shapes, indices or sizes, and must not."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """For each attribute, its type or a tuple of its allowed values. A list holds integers."""


def _all(operator: Operator, names: str) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


_FLAG = (0, 1)
_AXIS = {"axis": int}
_WINDOW = {
    "auto_pad": ("NOTSET", "SAME_UPPER", "VALID"),
    "dilations": list,
    "kernel_shape": list,
    "pads": list,
    "strides": list,
}
_REDUCTION = {"axes": list, "keepdims": _FLAG, "noop_with_empty_axes": (0,)}
_RESIZE = {
    "antialias": (0,),
    "coordinate_transformation_mode": ("half_pixel", "pytorch_half_pixel"),
    "cubic_coeff_a": (-0.75,),
    "exclude_outside": (0,),
    "extrapolation_value": float,
    "keep_aspect_ratio_policy": ("stretch",),
    "mode": ("linear", "cubic"),
    "nearest_mode": str,
}

# A new operator must be deterministic, and the shape of its result must follow from the shapes of its data and the
# values of its other inputs. That is why NonZero, TopK, Dropout, If and Loop are absent. It must also take about the
# same time on any numbers, which bench/operators.py measures.
OPERATORS = {
    **_all(Operator(1), "Abs Erf Exp Floor HardSwish Identity IsNaN Log Neg Not Reciprocal Relu Sigmoid Softplus"),
    **_all(Operator(1), "Sqrt Tanh Expand GlobalAveragePool GlobalMaxPool Slice Squeeze Tile Unsqueeze"),
    **_all(Operator(2), "Add And Div Equal Greater GreaterOrEqual Less MatMul Max Min Mul Pow Sub"),
    **_all(Operator(3), "Clip Where"),
    **_all(Operator(1, _AXIS), "Flatten Gather Softmax"),
    **_all(Operator(1, _REDUCTION), "ReduceL2 ReduceMax ReduceMean ReduceSum"),
    "AveragePool": Operator(1, _WINDOW | {"ceil_mode": _FLAG, "count_include_pad": _FLAG}),
    "BatchNormalization": Operator(5, {"epsilon": float, "momentum": float, "training_mode": (0,)}),
    "Cast": Operator(1, {"to": tuple(_TYPES), "saturate": _FLAG}),
    "Concat": Operator(2**31, _AXIS),
    "Constant": Operator(0, {"value": np.ndarray, "value_float": float, "value_int": int, "value_ints": list}),
    "ConstantOfShape": Operator(0, {"value": np.ndarray}),
    "Conv": Operator(3, _WINDOW | {"group": int}),
    "Gelu": Operator(1, {"approximate": ("none", "tanh")}),
    "Gemm": Operator(3, {"alpha": float, "beta": float, "transA": _FLAG, "transB": _FLAG}),
    "HardSigmoid": Operator(1, {"alpha": float, "beta": float}),
    "InstanceNormalization": Operator(3, {"epsilon": float}),
    "LayerNormalization": Operator(3, _AXIS | {"epsilon": float, "stash_type": (1,)}),
    "LeakyRelu": Operator(1, {"alpha": float}),
    "MaxPool": Operator(1, _WINDOW | {"ceil_mode": _FLAG, "storage_order": (0,)}),
    "Mod": Operator(2, {"fmod": (0,)}),
    "Pad": Operator(1, {"mode": ("constant",)}),
    "Range": Operator(0),
    "Reshape": Operator(1, {"allowzero": _FLAG}),
    "Resize": Operator(1, _RESIZE),
    "Shape": Operator(1, {"start": int, "end": int}),
    "Split": Operator(1, _AXIS | {"num_outputs": int}),
    "Transpose": Operator(1, {"perm": list}),
}


@dataclass(frozen=True)
class Node:
    """One use of an allowed operator. An optional input that is left out has an empty name."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Graph:
    """A graph with one input and one output, whose nodes each need only the results of earlier ones."""

    input: str
    input_shape: list[int | None]
    """None stands for any length."""
    output: str
    constants: dict[str, NDArray[Any]]
    nodes: list[Node]


def read_graph(path: Path, name: str) -> Graph:
    """Return the graph in a file, or refuse the backbone `name` if the file holds anything that is not allowed."""
    try:
        # `onnx.load` would follow the paths of external data.
        return _checked_graph(onnx.ModelProto.FromString(path.read_bytes()))
    except DecodeError:
        raise UserError(f"{name} cannot serve as a backbone: {path.name} is not an ONNX file.") from None
    except ValueError as error:
        raise UserError(f"{name} cannot serve as a backbone: {error}. See docs/backbones.md.") from None


def _checked_graph(model: onnx.ModelProto) -> Graph:
    graph = model.graph
    _require_allowed_fields(model)
    _require_allowed_fields(graph)
    opsets = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if len(opsets) != 1 or opsets[0] not in _OPSETS:
        raise ValueError(f"it should be exported for an opset from {_OPSETS[0]} to {_OPSETS[-1]}")
    if len(graph.node) > _MAX_NODES:
        raise ValueError(f"it has more than {_MAX_NODES:,} nodes")
    constants = {tensor.name: _array(tensor) for tensor in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in constants]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise ValueError(f"it should have one input and one output, and has {len(inputs)} and {len(graph.output)}")
    input_type = inputs[0].type.tensor_type
    if input_type.elem_type != onnx.TensorProto.FLOAT or len(input_type.shape.dim) != 4:
        raise ValueError("its input should be float32, with the shape 1 × 3 × size × size")

    depends_on_image = dict.fromkeys(constants, False) | {inputs[0].name: True}
    if "" in depends_on_image:
        raise ValueError("its input and its tensors should have names")
    nodes = [_checked_node(node) for node in graph.node]
    for node in nodes:
        _trace(node, depends_on_image)
    if not depends_on_image.get(graph.output[0].name):
        raise ValueError("its output does not depend on the image")
    shape = [dimension.dim_value or None for dimension in input_type.shape.dim]
    return Graph(inputs[0].name, shape, graph.output[0].name, constants, nodes)


def _checked_node(node: onnx.NodeProto) -> Node:
    operator = node.op_type
    if node.domain not in _STANDARD_DOMAINS:
        operator = f"{node.domain!s}.{operator!s}"
    if operator not in OPERATORS:
        raise ValueError(f"its operator {operator!r:.60} is not one that dopafed allows")
    _require_allowed_fields(node)
    attributes = {attribute.name: _attribute_value(attribute) for attribute in node.attribute}
    for name, value in attributes.items():
        if not _is_allowed(value, OPERATORS[operator].attributes.get(name, ())):
            raise ValueError(f"its {operator} has {name!r:.60} = {value!r:.60}, which dopafed does not allow")
    if not node.output or (len(node.output) > 1 and operator != "Split"):
        raise ValueError(f"its {operator} should have one output")
    return Node(operator, list(node.input), list(node.output), attributes)


def _trace(node: Node, depends_on_image: dict[str, bool]) -> None:
    """Check where a node's inputs come from, and record whether its outputs depend on the image's values."""
    unknown = [name for name in node.inputs if name and name not in depends_on_image]
    if unknown:
        raise ValueError(f"its {node.operator} takes {unknown[0]!r:.60}, which no earlier node makes")
    from_image = [depends_on_image.get(name, False) for name in node.inputs]
    if any(from_image[OPERATORS[node.operator].data_inputs :]):
        raise ValueError(f"its {node.operator} takes a shape, an index or a size from the image's values")
    for name in node.outputs:
        if not name or name in depends_on_image:
            raise ValueError(f"its {node.operator} should give each output a name of its own")
        depends_on_image[name] = any(from_image) and node.operator != "Shape"


def _is_allowed(value: object, allowed: type | tuple[object, ...]) -> bool:
    if isinstance(allowed, tuple):
        return any(type(value) is type(choice) and value == choice for choice in allowed)
    return type(value) is allowed


def _attribute_value(attribute: onnx.AttributeProto) -> Any:
    _require_allowed_fields(attribute)
    match attribute.type:
        case onnx.AttributeProto.FLOAT:
            return attribute.f
        case onnx.AttributeProto.INT:
            return attribute.i
        case onnx.AttributeProto.INTS:
            return list(attribute.ints)
        case onnx.AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case onnx.AttributeProto.TENSOR:
            return _array(attribute.t)
    return None


def _array(tensor: onnx.TensorProto) -> NDArray[Any]:
    _require_allowed_fields(tensor)
    if tensor.data_location != onnx.TensorProto.DEFAULT:
        raise ValueError(f"its tensor {tensor.name!r:.60} is in another file. {_HINTS['external_data']}")
    if tensor.data_type not in _TYPES:
        raise ValueError(f"its tensor {tensor.name!r:.60} should be one of {', '.join(_TYPES.values())}")
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except ValueError:
        raise ValueError(f"its tensor {tensor.name!r:.60} does not hold as many numbers as its shape says") from None
    if array.dtype == np.bool_:  # A file can hold any byte for true, and a kernel may count on 1.
        return np.asarray(array.view(np.uint8) != 0)
    return array


def _require_allowed_fields(message: Any) -> None:
    for filled, _ in message.ListFields():
        if filled.name not in _FIELDS[type(message)].split():
            hint = f". {_HINTS[filled.name]}" if filled.name in _HINTS else ""
            where = type(message).__name__
            raise ValueError(f"it has {filled.name!r} in a {where}, which dopafed does not allow{hint}")
