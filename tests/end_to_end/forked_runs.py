"""Runs the command in real processes, forked from one that has torch imported already."""

import atexit
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

MISHAPS = "tests.end_to_end.mishaps"
CONFIG = f"""
name: mine
stages:
  samples: {{kind: load_data, factory: {MISHAPS}.samples, label: y}}
  net: {{kind: load_model, factory: {MISHAPS}.net}}
  work: {{kind: {MISHAPS}.work, models: [net], data: samples, how: works}}
  last: {{kind: {MISHAPS}.work, models: [net], data: samples}}
"""
COMMAND = "--config-path", "conf", "--config-name", "mine"
_WARM = [
    *("torch._dynamo", "torch._export.serde.serialize", "torchao.quantization.pt2e.quantize_pt2e"),
    *("onnxscript.function_libs.torch_lib.ops", "onnxruntime", "sklearn.datasets"),
    *("pipeline.cli.main", "pipeline.cli.run", "pipeline.data.loading", "pipeline.models.loading"),
]
_PATIENCE_SECONDS = 300


def wait_for(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _command(folder, arguments, environment, screens, planted):
    from pipeline.cli.entry import run_command
    from pipeline.core.processes import fork_server

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir, sys.dont_write_bytecode = None, True
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for descriptor, screen in zip((1, 2), screens, strict=True):
        os.dup2(screen.fileno(), descriptor)
        screen.close()
    # The inherited ones remember what their descriptors were.
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    if planted:
        from tests.end_to_end import mishaps

        getattr(mishaps, planted[0])(*planted[1:])
    fork_server.start_here()  # as the command does, when it is the one to import torch
    sys.argv = ["pipeline", *arguments]
    status = run_command()
    threading._shutdown()  # as an interpreter does first: joblib's workers end with it
    atexit._run_exitfuncs()
    sys.exit(status)


def start(folder, arguments, environment, screens, planted=()):
    """`screens` are the descriptors for its output and its errors."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_WARM)
    with Connection(os.dup(screens[0])) as out, Connection(os.dup(screens[1])) as errors:
        terms = folder, arguments, environment, (out, errors), planted
        process = context.Process(target=_command, args=terms)
        process.start()
    return process


def run_to_the_end(folder, arguments):
    """Like `subprocess.run`, it also waits for whoever else holds the output open."""
    pipes = os.pipe(), os.pipe()
    process = start(folder, arguments, dict(os.environ), [writer for _, writer in pipes])

    def read(reader, writer):
        os.close(writer)
        with os.fdopen(reader, encoding="utf-8") as stream:
            return stream.read()

    with ThreadPoolExecutor(2) as pool:
        said = list(pool.map(read, *zip(*pipes, strict=True)))
    process.join()
    return subprocess.CompletedProcess(arguments, process.exitcode, *said)


class Run:
    def __init__(self, lab, arguments, planted, ends):
        self.screen, writer = ends or os.pipe()
        command = [*COMMAND, *arguments]
        self._process = start(lab.folder, command, lab.environment, (writer, writer), planted)
        os.close(writer)
        self.pid, self._folder = self._process.pid, lab.folder

    def wait_until(self, event="ready", times=1):
        """Returns every process that it has started by then."""
        wait_for(lambda: len([*self._folder.glob(f"{event}.*")]) >= times or self._has_ended())
        assert not self._has_ended(), self.end()
        return psutil.Process(self.pid).children(recursive=True)

    def _has_ended(self):
        return self._process.exitcode is not None

    def close_screen(self):
        if self.screen is not None:
            os.close(self.screen)
            self.screen = None

    def end(self):
        """Its status and what it said, once it and its watchdog have let go of the screen."""
        self._process.join(_PATIENCE_SECONDS)
        assert self._has_ended()
        said = b""
        with suppress(OSError):  # a terminal's way to say that it is over
            while self.screen is not None and (more := os.read(self.screen, 4096)):
                said += more
        assert b"Traceback" not in said, said.decode()
        return self._process.exitcode, said.decode()

    def discard(self):
        if not self._has_ended():
            os.killpg(self.pid, signal.SIGKILL)
            self._process.join()
        self.close_screen()


class Lab:
    """A folder with a config of four stages, of which `work` does as it is told."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "outputs"
        self.report = self.root / "mine/v0001"
        (folder / "conf").mkdir()
        (folder / "conf/mine.yaml").write_text(CONFIG)
        (folder / "tmp").mkdir()
        self.environment = {
            **os.environ,
            "TMPDIR": str(folder / "tmp"),
            "TERM": "xterm",
            "PYTHONDONTWRITEBYTECODE": "1",  # a limit on file size would cut them short
        }
        self._runs = []

    def start(self, *arguments, how="works", planted=(), ends=None):
        self._runs.append(Run(self, [f"stages.work.how={how}", *arguments], planted, ends))
        return self._runs[-1]

    def manifest(self, report=None):
        """As it is stored, without what a reader makes of a dead process."""
        return json.loads(Path(report or self.report, "manifest.json").read_text())

    def statuses(self):
        return [record["status"] for record in self.manifest()["stages"].values()]

    def litter(self):
        hidden = self.root.glob("mine/**/.*")
        return [*hidden, *self.root.glob(".*.partial"), *self.folder.glob("tmp/quantscope*")]

    def close(self):
        for run in self._runs:
            run.discard()
