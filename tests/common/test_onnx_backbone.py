"""A consortium's own network: that its plan computes what its file says, and all that a graph may not do."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from dopafed_common.errors import UserError
from dopafed_common.inference.export import export
from dopafed_common.inputs.backbones.embedding import Backbone
from dopafed_common.inputs.backbones.files import find_backbone, keep_backbone, kept_backbones, pinned_backbone
from dopafed_common.inputs.backbones.onnx_graph import OPERATORS, read_graph
from dopafed_common.inputs.backbones.onnx_plan import plan_of
from dopafed_common.inputs.backbones.onnx_runtime import Session
from dopafed_common.inputs.embedder import Embedder
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.folder import MODEL
from dopafed_common.study.describe import facts

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "kernel": (4, 3, 3, 3),
    "grouped": (6, 1, 2, 2),
    "four": (4,),
    "three": (3,),
    "eight": (8,),
    "wide": (5, 192),
}
CONSTANTS = {name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in WEIGHTS.items()} | {
    "positive": np.float32([0.5, 1, 2]),
    "half": np.array(0.5, np.float32),
    **{f"i{number}": np.array(number) for number in (0, 1, 2, 8)},
    **{
        "v" + "_".join(map(str, values)).replace("-", "m"): np.array(values)
        for values in ([0], [1], [2], [-1], [-2], [-99], [99], [0, -1], [3, 5], [1, -2], [2, 1, 1, 1], [1, 3, 5, 11])
    },
    "pads": np.array([0, 0, 1, 2, 0, 1, 3, 0]),
}
SOUND = "c = Conv <strides = [2, 2]> (x, kernel, four) y = Relu(c)"
GRAPHS = [
    *(
        f"y = {name}(x)"
        for name in ("Abs", "Erf", "Exp", "Floor", "HardSwish", "Identity", "Neg", "Reciprocal", "Relu")
    ),
    *(f"y = {name}(x)" for name in ("Sigmoid", "Softplus", "Tanh", "Gelu", "HardSigmoid", "LeakyRelu", "Softmax")),
    *(f"y = {name}(x)" for name in ("GlobalAveragePool", "GlobalMaxPool", "Transpose", "Squeeze", "ReduceMean")),
    *(f"y = {name}(x, eight)" for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "MatMul")),
    *(f"y = {name} <keepdims = 0> (x, v1_m2)" for name in ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum")),
    *(f"b = {name}(x, half) y = Where(b, x, eight)" for name in ("Greater", "GreaterOrEqual", "Less", "Equal")),
    "r = Sqrt(x) n = IsNaN(r) b = Not(n) g = Less(x, half) a = And(b, g) y = Cast <to = 1> (a)",
    "p = Pow(x, i2) y = Log(p)",
    "e = Constant <value = float[1, 1, 1, 1, 1] {3}> () y = Pow(x, e)",
    "a = Abs(x) y = Pow(a, half)",
    "b = Less(eight, half) y = Where(b, x, half)",
    "y = Clip(x, , half)",
    "y = Clip(x, half)",
    'y = Gelu <approximate = "tanh"> (x)',
    "y = HardSigmoid <alpha = 0.4, beta = 0.3> (x)",
    "y = Softmax <axis = 1> (x)",
    "y = Conv <pads = [1, 2, 1, 2], strides = [2, 1], dilations = [1, 2]> (x, kernel, four)",
    "y = Conv <pads = [0, 0, 1, 2], group = 3> (x, grouped)",
    'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 3]> (x, kernel)',
    'y = Conv <auto_pad = "VALID"> (x, kernel)',
    "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)",
    "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (x)",
    "y = MaxPool <kernel_shape = [3, 2], pads = [0, 0, 1, 1]> (x)",
    "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)",
    "y = AveragePool <kernel_shape = [2, 2], pads = [0, 1, 1, 0], count_include_pad = 1> (x)",
    "y = BatchNormalization <epsilon = 0.1> (x, three, positive, three, positive)",
    "y = InstanceNormalization <epsilon = 0.1> (x, three, positive)",
    "y = LayerNormalization <axis = 2, epsilon = 0.1> (x, eight, eight)",
    "f = Flatten(x) y = Gemm <transB = 1, alpha = 2.0, beta = 3.0> (f, wide, half)",
    "f = Flatten <axis = -1> (x) y = Gemm <transA = 1> (f, f)",
    "y = Reshape(x, v0_m1)",
    "y = Transpose <perm = [0, 2, 3, 1]> (x)",
    "u = Unsqueeze(x, v1_m2) y = Squeeze(u, v0)",
    "a, b = Split <axis = 2> (x, v3_5) y = Concat <axis = -2> (b, a)",
    "a, b, y = Split <axis = -1, num_outputs = 3> (x)",
    "y = Slice(x, v1, v99, vm1, v2)",
    "y = Slice(x, vm2, vm99, v2, vm2)",
    f"e = Constant <value_ints = [{2**63 - 1}]> () y = Slice(x, v1, e, v2)",
    "e = Slice(v0, v0, v0) y = Squeeze(x, e)",
    "y = Slice(x, vm99, vm99, v2, vm1)",
    "y = Gather <axis = 2> (x, v1_m2)",
    "n = Constant <value_ints = [7, 6, 5, 4, 3, 2, 1, 0, -1, 0]> () y = Gather <axis = 3> (x, n)",
    "y = Gather <axis = -3> (x, i1)",
    "y = Tile(x, v2_1_1_1)",
    "y = Expand(x, v2_1_1_1)",
    "y = Pad(x, pads, half)",
    'y = Resize <mode = "cubic"> (x, , , v1_3_5_11)',
    'y = Resize <mode = "linear"> (x, , , v1_3_5_11)',
    "s = Shape <start = 2> (x) c = ConstantOfShape <value = float[1] {2}> (s) y = Mul(x, c)",
    "r = Range(i0, i8, i1) m = Mod(r, i2) n = Neg(r) d = Div(n, i2) s = Add(m, d) y = Gather <axis = 3> (x, s)",
    "k = Constant <value_ints = [3, -1]> () h = Constant <value_float = 0.3> () r = Reshape(x, k) y = Mul(r, h)",
]


def model_of(nodes, size=8, opset=20):
    heading = f'<ir_version: 10, opset_import: ["" : {opset}]> own (float[batch, 3, {size}, {size}] x) => (y)'
    model = onnx.parser.parse_model(f"{heading} {{ {nodes} }}")
    used = {name for node in model.graph.node for name in node.input} & CONSTANTS.keys()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(CONSTANTS[name], name) for name in sorted(used))
    return model


def saved(model, folder):
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    return str(folder)


def planned(model, folder):
    """Return the graph's plan for 8 pixels, and a function that runs it."""
    saved(model, folder)
    plan = plan_of(read_graph(folder / "model.onnx", "It"), (1, 3, 8, 8))
    session = Session([plan.image], plan.steps, [plan.output])
    return plan, lambda image: session.run([image])[0]


def of_the_file(model, image):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": image})[0]


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        *((nodes, 20) for nodes in GRAPHS),
        ("y = ReduceMean <axes = [2, 3]> (x)", 13),
        ("a, y = Split <axis = 2> (x)", 13),
        # Rounding up would add a window that starts outside the image, which ONNX leaves out since opset 22.
        ("y = MaxPool <kernel_shape = [2, 2], strides = [4, 4], ceil_mode = 1> (x)", 23),
        ("y = AveragePool <kernel_shape = [2, 3], strides = [3, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)", 23),
    ],
)
def test_a_plan_computes_what_the_file_does(nodes, opset, tmp_path):
    model = model_of(nodes, opset=opset)
    plan, run = planned(model, tmp_path)
    image, other = np.random.default_rng(0).normal(0, 2, (2, 1, 3, 8, 8)).astype(np.float32)
    expected, found = of_the_file(model, image), run(image)
    assert found.shape == plan.output.shape == expected.shape
    assert np.allclose(found, expected, rtol=1e-4, atol=1e-4)
    run(other)
    assert np.array_equal(run(image), found)


@pytest.mark.parametrize("nodes", ["y = Pow(x, half)", "y = Pow(x, i2)", "b = IsNaN(x) y = Where(b, half, x)"])
def test_the_kernels_of_uneven_time_are_replaced_by_steps_that_agree_on_any_number(nodes, tmp_path):
    model = model_of(nodes)
    plan, run = planned(model, tmp_path)
    image = np.resize(np.float32([np.nan, -200, -1e-15, 0, 1e-30, 0.5, 1, 88, 1e36, np.inf]), (1, 3, 8, 8))
    assert not {"Pow", "Where"} & {step.operator for step in plan.steps}
    np.testing.assert_allclose(run(image), of_the_file(model, image), rtol=1e-5)


def test_subnormal_numbers_are_zero_in_a_graph_and_the_callers_setting_is_kept(tmp_path):
    _, run = planned(model_of("y = Mul(x, x)"), tmp_path)
    small = np.full((1, 3, 8, 8), 1e-20, np.float32)
    try:
        for is_flushing in (True, False):
            torch.set_flush_denormal(is_flushing)
            assert not run(small).view(np.int32).any()
            assert (small * small).view(np.int32).any() != is_flushing
    finally:
        torch.set_flush_denormal(False)


def test_any_byte_for_true_is_one(tmp_path):
    model = model_of("b = Less(x, half) c = Concat <axis = 0> (b, odd) y = Where(c, half, x)")
    model.graph.initializer.add(name="odd", data_type=onnx.TensorProto.BOOL, dims=[1, 3, 8, 8], raw_data=b"\xff" * 192)
    _, run = planned(model, tmp_path)
    assert run(np.ones((1, 3, 8, 8), np.float32)).mean(axis=(1, 2, 3)).tolist() == [1, 0.5]


def test_every_allowed_operator_is_tried():
    assert {node.op_type for nodes in GRAPHS for node in model_of(nodes).graph.node} == {*OPERATORS}


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        *((f"y = {name}(x)", f"'{name}' is not one") for name in ("RandomNormalLike", "Dropout", "NonZero", "Loop")),
        ("y = com.microsoft.Gelu(x)", r"'com\.microsoft\.Gelu' is not one"),
        ("y = Relu <body = inner () => (z) { z = Identity(x) }> (x)", "'g' in a AttributeProto"),
        ("y = Relu <seed = 1> (x)", "'seed' = 1"),
        ("y = BatchNormalization <training_mode = 1> (x, three, three, three, three)", "'training_mode' = 1"),
        ("y, places = MaxPool <kernel_shape = [2, 2]> (x)", "should have one output"),
        ("m = ReduceMax(x) n = Cast <to = 7> (m) y = Expand(x, n)", "Expand takes a shape, an index or a size from"),
        ("n = Cast <to = 7> (x) y = Gather(eight, n)", "Gather takes a shape, an index or a size from"),
        ("m = ReduceMax(x) y = Range(half, m, half)", "Range takes a shape, an index or a size from"),
        ("y = Relu(z) z = Relu(y)", "'z', which no earlier node makes"),
        ("y = Relu(x) y = Relu(y)", "a name of its own"),
        ("y = Shape(x)", "does not depend on the image"),
        ("h = Constant <value = float16[1] {1}> () y = Relu(x)", "should be one of float32"),
    ],
)
def test_a_graph_is_refused_when_it_is_read(nodes, words, tmp_path):
    with pytest.raises(UserError, match=words):
        find_backbone(saved(model_of(nodes), tmp_path))


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("n = Cast <to = 7> (x) d = Div(i1, n) y = Cast <to = 1> (d)", "should be float32 or bool"),
        ("b = Less(x, half) n = Where(b, i1, i0) d = Div(i1, n) y = Cast <to = 1> (d)", "should be float32 or bool"),
        ("s = Constant <value_ints = [9999999, 1, 1, 1]> () y = Expand(x, s)", "would hold more than"),
        ("s = Constant <value_ints = [99999, 99999]> () c = ConstantOfShape(s) y = Relu(x)", "would hold more than"),
        ("y = Conv <pads = [0, 0, 60000, 60000], strides = [60000, 60000]> (x, kernel)", "at most 1,024"),
        ("y = Conv <dilations = [4, 4]> (x, kernel)", "larger than its padded input"),
        ("y = Conv(x, kernel, three)", "one number for each output channel"),
        ("y = MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (x)", "no dilation"),
        (
            "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, "
            "count_include_pad = 1> (x)",
            "should not also round",
        ),
        ("y = Pow(half, x)", "one number that does not depend on the image"),
        ("y = Pow(x, i8)", "2, 3 or a fraction"),
        ("n = Neg(pads) y = Pad(x, n)", "should not be negative"),
        ('s = Constant <value = float[4] {1, 3, 2, 2}> () y = Resize <mode = "linear"> (x, , s)', "give new sizes"),
        (f"s = Constant <value_ints = [1, {2**64 // 3 + 1}, 1, 1]> () y = Tile(x, s)", "a size is beyond"),
        (
            "s = Constant <value_ints = [1500000, 1, 1, 1]> () a = Expand(x, s) b = Relu(a) y = GlobalMaxPool(b)",
            "would hold more than",
        ),
        (
            "s = Constant <value_ints = [9000, 9000]> () m = ReduceMax(x) a = Expand(m, s) b = MatMul(a, a) "
            "c = MatMul(b, b) d = MatMul(c, c) e = MatMul(d, d) f = MatMul(e, e) g = MatMul(f, f) y = MatMul(g, g)",
            "would take more than",
        ),
        (
            "s = Constant <value_ints = [600000]> () z = Expand(v0, s) a = Gather(x, z) b = Gather(x, z) y = Relu(x)",
            "more than 1,048,576 indices",
        ),
        (
            "s = Constant <value_ints = [1000000, 1, 1, 1]> () a = Expand(x, s) b = Expand(x, s) c = Expand(x, s) "
            "y = Relu(x)",
            "would hold more than",
        ),
        (f"e = Constant <value_ints = [{2**63 - 1}]> () y = Slice(x, vm1, e, v2, vm1)", "a backward slice"),
        ("e = Slice(x, v0, v0, v1) y = ReduceSum(e, v1)", "an input is empty"),
        (f"n = Constant <value_int = {-(2**63)}> () d = Div(n, vm1) y = Relu(x)", "divisor should be above zero"),
        ("y = Gather(x, v99)", "index is out of range"),
        ("y = Squeeze(x)", r"output has the shape \[3, 8, 8\]"),
    ],
)
def test_a_graph_is_refused_before_it_sees_an_image(nodes, words, tmp_path):
    with pytest.raises(UserError, match=words):
        Backbone(find_backbone(saved(model_of(nodes), tmp_path)), 8, "cpu")


def test_results_that_are_no_longer_used_do_not_count_as_held(tmp_path):
    nodes = "s = Constant <value_ints = [1000000, 1, 1, 1]> () a = Expand(x, s) b = Relu(a) c = Relu(b) y = Relu(c)"
    saved(model_of(nodes), tmp_path)
    assert len(plan_of(read_graph(tmp_path / "model.onnx", "It"), (1, 3, 8, 8)).steps) == 4


def test_a_computed_constant_keeps_no_memory_of_onnxruntimes(tmp_path):
    plan, _ = planned(model_of("c = Add(eight, eight) y = Add(x, c)"), tmp_path)
    assert plan.steps[0].inputs[1].array.flags.owndata


def test_a_remainder_of_floats_is_refused(tmp_path):
    with pytest.raises(UserError, match="it should be of integers"):
        Backbone(find_backbone(saved(model_of("m = Mod(x, half) y = Flatten(m)"), tmp_path)), 8, "cpu")


def test_no_value_of_an_image_makes_a_graph_fail(tmp_path):
    nodes = "b = Less(x, half) f = Cast <to = 1> (b) d = Div(x, f) r = Log(d) p = Pow(r, half) y = Flatten(p)"
    backbone = Backbone(find_backbone(saved(model_of(nodes), tmp_path)), 8, "cpu")
    for value in (0, 0.5, 1):
        assert backbone.embed(np.full((3, 8, 8), value, np.float32)).shape == (192,)


def test_other_parts_of_a_file_are_refused(tmp_path):
    with_functions, with_two, short = (model_of(SOUND) for _ in range(3))
    with_functions.functions.add(name="Relu")
    with_two.graph.output.add(name="c")
    short.graph.initializer[0].dims[0] = 10**12
    for model, words in (
        (with_functions, "'functions' in a ModelProto"),
        (with_two, "one input and one output"),
        (short, "does not hold as many numbers"),
        (model_of(SOUND, opset=11), "opset from 13"),
    ):
        with pytest.raises(UserError, match=words):
            find_backbone(saved(model, tmp_path))
    (tmp_path / "model.onnx").write_bytes(b"\xff" * 99)
    with pytest.raises(UserError, match="is not an ONNX file"):
        find_backbone(str(tmp_path))
    with pytest.raises(UserError, match="a backbone is a folder"):
        find_backbone(str(tmp_path / "model.onnx"))


def test_no_file_that_a_graph_names_is_opened_and_the_check_needs_no_torch(tmp_path):
    folders = [saved(model_of(SOUND), tmp_path / name) for name in ("sound", "weights", "constant")]
    inline = model_of("k = Constant <value = float[1] {1}> () y = Add(x, k)")
    inline.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(CONSTANTS["eight"], "k"))
    outside = {"save_as_external_data": True, "location": "outside.bin", "size_threshold": 0, "convert_attribute": True}
    for model, folder in zip((model_of(SOUND), inline), folders[1:], strict=True):
        onnx.save(model, f"{folder}/model.onnx", **outside)
    program = """
import sys
from dopafed_common.inputs.backbones.files import UserError, find_backbone
assert "onnx" not in sys.modules
sys.addaudithook(lambda event, details: event == "open" and "outside" in str(details[0]) and print("opened"))
for folder in sys.argv[1:]:
    try:
        find_backbone(folder)
    except UserError as error:
        print("as one file" in str(error))
assert not {"torch", "transformers", "onnxruntime"} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program, *folders], text=True).split() == ["True", "True"]


def test_a_map_gives_tokens_and_a_vector_gives_only_features(tmp_path):
    pixels = RANDOM.random((3, 8, 8), np.float32)
    files = find_backbone(saved(model_of(SOUND), tmp_path / "map"))
    features, tokens = Backbone(files, 8, "cpu").embed_with_tokens(pixels, 2)
    vector = Backbone(find_backbone(saved(model_of("y = Flatten(x)"), tmp_path / "vector")), 8, "cpu")
    scaled = (pixels.flatten() - 0.5) / 0.25
    assert (features.shape, tokens.shape) == ((8,), (4, 4))
    assert np.allclose(vector.embed(pixels), 2**0.5 * scaled / np.linalg.norm(scaled), atol=1e-6)
    with pytest.raises(RuntimeError, match="not a map"):
        vector.embed_with_tokens(pixels, 2)
    with pytest.raises(UserError, match="shape any × 3 × 8 × 8"):
        Backbone(files, 16, "cpu")
    with pytest.raises(UserError, match="no inner layers"):
        Backbone(files, 8, "cpu", "middle")


def test_its_features_have_a_cache_that_no_other_runtime_has_written(tmp_path):
    files = find_backbone(saved(model_of(SOUND), tmp_path / "own"))
    Embedder(files, 8, Machine(tmp_path / "cache")).feature_count()
    (path,) = (tmp_path / "cache").glob("*.sqlite")
    assert path.stem.endswith("-onnxruntime-torch-cpu-float32")


def test_a_study_trains_on_it_and_its_model_is_exported(site, few_cells, tmp_path):
    site.enrol("abc", few_cells)
    nodes = "c = Conv(x, kernel, four) s = Constant <value_ints = [1, 4, -1]> () r = Reshape(c, s) "
    folder = tmp_path / "own"
    nodes += "a, b = Split <axis = 2> (r) l = Less(a, b) w = Where(l, a, half) k = Clip(w, , half) "
    saved(model_of(nodes + "y = ReduceMean <keepdims = 0, axes = [2]> (k)", opset=17), folder)
    asked = {"model__name": str(folder), "model__image_size": 8, "training__rounds": 2}
    with pytest.raises(UserError, match=r"\(ONNX\) cannot be tuned"):
        site.study(**asked, model__tune="lora")
    job = site.job(**asked)
    terms = job.study.terms
    assert (terms.model.pin.kind_name, terms.model.features) == ("onnx", 4)
    assert "ONNX" in facts(terms)["Kind of backbone"]
    site.approve(job.study)
    for name in "abc":
        site.connect(name)
    result = site.run(job)
    assert result.rounds.lost == 0
    assert export(Classifier.open(job.folder / MODEL), result, tmp_path / "whole.onnx") < 1e-5

    store = tmp_path / "store"
    assert {keep_backbone(folder, store)} == kept_backbones(store)
    saved(model_of(SOUND), folder)
    with pytest.raises(UserError, match="not the one that the study pins"):
        pinned_backbone(terms.model.pin)
    assert pinned_backbone(terms.model.pin, store).pin == terms.model.pin
