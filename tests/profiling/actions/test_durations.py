import re
import tracemalloc

import pytest
import torch

from pipeline import DeviceAbsentError, InputError
from pipeline.profiling import DurationProfiler, Schedule
from tests.helpers import row


def spend(profiler, clock, action, *durations):
    for seconds in durations:
        with profiler.profile(action):
            clock.spend(seconds)


def test_figures_of_nested_actions(profiler, clock):
    with profiler.profile("step"):
        clock.spend(3)
        spend(profiler, clock, "layer", 1, 3, 5)
    clock.spend(24)
    spend(profiler, clock, "save", 4)

    result = profiler.result()
    assert [found["action"] for found in result.tables["actions"]] == ["step", "layer", "save"]
    assert row(result, "actions", action="layer") == {
        "action": "layer",
        "count": 3,
        "total_seconds": 9,
        "mean_seconds": 3,
        "std_seconds": 2,
        "min_seconds": 1,
        "max_seconds": 5,
        "self_seconds": 9,
        "share": 9 / 16,
        "reason": None,
    }
    step = row(result, "actions", action="step")
    assert (step["self_seconds"], step["share"], step["std_seconds"]) == (3, 0.75, None)
    assert (result.summary["recorded_seconds"], result.summary["wall_seconds"]) == (16, 40)


def test_actions_that_overlap_without_nesting(profiler, clock):
    for move, action in [("start", "a"), ("start", "b"), ("stop", "a"), ("stop", "b")]:
        getattr(profiler, move)(action)
        clock.spend(1)

    rows = profiler.result().tables["actions"]
    assert [(it["total_seconds"], it["self_seconds"], it["share"]) for it in rows] == [
        (2, 1, 2 / 3),
        (2, 2, 2 / 3),
    ]


def test_warm_up_calls_are_left_out_of_each_action(clock):
    profiler = DurationProfiler(warmup=2, clock=clock)
    spend(profiler, clock, "step", 100, 50, 1, 3)
    spend(profiler, clock, "rare", 7)

    step, rare = profiler.result().tables["actions"]
    assert (step["count"], step["mean_seconds"], step["share"]) == (2, 2, 1)
    assert (rare["count"], rare["total_seconds"], rare["mean_seconds"]) == (0, None, None)
    assert "warmup=2" in rare["reason"]


@pytest.mark.parametrize("step_on", [None, "step"])
def test_only_the_active_steps_of_a_schedule_are_recorded(clock, step_on):
    schedule = {"skip_first": 1, "wait": 1, "warmup": 1, "active": 2, "repeat": 2}
    profiler = DurationProfiler(schedule=schedule, step_on=step_on, clock=clock)
    for step in range(14):
        spend(profiler, clock, "step", 2**step)
        if step_on is None:
            profiler.step()

    assert row(profiler.result(), "actions")["total_seconds"] == 2**3 + 2**4 + 2**7 + 2**8


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
@pytest.mark.parametrize("counts", [(0, 0, 0, 1, 0), (3, 2, 1, 2, 0), (1, 0, 2, 3, 2)])
def test_a_schedule_means_what_torchs_does(counts):
    options = dict(zip(("skip_first", "wait", "warmup", "active", "repeat"), counts, strict=True))
    names = {"active": "RECORD", "warmup": "WARMUP"}

    assert [names.get(Schedule(**options).phase(step), "NONE") for step in range(30)] == [
        torch.profiler.schedule(**options)(step).name.removesuffix("_AND_SAVE")
        for step in range(30)
    ]


def test_a_schedule_that_is_never_stepped_says_so(clock):
    profiler = DurationProfiler(schedule=Schedule(wait=1), clock=clock)
    spend(profiler, clock, "step", 1, 1)

    assert "step() was never called" in profiler.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warmup": -1}, "warmup must be a whole number, 0 or more"),
        ({"summary_every": 0}, "summary_every must be"),
        ({"schedule": {"active": 0}}, "active must be a whole number, 1 or more"),
        ({"schedule": {"waits": 1}}, "Did you mean 'wait'"),
        ({"schedule": print}, "a schedule is"),
        ({"synchronize": 1.5}, "takes a device"),
        ({"synchronize": "gpu"}, "unknown device"),
        ({"dirpath": __file__}, "is a file"),
    ],
)
def test_bad_options_are_refused_before_the_loop(options, message):
    with pytest.raises(InputError, match=message):
        DurationProfiler(**options)


def test_periodic_summaries(clock):
    printed = []
    profiler = DurationProfiler(step_on="step", summary_every=2, output=printed.append, clock=clock)
    spend(profiler, clock, "step", 0.001, 0.003, 2, 2, 2)

    assert len(printed) == 2 and "steps 4" in printed[1]
    assert printed[0].splitlines() == [
        "durations: steps 2, recorded 4.000 ms, wall 4.000 ms",
        "",
        "action  count     total      mean       std       min       max      self   share",
        "step        2  4.000 ms  2.000 ms  1.414 ms  1.000 ms  3.000 ms  4.000 ms  100.0%",
    ]


@pytest.mark.parametrize(
    ("options", "rank", "name"),
    [
        ({}, None, "durations.txt"),
        ({"filename": "fit"}, "3", "fit-rank3.txt"),
        ({"filename": "fit.txt", "worker": 0}, "3", "fit-rank0.txt"),
        ({"worker": "node/1"}, None, "durations-node_1.txt"),
    ],
)
def test_the_summary_goes_to_a_file_named_by_worker(tmp_path, monkeypatch, options, rank, name):
    if rank:
        monkeypatch.setenv("RANK", rank)
    with DurationProfiler(tmp_path / "new", **options) as profiler, profiler.profile("work"):
        pass

    assert {file.name: file.read_text() for file in tmp_path.glob("new/*")} == {
        name: profiler.summary()
    }


def test_a_loaders_workers_write_a_file_each(tmp_path):
    profiler = DurationProfiler(tmp_path, step_on="collate", summary_every=1)
    loader = torch.utils.data.DataLoader(
        range(4),
        num_workers=2,
        collate_fn=profiler.profile("collate")(sum),
        multiprocessing_context="fork",
    )

    assert list(loader) == [0, 1, 2, 3]
    assert {file.name: "steps 2" in file.read_text() for file in tmp_path.iterdir()} == {
        "durations-loader0.txt": True,
        "durations-loader1.txt": True,
    }


def test_queued_work_goes_to_the_action_that_queued_it(clock):
    queue = [50]

    def wait():
        clock.spend(sum(queue))
        queue.clear()

    profiler = DurationProfiler(synchronize=wait, clock=clock)
    with profiler.profile("launch"):
        queue.append(3)

    assert row(profiler.result(), "actions")["total_seconds"] == 3


def test_waiting_for_an_absent_device_is_refused():
    with pytest.raises(DeviceAbsentError):
        DurationProfiler(synchronize="cuda:99")


@pytest.mark.cuda
def test_an_action_ends_only_when_the_gpu_is_done():
    profiler, done = DurationProfiler(synchronize="auto"), torch.cuda.Event()
    with profiler.profile("spin"):
        torch.cuda._sleep(500_000_000)
        done.record()

    assert done.query()


def test_memory_does_not_grow_with_the_steps(clock):
    profiler = DurationProfiler(step_on="step", clock=clock)
    spend(profiler, clock, "step", 1)
    tracemalloc.start()
    try:
        spend(profiler, clock, "step", *[1] * 5000)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert profiler.steps == 5001 and held < 5000


def test_a_step_on_that_never_runs_is_pointed_out():
    mistyped, right = DurationProfiler(step_on="stp"), DurationProfiler(step_on="step")

    for profiler in (mistyped, right):
        with profiler.profile("step"):
            with profiler.profile("forward"):
                pass
            inside = profiler.summary()

    assert re.search("step_on .*'stp'.*'step'", mistyped.summary())
    assert "step_on" not in inside + right.summary()
