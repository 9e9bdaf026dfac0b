"""Times models side by side, and carries on if one of them crashes or hangs."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.analysis.speed.attempts import (
    Attempt,
    MeasuringProcess,
    apart_or_here,
    attempt,
    load,
)
from pipeline.core.processes import ChildDiedError, send
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.profiling.memory.heap import return_freed_blocks
from pipeline.profiling.timing.figures import Timing
from pipeline.profiling.timing.rounds import time_side_by_side
from pipeline.profiling.timing.settings import Budget, Launch
from pipeline.runtimes.base import Runtime


class Case(NamedTuple):
    """One batch size and way of launching. Models are compared only within a case."""

    pool: Sequence[Batch]
    launch: Launch
    own_pools: Mapping[str, Sequence[Batch]] = {}  # replaces `pool` for the models that it names
    # If set, each batch is timed separately under its own budget, and a model gets a list of
    # Timings. The batches still share one session, since a large model is slow to load.
    budgets: Sequence[Budget] = ()


class _Entrant(NamedTuple):
    runtime: Runtime
    package: Any  # or the Path of its pickle
    inputs: list[Any]
    simulated: bool


def time_models(
    models: Mapping[str, Model], cases: Sequence[Case], budget: Budget, timeout: float | None
) -> list[dict[str, Attempt]]:
    """For each case, each model's Timing or the reason why it has none. All cases use one
    device."""
    device = cases[0].launch.device

    def work(process: MeasuringProcess | None) -> list[dict[str, Attempt]]:
        def package(model: Model) -> Any:
            model.require_device(device)
            own = model.backend.package(model, device)
            if process:
                process.preload += model.backend.preload
            return process.save(partial(model.backend.package_loader, own)) if process else own

        packages = {name: attempt(package, model) for name, model in models.items()}
        return [_until_done(models, packages, case, budget, process) for case in cases]

    # Speed-ups need the models timed together, so if one cannot be sent, all are timed here.
    return apart_or_here(work, device, timeout)


def _until_done(
    models: Mapping[str, Model],
    packages: Mapping[str, Attempt],
    case: Case,
    budget: Budget,
    process: MeasuringProcess | None,
) -> dict[str, Attempt]:
    """After a failure, start the timing again without the model whose turn it was."""

    def entrant(name: str, package: Any) -> _Entrant:
        model, pool = models[name], case.own_pools.get(name, case.pool)
        inputs = [model.backend.inputs(model, batch) for batch in pool]
        return _Entrant(model.backend, package, inputs, model.simulated)

    found = {
        name: it if it.reason else attempt(entrant, name, it.value) for name, it in packages.items()
    }
    while entrants := {name: it.value for name, it in found.items() if not it.reason}:
        told: list[Any] = []  # the model's name at each turn, and finally the timings
        task = partial(_time, entrants, budget, case.launch, case.budgets)
        try:
            for value in process.stream(task, send) if process else task(told.append):
                told.append(value)
        except Exception as error:
            for name in told[-1:] or entrants:
                found[name] = _failure(error, models[name], case)
        else:
            isolated = process is not None
            return found | {name: Attempt(it, isolated=isolated) for name, it in told[-1].items()}
    return found


def _failure(error: Exception, model: Model, case: Case) -> Attempt:
    """Run a failed module again in the ordinary way, which gives an error that names the layer."""
    plain = Attempt.ended_by(error)
    if isinstance(error, ChildDiedError) or not model.keeps_modules or case.launch.device != "cpu":
        return plain
    again = attempt(lambda: model.on("cpu").run(case.pool[0]))
    return again if again.reason else plain


def _time(
    entrants: Mapping[str, _Entrant],
    budget: Budget,
    launch: Launch,
    budgets: Sequence[Budget],
    announce: Callable[[str], None],
) -> Iterator[Mapping[str, Timing | list[Timing]]]:
    with ExitStack() as stack:
        subjects = {}
        for name, (runtime, package, inputs, simulated) in entrants.items():
            announce(name)
            # Starting a GPU must not count as loading the model.
            runtime.require_device(launch.device)
            package, load_ms = _loaded(package) if isinstance(package, Path) else (package, None)
            subject = stack.enter_context(runtime.timed_calls(package, inputs, launch))
            facts = {"load_ms": load_ms, "runtime": runtime.name} | subject.facts
            subjects[name] = replace(subject, facts=facts, is_rough=simulated)
            return_freed_blocks()  # loading leaves freed blocks as large as the model
        apart: dict[str, list[Timing]] = defaultdict(list)
        for at, own in enumerate(budgets):
            each = {n: replace(it, calls=it.calls[at : at + 1]) for n, it in subjects.items()}
            if each := {name: it for name, it in each.items() if it.calls}:
                for name, timing in time_side_by_side(each, own, launch, announce).items():
                    apart[name].append(timing)
        timings = apart or time_side_by_side(subjects, budget, launch, announce)
    yield timings


def _loaded(path: Path) -> tuple[Any, float]:
    """Load and time a package. If that imported libraries, load it again to time the model
    alone."""
    for _ in range(2):
        package, modules, start = None, len(sys.modules), time.perf_counter()
        package = load(path)
        if len(sys.modules) == modules:
            break
    return package, 1000 * (time.perf_counter() - start)
