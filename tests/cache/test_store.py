"""The folder, its command, and claims between real processes."""

import math
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import pytest

from pipeline.cache import claims
from pipeline.cache.__main__ import main
from pipeline.cache.entry import Record
from pipeline.cache.store import Store

A, B, C, D = (letter * 64 for letter in "abcd")
HOLD = """
import sys, pathlib
from pipeline.cache.store import Store
claim = Store(pathlib.Path(sys.argv[1])).claim(sys.argv[2])
claim.take(0, print)
(claim.draft / "half").touch()
print(flush=True)
input()
"""
# Makes, reads, evicts and clears three keys. It prints how many entries it has read whole.
CROWD = """
import pathlib, random, sys
from pipeline.cache.entry import DamagedEntryError, Record
from pipeline.cache.store import Store
store, chance, read = Store(pathlib.Path(sys.argv[1])), random.Random(sys.argv[2]), 0
print(flush=True)
input()
for turn in range(70):
    key = chance.choice("abc") * 64
    claim = store.claim(key)
    claim.take(float("inf"), lambda text: None)
    if not store.has(key):
        for name in ("first", "second"):
            (claim.draft / name).write_text(key * 200)
        assert store.commit(claim.draft, Record(key=key, stage="s", kind="k", result={}), 60_000)
    claim.release()
    try:
        entry = store.entry(key)
        assert list(entry.record.files) == ["first", "second"]
        entry.copy_to(copy := store.folder.parent / sys.argv[2])
        assert [file.read_text() for file in copy.iterdir()] == [key * 200] * 2
        read += 1
    except DamagedEntryError as error:  # it may have gone, but it is never half there
        assert isinstance(error.__cause__, FileNotFoundError), error
    if turn % 20 == 0:
        store.clear()
print(read)
"""


def put(store, key, limit=math.inf, size=10_000):
    claim = store.claim(key)
    claim.take(0, pytest.fail)
    (claim.draft / "model").write_bytes(bytes(size))
    kept = store.commit(
        claim.draft, Record(key=key, stage="int8", kind="convert", result={}), limit
    )
    claim.release()
    return kept


def names(store):
    return sorted(path.name for path in store.folder.iterdir())


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / ".cache")


@contextmanager
def holder(store, key):
    command = [sys.executable, "-c", HOLD, store.folder, key]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_the_least_recently_used_go_first(store):
    for key in (A, B, C):
        put(store, key)
    store.mark_used(A)

    assert put(store, D, limit=32_000)
    assert not put(store, B, limit=32_000, size=32_001)

    assert [item.key for item in store.listing()] == [D, A, C]
    assert names(store) == [f"{key}.entry" for key in (A, C, D)]


def test_the_first_of_two_makers_stays(store):
    put(store, A, size=1)

    assert put(store, A, size=2)

    store.entry(A).copy_to(store.folder.parent / "copy")
    assert (store.folder.parent / "copy/model").read_bytes() == bytes(1)
    assert names(store) == [f"{A}.entry"]


@pytest.mark.skipif(os.name != "posix", reason="an open file cannot be removed")
def test_processes_that_write_read_evict_and_clear_at_once_see_only_whole_entries(store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        commands = ([sys.executable, "-c", CROWD, store.folder, seed] for seed in "123")
        crowd = [stack.enter_context(subprocess.Popen(each, **pipes)) for each in commands]
        for process in crowd:
            process.stdout.readline()

        for process in crowd:
            process.stdin.write("\n")
            process.stdin.flush()
        counts = [process.communicate()[0] for process in crowd]

    assert [process.returncode for process in crowd] == [0, 0, 0]
    assert all(int(count) > 0 for count in counts)
    left = store.listing()
    assert 0 < len(left) <= 2  # as many as the limit holds
    assert names(store) == sorted(f"{item.key}.entry" for item in left)
    for item in left:
        assert (store.entry(item.key).folder / "second").read_text() == item.key * 200


def test_clear_removes_only_entries(store, tmp_path, capsys):
    put(store, A)
    (tmp_path / "mine").mkdir()
    for file in (tmp_path / "mine/keep", store.folder / "notes.lock", store.folder / f"{B}.entry"):
        file.touch()
    (store.folder / D).mkdir()
    (store.folder / f"{C}.entry").symlink_to(tmp_path / "mine")

    assert main(["clear", str(tmp_path)]) == 0

    assert capsys.readouterr().out.startswith("Removed 1 entry (10.")
    assert names(store) == [D, "notes.lock"]
    assert (tmp_path / "mine/keep").exists()


def test_list_needs_no_torch(store):
    put(store, A)
    put(store, B)
    (store.folder / f"{B}.entry/entry.json").write_text("{")
    command = [sys.executable, "-X", "importtime", "-m", "pipeline.cache", "list", store.folder]

    done = subprocess.run(command, capture_output=True, text=True, check=True)

    _, newest, oldest, total = (line.split() for line in done.stdout.splitlines())
    assert (newest[:2], oldest[:3]) == ([B[:12], "damaged"], [A[:12], "int8", "convert"])
    assert total[:2] == ["2", "entries"]
    assert "pipeline.cache.store" in done.stderr and " torch\n" not in done.stderr


def test_a_folder_that_is_not_there_is_refused(tmp_path, capsys):
    assert main(["clear", str(tmp_path / "typo")]) == 1
    assert re.search("typo .*not a folder", capsys.readouterr().err)
    assert main(["list", "~no-such-user"]) == 1
    assert re.search("~no-such-user .*no such user", capsys.readouterr().err)


def test_a_waiter_goes_on_once_the_holder_is_killed_and_its_remains_are_swept(store, monkeypatch):
    monkeypatch.setattr(claims, "_QUIET_SECONDS", 0)
    said = []
    with holder(store, A) as process:
        store.clear()
        assert len(list(store.folder.glob("*.partial/half"))) == 1  # a live run's work stays
        claim = store.claim(A)

        claim.take(math.inf, lambda text: (said.append(text), process.kill()))

    (notice,) = said
    assert re.match(rf"waiting\D* {process.pid}\b.*model", notice)
    claim.release()
    put(store, B)
    assert names(store) == [f"{B}.entry"]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_nobody_waits_past_the_patience_or_for_a_stopped_holder(store, monkeypatch):
    monkeypatch.setattr(claims, "_STOPPED_SECONDS", 0.2)
    said = []
    with holder(store, A) as process:
        impatient, patient = store.claim(A), store.claim(A)
        impatient.take(0, said.append)
        impatient.release()
        threading.Timer(0.3, process.send_signal, [signal.SIGSTOP]).start()

        patient.take(math.inf, said.append)

        assert not patient.try_take()  # giving up has not undone the holder's lock
    gave_up = f"not waiting any longer for process {process.pid} to make the same model"
    assert (said[0], said[-1]) == (gave_up, gave_up)
