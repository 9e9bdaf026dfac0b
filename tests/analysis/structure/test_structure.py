"""check_shared and check_fused."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import pipeline
from pipeline import check_fused, check_shared
from pipeline.analysis.structure import fused as fused_analysis
from pipeline.quantize.capture import to_graph
from tests import networks
from tests.helpers import alarms, findings, row
from tests.networks import Forward, conv


def calls(result):
    return {item["layer"]: item["calls"] for item in result.tables["calls"]}


def patterns(result):
    return {tuple(item["layers"]): item["fusable"] for item in result.tables["patterns"]}


def test_shared_and_unused_modules_are_flagged():
    module = networks.SharedRelu()
    module.spare = nn.Linear(2, 2)

    result = check_shared(module, networks.images())

    assert calls(result) == {"conv1": 1, "bn1": 1, "conv2": 1, "bn2": 1, "relu": 2, "spare": 0}
    assert [(f.code, f.layer) for f in alarms(result)] == [
        ("shared_op", "relu"),
        ("unused_op", "spare"),
    ]


@pytest.mark.parametrize("form", ["fused", "calib", "int8", "onnx"])
def test_calls_are_counted_in_exported_forms(form, forms, held_out):
    result = check_shared(getattr(forms, form), held_out)

    assert (calls(result)["3.relu"], calls(result)["3.conv1"], calls(result)["3.bn1"]) == (2, 1, 1)
    assert [finding.layer for finding in findings(result, "shared_op")] == ["3.relu"]


def test_a_module_whose_weights_are_read_without_a_call_is_not_unused():
    parts = {"attention": nn.MultiheadAttention(8, 2), "table": nn.Linear(8, 8)}
    module = Forward(lambda m, x: F.linear(m.attention(x, x, x)[0], m.table.weight), **parts)

    result = check_shared(module, torch.ones(2, 3, 8))

    assert calls(result) == {"attention": 1, "table": 0}
    assert result.findings == []


def test_an_unused_identity_is_only_a_note():
    module = Forward(lambda m, x: x + 1, drop_path=nn.Identity())

    result = check_shared(module, torch.ones(2, 1))

    assert [(finding.code, finding.severity) for finding in result.findings] == [
        ("unused_op", "info")
    ]


def test_a_branch_that_only_a_later_batch_takes_is_not_unused():
    module = Forward(
        lambda m, x: m.high(x) if x.sum() > 0 else m.low(x), high=nn.ReLU(), low=nn.Tanh()
    )

    result = check_shared(module, [torch.ones(2, 1), -torch.ones(2, 1)])

    assert calls(result) == {"high": 1, "low": 1}


def test_a_second_call_that_only_the_last_batch_makes_is_counted():
    module = Forward(lambda m, x: m.act(x if x.sum() > 0 else m.act(x)), act=nn.Tanh())

    result = check_shared(module, [torch.ones(2, 1)] * 3 + [-torch.ones(2, 1)])

    assert calls(result) == {"act": 2}


def test_the_leaf_rule_can_be_replaced():
    result = check_shared(
        networks.siamese(), networks.images(), is_leaf=lambda part: isinstance(part, nn.Sequential)
    )

    assert calls(result) == {"tower": 2}


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_shared_relu_blocks_its_patterns_but_not_the_folding(as_graph, held_out):
    model = pipeline.load_model(networks.settled(networks.SharedRelu()))

    result = check_fused(to_graph(model, held_out) if as_graph else model, held_out)

    assert patterns(result) == {
        ("conv1", "bn1"): True,
        ("conv1", "bn1", "relu"): False,
        ("conv2", "bn2", ":add"): True,
        ("conv2", "bn2", ":add", "relu"): False,
    }
    assert row(result, "patterns", layers=["conv1", "bn1", "relu"])["reason"].startswith("relu ")
    assert row(result, "verification")["keeps_output"] is True
    causes = {tuple(found.covers): found.cause for found in findings(result, "unfused")}
    assert (causes["conv1", "bn1"], causes["conv1", "bn1", "relu"]) == ("fusable", "structure")


def test_a_conv_that_also_feeds_a_skip_branch_is_not_fusable():
    def forward(m, x):
        y = m.conv(x)
        return m.relu(y) + y

    result = check_fused(Forward(forward, conv=conv(), relu=nn.ReLU()), networks.images())

    assert not any(patterns(result).values())
    assert ":add" in row(result, "patterns", layers=["conv", "relu"])["reason"]  # the other reader
    assert {found.cause for found in findings(result, "unfused")} == {"structure"}


@pytest.mark.parametrize("as_graph", [False, True])
def test_patterns_follow_the_data_and_not_the_order_of_definition(as_graph, held_out):
    parts = {"a": conv(), "bn": nn.BatchNorm2d(4), "b": conv(), "skip": nn.Dropout()}
    module = Forward(lambda m, x: F.relu6(m.skip(m.bn(m.b(m.a(x))))), **parts)

    model = pipeline.load_model(module)

    result = check_fused(to_graph(model, held_out) if as_graph else model, held_out)

    assert patterns(result) == {("b", "bn", ":relu6"): True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (networks.other_ranks, [("conv3", "bn3"), ("conv1", "bn1", ":relu"), ("fc", "bn0")]),
        (networks.transposed, [("0", "1", "2"), ("3", "4")]),
        (networks.functional_ops, [("a", ":relu"), ("b", ":add", ":relu#1"), ("c", ":hardtanh")]),
        (networks.siamese, [("tower.0", "tower.1", "tower.2")]),
    ],
)
def test_every_kind_of_pattern_is_found_and_keeps_the_output(factory, expected, held_out):
    result = check_fused(networks.build(factory), held_out)

    assert patterns(result) == dict.fromkeys(expected, True)
    assert row(result, "verification")["keeps_output"] is True


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (networks.one_conv_two_norms(), "weights of conv are shared"),
        (nn.Sequential(conv(), nn.BatchNorm2d(4, track_running_stats=False)), "each batch's own"),
        (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm2d(4)), "last axis"),
        (
            Forward(
                lambda m, x: m.norm(nn.functional.conv2d(x, m.conv.weight.tanh())),
                conv=conv(),
                norm=nn.BatchNorm2d(4),
            ),
            "at run time",
        ),
        (Forward(lambda m, x: (y := m.conv(x), y.relu()), conv=conv()), "also an output"),
    ],
)
def test_a_blocked_pattern_says_why(module, cause):
    first = check_fused(module, networks.images()).tables["patterns"][0]

    assert first["fusable"] is False
    assert cause in first["reason"]


def test_adding_a_constant_is_no_residual_add():
    module = Forward(lambda m, x: (m.conv(x) + 1).relu(), conv=conv())

    assert patterns(check_fused(module, networks.images())) == {}


@pytest.mark.parametrize("form", ["fused", "calib", "int8", "onnx"])
def test_nothing_is_left_to_fuse_in_the_models_that_we_make(form, forms, held_out):
    result = check_fused(getattr(forms, form), held_out)

    assert [(item["fused"], item["fusable"]) for item in result.tables["patterns"]] == [
        (True, False)
    ] * 3
    assert result.findings == []


def test_a_fusion_that_changes_the_output_is_caught(forms, held_out, monkeypatch):
    monkeypatch.setattr(fused_analysis, "fuse", lambda model, data: forms.calib)

    result = check_fused(forms.float, held_out)

    assert [finding.code for finding in alarms(result)] == ["fusion_changes_output"]


def test_a_model_that_cannot_be_exported_still_gets_its_patterns():
    module = Forward(lambda m, x: m.conv(x).relu() if x.sum() > -1e9 else x, conv=conv())

    result = check_fused(module, networks.images())

    assert patterns(result) == {("conv", ":relu"): True}
    assert row(result, "verification")["keeps_output"] is None
    assert "test_structure.py" in row(result, "verification")["reason"]  # the line to blame
