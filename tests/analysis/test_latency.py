import importlib
import os
import threading

import onnxruntime
import pytest
import torch
from torch import nn

import pipeline
from pipeline.profiling.measure import Outcome
from tests.helpers import findings, row
from tests.networks import Apply

analysis = importlib.import_module("pipeline.analysis.latency")


def with_samples(monkeypatch, seconds, other_cores=0.0):
    """Each model takes its given times in every one of ten rounds."""

    def measured(models, setup):
        return Outcome({name: [seconds[name]] * 10 for name in models}, other_cores=other_cores)

    monkeypatch.setattr(analysis, "measure_in_subprocess", measured)


def test_each_model_is_held_against_the_first_of_its_own_runtime(forms, held_out, monkeypatch):
    with_samples(
        monkeypatch, {"float": [0.010], "float_onnx": [0.004], "int8": [0.040], "onnx": [0.002]}
    )
    models = {name: getattr(forms, name) for name in ("float", "float_onnx", "int8", "onnx")}

    result = pipeline.latency(models, held_out, batch_size=20)

    assert [
        (r["model"], r["reference"], r["speedup"], r["simulated"]) for r in result.tables["timings"]
    ] == [
        ("float", None, None, False),
        ("float_onnx", None, None, False),
        ("int8", "float", 0.25, True),
        ("onnx", "float_onnx", 2, False),
    ]
    onnx = row(result, "timings", model="onnx")
    assert (onnx["batch_size"], onnx["sample_ms"], onnx["fps"]) == pytest.approx((20, 0.1, 10_000))
    assert result.findings == []  # a simulation is slower, and that is no fault


@pytest.mark.parametrize(
    ("seconds", "other_cores", "codes"),
    [
        ([1.02], 0.0, []),
        ([2.0], 0.0, ["slower"]),
        ([0.5, 1.0, 1.5], 0.0, ["noisy_timing"]),
        ([1.0], 4096.0, ["noisy_timing", "noisy_timing"]),
    ],
)
def test_findings_on_speed_and_noise(seconds, other_cores, codes, forms, held_out, monkeypatch):
    with_samples(monkeypatch, {"a": [1.0], "b": seconds}, other_cores)

    result = pipeline.latency({"a": forms.float_onnx, "b": forms.onnx}, held_out)

    assert [finding.code for finding in result.findings] == codes


def test_a_gpu_that_only_torch_has_times_the_torch_models_alone(forms, held_out, monkeypatch):
    with_samples(monkeypatch, {"float": [0.010]})
    monkeypatch.setattr(type(forms.float), "require_device", lambda self, device: None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])

    result = pipeline.latency({"float": forms.float, "onnx": forms.onnx}, held_out, device="cuda")

    assert (row(result, "timings")["model"], row(result, "not_timed")["model"]) == ("float", "onnx")
    assert "CUDAExecutionProvider" in findings(result, "device_absent")[0].message


def test_timing_runs_in_another_process_with_the_stated_threads_and_no_hooks(tmp_path):
    log = tmp_path / "calls.txt"

    class Reporting(nn.Module):
        def forward(self, x):
            hooks = len(self._forward_hooks) + len(self._forward_pre_hooks)
            with log.open("a") as file:
                print(os.getpid(), torch.get_num_threads(), len(x), hooks, self.training, file=file)
            return x

    models = {"fine": nn.Sequential(Reporting()), "broken": nn.Linear(5, 5)}

    result = pipeline.latency(models, torch.ones(2, 3), threads=1, batch_size=6, warmup=2, runs=10)

    lines = log.read_text().splitlines()
    pid, *seen = set(lines).pop().split()
    assert (len(lines), len(set(lines))) == (1 + 2 + 10, 1)
    assert (int(pid) != os.getpid(), seen) == (True, ["1", "6", "0", "False"])
    item = row(result, "timings")
    assert (item["model"], item["threads"], item["runs"], item["isolated"]) == ("fine", 1, 10, True)
    assert "shapes" in findings(result, "timing_failed")[0].message


def test_a_model_that_cannot_be_saved_is_timed_here_and_labelled():
    module = nn.ReLU()
    module.lock = threading.Lock()

    result = pipeline.latency(module, torch.ones(2, 3), runs=3)

    assert row(result, "timings")["isolated"] is False
    assert findings(result, "timed_in_process")


def test_a_crash_of_the_measuring_process_is_reported():
    with pytest.raises(pipeline.InputError, match="measuring process ended with status 9"):
        pipeline.latency(Apply(lambda x: os._exit(9)), torch.ones(2, 3))
