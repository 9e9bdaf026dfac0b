"""Large values hide no ruined small ones, and values that are small by chance raise no alarm."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import pipeline
from pipeline.quantize.onnx_export import to_onnx
from tests import faults, foreign_graphs, networks, onnx_tools
from tests.helpers import alarms, row, rows, run_onnx, sqnr_db

UINT8 = {
    "per_channel": True,
    "activation_type": onnx_tools.ort.QuantType.QUInt8,
}


def detector(classes):
    """Boxes in pixels and scores, joined along axis 1 of (samples, 4 + classes, 64)."""

    def forward(m, x):
        hidden = m.body(x).relu()
        boxes, scores = (head(hidden).flatten(2).sigmoid() for head in (m.boxes, m.scores))
        return torch.cat([boxes * 640, scores], 1)

    torch.manual_seed(0)
    heads = {"boxes": networks.conv(8, 4, 1), "scores": networks.conv(8, classes, 1)}
    for head in heads.values():
        head.weight.data *= 5
    return networks.Forward(forward, body=networks.conv(4, 8), **heads).eval()


def by_onnxruntime(module, x, folder, **options):
    exported = onnx_tools.export(module, {"x": x}, folder / "float.onnx")
    return exported, onnx_tools.quantize(exported, {"x": x}, "qdq", **UINT8, **options)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [3, 80])
@torch.no_grad()
def test_a_concat_of_boxes_and_scores_comes_first_and_its_remedy_works(classes, tmp_path):
    module, x = detector(classes), networks.images(32)
    exported, file = by_onnxruntime(module, x, tmp_path)
    assert not run_onnx(file, x)[:, 4:].any()

    result = pipeline.sensitivity([exported, file], x, task="none")
    by_boxes = pipeline.sensitivity([exported, file], x)

    first, advice = result.tables["layers"][0], result.tables["advice"][0]
    assert first["type"] == "cat" and first["sqnr_db"] > 40
    # Known for a detector, its scores weigh as much as its boxes from the start.
    worst = by_boxes.tables["layers"][0]
    assert worst["layer"] == first["layer"] and worst["sqnr_db"] < 6
    assert by_boxes.tables["advice"][0]["override"] == advice["override"]
    assert [(f.code, f.layer) for f in alarms(by_boxes)] == [("sensitive_layer", first["layer"])]
    # Every score is lost whole, and the boxes next to nothing.
    lost = classes / (4 + classes)
    assert first["balanced_sqnr_db"] == pytest.approx(-10 * math.log10(lost), abs=0.1)
    assert first["ruined"].startswith(f"{classes} channels")
    assert (advice["cause"], advice["override"]["activations"]) == (
        "mismatched_inputs",
        {"bits": "float"},
    )
    assert [(f.code, f.layer) for f in alarms(result)] == [("sensitive_layer", first["layer"])]
    node = onnx.load(exported).graph.node[-1].name
    assert node in advice["remedy"]
    mended = run_onnx(by_onnxruntime(module, x, tmp_path, nodes_to_exclude=[node])[1], x)
    expected = module(x).numpy()
    noises = np.square(mended - expected).sum((0, 2)) / np.square(expected).sum((0, 2))
    assert advice["balanced_after_db"] == pytest.approx(-10 * np.log10(noises.mean()), abs=1)
    assert advice["balanced_gain_db"] > 25
    assert advice["sqnr_after_db"] == pytest.approx(sqnr_db(expected, mended), abs=0.2)


@pytest.mark.parametrize("method", ["estimate", "exact"])
def test_a_concat_in_another_tools_graph(method):
    def forward(m, x):
        hidden = m.body(x).relu()
        return torch.cat([m.boxes(hidden), m.scores(hidden)], 1)

    module, x = detector(3), networks.images(16)
    module = networks.Forward(forward, **dict(module.named_children())).eval()
    module.boxes.weight.data *= 2000
    graph = foreign_graphs.exported(module, x, strict=True).module()  # or it skips the concat
    graph = prepare_pt2e(graph, foreign_graphs.xnnpack(is_per_channel=True))
    graph(x)
    graph = convert_pt2e(graph)

    result = pipeline.sensitivity([module, graph], x, method=method, top=2)

    advice = result.tables["advice"][0]
    assert (advice["layer"], advice["cause"]) == (":cat", "mismatched_inputs")
    assert advice["balanced_gain_db"] > 15
    assert [finding.layer for finding in alarms(result)] == [":cat"]


def two_outputs():
    """The second is small, and a dead channel takes the range of the layer that it reads."""
    parts = {name: nn.Linear(16, 16) for name in ("a", "b", "c", "small", "head")}
    module = networks.Forward(
        lambda m, x: (1e3 * m.c(m.b(m.a(x))), 1e-3 * m.head(m.small(x))), **parts
    )
    module.small.weight.data[0] *= 1e4
    module.head.weight.data[:, 0] = 0
    module.head.bias.data.zero_()
    return module.eval()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["calib", "onnx"])
@pytest.mark.parametrize("method", ["estimate", "exact"])
@torch.no_grad()
def test_a_small_second_output_that_is_ruined_comes_first(form, method):
    torch.manual_seed(0)
    module, x = two_outputs(), faults.features()
    model = faults.quantized(module, x)
    model = to_onnx(model, pipeline.load_data(x)) if form == "onnx" else model

    result = pipeline.sensitivity([module, model], x, method=method, top=1, calibration=x)

    first, advice = result.tables["layers"][0], result.tables["advice"][0]
    assert first["layer"] == "small" and first["sqnr_db"] > 100
    assert first["balanced_sqnr_db"] == pytest.approx(10 * math.log10(2), abs=0.3)
    assert advice["cause"] == "outlier_channel" and advice["balanced_gain_db"] > 10
    pasted = faults.quantized(module, x, overrides=[advice["override"]])
    found = pasted.run(pipeline.load_data(x, batch_size=64).first())["1"]
    # It is one output of two, and the other adds little.
    assert advice["balanced_after_db"] == pytest.approx(sqnr_db(module(x)[1], found) + 3, abs=0.5)
    assert "sensitive_layer" in {finding.code for finding in alarms(result)}


@torch.no_grad()
def test_estimates_follow_measurements_pooled_and_balanced():
    torch.manual_seed(0)
    module, x = two_outputs(), faults.features(256)
    models, options = [module, faults.quantized(module, x)], {"top": 1, "advise": False}

    estimated = rows(pipeline.sensitivity(models, x, **options), "layers", exact=False)

    exact = pipeline.sensitivity(models, x, method="exact", **options)
    assert {item["layer"] for item in estimated} >= {"a", "b", "c", "head"}
    for item in estimated:
        measured = row(exact, "layers", layer=item["layer"], part=item["part"])
        for column in ("sqnr_db", "balanced_sqnr_db"):
            assert item[column] == pytest.approx(measured[column], abs=1)


@pytest.mark.parametrize("method", ["estimate", "exact"])
@pytest.mark.parametrize("quiet", [1, 32])
@torch.no_grad()
def test_quiet_samples_among_loud_ones(method, quiet):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(16, 16, bias=False)), faults.features(64)
    x[:quiet] /= 1000
    model = faults.quantized(module, x)

    result = pipeline.sensitivity([module, model], x, method=method, calibration=x)

    first, advice = result.tables["layers"][0], result.tables["advice"][0]
    assert first["sqnr_db"] > 35 and first["ruined"].startswith(f"{quiet} sample")
    # Each quiet sample is lost whole, and counts as much as the mean one.
    assert first["balanced_sqnr_db"] == pytest.approx(10 * math.log10(1 + 64 / quiet), abs=0.1)
    assert (advice["cause"], advice["override"]["activations"]) == ("mixed_scales", {"bits": 16})
    assert "sensitive_layer" in {finding.code for finding in alarms(result)}
    pasted = faults.quantized(module, x, overrides=[advice["override"]])
    found = pasted.run(pipeline.load_data(x[:quiet]).first())[""]
    assert sqnr_db(module(x[:quiet]), found) > 20


@pytest.mark.parametrize(
    "last", [lambda y: y.T, lambda y: y.sum(), lambda y: y[:, 0], lambda y: (y, y[:, :0], 0 * y)]
)
def test_outputs_of_other_layouts(last):
    module = networks.Forward(lambda m, x: last(m.fc(x)), fc=nn.Linear(16, 16, bias=False)).eval()
    x = faults.features(32)
    x[:4] /= 1000

    result = pipeline.sensitivity([module, faults.quantized(module, x)], x)

    assert all(math.isfinite(item["balanced_sqnr_db"]) for item in result.tables["layers"])
    assert [item["layer"] for item in result.tables["advice"]] == ["fc"]


def healthy(kind):
    torch.manual_seed(0)
    fc, after = nn.Linear(16, 40), nn.Identity()
    if kind == "dead":
        peaks = (faults.features(128) @ fc.weight[:3].T).amax(0)
        fc.bias.data[:3] = torch.tensor([-9, 1e-4, 1e-2]) - peaks  # two of them fire once
        fc.weight.data[3:] *= 4
        after = nn.ReLU()
    elif kind == "constant":
        fc.weight.data[:2] *= 1e-9
        fc.bias.data[:2] = torch.tensor([1e-3, 0])
    elif kind == "logit near zero":
        fc.weight.data /= 100
        fc.bias.data[0] = 0
    elif kind == "softmax":
        fc.bias.data[:20] -= 8
        fc.weight.data *= 3
        after = nn.Softmax(1)
    elif kind == "nothing found":
        fc.weight.data[:, 0] = 4
        after = nn.Sigmoid()
    return nn.Sequential(fc, after).eval()


@pytest.mark.parametrize(
    "kind", ["plain", "dead", "constant", "logit near zero", "softmax", "nothing found"]
)
def test_values_that_are_small_by_nature_are_pooled(kind, tmp_path):
    module, x = healthy(kind), faults.features(128)

    result = pipeline.sensitivity(list(by_onnxruntime(module, x, tmp_path)), x)

    assert not alarms(result)
    for item in result.tables["layers"]:
        assert (item["balanced_sqnr_db"], item["ruined"]) == (item["sqnr_db"], None)


@pytest.mark.parametrize("level", [-math.inf, torch.finfo().min])
@pytest.mark.parametrize("method", ["estimate", "exact"])
@torch.no_grad()
def test_a_masks_values_count_for_nothing(level, method):
    torch.manual_seed(0)
    net, x = faults.mlp(16, 16, 16, 16), faults.features()
    module = networks.Forward(lambda m, x: m.net(x).masked_fill(x > 1, level), net=net).eval()
    zeroed = networks.Forward(lambda m, x: m.net(x).masked_fill(x > 1, 0), net=net).eval()

    masked, plain = (
        pipeline.sensitivity([each, faults.quantized(each, x)], x, method=method, top=1)
        for each in (module, zeroed)
    )

    assert [f.code for f in alarms(masked)] == [f.code for f in alarms(plain)]
    assert [item["balanced_sqnr_db"] for item in masked.tables["layers"]] == pytest.approx(
        [item["sqnr_db"] for item in plain.tables["layers"]], abs=0.01
    )
