"""Makes the resident set follow what is allocated, whatever the process did before.

glibc keeps freed blocks. A call that reuses them seems to need no memory, and a call that touches
many of them in turn seems to need more than it ever holds at once.
"""

from __future__ import annotations

import ctypes
import gc
import mmap
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # see mallopt(3)
_LARGE = 2**17
# Once set, glibc's threshold no longer adapts. This is the value that large tensors drive it to.
_ADAPTED = 2**25
_WORTH_COLLECTING = 2**29  # bytes of growth. A collection takes a third of a second
_settled_bytes = 2**30  # the smallest resident set since the last collection


@contextmanager
def _thresholds(own_pages_from: int, trim_from: int) -> Iterator[ctypes.CDLL | None]:
    """Set malloc's thresholds inside the context. Yields glibc, or None with another C library."""
    if platform.libc_ver()[0] != "glibc":
        yield None
        return
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(_M_MMAP_THRESHOLD, own_pages_from)
    libc.mallopt(_M_TRIM_THRESHOLD, trim_from)
    try:
        yield libc
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _ADAPTED)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _ADAPTED)
        libc.malloc_trim(0)


def return_freed_blocks() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_rise(call: Callable[[], object]) -> int | None:
    """The bytes from malloc that a call leaves in use while its result is held. None without
    glibc."""
    is_glibc = platform.libc_ver()[0] == "glibc"
    if not is_glibc or not (read := getattr(ctypes.CDLL("libc.so.6"), "mallinfo2", None)):
        return None
    read.restype = _Mallinfo
    gc.collect()
    before, _result, after = read().counts, call(), read().counts
    return int(sum(after[n] - before[n] for n in (4, 7)))  # mmapped blocks, and blocks in arenas


def release_memory() -> None:
    """Collect garbage if the process has grown much. A graph has reference cycles, so only the
    collector frees its weights."""
    global _settled_bytes
    resident = psutil.Process().memory_info().rss
    is_due = resident > _settled_bytes + _WORTH_COLLECTING
    if is_due:
        gc.collect()
    return_freed_blocks()
    resident = psutil.Process().memory_info().rss
    _settled_bytes = resident if is_due else min(resident, _settled_bytes)


@contextmanager
def keeping_freed_blocks() -> Iterator[None]:
    """Keep freed blocks for a loop that reuses the same tensors. Fresh pages would cost it a
    fifth."""
    with _thresholds(_ADAPTED, 2**30):
        yield


@contextmanager
def large_blocks_from_the_system() -> Iterator[None]:
    """Every large block gets pages of its own, which go back as soon as it is freed."""
    with _thresholds(_LARGE, _LARGE) as libc, ExitStack() as plugs:
        if libc is not None:
            for plug in _plug_holes(libc):
                plugs.callback(libc.free, plug)
        yield


def _plug_holes(libc: ctypes.CDLL) -> Iterator[int]:
    """Fill the holes in the heap, which malloc would use before it asks the system for pages. The
    filling blocks are never written to."""
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.malloc_usable_size.restype = ctypes.c_size_t
    libc.free.argtypes = libc.malloc_usable_size.argtypes = [ctypes.c_void_p]
    libc.malloc_trim(0)
    size, room = _ADAPTED, psutil.Process().memory_info().vms
    while size >= _LARGE and room > 0 and (block := libc.malloc(size)):
        # Only a block with pages of its own is rounded up to a whole page.
        if libc.malloc_usable_size(block) - size > mmap.PAGESIZE // 2:
            libc.free(block)
            size //= 2
        else:
            room -= size
            yield block
