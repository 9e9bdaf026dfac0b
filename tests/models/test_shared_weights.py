"""A report stores the same weights once, and its models still load."""

import shutil

import pytest
import torch

import pipeline
from pipeline.models import shared_weights
from tests.helpers import all_inputs, outputs, run_onnx

CONV_BYTES = 4 * 4 * 3 * 3 * 4  # of each of the network's three convs


@pytest.fixture
def models(forms, tuned):
    early = {"fused": forms.fused, "calib": forms.calib, "qat": tuned.qat, "int8": tuned.int8}
    return early | {"float_onnx": forms.float_onnx, "onnx": tuned.onnx}


@pytest.fixture
def files(models, tmp_path, monkeypatch):
    """As the stages of `qat_vs_float` save them."""
    monkeypatch.setattr(shared_weights, "LEAST_BYTES", CONV_BYTES)
    folders, saved = [tmp_path / "stages" / name for name in models], {}
    for folder, model in zip(folders, models.values(), strict=True):
        folder.mkdir(parents=True)
        saved[folder.name] = model.save(folder)
        shared_weights.share_weights(folder, [other for other in folders if other != folder])
    return saved


def test_each_weight_is_on_disk_once_and_every_model_loads(models, files, held_out, tmp_path):
    distinct = {path.stat().st_ino: path for path in tmp_path.glob("stages/*/*")}
    on_disk = b"".join(path.read_bytes() for path in distinct.values())

    for source in (models["fused"], models["qat"].qat_weights()):
        assert on_disk.count(source.weights()["3.conv1.weight"].values.numpy().tobytes()) == 1
    for name, model in models.items():
        for trusted in (False, True):
            loaded = pipeline.load_model(files[name], trust_pickle=trusted)
            assert torch.equal(outputs(loaded, held_out), outputs(model, held_out))


def test_the_models_to_ship_need_no_other_stage(models, files, held_out, tmp_path):
    taken = {n: shutil.copytree(files[n].parent, tmp_path / n) for n in ("int8", "onnx")}
    whole = pipeline.load_model(files["calib"]).save(tmp_path)
    shutil.rmtree(tmp_path / "stages")
    images = all_inputs(held_out)

    for name, path in (("int8", taken["int8"] / "model.pt2"), ("calib", whole)):
        found = torch.export.load(path).module()(images)
        assert torch.allclose(found, outputs(models[name], held_out), atol=1e-5)
    assert run_onnx(taken["onnx"] / "model.onnx", images).shape == (15, 5)
    assert pipeline.load_model(taken["onnx"] / "model.onnx").qat_weights() is not None


def test_a_graph_whose_weights_have_changed_is_refused(files):
    shutil.copy(files["onnx"], files["float_onnx"])

    with pytest.raises(pipeline.InputError, match="float_onnx"):
        pipeline.load_model(files["fused"])
