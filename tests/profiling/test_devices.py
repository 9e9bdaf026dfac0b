"""Devices: injected ones everywhere, and real ones where the hardware is there."""

from types import SimpleNamespace
from unittest.mock import Mock

import onnxruntime
import pytest
import torch

import pipeline
from pipeline.analysis.speed.attempts import CannotSendError, MeasuringProcess
from pipeline.models import devices
from pipeline.models.name_map import NameMap
from pipeline.profiling import time_call
from pipeline.profiling.timing.timers import EventTimer
from pipeline.runtimes.onnxruntime import sessions
from tests import networks
from tests.helpers import row

REAL_DEVICES = [
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param(
        "mps",
        marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no mps device"),
    ),
]


@pytest.mark.parametrize(("device", "wait"), [("cpu", []), ("mps", ["mps"])])
def test_only_the_device_under_test_is_synchronised(device, wait, monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", events.append)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: events.append("mps"))

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    time_call(lambda: events.append("run"), device=device, warmup=0, runs=1)

    assert events == [*wait, "run", *wait] * 2  # the first call, and the timed one


@pytest.mark.parametrize(
    ("sync", "expected"),
    [("each", "wait mark run mark wait"), ("end", "wait mark" + " run mark" * 3 + " wait")],
)
def test_cuda_events_bracket_each_call_on_the_chosen_stream(sync, expected, monkeypatch):
    log, stream = [], SimpleNamespace(device="cuda:1")

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, on):
            assert on is stream
            self.ms = 5.0 * log.count("run")
            log.append("mark")

        def elapsed_time(self, end):
            return end.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda on: log.append(on == "cuda:1" and "wait"))

    seconds = EventTimer(stream, sync).time(lambda: log.append("run"), most=3)

    assert log[log.index("wait") :] == expected.split()
    assert seconds == [0.005] * expected.count("run")


@pytest.mark.parametrize(
    ("working", "hip", "offered", "expected"),
    [
        ([], None, [], ("cpu", "cpu", "CPU")),
        (["mps"], None, ["CoreML"], ("mps", "mps", "CoreML")),
        (["cuda", "mps"], None, ["CUDA"], ("cuda", "cuda", "CUDA")),
        (["cuda"], None, [], ("cuda", "cpu", "CPU")),
        (["cuda"], "7.0", ["MIGraphX"], ("cuda", "cuda", "MIGraphX")),
    ],
)
def test_auto_gives_each_runtime_the_best_device_that_it_has(
    working, hip, offered, expected, forms, monkeypatch
):
    def require(device):
        if device not in [*working, "cpu"]:
            raise pipeline.DeviceAbsentError(device)

    names = [f"{name}ExecutionProvider" for name in [*offered, "CPU"]]
    monkeypatch.setattr(devices, "require_torch_device", require)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)

    for_torch, for_onnx = forms.float.resolve_device("auto"), forms.onnx.resolve_device("auto")

    provider = sessions.require_provider(for_onnx).removesuffix("ExecutionProvider")
    assert (for_torch, for_onnx, provider) == expected


def test_a_gpu_provider_is_not_timed_under_the_label_cpu(forms, held_out, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [sessions.CPU])
    with pytest.raises(pipeline.DeviceAbsentError, match="has no CUDAExecutionProvider"):
        pipeline.latency(forms.onnx, held_out, provider="cuda")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [sessions.CUDA])
    with pytest.raises(pipeline.InputError, match="Set device=cuda"):
        pipeline.latency(forms.onnx, held_out, provider="cuda")


@pytest.mark.skipif(
    "AzureExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs a provider that loads and takes no ordinary operator",
)
@pytest.mark.parametrize("analysis", [pipeline.latency, pipeline.evaluate])
def test_a_provider_that_takes_no_node_gives_no_figure(analysis, forms, held_out):
    with pytest.raises(
        pipeline.DeviceAbsentError, match=r"AzureExecutionProvider.*nodes.*CPUExecutionProvider"
    ):
        analysis(forms.onnx, held_out, provider="Azure")


def test_evaluate_runs_on_the_provider_and_options_that_it_is_given(forms, held_out, monkeypatch):
    started, start = [], onnxruntime.InferenceSession

    def watched(content, options, **more):
        started.append(options.graph_optimization_level.name)
        return start(content, options, **more)

    monkeypatch.setattr(onnxruntime, "InferenceSession", watched)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [sessions.CPU])
    plain = {"graph_optimization_level": "disable"}

    found = pipeline.evaluate(forms.onnx, held_out, provider="cpu", session_options=plain)

    assert [(it["provider"], it["provider_share"]) for it in found.tables["scores"]] == [
        (sessions.CPU, 1)
    ]
    assert started[-1] == "ORT_DISABLE_ALL"
    with pytest.raises(pipeline.DeviceAbsentError, match="XnnpackExecutionProvider"):
        pipeline.evaluate(forms.onnx, held_out, provider="Xnnpack")


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_an_absent_device_gives_no_figure(device, forms, held_out, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])

    with pytest.raises(pipeline.DeviceAbsentError, match=f"{device} is not available"):
        pipeline.latency([forms.float, forms.onnx], held_out, device=device)
    with pytest.raises(pipeline.DeviceAbsentError, match="ExecutionProvider"):
        pipeline.featuremap_similarity(
            [forms.float, forms.onnx], held_out, devices={"model1": device}
        )


def test_a_gpu_that_is_listed_but_cannot_run_counts_as_absent(monkeypatch):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available\nmore detail")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)

    with pytest.raises(pipeline.DeviceAbsentError, match=r"^cuda.*: CUDA error.*available$"):
        devices.require_torch_device("cuda")
    with pytest.raises(pipeline.DeviceAbsentError, match="finds 1 GPU"):
        devices.require_torch_device("cuda:1")


def test_a_provider_that_fails_to_load_is_not_timed_as_cuda(forms, held_out, monkeypatch):
    start = onnxruntime.InferenceSession

    def falls_back(model, options, providers, **rest):
        assert providers == [("CUDAExecutionProvider", {"device_id": 1})]
        return start(model, options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: list(sessions.PROVIDERS.values())
    )
    monkeypatch.setattr(onnxruntime, "InferenceSession", falls_back)

    monkeypatch.setattr(MeasuringProcess, "save", Mock(side_effect=CannotSendError))

    with pytest.raises(pipeline.DeviceAbsentError, match="CUDAExecutionProvider failed to load"):
        pipeline.latency(forms.onnx, held_out, device="cuda:1")


@pytest.mark.parametrize("form", ["float", "int8"])
def test_moving_a_model_moves_a_copy_with_all_its_tensors(form, forms, held_out, monkeypatch):
    # torch's `meta` device stands in for a GPU: it refuses any tensor that was left behind.
    model = getattr(forms, form).with_names(NameMap({"": "backbone"}))
    monkeypatch.setattr(type(model), "require_device", lambda self, device: None)

    moved = model.on("meta")

    assert moved.name_map("conv") == "backbone.conv"
    with moved.backend.timed_call(moved, held_out.first(), threads=1) as call:
        assert call().device.type == "meta"
    assert {tensor.device.type for tensor in model.module.state_dict().values()} == {"cpu"}


@pytest.mark.parametrize("device", REAL_DEVICES)
def test_a_model_on_a_real_device_agrees_with_the_cpu(device, held_out):
    module = networks.build()

    result = pipeline.featuremap_similarity(
        {"cpu": module, "gpu": module}, held_out, devices={"gpu": device}
    )

    assert row(result, "outputs")["state"] == "identical" or row(result, "outputs")["sqnr_db"] > 40
    assert result.summary["devices"]["gpu"].startswith(device)
    assert result.findings == []


@pytest.mark.parametrize("device", REAL_DEVICES)
def test_a_real_device_is_timed(device, forms, held_out):
    result = pipeline.latency([forms.float, forms.fused], held_out, device=device, runs=10)

    assert [(item["device"], item["runs"]) for item in result.tables["timings"]] == [
        (device, 10)
    ] * 2
