"""`pipeline.quantize`, and the file that it makes."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image

import pipeline
import quantscope
from pipeline.shipping.source import float_source
from tests.manual.pages import ROOT


def signature(path):
    session = onnxruntime.InferenceSession(path)
    return [(it.name, it.shape, it.type) for it in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize(("float_file", "size"), [("n", 11), (7, 7)], indirect=["float_file"])
def test_the_file_drops_in_for_the_float_one(float_file, size, x):
    saved = quantscope.quantize(float_file, x[:64]).model.save("new/int8.onnx")

    assert signature(saved) == signature(float_file)
    assert ("licence", "ours") in [(it.key, it.value) for it in onnx.load(saved).metadata_props]
    weights = [it for it in onnx.load(saved).graph.initializer if len(it.dims) == 2]
    assert [it.data_type for it in weights] == [onnx.TensorProto.INT8] * 2
    wanted, found = (
        onnxruntime.InferenceSession(it).run(None, {"features": x[-size:]})[0]
        for it in (float_file, saved)
    )
    assert np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


def test_the_saved_recipe_rebuilds_the_model_and_says_what_the_target_changed(float_file, x):
    overrides = [{"match": "second", "activations": {"arithmetic": "auto"}}]
    pipeline.quantize(
        float_file, x, recipe={"overrides": overrides}, target="bpu_bayes", folder="a"
    )
    pipeline.quantize(float_file, x, recipe="a/recipe.yaml", folder="b")

    folder = float_file.parents[1]
    saved = yaml.safe_load((folder / "a/recipe.yaml").read_text())
    assert [it["activations"]["arithmetic"] for it in (saved, *saved["overrides"])] == [
        "integer"
    ] * 2
    assert (folder / "a/model.onnx").read_bytes() == (folder / "b/model.onnx").read_bytes()
    with pytest.raises(pipeline.InputError, match="already exists"):
        pipeline.quantize(float_file, x, folder="a")
    with pytest.raises(pipeline.InputError, match="quantized already"):
        pipeline.quantize("a/model.onnx", x)


@pytest.mark.parametrize(
    ("distinct", "severities"), [(1, ["warning"]), (15, ["warning"]), (16, ["info"]), (64, [])]
)
def test_too_few_samples_are_said_however_often_each_comes(float_file, x, distinct, severities):
    found = pipeline.quantize(float_file, x[np.arange(64) % distinct]).findings

    assert [it.severity for it in found if it.code == "few_calibration_samples"] == severities


def test_random_input_is_said(float_file):
    data = pipeline.load_data(random={"samples": 8}, model=pipeline.load_model(float_file))

    assert "random_calibration" in [it.code for it in pipeline.quantize(float_file, data).findings]


def test_the_files_beside_the_source_go_with_the_model(float_file, x):
    files = {
        "tokenizer.json": {},
        "modules.json": [
            {"path": "", "type": "Transformer"},
            {"path": "1_Pool", "type": "Pooling"},
        ],
        "1_Pool/config.json": {"pooling_mode": "cls"},
    }
    (float_file.parent / "1_Pool").mkdir()
    for name, content in (files | {"notes.json": "private"}).items():
        (float_file.parent / name).write_text(json.dumps(content))

    pipeline.quantize(float_file, x, folder="out")

    out = float_file.parents[1] / "out"
    found = {
        it.relative_to(out).as_posix(): json.loads(it.read_text()) for it in out.rglob("*.json")
    }
    assert found == files


class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3)
        own = {"input_size": (3, 6, 6), "mean": (0.5,) * 3, "std": (0.25,) * 3}
        self.pretrained_cfg = {"architecture": "test_resnet", **own}

    def forward(self, pixel_values):
        return {"logits": self.conv(pixel_values).mean((2, 3))}


@pytest.mark.slow
def test_a_module_keeps_its_names_and_its_timm_preprocessing(tmp_path):
    pytest.importorskip("timm")
    (photos := tmp_path / "photos").mkdir()
    for number, shade in enumerate((255, 255, 0)):
        Image.new("RGB", (9, 9 + number), (shade,) * 3).save(photos / f"{number}.png")

    pipeline.quantize(Named().eval(), photos, folder=tmp_path / "out")

    assert [it[:2] for it in signature(tmp_path / "out/model.onnx")] == [
        ("pixel_values", ["batch", 3, 6, 6]),
        ("logits", ["batch", 4]),
    ]
    again = pipeline.load_data(photos, model=pipeline.load_model(tmp_path / "out/model.onnx"))
    assert again.first().inputs[0].unique().tolist() == [-2, 2]  # (0 or 1 − 0.5) / 0.25


@pytest.mark.parametrize(
    "first", ["import pipeline.quantize.recipe", "from quantscope import quantize"]
)
def test_quantize_is_a_function_and_a_package_whatever_came_first(first):
    code = (
        f"{first}; import sys, pipeline, quantscope, pipeline.quantize.recipe as recipe\n"
        "assert callable(pipeline.quantize) and quantscope.quantize.recipe is recipe\n"
        "assert quantscope.InputError is pipeline.InputError and 'torch' not in sys.modules"
    )

    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


@pytest.mark.slow
def test_every_input_names_its_batch_axis():
    class Apart(torch.nn.Module):
        def forward(self, a, b):
            return a.relu(), b.relu()

    data = pipeline.load_data((torch.randn(4, 3), torch.randn(4, 5)))

    graph = float_source(pipeline.load_model(Apart()), data).proto.graph

    names = {it.type.tensor_type.shape.dim[0].dim_param for it in (*graph.input, *graph.output)}
    assert names == {"batch"}
