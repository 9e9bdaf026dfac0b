"""Loads and runs programs in ExecuTorch's own runtime."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from pipeline.core.errors import InputError, describe
from pipeline.models.runtime_names import require_installed

_STDERR = 2
_loaded: WeakSet[Method] = WeakSet()


@contextmanager
def refusing(action: str) -> Iterator[None]:
    """Its errors hold only a number. The cause goes to the process's stderr, among much else."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log:
        kept = os.dup(_STDERR)
        os.dup2(log.fileno(), _STDERR)
        try:
            yield
        except Exception as error:
            log.seek(0)
            said = " ".join(log.read().decode(errors="replace").splitlines()[-3:])
            raise InputError(f"ExecuTorch cannot {action}: {describe(error)} {said}") from error
        finally:
            os.dup2(kept, _STDERR)
            os.close(kept)


@functools.cache
def bindings() -> Any:
    require_installed("executorch")
    with refusing("start"):
        module = importlib.import_module("executorch.extension.pybindings.portable_lib")
        importlib.import_module("executorch.kernels.quantized")  # those outside XNNPACK
        module._threadpool_get_thread_count()
    return module


class Method:
    """A program's `forward`. It is loaded when it is first needed."""

    def __init__(self, content: bytes, threads: int | None = None, profiles: bool = False) -> None:
        self._content, self._threads, self._profiles = content, threads, profiles
        self.program: Any = None
        self._method: Any = None

    def loaded(self) -> Any:
        library, threads = bindings(), self._threads or torch.get_num_threads()
        if library._threadpool_get_thread_count() != threads:
            for other in list(_loaded):  # they point to the pool that is about to end
                other.unload()
            with refusing("set its threads"):
                library._unsafe_reset_threadpool(threads)
        if self._method is None:
            with refusing("load the program"):
                self.program = library._load_program_from_buffer(self._content, self._profiles, 0)
                self._method = self.program.load_method("forward")
            _loaded.add(self)
        return self._method

    def unload(self) -> None:
        self._method = self.program = None

    def __call__(self, inputs: Sequence[Tensor]) -> list[Any]:
        method = self.loaded()
        with refusing("run the batch"):
            return list(method(laid_out(inputs)))


def laid_out(inputs: Sequence[Tensor]) -> list[Tensor]:
    """It takes a tensor with its channels last, and reads it as if they were not."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
