"""The host lock, between real processes that hold and wait on command."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pipeline import InputError
from pipeline.dag import host_lock
from pipeline.dag.host_lock import HostLock, Turn, host_folder, patience, turns

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

START = """
import sys
if "contained" in sys.argv:
    import platform
    platform.node = lambda: "a container"
from pipeline.dag import host_lock
host_lock._QUIET_SECONDS, host_lock._POLL_SECONDS = 0, 0.002
lock = host_lock.HostLock()
"""
HOLD = (
    START
    + """
lock.take("alone" in sys.argv, print)
print("in")
sys.stdin.read()
lock.close()
"""
)
# A file that must be absent, or be the only one, shows any overlap.
CHURN = (
    START
    + """
import os, pathlib, time
room = pathlib.Path(sys.argv[1])
mine = room / str(os.getpid())
print("ready"), sys.stdin.readline()
for turn in range(30):
    alone = turn % 2 == 0
    lock.take(alone, lambda text: None)
    path = mine.with_suffix(".alone" if alone else ".shared")
    path.touch()
    time.sleep(0.001)
    others = [name for name in os.listdir(room) if name != path.name]
    assert not (others if alone else [name for name in others if name.endswith(".alone")])
    path.unlink()
lock.close()
"""
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSCOPE_LOCK_DIR", str(tmp_path / "lock"))
    return tmp_path / "lock"


@pytest.fixture
def start():
    started = []

    def start_process(*arguments, code=HOLD):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, "-uc", code, *arguments], **pipes))
        started[-1].first_line = started[-1].stdout.readline().strip()
        return started[-1]

    yield start_process
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def lock():
    own = HostLock(patience_seconds=120)  # a fault fails the test, where it would hang
    yield own
    own.close()


def finish(process):
    process.stdin.close()
    assert process.wait() == 0


def holders():
    return [turn.pid for turn in turns(host_folder()) if turn.holds]


def test_a_timing_waits_for_those_before_it_and_is_not_overtaken(start):
    first, second, timing, late = start(), start(), start("alone"), start()

    assert (first.first_line, second.first_line) == ("in", "in")
    assert re.fullmatch(rf"waiting\D*alone\D*{first.pid}, {second.pid}", timing.first_line)
    assert re.fullmatch(rf"waiting\D*timing\D*{timing.pid}", late.first_line)
    finish(first)
    assert holders() == [second.pid]
    finish(second)
    assert timing.stdout.readline() == "in\n"
    assert holders() == [timing.pid]
    finish(timing)
    assert late.stdout.readline() == "in\n"
    finish(late)
    assert [path.name for path in host_folder().iterdir()] == ["0.lock"]


@pytest.mark.parametrize("place", ["beside", "contained"])
def test_a_killed_holder_lets_the_next_one_in(place, start):
    holder, waiter = start("alone", place), start()
    assert waiter.first_line.startswith("waiting")

    holder.kill()

    assert waiter.stdout.readline() == "in\n"


def test_racing_processes_never_overlap_a_timing(start, tmp_path):
    (tmp_path / "room").mkdir()
    racers = [start(tmp_path / "room", place, code=CHURN) for place in ("", "", "", "contained")]
    for racer in racers:
        racer.stdin.close()

    assert [racer.wait() for racer in racers] == [0] * 4


def test_a_stopped_holder_is_passed_with_a_word_and_seen_when_it_goes_on(start, lock, monkeypatch):
    monkeypatch.setattr(host_lock, "_STOPPED_SECONDS", 0)
    holder, said = start(), []
    holder.send_signal(signal.SIGSTOP)

    lock.take(True, said.append)

    assert re.match(rf"not waiting\D*{holder.pid}\D*stopped", said[-1])
    assert lock.company() == set()
    holder.send_signal(signal.SIGCONT)
    os.waitpid(holder.pid, os.WCONTINUED)
    assert lock.company() == {holder.pid}


def test_patience_runs_out_once_for_each_holder(start):
    holder, said, lock = start("alone"), [], HostLock(patience_seconds=0)

    lock.take(False, said.append)
    lock.take(True, said.append)

    assert len(said) == 1
    assert said[0].startswith(f"not waiting for process {holder.pid} after ")
    assert lock.company() == {holder.pid}
    lock.close()


def test_runs_that_a_stage_starts_work_in_its_turn_and_take_turns_among_themselves(start, lock):
    lock.take(True, print)

    inner, sibling = start("alone"), start()

    assert inner.first_line == "in"
    assert re.fullmatch(rf"waiting\D*timing\D*{inner.pid}", sibling.first_line)


def test_a_timing_inside_a_shared_turn_does_not_claim_to_be_alone(lock):
    lock.take(False, print)
    inner, said = HostLock(patience_seconds=0), []

    inner.take(True, said.append)

    assert (said, inner.company()) == ([], None)
    inner.close()


def test_a_timing_that_gave_up_on_another_container_does_not_claim_to_be_alone(start):
    start("contained")
    lock, said = HostLock(patience_seconds=0), []

    lock.take(True, said.append)
    lock.take(True, said.append)

    assert (len(said), lock.company()) == (1, None)
    lock.close()


def test_another_host_that_shares_the_folder_does_not_count(start, monkeypatch, folder):
    start("alone")
    monkeypatch.setattr(Path, "read_bytes", lambda path: b"another boot id")
    lock = HostLock()

    lock.take(True, pytest.fail)

    assert len(list(folder.iterdir())) == 2
    lock.close()


def test_every_user_may_take_the_lock(lock):
    lock.take(False, pytest.fail)

    modes = [path.stat().st_mode & 0o7777 for path in (host_folder(), host_folder() / "0.lock")]
    assert modes == [0o777, 0o666]


def test_the_default_folder_ignores_a_jobs_own_tmpdir(monkeypatch, tmp_path):
    monkeypatch.delenv("QUANTSCOPE_LOCK_DIR")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)

    assert str(host_folder().parents[1]) in ("/var/tmp", "/tmp")


@pytest.mark.parametrize("fault", ["file", "link"])
def test_an_unusable_folder_is_named_once_and_the_run_goes_on(fault, folder, monkeypatch, tmp_path):
    if fault == "file":
        folder.touch()
    else:
        folder.symlink_to(tmp_path)
        monkeypatch.delenv("QUANTSCOPE_LOCK_DIR")
        monkeypatch.setattr(host_lock, "host_folder", lambda: folder / "host")
    lock, said = HostLock(), []

    lock.take(False, said.append)
    lock.take(True, said.append)

    assert len(said) == 1
    assert str(folder) in said[0] and "QUANTSCOPE_LOCK_DIR" in said[0]
    assert lock.company() is None
    assert list(tmp_path.iterdir()) == [folder]


def test_what_only_looks_like_a_turn_holds_nobody_up(lock, tmp_path):
    folder, precious = host_folder(), tmp_path / "precious"
    folder.mkdir(parents=True)
    precious.write_text("kept")
    names = [Turn(time.time_ns(), 2**22 + n, 0, 1, 1).name for n in range(1, 3)]
    (folder / names[0]).symlink_to(precious)
    (folder / names[1]).mkdir()
    (folder / Turn(1, os.getppid(), 0, 1, 1).name).touch()  # of an earlier process with its id
    (folder / f"{names[0]}.txt").touch()

    lock.take(True, pytest.fail)

    assert lock.company() == set()
    assert precious.read_text() == "kept"
    assert (folder / f"{names[0]}.txt").exists()


@pytest.mark.parametrize("written", ["soon", "-1", "nan"])
def test_a_bad_wait_is_refused(written, monkeypatch):
    monkeypatch.setenv("QUANTSCOPE_LOCK_WAIT", written)

    with pytest.raises(InputError, match=f"QUANTSCOPE_LOCK_WAIT .*'{written}'.*seconds"):
        patience()
