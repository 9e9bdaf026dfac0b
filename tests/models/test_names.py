"""Every form of a model answers in the float model's layer names."""

import copy

import pytest
import torch
import torch.ao.quantization as legacy
from torch import nn

import pipeline
from pipeline.quantize.capture import to_graph
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from tests import networks
from tests.helpers import alarms, is_exact, rows


@pytest.mark.slow
@pytest.mark.parametrize("factory", networks.ALL)
def test_unquantized_forms_pair_fully_and_agree(factory, held_out):
    model = pipeline.load_model(networks.build(factory))
    graph = to_graph(model, held_out)
    fused = fuse(graph, held_out)
    models = {"float": model, "graph": graph, "fused": fused, "onnx": to_onnx(fused, held_out)}

    layers = pipeline.featuremap_similarity(models, held_out)
    weights = pipeline.compare_weights(models, held_out)

    assert layers.findings == weights.findings == layers.tables["unmatched"] == []
    assert weights.tables["unmatched"] == []
    for name in ("graph", "fused", "onnx"):
        compared = rows(layers, "layers", model=name) + rows(layers, "outputs", model=name)
        assert len(compared) > 2
        assert all(is_exact(item) and is_exact(item, "local_") for item in compared)
        assert rows(weights, "weights", model=name)
        assert all(map(is_exact, rows(weights, "weights", model=name)))


def test_a_fused_group_is_one_row_under_its_last_member(forms, held_out):
    models = {name: getattr(forms, name) for name in ("float", "fused", "calib", "int8", "onnx")}

    result = pipeline.featuremap_similarity(models, held_out)

    for name in list(models)[1:]:
        assert [
            (r["layer"], r["call"], r["covers"]) for r in rows(result, "layers", model=name)
        ] == [
            ("2", 0, ["0", "1", "2"]),
            ("3.relu", 0, ["3.conv1", "3.bn1", "3.relu"]),
            ("3.bn2", 0, ["3.conv2", "3.bn2"]),
            ("3.relu", 1, ["3:add", "3.relu"]),
            ("4", 0, ["4"]),
            ("5", 0, ["5"]),
            ("7", 0, ["7"]),
        ]


def test_repeated_functional_ops_are_numbered(held_out):
    def forward(m, x):
        y = m.inner(x) + x
        y += 1
        return torch.add(y, x)

    inner = networks.Forward(lambda m, x: m.conv(x) + x, conv=networks.conv())
    model = pipeline.load_model(networks.Forward(forward, inner=inner))

    result = pipeline.featuremap_similarity([model, to_graph(model, held_out)], held_out)

    names = [item["layer"] for item in result.tables["layers"]]
    assert names == ["inner.conv", "inner:add", ":add", ":add#1", ":add#2"]


def test_a_copy_fused_by_torch_and_a_program_exported_by_the_user_pair_too(held_out, tmp_path):
    layers = [networks.conv(), nn.BatchNorm2d(4), nn.ReLU(), networks.conv(), nn.BatchNorm2d(4)]
    module = networks.settled(nn.Sequential(*layers))
    fused = legacy.fuse_modules(module, [["0", "1", "2"], ["3", "4"]])
    dynamic = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(module, (networks.images(4),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "own.pt2")
    models = {"float": module, "fused": fused, "live": program, "saved": tmp_path / "own.pt2"}

    result = pipeline.featuremap_similarity(models, held_out)
    weights = pipeline.compare_weights(models, held_out)

    assert [r["covers"] for r in rows(result, "layers", model="fused")] == [
        ["0", "1", "2"],
        ["3", "4"],
    ]
    assert [r["layer"] for r in rows(result, "layers", model="saved")] == ["0", "1", "2", "3", "4"]
    assert all(map(is_exact, result.tables["layers"] + weights.tables["weights"]))
    assert len(weights.tables["weights"]) == 3 * 4
    assert result.findings == result.tables["unmatched"] == weights.tables["unmatched"] == []


def test_an_extra_op_is_listed_and_does_not_shift_the_others(held_out):
    reference = networks.Forward(lambda m, x: m.conv(x + 5), conv=networks.conv())
    candidate = copy.deepcopy(reference)
    candidate.function = lambda m, x: m.conv((x + 0) + 5)

    result = pipeline.featuremap_similarity([reference, candidate], held_out)

    assert [item["layer"] for item in result.tables["layers"]] == ["conv"]
    assert [item["layer"] for item in result.tables["unmatched"]] == [":add", ":add#1"]
    assert "different number" in result.tables["unmatched"][0]["reason"]
    assert alarms(result) == []


def test_layers_of_different_shapes_are_listed_and_not_compared(held_out):
    def network(width):
        return nn.Sequential(networks.conv(4, width), networks.conv(width, 4))

    result = pipeline.featuremap_similarity([network(4), network(6)], held_out)

    first = result.tables["layers"][0]
    assert (first["state"], first["sqnr_db"], first["cosine"]) == ("not_measured", None, None)
    assert result.tables["unmatched"][0]["reason"].startswith("the shapes differ")
