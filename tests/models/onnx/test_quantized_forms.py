"""Less common ways to write a quantized file. onnxruntime's own outputs give the true figures."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import pipeline
from pipeline.models.layer_graph import Tap
from tests.helpers import alarms, is_exact, row, rows, run_onnx, sqnr_db

RNG = np.random.default_rng(0)
X = torch.from_numpy(RNG.normal(size=(32, 48)).astype(np.float32))
W = {"fc1.weight": RNG.normal(size=(48, 64)) / 7, "fc2.weight": RNG.normal(size=(64, 16)) / 8}
W = {name: array.astype(np.float32) for name, array in W.items()}
SPLIT = {
    "name": "a",
    "accelerator": {"MatMul": [{"fact": "matrix_sides", "one_of": [1, 48, 64]}]},
    "computes_in": "as_written",
}
HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "local": 1]>'
FIRST, SECOND = '["/fc1/MatMul"] a = MatMul(x, "fc1.weight")', '["/fc2/MatMul"] y = MatMul'


def parsed(body, functions="", given="float[n, 48] x", result="float[n, m] y", **stored):
    model = onnx.parser.parse_model(f"{HEADER} g ({given}) => ({result}) {{ {body} }} {functions}")
    used = {name for node in model.graph.node for name in node.input}
    arrays = {name: np.asarray(it) for name, it in (W | stored).items() if name in used}
    model.graph.initializer.extend(numpy_helper.from_array(it, n) for n, it in arrays.items())
    return model


def two_layers():
    return parsed(f'{FIRST} {SECOND}(a, "fc2.weight")')


def first_layer():
    return parsed(FIRST, result="float[n, 64] a")


def output(model, x=X):
    return torch.as_tensor(run_onnx(model, x))


def n_bits(model, **options):
    quantizer = MatMulNBitsQuantizer(model, block_size=32, **options)
    quantizer.process()
    return quantizer.model.model


def bnb4(model, kind):
    quantizer = MatMulBnb4Quantizer(model, kind, 32)
    quantizer.process()
    return quantizer.model.model


def with_float_zero_points_and_shuffled_blocks(model):
    model = n_bits(model)
    node = model.graph.node[0]
    zeros, blocks = RNG.uniform(6, 9, 128).astype(np.float32), RNG.integers(0, 2, 48, np.int32)
    model.graph.initializer.extend(map(numpy_helper.from_array, (zeros, blocks), "zb"))
    node.input[3:] = "zb"
    return model


PACKED = {
    "2 bits": ("uint2", lambda model: n_bits(model, bits=2)),
    "4 bits, symmetric": ("uint4", lambda model: n_bits(model, is_symmetric=True)),
    "8 bits": ("uint8", lambda model: n_bits(model, bits=8)),
    "g_idx": ("uint4", with_float_zero_points_and_shuffled_blocks),
    "fp4": ("fp4", lambda model: bnb4(model, 0)),
    "nf4": ("nf4", lambda model: bnb4(model, 1)),
}


@pytest.mark.parametrize("form", PACKED)
def test_packed_weights_are_counted_and_compared(form):
    dtype, quantize = PACKED[form]
    models = {"float": first_layer(), "packed": quantize(first_layer())}
    packed, true = pipeline.load_model(models["packed"]), output(models["packed"], torch.eye(48))

    weights = pipeline.compare_weights(models, X)
    listed = pipeline.check_quantizers({"packed": packed}, X)

    assert packed.provenance.precision == "quantized" and packed.parameter_count() == 48 * 64
    assert torch.allclose(packed.weights()["fc1.weight"].values, true.T, atol=1e-6)
    expected = sqnr_db(torch.from_numpy(W["fc1.weight"]), true)
    assert row(weights, "weights")["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert row(listed, "quantizers")["dtype"] == dtype
    assert not alarms(listed)
    assert row(pipeline.kernels(models, X), "kernels", model="packed")["integer"] is False


@pytest.mark.parametrize("stored_as", ["int4", "uint4", "uint8"])
def test_a_block_quantized_embedding_is_counted_and_compared(stored_as):
    table = RNG.normal(size=(10, 64)).astype(np.float32)
    ends = {"given": "int64[n] x", "result": "float[n, 64] y"}
    plain = parsed("[embed] y = Gather(table, x)", table=table, **ends)
    if stored_as == "uint8":
        packed = parsed(
            "[embed] y = com.microsoft.GatherBlockQuantized<block_size=32>(table, x, s, z)",
            table=RNG.integers(0, 256, (10, 32), np.uint8),
            s=RNG.uniform(0.1, 1, (10, 2)).astype(np.float32),
            z=RNG.integers(0, 256, (10, 1), np.uint8),
            **ends,
        )
    else:
        source = parsed("[embed] y = Gather(table, x)", table=table, **ends)
        packed = n_bits(source, is_symmetric=stored_as == "int4", op_types_to_quantize=("Gather",))
    models, ids = {"float": plain, "packed": packed}, torch.arange(10)
    expected = pytest.approx(sqnr_db(torch.from_numpy(table), output(packed, ids)), abs=0.01)

    assert pipeline.load_model(packed).parameter_count() == 640
    assert row(pipeline.compare_weights(models, ids), "weights")["sqnr_db"] == expected
    drift = pipeline.featuremap_similarity(models, ids)
    assert row(drift, "layers", layer="embed")["sqnr_db"] == expected


def rounded_between(dtype, scale, domain=""):
    """After the first layer. With `domain` None, no zero point states the type."""
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    pair = f"q = {domain}QuantizeLinear(a, s, z) d = {domain}DequantizeLinear(q, s, z)"
    if domain is None:
        pair = f"q = QuantizeLinear<output_dtype={code}>(a, s) d = DequantizeLinear(q, s)"
    stored = {"s": np.float32(scale), "z": np.zeros((), dtype)}
    return (
        parsed(f'{FIRST} {pair} {SECOND}(d, "fc2.weight")', **stored),
        parsed(f"{FIRST} {pair}", result="float[n, 64] d", **stored),
    )


@pytest.mark.parametrize(
    ("dtype", "scale", "domain"),
    [
        ("float8_e4m3fn", 0.01, ""),
        ("float8_e5m2", 0.01, None),
        ("int8", 0.035, None),
        ("int16", 0.001, None),
        ("int4", 0.6, ""),
        ("int4", 0.6, "com.microsoft."),
    ],
)
def test_activations_of_any_type_are_compared(dtype, scale, domain):
    whole, first_half = rounded_between(dtype, scale, domain)
    models = {"float": two_layers(), "rounded": whole}
    expected = pytest.approx(sqnr_db(output(first_layer()), output(first_half)), abs=0.01)

    drift = pipeline.featuremap_similarity(models, X, local=True)
    listed = pipeline.check_quantizers({"rounded": whole}, X)

    first, second = (row(drift, "layers", layer=name) for name in ("fc1", "fc2"))
    assert first["sqnr_db"] == expected
    of_output = pytest.approx(sqnr_db(output(two_layers()), output(whole)), abs=0.01)
    assert second["sqnr_db"] == of_output and is_exact(second, "local_")
    assert row(listed, "quantizers")["dtype"] == dtype
    crossing = rows(pipeline.deploy_device({"rounded": whole}, X, target=SPLIT), "boundaries")
    assert dtype in {it["dtype"] for it in crossing}
    forced = {Tap("fc1", 0, ""): output(first_layer(), -X)}
    trace = pipeline.load_model(whole).trace(pipeline.load_data(X).first(), (), forced)
    assert torch.allclose(trace.outputs[""], output(whole, -X), atol=1e-5)


def test_quantizers_in_local_functions_are_counted_and_compared():
    function = """<domain: "local", opset_import: ["": 21]> Linear (x, w, ws, s, z) => (y) {
        dw = DequantizeLinear(w, ws) p = MatMul(x, dw)
        q = QuantizeLinear(p, s, z) y = DequantizeLinear(q, s, z) }"""
    stored = {name: np.rint(array / 0.01).astype(np.int8) for name, array in W.items()}
    body = """["/fc1/Linear"] a = local.Linear(x, "fc1.weight", ws, s, z)
        ["/fc2/Linear"] y = local.Linear(a, "fc2.weight", ws, s, z)"""
    whole = parsed(body, function, ws=np.float32(0.01), s=np.float32(0.04), z=np.int8(0), **stored)
    models, model = {"float": two_layers(), "int8": whole}, pipeline.load_model(whole)

    drift = pipeline.featuremap_similarity(models, X)
    listed = pipeline.check_quantizers({"int8": whole}, X)

    assert model.provenance.precision == "quantized"
    assert model.parameter_count() == 48 * 64 + 64 * 16
    assert [(it["layer"], it["part"]) for it in rows(listed, "quantizers")] == [
        (layer, part) for layer in ("fc1", "fc2") for part in ("weights", "outputs")
    ]
    expected = sqnr_db(output(two_layers()), output(whole))
    assert row(drift, "layers", layer="fc2")["sqnr_db"] == pytest.approx(expected, abs=0.01)
    assert len(rows(pipeline.compare_weights(models, X), "weights")) == 2


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_symmetric_blocks_have_negative_scales_and_still_lie_within_a_step(form):
    models = {
        "float": two_layers(),
        "int4": n_bits(two_layers(), is_symmetric=True, quant_format=form),
    }

    weights = rows(pipeline.compare_weights(models, X), "weights")

    assert [it["name"] for it in weights] == list(W)
    assert all(0.45 < it["max_steps"] <= 1.001 for it in weights)
