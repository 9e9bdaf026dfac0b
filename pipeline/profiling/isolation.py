"""Runs a measurement in a fresh process, away from this one's threads, caches and allocator."""

from __future__ import annotations

import logging
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import psutil
import torch

from pipeline.core import scratch
from pipeline.core.child_processes import python_command, signal_name
from pipeline.core.errors import describe
from pipeline.models.base import Model
from pipeline.profiling.journal import JOB_FILE, JOURNAL_FILE, Journal

Value = TypeVar("Value")
Loaders = Mapping[str, Callable[[], Model]]

_LOG = logging.getLogger(__name__)
_OUTPUT_FILE = "output.txt"
_SHORTEST_START_SECONDS = 120.0  # importing torch is no part of a user's time limit
_START = (
    "from pipeline.profiling.lifeline import end_with_parent; end_with_parent(); "
    "import gc; gc.disable(); "  # imports leave little garbage, and the search for it is slow
    "from pipeline.profiling.worker import main; gc.freeze(); gc.enable(); main(sys.argv[2])"
)


class CannotHandOverError(RuntimeError):
    """A model cannot be saved here, or loaded there."""


class AbandonedError(RuntimeError):
    """A task gives its process up. The message becomes that of the ProcessFailedError."""


class ProcessFailedError(RuntimeError):
    """The process crashed, hung or ran out of memory. See `journal` for `doing` and `kept`."""

    def __init__(self, reason: str, doing: Any = None, kept: Sequence[Any] = ()) -> None:
        super().__init__(reason)
        self.doing, self.kept = doing, kept


@contextmanager
def handed_over(models: Mapping[str, Model]) -> Iterator[Parcel]:
    with scratch.folder() as temporary:
        files = {}
        for number, (name, model) in enumerate(models.items()):
            try:
                files[name] = model.hand_over(Path(temporary, str(number)))
            except Exception as error:
                raise CannotHandOverError(f"{name} cannot be saved: {describe(error)}") from error
        yield Parcel(Path(temporary), files)


@dataclass(frozen=True)
class Parcel:
    """Saved models, for any number of processes, one after the other."""

    folder: Path
    files: Mapping[str, Path]

    def run(
        self, task: Callable[..., Value], *arguments: Any, timeout_seconds: float | None
    ) -> Value:
        """`task(loaders, *arguments)` in a fresh process. Each loader loads the model of its name.

        The process is ended when it has written nothing to its journal for `timeout_seconds`. The
        task's own InputError and DeviceAbsentError are raised here as they are.
        """
        job = task, self.files, arguments, _torch_settings()
        (self.folder / JOB_FILE).write_bytes(cloudpickle.dumps(job))
        (self.folder / JOURNAL_FILE).write_bytes(b"")
        status = self._run_child(timeout_seconds)
        output = (self.folder / _OUTPUT_FILE).read_text("utf-8", errors="replace").strip()
        if output:
            _LOG.info("the measuring process wrote:\n%s", output)
        journal = Journal.read(self.folder)
        if "returned" in journal.last:
            return journal.last["returned"]
        raised = journal.last.get("raised")
        if isinstance(raised, Exception):
            raise raised
        reason = raised or _how_it_ended(status, output, timeout_seconds)
        raise ProcessFailedError(reason, journal.last.get("doing"), journal.kept)

    def _run_child(self, timeout_seconds: float | None) -> int | None:
        """Its exit status, or None if it hung."""
        # A plain subprocess: multiprocessing fails inside joblib's workers. It ends by itself
        # when its input closes, so also when this process is killed.
        with (
            (self.folder / _OUTPUT_FILE).open("wb") as output,
            subprocess.Popen(
                python_command(_START, str(self.folder)),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
            ) as child,
        ):
            # `wait` with a timeout polls, and would take a core from the child every 50 ms.
            waiter = threading.Thread(target=child.wait, daemon=True)
            waiter.start()
            try:
                self._wait(waiter, timeout_seconds)
                return child.returncode
            finally:
                if child.returncode is None:
                    _kill(child)

    def _wait(self, waiter: threading.Thread, timeout_seconds: float | None) -> None:
        if timeout_seconds is None:
            waiter.join()
            return
        journal = self.folder / JOURNAL_FILE
        size, deadline = 0, time.monotonic() + max(timeout_seconds, _SHORTEST_START_SECONDS)
        while waiter.is_alive() and time.monotonic() < deadline:
            waiter.join(min(timeout_seconds / 4, 5))
            if (now := journal.stat().st_size) != size:
                size, deadline = now, time.monotonic() + timeout_seconds


def _torch_settings() -> dict[str, Any]:
    """Switches that choose kernels, by their paths under `torch.backends`."""
    return {
        "quantized.engine": torch.backends.quantized.engine,
        "mkldnn.enabled": torch.backends.mkldnn.enabled,
        "cudnn.enabled": torch.backends.cudnn.enabled,
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "cudnn.deterministic": torch.backends.cudnn.deterministic,
        "cudnn.conv.fp32_precision": torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        "cuda.matmul.fp32_precision": torch.backends.cuda.matmul.fp32_precision,
    }


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.Error):
        for process in psutil.Process(child.pid).children(recursive=True):
            with suppress(psutil.Error):  # one that may not be killed must not spare the rest
                process.kill()
    child.kill()


def _how_it_ended(status: int | None, output: str, timeout_seconds: float | None) -> str:
    if status is None:
        return (
            f"the measuring process made no progress for {timeout_seconds:g} s and was ended. "
            "If the model is only slow, raise `timeout_seconds`"
        )
    last_words = f": {output.splitlines()[-1]}" if output else ""
    if status >= 0:
        return f"the measuring process ended with status {status}{last_words}"
    name = signal_name(-status)
    if name == "SIGKILL":
        return "the measuring process was killed by SIGKILL, most likely for want of memory"
    return f"the measuring process crashed with {name}{last_words}"
