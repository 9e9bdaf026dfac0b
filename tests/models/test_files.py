"""Saving and loading models, and matching data to inputs."""

import pytest
import torch
from torch import nn

import pipeline
from pipeline.data.batch import Batch
from tests import networks
from tests.helpers import all_inputs, findings, outputs, row, rows


@pytest.mark.parametrize("form", ["fused", "float_onnx", "calib", "int8", "onnx"])
def test_a_saved_model_loads_with_the_same_outputs_and_layers(form, forms, held_out, tmp_path):
    model = getattr(forms, form)

    loaded = pipeline.load_model(model.save(tmp_path))

    assert torch.equal(outputs(loaded, held_out), outputs(model, held_out))
    assert loaded.layer_graph(held_out.first()).steps == model.layer_graph(held_out.first()).steps
    assert loaded.provenance.precision == model.provenance.precision
    assert loaded.weights().keys() == model.weights().keys()


def test_a_saved_graph_runs_in_plain_torch_at_any_batch_size(forms, held_out, tmp_path):
    module = torch.export.load(forms.int8.save(tmp_path)).module()

    assert torch.allclose(module(all_inputs(held_out)), outputs(forms.int8, held_out), atol=1e-5)
    assert module(networks.images(1)).shape == (1, 5)


@pytest.mark.parametrize("form", ["qat", "int8", "onnx"])
def test_a_saved_qat_model_keeps_its_local_error(form, forms, tuned, held_out, tmp_path):
    model = getattr(tuned, form)
    models = {"float": forms.float, "live": model, "loaded": model.save(tmp_path)}

    result = pipeline.featuremap_similarity(models, held_out)

    live, loaded = (row(result, "layers", model=name, layer="7") for name in ("live", "loaded"))
    assert loaded["local_sqnr_db"] == pytest.approx(live["local_sqnr_db"])


def test_without_the_tuned_weights_local_error_is_null_and_says_why(
    forms, tuned, held_out, tmp_path
):
    path = tuned.onnx.save(tmp_path)
    (tmp_path / "model.float_weights").unlink()

    result = pipeline.featuremap_similarity([forms.float, path], held_out)

    assert {item["local_state"] for item in rows(result, "layers")} == {"not_measured"}
    assert [finding.model for finding in findings(result, "weights_moved")] == ["model1"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.onnx", None, "no such file"),
        ("text.onnx", b"hello, world", "as ONNX"),
        ("empty.onnx", b"", "holds no graph"),
        ("text.pt2", b"hello, world", "torch.export.save"),
        ("best.pt", b"", "needs a `factory`"),
    ],
)
def test_a_bad_model_file_is_refused_by_name(name, content, cause, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)

    with pytest.raises(pipeline.InputError, match=cause) as refusal:
        pipeline.load_model(tmp_path / name)

    assert name in str(refusal.value)


class Difference(nn.Module):
    def forward(self, left, right, scale=None):
        return (left - right) * (1 if scale is None else scale)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("left", "right"), 3),
        (("right", "left"), -3),
        (("a", "left"), -3),
        (None, 3),
    ],
)
def test_inputs_go_by_name_or_else_in_order(names, expected):
    batch = Batch((torch.tensor([5.0]), torch.tensor([2.0], dtype=torch.float64)), names)

    output = pipeline.load_model(Difference()).run(batch)[""]

    assert (output.item(), output.dtype) == (expected, torch.float32)


def test_stray_labels_are_not_taken_for_an_optional_input():
    batch = Batch((torch.ones(1),) * 3, ("left", "right", "y"))

    with pytest.raises(pipeline.InputError, match="label=y"):
        pipeline.load_model(Difference()).run(batch)


@pytest.mark.parametrize("form", ["fused", "onnx"])
def test_a_wrong_shape_shows_expected_and_found(form, forms):
    with pytest.raises(pipeline.InputError, match=r"\[any, 4, 8, 8\], not \[2, 8, 8, 4\]"):
        getattr(forms, form).run(Batch((torch.zeros(2, 8, 8, 4),)))


def test_inputs_under_other_names_that_fit_either_way_are_refused():
    batch = Batch((torch.tensor([5.0]), torch.tensor([2.0])), ("a", "b"))

    with pytest.raises(pipeline.InputError, match=r"data\.inputs=\[FIRST"):
        pipeline.load_model(Difference()).run(batch)


def test_qat_models_in_one_folder_keep_their_own_float_weights(tuned, forms, tmp_path):
    first = tuned.onnx.save(tmp_path / "first.onnx")
    tuned.onnx.with_qat_weights(forms.fused).save(tmp_path / "second.onnx")

    found = pipeline.load_model(first).qat_weights()

    assert found.provenance.tuned_weights_id == tuned.onnx.provenance.tuned_weights_id


def test_a_renamed_qat_model_still_finds_its_float_weights(tuned, tmp_path):
    renamed = tuned.onnx.save(tmp_path).rename(tmp_path / "mine.onnx")

    assert pipeline.load_model(renamed).qat_weights() is not None
