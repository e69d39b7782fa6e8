"""The closed table of ONNX operators that a graph may use, with the attributes that each may be given.

A new row must be deterministic, and the shape of its result must follow from the shapes of its `data` and the values of
its other inputs. That is why NonZero, TopK, Dropout, If and Loop are absent.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

OPSETS = range(13, 24)
TYPES = {1: "float32", 6: "int32", 7: "int64", 9: "bool", 11: "float64"}
"""By ONNX's number."""
_ALL = 2**31


@dataclass(frozen=True)
class Operator:
    data: int
    """How many of its first inputs may depend on the image. The others must not, and become Python values."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """For each, its type or a tuple of its allowed values. A list holds integers."""
    has_many_results: bool = False
    reads_values: bool = True
    """If not, it reads only a shape, and its result is a constant."""


def _all(operator: Operator, names: str) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), operator)


_FLAG, _AXIS, _AXES = (0, 1), {"axis": int}, {"axes": list}
_WINDOW = {
    "auto_pad": ("NOTSET", "SAME_UPPER", "VALID"),
    "dilations": list,
    "kernel_shape": list,
    "pads": list,
    "strides": list,
}
_REDUCTION = Operator(1, _AXES | {"keepdims": _FLAG, "noop_with_empty_axes": (0,)})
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

OPERATORS = {
    **_all(Operator(1), "Abs Erf Exp Floor HardSwish Identity IsNaN Log Neg Not Reciprocal Relu Sigmoid Softplus"),
    **_all(Operator(1), "Sqrt Tanh Expand GlobalAveragePool GlobalMaxPool"),
    **_all(Operator(2), "Add And Div Equal Greater GreaterOrEqual Less MatMul Max Min Mul Pow Sub"),
    **_all(Operator(3), "Clip Where"),
    **_all(Operator(1, _AXIS), "Flatten Gather Softmax"),
    **_all(Operator(1), "Slice Squeeze Tile Unsqueeze"),
    **_all(_REDUCTION, "ReduceL2 ReduceMax ReduceMean ReduceSum"),
    "AveragePool": Operator(1, _WINDOW | {"ceil_mode": _FLAG, "count_include_pad": _FLAG}),
    "BatchNormalization": Operator(5, {"epsilon": float, "momentum": float, "training_mode": (0,)}),
    "Cast": Operator(1, {"to": tuple(TYPES), "saturate": _FLAG}),
    "Concat": Operator(_ALL, _AXIS),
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
    "Shape": Operator(1, {"start": int, "end": int}, reads_values=False),
    "Split": Operator(1, _AXIS | {"num_outputs": int}, has_many_results=True),
    "Transpose": Operator(1, {"perm": list}),
}
