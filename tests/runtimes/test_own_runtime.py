"""A runtime from outside the package, which can only load and run."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import pipeline
from pipeline.runtimes import FileRuntime
from tests.helpers import row, rows

HERE = "tests.runtimes.test_own_runtime"
X = torch.tensor([[1.0, -2.0], [3.0, 4.0]])


class Reference(FileRuntime):
    name = "reference"

    def __init__(self, gain=1.0):
        self.gain = gain

    def load(self, file, device="cpu", threads=None):
        evaluator = ReferenceEvaluator(file.proto)
        return lambda feed: [self.gain * array for array in evaluator.run(None, feed)]


@pytest.fixture
def path(tmp_path):
    text = "g (float[N,2] x) => (float[N,2] y) { h = MatMul(x, w)  y = Relu(h) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(2, dtype="f") * 2, "w"))
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.fixture
def models(path):
    return {"ort": path, "own": pipeline.load_model(path, runtime=f"{HERE}.Reference")}


def test_it_is_what_scores_the_model(path):
    skewed = pipeline.load_model(path, runtime={"name": f"{HERE}.Reference", "gain": 1.1})

    found = row(pipeline.evaluate({"ort": path, "own": skewed}, X), "scores", model="own")

    assert (found["runtime"], found["sqnr_db"]) == ("reference", pytest.approx(20, abs=1e-3))


def test_its_layers_are_compared(models):
    result = pipeline.featuremap_similarity(models, X)

    assert [(r["layer"], r["state"]) for r in rows(result, "layers")] == [
        ("h", "identical"),
        ("y", "identical"),
    ]


def test_it_is_timed_in_a_fresh_process_and_apart_from_other_runtimes(models):
    result = pipeline.latency(models, X, runs=3)

    assert [
        (r["runtime"], r["runs"], r["isolated"], r["reference"]) for r in rows(result, "timings")
    ] == [
        ("onnxruntime", 3, True, None),
        ("reference", 3, True, None),
    ]


def test_what_it_cannot_measure_is_null_with_the_reason(models):
    own = {"own": models["own"]}

    memory = row(pipeline.memory(own, X), "memory")
    profile, kernels = pipeline.profile_ops(own, X), pipeline.kernels(models, X)
    part = row(pipeline.profile_module(own, X, module="h", runs=2), "lengths")

    assert (memory["peak_bytes"], "reference" in memory["reason"]) == (None, True)
    assert (profile.tables["layers"], row(profile, "not_profiled")["model"]) == ([], "own")
    assert [(it.code, it.severity) for it in profile.findings] == [("not_measured", "info")]
    assert {r["runtime"] for r in rows(kernels, "kernels")} == {"onnxruntime"}
    assert list(kernels.summary["not_read"]) == ["own"]
    assert (part["runs"], part["peak_bytes"], "reference" in part["reason"]) == (2, None, True)


def test_what_it_lacks_is_refused(models):
    with pytest.raises(pipeline.DeviceAbsentError, match="reference"):
        pipeline.latency(models["own"], X, device="cuda")
    with pytest.raises(pipeline.InputError, match="`provider`"):
        pipeline.latency(models["own"], X, provider="Xnnpack")


@pytest.mark.parametrize(
    ("runtime", "message"),
    [
        ("onnxruntme", "Did you mean 'onnxruntime'"),
        ("torch", "cannot run this model"),
        ("json.JSONDecoder", "not a subclass"),
        ({"name": "onnxruntime", "providr": "cpu"}, "Did you mean 'provider'"),
        ({"name": "onnxruntime", "session_options": {"nothing": 1}}, "'nothing'"),
    ],
)
def test_a_bad_runtime_is_refused(runtime, message, path):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.load_model(path, runtime=runtime)
