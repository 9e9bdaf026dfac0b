"""The child runner, on real processes. None of them imports torch."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pipeline.core.errors import InputError
from pipeline.core.processes import (
    Child,
    ChildDiedError,
    ChildError,
    ChildTimeoutError,
    fork_server,
    send,
)

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture(params=[True, False], ids=["forked", "spawned"])
def child(request):
    with Child("the worker", fork=request.param, reraise=[KeyError]) as child:
        yield child


def wait_until_gone(pid):
    deadline = time.monotonic() + 60
    while True:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_child_keeps_its_state_between_calls_and_outlives_errors(child):
    def refuse():
        raise InputError("no such file")

    child.call(lambda: setattr(sys, "kept", 10))
    with pytest.raises(InputError, match=r"^no such file$"):
        child.call(refuse)
    with pytest.raises(KeyError):
        child.call(lambda: {}["a"])
    with pytest.raises(ChildError, match=r"^ZeroDivisionError"):
        child.call(lambda: 1 / 0)
    with pytest.raises(ChildError, match="pickle"):
        child.call(lambda: (n for n in "a"))

    assert child.call(lambda: sys.kept) == 10
    assert child.call(os.getpid) == child.pid != os.getpid()


@pytest.mark.parametrize(
    ("end", "status", "words"),
    [
        (lambda: os.abort(), -signal.SIGABRT, "was killed by SIGABRT: so far"),
        (lambda: os.kill(os.getpid(), 9), -9, "was killed by SIGKILL, as happens when memory"),
        (lambda: sys.exit(4), 4, "ended with status 4: so far"),
    ],
)
def test_a_death_is_reported_with_its_cause_and_loses_no_message(end, status, words, child):
    def work():
        yield "first"
        print("so far", flush=True)
        end()

    messages = []
    with pytest.raises(ChildDiedError, match=f"^the worker {words}") as raised:
        messages.extend(child.stream(work))

    assert (raised.value.status, messages) == (status, ["first"])


def test_a_silent_child_is_killed_with_what_it_started(child):
    def hang():
        send(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
        time.sleep(600)

    started = []
    with pytest.raises(ChildTimeoutError):
        started.extend(child.stream(hang, timeout=1))

    for pid in (child.pid, *started):
        wait_until_gone(pid)


@linux
def test_a_crash_is_seen_although_a_forked_worker_lives_on(child):
    def crash():
        if worker := os.fork():
            send(worker)
            os._exit(3)
        time.sleep(600)

    workers = []
    with pytest.raises(ChildDiedError, match="status 3"):
        workers.extend(child.stream(crash))
    os.kill(workers[0], signal.SIGKILL)


@linux
def test_each_child_is_fresh_and_has_the_present_surroundings(tmp_path, monkeypatch):
    with Child(preload=["wave"]) as first:
        first.call(lambda: setattr(sys, "mark", 1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATER", "yes")

    with Child() as second:
        seen = second.call(
            lambda: (hasattr(sys, "mark"), "wave" in sys.modules, Path.cwd(), os.getenv("LATER"))
        )
    assert seen == (False, True, tmp_path, "yes")

    os.kill(fork_server.pid(), signal.SIGKILL)
    with Child() as third:
        assert third.call(abs, -2) == 2


@linux
@pytest.mark.parametrize("fork", [True, False])
def test_a_child_stuck_in_native_code_dies_with_its_parent(fork):
    script = f"""
import ctypes, os
from pipeline.core.processes import Child, fork_server, send
fork_server.start_here()
def stick():
    send(os.getpid())
    ctypes.PyDLL(None).sleep(600)
def die(pid):
    print(pid, fork_server.pid(), flush=True)
    os.kill(os.getpid(), 9)
for pid in Child(fork={fork}).stream(stick):
    die(pid)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)

    assert len(done.stdout.split()) == 2, done.stderr
    for pid in done.stdout.split():
        wait_until_gone(int(pid))
