"""Float ONNX files as exporters write them, and the kernels that their quantized forms get."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper, parser
from torch import nn

import pipeline
from pipeline.core.errors import InputError
from pipeline.models.onnx import files
from pipeline.quantize.calibration import Calibrator, calibrate
from pipeline.quantize.fusion import prepared
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.onnx_graph import preparation
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.writers import onnx as writer
from tests.helpers import alarms
from tests.recipes import minmax

SHAPES = {
    **dict.fromkeys(["w", "v"], (8, 8, 3, 3)),
    **dict.fromkeys(["b", "g", "m", "s"], (8,)),
    **dict.fromkeys(["gain", "shift"], (8, 1, 1)),
    "p": (8, 8, 1, 1),
    "flat": (64,),
    "row": (1, 8),
    **dict.fromkeys(["u", "t", "last"], (8, 8)),
}
NUMBERS = {"zero": 0, "three": 3, "six": 6, "one": 1, "half": 0.5, "root": 2**0.5}
IMAGES, ROWS, TOKENS = "n,8,6,6", "n,8", "n,5,8"
INTEGER = Recipe.model_validate({"activations": {"arithmetic": "integer"}})
DYNAMIC = minmax(activations={"dynamic": True})


def written(folder, body, shape=IMAGES, opset=13, dtype="float", outputs=None, listed=False):
    """A file with these nodes, and with random tensors under the names above that they read."""
    model = parser.parse_model(
        f'<ir_version: {3 if listed else 7}, opset_import: ["": {opset}, "com.microsoft": 1]>'
        f"net ({dtype}[{shape}] x) => ({outputs or f'{dtype}[] y'}) {{ {body} }}"
    )
    random, words = (
        np.random.default_rng(0),
        body.replace("(", " ").replace(")", " ").replace(",", " ").split(),
    )
    for name in (name for name in (*SHAPES, *NUMBERS) if name in words):
        array = random.uniform(-0.3, 0.3, SHAPES[name]) if name in SHAPES else NUMBERS[name]
        array = np.asarray(array + (name == "s"), "float32" if dtype == "float" else dtype)
        model.graph.initializer.append(tensor := numpy_helper.from_array(array, name))
        if listed:
            info = onnx.helper.make_tensor_value_info(name, tensor.data_type, array.shape)
            model.graph.input.append(info)
    onnx.save(model, folder / "float.onnx")
    return folder / "float.onnx"


def samples(shape):
    lengths = [int(n) if n.isdigit() else 6 for n in shape.split(",")[1:]]
    return torch.randn(8, *lengths, generator=torch.Generator().manual_seed(0))


def quantized(path, shape=IMAGES, recipe=None):
    source, data = pipeline.load_model(path), pipeline.load_data(samples(shape))
    return Calibrator(prepared(source, data), data, "none").calibrate(recipe or minmax())


def kernels(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "running.onnx")
    onnxruntime.InferenceSession(model.proto.SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "running.onnx").graph.node)


def least_db(path, made, x):
    """Of the outputs, straight from onnxruntime."""
    first, second = map(onnxruntime.InferenceSession, (path, made.proto.SerializeToString()))
    ends = [
        [(it.name, it.type) for it in (*s.get_inputs(), *s.get_outputs())] for s in (first, second)
    ]
    assert ends[0] == ends[1]
    feed = {"x": x.numpy().astype("float16" if "16" in ends[0][0][1] else "float32")}
    pairs = zip(first.run(None, feed), second.run(None, feed), strict=True)
    pairs = [(a.astype(float), b.astype(float)) for a, b in pairs if a.dtype.kind == "f"]
    return min(10 * np.log10((a**2).sum() / ((a - b) ** 2).sum()) for a, b in pairs)


CONV = "c = Conv(x, w, b)"
LAST = "y = Conv(r, p)"
SAME = '<auto_pad = "SAME_UPPER", strides = [2, 2]>'
# The nodes, how the file is written, and how many of which kernels must run.
FORMS = {
    "opset 7, weights as inputs": (
        f"{CONV} k = BatchNormalization(c, g, b, m, s) r = Clip <min = 0.0, max = 6.0> (k) {LAST}",
        {"opset": 7, "listed": True},
        {"QLinearConv": 2, "BatchNormalization": 0, "Clip": 0},
    ),
    "opset 9, upsampling": (
        f"{CONV} f = Constant <value = float[4] {{1, 1, 2, 2}}> () "
        f'r = Upsample <mode = "linear"> (c, f) {LAST}',
        {"opset": 9},
        {"QLinearConv": 2},
    ),
    "opset 10, resizing": (
        f"{CONV} f = Constant <value = float[4] {{1, 1, 1.5, 1.5}}> () r = Resize(c, f) {LAST}",
        {"opset": 10},
        {"QLinearConv": 2},
    ),
    "a norm as a product and a sum": (
        f"c = Conv(x, w) k = Mul(gain, c) a = Add(k, shift) r = Relu(a) {LAST}",
        {},
        {"QLinearConv": 2, "Mul": 0, "Add": 0, "Relu": 0},
    ),
    "weights that are worked out": (
        "i = Identity(w) j = Transpose <perm = [1, 0, 2, 3]> (i) r = Conv(x, j) "
        "to = Constant <value = int64[4] {8, 8, 1, 1}> () k = Reshape(flat, to) "
        "d = Cast <to = 11> (k) e = Cast <to = 1> (d) y = Conv(r, e)",
        {},
        {"QLinearConv": 2},
    ),
    "automatic and separate padding": (
        f"c = Conv {SAME} (x, w) n = Constant <value = int64[8] {{0, 0, 0, 1, 0, 0, 2, 1}}> () "
        "r = Pad(c, n) y = Conv <pads = [1, 0, 0, 0]> (r, v)",
        {"shape": "n,8,h,w"},
        {"QLinearConv": 2, "Pad": 0},
    ),
    "hardswish spelled out": (
        f"{CONV} a = Add(c, three) k = Clip(a, zero, six) d = Mul(c, k) r = Div(d, six) {LAST}",
        {"opset": 11},
        {"QLinearConv": 2, "HardSigmoid": 1, "QLinearMul": 1, "Div": 0},
    ),
    "channels last": (
        "i = Transpose <perm = [0, 3, 1, 2]> (x) c = Conv(i, w, b) "
        "j = Transpose <perm = [0, 2, 3, 1]> (c) k = Relu(j) a = Add(k, j) "
        "r = Transpose <perm = [0, 3, 1, 2]> (a) z = Conv(r, p) "
        "y = Transpose <perm = [0, 2, 3, 1]> (z)",
        {"shape": "n,6,6,8"},
        {"QLinearConv": 2},
    ),
    "GELU as the dynamo exporter spells it": (
        f"{CONV} d = Div(c, root) e = Erf(d) a = Add(e, one) k = Mul(half, a) r = Mul(c, k) {LAST}",
        {},
        {"QLinearConv": 2, "Gelu": 1},
    ),
    "a result whose shape is read": (
        f"{CONV} k = Relu(c) n = Shape(k) a = Erf(k) r = Reshape(a, n) {LAST}",
        {},
        {"QLinearConv": 2},
    ),
    "float16": (
        f"{CONV} r = Relu(c) {LAST}",
        {"dtype": "float16"},
        {"QLinearConv": 2, "Cast": 2},
    ),
    "a branch": (
        f"{CONV} a = ReduceMax <keepdims = 0> (x) k = Greater(a, zero) r = If (k) <"
        "then_branch = first () => (float[] i) { i = Conv(c, p) }, "
        f"else_branch = other () => (float[] j) {{ j = Neg(c) }}> {LAST}",
        {},
        {"QLinearConv": 2, "If": 1},
    ),
    "onnxruntime's operators in an old opset": (
        "c = MatMul(x, u) k = com.microsoft.BiasGelu(c, b) r = LayerNormalization(k, s, m) "
        "y = MatMul(r, t)",
        {"opset": 12, "shape": TOKENS},
        {"MatMulIntegerToFloat": 2, "BiasGelu": 1, "LayerNormalization": 1},
    ),
    "an output that is read on, integers, and a length that varies": (
        f"{CONV} r = Relu(c) {LAST} k = ArgMax <axis = 1> (y) a = Greater(y, zero) i = NonZero(a)",
        {"outputs": "float[] r, float[] y, int64[] k, int64[] i"},
        {"QLinearConv": 2},
    ),
    "alpha, beta and a norm": (
        "c = Gemm <alpha = 2.0, beta = 0.5> (x, u, row) r = Relu(c) "
        "k = Gemm <transB = 1> (r, t) a = BatchNormalization(k, g, b, m, s) y = Gemm(a, last)",
        {"shape": ROWS},
        {"QGemm": 3, "BatchNormalization": 0},
    ),
    "a linear as a product and a sum, and a ReLU before a float layer": (
        "c = MatMul(x, u) a = Add(b, c) r = Relu(a) k = Tanh(r) y = MatMul(k, t)",
        {"shape": ROWS},
        {"QGemm": 1, "MatMulIntegerToFloat": 1},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_runs_on_integer_kernels_and_pairs_with_its_source(form, tmp_path):
    body, how, expected = FORMS[form]
    path, shape = written(tmp_path, body, **how), how.get("shape", IMAGES)

    made = quantized(path, shape, INTEGER.edited(weights={"range": "reduced"}))

    found = kernels(made, tmp_path)
    assert {name: found[name] for name in expected} == expected
    assert least_db(path, made, samples(shape)) > 25  # two layers of 7-bit weights give about 33
    assert (made.proto.opset_import[0].version, made.proto.ir_version) == (13, 7)
    models, unseen = [pipeline.load_model(path), made], samples(shape).flip(-1)
    if "outputs" not in how:
        layers = pipeline.featuremap_similarity(models, unseen)
        assert len(layers.tables["layers"]) >= 2 and not alarms(layers)
    weights = pipeline.compare_weights(models, unseen).tables["weights"]
    assert weights and all(item["sqnr_db"] > 15 for item in weights if item["sqnr_db"] is not None)


@pytest.mark.parametrize("shape", [ROWS, TOKENS, "8,5,8"])
def test_dynamic_linears_run_on_integer_kernels(shape, tmp_path):
    last = "y = Gemm(r, t, m)" if shape == ROWS else "k = MatMul(r, t) y = Add(k, m)"
    path = written(tmp_path, f"c = MatMul(x, u) a = Add(c, b) r = Relu(a) {last}", shape)

    made = quantized(path, shape, DYNAMIC)

    found = kernels(made, tmp_path)
    assert found["QGemm"] + found["DynamicQuantizeMatMul"] + found["MatMulIntegerToFloat"] == 2
    assert least_db(path, made, 100 * samples(shape)) > 25  # far outside what it was calibrated on


def test_a_torch_model_is_quantized_dynamically_too(tmp_path):
    module = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval()
    data, wide = pipeline.load_data(samples(ROWS)), 100 * samples(ROWS)

    made = to_onnx(calibrate(pipeline.load_model(module), data, DYNAMIC), data)

    assert kernels(made, tmp_path)["QGemm"] == 2
    found = made.run(pipeline.load_data(wide).first())[""]
    assert (found - module(wide)).norm() < 0.05 * found.norm()


@pytest.mark.parametrize("read", ["c", "k"])
def test_the_runtime_does_not_round_a_float_layer_between_two_integer_ones(read, tmp_path):
    body = (
        "[one] c = Conv(x, p) k = MaxPool <kernel_shape = [1, 1]> (c) "
        f"[two] r = Conv({read}, w) [three] y = Conv(r, v)"
    )
    overrides = [{"match": "two", "activations": {"arithmetic": "float"}}]

    found = kernels(
        quantized(written(tmp_path, body), recipe=minmax(overrides=overrides)), tmp_path
    )

    assert (found["QLinearConv"], found["Conv"], found["DequantizeLinear"]) == (2, 1, 2)


@pytest.mark.parametrize(("hidden", "guards"), [("-1e30", 0), ("-inf", 1)])
def test_attention_is_guarded_against_nan_only_under_an_infinite_mask(hidden, guards, tmp_path):
    body = (
        "q = MatMul(x, u) k = Transpose <perm = [0, 2, 1]> (q) c = MatMul(q, k) "
        f"low = Constant <value = float {{{hidden}}}> () seen = Greater(c, one) "
        "mask = Where(seen, zero, low) a = Add(c, mask) e = Softmax(a) lost = IsNaN(e) "
        "r = Where(lost, zero, e) y = MatMul(r, q)"
    )

    made = quantized(written(tmp_path, body, TOKENS), TOKENS)

    assert kernels(made, tmp_path)["IsNaN"] == guards


def test_a_weight_that_three_calls_share_is_stored_once(tmp_path):
    path = written(tmp_path, "a = MatMul(x, u) c = Tanh(a) k = MatMul(c, u) y = MatMul(k, u)", ROWS)

    stored = quantized(path, ROWS, INTEGER).proto.graph.initializer

    assert [list(tensor.dims) for tensor in stored if len(tensor.dims) > 1] == [[8, 8]]


def test_weights_that_stay_in_a_side_file_end_up_in_the_one_file(tmp_path, monkeypatch):
    path = written(tmp_path, f"{CONV} r = PRelu(c, gain) {LAST}")
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
    monkeypatch.setattr(files, "MAX_BYTES_HELD", 0)

    assert least_db(path, quantized(path), samples(IMAGES)) > 25


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_the_file_keeps_its_outputs_and_drops_stack_traces(dtype, tmp_path):
    outputs = ", ".join(f"{dtype}[n,8,6,6] {name}" for name in "yxy")
    path = written(tmp_path, f"r = Conv(x, p) {LAST}", dtype=dtype, outputs=outputs)
    source = onnx.load(path)
    source.graph.node[0].doc_string = "/home/ann/net.py(12): forward"
    onnx.save(source, path)

    made = quantized(path).proto

    onnx.checker.check_model(made, full_check=True)
    assert (made.graph.input, made.graph.output) == (source.graph.input, source.graph.output)
    assert b"/home/ann" not in made.SerializeToString()


@pytest.mark.parametrize("lengths", [(-1, -1), ("side", "side"), ("height", "width")])
def test_axes_that_were_opened_by_hand_stay_open(lengths, tmp_path):
    body = (
        "r = Conv(x, p) n = Shape(r) at = Constant <value = int64 {2}> () k = Gather(n, at) "
        "f = Cast <to = 1> (k) c = Div(r, f) j = Transpose <perm = [0, 1, 3, 2]> (c) "
        "to = Shape(x) y = Reshape(j, to)"
    )
    source = onnx.shape_inference.infer_shapes(onnx.load(path := written(tmp_path, body)))
    for value in (*source.graph.input, *source.graph.output):
        for axis, length in zip(value.type.tensor_type.shape.dim[2:], lengths, strict=False):
            setattr(axis, "dim_value" if length == -1 else "dim_param", length)
    onnx.save(source, path)

    assert least_db(path, quantized(path), torch.randn(3, 8, 9, 7)) > 25


def test_units_that_are_set_at_the_end_are_not_rounded(tmp_path):
    units = "f = Constant <value = float[8,1,1] {640, 640, 640, 640, 1, 1, 1, 1}> ()"
    path = written(tmp_path, f"{CONV} {units} y = Mul(c, f)")
    batch = pipeline.load_data(samples(IMAGES)).first()

    want, got = (it.run(batch)[""][:, 4:] for it in (pipeline.load_model(path), quantized(path)))

    assert (got - want).norm() < 0.05 * want.norm()


def test_boxes_and_scores_never_share_a_scale(tmp_path):
    body = (
        "boxes = Conv(x, w) scores = Conv(x, v) both = Concat <axis = 1> (boxes, scores) "
        "r, k = Split <axis = 1> (both) a = Conv(r, p) j = Sigmoid(k) y = Concat <axis = 1> (a, j)"
    )

    found = kernels(quantized(written(tmp_path, body)), tmp_path)

    assert (found["QLinearConv"], found["Concat"], found["QLinearConcat"]) == (3, 2, 0)


@pytest.mark.parametrize(("module", "step"), [(preparation, "fuse_nodes"), (writer, "lower")])
@pytest.mark.parametrize("fault", ["values", "lengths"])
def test_a_wrong_graph_is_refused(module, step, fault, tmp_path, monkeypatch):
    def spoil(target, *_):
        graph = getattr(target, "graph", target)
        node = next(node for node in graph if node.op_type == "Tanh")
        node.op_type = "Cos" if fault == "values" else "GlobalMaxPool"

    monkeypatch.setattr(module, step, spoil)

    with pytest.raises(InputError, match="does not compute what it should"):
        quantized(written(tmp_path, f"{CONV} r = Tanh(c) {LAST}"))
