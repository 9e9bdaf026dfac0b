"""What runs in a child process: it answers its parent's calls until the parent closes it."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core import redaction
from pipeline.core.errors import describe
from pipeline.core.processes.channel import Channel

_PR_SET_PDEATHSIG = 1
_parent: Channel | None = None


@dataclass(frozen=True)
class Setup:
    """The first message: the parent's current state, since the fork server's copy is older."""

    folder: Path
    environment: Mapping[str, str]
    import_path: list[str]
    secrets: Mapping[str, str]
    preload: tuple[str, ...]
    reraise: tuple[type[Exception], ...]


def send(value: Any) -> None:
    """Add a value to the parent's `stream`, from any depth. Outside a child this does nothing."""
    if _parent is not None:
        _parent.send(("value", value))


def ask(question: Any) -> Any:
    """Sends a value like `send`, and waits for the parent's `reply`."""
    assert _parent is not None
    send(question)
    return _parent.receive()


def import_all(modules: Iterable[str]) -> None:
    """Imports with the garbage collector off, and keeps the new objects out of its later runs."""
    if missing := [name for name in modules if name not in sys.modules]:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            for name in missing:
                importlib.import_module(name)
        finally:
            gc.freeze()
            if was_collecting:
                gc.enable()


def serve(is_job: bool = False) -> None:
    """Calls come on the standard input and are answered on the standard output."""
    global _parent
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(2)  # a native crash leaves its stack
    if sys.platform == "linux":
        with suppress(OSError):  # when memory runs out, this process is ended and not its parent
            Path("/proc/self/oom_score_adj").write_text("500" if is_job else "1000")
        if not is_job:  # a thread cannot act while a native call holds the interpreter
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def end_with_parent() -> None:
        os.kill(os.getpid(), signal.SIGTERM) if is_job else os._exit(1)

    _parent = Channel(calls, answers, end_with_parent)
    with suppress(EOFError):
        setup: Setup = _parent.receive()
        os.chdir(setup.folder)
        os.environ.clear()
        os.environ.update(setup.environment)
        sys.path[:] = setup.import_path
        importlib.invalidate_caches()
        redaction.adopt(setup.secrets)
        import_all(setup.preload)
        while (call := _parent.receive()) is not None:
            _answer(_parent, call, setup)


def serve_job() -> None:
    serve(is_job=True)


def _answer(parent: Channel, call: bytes, setup: Setup) -> None:
    try:
        function, arguments = pickle.loads(call)
        parent.send(("started", None))
        for value in function(*arguments):
            send(value)
        sys.stdout.flush()
        parent.send(("done", None))
    except Exception as error:
        # Send a new exception, since the original may hold a whole model.
        if kind := next((kind for kind in setup.reraise if isinstance(error, kind)), None):
            parent.send(("raised", kind(str(error))))
        else:
            print(redaction.redact(traceback.format_exc()), file=sys.stderr, flush=True)
            parent.send(("failed", describe(error)))
