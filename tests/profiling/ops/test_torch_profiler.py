import gzip
import json
import threading

import pytest
import torch
from torch import nn

import pipeline
from pipeline.profiling import TorchProfiler
from tests.helpers import row, rows

X = torch.ones(4, 4)


def kernels(result):
    return {
        r["kernel"]: r["calls"] for r in rows(result, "operators") if r["kernel"] != "<runtime>"
    }


def test_a_scheduled_loop_counts_its_active_steps_and_both_passes():
    model, schedule = nn.Linear(64, 8), {"skip_first": 1, "warmup": 1, "active": 2, "repeat": 2}

    with TorchProfiler(schedule=schedule) as profiler:
        for batch in torch.randn(10, 32, 64):
            with profiler.profile("forward"):
                loss = model(batch).sum()
            with profiler.profile("backward"):
                loss.backward()
            profiler.step()

    result = profiler.result()
    forward, backward = (row(result, "actions", action=name) for name in ("forward", "backward"))
    assert (result.summary["steps"], result.summary["cycles"], forward["count"]) == (4, 2, 4)
    assert forward["flops"] == backward["flops"] == 2 * 32 * 64 * 8  # the input needs no gradient
    assert sum(r["share"] for r in rows(result, "actions")) == pytest.approx(1)
    assert "aten::linear" in profiler.summary()
    assert not torch.autograd._profiler_enabled()


def test_only_active_steps_are_kept_and_each_cycle_has_its_file(tmp_path):
    schedule = {"skip_first": 1, "wait": 1, "warmup": 1, "active": 2, "repeat": 2}
    profiler = TorchProfiler(tmp_path, schedule=schedule, gzip=True, worker=3, preset="detailed")

    with profiler, profiler.profile("epoch"):  # it outlasts every cycle
        for step in range(12):
            with profiler.profile('say "a\\b"'):
                X.sin() if step in (3, 4, 7, 8) else X.cos()
            X.exp()
            profiler.step()

    assert kernels(profiler.result()) == {"aten::sin": 1, "aten::exp": 1}
    suffixes = [
        "-cycle0.trace.json.gz",
        "-cycle1.trace.json.gz",
        ".actions.folded",
        ".python.folded",
    ]
    assert profiler.result().summary["files"] == [f"{tmp_path}/torch-rank3{s}" for s in suffixes]
    trace = json.loads(gzip.decompress((tmp_path / f"torch-rank3{suffixes[1]}").read_bytes()))
    marks = [e["name"] for e in trace["traceEvents"] if e.get("cat") == "user_annotation"]
    assert sorted(marks) == ["epoch"] * 2 + ['say "a\\b"'] * 2 + ["step 7", "step 8"]
    assert "epoch;aten::exp " in (tmp_path / "torch-rank3.actions.folded").read_text()
    assert row(profiler.result(), "shapes", action="epoch")["shapes"] == "[[4, 4]]"


def test_start_stop_and_decorators_record_with_no_schedule_and_no_step(tmp_path):
    profiler = TorchProfiler(tmp_path)

    @profiler.profile_methods("forward")
    class Net(nn.Module):
        def forward(self, x):
            return x @ x

    @profiler.profile("twice")
    def twice(net):
        return net(net(X)).relu()

    profiler.start("all")
    twice(Net())
    profiler.stop("all")
    profiler.close()

    found = {r["action"].rpartition(".")[2]: r for r in rows(profiler.result(), "actions")}
    assert (found["forward"]["count"], found["forward"]["flops"]) == (2, 2 * 2 * 4**3)
    assert (found["twice"]["flops"], found["twice"]["allocated_bytes"]) == (None, 4 * 4 * 4)
    assert "aten::matmul" in (tmp_path / "torch.txt").read_text()


def test_the_end_of_a_loop_is_no_step_but_a_later_action_is():
    def steps(then):
        with TorchProfiler(preset="light", step_on="work") as profiler:
            for _ in profiler.profile_iterable(range(3), "fetch"):
                with profiler.profile("work"):
                    X.sin()
            then(profiler)
        return profiler.result().summary["steps"]

    assert steps(lambda profiler: X.cos()) == 3
    assert steps(lambda profiler: profiler.profile("evaluate")(X.cos)()) == 4


def test_periodic_summaries_lose_no_step():
    texts = []

    with TorchProfiler(summary_every=2, output=texts.append) as profiler:
        for _ in range(5):
            X.sin()
            profiler.step()

    assert ["steps 2" in texts[0], "steps 4" in texts[1]] == [True, True]
    assert (profiler.result().summary["steps"], kernels(profiler.result())) == (5, {"aten::sin": 1})


def test_a_convs_backward_pass_costs_two_forward_passes():
    conv, x = nn.Conv2d(2, 3, 3), torch.randn(1, 2, 6, 6, requires_grad=True)

    with TorchProfiler() as profiler:
        conv(x).sum().backward()

    assert row(profiler.result(), "actions")["flops"] == 3 * 2 * (3 * 4 * 4) * (2 * 3 * 3)


def test_a_loop_that_ends_while_warming_up_says_so_and_frees_the_profiler():
    with pytest.raises(KeyError), TorchProfiler(schedule={"warmup": 5}) as profiler:
        profiler.step()
        raise KeyError

    summary = profiler.result().summary
    assert (summary["steps"], summary["reason"] in profiler.summary()) == (0, True)
    with TorchProfiler() as second:
        X.sin()
    assert kernels(second.result()) == {"aten::sin": 1}


def test_a_second_profiler_is_refused_and_the_first_goes_on():
    with TorchProfiler() as first:
        with pytest.raises(pipeline.InputError, match="already running"), TorchProfiler():
            pass
        X.sin()

    assert kernels(first.result()) == {"aten::sin": 1}


def test_an_action_of_another_thread_has_a_reason_and_no_figure():
    with TorchProfiler() as profiler:
        thread = threading.Thread(target=profiler.profile("side")(X.sin))
        thread.start()
        thread.join()

    side = row(profiler.result(), "actions", action="side")
    assert "other threads" in side["reason"]
    assert side.get("self_ms") is None


def test_bad_options_are_refused():
    with pytest.raises(pipeline.InputError, match=r"preset.*'light'"):
        TorchProfiler(preset="heavy")
    with pytest.raises(pipeline.DeviceAbsentError):
        TorchProfiler(device="cuda:99")


@pytest.mark.cuda
def test_on_a_gpu_the_backward_thread_belongs_to_its_action():
    linear, x = nn.Linear(4096, 4096, bias=False).cuda(), torch.randn(2048, 4096, device="cuda")

    with TorchProfiler(schedule={"warmup": 2, "active": 2, "repeat": 1}) as profiler:
        for _ in range(4):
            with profiler.profile("forward"):
                loss = linear(x).sum()
            with profiler.profile("backward"):
                loss.backward()
            profiler.step()

    result = profiler.result()
    forward, backward = (row(result, "actions", action=name) for name in ("forward", "backward"))
    assert result.summary["device"] == "cuda"
    assert forward["flops"] == backward["flops"] == 2 * 2048 * 4096 * 4096
    assert min(forward["share"], backward["share"]) > 0.2


def test_a_backward_pass_has_shapes_and_a_long_list_does_not_widen_the_summary():
    loss = (torch.ones(3, 5, requires_grad=True) @ torch.ones(5, 7)).sum()

    with TorchProfiler(shapes=True) as profiler, profiler.profile("step"):
        loss.backward()
        torch.stack([X] * 30)

    shapes = {r["kernel"].rpartition(":")[2].strip(): r for r in rows(profiler.result(), "shapes")}
    product = shapes["MmBackward0"]
    assert (product["shapes"], product["flops"]) == ("[[3, 7]]", 2 * 3 * 5 * 7)
    assert shapes["stack"]["shapes"].count("[4, 4]") == 30
    assert shapes["stack"]["shapes"] not in profiler.summary()
