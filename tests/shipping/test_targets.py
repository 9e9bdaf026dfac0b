"""`quantize` keeps within a target's limits."""

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.analysis.placement.target import load_target
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.recipe import Recipe
from pipeline.shipping.options import recipe_for
from tests.analysis.placement.graphs import graph

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 4, 8, 8)).astype("f4")
BODY = """
    a = Conv(x, first) h = HardSwish(a) b = Conv(h, second) c = Add(b, x) f = Flatten(c)
    g = Gemm<transB=1>(f, dense, bias) t = Tanh(g) y = MatMul(t, last)
"""


@pytest.fixture(scope="module")
def net():
    """The first conv has a loud channel, which equalisation evens out."""
    shapes = {"first": (4, 4, 1, 1), "second": (4, 4, 1, 1), "dense": (16, 256), "last": (16, 8)}
    stored = {name: RNG.normal(0, 0.3, it).astype("f4") for name, it in shapes.items()}
    stored["first"][0] *= 30
    stored["second"][:, 0] /= 30
    stored["dense"] /= 8
    return OnnxModel(graph(BODY, ("n", 4, 8, 8), bias=(16,), **stored))


def quantizers(model):
    """The type of each activation's, and of each weight's with its number of scales."""
    stored = {it.name: onnx.numpy_helper.to_array(it) for it in model.proto.graph.initializer}
    found = [it.input for it in model.proto.graph.node if it.op_type == "DequantizeLinear"]
    weights = [(stored[w], stored[s]) for w, s, *_ in found if w in stored and stored[w].ndim > 1]
    activations = {stored[it[2]].dtype.name for it in found if it[0] not in stored}
    return activations, [(levels.dtype.name, scale.size) for levels, scale in weights]


@pytest.mark.parametrize(
    ("target", "activations", "weights", "batch"),
    [
        ("qnn", {"uint8"}, [("int8", 4), ("int8", 4), ("uint8", 1), ("uint8", 1)], 1),
        ("rdk_x5", {"int8"}, [("int8", 4), ("int8", 4), ("int8", 16), ("int8", 8)], None),
        ("coreml", set(), [], None),
    ],
)
def test_quantizing_takes_nothing_off_the_accelerator(net, target, activations, weights, batch):
    made = pipeline.quantize(net, X, target=target)

    before, after = (pipeline.deploy_device(it, X, target=target) for it in (net, made.model))
    assert [*after.summary["partitions"].values()] == [*before.summary["partitions"].values()]
    assert (made.summary["mac_share"], made.summary["estimate"]) == (1, True)
    assert quantizers(made.model) == (activations, weights)
    assert made.model.fixed_batch_size == batch
    assert not made.model.support.runs(activations={"dynamic": True})
    assert made.model.support.runs(weights={"symmetric": False}) == (target != "rdk_x5")
    scores = pipeline.evaluate({"float": net, "made": made.model}, X).tables["scores"]
    assert scores[1]["sqnr_db"] > 20


def test_a_file_for_the_cpu_leaves_qnn_at_its_linears(net):
    made = pipeline.quantize(net, X, recipe="integer").model

    rows = pipeline.deploy_device(made, X, target="qnn").tables["placement"]
    assert {it["layer"] for it in rows if it["device"] == "cpu" and it["macs"]} == {"g", "y"}


def test_a_linear_on_tokens_stays_on_qnn_with_its_relu():
    stored = {name: RNG.normal(size=(8, 8)).astype("f4") for name in ("up", "down")}
    body = "m = MatMul(x, up) a = Add(m, bias) r = Relu(a) y = MatMul(r, down)"
    net = OnnxModel(graph(body, ("n", 4, 8, 8), bias=(8,), **stored))

    summary = pipeline.quantize(net, X, target="qnn").summary
    assert (summary["partitions"], summary["mac_share"]) == (1, 1)


def test_float_kernels_on_this_processor_are_only_noted(net):
    made = pipeline.quantize(net, X, target="rdk_x5").model

    found = pipeline.kernels(made, X).findings
    assert {it.severity for it in found if it.code == "float_fallback"} == {"info"}


def test_it_reports_what_the_models_own_operators_cause(float_file, x):
    made = pipeline.quantize(float_file, x, target="qnn")

    assert [it.layer for it in made.findings if it.code == "cpu_fallback"] == ["bend"]
    assert made.summary["partitions"] == 2


@pytest.mark.parametrize(
    ("target", "group", "option", "value"),
    [
        ("qnn", "activations", "symmetric", True),
        ("qnn", "activations", "dynamic", True),
        ("qnn", "weights", "block_size", 32),
        ("rdk_x5", "activations", "symmetric", False),
        ("rdk_x5", "activations", "bits", "float"),
        ("rdk_x3", "activations", "bits", 16),
        ("coreml", "activations", "arithmetic", "integer"),
    ],
)
def test_a_choice_against_a_limit_is_refused(target, group, option, value):
    chosen = {group: {option: value}}

    for recipe in (chosen, {"overrides": [{"match": "*", **chosen}]}):
        with pytest.raises(pipeline.InputError, match=f"{group}.{option}"):
            recipe_for(Recipe.model_validate(recipe), load_target(target))


def test_a_target_file_may_limit_only_what_a_recipe_has():
    with pytest.raises(pipeline.InputError, match="Did you mean 'symmetric'"):
        load_target(
            {"name": "a", "accelerator": [], "quantization": {"weights": {"symetric": [1]}}}
        )
