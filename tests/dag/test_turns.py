"""How the runner takes its turns on the host."""

import time
from typing import ClassVar

import pytest
import torch

from pipeline import Result
from pipeline.core.errors import UnfitRuntimeError
from pipeline.dag.check import Experiment
from pipeline.dag.host_lock import HostLock, host_folder, turns
from pipeline.dag.runner import HostShare, run_experiment
from pipeline.dag.settings import Settings
from pipeline.models.state import torch_threads
from pipeline.report.store.files import read_report
from pipeline.stages.base import Outcome, Stage


class Computes(Stage):
    def run(self, context):
        held = [turn.alone for turn in turns(host_folder())]
        summary = {"turns": held, "threads": torch.get_num_threads()}
        return Outcome(Result(kind=self.kind, summary=summary))


class Times(Computes):
    measures_time: ClassVar = True


@pytest.fixture
def run(tmp_path):
    def run_both(host=None, **settings):
        stages = {"work": Computes(kind="work"), "timing": Times(kind="timing")}
        config = {"stages": {stage_id: {} for stage_id in stages}}
        needs = {stage_id: [] for stage_id in stages}
        experiment = Experiment(Settings(name="mine", **settings), stages, needs, config)
        try:
            run_experiment(experiment, tmp_path, [], host)
        finally:
            if host:
                host.lock.close()
        return read_report(tmp_path)

    return run_both


def test_only_a_timing_has_the_host_alone_and_the_manifest_shows_when(run):
    report = run()

    work, timing = report.manifest.stages.values()
    assert [result.summary["turns"] for result in report.results.values()] == [[False], [True]]
    assert (work.alone, timing.alone) == (None, True)
    assert work.started < work.ended <= timing.started < timing.ended
    assert not turns(host_folder())


def test_waiting_is_not_in_a_stages_seconds(run, monkeypatch):
    real, late = time.perf_counter, []

    class SlowLock(HostLock):
        def take(self, alone, say):
            late.append(1000.0)
            return 1000.0

    monkeypatch.setattr(time, "perf_counter", lambda: real() + sum(late))

    timing = run(HostShare(SlowLock())).manifest.stages["timing"]

    assert timing.waited_seconds == 1000
    assert timing.seconds < 1000
    assert timing.alone is None


def test_a_timing_in_company_says_so(run, monkeypatch):
    monkeypatch.setattr(HostLock, "company", lambda self: {4321})

    report = run()

    (finding,) = report.results["timing"].findings
    assert (finding.code, finding.severity) == ("shared_host", "warning")
    assert "process 4321" in finding.message
    assert report.manifest.stages["timing"].alone is False
    assert not report.results["work"].findings


@pytest.mark.parametrize(("threads", "expected"), [(None, [1, 3]), (2, [2, 2])])
def test_a_share_of_the_cores_does_not_hold_for_timings(threads, expected, run):
    with torch_threads(3):
        report = run(HostShare(HostLock(), compute_threads=1), threads=threads)

    assert [result.summary["threads"] for result in report.results.values()] == expected


@pytest.mark.parametrize(("among_runtimes", "status"), [(False, "failed"), (True, "skipped")])
def test_a_model_that_the_runtime_cannot_take_is_skipped_only_among_others(
    among_runtimes, status, run, monkeypatch
):
    def refuse(self, context):
        raise UnfitRuntimeError("it takes no such model")

    monkeypatch.setattr(Times, "run", refuse)

    report = run(HostShare(HostLock(), among_runtimes=among_runtimes))

    assert report.manifest.stages["timing"].status == status
