"""The base class of the action profilers."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypedDict, TypeVar, overload

from pipeline.core.errors import InputError, did_you_mean, with_home
from pipeline.core.results import Result
from pipeline.profiling.actions.calls import TALLY_LOCK, Call, Measurement, strand
from pipeline.profiling.actions.files import file_stem, worker_name
from pipeline.profiling.actions.schedule import Schedule, require_count
from pipeline.profiling.actions.text import as_text
from pipeline.profiling.actions.wrapping import (
    Action,
    Fetches,
    Function,
    Item,
    require_action,
    wrap_methods,
)

Class = TypeVar("Class", bound=type)
Folder = str | os.PathLike[str] | None


class CommonOptions(TypedDict, total=False):
    worker: str | int | None
    schedule: Schedule | Mapping[str, int] | None
    step_on: str | None
    summary_every: int | None
    output: Callable[[str], object]


class Profiler(abc.ABC):
    """Measures the actions that you name in your code. A subclass defines `kind`, `measure` and
    `result`.

    Actions may nest and overlap. Each thread and each asyncio task has its own actions, and must
    stop those that it starts. A recursive call is part of the outermost one, and a call that raises
    is counted. A generator is one call, without the time that its consumer takes, and a coroutine
    includes what it awaits. An action inside `torch.compile`d code breaks the graph, so put it
    around the compiled call.

    - `dirpath`, `filename`: the summary goes to `DIRPATH/FILENAME-WORKER.txt`, with any other files
      beside it.
    - `worker`: defaults to the rank from `torch.distributed`, torchrun, Slurm or Open MPI, and the
      id of a loader's worker. Each such worker has its own copy of the profiler.
    - `schedule`: a `Schedule`, or a mapping of its fields. Only active steps are recorded.
    - `step_on`: an action whose end is the end of a step. Without it, call `step()`.
    - `summary_every`: call `describe()` after this many steps. `output` replaces `print`.
    - `warmup`: the number of first calls of each action to leave out. `TorchProfiler` uses the
      schedule instead.
    """

    kind: ClassVar[str]

    def __init__(
        self,
        dirpath: Folder = None,
        filename: str | None = None,
        *,
        worker: str | int | None = None,
        schedule: Schedule | Mapping[str, int] | None = None,
        step_on: str | None = None,
        summary_every: int | None = None,
        output: Callable[[str], object] = print,
    ) -> None:
        if dirpath is None and filename is not None:
            dirpath = "."
        self.dirpath = None if dirpath is None else with_home(dirpath).absolute()
        if self.dirpath is not None and self.dirpath.is_file():
            raise InputError(f"dirpath: {self.dirpath} is a file. Give a folder, and a filename.")
        self.filename = (filename or self.kind).removesuffix(".txt")
        self.schedule = None if schedule is None else Schedule.of(schedule)
        self.steps = 0
        self._worker = f"rank{worker}" if isinstance(worker, int) else worker
        self._step_on = None if step_on is None else require_action(step_on)
        self._before_first_step: set[str] = set()  # suggestions, in case `step_on` is misspelt
        if summary_every is not None:
            require_count("summary_every", summary_every, least=1)
        self._summary_every = summary_every
        self._output = output
        self._running: set[tuple[Hashable, str]] = set()
        self._started: dict[tuple[Hashable, str], Call] = {}

    @abc.abstractmethod
    def measure(self, action: str) -> Measurement | None:
        """How to measure the call that is about to begin, or None to leave it out."""

    @abc.abstractmethod
    def result(self) -> Result:
        """What has been recorded so far. A figure that was not measured is None, with a
        `reason`."""

    def start(self, action: str) -> None:
        key = strand(), require_action(action)
        if key in self._started:
            raise InputError(
                f"'{action}' was started already. Stop it first, or use "
                f"`with profiler.profile('{action}')`, which may be nested."
            )
        call = self._new_call(action)
        call.__enter__()
        self._started[key] = call

    def stop(self, action: str) -> None:
        call = self._started.pop((strand(), require_action(action)), None)
        if call is None:
            started = {name for _, name in list(self._started)}
            if action in started:
                raise InputError(
                    f"'{action}' was started by another thread or task. Stop it there."
                )
            hint = did_you_mean(action, started) or f"Call start('{action}') first."
            raise InputError(f"'{action}' cannot be stopped, since it was not started. {hint}")
        call.leave_and_finish()

    @overload
    def profile(self, action: str | None = None) -> Action: ...

    @overload
    def profile(self, action: Function) -> Function: ...

    def profile(self, action: Any = None) -> Any:
        """Use as a context manager or as a decorator. Without a name, the function's name is
        used."""
        if callable(action) or isinstance(action, classmethod):
            return Action(self._new_call, None)(action)
        return Action(self._new_call, None if action is None else require_action(action))

    def profile_methods(self, *names: str) -> Callable[[Class], Class]:
        """A class decorator that makes each method the action `Class.method`. It takes static,
        class and inherited methods, and leaves the base class unchanged."""
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(
                "give the methods' names as separate arguments, as in profile_methods('forward', "
                "'step')"
            )

        def decorate(owner: Class) -> Class:
            wrap_methods(owner, names, self._new_call)
            return owner

        return decorate

    def profile_iterable(self, iterable: Iterable[Item], action: str) -> Iterable[Item]:
        """Yield the same items, and record each fetch as a call of the action. A loader's first
        fetch includes starting its workers."""
        if isinstance(iterable, str) and not isinstance(action, str):
            raise InputError("the iterable comes first, as in profile_iterable(loader, 'fetch')")
        require_action(action)
        fetches = Fetches(iterable, lambda: self._new_call(action))
        return iter(fetches) if isinstance(iterable, Iterator) else fetches

    def step(self) -> None:
        """Say that one step of the loop has ended."""
        with TALLY_LOCK:
            self.steps = steps = self.steps + 1
        if self._summary_every and steps % self._summary_every == 0:
            self.describe()

    @property
    def is_recording(self) -> bool:
        return self.schedule is None or self.schedule.phase(self.steps) == "active"

    @property
    def worker(self) -> str | None:
        return self._worker or worker_name()

    def summary(self) -> str:
        """The result as text."""
        text = as_text(self.result(), self.worker)
        if self._step_on is None or self.steps or not self._before_first_step:
            return text
        if self._step_on in self._running_actions:
            return text
        hint = did_you_mean(self._step_on, list(self._before_first_step))
        return f"{text}\nNo step has ended: step_on is '{self._step_on}', which never ran. {hint}\n"

    def describe(self) -> None:
        """Write the summary to its file in `dirpath`, or else pass it to `output`."""
        if self.dirpath is None:
            self._output(self.summary())
        else:
            self.file(".txt").write_text(self.summary(), encoding="utf-8")

    def file(self, suffix: str, *parts: str) -> Path:
        """The path `FILENAME-WORKER-PARTS.suffix` to write to. Its folder is created."""
        folder = self.dirpath or Path.cwd()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"dirpath: {folder} cannot be made: {error.strerror}") from error
        return folder / (file_stem(self.filename, self.worker, *parts) + suffix)

    def close(self) -> None:
        """End the actions that were started and not stopped, and write the files."""
        while self._started:
            self._started.popitem()[1].leave_and_finish()
        self._release()
        if self.dirpath is not None:
            self.describe()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _release(self) -> None:  # noqa: B027
        """Stop whatever runs between actions. Called at each `close`, before the summary."""

    @property
    def _running_actions(self) -> set[str]:
        return {action for _, action in list(self._running)}

    def _new_call(self, action: str) -> Call:
        return Call(action, self._running, self.measure, self._ended)

    def _ended(self, action: str) -> None:
        if action == self._step_on:
            self.step()
        elif self._step_on is not None and not self.steps:
            self._before_first_step.add(action)


class NoOpProfiler(Profiler):
    """Records and writes nothing, but refuses the same mistakes as the other profilers."""

    kind = "no_op"

    def measure(self, action: str) -> None:
        return None

    def result(self) -> Result:
        return Result(kind=self.kind)

    def summary(self) -> str:
        return ""

    def describe(self) -> None:
        return None
