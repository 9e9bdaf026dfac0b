import importlib.util
import linecache
import mmap
import subprocess
import sys

import numpy as np
import pytest
import torch

from pipeline import InputError
from pipeline.profiling import MemrayProfiler

pytest.importorskip("memray")
MB = 10**6


def by_line(profiler, table, column):
    """Sizes in MB, by the comment that ends the line."""
    sizes = {}
    for row in profiler.result().tables[table]:
        file, _, line = row["source"].rpartition(":")
        comment = linecache.getline(file, int(line)).rpartition("# ")[2].strip()
        sizes[comment] = round(sizes.get(comment, 0) + row[column] / MB, 1)
    return {comment: size for comment, size in sizes.items() if size}


def test_planted_leaks_are_found_at_their_lines_and_freed_memory_is_not(tmp_path):
    profiler, kept = MemrayProfiler(tmp_path, action="step"), []

    @profiler.profile("step")
    def step():
        kept.append(bytearray(2 * MB))  # bytes
        kept.append(torch.empty(MB))  # tensor
        kept.append(np.ones(MB // 8))  # array
        cycle = [bytearray(5 * MB)]  # cycle
        cycle.append(cycle)
        mmap.mmap(-1, 7 * MB).close()  # mapping
        return bytearray(9 * MB)  # returned

    with profiler:
        for _ in range(3):
            step()
            with profiler.profile("other"):
                kept.append(bytearray(MB))  # outside

    leaks = {"tensor": 12, "bytes": 6, "array": 3}
    assert by_line(profiler, "leaks", "leaked_bytes") == leaks
    freed = {"cycle": 15, "mapping": 21, "returned": 27}
    assert by_line(profiler, "allocations", "allocated_bytes") == leaks | freed
    summary = profiler.result().summary
    assert (summary["calls"], summary["leaked_bytes"]) == (3, pytest.approx(21 * MB, rel=0.01))
    assert "12 MB" in (tmp_path / "memray.txt").read_text()
    subprocess.run([sys.executable, "-m", "memray", "flamegraph", *summary["files"]], check=True)
    assert list(tmp_path.glob("*.html"))


def test_an_action_that_frees_everything_lists_no_leak():
    with MemrayProfiler() as profiler, profiler.profile("step"):
        texts = [str(number) for number in range(20_000)]
        del texts
        for size in (3 * MB, 8 * MB, MB):
            bytearray(size)

    result = profiler.result()
    assert result.tables["leaks"] == []
    assert result.summary["peak_bytes"] == pytest.approx(8 * MB, rel=0.01)


def test_a_leak_of_many_small_objects():
    kept = [None] * 10_000
    with MemrayProfiler() as profiler, profiler.profile("step"):
        for index in range(len(kept)):
            kept[index] = bytes(100 - sys.getsizeof(b""))  # small

    assert by_line(profiler, "leaks", "leaked_bytes") == {"small": 1}


def test_pythons_own_pool_is_no_leak():
    with MemrayProfiler(small_objects=False) as profiler, profiler.profile("step"):
        texts = [bytes(400) for _ in range(100_000)][::1000]

    assert len(texts) == 100 and by_line(profiler, "leaks", "leaked_bytes") == {}


def test_what_each_call_replaces_is_held_once_and_only_chosen_calls_count():
    profiler, kept, last = MemrayProfiler(warmup=1, calls=3), [], {}
    for _ in range(6):
        profiler.start("step")
        last["value"] = bytearray(MB)  # replaced
        kept.append(bytearray(MB))  # kept
        profiler.stop("step")

    assert sys.getprofile() is None  # memray has let go
    assert by_line(profiler, "leaks", "leaked_bytes") == {"replaced": 1, "kept": 3}


@pytest.mark.slow
def test_recording_goes_on_after_a_summary(tmp_path):
    kept = []
    with MemrayProfiler(tmp_path, step_on="step", summary_every=1) as profiler:
        for _ in range(2):
            with profiler.profile("step"):
                kept.append(bytearray(MB))  # kept

    assert by_line(profiler, "leaks", "leaked_bytes") == {"kept": 2}
    assert sorted(file.name for file in tmp_path.glob("*.bin")) == ["memray-2.bin", "memray.bin"]


def test_a_misspelt_action_gives_null_and_the_nearest():
    with MemrayProfiler(action="setp") as profiler, profiler.profile("step"):
        pass

    summary = profiler.result().summary
    assert summary["leaked_bytes"] is None and "Did you mean 'step'" in summary["reason"]


def test_a_second_recording_gives_null_and_spares_the_first():
    first, second = MemrayProfiler(), MemrayProfiler()
    with first, first.profile("outer"), second, second.profile("inner"):
        kept = bytearray(MB)  # kept

    assert kept and by_line(first, "leaks", "leaked_bytes")["kept"] == 1
    summary = second.result().summary
    assert summary["leaked_bytes"] is None and "could not start" in summary["reason"]


def test_a_missing_memray_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)

    with pytest.raises(InputError, match=r"pip install .*'memray>="):
        MemrayProfiler()
