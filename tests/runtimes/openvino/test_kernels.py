"""OpenVINO's kernels, profile and memory, on graphs that are small enough to work by hand."""

import platform

import numpy as np
import onnx
import pytest
import torch

import pipeline
from pipeline.models.onnx.model import OnnxModel
from pipeline.runtimes.openvino.runtime import OpenVino
from tests.helpers import alarms, findings, row, rows
from tests.qdq_graphs import layer

ATTENTION = """(float[N,8,16] x) => (float[N,8,16] y) <float half = {0.5}> {
    t = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, t)  scaled = Mul(scores, half)
    shares = Softmax(scaled)  y = MatMul(shares, x) }"""


def parsed(text, **stored):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in stored.items())
    return proto


def opened(proto):
    return OnnxModel(proto).with_runtime(OpenVino())


def read(proto):
    return OpenVino().kernels(opened(proto))


@pytest.mark.parametrize(
    ("op", "change", "cause"),
    [
        ("Conv", {}, None),
        ("Conv", {"y": None, "axis": "output"}, None),
        ("MatMul", {"x": "int8"}, None),
        ("Conv", {"x": "uint16"}, "activation_type"),
        ("MatMul", {"x": "uint16"}, "activation_type"),  # its kernel still takes int8 weights
        ("Conv", {"zero_point": 3}, "weight_type"),
        ("Gemm", {"w": "uint8", "zero_point": 128}, "weight_type"),
        ("MatMul", {"axis": 0, "block": 4}, "weight_axis"),
    ],
)
def test_a_quantized_layer_is_integer_or_has_a_cause(op, change, cause):
    weights = np.arange(64).reshape((8, 8, 1, 1) if op == "Conv" else (8, 8))

    found = read(layer(op, weights=weights, scales=(0.1, 0.1, 0.1), **change))

    (own,) = found.layers
    assert (own.op, own.integer, own.causes) == (op, not cause, [cause] if cause else [])
    assert (found.counts["quantized_layers"], found.counts["integer_kernels"]) == (1, not cause)


def test_unpacked_weights_make_no_integer_kernel_and_no_fault():
    found = read(layer("MatMul", x=None, y=None, scales=(1, 0.1, 1)))

    assert [(it.integer, it.float_kind) for it in found.layers] == [(False, "float_arithmetic")]
    assert found.counts["quantized_layers"] == 0


@pytest.mark.parametrize(
    ("kind", "zero", "causes"), [("int8", 0, []), ("uint8", 9, ["asymmetric"])]
)
def test_a_product_of_activations_needs_symmetric_ones(kind, zero, causes):
    text = f"""(float[N,16,16] x) => (float[N,16,16] y)
        <float s = {{0.1}}, {kind} z = {{{zero}}}> {{
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  y = MatMul(a, a) }}"""

    assert [(it.integer, it.causes) for it in read(parsed(text)).layers] == [(not causes, causes)]


def test_pixels_that_come_as_uint8_make_no_integer_kernel():
    text = """(uint8[N,4,4,3] x) => (float[N,3,4,4] y) <float mean = {128}> {
        t = Transpose<perm = [0, 3, 1, 2]>(x)  f = Cast<to = 1>(t)  y = Sub(f, mean) }"""

    assert {it.integer for it in read(parsed(text)).layers} == {False}


def test_static_shapes_give_a_transposed_conv_its_integer_kernel():
    text = """(float[N,16,4,4] x) => (float[N,16,8,8] y) <float s = {0.1}, uint8 z = {0}> {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  d = DequantizeLinear(w, s)
        y = ConvTranspose<strides = [2, 2]>(a, d) }"""
    model = OnnxModel(parsed(text, w=np.ones((16, 16, 2, 2), "i1")))

    for is_static, expected in ((False, ["open_shape"]), (True, [])):
        (own,) = OpenVino().kernels(model.with_runtime(OpenVino(static_shapes=is_static))).layers
        assert (own.integer, own.causes) == (is_static, expected)


@pytest.mark.parametrize("name", ["", "same"])
def test_nodes_without_names_of_their_own_keep_their_kernels(name):
    text = """(float[N,8,4,4] x) => (float[N,8,4,4] y) <float s = {0.1}, uint8 z = {0}> {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  d = DequantizeLinear(w, s)
        b = Conv(a, d)  y = Conv(b, v) }"""
    proto = parsed(text, w=np.ones((8, 8, 1, 1), "i1"), v=np.ones((8, 8, 1, 1), "f"))
    for node in proto.graph.node:
        node.name = name

    assert [(it.integer, it.float_kind) for it in read(proto).layers] == [
        (True, None),
        (False, "left_float"),
    ]


def test_layers_have_the_float_models_names(forms, held_out):
    model = forms.onnx.with_runtime(OpenVino())
    kinds = torch.nn.Conv2d, torch.nn.Linear
    products = {name for name, it in forms.module.named_modules() if isinstance(it, kinds)}

    result = pipeline.profile_ops({"int8": model}, held_out)

    counted = [it for it in result.tables["layers"] if it["flops"]]
    assert sorted(name for it in counted for name in products & {*it["covers"]}) == sorted(products)
    totals = row(result, "totals")
    assert (totals["provider"], totals["integer_share"] > 0) == ("CPU f32", True)


def test_both_products_of_a_fused_attention_are_counted():
    result = pipeline.profile_ops({"m": opened(parsed(ATTENTION))}, torch.randn(3, 8, 16))

    totals = row(result, "totals")
    assert (totals["flops"], totals["integer_share"]) == (2 * 2 * 3 * 8 * 8 * 16, 0)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc tells what is in use")
def test_memory_is_the_weights_and_the_tensors_that_are_alive():
    text = "(float[N,256] x) => (float[N,4] y) { h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }"
    model = opened(parsed(text, a=np.ones((256, 512), "f"), b=np.ones((512, 4), "f")))
    batch, hidden = pipeline.load_data(torch.ones(128, 256), batch_size=128).first(), 128 * 512 * 4

    usage = model.backend.memory(model, batch, 1)

    assert [(it.weight_bytes, it.output_bytes) for it in usage.layers] == [
        (256 * 512 * 4, hidden),
        (512 * 4 * 4, 128 * 4 * 4),
    ]
    assert all(it.live_bytes is None and it.reason for it in usage.layers)
    assert hidden <= usage.activations.peak_bytes < 1.5 * hidden
    assert usage.default_peak_bytes >= usage.peak_bytes


@pytest.mark.parametrize("op", ["Conv", "MatMul"])
def test_saturation_is_reported_exactly_where_the_kernel_is_wrong(op):
    shape = (8, 64, 1, 1) if op == "Conv" else (64, 8)
    model = opened(layer(op, y=None, weights=np.full(shape, 127)))
    inputs = torch.full((2, 64, 4, 4) if op == "Conv" else (2, 64), 255.0)
    real = float(model.run(pipeline.load_data(inputs).first())[""].max())
    exact, stuck = 64 * 255 * 127, 32 * 32767

    result = pipeline.kernels({"m": model}, inputs)

    found = row(result, "saturation")
    assert real in (exact, stuck)
    assert (found["peak_weight"], found["overflows"]) == (127, real == stuck)
    assert len(findings(result, "runtime_mismatch")) == (real == stuck)
    if real == stuck:
        assert (found["worst_exact"], found["worst_real"]) == (exact, stuck)


def test_narrow_weights_raise_nothing():
    model = opened(layer("MatMul", y=None, weights=np.full((64, 8), 64)))

    result = pipeline.kernels({"m": model}, torch.full((2, 64), 255.0))

    assert (rows(result, "saturation"), alarms(result)) == ([], [])


def test_a_later_layer_is_checked_on_the_input_that_it_really_gets():
    """With its bias the first conv gives 10 in each channel, which is 250 steps."""
    text = """(float[N,8,4,4] x) => (float[N,8,4,4] y)
        <float one = {1}, float s = {0.04}, float t = {0.01}, uint8 z = {0}, int8 u = {-125}> {
        q = QuantizeLinear(x, one, z)  a = DequantizeLinear(q, one, z)
        d = DequantizeLinear<axis = 0>(w, each)  h = Conv(a, d, b)
        r = QuantizeLinear(h, s, u)  c = DequantizeLinear(r, s, u)
        e = DequantizeLinear(v, t)  y = Conv(c, e) }"""
    wide = np.full((8, 8, 1, 1), 127, "i1")
    each = np.arange(1, 9, dtype="f") / 100
    model = opened(parsed(text, w=wide, v=wide, each=each, b=10 - 8 * 127 * each))
    data = pipeline.load_data(torch.ones(1, 8, 4, 4))
    is_wrong = float(model.run(data.first())[""].max()) != pytest.approx(101.6)

    first, second = model.backend.inexact_kernels(model, data)

    assert (first.overflows, second.overflows) == (False, is_wrong)
    assert second.worst_exact == (pytest.approx(101.6) if is_wrong else None)
