"""ExecuTorch behind the runtime interface."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.graph.model import GraphModel
from pipeline.models.loading import read_graph
from pipeline.models.runtime_names import require_installed
from pipeline.profiling.timing.figures import Timing
from pipeline.profiling.timing.settings import Budget, Launch
from pipeline.profiling.timing.timers import Subject
from pipeline.runtimes.base import NotMeasuredError, Runtime
from pipeline.runtimes.executorch import library
from pipeline.runtimes.executorch.model import GRAPH_SUFFIX, PteModel
from pipeline.runtimes.executorch.support import SUPPORT
from pipeline.runtimes.readings import Usage

_LEAST_BOUND = 512  # as many tokens as most encoders take
_ONE_DELEGATE = "ExecuTorch runs a program only as a whole. profile_ops gives each layer's time"


@dataclass(frozen=True)
class ExecuTorch(Runtime):
    name = "executorch"
    forms = ("pte",)
    lowers_graphs = True
    support = SUPPORT

    batch_size: int = 1  # the one that its programs are made for
    max_length: int | None = None  # of an axis that varies in the data

    def require_device(self, device: str) -> None:
        require_installed(self.name)
        super().require_device(device)

    def lower(self, graph: GraphModel, data: Data) -> PteModel:
        self.require_device("cpu")
        batches = data if any(data.varying_axes) else [data.first()]
        size = graph.fixed_batch_size or 2
        seen = zip(*(graph.flat_inputs(it.resized(size)) for it in batches), strict=True)
        shapes = []
        for spec, tensors in zip(graph.inputs, seen, strict=True):
            longest = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
            bounds = [self.max_length or max(2 * n, _LEAST_BOUND) for n in longest]
            pairs = zip(spec.shape or (), [self.batch_size, *bounds[1:]], strict=False)
            shapes.append(tuple(fixed or bound for fixed, bound in pairs))
        return PteModel(self, graph, shapes)

    def read(self, path: Path, trust_pickle: bool = False) -> Model:
        content, beside = path.read_bytes(), path.with_name(path.name + GRAPH_SUFFIX)
        if not beside.is_file():
            raise InputError(f"{beside} is missing")
        meta = library.Method(content).loaded().method_meta()
        shapes = [tuple(meta.input_tensor_meta(n).sizes()) for n in range(meta.num_inputs())]
        return PteModel(self, read_graph(beside, trust_pickle), shapes, content)

    def package(self, model: PteModel, device: str) -> bytes:
        return model.program

    def inputs(self, model: PteModel, batch: Batch) -> list[Tensor]:
        return library.laid_out(model.flat_inputs(batch))

    @contextmanager
    def timed_calls(
        self, package: bytes, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Subject]:
        library.bindings()  # whose import is no part of a model's load
        start, held = time.perf_counter(), library.Method(package, launch.threads)
        method = held.loaded()
        facts = {"load_ms": 1000 * (time.perf_counter() - start), "cuda_graph": False}
        yield Subject([partial(method, it, False) for it in inputs], facts=facts)

    def loader(self, model: PteModel, folder: Path) -> Callable[[], Model]:
        return partial(self.read, model.save(folder))

    def find_part(self, model: Any, path: str, call: int, batch: Batch) -> Any:
        raise NotMeasuredError(_ONE_DELEGATE)

    def measure_part(
        self, model: Any, part: Any, batch: Batch, threads: int, budget: Budget
    ) -> tuple[Timing, Usage | str]:
        raise NotMeasuredError(_ONE_DELEGATE)


RUNTIME = ExecuTorch
