"""Measures each model in a fresh process, so that one failure does not affect the other models."""

from __future__ import annotations

import functools
import gc
import logging
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import cloudpickle
import torch

from pipeline.core import scratch
from pipeline.core.errors import DeviceAbsentError, InputError, describe
from pipeline.core.processes import Child, ChildError, ChildTimeoutError
from pipeline.core.results import Finding
from pipeline.models.base import Model
from pipeline.profiling.memory.gauges import resetting_peaks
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
_LOG = logging.getLogger(__name__)
_PRELOAD = (__name__, "pipeline.runtimes.torch.runtime", "pipeline.runtimes.onnxruntime.runtime")
Measure = Callable[[Model], Any]  # it receives the model, already on the device


class CannotSendError(RuntimeError):
    """A model could not be saved or loaded for the measuring process, so it is measured here."""


class MeasuringProcess:
    """A process that is free of this one's threads, caches and allocator. After any failure the
    next task gets a new process, since an error can leave a GPU unusable."""

    def __init__(self, device: str, timeout_seconds: float | None) -> None:
        self._device, self._timeout = device, timeout_seconds
        self.preload: tuple[str, ...] = _PRELOAD
        self._child: Child | None = None
        self._folder = scratch.folder()

    def close(self) -> None:
        self._end()
        self._folder.cleanup()

    def save(self, loader: Callable[[Path], Callable[[], Any]]) -> Path:
        """Write a file that a task can `load`. The loader gets a folder of its own for side
        files."""
        path = Path(tempfile.mkdtemp(dir=self._folder.name), "loader.pickle")
        try:
            path.write_bytes(cloudpickle.dumps(loader(path.parent)))
        except Exception as error:
            raise CannotSendError(describe(error)) from error
        return path

    def stream(self, task: Callable[..., Iterator[Value]], *arguments: Any) -> Iterator[Value]:
        """Yield what the task yields or sends. Each value restarts the timeout."""
        if self._child is None:
            torch.cuda.empty_cache()  # frees the GPU memory that packaging the models took
            kept = CannotSendError, NotMeasuredError
            name, may_fork = "the measuring process", self._device == "cpu"
            self._child = Child(name, preload=self.preload, fork=may_fork, reraise=kept)
        switches = {path: getattr(*_owner(path)) for path in _SWITCHES}
        try:
            yield from self._child.stream(_run, switches, task, arguments, timeout=self._timeout)
        except Exception as error:
            self._end()
            if isinstance(error, ChildTimeoutError):
                error.args = (f"{error}. If the model is only slow, raise `timeout_seconds`",)
            raise

    def _end(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = None


def apart_or_here(
    work: Callable[[MeasuringProcess | None], Value], device: str, timeout_seconds: float | None
) -> Value:
    """Do the work with a measuring process. If any model cannot be sent there, do all of the work
    again in this process."""
    try:
        with closing(MeasuringProcess(device, timeout_seconds)) as process:
            return work(process)
    except CannotSendError as error:
        _LOG.info("measuring in this process: %s", error)
    return work(None)


def load(path: Path) -> Any:
    """Load, in the measuring process, a file that the parent has just saved."""
    try:
        return pickle.loads(path.read_bytes())()
    except Exception as error:
        raise CannotSendError(describe(error)) from None


def _run(
    switches: Mapping[str, Any], task: Callable[..., Iterator[Value]], arguments: Any
) -> Iterator[Value]:
    for path, value in switches.items():
        if getattr(*_owner(path)) != value:
            setattr(*_owner(path), value)
    gc.freeze()  # otherwise a collection would walk every imported object in mid-run
    with resetting_peaks():
        yield from task(*arguments)


def _owner(path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, torch.backends), name


@dataclass(frozen=True)
class Attempt:
    value: Any = None
    reason: str | None = None  # why there is no value
    # `absent`: the device is not there. `unsupported`: the runtime cannot measure this.
    status: Literal["measured", "failed", "absent", "unsupported"] = "measured"
    isolated: bool | None = None

    @classmethod
    def ended_by(cls, error: Exception) -> Attempt:
        if isinstance(error, CannotSendError):  # this is not the model's fault
            raise error
        if isinstance(error, NotMeasuredError):
            return cls(None, str(error), "unsupported")
        reason = str(error) if isinstance(error, ChildError) else describe(error)
        return cls(None, reason, "absent" if isinstance(error, DeviceAbsentError) else "failed")


def attempt(measure: Callable[..., Any], *arguments: Any, isolated: bool = False) -> Attempt:
    try:
        return Attempt(measure(*arguments), isolated=isolated)
    except Exception as error:
        return Attempt.ended_by(error)


def attempt_apart(
    model: Model, device: str, measures: Sequence[Measure], timeout_seconds: float | None
) -> list[Attempt]:
    """Take the measurements in a fresh process, or here if the model cannot be sent there."""

    def work(process: MeasuringProcess | None) -> list[Attempt]:
        if process is None:
            return [attempt(lambda it: it(model.on(device)), it) for it in measures]
        path = process.save(functools.partial(model.backend.loader, model))
        process.preload += model.backend.preload
        # Torch's profiler takes a second to import this module.
        if model.runtime == "torch" and device == "cpu":
            process.preload += ("torch._inductor.config",)
        runs = (process.stream(_measure, path, device, it) for it in measures)
        return [attempt(lambda run: [*run][-1], run, isolated=True) for run in runs]

    if (absent := attempt(model.require_device, device)).reason:
        return [absent] * len(measures)
    return apart_or_here(work, device, timeout_seconds)


def _measure(path: Path, device: str, measure: Measure) -> Iterator[Any]:
    model = _placed(path, device)
    yield None  # the load and the measurement each have the time limit
    yield measure(model)


@functools.cache
def _placed(path: Path, device: str) -> Any:
    return load(path).on(device)


def require_any(attempts: Iterable[tuple[str, Attempt]]) -> None:
    """Raise if every model failed or lacks its device. Each attempt is paired with its model's
    name."""
    failed: dict[str, str | None] = {}
    for name, it in (attempts := list(attempts)):
        if it.status in ("measured", "unsupported"):
            return
        if it.status == "failed":
            failed.setdefault(name, it.reason)
    if not failed:
        raise DeviceAbsentError(str(attempts[0][1].reason))
    if len(reasons := set(failed.values())) == 1:
        raise InputError(str(reasons.pop()))
    raise InputError("; ".join(f"{name}: {reason}" for name, reason in failed.items()))


def not_measured(model: str, where: str, reason: str, status: str = "failed") -> Finding:
    """A figure that the runtime cannot measure is not a fault, so it gives only a note."""
    code = "device_absent" if status == "absent" else "not_measured"
    at = "" if status == "absent" else f" {where}"
    is_note = status == "unsupported"
    return Finding(
        code=code,
        severity="info" if is_note else "warning",
        model=model,
        message=f"not measured{at}: {reason}",
        advice="Use a runtime that measures this, such as onnxruntime." if is_note else "",
    )


def noisy_timing(model: str, message: str) -> Finding:
    advice = (
        "The figure may be wrong. Time the model again on a quiet machine, or with fewer threads, "
        "before you quote it."
    )
    return Finding(
        code="noisy_timing", severity="warning", model=model, message=message, advice=advice
    )
