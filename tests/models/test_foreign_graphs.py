"""Graphs that other tools exported or quantized pair with their float source."""

import copy
import json
import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchao.quantization.pt2e import disable_observer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

import pipeline
from pipeline import check_quantizers, compare_weights, featuremap_similarity, featuremap_stats
from pipeline.models.layer_ids import parse_layer_id
from tests import networks
from tests.foreign_graphs import exported, prepared, saved, x86, xnnpack
from tests.helpers import alarms, line_of, row, rows, sqnr_db

IMAGES = networks.images(8)
CNN_WEIGHTS = {
    f"{layer}.{role}" for layer in ("stem.0", "conv", "fc") for role in ("weight", "bias")
}


def cnn():
    def forward(m, x):
        y = m.stem(x)
        y = F.relu(m.bn(m.conv(y)) + y)
        return m.fc(F.adaptive_avg_pool2d(y, 2).flatten(1))

    stem = nn.Sequential(networks.conv(), nn.BatchNorm2d(4), nn.ReLU())
    parts = {"conv": networks.conv(bias=False), "bn": nn.BatchNorm2d(4), "fc": nn.Linear(16, 3)}
    return networks.Forward(forward, stem=stem, **parts)


class Language(nn.Module):
    """Tied weights, a module with two paths, and arguments that are no tensors."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.mix = self.mix_again = nn.Linear(8, 8)
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids, gain=2.0, *, mask=None, masked=True, cache=None):
        y = self.mix_again(self.mix(self.words(ids))) * gain
        y = (y @ y.transpose(1, 2)).softmax(-1) @ y
        return {"logits": self.head(y * mask[..., None] if masked else y)}


def compared(module, graph, data, least_db):
    """Everything pairs, above a floor, and nothing is flagged."""
    models = {"float": module, "graph": pipeline.load_model(graph)}
    layers, weights = featuremap_similarity(models, data), compare_weights(models, data)
    assert layers.tables["unmatched"] == weights.tables["unmatched"] == []
    assert alarms(layers) == []
    for each in layers.tables["layers"] + weights.tables["weights"]:
        assert each["state"] == "identical" or each["sqnr_db"] > least_db, each
    return layers, weights


def folded(conv, norm):
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    return (conv.weight * gain[:, None, None, None]).detach()


@pytest.fixture(scope="module")
def source():
    return networks.build(cnn)


@pytest.fixture(scope="module")
def observed(source):
    return prepared(source, x86(), IMAGES, any_batch=True)


def test_observers_that_only_watch_raise_no_alarm(source, observed):
    _, weights = compared(source, observed, IMAGES, 80)

    assert {each["name"] for each in weights.tables["weights"]} == CNN_WEIGHTS


@pytest.mark.parametrize("form", ["unfolded", "live", "saved", "decomposed"])
def test_a_converted_graph_pairs_and_gives_the_figures_of_plain_torch(
    source, observed, form, tmp_path
):
    graph = converted = convert_pt2e(copy.deepcopy(observed), fold_quantize=form != "unfolded")
    if form in ("saved", "decomposed"):
        program = exported(converted, IMAGES, any_batch=True)
        graph = saved(program.run_decompositions() if form == "decomposed" else program, tmp_path)

    layers, weights = compared(source, graph, pipeline.load_data(IMAGES, batch_size=7), 25)

    with torch.no_grad():
        expected = sqnr_db(source(IMAGES), converted(IMAGES))
    assert row(layers, "outputs")["sqnr_db"] == pytest.approx(expected, abs=0.1)
    assert row(layers, "layers", layer="bn")["covers"] == ["conv", "bn"]
    assert {each["name"] for each in weights.tables["weights"]} == CNN_WEIGHTS
    assert 0.4 < row(weights, "weights", name="conv.weight")["max_steps"] < 0.51


@pytest.fixture(scope="module")
def for_qat(source):
    return prepared(source, xnnpack(is_qat=True), IMAGES, qat=True).apply(disable_observer)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["live", "saved"])
def test_the_batch_norm_pattern_of_qat_is_folded_and_rounded(source, for_qat, form, tmp_path):
    graph = for_qat
    given = graph if form == "live" else saved(exported(graph, IMAGES), tmp_path)

    layers, weights = compared(source, given, IMAGES, 20)

    weight = folded(source.conv, source.bn)
    own = row(weights, "weights", name="conv.weight")
    rounded = (weight / own["scale"]).round().clamp(-127, 127) * own["scale"]
    assert own["scale"] == pytest.approx(float(weight.abs().max()) / 127, rel=0.01)
    assert own["sqnr_db"] == pytest.approx(sqnr_db(weight, rounded), abs=0.01)
    with torch.no_grad():
        expected = sqnr_db(source(IMAGES), graph(IMAGES))
    assert row(layers, "outputs")["sqnr_db"] == pytest.approx(expected, abs=0.1)


def test_a_conv_that_only_looks_like_the_qat_pattern_is_left_alone():
    def forward(m, x):
        return m.bn(F.conv2d(x, m.kernel * m.gain.reshape(-1, 1, 1, 1)) / m.gain.reshape(-1, 1, 1))

    tensors = {"kernel": nn.Parameter(torch.randn(4, 4, 1, 1)), "gain": nn.Parameter(torch.rand(4))}
    module = networks.settled(networks.Forward(forward, bn=nn.BatchNorm2d(4), **tensors))

    compared(module, exported(module, IMAGES), IMAGES, 80)


@pytest.mark.slow
@pytest.mark.parametrize(
    "factory",
    [
        networks.transposed,
        networks.other_ranks,
        networks.attention,
        networks.aliased_module,
        networks.write_through_a_view,
    ],
)
def test_a_decomposed_float_graph_pairs_fully(factory, tmp_path):
    module = networks.build(factory)

    compared(module, saved(exported(module, IMAGES).run_decompositions(), tmp_path), IMAGES, 80)


def test_a_strict_export_counts_calls_from_zero():
    module = networks.build()

    layers, _ = compared(module, torch.export.export(module, (IMAGES,), strict=True), IMAGES, 80)

    assert [each["call"] for each in rows(layers, "layers", layer="3.relu")] == [0, 1]


def test_a_layer_that_casts_its_input_before_a_skip_branch_reads_it():
    norm = networks.Apply(lambda x: x.to(torch.float32).tanh())
    module = networks.Forward(
        lambda m, x: m.norm(y := m.conv(x)) + y, conv=networks.conv(), norm=norm
    )

    layers, _ = compared(module, exported(module, IMAGES), IMAGES, 80)

    assert [each["layer"] for each in layers.tables["layers"]] == ["conv", "norm", ":add"]


@pytest.mark.parametrize("size", [1, 3])
def test_every_sample_goes_through_a_graph_with_a_fixed_batch(source, size):
    graph = convert_pt2e(prepared(source, xnnpack(), IMAGES[:size]))

    layers = featuremap_similarity([source, graph], IMAGES)
    first = rows(check_quantizers(graph, IMAGES), "quantizers", part="inputs")[0]

    assert {each["samples"] for each in layers.tables["layers"]} == {8}
    beyond = (first["range_min"] - first["scale"] / 2 > IMAGES) | (
        first["range_max"] + first["scale"] / 2 < IMAGES
    )
    assert first["clipped"] == pytest.approx(float(beyond.double().mean()))


@pytest.mark.parametrize("form", ["float", "dynamic", "embedding"])
def test_flags_numbers_ties_and_a_second_path_are_no_obstacle(form, tmp_path):
    module, ids = Language().eval(), torch.randint(20, (4, 6))
    options = {"mask": torch.ones(4, 6), "masked": True, "cache": None}
    graph = module
    if form != "float":
        quantizer = xnnpack(is_dynamic=True) if form == "dynamic" else EmbeddingQuantizer()
        graph = convert_pt2e(prepared(module, quantizer, ids, 2.0, **options))
    path = saved(exported(graph, ids, 2.0, **options), tmp_path)
    data = {"ids": ids, "mask": options["mask"]}

    layers, weights = compared(module, path, data, 80 if form == "float" else 15)

    assert [each["call"] for each in rows(layers, "layers", layer="mix")] == [0, 1]
    names = {each["name"] for each in weights.tables["weights"]}
    assert names == {"words.weight", "mix.weight", "mix.bias", "head.weight"}
    assert (row(weights, "weights", name="words.weight")["state"] == "ok") == (form == "embedding")
    dynamic = rows(check_quantizers(path, data), "quantizers", dynamic=True)
    assert [each["scale"] for each in dynamic] == [None] * (3 if form == "dynamic" else 0)


@pytest.mark.slow
def test_a_hugging_face_model_pairs_in_every_linear_and_matmul():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32}
    config = transformers.DistilBertConfig(**sizes, attn_implementation="eager")
    module = transformers.DistilBertForMaskedLM(config).eval()
    data = {"input_ids": torch.randint(20, (4, 6))}
    graph = convert_pt2e(prepared(module, xnnpack(is_dynamic=True, is_per_channel=True), **data))

    layers = featuremap_similarity([module, graph], data)

    linears = {path for path, part in module.named_modules() if isinstance(part, nn.Linear)}
    assert {each["layer"] for each in rows(layers, "layers", type="Linear")} == linears
    assert len(rows(layers, "layers", type="matmul")) == 2
    assert alarms(layers) == compare_weights([module, graph], data).tables["unmatched"] == []


def test_source_lines_are_saved_without_their_folders(forms, held_out, tmp_path):
    add = line_of(networks.SharedRelu, "y += x")
    path = forms.int8.save(tmp_path)

    result = featuremap_stats({"saved": path, "onnx": forms.onnx}, held_out, types=["add"], bins=0)

    assert {(each["model"], each["source"]) for each in result.tables["layers"]} == {
        ("saved", f"networks.py:{add}"),
        ("onnx", f"networks.py:{add}"),
    }
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"/networks.py" not in content + forms.onnx.save(tmp_path).read_bytes()


def test_a_layer_id_with_no_source_line_still_parses():
    fields = {"members": [["fc", 0, "Linear", "linear", 0]], "output": "", "parameters": None}

    layer_id = parse_layer_id(json.dumps({**fields, "items": []}))

    assert (layer_id.key, layer_id.source) == (("fc", 0), None)
