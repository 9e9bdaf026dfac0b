"""Measures model by model, so that what fails, fails alone and says why."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cloudpickle

from pipeline.analysis.speed.process import CannotSendError, MeasuringProcess, load, reason_for
from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.core.results import Finding
from pipeline.models.base import Model
from pipeline.runtimes.base import NotMeasuredError

Measure = Callable[[Model], Any]  # it gets the model on the device


@dataclass(frozen=True)
class Attempt:
    value: Any = None
    reason: str | None = None  # why there is no value
    # `absent`: the device is not there. `unsupported`: the runtime cannot measure this.
    status: Literal["measured", "failed", "absent", "unsupported"] = "measured"
    isolated: bool | None = None

    @classmethod
    def ended_by(cls, error: Exception) -> Attempt:
        if isinstance(error, DeviceAbsentError):
            return cls(None, reason_for(error), "absent")
        is_unsupported = isinstance(error, NotMeasuredError)
        return cls(None, reason_for(error), "unsupported" if is_unsupported else "failed")


def attempt_here(measure: Callable[[], Any]) -> Attempt:
    try:
        return Attempt(measure(), isolated=False)
    except Exception as error:
        return Attempt.ended_by(error)


def attempt_apart(
    model: Model, device: str, measures: Sequence[Measure], timeout_seconds: float | None
) -> list[Attempt]:
    """In a fresh process, or else here if the model cannot be sent there."""
    try:
        model.require_device(device)
    except DeviceAbsentError as error:
        return [Attempt.ended_by(error)] * len(measures)
    done: list[Attempt] = []
    try:
        with MeasuringProcess(device, timeout_seconds) as process:
            path = process.save(
                lambda: cloudpickle.dumps(model.backend.loader(model, process.folder))
            )
            for measure in measures:
                try:
                    *_, value = process.stream(_measure, path, device, measure)
                    done.append(Attempt(value, isolated=True))
                except CannotSendError:
                    raise
                except Exception as error:
                    done.append(Attempt.ended_by(error))
    except CannotSendError:
        placed = functools.cache(lambda: model.on(device))
        done += [attempt_here(lambda it=it: it(placed())) for it in measures[len(done) :]]  # type: ignore[misc]
    return done


def _measure(path: Path, device: str, measure: Measure) -> Iterator[Any]:
    model = _placed(path, device)
    yield None  # the load and the measurement each have the time limit
    yield measure(model)


@functools.cache
def _placed(path: Path, device: str) -> Model:
    model: Model = load(path, operator.call)
    return model.on(device)


def require_any(attempts: Iterable[tuple[str, Attempt]]) -> None:
    """Refuse an analysis whose models all failed or lack the device. Each has its model's name."""
    failed: dict[str, str | None] = {}
    for name, attempt in (attempts := list(attempts)):
        if attempt.status in ("measured", "unsupported"):
            return
        if attempt.status == "failed":
            failed.setdefault(name, attempt.reason)
    if not failed:
        raise DeviceAbsentError(str(attempts[0][1].reason))
    if len(reasons := set(failed.values())) == 1:
        raise InputError(str(reasons.pop()))
    raise InputError("; ".join(f"{name}: {reason}" for name, reason in failed.items()))


def not_measured(model: str, where: str, reason: str, status: str = "failed") -> Finding:
    """What a runtime has no way to measure is no fault, so that is only a note."""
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
    advice = "Time it again on a quiet machine, or with fewer threads, before you quote it."
    return Finding(
        code="noisy_timing", severity="warning", model=model, message=message, advice=advice
    )
