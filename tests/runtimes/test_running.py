"""The graph that onnxruntime runs, and its profile, under the shared layer names."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import pipeline
from pipeline.analysis.lineup import line_up
from pipeline.profiling.ops.events import Detail, Plan
from pipeline.quantize.onnx_export import to_onnx
from pipeline.runtimes.onnxruntime.running.graph import running
from tests import networks, onnx_tools
from tests.helpers import run_onnx


def nodes_of(model):
    with running(pipeline.load_model(model)) as graph:
        return graph.nodes


def covers(node):
    return [member.layer for member in node.members]


def parsed(text, **stored):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in stored.items())
    return model


def profiled(model, inputs, **plan):
    named, data = line_up([model], pipeline.load_data(inputs, batch_size=len(inputs)))
    plan = Plan(**{"detail": Detail.of("detailed"), "repeat": 1, **plan})
    return named["model0"].backend.profile(named["model0"], data.first(), plan)


def test_it_is_the_graph_that_a_plain_session_runs(forms, tmp_path):
    for model in (forms.float_onnx, forms.onnx):
        run_onnx(model.proto, networks.images(), tmp_path / "plain.onnx")

        plain = onnx.load(tmp_path / "plain.onnx").graph.node
        assert Counter(
            (n.node.op_type, n.name.partition("_token")[0]) for n in nodes_of(model)
        ) == (Counter((node.op_type, node.name.partition("_token")[0]) for node in plain))


def test_integer_kernels_and_conversions_carry_their_layers(forms):
    found = nodes_of(forms.onnx)

    assert [(n.kernel, covers(n)) for n in found if n.kernel.startswith(("QL", "QG"))] == [
        ("QLinearConv", ["0", "1", "2"]),
        ("QLinearConv", ["3.conv1", "3.bn1", "3.relu"]),
        ("QLinearConv", ["3.conv2", "3.bn2"]),
        ("QLinearAdd", ["3:add", "3.relu"]),
        ("QGemm", ["7"]),
    ]
    assert [(n.kernel, covers(n)[0]) for n in found if n.role == "conversion"] == [
        ("QuantizeLinear", "0"),
        ("Transpose", "0"),
        ("Transpose", "4"),
    ]
    assert {n.role for n in found if "Pool" in n.kernel} == {"integer"}
    assert {n.provider for n in found} == {"CPUExecutionProvider"}


def test_a_fused_float_kernel_covers_what_it_took_in(tmp_path):
    """Wide enough for the blocked layout, in which no tensor between the convs keeps its name."""

    def forward(m, x):
        x = m.stem(x).relu()
        return m.last(m.act(m.b(m.a(x).relu()) + m.skip(x)))

    convs = {name: networks.conv(16, 16) for name in ("stem", "a", "b", "skip", "last")}
    module = networks.Forward(forward, act=nn.ReLU(), **convs).eval()
    path = onnx_tools.export(module, {"x": torch.randn(2, 16, 4, 4)}, tmp_path / "m.onnx")

    found = [covers(node) for node in nodes_of(path) if node.role == "float"]

    assert Counter(layer for own in found for layer in own) == Counter(
        [*convs, ":relu", ":relu#1", ":add", "act"]
    )
    assert all(len(set(own) & set(convs)) == 1 for own in found if own[0] != ":add")
    assert [own for own in found if own[0] in ("stem", "a", "last")] == [
        ["stem", ":relu"],
        ["a", ":relu#1"],
        ["last"],
    ]


def test_the_rescaling_of_a_dynamic_conv_is_conversion(tmp_path):
    inputs = {"x": networks.images()}
    module = nn.Sequential(networks.conv(), nn.ReLU()).eval()
    path = onnx_tools.export(module, inputs, tmp_path / "m.onnx")

    found = nodes_of(onnx_tools.quantize(path, inputs, "dynamic"))

    assert sorted((covers(node), node.role, node.kernel) for node in found) == [
        (["0"], "conversion", "Cast"),
        (["0"], "conversion", "DynamicQuantizeLinear"),
        (["0"], "conversion", "Mul"),
        (["0"], "conversion", "Mul"),
        (["0"], "float", "Add"),
        (["0"], "integer", "ConvInteger"),
        (["1"], "float", "Relu"),
    ]


def test_nodes_with_no_names_and_an_operator_that_the_runtime_expands():
    model = parsed("g (float[N,4] x) => (float[N,4] y) { a = Exp(x)  b = Mish(a)  y = Sin(b) }")

    found = nodes_of(model)

    layers = list(dict.fromkeys(covers(node)[-1] for node in found))
    assert layers == ["a", "b", "y"]
    assert [node.kernel for node in found if covers(node) != ["b"]] == ["Exp", "Sin"]


def test_an_expanded_operator_between_quantizers_is_not_taken_for_part_of_the_conv(tmp_path):
    module, inputs = (
        nn.Sequential(networks.conv(), nn.Hardswish(), networks.conv()),
        {"x": networks.images()},
    )
    path = onnx_tools.export(module, inputs, tmp_path / "m.onnx")

    found = nodes_of(onnx_tools.quantize(path, inputs, "qdq"))

    working = [node for node in found if node.role != "conversion"]
    assert [covers(node) for node in working if "Conv" in node.kernel] == [["0"], ["2"]]
    assert {covers(node)[-1] for node in working if "Conv" not in node.kernel} == {"1"}


def test_a_loops_time_is_not_counted_twice():
    model = parsed(
        """g (float[N,64] x) => (float[N,64] y) {
            y = Loop(three, "", x)
                <body = b (int64 i, bool c, float[N,64] v) => (bool d, float[N,64] u)
                { d = Identity(c)  u = MatMul(v, w) }>
        }""",
        three=np.array(3),
        w=np.eye(64, dtype=np.float32),
    )

    (window,) = profiled(model, torch.ones(5, 64), active=1)

    (step,) = window.steps
    products = [event for event in step if event.kernel == "MatMul"]
    assert [(event.layer, event.flops) for event in products] == [("y", 2 * 5 * 64 * 64)] * 3
    (whole,) = (event for event in window.trace["traceEvents"] if event["name"] == "model_run")
    assert sum(event.self_ms for event in step) == pytest.approx(whole["dur"] / 1000)


def test_the_profile_follows_the_schedule_and_counts_each_layers_flops(forms):
    for model in (forms.float_onnx, forms.onnx):
        windows = profiled(model, networks.images(3), skip_first=2, wait=1, active=2, repeat=3)

        assert [len(window.steps) for window in windows] == [2, 2, 2]
        conv, linear = 2 * (3 * 4 * 8 * 8) * (4 * 3 * 3), 2 * 3 * 64 * 5
        assert {e.covers[0]: e.flops for e in windows[2].steps[1] if e.flops} == {
            "0": conv,
            "3.conv1": conv,
            "3.conv2": conv,
            "7": linear,
        }
        (last,) = (event for event in windows[0].steps[0] if event.layer == "7" and event.flops)
        assert (last.allocated_bytes, json.loads(last.shapes)[0]) == (3 * 5 * 4, [3, 64])
        names = Counter(event["name"] for event in windows[1].trace["traceEvents"])
        assert (names["model_run"], names["7/Gemm_kernel_time"]) == (2, 2)


def test_a_layer_that_a_quantizer_has_partly_replaced_is_covered_once(tmp_path):
    """quantize_dynamic drops the MatMul's layer id, and keeps that of the bias's Add."""
    x = torch.randn(2, 3, 8)
    module = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval()
    onnx.save(
        to_onnx(pipeline.load_model(module), pipeline.load_data(x)).proto, tmp_path / "m.onnx"
    )

    found = nodes_of(onnx_tools.quantize(tmp_path / "m.onnx", {"x": x}, "dynamic"))

    assert [covers(node) for node in found if node.role == "integer"] == [["0"]]


def test_the_users_names_are_the_same_in_every_table(forms):
    models = {"m": pipeline.load_model(forms.onnx.proto, names={"3": "block"})}
    images = networks.images(2)

    tables = [
        pipeline.kernels(models, images).tables["kernels"],
        pipeline.profile_ops(models, images, skip_first=0, active=1, repeat=1).tables["layers"],
    ]

    for table in tables:
        convs = {name for row in table for name in row["covers"] if "conv" in name}
        assert convs == {"block.conv1", "block.conv2"}
