"""Each stage's time and memory, and the profiler that the config adds."""

import inspect
import json
import mmap
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import pipeline
from pipeline.core import plugins
from pipeline.dag import profiler_choice, stage_meter
from pipeline.dag.check import ConfigError, check
from pipeline.dag.runner import run_experiment
from pipeline.profiling import DurationProfiler
from pipeline.profiling.actions import cpu_memory
from pipeline.profiling.memory.gauges import Gauge
from pipeline.report.formats import size
from pipeline.report.store.files import read_report
from pipeline.report.views.render import write_pages
from pipeline.stages.registry import KINDS

HERE, MIB = "tests.dag.test_stage_profilers", 2**20
KEPT = []
linux = pytest.mark.skipif(sys.platform != "linux", reason="the exact peak is Linux's")


def work(models, data, *, spike=0, keep=0, fail=False):
    if spike:
        with mmap.mmap(-1, spike * MIB) as block:
            block[:: mmap.PAGESIZE] = b"x" * (spike * MIB // mmap.PAGESIZE)
    KEPT[:] = [bytearray(keep * MIB)]
    if fail:
        raise RuntimeError("on purpose")
    for batch in data:
        models["net"].run(batch)
    return pipeline.Result(kind="work", summary={"threads": threading.active_count()})


class Broken(DurationProfiler):
    def __init__(self, dirpath, *, at):
        super().__init__(dirpath)
        setattr(self, at, lambda *_: 1 / 0)


def config(profiler=None, **stages):
    own = {"kind": f"{HERE}.work", "models": ["net"], "data": "samples"}
    sources = {
        "net": {"kind": "load_model", "factory": "torch.nn.ReLU"},
        "samples": {"kind": "load_data", "factory": "tests.networks.images"},
    }
    stages = {stage_id: own | options for stage_id, options in stages.items()}
    return {"name": "mine", "profiler": profiler, "stages": sources | stages}


@pytest.fixture
def run(tmp_path):
    def run_stages(profiler=None, **stages):
        run_experiment(check(config(profiler, **stages)), tmp_path, [])
        return read_report(tmp_path)

    return run_stages


def profiled(report, stage_id, name):
    return json.loads((report.folder / "stages" / stage_id / "profiler" / name).read_text())


@linux
def test_each_stage_has_its_own_time_and_peak_even_if_it_fails(run, monkeypatch):
    clock = iter([0, 1, 10, 12, 20, 23, 30, 34, 40, 45]).__next__
    monkeypatch.setattr(stage_meter, "time", SimpleNamespace(perf_counter=clock))

    report = run(first={}, large={"spike": 200}, small={"spike": 50, "fail": True})

    stages = report.manifest.stages
    assert [record.seconds for record in stages.values()] == [1, 2, 3, 4, 5]
    assert stages["large"].rise_bytes / MIB == pytest.approx(200, abs=10)
    assert (stages["large"].peak_bytes - stages["small"].peak_bytes) / MIB == pytest.approx(
        150, abs=10
    )
    assert report.results["large"].summary["threads"] == threading.active_count()
    peak = size(stages["large"].peak_bytes)
    assert f"| ok | 4.0 | {peak} |" in (report.folder / "report.md").read_text()
    assert f"4.0 s · peak memory {peak}" in (report.folder / "index.html").read_text()


@linux
def test_the_system_still_reports_the_peak_of_the_whole_run():
    code = (
        "import os; from pipeline.dag import stage_meter as m\n"
        "for size in 2**29, 0:\n"
        "    with m._memory(m.StageRecord(kind='', status='ok'), 'a'): b'x' * size"
    )
    # From a small process, since a child starts with its parent's peak.
    timer = (
        "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )

    printed = subprocess.check_output([sys.executable, "-c", timer, sys.executable, "-c", code])

    assert 512 < int(printed) / 1024 < 700


def test_where_the_peak_is_sampled_a_timing_is_left_alone(run, monkeypatch):
    for module in (stage_meter, cpu_memory):
        monkeypatch.setattr(module, "gauge_of", lambda device: Gauge("fake", lambda: 7, None))
    monkeypatch.setattr(KINDS["check_shared"], "measures_time", True)

    report = run("cpu_memory", timing={"kind": "check_shared"})

    net, timing = (report.manifest.stages[stage_id] for stage_id in ("net", "timing"))
    assert (net.peak_bytes, net.profiler.kind) == (7, "cpu_memory")
    assert (timing.status, timing.peak_bytes, timing.profiler) == ("ok", None, None)
    assert "disturb the timing" in timing.memory_reason


def test_a_report_from_before_stages_had_a_peak_still_renders(run):
    folder = run().folder
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["stages"] = {"net": {"kind": "load_model", "status": "ok", "seconds": 2.0}}
    (folder / "manifest.json").write_text(json.dumps(manifest))

    write_pages(read_report(folder))

    assert "| net | load_model | ok | 2.0 | \N{EN DASH} |" in (folder / "report.md").read_text()


def test_memray_on_a_chosen_stage(run):
    pytest.importorskip("memray")

    report = run({"kind": "memray", "stages": ["leaky"]}, leaky={"keep": 20})

    leak = profiled(report, "leaky", "memray.json")["tables"]["leaks"][0]
    assert (leak["function"], leak["leaked_bytes"] // MIB) == ("work", 20)
    stages = report.manifest.stages
    assert stages["net"].profiler is None
    assert stages["leaky"].profiler.files == [
        f"profiler/memray.{suffix}" for suffix in ("bin", "json", "txt")
    ]
    for page in ("index.html", "report.md"):
        assert "stages/leaky/profiler/memray.txt" in (report.folder / page).read_text()


def test_the_torch_profiler_on_a_chosen_stage(run):
    report = run({"kind": "torch", "stages": "runs", "gzip": False}, runs={})

    note = report.manifest.stages["runs"].profiler
    texts = [(report.folder / "stages/runs" / file).read_text() for file in note.files]
    assert note.reason is None and any("traceEvents" in it and "aten::relu" in it for it in texts)


def test_the_gpu_profiler_on_the_cpu_says_why_it_has_no_figures(run):
    report = run("gpu_memory")

    reason = report.manifest.stages["net"].profiler.reason
    assert re.search("device.* not .*GPU", reason)
    assert reason in (report.folder / "index.html").read_text()


@pytest.mark.parametrize(
    ("profiler", "reason"),
    [
        ({"kind": f"{HERE}.Broken", "at": "measure"}, "ZeroDivisionError"),
        ({"kind": f"{HERE}.Broken", "at": "result"}, "ZeroDivisionError"),
        ({"kind": f"{HERE}.work"}, "not a subclass of profiling.Profiler"),
    ],
)
def test_a_broken_profiler_does_not_fail_the_stage(run, profiler, reason):
    record = run(profiler).manifest.stages["net"]

    assert record.status == "ok" and reason in record.profiler.reason


@pytest.mark.parametrize(
    ("profiler", "message"),
    [
        ("memry", "profiler.kind: unknown kind 'memry'. Did you mean 'memray'"),
        ("nowhere.Mine", "profiler.kind: no module 'nowhere'"),
        ({"kind": None, "stages": ["net"]}, "profiler.kind: is required. Choose from: cpu_memory"),
        ({"kind": "cpu_memory", "stages": ["nett"]}, "no stage 'nett'. Did you mean 'net'"),
        ({"kind": "cpu_memory", "stages": ["speed"]}, "'speed' measures time"),
        ({"kind": "torch", "preset": "ful"}, "profiler.preset: "),
        ({"kind": "gpu_memory", "snapshot": True}, "unknown key. Did you mean 'snapshots'"),
        (["torch"], "profiler: should be a kind or a mapping"),
    ],
)
def test_a_wrong_profiler_is_refused_up_front(profiler, message):
    with pytest.raises(ConfigError, match=message):
        check(config(profiler, speed={"kind": "latency"}))


def test_a_missing_memray_is_refused_up_front(monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)

    with pytest.raises(ConfigError, match=r"pip install .*'memray>="):
        check(config("memray"))


@pytest.mark.parametrize("choice", profiler_choice.KINDS.values())
def test_the_configs_options_are_the_profilers(choice):
    taken = inspect.signature(plugins.locate(choice.target)).parameters

    assert set(choice.model_fields) - {"kind", "stages"} <= set(taken)
