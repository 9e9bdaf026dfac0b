import ctypes
import gc
import os
import re
import signal
import threading
import time

import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from torch import nn

import pipeline
from pipeline.analysis.speed import latency as analysis
from pipeline.analysis.speed.attempts import Attempt
from pipeline.profiling.timing.figures import timings
from pipeline.profiling.timing.settings import Launch
from pipeline.runtimes.onnxruntime.sessions import start_session
from tests import networks, onnx_tools
from tests.helpers import findings, row, rows
from tests.networks import Apply


def with_samples(monkeypatch, seconds, other_cores=0.0):
    """Each model takes its given times in every one of ten rounds."""

    real = analysis.time_models

    def timed(models, cases, budget, timeout):
        if not models.keys() <= seconds.keys():
            return real(models, cases, budget, timeout)
        rounds = {name: [seconds[name]] * 10 for name in models}
        facts = {"device": cases[0].launch.device, "threads": 1, "other_cores": other_cores}
        found = timings(rounds, dict.fromkeys(models, facts))
        return [{name: Attempt(it, isolated=True) for name, it in found.items()} for _ in cases]

    monkeypatch.setattr(analysis, "time_models", timed)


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


def test_a_slower_model_s_finding_says_where_its_time_goes(tmp_path, monkeypatch):
    """The times are given, and the profile is real."""
    with_samples(monkeypatch, {"float": [1.0], "dynamic": [4.0]})
    inputs = {"x": torch.randn(2, 16, 32, 32)}
    path = onnx_tools.export(networks.conv(16, 16).eval(), inputs, tmp_path / "m.onnx")
    models = {"float": path, "dynamic": onnx_tools.quantize(path, inputs, "dynamic")}

    (slower,) = pipeline.latency(models, inputs["x"], batch_size=[1, 2]).findings

    assert (slower.code, slower.model) == ("slower", "dynamic")
    assert (slower.cause, "0.25×" in slower.message) == ("dynamic_conv", True)


def test_a_gpu_that_only_torch_has_times_the_torch_models_alone(forms, held_out, monkeypatch):
    with_samples(monkeypatch, {"float": [0.010]})
    monkeypatch.setattr(type(forms.float), "require_device", lambda self, device: None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])

    result = pipeline.latency({"float": forms.float, "onnx": forms.onnx}, held_out, device="cuda")

    assert (row(result, "timings")["model"], row(result, "not_timed")["model"]) == ("float", "onnx")
    assert "CUDAExecutionProvider" in findings(result, "device_absent")[0].message


@pytest.mark.slow
def test_timing_runs_in_another_process_with_the_stated_threads_and_no_hooks(tmp_path):
    log = tmp_path / "calls.txt"

    class Reporting(nn.Module):
        def forward(self, x):
            hooks = len(self._forward_hooks) + len(self._forward_pre_hooks)
            with log.open("a") as file:
                print(os.getpid(), torch.get_num_threads(), len(x), hooks, self.training, file=file)
            return x

    models = {"broken": nn.Linear(5, 5), "fine": nn.Sequential(Reporting())}

    result = pipeline.latency(models, torch.ones(2, 3), threads=1, batch_size=6, warmup=2, runs=10)

    lines = log.read_text().splitlines()
    pid, *seen = set(lines).pop().split()
    assert (len(lines), len(set(lines))) == (1 + 2 + 10, 1)
    assert (int(pid) != os.getpid(), seen) == (True, ["1", "6", "0", "False"])
    item = row(result, "timings")
    assert (item["model"], item["threads"], item["runs"], item["isolated"]) == ("fine", 1, 10, True)
    assert "fails in" in row(result, "not_timed", model="broken")["reason"]


def test_a_model_that_cannot_be_saved_is_timed_here_and_labelled():
    module = nn.ReLU()
    module.lock = threading.Lock()

    result = pipeline.latency(module, torch.ones(2, 3), runs=3)

    assert row(result, "timings")["isolated"] is False
    assert findings(result, "timed_in_process")


def test_a_crash_of_the_only_model_is_an_error():
    with pytest.raises(pipeline.InputError, match=r"measuring.* status 9\b"):
        pipeline.latency(Apply(lambda x: os._exit(9)), torch.ones(2, 3))


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.slow
def test_a_crash_a_hang_or_want_of_memory_fails_that_row_only(tmp_path):
    def at_batch(size, fault):
        return Apply(lambda x: fault() if len(x) == size else x)

    def hang():
        (tmp_path / "pid").write_text(str(os.getpid()))
        time.sleep(600)

    models = {
        "crashes": at_batch(1, lambda: ctypes.string_at(0)),
        "fine": nn.ReLU(),
        "killed": at_batch(2, lambda: os.kill(os.getpid(), signal.SIGKILL)),
        "hangs": at_batch(2, hang),
        "greedy": at_batch(1, lambda: torch.empty(2**60, dtype=torch.uint8)),
    }

    result = pipeline.latency(
        models, torch.ones(2, 3), batch_size=[1, 2], timeout_seconds=4, runs=4
    )

    reasons = {(r["model"], r["batch_size"]): r["reason"] for r in rows(result, "not_timed")}
    assert "SIGSEGV" in reasons.pop(("crashes", 1))
    assert "SIGKILL" in reasons.pop(("killed", 2))
    assert re.search("progress.* 4 s", reasons.pop(("hangs", 2)))
    assert "allocate" in reasons.pop(("greedy", 1))
    assert (reasons, len(rows(result, "timings"))) == ({}, 10 - 4)
    assert (
        "batch 2"
        in next(f for f in findings(result, "timing_failed") if f.model == "hangs").message
    )
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_torch_is_never_timed_in_a_process_where_onnxruntime_ran(forms, held_out):
    """onnxruntime's idle threads cannot slow torch, whichever is listed first."""

    def alone(x):
        assert not any(isinstance(it, onnxruntime.InferenceSession) for it in gc.get_objects())
        return x

    models = {"onnx": forms.onnx, "before": Apply(alone), "after": nn.ReLU()}

    result = pipeline.latency(models, held_out, runs=1, warmup=0)

    assert [(r["model"], r["reference"], r["isolated"]) for r in rows(result, "timings")] == [
        ("onnx", None, True),
        ("before", None, True),
        ("after", "before", True),
    ]


def test_every_form_is_timed_in_a_fresh_process_and_measured(forms, held_out):
    models = {name: model for name, model in vars(forms).items() if name != "module"}

    result = pipeline.latency(models, held_out, runs=2)

    assert [(r["model"], r["isolated"]) for r in rows(result, "timings")] == [
        (n, True) for n in models
    ]
    medians = {it.model: it.value for it in result.measurements if it.name == "median_ms"}
    assert medians == {r["model"]: r["median_ms"] for r in rows(result, "timings")}


def test_a_session_s_threads_do_not_spin_on_after_a_run(forms):
    """They would slow a torch model that must be timed in the main process."""
    session = start_session(forms.onnx.file, "cpu", 2)

    options = session.get_session_options()
    assert options.get_session_config_entry("session.force_spinning_stop") == "1"


def test_each_batch_size_and_thread_count_has_its_own_row_reference_and_samples(
    forms, held_out, in_process
):
    models = {"a": forms.float_onnx, "b": forms.onnx}

    result = pipeline.latency(models, held_out, batch_size=[1, 3], threads=[1, 2], runs=6)

    assert [(r["model"], r["batch_size"], r["threads"]) for r in rows(result, "timings")] == [
        (name, size, count) for name in "ab" for size in (1, 3) for count in (1, 2)
    ]
    for item in rows(result, "timings", model="b"):
        where = {key: item[key] for key in ("batch_size", "threads")}
        a, b = ([r["ms"] for r in rows(result, "samples", model=n, **where)] for n in "ab")
        assert (len(b), item["median_ms"]) == (6, pytest.approx(np.median(b)))
        assert item["speedup"] == pytest.approx(np.median(a) / np.median(b))
        assert (item["provider"], item["provider_share"]) == ("CPUExecutionProvider", 1)
        assert item["load_ms"] > 0 and item["first_call_ms"] > 0


def test_calls_rotate_through_different_samples(in_process):
    seen = []
    model = Apply(lambda x: seen.append(int(x[0])) or x)

    pipeline.latency(model, torch.arange(9.0)[:, None], batch_size=2, pool_size=3, warmup=0, runs=5)

    assert seen[-6:] == [0, 2, 4, 0, 2, 4]


def test_each_onnx_call_writes_its_own_batch_s_result_into_a_buffer_of_its_own(forms, held_out):
    batches = list(held_out.with_batch_size(2))[:2]

    feeds = [forms.onnx.feed(batch) for batch in batches]

    with forms.onnx.backend.timed_calls(forms.onnx.file, feeds, Launch(threads=1)) as ready:
        outputs = [call().get_outputs()[0] for call in [*ready.calls, *ready.calls]]

    first, second, *again = (output.data_ptr() for output in outputs)
    assert (first != second, again) == (True, [first, second])
    (expected,) = forms.onnx.run(batches[1]).values()
    assert outputs[1].numpy().tolist() == expected.tolist()


def test_compiled_models_get_rows_of_their_own_and_run_the_compiled_graph(
    forms, held_out, in_process
):
    sizes = []

    def backend(graph, examples):
        return lambda *inputs: sizes.append(len(graph(*inputs)[0])) or graph(*inputs)

    result = pipeline.latency(
        {"float": forms.float, "fused": forms.fused},
        held_out,
        torch_runtime=["eager", "compile"],
        compile_options={"backend": backend},
        batch_size=3,
        warmup=0,
        runs=2,
    )

    assert [(r["model"], r["runtime"], r["reference"]) for r in rows(result, "timings")] == [
        ("float", "torch", None),
        ("float", "torch.compile", None),
        ("fused", "torch", "float"),
        ("fused", "torch.compile", "float"),
    ]
    assert sizes == [3] * 2 * (1 + 2)


def test_session_options_reach_the_timed_session(forms, held_out, in_process, monkeypatch):
    start, seen = onnxruntime.InferenceSession, []
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda model, options, *rest, **more: (
            seen.append(options) or start(model, options, *rest, **more)
        ),
    )
    chosen = {
        "graph_optimization_level": "basic",
        "session": {"intra_op": {"allow_spinning": False}},
    }

    pipeline.latency(
        forms.onnx, held_out, provider="cpu", session_options=chosen, threads=3, runs=1
    )

    assert seen[-1].graph_optimization_level.name == "ORT_ENABLE_BASIC"
    assert seen[-1].get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert seen[-1].intra_op_num_threads == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": []}, "at least 1"),
        ({"threads": [1, 0]}, "greater than 0"),
        ({"runs": None, "max_seconds": None}, "cannot both be null"),
        ({"provider": "TensorTR"}, "Did you mean 'Tensorrt'"),
        ({"session_options": {"enable_mem_patern": False}}, "Did you mean 'enable_mem_pattern'"),
        ({"session_options": {"graph_optimization_level": 2}}, "Choose from: all, basic"),
        ({"session_options": {"intra_op_num_threads": 2}}, "`threads`"),
        ({"compile_options": {"mode": "default"}}, "needs `torch_runtime: compile`"),
        ({"torch_runtime": "compile", "compile_options": {"mod": 1}}, "Did you mean 'mode'"),
        ({"device": "cuda:"}, "unknown device"),
    ],
)
def test_bad_options_are_refused(options, message, forms, held_out):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.latency(forms.onnx, held_out, **options)
