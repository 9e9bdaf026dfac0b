"""Measures in a fresh process, away from this one's threads, caches and allocator."""

from __future__ import annotations

import functools
import gc
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from pipeline.core import scratch
from pipeline.core.errors import describe
from pipeline.core.processes import Child, ChildError, ChildTimeoutError
from pipeline.profiling.memory.watch import resetting_peaks
from pipeline.runtimes.base import NotMeasuredError

Value = TypeVar("Value")

# Switches that choose kernels, by their paths under `torch.backends`.
_SWITCHES = (
    "quantized.engine",
    "mkldnn.enabled",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.conv.fp32_precision",
    "cuda.matmul.fp32_precision",
)
_PRELOAD = (__name__, "pipeline.runtimes.torch.runtime", "pipeline.runtimes.onnxruntime.runtime")


class CannotSendError(RuntimeError):
    """A model cannot be saved here, or loaded there. It is then measured in this process."""


class MeasuringProcess:
    """After any failure the next task gets a new one, since an error can spoil a GPU for good."""

    def __init__(self, device: str, timeout_seconds: float | None) -> None:
        self._device, self._timeout = device, timeout_seconds
        self._child: Child | None = None
        self._folder, self._files = scratch.folder(), 0
        self.folder = Path(self._folder.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._end()
        self._folder.cleanup()

    def save(self, pickled: Callable[[], bytes]) -> Path:
        """A file for a task to `load`."""
        self._files += 1
        try:
            content = pickled()
        except Exception as error:
            raise CannotSendError(describe(error)) from error
        (path := self.folder / f"{self._files}.pickle").write_bytes(content)
        return path

    def stream(self, task: Callable[..., Iterator[Value]], *arguments: Any) -> Iterator[Value]:
        """What the task yields or `send`s. Each restarts the timeout."""
        if self._child is None:
            torch.cuda.empty_cache()  # of the models that were packaged there
            kept = CannotSendError, NotMeasuredError
            self._child = Child(
                "the measuring process", preload=_PRELOAD, fork=self._device == "cpu", reraise=kept
            )
        switches = {path: getattr(*_owner(path)) for path in _SWITCHES}
        try:
            yield from self._child.stream(_run, switches, task, arguments, timeout=self._timeout)
        except ChildTimeoutError as error:
            self._end()
            advice = "If the model is only slow, raise `timeout_seconds`"
            raise ChildTimeoutError(f"{error}. {advice}", error.status) from None
        except Exception:
            self._end()
            raise

    def _end(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = None


def load(path: Path, finish: Callable[[Any], Any] = lambda loaded: loaded) -> Any:
    """In the measuring process, of a file that its parent has just saved."""
    try:
        return finish(pickle.loads(path.read_bytes()))
    except Exception as error:
        raise CannotSendError(describe(error)) from None


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, ChildError | NotMeasuredError) else describe(error)


def _run(
    switches: Mapping[str, Any], task: Callable[..., Iterator[Value]], arguments: Any
) -> Iterator[Value]:
    for path, value in switches.items():
        if getattr(*_owner(path)) != value:
            setattr(*_owner(path), value)
    gc.freeze()  # or a collection would walk every imported object in the middle of a run
    with resetting_peaks():
        yield from task(*arguments)


def _owner(path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, torch.backends), name
