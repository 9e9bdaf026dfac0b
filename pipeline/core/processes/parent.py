"""Calls functions in a fresh process, away from this one's threads, caches and allocator."""

from __future__ import annotations

import logging
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import cloudpickle
import psutil

from pipeline.core import redaction
from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.core.processes import child, fork_server
from pipeline.core.processes.channel import Channel
from pipeline.core.processes.system import (
    WATCHDOG_VARIABLE,
    how_it_ended,
    python_command,
    stop_families,
)

Value = TypeVar("Value")

_LOG = logging.getLogger(__name__)
_IMPORT_SECONDS = 120.0  # importing torch does not count against a time limit
_EXIT_SECONDS = 10.0


class ChildError(RuntimeError):
    """A call failed in a child. The message names the cause, and the line of the user's code."""


class ChildDiedError(ChildError):
    """The child crashed, exited or was killed. A negative `status` is a signal's number."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


class ChildTimeoutError(ChildDiedError):
    """The child sent nothing within the time limit, and was killed."""


class Child:
    """A process that answers calls until it is closed, and never outlives this one.

    It is forked from a server that has imported `preload` once for all children. A child that
    will use a GPU needs `fork=False`, which starts a new interpreter. What it prints goes to the
    log. An error of a type in `reraise` is raised here as that type, and any other as a ChildError.

    With `grace_seconds` it is a job that needs time to save its work. It has a new interpreter,
    prints to this process's screen, and is sent SIGTERM that long before it is killed. With
    `on_output`, a thread passes each line that the job prints to that function instead.
    """

    def __init__(
        self,
        name: str = "the child process",
        *,
        preload: Sequence[str] = (),
        fork: bool = True,
        reraise: Sequence[type[Exception]] = (),
        environment: Mapping[str, str] | None = None,
        grace_seconds: float = 0.0,
        on_output: Callable[[str], None] | None = None,
    ) -> None:
        self._name, self._grace_seconds = name, grace_seconds
        self._status: int | None = None
        self._last_line, self._is_busy = "", False
        self._output = None if grace_seconds else tempfile.TemporaryFile()  # noqa: SIM115
        self._process: fork_server.Forked | subprocess.Popen[bytes]
        self._reader: threading.Thread | None = None
        if fork and fork_server.IS_SAFE and self._output and environment is None:
            self._process = fork_server.Forked(tuple(preload), self._output)
        else:
            pipe = subprocess.PIPE
            command = python_command(child.serve_job if grace_seconds else child.serve)
            output = pipe if on_output else self._output
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=output, env=environment
            )
            if on_output:
                terms = self._process.stderr, on_output
                self._reader = threading.Thread(target=_forward, args=terms, daemon=True)
                self._reader.start()
        self.pid = self._process.pid
        assert self._process.stdout and self._process.stdin
        self._channel = Channel(self._process.stdout, self._process.stdin)
        self._channel.send(
            child.Setup(
                folder=Path.cwd(),
                environment=dict(os.environ if environment is None else environment),
                import_path=[str(path) for path in sys.path],
                secrets=redaction.remembered(),
                preload=tuple(preload),
                reraise=(*reraise, InputError, DeviceAbsentError),
            )
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """`function(*arguments)` in the child."""
        *_, value = self.stream(lambda: [function(*arguments)])
        return value

    def stream(
        self,
        function: Callable[..., Iterable[Value]],
        *arguments: Any,
        timeout: float | None = None,
    ) -> Iterator[Value]:
        """Each value that the function yields or `send`s, as it comes, so that a crash loses
        none. The child is killed after `timeout` seconds without one, or if you stop early."""
        if self._status is not None:
            raise self._death()
        self._channel.send(cloudpickle.dumps((function, arguments)))
        self._is_busy, patience = True, timeout and max(timeout, _IMPORT_SECONDS)
        try:
            while (answer := self._channel.receive(patience))[0] in ("started", "value"):
                patience = timeout
                if answer[0] == "value":
                    yield answer[1]
        except queue.Empty:
            reason = f"{self._name} made no progress for {timeout:g} s and was ended"
            raise ChildTimeoutError(reason, self.close()) from None
        except EOFError:
            self._let_it_exit()
            raise self._death() from None
        except BaseException:  # its next answer would be to this call
            self.close()
            raise
        self._is_busy = False
        if answer[0] != "done":
            raise answer[1] if answer[0] == "raised" else ChildError(answer[1])

    def reply(self, answer: Any) -> None:
        """Answers the value that the child has just sent with `ask`."""
        self._channel.send(answer)

    def close(self) -> int:
        """End the child and all that it has started. Returns its exit status."""
        if self._status is None:
            if self._grace_seconds and not self._is_busy:
                self._channel.send(None)
                self._let_it_exit()
            if self._process.returncode is None:  # otherwise its id may have been reused
                stop_families([self.pid], self._grace_seconds)
            self._status = self._process.wait()
            self._channel.close()
            self._log_output()
            if self._reader:
                self._reader.join(_EXIT_SECONDS)
        return self._status

    def _let_it_exit(self) -> None:
        """An interpreter closes its pipes some time before it has a status."""
        if isinstance(self._process, subprocess.Popen):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)

    def _death(self) -> ChildDiedError:
        status = self.close()
        last_line = f": {self._last_line}" if self._last_line else ""
        return ChildDiedError(f"{self._name} {how_it_ended(status)}{last_line}", status)

    def _log_output(self) -> None:
        if self._output is not None:
            with self._output as file:
                file.seek(0)
                text = redaction.redact(file.read().decode(errors="replace")).strip()
            if text:
                _LOG.info("%s wrote:\n%s", self._name, text)
            before_stack = text.partition("Fatal Python error")[0].strip()
            self._last_line = before_stack.rpartition("\n")[2]


def _forward(output: IO[bytes], on_output: Callable[[str], None]) -> None:
    with output:
        for line in output:
            on_output(line.decode(errors="replace"))


def helper_pids() -> set[int]:
    """This process's watchdog and fork server, which do not count as its work."""
    return {int(os.environ.get(WATCHDOG_VARIABLE, 0)), fork_server.pid() or 0}


def stop_jobs(grace_seconds: float) -> None:
    """Stops the jobs that descend from this process, at any depth."""
    jobs, mark = [], python_command(child.serve_job)[-2]
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            jobs += [process.pid] * (mark in process.cmdline())
    stop_families(jobs, grace_seconds)
