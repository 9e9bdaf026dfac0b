"""`nnapi` and `coreml`, against the usability checker that onnxruntime ships."""

import random

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.tools import onnx_model_utils
from onnxruntime.tools.mobile_helpers import usability_checker as checker
from torch import nn

import pipeline
from tests import onnx_tools
from tests.analysis.placement.graphs import MAP, deploy, graph, off_accelerator, partitions, rounded
from tests.helpers import alarms, findings, row, rows
from tests.networks import Apply, conv

TARGETS = ("nnapi", "coreml", "coreml_neuralnetwork")


def checkers_count(model, target):
    if target == "nnapi":
        return checker.check_nnapi_partitions(model, True).num_partitions
    table = "mlprogram" if target == "coreml" else "neuralnetwork"
    found = checker.check_coreml_partitions(model, False, f"coreml_supported_{table}_ops.md")
    return found.num_partitions


def as_a_provider_gets_it(model, folder, batch_size=1):
    """With a fixed batch and after basic optimisation, as the checker's own command has it."""
    model = onnx.load_from_string(model.SerializeToString())
    onnx_model_utils.make_dim_param_fixed(model.graph, "batch", batch_size)
    onnx.save(model, folder / "fixed.onnx")
    onnx_model_utils.optimize_model(folder / "fixed.onnx", folder / "basic.onnx")
    return onnx.shape_inference.infer_shapes(onnx.load(folder / "basic.onnx"))


QDQ = f"""
    {rounded("x", "a")} b = Tanh(a) {rounded("b", "c")} e = Erf(c)
    {rounded("e", "d")} f = Softsign(d) {rounded("f", "g")} y = Add(g, c)
"""
RANK_6 = "a = Tanh(x) r = Reshape(a, six) b = Tanh(r) c = Reshape(b, four) y = Tanh(c)"
# Counted by hand, for NNAPI, MLProgram and NeuralNetwork.
GRAPHS = [
    ("a = Conv(x, w) e = Erf(a) y = Conv(e, w)", MAP, [2, 1, 2]),
    ("a = Conv(x, w) e = Softsign(a) b = Tanh(a) y = Add(e, b)", MAP, [2, 2, 2]),
    ("e = Softsign(x) a = Conv(x, w) b = Conv(e, w) y = Add(a, b)", MAP, [1, 1, 1]),
    ("a = Abs(x) b = Tanh(a) c = Erf(b) d = Tanh(c) e = Floor(d) y = Tanh(e)", MAP, [2, 2, 3]),
    ("y = Softsign(x) u = Softsign(y)", MAP, [0, 0, 0]),
    ("a = Conv(x, w) b = Softsign(a) y = Conv(b, w)", (1, 4, "h", "w"), [0, 2, 2]),
    ("a = Tanh(x) p = GlobalMaxPool(a) y = Conv(p, w)", (1, 4, "h", "w"), [1, 1, 1]),
]


@pytest.mark.parametrize(("body", "shape", "expected"), GRAPHS)
def test_partitions_are_the_checkers(body, shape, expected):
    model = graph(body, shape, six=np.array([1, 2, 2, 2, 4, 8]), four=np.array(MAP))

    assert [checkers_count(model, target) for target in TARGETS] == expected
    assert [partitions(deploy(model, target=target)) for target in TARGETS] == expected


# NNAPI's builders refuse what its table lists: a Tanh between quantizers, which leaves with them,
# and a Reshape of six axes.
@pytest.mark.parametrize(("body", "expected"), [(QDQ, [4, 3, 2]), (RANK_6, [2, 2, 2])])
def test_the_providers_source_counts_before_the_checker(body, expected):
    model = graph(body, six=np.array([1, 2, 2, 2, 4, 8]), four=np.array(MAP))

    assert [partitions(deploy(model, target=target)) for target in TARGETS] == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_partitions_are_the_checkers_on_random_branching_graphs(seed):
    rng, names, lines = random.Random(seed), ["x"], []
    for n in range(30):
        kind = rng.choice(["Add", "Mul", "Max", "Mean", "Tanh", "Erf", "Abs", "Softsign"])
        inputs = rng.choices(names[-4:], k=2 if kind in ("Add", "Mul", "Max", "Mean") else 1)
        lines.append(f"t{n} = {kind}({', '.join(inputs)})")
        names.append(f"t{n}")
    model = graph("\n".join(lines), outputs=", ".join(names[-4:]))

    found = [partitions(deploy(model, target=target)) for target in TARGETS]

    assert found == [checkers_count(model, target) for target in TARGETS]


def test_so_they_are_on_our_float_export_once_the_batch_is_fixed(forms, held_out, tmp_path):
    model = forms.float_onnx
    prepared = as_a_provider_gets_it(model.proto, tmp_path)

    for target in TARGETS:
        result = pipeline.deploy_device({"net": model}, held_out, target=target)
        assert partitions(result) == checkers_count(prepared, target), target


@pytest.mark.parametrize("how", ["", "dynamic"])
def test_so_they_are_on_other_tools_files(how, tmp_path):
    activation = nn.Tanh() if how else nn.Hardswish()  # onnxruntime expands the latter
    module = nn.Sequential(conv(), activation, conv(), Apply(torch.erf), conv(), nn.ReLU())
    inputs = {"x": torch.randn(2, 4, 8, 8)}
    file = onnx_tools.quantize(onnx_tools.export(module, inputs, tmp_path / "a.onnx"), inputs, how)
    prepared = as_a_provider_gets_it(onnx.load(file), tmp_path)

    for target in TARGETS:
        result = pipeline.deploy_device({"net": file}, inputs, target=target)
        assert partitions(result) == checkers_count(prepared, target), target


def test_nnapi_takes_the_integer_convs_of_a_qoperator_file(tmp_path):
    module = nn.Sequential(conv(), nn.Tanh(), conv(), Apply(torch.erf), conv(), nn.ReLU())
    inputs = {"x": torch.randn(2, 4, 8, 8)}
    file = onnx_tools.export(module, inputs, tmp_path / "a.onnx")

    result = pipeline.deploy_device(
        {"net": onnx_tools.quantize(file, inputs, "qoperator")}, inputs, target="nnapi"
    )

    # The Tanh lies between a DequantizeLinear and a QuantizeLinear, and so leaves like the Erf.
    assert (partitions(result), result.summary["mac_share"]["net"]) == (3, 1)


@pytest.mark.parametrize(
    ("target", "middle"),
    [
        ("coreml", "i = ArgMax<axis=1>(a) m = Cast<to=1>(i)"),
        ("coreml_neuralnetwork", "m = ReduceSum(a)"),
    ],
)
def test_a_slip_in_a_table_does_not_cost_an_operator(target, middle):
    """The tables have `ai.onnx:Argmax` and `ai.onnx.ReduceSum`, which the checker passes over."""
    assert partitions(deploy(graph(f"a = Tanh(x) {middle} y = Tanh(m)"), target=target)) == 1


STORED = {
    "line": (4, 4, 1),
    "cube": (4, 4, 1, 1, 1),
    "matrix": (8, 8),
    "slope": (4, 1, 1),
    "row": (8,),
    "sides": np.array([0, 0, 1, 1] * 2),
    "channels": np.array([0, 1, 0, 0] * 2),
    "crop": np.array([0, 0, -1, 0] * 2),
    "scales": np.array([1, 1, 2, 2], np.float32),
    "one": np.int64(1),
    "ones": np.array([1]),
}
LINE, CUBE, SQUARE = (1, 4, 8), (1, 4, 2, 2, 2), (8, 8)
BLOCKS = 'DepthToSpace<blocksize=2, mode="{}">(x)'
FLOOR = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , scales)'
# From the tables' notes, which the checker only prints: (target, taken, not taken).
NOTES = [
    ("nnapi", ("Conv(x, w)", MAP), ("Conv(x, line)", LINE)),
    ("nnapi", ("GlobalMaxPool(x)", MAP), ("GlobalMaxPool(x)", LINE)),
    ("nnapi", ("Conv(x, w)", MAP), ("Conv(x, x)", MAP)),
    ("nnapi", (BLOCKS.format("DCR"), MAP), (BLOCKS.format("CRD"), MAP)),
    ("nnapi", ("Gemm<transB=1>(x, x)", SQUARE), ("Gemm(x, x)", SQUARE)),
    ("nnapi", ("Pad(x, channels)", MAP), ("Pad(x, crop)", MAP)),
    ("nnapi", ("Pad(x, sides)", MAP), ('Pad<mode="edge">(x, sides)', MAP)),
    ("qnn", ("LpNormalization(x)", MAP), ("LpNormalization<p=1>(x)", MAP)),
    ("qnn", ("Gather<axis=1>(x, ones)", MAP), ("Gather<axis=1>(x, crop)", MAP)),
    ("coreml", ("Conv(x, line)", LINE), ("Conv(x, cube)", CUBE)),
    ("coreml", ("Gemm(x, matrix)", SQUARE), ("Gemm(x, x)", SQUARE)),
    ("coreml", ("ConvTranspose(x, w)", MAP), ('ConvTranspose<auto_pad="SAME_UPPER">(x, w)', MAP)),
    ("coreml", ("Pow(x, s)", MAP), ("Pow(x, one)", MAP)),
    ("coreml_neuralnetwork", ("MatMul(x, matrix)", MAP), ("MatMul(x, x)", MAP)),
    ("coreml_neuralnetwork", ("Gather<axis=1>(x, ones)", MAP), ("Gather<axis=1>(x, one)", MAP)),
    ("coreml_neuralnetwork", ("Pad(x, sides)", MAP), ("Pad(x, channels)", MAP)),
    ("coreml_neuralnetwork", ("PRelu(x, slope)", MAP), ("PRelu(x, row)", MAP)),
    ("coreml_neuralnetwork", (FLOOR, MAP), ("Resize(x, , scales)", MAP)),
]  # fmt: skip


@pytest.mark.parametrize(("target", "taken", "not_taken"), NOTES)
def test_a_tables_notes_are_rules(target, taken, not_taken):
    kept, broken = (
        row(deploy(graph(f"y = {call}", shape, **STORED), target=target), "placement")
        for call, shape in (taken, not_taken)
    )

    assert (kept["device"], broken["device"], broken["cause"]) == ("accelerator", "cpu", "limit")


def test_what_a_provider_lacks_runs_on_the_cpu_and_is_no_error():
    result = deploy(graph("a = Conv(x, w) e = Erf(a) y = Conv(e, w)"), target="nnapi")

    assert (off_accelerator(result), findings(result, "unsupported_op")) == (["e"], [])


def test_coreml_takes_no_quantizers_which_is_one_alarm(forms, held_out):
    result = pipeline.deploy_device(forms.onnx, held_out, target="coreml")

    (only,) = alarms(result)
    assert only.code == "cpu_fallback"
    assert row(result, "coverage")["mac_share"] == 0  # no dequantized bias or matrix is constant
    assert "QuantizeLinear" in only.cause
    assert rows(result, "placement", layer=only.layer, cause="quantization_form")
    layers = {layer for item in result.tables["placement"] for layer in item["covers"]}
    assert layers <= {
        member.layer for member in forms.float.layer_graph(held_out.first()).members()
    }


# What the runtime rewrites before a provider sees it. Counted by hand, as GRAPHS.
REWRITTEN = [
    # HardSigmoid | Mul | ReduceMean: the Mul is a partition, where NeuralNetwork lacks the others.
    ("a = Conv(x, w) h = HardSwish(a) m = ReduceMean(h, sides) y = Tanh(m)", [2, 1, 3]),
    # The Reshape gets quantizers after it too.
    (f"{rounded('x', 'a')} r = Reshape(a, flat) y = Tanh(r)", [1, 2, 2]),
]


@pytest.mark.parametrize(("body", "expected"), REWRITTEN)
def test_partitions_are_those_after_the_runtimes_rewriting(body, expected, tmp_path):
    stored = {"sides": np.array([2, 3]), "flat": np.array([1, 256])}
    model = graph(body, ("batch", 4, 8, 8), **stored)
    prepared = as_a_provider_gets_it(model, tmp_path)

    assert [checkers_count(prepared, target) for target in TARGETS] == expected
    assert [partitions(deploy(model, target=target)) for target in TARGETS] == expected


def test_a_linear_is_placed_as_the_gemm_between_reshapes_that_it_becomes():
    body = "m = MatMul(x, matrix) y = Add(m, row)"  # as written, NNAPI refuses ranks 4 and 2

    result = deploy(graph(body, ("batch", 4, 8, 8), matrix=(8, 8), row=(8,)), target="nnapi")

    assert row(result, "placement", device="accelerator")["ops"] == ["Reshape", "Gemm", "Reshape"]


def test_an_expanded_operator_keeps_its_layer_and_its_input_crosses_again():
    result = deploy(graph("a = Conv(x, w) h = HardSwish(a) y = Conv(h, w)"), target="nnapi")

    parts = [(item["op"], item["partition"]) for item in rows(result, "placement", layer="h")]
    assert parts == [("HardSigmoid", None), ("Mul", 1)]
    # x in and a out; then a and the gate in, and y out. Each is 256 floats.
    assert row(result, "coverage")["boundary_bytes"] == 5 * 1024
    assert {"x", "a", "y"} < {item["tensor"] for item in result.tables["boundaries"]}


def test_a_shape_that_only_the_file_states_is_fixed_with_its_batch():
    body = "p = GlobalAveragePool(x) shape = Shape(p) n = Abs(shape) r = Reshape(p, n) y = Tanh(r)"
    model = graph(body, ("batch", 4, "h", "w"))
    del model.graph.value_info[:]
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("r", 1, ("batch", 4, 1, 1)))

    assert row(deploy(model, target="nnapi"), "placement", layer="y")["device"] == "accelerator"


def test_float16_gets_none_of_the_casts_that_the_cpu_would_add():
    model = graph(
        "h = Cast<to=10>(x) a = Conv(h, half) e = Softsign(a) y = Conv(e, half)",
        half=np.ones((4, 4, 1, 1), np.float16),
    )

    result = deploy(model, target="coreml")

    assert row(result, "partitions", partition=0)["bytes_out"] == 2 * 256
