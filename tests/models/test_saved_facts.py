"""What a saved model takes on disk, and what it remembers of its data."""

import hashlib
import re
from dataclasses import replace

import onnx
import pytest
import torch

import pipeline
from pipeline.models.base import Provenance
from tests.helpers import findings, outputs


def test_file_bytes_are_those_on_disk_with_the_side_files(forms, tmp_path):
    path = forms.onnx.save(tmp_path)
    split = tmp_path / "split" / "model.onnx"
    split.parent.mkdir()
    onnx.save(onnx.load(path), split, save_as_external_data=True, size_threshold=64)

    assert forms.onnx.describe()["file_bytes"] == path.stat().st_size
    on_disk = [file.stat().st_size for file in split.parent.iterdir()]
    assert len(on_disk) == 2
    assert pipeline.load_model(split).file_bytes() == sum(on_disk)
    assert forms.float.file_bytes() is None


@pytest.mark.parametrize("form", ["qat", "int8", "onnx"])
def test_a_saved_model_knows_its_training_data(form, forms, tuned, calibration, held_out, tmp_path):
    models = {"float": forms.float, "saved": getattr(tuned, form).save(tmp_path)}

    [overlap] = findings(pipeline.evaluate(models, calibration), "data_overlap")

    assert overlap.model == "saved"
    assert re.findall(r"\d+", overlap.message) == ["64", "64"]
    assert findings(pipeline.evaluate(models, held_out), "data_overlap") == []


def test_samples_that_are_added_after_export_reach_the_file(forms, held_out, tmp_path):
    path = forms.onnx.also_fitted_on(held_out.digests).save(tmp_path)

    assert findings(pipeline.evaluate([forms.float, path], held_out), "data_overlap")


@pytest.mark.parametrize(("model_bytes", "kept"), [(1000, 128), (10**6, 500), (10**9, 8192)])
def test_the_record_of_many_samples_is_bounded(model_bytes, kept):
    digests = frozenset(hashlib.md5(b"%d" % n).digest()[:12] for n in range(20_000))

    text = Provenance(fitted_on=digests).to_json(model_bytes)

    assert len(text) < 8 * kept + 300
    loaded = Provenance.from_json(text)
    assert (len(loaded.fitted_on), loaded.fitted_on_more) == (kept, True)


def test_a_partial_record_still_finds_the_training_data(forms, tmp_path):
    images = torch.randn(1200, *forms.onnx.inputs[0].shape[1:])
    trained_on, unseen = pipeline.load_data(images[:1000]), pipeline.load_data(images[1000:])
    path = forms.onnx.also_fitted_on(trained_on.digests).save(tmp_path)

    part = replace(trained_on, indices=range(200))
    [overlap] = findings(pipeline.evaluate([forms.float, path], part), "data_overlap")

    assert overlap.message.startswith("at least")
    assert findings(pipeline.evaluate([forms.float, path], unseen), "data_overlap") == []


def test_an_export_holds_only_our_own_notes(forms):
    graph = forms.onnx.proto.graph
    parts = (graph, *graph.node, *graph.value_info, *graph.input, *graph.output)

    keys = {note.key for part in parts for note in part.metadata_props}

    assert keys == {"quantscope.layer", "quantscope.outputs"}


def test_side_files_behind_links_load_when_they_stay_on_disk(
    forms, held_out, tmp_path, monkeypatch
):
    """As in the Hugging Face cache, where each file is a link into a folder of blobs."""
    monkeypatch.setattr("pipeline.models.onnx.files.MAX_BYTES_HELD", 200)
    blobs, snapshot, copy = (tmp_path / name for name in ("blobs", "snapshot", "copy"))
    for folder in (blobs, snapshot, copy):
        folder.mkdir()
    proto = onnx.load(forms.float_onnx.save(blobs))
    options = {"save_as_external_data": True, "location": "model.data", "size_threshold": 0}
    onnx.save(proto, blobs / "model.onnx", **options)
    for name, blob in (("model.onnx", "1f0a"), ("model.data", "77c3")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")

    model = pipeline.load_model(snapshot / "model.onnx")

    expected = outputs(forms.float_onnx, held_out)
    for each in (model, model.save(copy), model.backend.loader(model, tmp_path)()):
        assert torch.allclose(outputs(pipeline.load_model(each), held_out), expected, atol=1e-5)
    assert sorted(file.name for file in copy.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert model.file_bytes() == sum(file.stat().st_size for file in blobs.iterdir())
    assert pipeline.compare_weights([forms.float, model], held_out).summary["unmatched"] == 0
    assert findings(pipeline.kernels([model], held_out), "not_measured") == []
