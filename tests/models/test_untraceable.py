"""Eager models that no tracer takes, odd calls and outputs, and models that cannot run."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.ao.quantization as legacy
from torch import nn

import pipeline
from pipeline.data.batch import Batch
from tests import networks, torch_forms
from tests.helpers import alarms, line_of, row, rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.usual, self.rare = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.norm(self.first(x))
        y = self.rare(y) if x.max() > 5 else self.usual(y)
        return self.last(torch.from_numpy(np.tanh(y.numpy())) + 1)


def test_a_model_with_a_branch_and_numpy_inside_gets_every_eager_analysis():
    module, data = networks.build(Untraceable), torch.rand(8, 4)
    models = {"float": module, "int8": legacy.quantize_dynamic(module)}

    layers = pipeline.featuremap_similarity(models, data)
    fusion = pipeline.check_fused(module, data)

    names = ["first", "norm", ":max", ":gt", "usual", ":add", "last"]
    assert [item["layer"] for item in layers.tables["layers"]] == names
    assert row(layers, "layers", layer=":add")["sqnr_db"] > 30
    assert layers.findings == layers.tables["unmatched"] == []
    assert (
        row(pipeline.compare_weights(models, data), "weights", name="rare.weight")["sqnr_db"] > 40
    )
    assert pipeline.evaluate(models, data).tables["scores"][1]["sqnr_db"] > 30
    assert [item.layer for item in pipeline.check_shared(module, data).findings] == ["rare"]
    assert rows(pipeline.featuremap_stats(models, data), "layers", layer="last", model="int8")
    assert rows(pipeline.check_quantizers(models, data), "quantizers", layer="last")
    assert row(fusion, "patterns", layers=["first", "norm"])["fusable"]
    assert row(fusion, "verification")["state"] == "not_measured"
    assert "torch.export" in row(fusion, "verification")["reason"]
    assert alarms(fusion) == []


def test_a_layer_that_runs_only_on_a_later_batch_is_compared():
    module = networks.build(Untraceable)
    broken = copy.deepcopy(module)
    broken.rare.weight.data *= -1
    data = pipeline.load_data(torch.cat([torch.rand(4, 4), 6 + torch.rand(3, 4)]), batch_size=4)

    result = pipeline.featuremap_similarity([module, broken], data)

    samples = {item["layer"]: item["samples"] for item in result.tables["layers"]}
    assert [samples[layer] for layer in ("first", "usual", "rare", "last")] == [7, 4, 3, 7]
    assert [item.layer for item in alarms(result)] == ["rare"]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3, bias=False)
        nn.init.eye_(self.fc.weight)

    def forward(self, x, shift):
        y = self.fc(x) + shift
        found = networks.Detection(y.sum(1))
        return {"pair": (y, -y), "found": found, "nothing": None, "best": y.argmax(1)}


def test_two_inputs_and_a_nested_output_with_none_and_integers():
    module, other = TwoInputs(), TwoInputs()
    other.fc.weight.data[2, 2] = 3
    x = torch.tensor([[2.0, 0, 1], [4, 0, 1]])  # the other's are [2, 0, 3] and [4, 0, 3]

    result = pipeline.featuremap_similarity([module, other], {"shift": torch.zeros(2, 3), "x": x})

    outputs = {item["output"]: item for item in result.tables["outputs"]}
    assert list(outputs) == ["pair.0", "pair.1", "found.scores", "best"]
    assert [outputs[path]["max_abs_error"] for path in list(outputs)[:3]] == [2, 2, 2]
    assert (outputs["best"]["mismatches"], outputs["best"]["sqnr_db"]) == (1, None)


def test_a_transformer_layer_has_a_row_for_attention_and_is_timed_without_hooks():
    module, data = (
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        torch.rand(2, 3, 8),
    )

    layers = pipeline.featuremap_similarity([module, copy.deepcopy(module)], data)
    shared = pipeline.check_shared(module, data)
    model = pipeline.load_model(module)
    with model.backend.timed_call(model, Batch((data,)), threads=1) as call:
        hooks = [part._forward_hooks or part._forward_pre_hooks for part in module.modules()]
        with torch.profiler.profile() as profile:
            call()

    assert row(layers, "layers", layer="self_attn")["state"] == "identical"
    assert shared.findings == []
    assert not any(hooks)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


@pytest.mark.parametrize("traced", [False, True])
def test_a_step_knows_the_line_that_calls_it(traced):
    module, images = networks.build(), networks.images()
    model = pipeline.load_model(torch_forms.prepared_fx(module, images) if traced else module)

    steps = model.layer_graph(Batch((images,))).steps

    assert steps["3:add", 0].source == f"networks.py:{line_of(networks.SharedRelu, 'y += x')}"
    assert (
        steps["3.conv2", 0].source == f"networks.py:{line_of(networks.SharedRelu, 'self.conv2(')}"
    )
    assert steps["4", 0].source is None  # torch's own Sequential calls it


@pytest.mark.parametrize("method", ["run", "layer_graph", "trace"])
def test_a_plain_plus_on_quantized_tensors_names_its_module_and_line(method):
    images = networks.images()
    wrapped = legacy.QuantWrapper(networks.build())
    model = pipeline.load_model(torch_forms.converted(wrapped, (), images))
    line = line_of(networks.SharedRelu, "y += x")

    with pytest.raises(pipeline.InputError) as caught:
        getattr(model, method)(Batch((images,)), *[[]] * (method == "trace"))

    assert re.search(
        rf"in module\.3 \(SharedRelu\).*networks.py:{line}: y \+= x", str(caught.value)
    )
    assert "FloatFunctional" in str(caught.value)
    assert len(str(caught.value)) < 450


def test_any_exception_in_forward_names_its_module_and_line():
    def fail(x):
        return {}["missing"]

    module = nn.Sequential(nn.ReLU(), nn.Sequential(networks.Apply(fail)))

    with pytest.raises(pipeline.InputError, match=r'in 1\.0 \(Apply\).*\["missing"\].*KeyError'):
        pipeline.check_shared(module, networks.images())


def test_a_failure_inside_an_fx_graph_names_the_module_that_was_traced(capfd):
    head = networks.Apply(lambda x: x.reshape(-1, 256))
    traced = torch_forms.prepared_fx(nn.Sequential(nn.ReLU(), head), networks.images())

    with pytest.raises(pipeline.InputError, match=r"in 1 \(Apply\).*x\.reshape\(-1, 256\)"):
        pipeline.evaluate(traced, torch.rand(1, 3))

    assert capfd.readouterr().err == ""


def test_channels_last_data_gets_its_hint():
    with pytest.raises(pipeline.InputError, match=r"in 0 \(Conv2d\).*NHWC"):
        pipeline.evaluate(nn.Sequential(nn.Conv2d(3, 4, 1)), torch.rand(2, 8, 8, 3))


def test_a_failure_says_which_of_the_models_it_is():
    models = {"sound": nn.Linear(4, 2), "narrow": nn.Linear(3, 2)}
    with pytest.raises(pipeline.InputError, match=r"^narrow: "):
        pipeline.evaluate(models, torch.zeros(2, 4))


@pytest.mark.slow
def test_a_compiled_wrapper_pairs_with_its_module():
    module = networks.build(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    compiled = torch.compile(copy.deepcopy(module), backend="eager")

    result = pipeline.featuremap_similarity([module, compiled], torch.randn(3, 4))

    assert [(item["layer"], item["state"]) for item in result.tables["layers"]] == [
        ("0", "identical"),
        ("1", "identical"),
    ]
