"""Timing on a real NVIDIA GPU. These check what runs and where; benchmarks check the times."""

import onnxruntime
import pytest
import torch
from torch import nn

import pipeline
from pipeline.profiling import time_call
from pipeline.profiling.timing.settings import Launch
from pipeline.profiling.timing.timers import captured
from tests.helpers import row, rows
from tests.networks import Apply

pytestmark = pytest.mark.cuda
needs_provider = pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs onnxruntime-gpu",
)


@pytest.mark.parametrize("sync", ["each", "end"])
def test_every_call_runs_on_the_chosen_stream(sync):
    stream, seen = torch.cuda.Stream(), []

    def function(x):
        seen.append(torch.cuda.current_stream())
        return x @ x

    x = torch.ones(64, 64, device="cuda")
    timing = time_call(function, (x,), stream=stream, sync=sync, warmup=2, runs=60)

    assert seen == [stream] * (1 + 2 + 60)
    assert (timing.device, timing.timer, timing.sync) == ("cuda:0", "cuda_events", sync)
    assert torch.cuda.current_stream() != stream


def test_a_replay_does_the_gpu_s_work_without_the_python():
    counter, entered = torch.zeros(1, device="cuda"), []

    (replay,) = captured([lambda: entered.append(1) or counter.add_(1)], "cuda")
    before = counter.item(), len(entered)
    for _ in range(10):
        replay()

    assert (counter.item(), len(entered)) == (before[0] + 10, before[1])


def test_a_spoilt_context_a_failed_capture_or_a_full_gpu_fails_that_row_only():
    models = {
        "asserts": Apply(lambda x: x[torch.full((1,), 99, device=x.device)] if x.is_cuda else x),
        "waits": Apply(lambda x: x * x.sum().item()),
        "greedy": Apply(lambda x: torch.empty(2**42, device=x.device) if x.is_cuda else x),
        "fine": nn.Linear(3, 3),
    }

    result = pipeline.latency(models, torch.ones(2, 3), device="auto", cuda_graph=True, runs=20)

    item = row(result, "timings")
    assert (item["model"], item["device"], item["cuda_graph"]) == ("fine", "cuda", True)
    assert "assert" in row(result, "not_timed", model="asserts")["reason"]
    assert "cannot be captured" in row(result, "not_timed", model="waits")["reason"]
    assert "out of memory" in row(result, "not_timed", model="greedy")["reason"]


@needs_provider
@pytest.mark.parametrize("graph", [False, True])
def test_onnx_calls_on_a_lent_stream_give_each_batch_s_own_result(graph, forms, held_out):
    batches, stream = list(held_out.with_batch_size(2))[:2], torch.cuda.Stream()
    model, launch = forms.float_onnx, Launch(1, "cuda", stream=stream, cuda_graph=graph)

    with model.backend.timed_calls(model.file, list(map(model.feed, batches)), launch) as subject:
        bindings = [call() for call in subject.prepare(subject.calls)]
        stream.synchronize()

    for binding, batch in zip(bindings, batches, strict=True):
        (expected,) = forms.float_onnx.run(batch).values()
        assert binding.get_outputs()[0].device_name() == "cuda"
        assert binding.copy_outputs_to_cpu()[0] == pytest.approx(expected.numpy(), abs=5e-3)


@needs_provider
@pytest.mark.parametrize(("sync", "timer"), [("each", "wall"), ("end", "cuda_events")])
def test_onnx_is_timed_on_the_cuda_provider(sync, timer, forms, held_out):
    result = pipeline.latency([forms.float_onnx, forms.onnx], held_out, device="cuda", sync=sync)

    assert [(r["device"], r["provider"], r["timer"]) for r in rows(result, "timings")] == [
        ("cuda", "CUDAExecutionProvider", timer)
    ] * 2
