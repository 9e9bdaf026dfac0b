"""The analyses on what the built-in recipes make, in each form."""

import copy

import onnx
import pytest
import torch
from torch import nn

import pipeline
from pipeline.core import configs
from pipeline.data.loading import as_data
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.calibration import Calibrator, calibrate, convert
from pipeline.quantize.fusion import prepared
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe
from tests.helpers import alarms, findings, row
from tests.networks import Forward, conv

pytestmark = pytest.mark.slow

INTEGER = {"activations": {"arithmetic": "integer"}}


def mobile_block():
    """Its channels are uneven, and its first conv goes far below where a SiLU is 0."""

    def forward(m, x):
        y = m.act(m.stem(x))
        z = m.relu(m.depthwise(y))
        z = z * m.gate(m.excite(m.pool(z)))
        return m.head(m.flatten(m.last(m.project(z) + y)))

    torch.manual_seed(0)
    parts = {"stem": conv(4, 8), "depthwise": conv(8, 8, groups=8), "head": nn.Linear(8, 5)}
    parts |= {"excite": conv(8, 8, 1), "project": conv(8, 8, 1), "flatten": nn.Flatten()}
    parts |= {"pool": nn.AdaptiveAvgPool2d(1), "last": nn.AdaptiveAvgPool2d(1)}
    net = Forward(forward, act=nn.SiLU(), relu=nn.ReLU(), gate=nn.Sigmoid(), **parts)
    with torch.no_grad():
        net.stem.weight[0] *= 30
        net.stem.bias[1] = -100
        for reader in (net.depthwise.weight[0], net.head.weight[:, 0]):
            reader /= 30
    return net.eval()


def sentence_model():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 4))
    with torch.no_grad():
        net[0].weight[:, 0] *= 40
        net[1].weight[:, 0] /= 40
    return net.eval()


def samples(seed, count=48):
    return torch.randn(count, 4, 8, 8, generator=torch.Generator().manual_seed(seed))


def tokens(seed):
    return torch.randint(64, (48, 6), generator=torch.Generator().manual_seed(seed))


class Source:
    def __init__(self, net, inputs):
        self.net, self.torch = net, pipeline.load_model(net)
        self.data = as_data(inputs, self.torch)
        self.onnx = to_onnx(self.torch, self.data)
        self._calibrator = Calibrator(prepared(self.onnx, self.data), self.data, "none")

    def quantized(self, name="default", **changes):
        options = configs.merged(configs.read_entry("recipe", name), changes)
        return OnnxModel(self._calibrator.calibrate(Recipe.model_validate(options)).proto)


@pytest.fixture(scope="module")
def block():
    return Source(mobile_block(), samples(0))


@pytest.fixture(scope="module")
def sentences():
    return Source(sentence_model(), tokens(0))


@pytest.fixture(scope="module")
def forms(block):
    fake = calibrate(block.torch, block.data, Recipe.model_validate(INTEGER), "none")
    return {"float": block.torch, "fake": fake, "direct": block.quantized("integer")}


def test_factors_and_gates_raise_no_alarm(forms, block):
    assert all(forms[name].provenance.rescalings for name in ("fake", "direct"))
    models = forms | {"converted": convert(forms["fake"])}
    models["exported"] = to_onnx(forms["fake"], block.data)

    drift = pipeline.featuremap_similarity(models, samples(1))
    weights = pipeline.compare_weights(models, samples(1))
    ranges = pipeline.check_quantizers(models, samples(1))

    assert [f for result in (drift, weights, ranges) for f in alarms(result)] == []
    assert findings(drift, "divergence") == []
    assert min(it["local_sqnr_db"] or 99 for it in drift.tables["layers"]) > 25
    assert min(it["sqnr_db"] for it in weights.tables["weights"] if "weight" in it["name"]) > 25
    assert not drift.tables["unmatched"] and not weights.tables["unmatched"]
    stem = row(ranges, "quantizers", model="direct", layer="stem", part="outputs")
    assert stem["range_min"] > -100  # though one channel lies there


def test_other_data_than_it_was_calibrated_on_is_still_found(forms):
    loud = 8 * samples(1) + 4

    for analysis, code in (
        (pipeline.check_quantizers, "clipping"),
        (pipeline.featuremap_similarity, "divergence"),
    ):
        found = alarms(analysis(forms, loud))
        assert {f.model for f in found if f.code == code} == {"fake", "direct"}


def test_a_coarse_layer_is_a_note_only_while_its_error_fades():
    """The large channel is never read, so the range leaves it out."""
    torch.manual_seed(0)
    net = nn.Sequential(conv(4, 4), conv(4, 4, 1)).eval()
    with torch.no_grad():
        net[0].weight[0] *= 100
        net[1].weight[:, 0] = 0
    data = as_data(samples(0), model := pipeline.load_model(net))
    recipe = Recipe.model_validate({"activations": {"arithmetic": "integer", "equalize": 0}})
    models = {"float": model, "fake": calibrate(model, data, recipe, "none")}

    (note,) = findings(pipeline.featuremap_similarity(models, samples(1)), "divergence")
    asked = pipeline.featuremap_similarity(models, samples(1), thresholds={"local_sqnr_db": 15})

    assert (note.layer, note.severity) == ("0", "info")
    assert [f.layer for f in alarms(asked)] == ["0"]
    ranges = pipeline.check_quantizers(models, samples(1))
    assert [(f.layer, f.severity) for f in findings(ranges, "clipping")] == [("0", "info")]


@pytest.mark.parametrize("recipe", ["weights_only", "integer", "dynamic"])
def test_tables_and_transposed_weights(sentences, recipe):
    model = sentences.quantized(recipe)
    models = {"float": sentences.torch, "int8": model}

    weights = pipeline.compare_weights(models, tokens(1))
    results = [weights, pipeline.kernels(models, tokens(1))]
    results.append(pipeline.featuremap_similarity(models, tokens(1)))

    matrices = [it for it in weights.tables["weights"] if it["name"].endswith("weight")]
    assert [(it["scale"] > 0, it["sqnr_db"] > 20) for it in matrices] == [(True, True)] * 3
    assert not weights.tables["unmatched"]
    assert [f for result in results for f in alarms(result)] == []


@pytest.mark.parametrize("symmetric", [True, False])
def test_weights_behind_a_cast_are_read_without_our_notes(sentences, symmetric):
    proto = copy.deepcopy(
        sentences.quantized("weights_only", weights={"symmetric": symmetric}).proto
    )
    for item in (proto, *proto.graph.node):
        del item.metadata_props[:]
    assert "DequantizeLinear" not in {node.op_type for node in proto.graph.node}

    model = OnnxModel(proto)

    rounded = [it for it in model.weights().values() if it.qparams]
    table = next(it for it in rounded if len(it.values) == 64)
    assert (model.provenance.precision, len(rounded)) == ("quantized", 3)
    assert ((table.values - sentences.net[0].weight).abs() <= 0.501 * table.scale).all()
    (part,) = (
        it
        for it in pipeline.kernels([model], tokens(1)).tables["float_parts"]
        if it["kind"] == "float_arithmetic"
    )
    assert (part["count"], part["operators"]) == (2, ["MatMul"])


def test_what_stayed_float_and_its_bytes(block):
    overrides = [
        {"match": "stem", "activations": {"bits": "float"}},
        {"match": "project", "activations": {"arithmetic": "float"}},
    ]
    model = block.quantized("minmax", weights={"range": "auto"}, overrides=overrides)
    stored = sum(onnx.numpy_helper.to_array(it).nbytes for it in model.proto.graph.initializer)

    result = pipeline.kernels({"int8": model}, samples(1))

    parts = {it["kind"]: it for it in result.tables["float_parts"]}
    left, unpacked = parts["left_float"], parts["float_arithmetic"]
    assert (left["layers"], unpacked["layers"]) == (["stem"], ["project"])
    # Float weights and biases; then int8 weights, with float scales and biases.
    assert left["bytes_share"] * stored == pytest.approx(4 * (8 * 4 * 9 + 8))
    assert unpacked["bytes_share"] * stored == pytest.approx(8 * 8 + 4 * (8 + 8))
    assert 0 < sum(it["time_share"] for it in parts.values()) < 1
    counts = result.summary["models"]["int8"]
    assert (counts["quantized_layers"], counts["integer_kernels"], result.findings) == (3, 3, [])


def test_flops_do_not_depend_on_how_weights_are_stored(block):
    lstm = Source(
        Forward(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(8, 4, batch_first=True)).eval(),
        samples(0)[:, 0],
    )
    convs = 64 * 8 * (4 * 9 + 9 + 8) + 8 * 8

    for model, inputs, macs in (
        (block.quantized("weights_only"), samples(1, 1), convs + 8 * 5),
        (lstm.onnx, samples(1, 1)[:, 0], 8 * 4 * 4 * (8 + 4)),
    ):
        assert row(pipeline.profile_ops([model], inputs), "totals")["flops"] == 2 * macs
