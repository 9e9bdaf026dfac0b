"""A report stores the same weights once, and its models still load."""

import shutil

import pytest
import torch

import pipeline
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.models import shared_weights
from pipeline.report.writing.writer import RunWriter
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
    shared_weights.share_weights(folders)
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


def test_a_graph_states_the_size_of_its_whole_file(models, files, tmp_path):
    whole = models["fused"].save(tmp_path).stat().st_size

    assert pipeline.load_model(files["fused"]).file_bytes() == whole
    assert files["fused"].stat().st_size < whole - 2 * CONV_BYTES


def test_a_report_may_be_zipped_and_moved(models, files, held_out, tmp_path):
    packed = shutil.make_archive(tmp_path / "report", "zip", tmp_path / "stages")
    shutil.rmtree(tmp_path / "stages")
    shutil.unpack_archive(packed, tmp_path / "elsewhere")

    loaded = pipeline.load_model(tmp_path / "elsewhere/qat/model.pt2")

    assert torch.equal(outputs(loaded, held_out), outputs(models["qat"], held_out))


def test_a_graph_on_its_own_says_how_to_get_a_whole_one(files, tmp_path):
    alone = shutil.copy(files["fused"], tmp_path)

    with pytest.raises(pipeline.InputError, match=r"load_model\(path\)\.save"):
        pipeline.load_model(alone)
    with pytest.raises(ValueError, match=r"load_model\(path\)\.save"):
        torch.export.load(alone)


@pytest.mark.parametrize("cut_short", [False, True])
def test_a_graph_whose_weights_have_changed_is_refused(files, cut_short):
    files["float_onnx"].write_bytes(files["onnx"].read_bytes()[: 1000 if cut_short else None])

    with pytest.raises(pipeline.InputError, match="float_onnx"):
        pipeline.load_model(files["fused"])


def test_saving_over_qat_weights_leaves_those_of_other_stages(models, files):
    others = files["onnx"].with_name("model.float_weights")
    before = others.read_bytes()

    models["fused"].save_as_qat_weights(files["int8"])

    assert others.read_bytes() == before


@pytest.mark.parametrize("export_fails", [False, True])
def test_a_run_leaves_weights_only_to_stages_that_end_well(export_fails, tmp_path, monkeypatch):
    def add_result(writer, stage_id, *rest, add=RunWriter.add_result):
        if export_fails and stage_id == "onnx":
            raise RuntimeError("after its file was written")
        add(writer, stage_id, *rest)

    monkeypatch.setattr(RunWriter, "add_result", add_result)
    monkeypatch.setattr(shared_weights, "LEAST_BYTES", CONV_BYTES)
    stages = {
        "net": {"kind": "load_model", "factory": "tests.networks.residual"},
        "samples": {"kind": "load_data", "factory": "tests.networks.images"},
        "fused": {"kind": "fuse", "model": "net", "data": "samples"},
        "onnx": {"kind": "export_onnx", "model": "fused", "data": "samples"},
    }

    run_experiment(check({"name": "mine", "cache": False, "stages": stages}), tmp_path, [])

    file = tmp_path / "stages/fused/model.pt2"
    assert (pipeline.load_model(file).file_bytes() == file.stat().st_size) == export_fails
