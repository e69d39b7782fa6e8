"""Time each ONNX operator that a backbone may apply to an image, on numbers of many kinds.

    python bench/operators.py [--repeats 15]

A graph that is quick on blanks and slow on a patient's image would make an approval overrun its window. For each use of
an operator, this prints the longest time over the shortest: for onnxruntime's own kernel with its default handling of
subnormal numbers, and for what dopafed runs. Run it on a new processor, or after a new release of onnxruntime.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from dopafed_common.inputs.backbones.onnx_graph import OPERATORS, read_graph
from dopafed_common.inputs.backbones.onnx_plan import plan_of
from dopafed_common.inputs.backbones.onnx_runtime import Session

SHAPE = (1, 16, 64, 64)
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "other": RANDOM.normal(size=SHAPE).astype(np.float32),
    "kernel": RANDOM.normal(size=(16, 16, 3, 3)).astype(np.float32),
    "channels": np.ones(16, np.float32),
    "row": np.ones(64, np.float32),
    **{name: np.float32(value) for name, value in {"third": 1 / 3, "two": 2, "three": 3}.items()},
    **{"first": [0], "second": [1], "last": [-1], "pads": [0, 0, 1, 1] * 2, "twice": [2, 1, 1, 1]},
    "sizes": [1, 16, 90, 90],
    "column": [-1, 1],
}
_OF_ONE = """
    Abs Erf Exp Flatten Floor Gelu GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity IsNaN LeakyRelu Log
    Neg Reciprocal ReduceL2 ReduceMax ReduceMean ReduceSum Relu Sigmoid Softmax Softplus Sqrt Squeeze Tanh Transpose
"""
_OF_TWO = "Add Div Equal Greater GreaterOrEqual Less MatMul Max Min Mul Sub"
GRAPHS = [
    *(f"y = {name}(x)" for name in _OF_ONE.split()),
    *(f"y = {name}(other, x)" for name in _OF_TWO.split()),
    *(f"y = {name}(x, {axis})" for name in ("ReduceL2", "ReduceMax") for axis in ("second", "last")),
    *(f"y = Pow(x, {exponent})" for exponent in ("two", "three", "third", "other")),
    # Some kernels take another path if the last axis has length 1, or if one input is a single number.
    *(f"c = Reshape(x, column) y = {name}(c, two)" for name in f"{_OF_TWO} Pow".split() if name != "MatMul"),
    *(f"c = Reshape(x, column) y = {name}(c)" for name in _OF_ONE.split() if not name.startswith("Global")),
    *(f'y = Resize <mode = "{mode}"> (x, , , sizes)' for mode in ("linear", "cubic")),
    *(
        f"y = {name} <kernel_shape = {window}> (x)"
        for name in ("AveragePool", "MaxPool")
        for window in ("[3, 3]", "[3, 3], strides = [3, 3], ceil_mode = 1", "[40, 2]", "[3, 3], dilations = [2, 2]")
    ),
    "b = Less(x, third) y = Where(b, x, other)",
    "b = Less(x, third) n = Not(b) c = Less(x, other) y = And(n, c)",
    "b = Cast <to = 9> (x) y = Cast <to = 1> (b)",
    "f = Flatten <axis = 3> (x) y = Gemm <transA = 1> (f, f)",
    "a, b = Split <axis = 1, num_outputs = 2> (x) y = Concat <axis = 2> (a, b)",
    'y = Gelu <approximate = "tanh"> (x)',
    "y = BatchNormalization(x, channels, channels, channels, channels)",
    "y = InstanceNormalization(x, channels, channels)",
    "y = LayerNormalization(x, row)",
    "y = Clip(x, third, two)",
    "y = Conv(x, kernel)",
    "y = Expand(x, twice)",
    "y = Gather <axis = 3> (x, pads)",
    "y = Pad(x, pads)",
    "y = Reshape(x, last)",
    "y = Slice(x, first, last, last)",
    "y = Tile(x, twice)",
    "y = Unsqueeze(x, first)",
]
NEVER_ON_AN_IMAGE = {"Constant", "ConstantOfShape", "Mod", "Range", "Shape"}


def inputs_of_many_kinds() -> dict[str, NDArray[np.float32]]:
    normal = RANDOM.normal(size=SHAPE)
    kinds = {
        "zeros": 0 * normal,
        "ordinary": normal,
        "sorted": np.sort(normal, axis=None).reshape(SHAPE),
        "positive": np.abs(normal),
        "negative": -np.abs(normal),
        "near -95": normal - 95,  # Their exponentials are subnormal.
        "tiny": 1e-30 * normal,
        "subnormal": 1e-40 * normal,
        "huge": 1e30 * normal,
        "infinite": np.inf * normal,
        "NaN": np.nan * normal,
    }
    kinds["mixed"] = np.choose(RANDOM.integers(len(kinds), size=SHAPE), list(kinds.values()))
    return {name: values.astype(np.float32) for name, values in kinds.items()}


def model_of(nodes: str) -> onnx.ModelProto:
    heading = f'<ir_version: 10, opset_import: ["" : 20]> timed (float{list(SHAPE)} x) => (y)'
    model = onnx.parser.parse_model(f"{heading} {{ {nodes} }}")
    for name in {name for node in model.graph.node for name in node.input} & CONSTANTS.keys():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(CONSTANTS[name]), name))
    return model


def spread(run: Callable[[Any], object], inputs: dict[str, NDArray[np.float32]], repeats: int) -> str:
    """Return the longest time over the shortest, and the kind of number that took longest."""
    seconds = dict.fromkeys(inputs, np.inf)
    for _ in range(repeats):
        for name, values in inputs.items():
            run(values)  # This brings the numbers into the processor's cache.
            start = time.thread_time()
            run(values)
            seconds[name] = min(seconds[name], time.thread_time() - start)
    slowest = max(seconds, key=seconds.__getitem__)
    return f"{seconds[slowest] / min(seconds.values()):.1f} ({slowest})"


def row(nodes: str, path: Path, inputs: dict[str, NDArray[np.float32]], repeats: int) -> str:
    import onnxruntime  # Its telemetry is off once dopafed_common has been imported.

    path.write_bytes(model_of(nodes).SerializeToString())
    try:
        plan = plan_of(read_graph(path, "It"), SHAPE)
        session = Session([plan.image], plan.steps, [plan.output])
        ours = spread(lambda values: session.run([values]), inputs, repeats)
    except ValueError:
        ours = "refused"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    plain = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return f"| `{nodes}` | {spread(lambda values: plain.run(None, {'x': values}), inputs, repeats)} | {ours} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=15)
    repeats = parser.parse_args().repeats
    timed = {node.op_type for nodes in GRAPHS for node in model_of(nodes).graph.node}
    untimed = OPERATORS.keys() - timed - NEVER_ON_AN_IMAGE
    assert not untimed, f"Add a graph for {untimed}."
    inputs = inputs_of_many_kinds()
    print("| Graph | onnxruntime's kernel | As dopafed runs it |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for nodes in GRAPHS:
            print(row(nodes, Path(folder) / "model.onnx", inputs, repeats), flush=True)


if __name__ == "__main__":
    main()
