"""ExecuTorch's kernels, profile, memory and partitions, on its real kernels."""

import pytest
import torch
from torch import nn

import pipeline
from pipeline.models.layer_graph import Kind, Member
from pipeline.profiling.memory.heap import heap_rise
from pipeline.profiling.ops.events import Detail, Plan
from pipeline.runtimes.executorch import library, lowering, profile
from pipeline.runtimes.executorch.operators import Node, op_of
from pipeline.runtimes.executorch.patterns import for_xnnpack
from pipeline.runtimes.executorch.profile import TABLE, Kernel, pair
from pipeline.runtimes.readings import Value, is_heavy
from pipeline.shipping.source import deployed
from tests import networks

pytestmark = pytest.mark.slow

# Of the shared network, on 8 × 8 pixels.
MACS = {"relu": 64 * 16 * 4 * 9, "conv": 64 * 16 * 16 * 9, "fc": 1024 * 5}
PLAN = Plan(skip_first=0, warmup=1, active=2, repeat=2, detail=Detail(flops=True))


@pytest.fixture(scope="module")
def saved(int8_pte, tmp_path_factory):
    return int8_pte.save(tmp_path_factory.mktemp("saved"))


@pytest.fixture(scope="module")
def reopened(saved):
    return pipeline.load_model(saved)


@pytest.fixture(scope="module")
def foreign(int8_pte, tmp_path_factory):
    path = tmp_path_factory.mktemp("foreign") / "model.pte"
    path.write_bytes(int8_pte.program)
    return pipeline.load_model(path)


def test_a_saved_program_has_its_kernels_under_the_float_models_names(reopened):
    found = reopened.backend.kernels(reopened)
    rows = {it.layer: it for it in found.layers}
    assert {name: (it.op, it.integer, it.provider) for name, it in rows.items()} == {
        "relu": ("Conv", True, "xnnpack"),
        "conv": ("Conv", True, "xnnpack"),
        ":add": ("Add", True, "xnnpack"),
        "erf": ("Erf", False, "portable"),
        ":flatten": ("Reshape", False, "xnnpack"),
        "fc": ("Gemm", True, "xnnpack"),
    }
    assert rows["relu"].covers == ["stem", "bn", "relu"]
    assert rows["erf"].float_kind == "no_integer_form"
    assert rows["conv"].stored_bytes == 16 * 16 * 9 + 4 * 16  # int8 weights, and an int32 bias
    assert (found.counts["quantized_layers"], found.counts["integer_kernels"]) == (3, 3)
    # The input is quantized and gets its channels last, and the sum goes back.
    converting = [it.layer for it in found.nodes if it.role == "conversion"]
    assert converting[:4] == ["relu", "relu", ":add", ":add"]


def test_a_float_program_has_no_integer_kernel(float_pte):
    found = float_pte.backend.kernels(float_pte)
    assert [it.integer for it in found.layers] == [False] * 6
    assert (found.counts["quantized_layers"], found.counts["integer_kernels"]) == (0, 0)


def test_layers_whose_kernels_are_in_doubt_are_null(float_pte, net, monkeypatch):
    monkeypatch.setattr(profile, "_fits", lambda kernel, node: not is_heavy(node.op))
    rows = float_pte.backend.kernels(float_pte).layers
    assert {it.layer for it in rows if it.kernel is None and it.integer is None} == set(MACS)
    assert (
        "layer" in float_pte.backend.profile(float_pte, net.held_out.first(), PLAN)[0].not_measured
    )


def test_each_profiled_step_has_every_layer_and_its_flops(reopened, net):
    windows = reopened.backend.profile(reopened, net.held_out.first(), PLAN)
    assert [len(it.steps) for it in windows] == [2, 2]
    for step in (step for window in windows for step in window.steps):
        assert {it.layer: it.flops // 2 for it in step if it.flops} == MACS
        assert [it.role for it in step if it.layer == "erf"] == ["float"]
    assert "layer" not in windows[0].not_measured


def test_a_program_without_its_graph_is_read_by_operator(foreign, net):
    found = foreign.backend.kernels(foreign)
    integer = [it.layer for it in found.layers if it.integer]
    assert integer == ["Conv2d#1", "Conv2d#2", "Add#1", "FullyConnected#1"]
    window = foreign.backend.profile(foreign, net.held_out.first(), PLAN)[0]
    assert [it.flops // 2 for it in window.steps[0] if it.flops] == list(MACS.values())
    placed = pipeline.deploy_device({"pte": foreign}, net.held_out).tables["placement"]
    assert [(it["op"], it["cause"]) for it in placed if it["cause"]] == [("Erf", "unlisted")]


@pytest.mark.skipif(heap_rise(list) is None, reason="the heap is counted with glibc")
def test_memory_counts_what_xnnpack_holds_beside_the_plan(float_pte, net):
    batch, runtime = net.held_out.first(), float_pte.backend
    usage, layers = runtime.memory(float_pte, batch, 1), runtime.layer_memory(float_pte, batch, 1)
    weights = {"relu": 4 * (16 * 36 + 16), "conv": 4 * (16 * 144 + 16), "fc": 4 * (5120 + 5)}
    assert {it.layer: it.weight_bytes for it in layers if it.weight_bytes} == weights
    assert [it.output_bytes for it in layers] == [4096] * 5 + [20]
    # Packing pads the 5 outputs to a tile of up to 64.
    assert sum(weights.values()) <= usage.weight_bytes < 400_000
    assert usage.input_bytes == 1024
    # The plan holds the input and the output of erf, and the workspace both addends.
    assert 2 * 4096 + 2 * 4096 <= usage.activations.peak_bytes < 200_000


def test_with_no_target_the_partitions_are_the_real_ones(reopened, net):
    models = {"float": net.model, "pte": reopened}
    result = pipeline.deploy_device(models, net.held_out)
    assert (result.summary["estimate"], result.summary["partitions"]) == (False, {"pte": 2})
    assert not any(it.estimated or it.example for it in result.measurements)
    placed = [(it["layer"], it["partition"]) for it in result.tables["placement"]]
    assert placed == [
        ("relu", 0),
        ("conv", 0),
        (":add", 0),
        ("erf", None),
        (":flatten", 1),
        ("fc", 1),
    ]
    parts = [(it["macs"], it["bytes_in"], it["bytes_out"]) for it in result.tables["partitions"]]
    assert parts == [(MACS["relu"] + MACS["conv"], 1024, 4096), (MACS["fc"], 4096, 20)]
    said = [(it.code, it.severity, it.layer) for it in result.findings]
    assert said == [("cpu_fallback", "warning", "erf")]


def test_with_a_target_its_graph_is_judged_by_the_rules(float_pte, foreign, net):
    target = {"name": "convs", "accelerator": ["Conv", "Relu"], "unlisted": "cpu"}
    models = {"pte": float_pte, "foreign": foreign}
    result = pipeline.deploy_device(models, net.held_out, target=target, require_graph=False)
    assert (result.summary["estimate"], result.summary["partitions"]) == (True, {"pte": 1})
    assert [it.model for it in result.findings if it.code == "not_placed"] == ["foreign"]


def test_a_refused_operator_has_the_partitioners_reason(net):
    def forward(m, x):
        x = m.conv(m.conv(m.norm(x)))
        return torch.add(x, x.sigmoid(), alpha=2)

    module = networks.Forward(forward, norm=nn.BatchNorm2d(4), conv=networks.conv())
    model = deployed(pipeline.load_model(networks.settled(module)), net.calibration, "executorch")
    rows = pipeline.deploy_device({"pte": model}, net.held_out).tables["placement"]
    assert [(it["layer"], it["call"], it["cause"]) for it in rows] == [
        ("norm", 0, None),  # which XNNPACK makes a conv of
        ("conv", 0, None),
        ("conv", 1, None),
        (":sigmoid", 0, None),
        (":add", 0, "limit"),
    ]
    assert "alpha" in rows[-1]["reason"]


def test_a_program_that_was_never_delegated_falls_back_whole(int8_pte, net, tmp_path):
    library.bindings()
    from executorch import exir

    program = lowering.exported(for_xnnpack(int8_pte.graph.module), int8_pte.shapes)
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    path = tmp_path / "portable.pte"
    path.write_bytes(exir.to_edge(program, compile_config=config).to_executorch().buffer)
    model = pipeline.load_model(path)
    found = model.backend.kernels(model)
    assert [it.causes for it in found.layers if it.causes] == [["not_delegated"]] * 3
    assert (found.counts["quantized_layers"], found.counts["integer_kernels"]) == (3, 0)
    (row,) = pipeline.deploy_device({"pte": model}, net.held_out).tables["coverage"]
    assert (row["partitions"], row["macs"], row["mac_share"]) == (0, sum(MACS.values()), 0)


def paired(names, *nodes):
    """Each node is `layer:name`, with a `+` where it clamps. Gives each kernel's layers."""
    made = []
    for text in nodes:
        layer, name = text.rstrip("+").split(":")
        role = "conversion" if name == "Convert" else "float"
        operands, members = [Value("", (), "float32")] * 2, (Member(layer, 0, name, Kind.OTHER),)
        made.append(Node(name, op_of(name), operands, [], 0, members, role, clamps="+" in text))
    kernels = [Kernel(name, 0, 0) for name in names]
    pair(kernels, made)
    return [" ".join(member.layer for member in it.members) for it in kernels]


LINEAR, ADD, CLAMP = "Fully Connected (NC, F32) GEMM", "Add (ND)", "Clamp (NC)"


@pytest.mark.parametrize(
    ("names", "nodes", "layers"),
    [
        # A 1×1 conv runs as a linear, and takes in the clamp after it. An add's clamp runs apart.
        ([LINEAR, ADD, CLAMP], ["a:Conv2d", "b:Clamp", "c:Add+"], ["a", "c", "c"]),
        # The linears tell which of two adds is gone.
        ([LINEAR, ADD], ["a:Add", "b:FullyConnected", "c:Add"], ["b", "c"]),
        ([ADD], ["a:Add", "b:Add"], [""]),
        ([LINEAR], ["a:Conv2d", "b:Conv2d"], [""]),
        (["Fully Connected (NC, QS8, QC8W) GEMM"], ["a:FullyConnected"], [""]),
        (["Multiply (ND)", "Square (NC)"], ["a:Div", "b:Multiply"], ["a", "b"]),
        ([TABLE], ["a:Convert", "b:Sigmoid", "c:Multiply", "d:Convert"], ["b c"]),
        ([TABLE, TABLE], ["a:Sigmoid", "b:Tanh"], ["", ""]),
    ],
)
def test_a_kernel_gets_a_layer_only_where_that_is_certain(names, nodes, layers):
    assert paired(names, *nodes) == layers
