"""Measures a list of cases in as few fresh processes as it can. One that fails, fails alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from pipeline.core import progress
from pipeline.core.errors import DeviceAbsentError, describe
from pipeline.models.base import Model
from pipeline.profiling import journal
from pipeline.profiling.isolation import (
    CannotHandOverError,
    Loaders,
    Parcel,
    ProcessFailedError,
    handed_over,
)
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup


@dataclass(frozen=True)
class Case:
    model: str
    device: str
    measure: Callable[[Model], Any]  # gets the model on the device


@dataclass(frozen=True)
class Attempt:
    value: Any = None
    reason: str | None = None  # why there is no value
    is_absent: bool = False  # the reason is that the device is not there
    isolated: bool = True


def attempt_all(
    models: Mapping[str, Model],
    cases: Sequence[Case],
    setup: SessionSetup,
    timeout_seconds: float | None,
) -> list[Attempt]:
    """A model that cannot be handed over is measured in this process."""
    done = dict(_without_device(models, cases, setup))

    def waiting() -> dict[int, Case]:
        return {number: case for number, case in enumerate(cases) if number not in done}

    with ExitStack() as stack:
        parcels = []
        for name in dict.fromkeys(case.model for case in waiting().values()):
            progress.announce(f"saving {name} for the measuring process")
            with suppress(CannotHandOverError):
                parcels.append(stack.enter_context(handed_over({name: models[name]})))
        files = {name: path for parcel in parcels for name, path in parcel.files.items()}
        if sent := {number: case for number, case in waiting().items() if case.model in files}:
            progress.announce("measuring")
            done |= _isolated(Parcel(parcels[0].folder, files), sent, setup, timeout_seconds)
    at_hand = {name: (lambda model=model: model) for name, model in models.items()}
    for number, attempt in _attempts(at_hand, waiting(), setup):
        done[number] = replace(attempt, isolated=False)
    return [done[number] for number in range(len(cases))]


def _without_device(
    models: Mapping[str, Model], cases: Sequence[Case], setup: SessionSetup
) -> Iterator[tuple[int, Attempt]]:
    for number, case in enumerate(cases):
        try:
            models[case.model].with_options(**vars(setup)).require_device(case.device)
        except DeviceAbsentError as error:
            yield number, _failure(error)


def _isolated(
    parcel: Parcel, cases: dict[int, Case], setup: SessionSetup, timeout_seconds: float | None
) -> dict[int, Attempt]:
    done: dict[int, Attempt] = {}
    while cases:
        try:
            return done | dict(parcel.run(_task, cases, setup, timeout_seconds=timeout_seconds))
        except ProcessFailedError as error:
            done.update(error.kept)
            # If it ended outside any case, it would again.
            blamed = cases.keys() - done.keys() if error.doing is None else [error.doing]
            done = dict.fromkeys(blamed, Attempt(reason=str(error))) | done
            cases = {number: case for number, case in cases.items() if number not in done}
    return done


def _task(
    loaders: Loaders, cases: Mapping[int, Case], setup: SessionSetup
) -> list[tuple[int, Attempt]]:
    done = []
    for item in _attempts(loaders, cases, setup):
        journal.keep(item)
        done.append(item)
    return done


def _attempts(
    loaders: Loaders, cases: Mapping[int, Case], setup: SessionSetup
) -> Iterator[tuple[int, Attempt]]:
    """One model is loaded at a time. The cases of one that cannot be are left out."""
    groups = itertools.groupby(cases, lambda number: (cases[number].model, cases[number].device))
    for (name, device), numbers in groups:
        model = None
        for number in numbers:
            journal.doing(number)
            try:
                model = model or loaders[name]().with_options(**vars(setup)).on(device)
                attempt = Attempt(cases[number].measure(model))
            except CannotHandOverError:
                break
            except Exception as error:
                attempt = _failure(error)
            yield number, attempt


def _failure(error: Exception) -> Attempt:
    return Attempt(reason=describe(error), is_absent=isinstance(error, DeviceAbsentError))
