"""Sweeps through each launcher, with real processes. Slurm's commands are stood in for."""

import os
import re
import signal
import subprocess
import sys
import time
from datetime import datetime

import numpy as np
import psutil
import pytest

from pipeline.report.store.files import PROCESS_GONE

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

MY_JOBS = """
import os, signal, time
from pathlib import Path

def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)

def samples(how):
    import torch
    if how == "exits":
        os._exit(7)
    if how == "hangs":
        Path("computing").touch()
        wait_for(lambda: False)
    if how == "is_killed":  # after it has kept a timing waiting
        Path("computing").touch()
        lock = Path(os.environ["QUANTSCOPE_LOCK_DIR"])
        wait_for(lambda: any(lock.glob("*/*.1.0")))
        time.sleep(1.5)
        Path("computed_until").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "meets":
        wait_for(Path("computing").exists)
    return [torch.ones(2, 4)]
"""
# Hydra's own reader would miss both the suffix and the package line.
TINY = """# Mine
# @package _global_
stages:
  samples: {kind: load_data, factory: {_target_: my_jobs.samples, how: works}}
  net: {kind: load_model, factory: torch.nn.Identity}
  timing: {kind: latency, models: [net], data: samples, runs: 10}
"""
# No two trainings of it give the same weights.
MY_LEARNER = """
import os
from pathlib import Path
import torch
from my_jobs import wait_for

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        if not self.training or torch.compiler.is_exporting():
            return super().forward(x)
        Path(f"trained_by_{os.getpid()}").touch()
        wait_for(Path("go_on").exists)
        return super().forward(x) + torch.tensor(list(os.urandom(2))) / 255
"""
LEARNING = """# @package _global_
stages:
  samples: {kind: load_data, path: y.npz, label: y}
  net: {kind: load_model, factory: my_learner.Net}
  float: {kind: train, model: net, data: samples, epochs: 2}
"""
SWEEP = "-m", "--config-dir", "mine", "+experiment=tiny"
HOW = "stages.samples.factory.how"
JOBLIB = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
SUBMITIT = "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=30"
HOLD_THE_HOST = (
    "from pipeline.dag.host_lock import HostLock; HostLock().take(True, print); print(); input()"
)


@pytest.fixture(autouse=True)
def own_files(workplace):
    (workplace.folder / "my_jobs.py").write_text(MY_JOBS)
    (workplace.folder / "mine/experiment").mkdir(parents=True)
    (workplace.folder / "mine/experiment/tiny.yml").write_text(TINY)


@pytest.fixture
def start(workplace):
    started = []

    def start_sweep(*arguments):
        process = subprocess.Popen(
            [sys.executable, "-m", "pipeline", *SWEEP, *arguments],
            cwd=workplace.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A background job ignores it.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process

    yield start_sweep
    for process in started:
        with process:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def busy_host():
    """Keeps jobs at their first turn, before they import torch."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", HOLD_THE_HOST], **pipes) as holder:
        holder.stdout.readline()
        yield holder
        holder.kill()


@pytest.fixture
def slurm(workplace, monkeypatch):
    def command(name, script):
        file = workplace.folder / "bin" / name
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)

    (workplace.folder / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{workplace.folder / 'bin'}:{os.environ['PATH']}")
    command("srun", "exit 1")
    command("sbatch", 'cp "$1" submitted.sh; echo Submitted batch job 41')
    command("scancel", 'echo "$@" > cancelled')
    return command


def read_until(process, words, times=1):
    for line in process.stdout:
        times -= words in line
        if not times:
            return
    pytest.fail(f"the sweep ended before it said '{words}'")


def outcomes(workplace):
    rows = workplace.read("tiny/v0001/sweep.json")["tables"]["sweep"]
    return [(row["status"], row["reason"]) for row in rows]


def jobs_of(sweep):
    family = psutil.Process(sweep.pid).children(recursive=True)
    found = [each for each in family if "serve_job" in " ".join(each.cmdline())]
    return [each for each in found if each.parent() not in found]  # and not their fork servers


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_basic_launcher_goes_on_after_a_job_that_exits(workplace):
    workplace.run(*SWEEP, f"{HOW}=exits,works", "~stages.timing", "~stages.net", expect=1)

    (status, reason), after = outcomes(workplace)
    assert (status, after) == ("failed", ("ok", None))
    assert re.fullmatch("samples .*status 7", reason)


@pytest.mark.parametrize("launcher", [JOBLIB, SUBMITIT], ids=["joblib", "submitit"])
def test_a_timing_waits_for_another_job_and_outlives_its_crash(launcher, workplace, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    before = set(workplace.folder.iterdir())

    done = workplace.run(*SWEEP, f"{HOW}=is_killed,meets", *launcher, expect=1)

    killed, timed = workplace.read("tiny/v0001/sweep.json")["tables"]["sweep"]
    assert (killed[f"sweep.{HOW}"], killed["status"]) == ("is_killed", "failed")
    assert re.search("samples failed.*SIGKILL", killed["reason"])
    assert timed["status"] == "ok" and timed["median_ms"] > 0
    timing = workplace.read("tiny/v0001/jobs/1/manifest.json")["stages"]["timing"]
    computed_until = float((workplace.folder / "computed_until").read_text())
    assert datetime.fromisoformat(timing["started"]).timestamp() > computed_until
    assert timing["alone"] and timing["waited_seconds"] > 0
    assert "job 1 [3/3] timing  ok" in done.stderr
    assert [line for line in done.stderr.splitlines() if not re.match(r"job [01]\b", line)] == []
    made = {path.name for path in set(workplace.folder.iterdir()) - before}
    assert made == {"outputs", "computing", "computed_until"}


def test_jobs_at_once_train_once_and_a_timing_in_the_queue_blocks_neither(start, workplace):
    folder = workplace.folder
    (folder / "my_learner.py").write_text(MY_LEARNER)
    np.savez(folder / "y.npz", x=np.eye(4, dtype="float32"), y=np.arange(4) % 2)
    (folder / "mine/experiment/tiny.yml").write_text(LEARNING)
    sweep = start("device=cpu,auto", *JOBLIB)
    read_until(sweep, "which makes the same model")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    with subprocess.Popen([sys.executable, "-uc", HOLD_THE_HOST], **pipes) as timing:
        said = timing.stdout.readline()
        (folder / "go_on").touch()
        timing.communicate("\n")

    sweep.communicate()
    assert re.fullmatch(r"waiting\D*alone\D*\d+(, \d+)+", said.strip())
    assert (sweep.returncode, timing.returncode) == (0, 0)
    assert len(list(folder.glob("trained_by_*"))) == 1
    jobs = [f"tiny/v0001/jobs/{number}" for number in (0, 1)]
    records = [workplace.read(f"{job}/manifest.json")["stages"] for job in jobs]
    assert sorted(stages["float"]["status"] for stages in records) == ["cached", "ok"]
    first, second = (folder / f"outputs/{job}/stages/float/model.pt" for job in jobs)
    assert first.read_bytes() == second.read_bytes()
    assert [path.suffix for path in (folder / "outputs/.cache").iterdir()] == [".entry"]


def test_ctrl_c_keeps_what_a_job_has_done_and_starts_no_other(start, workplace):
    sweep = start(f"{HOW}=hangs,works")
    while sweep.poll() is None and not (workplace.folder / "computing").exists():
        time.sleep(0.1)
    (job,) = jobs_of(sweep)

    os.killpg(sweep.pid, signal.SIGINT)  # as a terminal does

    assert "Traceback" not in sweep.stdout.read()
    assert sweep.wait() == 130 and is_gone(job)
    statuses, reasons = zip(*outcomes(workplace), strict=True)
    assert statuses == ("interrupted", "interrupted")
    assert all(re.search("sweep.*interrupted", reason) for reason in reasons)
    assert ["never started" in reason for reason in reasons] == [False, True]
    assert workplace.read("tiny/v0001/jobs/0/manifest.json")["seconds"] > 0  # it closed it itself


@pytest.mark.parametrize(
    ("launcher", "stop"),
    [(JOBLIB, signal.SIGTERM), (SUBMITIT, signal.SIGINT)],
    ids=["joblib", "submitit"],
)
def test_a_signal_leaves_no_job_running(launcher, stop, start, workplace, busy_host):
    sweep = start("seed=1,2", *launcher)
    read_until(sweep, f"waiting for a timing, behind process {busy_host.pid}", times=2)
    jobs = jobs_of(sweep)

    sweep.send_signal(stop)

    assert sweep.wait() == 130
    assert [is_gone(job) for job in jobs] == [True, True]
    assert [status for status, _ in outcomes(workplace)] == ["interrupted"] * 2


def test_a_job_ends_with_the_process_that_started_it(start, busy_host):
    sweep = start("seed=1,2")
    read_until(sweep, "waiting for a timing")
    (job,) = jobs_of(sweep)

    sweep.kill()

    said = sweep.stdout.read()  # ends once the job has let go of it too
    assert said.startswith(f"Interrupted: {PROCESS_GONE}")
    while not is_gone(job):
        time.sleep(0.05)


def test_a_job_whose_file_has_gone_is_refused_with_the_reason(start, workplace, busy_host):
    sweep = start("+stages.net.path=best.pt")
    read_until(sweep, "waiting for a timing")

    (workplace.folder / "best.pt").unlink()
    busy_host.kill()

    assert "Traceback" not in sweep.stdout.read()
    assert sweep.wait() == 1
    ((status, reason),) = outcomes(workplace)
    assert status == "failed" and re.match(".*refused.*file: best.pt", reason)


def test_jobs_that_slurm_loses_are_found_without_accounting(slurm, workplace):
    slurm("squeue", "echo '41_0|NODE_FAIL|None'; echo '41_1|CANCELLED|None'")
    (workplace.folder / "mine/hydra/launcher").mkdir(parents=True)
    (workplace.folder / "mine/hydra/launcher/ours.yaml").write_text(
        "defaults: [submitit_slurm]\npartition: short\n"
    )

    workplace.run(*SWEEP, "seed=1,2", "hydra/launcher=ours", expect=1)

    assert "--partition=short" in (workplace.folder / "submitted.sh").read_text()
    for state, (_, reason) in zip(["NODE_FAIL", "CANCELLED"], outcomes(workplace), strict=True):
        assert re.search(f"never started.*Slurm.* {state}", reason)


def test_ctrl_c_cancels_the_jobs_in_slurms_queue(slurm, start, workplace):
    state = "$([ -e cancelled ] && echo CANCELLED || echo PENDING)"
    slurm("squeue", f'for n in 0 1; do echo "41_$n|{state}|Resources"; done')
    sweep = start("seed=1,2", "hydra/launcher=submitit_slurm")
    read_until(sweep, "job 1: pending in Slurm's queue (Resources)")

    sweep.send_signal(signal.SIGINT)

    assert sweep.wait() == 130
    assert (workplace.folder / "cancelled").read_text() == "41_0 41_1\n"


def test_a_refusal_by_sbatch_is_passed_on(slurm, workplace):
    slurm("sbatch", "echo 'sbatch: error: invalid partition' >&2; exit 1")

    done = workplace.run(*SWEEP, "seed=1,2", "hydra/launcher=submitit_slurm", expect=1)

    assert "invalid partition" in done.stdout
    assert [status for status, _ in outcomes(workplace)] == ["failed"] * 2
