"""Reading layers must not change the model, the batch, or what is read."""

import copy

import pytest
import torch
import torch.ao.quantization as legacy
from torch import nn

import pipeline
from pipeline.data.batch import Batch
from pipeline.models.layer_graph import Tap
from pipeline.quantize.capture import to_graph
from tests import networks
from tests.foreign_graphs import exported, x86_needs_strict_export
from tests.helpers import alarms, assert_unchanged, row, rows, snapshot

ANALYSES = ["featuremap_similarity", "compare_weights", "evaluate", "check_shared", "check_fused"]


def negating_conv():
    layer = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.constant_(layer.weight, -1)
    return layer


def relu_in_place(m, x):
    x *= 1  # a write to the caller's tensor, unless it was copied
    return m.relu(m.conv(x))


def add_in_place(m, x):
    y = m.conv(x)
    y += 10
    x.zero_()
    return y


@pytest.mark.parametrize("forward", [relu_in_place, add_in_place])
@pytest.mark.parametrize("as_graph", [False, True])
def test_a_later_in_place_op_does_not_reach_the_tapped_tensor(forward, as_graph):
    module = networks.Forward(forward, conv=negating_conv(), relu=nn.ReLU(inplace=True))
    given = torch.tensor([1.0, 2.0]).reshape(2, 1, 1, 1)
    model = pipeline.load_model(module)
    model = to_graph(model, pipeline.load_data(given)) if as_graph else model
    tap = Tap("conv", 0, "")

    kept = model.trace(Batch((given,)), [tap]).layers[tap]

    assert (kept.min(), kept.max()) == (-2, -1)
    assert given.flatten().tolist() == [1, 2]


def test_the_error_of_a_conv_is_measured_before_an_in_place_relu():
    reference = nn.Sequential(negating_conv(), nn.ReLU(inplace=True))
    candidate = copy.deepcopy(reference)
    nn.init.constant_(candidate[0].weight, -1.5)
    given = torch.tensor([1.0, 2.0]).reshape(2, 1, 1, 1)

    result = pipeline.featuremap_similarity([reference, candidate], given)

    assert row(result, "layers", layer="0")["max_abs_error"] == 1  # -2 against -3
    assert row(result, "layers", layer="1")["state"] == "identical"
    assert given.flatten().tolist() == [1, 2]


def eager_qat(module):
    prepared = legacy.QuantWrapper(copy.deepcopy(module)).train()
    prepared.qconfig = legacy.get_default_qat_qconfig("x86")
    return legacy.QuantWrapper(module), legacy.prepare_qat(prepared)


def pt2e_qat(module):
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    strict = x86_needs_strict_export()
    graph = exported(module, networks.images(4), any_batch=True, strict=strict).module()
    config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
    return module, prepare_qat_pt2e(
        copy.deepcopy(graph), x86.X86InductorQuantizer().set_global(config)
    )


@pytest.mark.parametrize("prepare", [eager_qat, pt2e_qat])
def test_observers_left_on_do_not_learn_from_an_analysis(prepare):
    reference, fake = prepare(nn.Sequential(networks.conv(), nn.ReLU(), networks.conv()).eval())
    fake(torch.rand(32, 4, 8, 8) * 2 - 1)
    before = snapshot(fake)
    wide = torch.rand(8, 4, 8, 8) * 200 - 100

    first, second = (pipeline.featuremap_similarity([reference, fake], wide) for _ in range(2))

    assert_unchanged(fake, before)
    assert first == second
    assert row(first, "outputs")["sqnr_db"] < 3  # nearly everything is clipped
    assert [finding.code for finding in alarms(first)][:1] == ["divergence"]


@pytest.mark.slow
def test_a_qat_graph_that_still_holds_its_batch_norm_raises_no_alarm():
    from torchao.quantization.pt2e import move_exported_model_to_eval

    reference, fake = pt2e_qat(networks.settled(nn.Sequential(networks.conv(), nn.BatchNorm2d(4))))
    move_exported_model_to_eval(fake)(networks.images())

    result = pipeline.featuremap_similarity([reference, fake], networks.images())

    assert [item["covers"] for item in result.tables["layers"]] == [["0", "1"]]
    assert all(item["sqnr_db"] > 30 for item in result.tables["layers"])


@pytest.mark.parametrize("analysis", ANALYSES)
def test_a_model_in_training_mode_is_left_as_it_was(analysis):
    module = nn.Sequential(networks.conv(), nn.BatchNorm2d(4), nn.Dropout(0.5), nn.ReLU()).train()
    module[3].eval()
    before = snapshot(module)

    result = getattr(pipeline, analysis)([module, module], networks.images())

    assert_unchanged(module, before)
    assert alarms(result) == []


def test_a_model_in_training_mode_is_identical_to_itself():
    module = nn.Sequential(networks.conv(), nn.BatchNorm2d(4), nn.Dropout(0.5)).train()

    result = pipeline.featuremap_similarity([module, module], networks.images())

    assert [item["state"] for item in result.tables["layers"]] == ["identical"] * 3


def test_a_model_that_raises_is_left_as_it_was():
    module = nn.Sequential(nn.BatchNorm2d(4), nn.Linear(3, 3)).train()
    before = snapshot(module)

    with pytest.raises(RuntimeError, match="shapes"):
        pipeline.featuremap_similarity([module, module], networks.images())

    assert_unchanged(module, before)


def test_nested_outputs_get_a_row_for_each_tensor():
    module = networks.build(networks.nested_output)

    result = pipeline.featuremap_similarity([module, module], networks.images())

    paths = [item["output"] for item in result.tables["outputs"]]
    assert paths == ["maps.0", "maps.1", "found.scores", "where"]
    assert row(result, "outputs", output="where")["mismatches"] == 0
    assert [item["output"] for item in rows(result, "layers", layer=":max")] == ["0", "1"]


def test_torchscript_is_refused():
    script = getattr(torch.jit, "script", None)  # torch 2.16 keeps only the class
    scripted = script(nn.Linear(2, 2)) if script else torch.jit.ScriptModule()

    with pytest.raises(pipeline.InputError, match="TorchScript"):
        pipeline.load_model(scripted)
