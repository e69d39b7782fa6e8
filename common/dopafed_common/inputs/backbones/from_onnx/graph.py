"""Reading an ONNX file as data, and refusing whatever is not on the list of what is allowed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.from_onnx.operators import OPERATORS, OPSETS, TYPES

_MAX_STEPS = 50_000
_STANDARD = ("", "ai.onnx")
_NOTES = "doc_string metadata_props name"
# The parts of each message that may be filled in. Functions, subgraphs and external data are not among them.
_PARTS = {
    onnx.ModelProto: f"{_NOTES} domain graph ir_version model_version opset_import producer_name producer_version",
    onnx.GraphProto: f"{_NOTES} initializer input node output value_info",
    onnx.NodeProto: f"{_NOTES} attribute domain input op_type output",
    onnx.AttributeProto: f"{_NOTES} f i ints s t type",
    onnx.TensorProto: f"{_NOTES} data_location data_type dims double_data float_data int32_data int64_data raw_data",
}
_HINTS = {"external_data": "Save it as one file, with external_data=False", "functions": "Inline them"}


@dataclass(frozen=True)
class Step:
    operator: str
    inputs: list[str]
    """An optional one that is left out has an empty name."""
    outputs: list[str]
    attributes: dict[str, Any]
    follows_the_image: bool


@dataclass(frozen=True)
class Graph:
    input: str
    input_shape: list[int | None]
    """None stands for any length."""
    output: str
    constants: dict[str, NDArray[Any]]
    steps: list[Step]
    """Each needs only the results of earlier ones."""


def read_graph(path: Path, name: str) -> Graph:
    try:
        # `onnx.load` would follow the paths of external data.
        return _checked(onnx.ModelProto.FromString(path.read_bytes()))
    except DecodeError:
        raise UserError(f"{name} cannot serve as a backbone: {path.name} is not an ONNX file.") from None
    except ValueError as error:
        raise UserError(f"{name} cannot serve as a backbone: {error}. See docs/backbones.md.") from None


def _checked(model: onnx.ModelProto) -> Graph:
    graph = _of_allowed_parts(_of_allowed_parts(model).graph)
    opsets = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
    if len(opsets) != 1 or opsets[0] not in OPSETS:
        raise ValueError(f"it should be exported for an opset from {OPSETS[0]} to {OPSETS[-1]}")
    if len(graph.node) > _MAX_STEPS:
        raise ValueError(f"it has more than {_MAX_STEPS:,} nodes")
    constants = {tensor.name: _array(tensor) for tensor in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in constants]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise ValueError(f"it should have one input and one output, and has {len(inputs)} and {len(graph.output)}")
    taken = inputs[0].type.tensor_type
    if taken.elem_type != onnx.TensorProto.FLOAT or len(taken.shape.dim) != 4:
        raise ValueError("its input should be float32, with the shape 1 × 3 × size × size")

    # For each value so far, whether it depends on the image.
    known = dict.fromkeys(constants, False) | {inputs[0].name: True}
    if "" in known:
        raise ValueError("its input and its tensors should have names")
    steps = [_step(node, known) for node in graph.node]
    if not known.get(graph.output[0].name):
        raise ValueError("its output does not depend on the image")
    shape = [dimension.dim_value or None for dimension in taken.shape.dim]
    return Graph(inputs[0].name, shape, graph.output[0].name, constants, steps)


def _step(node: onnx.NodeProto, known: dict[str, bool]) -> Step:
    """Its results are added to `known`."""
    kind, inputs, outputs = node.op_type, list(node.input), list(node.output)
    if node.domain not in _STANDARD or kind not in OPERATORS:
        named = kind if node.domain in _STANDARD else f"{node.domain!s}.{kind!s}"
        raise ValueError(f"its operator {named!r:.60} is not one that dopafed allows")
    operator, attributes = OPERATORS[kind], {}
    for attribute in _of_allowed_parts(node).attribute:
        allowed, value = operator.attributes.get(attribute.name, ()), _value(attribute)
        if not (type(value) is allowed or (isinstance(allowed, tuple) and _is_among(value, allowed))):
            raise ValueError(f"its {kind} has {attribute.name!r:.60} = {value!r:.60}, which dopafed does not allow")
        attributes[attribute.name] = value
    if operator.has_many_results:
        attributes["num_outputs"] = len(outputs)
    elif len(outputs) != 1:
        raise ValueError(f"its {kind} should have one output")

    unknown = [name for name in inputs if name and name not in known]
    if unknown:
        raise ValueError(f"its {kind} takes {unknown[0]!r:.60}, which no earlier node makes")
    if any(known.get(name) for name in inputs[operator.data :]):
        raise ValueError(f"its {kind} takes a shape, an index or a size from the image's values")
    follows_the_image = operator.reads_values and any(known.get(name) for name in inputs)
    for name in outputs:
        if not name or name in known:
            raise ValueError(f"its {kind} should give each output a name of its own")
        known[name] = follows_the_image
    return Step(kind, inputs, outputs, attributes, follows_the_image)


def _is_among(value: object, allowed: tuple[object, ...]) -> bool:
    return any(type(value) is type(one) and value == one for one in allowed)


def _value(attribute: onnx.AttributeProto) -> Any:
    match _of_allowed_parts(attribute).type:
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
    if _of_allowed_parts(tensor).data_location != onnx.TensorProto.DEFAULT:
        raise ValueError(f"its tensor {tensor.name!r:.60} is in another file. {_HINTS['external_data']}")
    if tensor.data_type not in TYPES:
        raise ValueError(f"its tensor {tensor.name!r:.60} should be one of {', '.join(TYPES.values())}")
    try:
        return onnx.numpy_helper.to_array(tensor)
    except ValueError:
        raise ValueError(f"its tensor {tensor.name!r:.60} does not hold as many numbers as its shape says") from None


def _of_allowed_parts(message: Any) -> Any:
    for part, _ in message.ListFields():
        if part.name not in _PARTS[type(message)].split():
            hint = f". {_HINTS[part.name]}" if part.name in _HINTS else ""
            raise ValueError(f"it has {part.name!r} in a {type(message).__name__}, which dopafed does not allow{hint}")
    return message
