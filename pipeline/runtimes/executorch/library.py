"""Loads and runs programs in ExecuTorch's own runtime."""

from __future__ import annotations

import functools
import importlib
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from pipeline.core.errors import InputError, describe
from pipeline.models.runtime_names import require_installed

# The second module has the quantized kernels that run outside XNNPACK.
MODULES = ("executorch.extension.pybindings.portable_lib", "executorch.kernels.quantized")
_IS_FIRST_USER = MODULES[0] not in sys.modules
_STDERR = 2
_loaded: WeakSet[Method] = WeakSet()


@contextmanager
def refusing(action: str) -> Iterator[None]:
    """Turn ExecuTorch's errors into an InputError. They hold only a number, so the cause is taken
    from what the library writes to stderr."""
    sys.stderr.flush()
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level  # some of its modules set up logging
    with tempfile.TemporaryFile() as log, warnings.catch_warnings(action="ignore"):
        kept = os.dup(_STDERR)
        os.dup2(log.fileno(), _STDERR)
        try:
            with redirect_stderr(io.StringIO()) as text:  # its bindings write here too
                yield
        except Exception as error:
            log.seek(0)
            lines = (log.read().decode(errors="replace") + text.getvalue()).splitlines()
            said = " ".join(lines[:2])  # the later lines only trace the error back up the calls
            message = f"ExecuTorch cannot {action}: {describe(error)} {said}"
            raise InputError(message.strip()) from error
        finally:
            sys.stderr.flush()
            os.dup2(kept, _STDERR)
            os.close(kept)
            root.handlers = handlers
            if root.level != level:
                root.setLevel(level)


@functools.cache
def bindings() -> Any:
    require_installed("executorch")
    with refusing("start"):
        module, _ = map(importlib.import_module, MODULES)
        module._threadpool_get_thread_count()
        if _IS_FIRST_USER:  # otherwise the user's own methods may still use the thread pool
            module._unsafe_reset_threadpool(torch.get_num_threads())
    return module


def unload_all() -> None:
    for method in list(_loaded):
        method.unload()


def use_threads(threads: int | None) -> None:
    if threads not in (None, bindings()._threadpool_get_thread_count()):
        unload_all()  # loaded methods point to the thread pool that is about to be replaced
        with refusing("set its threads"):
            bindings()._unsafe_reset_threadpool(threads)


def read_program(content: bytes) -> Any:
    """Parse a program into the dataclasses of `executorch.exir.schema`, with delegate data
    inline."""
    bindings()
    from executorch.exir._serialize._program import deserialize_pte_binary

    if content[4:6] != b"ET":
        raise InputError("it is not an ExecuTorch program")
    try:
        return deserialize_pte_binary(content).program
    except Exception as error:
        raise InputError(f"it is truncated or damaged: {describe(error)}") from error


class Method:
    """A program's `forward`, loaded on first use. Without `threads`, it uses the process's thread
    pool at its current size."""

    def __init__(self, content: bytes, threads: int | None = None, profiles: bool = False) -> None:
        self._content, self._threads, self._profiles = content, threads, profiles
        self.program: Any = None
        self._method: Any = None

    def loaded(self) -> Any:
        """The loaded method. Do not keep it, since the next load may replace its thread pool."""
        library = bindings()
        use_threads(self._threads)
        if self._method is None:
            with refusing("load the program"):
                self.program = library._load_program_from_buffer(self._content, self._profiles, 0)
                self._method = self.program.load_method("forward")
            _loaded.add(self)
        return self._method

    def unload(self) -> None:
        self._method = self.program = None

    def run(self, inputs: Sequence[Tensor]) -> list[Any]:
        """The bare call, for timing. The next call overwrites its outputs."""
        return (self._method or self.loaded())(inputs, False)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Any]:
        """The inputs must have the program's memory layout, which `flat_inputs` gives them."""
        method = self.loaded()
        try:
            with refusing("run the batch"):
                return list(method(list(inputs)))
        except InputError:
            self.unload()  # the method stopped half way, so it cannot be reused
            raise
