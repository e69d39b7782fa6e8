"""The only place where a backbone's steps reach onnxruntime, and the settings under which they run.

onnxruntime gets a graph that is written here from steps that passed their checks. It runs them as they are, in their
order and on the processor, since the limits on memory and the measurements of time hold only for those kernels.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray

OPSET = 20
"""Every step is written in this opset, which is also the one that torch exports to."""
_IR_VERSION = 10


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a known type and shape."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    array: NDArray[Any] | None
    """Its numbers, unless they depend on the image."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def info(self) -> onnx.ValueInfoProto:
        """Its name, type and shape, in ONNX's form."""
        element = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        return onnx.helper.make_tensor_value_info(self.name, element, self.shape)

    @property
    def tensor(self) -> onnx.TensorProto:
        """Its name and numbers, in ONNX's form."""
        assert self.array is not None
        return onnx.numpy_helper.from_array(self.array, self.name)


@dataclass(frozen=True)
class Step:
    """An operator with its inputs and results. An optional input that is left out is None."""

    operator: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]

    @property
    def given(self) -> list[Value]:
        """The inputs that are not left out."""
        return [value for value in self.inputs if value]

    @property
    def depends_on_image(self) -> bool:
        return any(value.array is None for value in self.given)


def constants_of(steps: Sequence[Step]) -> dict[str, Value]:
    """Return the inputs of the steps that do not depend on the image, by name."""
    return {value.name: value for step in steps for value in step.given if value.array is not None}


def node_proto(
    operator: str, inputs: Sequence[Value | None], outputs: list[str], attributes: dict[str, Any]
) -> onnx.NodeProto:
    """Return one node in ONNX's form."""
    node = onnx.helper.make_node(operator, [value.name if value else "" for value in inputs], outputs)
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(value)
        # The type of an empty list cannot be told from its members.
        kind = onnx.AttributeProto.INTS if isinstance(value, list) else None
        node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    return node


class Session:
    """Some steps, loaded into onnxruntime. A run starts from nothing but its inputs and the steps' constants."""

    def __init__(self, inputs: list[Value], steps: list[Step], outputs: list[Value], threads: int = 1) -> None:
        self._inputs = inputs
        self._outputs = outputs
        model = onnx.helper.make_model(
            onnx.helper.make_graph([], "backbone", [one.info for one in inputs], [one.info for one in outputs]),
            opset_imports=[onnx.helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
        )
        model.graph.initializer.extend(value.tensor for value in constants_of(steps).values())
        for step in steps:
            names = [result.name for result in step.outputs]
            model.graph.node.append(node_proto(step.operator, step.inputs, names, step.attributes))
        # dopafed_common has set ORT_DISABLE_TELEMETRY, but a notebook may have imported onnxruntime before that.
        onnxruntime.disable_telemetry_events()
        with _flushing_subnormals():
            self._session = onnxruntime.InferenceSession(
                model.SerializeToString(), _options(threads), ["CPUExecutionProvider"], enable_fallback=False
            )

    def run(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Return the outputs, given an array for each input."""
        feed = {value.name: array for value, array in zip(self._inputs, arrays, strict=True)}
        with _flushing_subnormals():
            results = self._session.run(None, feed)
        if [result.shape for result in results] != [value.shape for value in self._outputs]:
            raise ValueError("onnxruntime and ONNX's shape inference disagree on the shape of a result")
        return list(results)


def _options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    # An optimisation would bring in kernels that are not on the list.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # With these, the steps run in the order of the graph, and each result is freed after its last use.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_reuse = False
    options.enable_mem_pattern = False
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Between runs, the cores are torch's.
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.log_severity_level = 4  # Errors are raised, and need not be printed too.
    return options


@contextmanager
def _flushing_subnormals() -> Iterator[None]:
    """Treat subnormal numbers as zero on this thread, and then put its setting back.

    `session.set_denormal_as_zero` covers onnxruntime's own threads. Of the threads that call it, it sets only the one
    that makes the process's first session, and for good.
    """
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
