"""A process that has imported the large libraries and done nothing with them. Children are forked
from it, so each is fresh and none imports torch again. Only Linux forks safely.

multiprocessing's own server would import torch a second time, and run the user's script again.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NoReturn

from pipeline.core.interruption import on_stop_signals
from pipeline.core.processes import child
from pipeline.core.processes.channel import keep_from_forks
from pipeline.core.processes.system import python_command

IS_SAFE = sys.platform == "linux"
_MESSAGE_BYTES = 2**16


class _Server:
    def __init__(self, pid: int, line: socket.socket, wait: Callable[[], object]) -> None:
        self.pid, self._line, self._wait = pid, line, wait
        self._owner, self._asking = os.getpid(), threading.Lock()
        keep_from_forks(line)
        atexit.register(self.close)

    @property
    def is_open(self) -> bool:
        return self._owner == os.getpid() and self._line.fileno() >= 0

    def ask(self, request: Any, descriptors: Sequence[int] = ()) -> int:
        with self._asking:
            try:
                socket.send_fds(self._line, [pickle.dumps(request)], descriptors)
                return int(pickle.loads(self._line.recv(_MESSAGE_BYTES)))
            except BaseException:  # after Ctrl-C, its next answer would be to this request
                self.close()
                raise

    def close(self) -> None:
        if self.is_open:
            self._line.close()
            with suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)
                self._wait()


_server: _Server | None = None


def pid() -> int | None:
    return _server.pid if _server and _server.is_open else None


def start_here() -> None:
    """Forks this process to make the server, which then has every module imported so far.

    torch must not have computed yet, or the fork would wait for threads that it does not have.
    """
    global _server
    if IS_SAFE and pid() is None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        sys.stdout.flush()
        if (forked := os.fork()) == 0:
            ours.close()
            _serve(theirs.detach())
        theirs.close()
        _server = _Server(forked, ours, partial(os.waitpid, forked, 0))


class Forked:
    """A child of the server, with as much of `Popen`'s interface as `Child` needs."""

    returncode = None  # the server collects it only when `wait` asks

    def __init__(self, preload: Sequence[str], output: IO[bytes]) -> None:
        (calls, to_child), (from_child, answers) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")
        request = ("fork", preload), (calls, answers, output.fileno())
        try:
            try:
                self._server = _running()
                self.pid = self._server.ask(*request)
            except (EOFError, OSError):  # it has died since the last child
                self._server = _running()
                self.pid = self._server.ask(*request)
        finally:
            os.close(calls)
            os.close(answers)

    def wait(self) -> int:
        try:
            return self._server.ask(("wait", self.pid))
        except (EOFError, OSError):  # the server has died, and taken its children along
            return -signal.SIGKILL


def _running() -> _Server:
    global _server
    if _server is None or not _server.is_open:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = python_command(_serve, theirs.fileno())
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(
                command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=[theirs.fileno()]
            )
        _server = _Server(process.pid, ours, process.wait)
    return _server


def _serve(descriptor: int) -> NoReturn:
    """The server's loop. It ends when the socket closes, and so also when its owner is killed."""
    try:
        on_stop_signals(signal.SIG_DFL)
        line = socket.socket(fileno=descriptor)
        keep_from_forks(line)
        while True:
            request, streams, _, _ = socket.recv_fds(line, _MESSAGE_BYTES, 3)
            verb, subject = pickle.loads(request)
            if verb == "wait":
                answer = os.waitstatus_to_exitcode(os.waitpid(subject, 0)[1])
            else:
                with suppress(Exception):  # the child gets the same error, and reports it
                    child.import_all(subject)
                if (answer := os.fork()) == 0:
                    _become_child(streams)
            for stream in streams:
                os.close(stream)
            line.send(pickle.dumps(answer))
    finally:
        os._exit(0)


def _become_child(streams: Sequence[int]) -> NoReturn:
    status = 1
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        sys.stdout = sys.stderr = os.fdopen(2, "w", 1, "utf-8", "replace", closefd=False)
        child.serve()
        status = 0
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
