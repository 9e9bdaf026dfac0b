"""A user's code that hangs, resists and litters, and faults to plant in a run's process."""

import ctypes
import errno
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

import pipeline
from pipeline.cli import run, watchdog
from pipeline.core import interruption, scratch
from pipeline.report.views import render as views


def announce(event="ready"):
    Path(f"{event}.{os.getpid()}").touch()


def hang(event="ready"):
    announce(event)
    while True:
        time.sleep(0.1)


def hang_in_native_code():
    """Like a deadlocked kernel: no handler of a signal runs, and no other thread."""
    native, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    native.pthread_mutex_init(mutex, None)
    native.pthread_mutex_lock(mutex)
    announce()
    native.pthread_mutex_lock(mutex)


def samples():
    return {"x": torch.ones(4, 4), "y": torch.zeros(4, dtype=torch.long)}


def net():
    return torch.nn.Linear(4, 50_000)  # a megabyte


class StuckWhenTimed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.maker = os.getpid()

    def forward(self, x):
        if os.getpid() != self.maker:
            hang_in_native_code()
        return x


class StuckSamples(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        hang()


def work(models, data, *, how="works"):
    if how != "works":
        globals()[how]()
    return pipeline.Result(kind="work", tables={"rows": [{"x": 1}]})


def litters():
    """Half a model, a temporary folder, a program and a DataLoader's worker."""
    folder = next(Path("outputs").glob("mine/v*")) / "stages/work"
    folder.mkdir()
    (folder / "model.onnx").write_text("half")
    left = scratch.folder()
    left._finalizer.detach()
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    list(torch.utils.data.DataLoader(StuckSamples(), num_workers=1, multiprocessing_context="fork"))


def returns_early():
    with suppress(KeyboardInterrupt):
        hang()


def wraps():
    try:
        hang()
    except KeyboardInterrupt as error:
        raise RuntimeError("tracing failed") from error


def carries_on():
    returns_early()
    while True:
        with suppress(KeyboardInterrupt):
            hang("swallowed")


def ends_a_worker():
    worker = torch.multiprocessing.get_context("fork").Process(target=hang)
    worker.start()
    worker.terminate()  # at once, while it still has the run's handlers
    worker.join()
    assert worker.exitcode == -signal.SIGTERM


def meets_the_others():
    announce()
    while not Path("go").exists():
        time.sleep(0.05)


def fills_another_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def aborts_on_a_full_disk():
    """As `torch.export.save` does."""
    folder = Path("outputs/mine/v0001/stages/work")
    folder.mkdir()
    with suppress(OSError):
        (folder / "model.pt2").write_bytes(bytes(1_000_000))
    os.kill(os.getpid(), signal.SIGKILL)


# The rest are planted before the command starts.


def short_patience():
    watchdog.GRACE_SECONDS = 0.2


def no_echo():
    interruption._ECHO_SECONDS = 0.0
    watchdog.GRACE_SECONDS = 600.0  # so that only the user insists


def before_pages(event):
    original = views.write_pages

    def write_pages(report):
        if event == "breaks":
            raise ZeroDivisionError("a chart divides by zero")
        os.kill(os.getpid(), event)
        original(report)

    views.write_pages = write_pages


def file_size_limit(limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def file_size_limit_for_jobs(limit):
    class Popen(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, preexec_fn=lambda: file_size_limit(limit), **options)

    subprocess.Popen = Popen


def full_disk_from(ending, times=1, for_good=False):
    """No file can be put in place from the moment that one is about to be, until one is removed."""
    replace, unlink = os.replace, os.unlink
    state = {"times": times, "full": False}

    def replace_unless_full(source, target):
        is_the_one = str(target).endswith(ending)
        state["times"] -= is_the_one
        state["full"] |= is_the_one and state["times"] <= 0
        if state["full"]:
            fills_another_disk()
        replace(source, target)

    def unlink_and_make_room(path, **options):
        unlink(path, **options)
        state["full"] &= for_good or str(path).endswith(".partial")

    os.replace, os.unlink = replace_unless_full, unlink_and_make_room


def log_on_a_full_disk():
    original = run.run_stages

    def run_stages(experiment, writer):
        (writer.folder / "run.log").symlink_to("/dev/full")
        return original(experiment, writer)

    run.run_stages = run_stages
