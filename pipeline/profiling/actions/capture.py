"""Records allocations with memray, and finds those that were made between two marks.

Recording continues between calls, since a block that the caller or the next call frees is not a
leak.
"""

from __future__ import annotations

import gc
import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core.errors import is_library_file

# memray has no custom events, so a mark is an mmap of one of these sizes, made from this file.
BEGIN, END = 1021, 1019
_OWN_FOLDER, _PACKAGE = str(Path(__file__).parent), str(Path(__file__).parents[2])
_ARENA_BYTES = 2**20  # Python's pool of small objects grows by this much, and seldom shrinks
_RSS_INTERVAL_MS = 100


def mark(size: int) -> None:
    mmap.mmap(-1, size).close()


@dataclass(frozen=True)
class Place:
    source: str | None  # the user's innermost line
    function: str | None
    inside: str | None  # the library function that the line had called


@dataclass
class Blocks:
    allocations: int = 0
    allocated_bytes: int = 0
    leaks: int = 0
    leaked_bytes: int = 0


@dataclass
class Ledger:
    places: dict[Place, Blocks] = field(default_factory=dict)
    peak_bytes: int = 0


class Capture:
    """Starts recording when it is created. Only one can run in a process."""

    def __init__(self, path: Path, native: bool, small_objects: bool) -> None:
        import memray

        self.path = path
        self._small_objects = small_objects
        self._tracker = memray.Tracker(
            destination=memray.FileDestination(path, overwrite=True),
            native_traces=native,
            trace_python_allocators=small_objects,
            memory_interval_ms=_RSS_INTERVAL_MS,
        )
        # memray strips the starting thread's current frames from all of its stacks. Those would be
        # the user's own frames, so another thread starts it.
        with ThreadPoolExecutor(1) as starter:
            starter.submit(self._tracker.__enter__).result()

    def stop(self) -> None:
        gc.collect()  # uncollected cycles and Python's free lists are not leaks
        self._tracker.__exit__(None, None, None)

    def add_to(self, ledger: Ledger) -> None:
        import memray

        replay = _Replay(ledger, self._small_objects)
        with memray.FileReader(self.path) as reader:
            replay.run(reader.get_allocation_records())


class _Replay:
    def __init__(self, ledger: Ledger, small_objects: bool) -> None:
        self._ledger = ledger
        self._small_objects = small_objects
        self._by_stack: dict[int, Blocks | None] = {}
        self._mapped: list[tuple[int, int, Blocks]] = []
        self._held = 0

    def run(self, records: Any) -> None:
        from memray import AllocatorType as Kind

        frees, maps, unmaps = (Kind.FREE, Kind.PYMALLOC_FREE), Kind.MMAP, Kind.MUNMAP
        live: dict[int, tuple[int, Blocks]] = {}
        open_calls = 0
        for record in records:
            kind = record.allocator
            if kind in frees:
                self._held -= live.pop(record.address, (0,))[0]
            elif kind == unmaps:
                self._unmap(record.address, record.address + record.size)
            elif kind == maps and _is_mark(record):
                open_calls = max(0, open_calls + (1 if record.size == BEGIN else -1))
            elif not open_calls or (kind == maps and self._is_arena(record)):
                continue
            elif blocks := self._count(record):
                if kind == maps:
                    self._mapped.append((record.address, record.address + record.size, blocks))
                else:
                    live[record.address] = record.size, blocks
        for size, blocks in (*live.values(), *((b - a, kept) for a, b, kept in self._mapped)):
            blocks.leaks += 1
            blocks.leaked_bytes += size

    def _is_arena(self, record: Any) -> bool:
        return not self._small_objects and record.size == _ARENA_BYTES

    def _count(self, record: Any) -> Blocks | None:
        if record.stack_id not in self._by_stack:
            place = _place(record.stack_trace())
            found = self._ledger.places.setdefault(place, Blocks()) if place else None
            self._by_stack[record.stack_id] = found
        if blocks := self._by_stack[record.stack_id]:
            blocks.allocations += 1
            blocks.allocated_bytes += record.size
            self._held += record.size
            self._ledger.peak_bytes = max(self._ledger.peak_bytes, self._held)
        return blocks

    def _unmap(self, start: int, end: int) -> None:
        """Record an munmap, which may free any part of a mapping."""
        left = []
        for low, high, blocks in self._mapped:
            pieces = (low, min(high, start)), (max(low, end), high)
            left += [(a, b, blocks) for a, b in pieces if a < b]
            self._held -= max(0, min(high, end) - max(low, start))
        self._mapped = left


def _is_mark(record: Any) -> bool:
    return record.size in (BEGIN, END) and any(
        file == __file__ for _, file, _ in record.stack_trace(max_stacks=1)
    )


def _place(stack: list[tuple[str, str, int]]) -> Place | None:
    """None for the profiler's own bookkeeping. The stack has the innermost frame first."""
    if not stack:
        return Place(None, None, "a thread that runs no Python")
    if stack[0][1].startswith(_OWN_FOLDER):
        return None
    innermost = stack[0]
    users = (frame for frame in stack if not is_library_file(frame[1]))
    ours = (frame for frame in stack if frame[1].startswith(_PACKAGE))  # in a stage of a run
    function, file, line = next(itertools.chain(users, ours), innermost)
    inside = None if file == innermost[1] else f"{Path(innermost[1]).name}:{innermost[0]}"
    return Place(f"{file}:{line}", function, inside)
