"""What each of the `operators` computes. A function takes ONNX's inputs in order, and its attributes by name."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dopafed_common.inputs.backbones.from_onnx.operators import TYPES

Integers = list[int]
_MAX_SLICES = 8
_MAX_UNEVEN_PADDING = 16


def _divide(first: Tensor, second: Tensor) -> Tensor:
    return torch.div(first, _divisor(second), rounding_mode=None if first.is_floating_point() else "trunc")


def _remainder(first: Tensor, second: Tensor, **_: Any) -> Tensor:
    if first.is_floating_point():  # ONNX does not allow it, and it would be slow on large numbers.
        raise ValueError("it should be of integers")
    return torch.remainder(first, _divisor(second))


def _divisor(values: Tensor) -> Tensor:
    """To divide the least integer by −1 would end the process. Integers never depend on the image."""
    if values.dtype in (torch.int32, torch.int64) and not values.is_meta and (values < 1).any():
        raise ValueError("an integer divisor should be above zero")
    return values


# torch's own sqrt, exp, log, erf and tanh are up to 180 times slower on some numbers, and a graph could give them those
# for one patient's image alone. These take about the same time on any number.


def _sqrt(values: Tensor) -> Tensor:
    return torch.pow(values, torch.full_like(values, 0.5))


def _exp(values: Tensor) -> Tensor:
    return torch.pow(torch.full_like(values, math.e), values)


def _log(values: Tensor) -> Tensor:
    ordinary = torch.log(values.nan_to_num(1.0).clamp(1e-37, 1e37))
    outside = torch.where(values == 0, -math.inf, torch.where(values == math.inf, math.inf, math.nan))
    return torch.where((values > 0) & (values < math.inf), ordinary, outside)


def _saturating(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a function that is zero at zero, and flat beyond ±20."""
    return lambda values: function(torch.where(values.abs() < 1e-12, 0, values.clamp(-20, 20)))


def _clip(values: Tensor, least: Tensor | None = None, most: Tensor | None = None) -> Tensor:
    values = values if least is None else torch.maximum(values, least)
    return values if most is None else torch.minimum(values, most)


def _gemm(
    first: Tensor, second: Tensor, addend: Tensor | None = None, alpha: float = 1, beta: float = 1, **flags: int
) -> Tensor:
    product = alpha * ((first.T if flags.get("transA") else first) @ (second.T if flags.get("transB") else second))
    return product if addend is None else product + beta * addend


def _pad(values: Tensor, pads: Integers, value: Any = None, axes: Integers | None = None, **_: Any) -> Tensor:
    axes, amounts = list(range(values.dim())) if axes is None else axes, [(0, 0)] * values.dim()
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        amounts[axis] = before, after
    flat = [amount for pair in reversed(amounts) for amount in pair]
    return functional.pad(values, flat, value=np.asarray(value or 0).item())


def _window(maps: Tensor, given: dict[str, Any], filling: float | None) -> tuple[Tensor, Integers, Integers, Integers]:
    """The maps, strides, padding and dilations. torch pads both sides alike, so other padding is done here."""
    pads, strides, dilations = given.get("pads", [0] * 4), given.get("strides", [1, 1]), given.get("dilations", [1, 1])
    if given.get("auto_pad") == "SAME_UPPER":
        sides = zip(maps.shape[2:], given["kernel_shape"], strides, dilations, strict=True)
        totals = [max((kernel - 1) * gap - (length - 1) % stride, 0) for length, kernel, stride, gap in sides]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    if maps.dim() != 4 or len(pads) != 4:
        raise ValueError("only windows of two dimensions are allowed")
    if pads[:2] != pads[2:]:
        if filling is None or given.get("ceil_mode"):
            raise ValueError("its padding should be the same on both sides")
        if max(pads) > _MAX_UNEVEN_PADDING:  # The padded maps are no result, so the rehearsal does not count them.
            raise ValueError(f"padding that differs between the sides should be at most {_MAX_UNEVEN_PADDING}")
        maps, pads = _pad(maps, pads, filling, [2, 3]), [0] * 4
    return maps, strides, pads[:2], dilations


def _convolve(maps: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **given: Any) -> Tensor:
    maps, strides, padding, dilations = _window(maps, given | {"kernel_shape": weight.shape[2:]}, 0)
    return functional.conv2d(maps, weight, bias, strides, padding, dilations, group)


def _max_pool(maps: Tensor, **given: Any) -> Tensor:
    maps, strides, padding, dilations = _window(maps, given, -math.inf)
    return functional.max_pool2d(maps, given["kernel_shape"], strides, padding, dilations, bool(given.get("ceil_mode")))


def _average_pool(maps: Tensor, count_include_pad: int = 0, **given: Any) -> Tensor:
    maps, strides, padding, dilations = _window(maps, given, 0 if count_include_pad else None)
    if dilations != [1, 1]:
        raise ValueError("it should have no dilation")
    rounds_up = bool(given.get("ceil_mode"))
    return functional.avg_pool2d(maps, given["kernel_shape"], strides, padding, rounds_up, bool(count_include_pad))


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 2))


def _batch_norm(
    maps: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    factor = scale / _sqrt(variance + epsilon)
    return maps * _by_channel(factor, maps) + _by_channel(shift - mean * factor, maps)


def _instance_norm(maps: Tensor, scale: Tensor, shift: Tensor, epsilon: float = 1e-5) -> Tensor:
    return _layer_norm(maps, _by_channel(scale, maps), _by_channel(shift, maps), 2, epsilon)


def _layer_norm(
    values: Tensor, scale: Tensor, shift: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    scaled = functional.layer_norm(values, values.shape[axis:], eps=epsilon) * scale
    return scaled if shift is None else scaled + shift


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(values: Tensor, axes: Integers | None = None, keepdims: int = 1, **_: Any) -> Tensor:
        return reduce(values, dim=tuple(axes or range(values.dim())), keepdim=bool(keepdims))

    return reduced


def _reshape(values: Tensor, shape: Integers, allowzero: int = 0) -> Tensor:
    return values.reshape([size if size or allowzero else values.shape[axis] for axis, size in enumerate(shape)])


def _unsqueeze(values: Tensor, axes: Integers) -> Tensor:
    for axis in sorted(axis % (values.dim() + len(axes)) for axis in axes):
        values = values.unsqueeze(axis)
    return values


def _split(values: Tensor, sizes: Integers | None = None, axis: int = 0, *, num_outputs: int) -> Sequence[Tensor]:
    return values.chunk(num_outputs, axis) if sizes is None else values.split(sizes, axis)


def _slice(
    values: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(ends), strict=True):
        axis, places = axis % values.dim(), range(values.shape[axis])[start:end:step]
        if step < 0:
            last = values.shape[axis] - 1
            values, places = values.flip(axis), range(last - places.start, last - places.stop, -step)
        values = values[(*[slice(None)] * axis, slice(places.start, places.stop, places.step))]
    return values


def _gather(values: Tensor, indices: Any, axis: int = 0) -> Tensor:
    axis, places, length = axis % values.dim(), np.asarray(indices, np.int64), values.shape[axis]
    if ((places < -length) | (places >= length)).any():
        raise ValueError("an index is out of range")
    flat = places.reshape(-1) % length
    runs = np.split(flat, np.flatnonzero(np.diff(flat) != 1) + 1)
    if flat.size and len(runs) <= _MAX_SLICES:  # torch can export slices inside a loop, but not a new tensor.
        taken = torch.cat([values.narrow(axis, int(run[0]), len(run)) for run in runs], axis)
    else:
        taken = values.index_select(axis, torch.tensor(flat, device=values.device))
    return taken.reshape([*values.shape[:axis], *places.shape, *values.shape[axis + 1 :]])


def _resize(maps: Tensor, region: Any = None, scales: Any = None, sizes: Any = None, **given: Any) -> Tensor:
    if scales or not sizes or sizes[:2] != list(maps.shape[:2]) or min(sizes[2:]) < 2 or "mode" not in given:
        raise ValueError("it should be linear or cubic, and give sizes above 1 for the rows and columns")
    return functional.interpolate(maps, sizes[2:], mode=f"bi{given['mode']}")


def _constant(**given: Any) -> Tensor:
    (value,) = given.values()
    return torch.tensor(value, dtype=torch.int64 if isinstance(value, list) else None)


def _filled(shape: Integers, value: Any = None) -> Tensor:
    return torch.tensor(0.0 if value is None else value).reshape(()).expand(shape).contiguous()


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda values, to, **_: values.to(getattr(torch, TYPES[to])),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Conv": _convolve,
    "Div": _divide,
    "Equal": torch.eq,
    "Erf": _saturating(torch.erf),
    "Exp": _exp,
    "Expand": lambda values, shape: values.expand(np.broadcast_shapes(tuple(values.shape), tuple(shape))),
    "Flatten": lambda values, axis=1: values.reshape(math.prod(values.shape[:axis]), -1),
    "Floor": torch.floor,
    "Gather": _gather,
    "Gelu": functional.gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda maps: maps.mean(dim=tuple(range(2, maps.dim())), keepdim=True),
    "GlobalMaxPool": lambda maps: maps.amax(dim=tuple(range(2, maps.dim())), keepdim=True),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda values, alpha=0.2, beta=0.5: (alpha * values + beta).clamp(0, 1),
    "HardSwish": lambda values: functional.hardswish(values),
    "Identity": lambda values: values,
    "InstanceNormalization": _instance_norm,
    "IsNaN": torch.isnan,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda values, alpha=0.01: functional.leaky_relu(values, alpha),
    "Less": torch.lt,
    "Log": _log,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "MaxPool": _max_pool,
    "Min": torch.minimum,
    "Mod": _remainder,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Pad": _pad,
    "Pow": lambda base, exponent: torch.pow(base, exponent).to(base.dtype),
    "Range": lambda start, limit, delta: torch.arange(start, limit, delta),
    "Reciprocal": torch.reciprocal,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda values, start=0, end=None: torch.tensor(values.shape[start:end], dtype=torch.int64),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda values, axis=-1: values.softmax(axis),
    "Softplus": lambda values: functional.softplus(values),
    "Split": _split,
    "Sqrt": _sqrt,
    "Squeeze": lambda values, axes=None: values.squeeze() if axes is None else values.squeeze(tuple(axes)),
    "Sub": torch.sub,
    "Tanh": _saturating(torch.tanh),
    "Tile": lambda values, repeats: values.repeat(repeats),
    "Transpose": lambda values, perm=None: values.permute(perm or list(reversed(range(values.dim())))),
    "Unsqueeze": _unsqueeze,
    "Where": lambda condition, first, second: torch.where(condition, first, second),
}
