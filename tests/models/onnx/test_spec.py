"""Quantizers are read as ONNX's reference evaluator runs them, whatever the type and layout."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import pipeline
from pipeline.models.onnx.quant_params import qparams_of

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16)]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
TYPES = [*INTEGERS, *FLOAT8, "float4_e2m1fn"]
DRAWS = 12


def drawn(rng, dtype, grain):
    """Values, and a quantizer for them. A block may be short, and a scale negative."""
    shape = rng.integers(1, 8, rng.integers(1, 5)).tolist()
    axis = int(rng.integers(-len(shape), len(shape)))
    layout, attributes = [], {}
    if grain == "channel":
        layout, attributes = [shape[axis]], {"axis": axis}
    if grain == "block":
        block = int(rng.integers(1, shape[axis] + 1))
        layout, attributes = list(shape), {"axis": axis, "block_size": block}
        layout[axis] = -(-shape[axis] // block)
    stored = {"scale": np.float32(rng.uniform(0.01, 2, layout) * rng.choice([1, 1, -1], layout))}
    limits = ml_dtypes.iinfo(dtype) if "int" in dtype else ml_dtypes.finfo(dtype)
    if rng.random() < 0.6:
        zero = rng.integers(limits.min, limits.max + 1, layout) if "int" in dtype else 0
        stored["zero"] = np.broadcast_to(zero, layout).astype(dtype)
    steps = rng.normal(0, 1, shape) * rng.choice([1, float(limits.max)], shape)
    ties = (rng.integers(-3, 3, shape) + 0.5) * stored["scale"].flat[0]
    return np.where(rng.random(shape) < 0.2, ties, steps).astype(np.float32), stored, attributes


def pair(source, dtype, stored, attributes, **of_quantizer):
    if "zero" not in stored:
        of_quantizer["output_dtype"] = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return [
        helper.make_node("QuantizeLinear", [source, *stored], ["q"], **attributes, **of_quantizer),
        helper.make_node("DequantizeLinear", ["q", *stored], ["dq"], **attributes),
    ]


def model_of(nodes, stored):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    tensors = [numpy_helper.from_array(np.asarray(it), name) for name, it in stored.items()]
    graph = helper.make_graph(nodes, "g", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)])


def evaluated(proto, x, name):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(proto).run([name], {"x": x})[0]


@pytest.mark.slow
@pytest.mark.parametrize("grain", ["tensor", "channel", "block"])
@pytest.mark.parametrize("dtype", TYPES)
def test_activations_round_to_the_same_levels_and_come_back_the_same(dtype, grain):
    rng = np.random.default_rng([TYPES.index(dtype), len(grain)])
    for _ in range(DRAWS):
        x, stored, attributes = drawn(rng, dtype, grain)
        saturate = int(rng.random() < 0.7)
        nodes = pair("x", dtype, stored, attributes, saturate=saturate)
        proto = model_of([*nodes, helper.make_node("Neg", ["dq"], ["y"])], stored)
        there, back = map(qparams_of, list(pipeline.load_model(proto).graph)[:2])

        levels = there.quantize(torch.from_numpy(x))

        assert there.dtype == back.dtype == dtype
        np.testing.assert_array_equal(levels, evaluated(proto, x, "q").astype(np.float32))
        np.testing.assert_array_equal(back.dequantize(levels), evaluated(proto, x, "dq"))


@pytest.mark.slow
@pytest.mark.parametrize("grain", ["tensor", "channel", "block"])
@pytest.mark.parametrize("dtype", TYPES)
def test_weights_are_the_same_and_their_quantizer_describes_them(dtype, grain):
    rng = np.random.default_rng([TYPES.index(dtype), len(grain), 1])
    for _ in range(DRAWS):
        w, stored, attributes = drawn(rng, dtype, grain)
        nodes = [*pair("w", dtype, stored, attributes), helper.make_node("Mul", ["x", "dq"], ["y"])]
        proto = model_of(nodes, stored | {"w": w})
        expected = evaluated(proto, w, "dq")
        if rng.random() < 0.5:  # stored as levels
            nodes[1].input[0] = "w"
            proto = model_of(nodes[1:], stored | {"w": evaluated(proto, w, "q")})
        model = pipeline.load_model(proto)

        (weight,) = model.weights().values()
        (quantizer,) = model.quantizers(pipeline.load_data(torch.from_numpy(w)).first())

        np.testing.assert_array_equal(weight.values, expected)
        np.testing.assert_array_equal(quantizer.fake_quantize(torch.from_numpy(w)), expected)
        assert quantizer.dtype == dtype and model.parameter_count() == w.size


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("layout", [(), (5,), (1, 5), (1, 1, 5)])
def test_an_integer_matmuls_weight_has_a_scale_for_each_column(dtype, layout):
    rng, shape = np.random.default_rng(len(layout)), (2, 3, 5)[-max(len(layout), 2) :]
    w, zero = (rng.integers(0, 100, size).astype(dtype) for size in (shape, layout))
    scale = np.float32(rng.uniform(0.1, 1, layout))
    stored = {"w": w, "ws": scale, "wz": zero, "s": np.float32(1), "z": np.uint8(0)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        helper.make_node("QLinearMatMul", ["q", "s", "z", "w", "ws", "wz", "s", "z"], ["p"]),
        helper.make_node("DequantizeLinear", ["p", "s", "z"], ["y"]),
    ]

    (weight,) = pipeline.load_model(model_of(nodes, stored)).weights().values()

    np.testing.assert_array_equal(weight.values.mT, (np.float32(w) - zero) * scale)


@pytest.mark.parametrize(
    ("scale", "attributes"), [("float16", {}), ("float32", {"output_dtype": 10})]
)
def test_a_weight_that_is_dequantized_to_float16_is_rounded_to_it(scale, attributes):
    stored = {"w": np.arange(-100, 100, dtype=np.int8), "s": np.array(0.0137, scale)}
    nodes = [helper.make_node("DequantizeLinear", ["w", "s"], ["dq"], **attributes)]
    proto = model_of([*nodes, helper.make_node("Mul", ["x", "dq"], ["y"])], stored)

    (weight,) = pipeline.load_model(proto).weights().values()

    np.testing.assert_array_equal(weight.values, evaluated(proto, np.ones(1, np.float16), "dq"))


@pytest.mark.parametrize("scales", [["xs", "ws"], ["ws", "xs"]])
@pytest.mark.parametrize("layout", [(), (3, 1, 1), (1, 3, 1, 1)])
def test_an_integer_convs_scales_go_with_its_outputs_in_either_order(layout, scales):
    rng = np.random.default_rng(0)
    w, scale = rng.integers(-99, 99, (3, 3, 2, 2), np.int8), np.float32(rng.uniform(0.1, 1, layout))
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "xs", "xz"]),
        helper.make_node("ConvInteger", ["q", "w", "xz"], ["sums"]),
        helper.make_node("Cast", ["sums"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", scales, ["both"]),
        helper.make_node("Mul", ["floats", "both"], ["y"]),
    ]

    (weight,) = pipeline.load_model(model_of(nodes, {"w": w, "ws": scale})).weights().values()

    np.testing.assert_array_equal(weight.values, w * np.reshape(scale, (-1, 1, 1, 1)))


def test_a_stored_first_factor_has_a_scale_for_each_row():
    w, scale = np.uint8([[1, 2], [3, 4]]), np.float32([1, 10])
    stored = {"w": w, "ws": scale, "wz": np.uint8([0, 1]), "s": np.float32(1), "z": np.uint8(0)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        helper.make_node("QLinearMatMul", ["w", "ws", "wz", "q", "s", "z", "s", "z"], ["p"]),
        helper.make_node("DequantizeLinear", ["p", "s", "z"], ["y"]),
    ]

    (weight,) = pipeline.load_model(model_of(nodes, stored)).weights().values()

    assert weight.values.tolist() == [[1, 2], [20, 30]]


@pytest.mark.parametrize("dtype", ["BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E5M2", "INT4", "STRING"])
def test_an_input_of_a_type_that_numpy_lacks_is_refused(dtype):
    proto = model_of([helper.make_node("Cast", ["x"], ["y"], to=onnx.TensorProto.FLOAT)], {})
    proto.graph.input[0].type.tensor_type.elem_type = getattr(onnx.TensorProto, dtype)

    with pytest.raises(pipeline.InputError, match=f"'x'.*{dtype}"):
        pipeline.load_model(proto)
