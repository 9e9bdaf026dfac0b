"""Opening a model file runs none of its code, and files of format 1 still open whole."""

import io
import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, quantize_

import pipeline
from pipeline.stages.base import Context
from pipeline.stages.model_source import LoadModel
from tests.helpers import all_inputs, outputs, row, rows, run_onnx

# A QAT model as commit 989ca77 saved it, with the checkpoint of the float model that it began as.
FORMAT_1 = Path(__file__).with_name("format_1")


class MakesFolder:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def pickled(item):
    buffer = io.BytesIO()
    torch.save(item, buffer)
    return buffer.getvalue()


def alter(path, change, marker):
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    records = {k: json.loads(v) if k.endswith(".json") else v for k, v in records.items()}
    change(records, marker)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            archive.writestr(
                f"archive/{name}", content if isinstance(content, bytes) else json.dumps(content)
            )


def in_sample_inputs(records, marker):
    records["data/sample_inputs/model.pt"] = pickled(
        ((torch.zeros(2, 2, 6),), {"a": MakesFolder(marker)})
    )


def in_a_weight(records, marker):
    entry = next(iter(records["data/weights/model_weights_config.json"]["config"].values()))
    entry["use_pickle"] = True
    records[f"data/weights/{entry['path_name']}"] = pickled(MakesFolder(marker))


def in_older_weights(records, marker):
    records["data/weights/model.pt"] = pickled({"weight": MakesFolder(marker)})


def in_a_constant(records, marker):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True}
    config = records["data/constants/model_constants_config.json"]["config"]
    config["thing"] = entry | {"tensor_meta": None}
    records["data/constants/opaque_obj_0"] = pickle.dumps(MakesFolder(marker))


def graph_of(records):
    return records["models/model.json"]["graph_module"]


def in_a_shape(records, marker):
    sizes = (
        n for meta in graph_of(records)["graph"]["tensor_values"].values() for n in meta["sizes"]
    )
    size = next(n["as_expr"] for n in sizes if "as_expr" in n)
    size["expr_str"] = f"__import__('os').mkdir({str(marker)!r}) or {size['expr_str']}"


def in_an_argument_name(records, marker):
    signature = graph_of(records)["module_call_graph"][0]["signature"]
    signature["forward_arg_names"] = [f"x=__import__('os').mkdir({str(marker)!r})"]


def in_an_operator(records, marker):
    graph_of(records)["graph"]["nodes"][0]["target"] = "torch.os.mkdir"


def in_a_container(records, marker):
    key = {"__enum__": True, "fqn": "some_module:Kind", "name": "A"}
    leaf = {"type": None, "context": None, "children_spec": []}
    spec = {"type": "builtins.dict", "context": json.dumps([key]), "children_spec": [leaf]}
    graph_of(records)["module_call_graph"][0]["signature"]["out_spec"] = json.dumps([1, spec])


REFUSED = [
    in_a_weight,
    in_older_weights,
    in_a_constant,
    in_a_shape,
    in_an_argument_name,
    in_an_operator,
    in_a_container,
]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "saved")


@pytest.mark.parametrize("change", REFUSED)
def test_a_pt2_that_could_run_code_is_refused(change, folder):
    alter(folder / "model.pt2", change, folder / "marker")

    with pytest.raises(pipeline.InputError, match="trust_pickle"):
        pipeline.load_model(folder / "model.pt2")

    assert not (folder / "marker").exists()


@pytest.mark.parametrize("change", REFUSED)
def test_an_onnx_files_neighbour_runs_no_code_even_if_trusted(change, folder):
    alter(folder / "model.float_weights", change, folder / "marker")

    with pytest.raises(pipeline.InputError, match=r"model\.float_weights"):
        pipeline.load_model(folder / "model.onnx", trust_pickle=True)

    assert not (folder / "marker").exists()


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_sample_inputs_are_not_read(name, folder):
    for altered in ("model.pt2", "model.float_weights"):
        alter(folder / altered, in_sample_inputs, folder / "marker")

    assert pipeline.load_model(folder / name).qat_weights() is not None
    assert not (folder / "marker").exists()


def through_the_stage(path, trust_pickle):
    stage = LoadModel(kind="load_model", path=str(path), trust_pickle=trust_pickle)
    return stage.run(Context("model", [], path.parent, 0, "cpu", {}, {}))


@pytest.mark.parametrize("load", [pipeline.load_model, through_the_stage])
def test_trust_pickle_reaches_a_pt2(load, folder, monkeypatch):
    monkeypatch.setattr(LoadModel, "_inputs", lambda self, context: {})
    alter(folder / "model.pt2", in_a_shape, folder / "marker")

    load(folder / "model.pt2", trust_pickle=True)

    assert (folder / "marker").exists()


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_a_qat_model_of_format_1_opens_whole(name):
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    source = pipeline.load_model(nn.Sequential(*layers), checkpoint=FORMAT_1 / "float.safetensors")
    data = pipeline.load_data(torch.randn(8, 2, 6))
    with (FORMAT_1 / "model.float_weights").open("rb") as file:
        tuned = torch.export.load(file).module()(all_inputs(data))

    model = pipeline.load_model(FORMAT_1 / name)
    result = pipeline.featuremap_similarity({"float": source, "old": model}, data)

    assert torch.equal(outputs(model.qat_weights(), data), tuned)
    expected = torch.as_tensor(run_onnx(FORMAT_1 / "model.onnx", all_inputs(data)))
    assert torch.allclose(outputs(model, data), expected, atol=1e-4)
    assert row(result, "layers", layer="2")["covers"] == ["0", "1", "2"]
    assert row(result, "layers", layer="4")["local_sqnr_db"] > 25
    assert rows(result, "unmatched") == []


def test_qat_weights_are_stored_as_safetensors(tuned, held_out, tmp_path):
    weights = tuned.onnx.qat_weights()

    loaded = pipeline.load_model(tuned.onnx.save(tmp_path))

    stored = safetensors.torch.load_file(tmp_path / "model.float_weights")
    assert sum(tensor.numel() for tensor in stored.values()) == weights.parameter_count()
    assert torch.equal(outputs(loaded.qat_weights(), held_out), outputs(weights, held_out))


class Assorted(nn.Module):
    """Tied weights, a strided buffer, a constant, a branch, and shapes that need arithmetic."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("mix", torch.randn(6, 4)[2:].t(), persistent=False)
        self.register_buffer("nothing", torch.zeros(0))
        self.shift = torch.randn(4).bfloat16()

    def forward(self, x, *, gain):
        x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        y = self.second(self.first(x[:, ::2])) @ self.mix + self.shift + self.nothing.sum()
        return {"user's": y * gain / x.shape[1] ** 0.5}


def test_an_ordinary_pt2_needs_no_trust(tmp_path):
    module, x, gain = Assorted(), torch.randn(3, 9, 4), torch.randn(3, 1, 4)
    auto = torch.export.Dim.AUTO
    shapes = {"x": {0: auto, 1: auto}, "gain": {0: auto}}
    program = torch.export.export(module, (x,), {"gain": gain}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "own.pt2")

    model = pipeline.load_model(tmp_path / "own.pt2")

    result = model.run(pipeline.load_data({"x": x, "gain": gain}).first())
    assert torch.allclose(result["user's"], module(x, gain=gain)["user's"])
    assert model.file_bytes() == (tmp_path / "own.pt2").stat().st_size


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_torchao_model_opens_as_a_quantized_one(decomposed, tmp_path):
    module, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(4, 32)
    quantize_(module, IntxWeightOnlyConfig())
    program = torch.export.export(module, (x,))
    torch.export.save(program.run_decompositions({}) if decomposed else program, tmp_path / "a.pt2")

    model = pipeline.load_model(tmp_path / "a.pt2")

    assert model.provenance.precision == "quantized"
    assert torch.allclose(outputs(model, pipeline.load_data(x)), module(x))
