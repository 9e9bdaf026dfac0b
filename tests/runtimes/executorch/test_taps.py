"""A program's own tensors, and how they are held against its simulation."""

import copy

import pytest
import torch
from torch import nn

import pipeline
from pipeline.models.graph import nodes
from pipeline.models.graph.model import GraphModel
from pipeline.models.layer_graph import Tap
from tests.helpers import alarms, findings, row, rows, sqnr_db
from tests.recipes import minmax

pytestmark = pytest.mark.slow


def with_other_weights(model, layer_number):
    """Its programs are as they were, so they are a wrong lowering of its graph."""
    module = copy.deepcopy(model.graph.module)
    convs = [node for node in module.graph.nodes if nodes.op_name(node) == "conv2d"]
    nodes.constant_value(convs[layer_number].args[1].args[0])[:4].neg_()
    assert model.program
    changed = copy.copy(model)
    changed.graph = GraphModel(module, model.provenance)
    return changed


def test_its_layers_are_compared_under_the_float_names(net, int8_pte):
    result = pipeline.featuremap_similarity({"float": net.model, "pte": int8_pte}, net.held_out)

    layers = {it["layer"]: it for it in rows(result, "layers")}
    assert layers["relu"]["covers"] == ["stem", "bn", "relu"]
    assert all(25 < layers[name]["sqnr_db"] < 60 for name in ("relu", "conv", "fc"))
    assert result.summary["tapped_against_untouched"]["pte"]["state"] == "identical"
    assert not alarms(result)


def test_a_sound_program_is_tapped_only_on_request(net, int8_pte):
    quick, full = (pipeline.kernels(int8_pte, net.held_out, by_layer=it) for it in (None, True))

    assert row(quick, "simulation")["sqnr_db"] is None or row(quick, "simulation")["sqnr_db"] > 40
    assert row(quick, "simulation")["layers_checked"] is None
    assert not rows(quick, "simulation_layers")
    assert {"relu", "conv", "fc"} <= {it["layer"] for it in rows(full, "simulation_layers")}
    assert row(full, "simulation")["mismatched_layers"] == 0
    assert not findings(quick, "runtime_mismatch") + findings(full, "runtime_mismatch")


def test_a_wrong_lowering_is_named_by_its_layer(net, int8_pte):
    result = pipeline.kernels(with_other_weights(int8_pte, 1), net.held_out)

    assert [it.layer for it in findings(result, "runtime_mismatch")] == ["conv"]
    assert [it["layer"] for it in rows(result, "simulation_layers", mismatch=True)] == ["conv"]


@pytest.fixture(scope="module")
def tokens():
    """Texts of several lengths, whose first token is a hundred times the others."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh()).eval()
        texts = [torch.randn(1, length, 8) / 10 for length in (3, 5, 4, 6)]
    for text in texts:
        text[:, 0] *= 100
    data = pipeline.load_data(texts, batch_size=1)
    recipe = minmax(activations={"dynamic": True})
    return module, data, pipeline.quantize(module, data, recipe=recipe, runtime="executorch").model


def test_a_range_for_each_row_is_no_mismatch(tokens):
    module, data, model = tokens
    batch, linear = data.first(), Tap("0", 0, "")
    exact = module[0](batch.inputs[0]).detach()
    real, simulated = (it.trace(batch, [linear]).layers[linear] for it in (model, model.graph))
    assert sqnr_db(exact[:, 1:], real[:, 1:]) > 35 > 20 > sqnr_db(exact[:, 1:], simulated[:, 1:])

    checked = pipeline.kernels(model, data, by_layer=True)
    compared = pipeline.featuremap_similarity({"graph": model.graph, "pte": model}, data)

    assert (row(checked, "simulation_layers", layer="0")["sqnr_db"] or 200) > 60
    assert not findings(checked, "runtime_mismatch")
    assert not [it for it in findings(compared, "divergence") if it.layer == "0"]


def test_a_forced_tensor_takes_its_layers_place_at_any_length(tokens):
    module, data, model = tokens
    linear, tanh = Tap("0", 0, ""), Tap("1", 0, "")
    for batch in data:
        given = torch.linspace(-2, 2, batch.inputs[0].numel()).reshape(batch.inputs[0].shape)

        trace = model.trace(batch, [linear, tanh], {linear: given})

        assert sqnr_db(module[0](batch.inputs[0]).detach(), trace.layers[linear]) > 35
        torch.testing.assert_close(trace.layers[tanh], given.tanh())
        torch.testing.assert_close(trace.outputs[""], given.tanh())
