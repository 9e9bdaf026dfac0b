"""ExecuTorch behind the runtime interface.

A `.pte` that was made elsewhere must have a method `forward` that takes only tensors, its weights
inside, and no backend but XNNPACK. Its positional inputs have no names, so `data.inputs` gives
their order where that is in doubt.
"""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data
from pipeline.data.loading import as_data
from pipeline.models.base import Model
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import examples_of
from pipeline.models.loading import read_graph
from pipeline.models.runtime_names import require_installed
from pipeline.profiling.timing.settings import Launch
from pipeline.profiling.timing.timers import Subject
from pipeline.runtimes.base import Runtime
from pipeline.runtimes.executorch import kernels, library, memory, operators, profile
from pipeline.runtimes.executorch.foreign import ForeignPte
from pipeline.runtimes.executorch.model import (
    GRAPH_SUFFIX,
    PteFile,
    PteModel,
    as_saved,
    smallest_and_largest_first,
)
from pipeline.runtimes.executorch.support import SUPPORT

_STAND_INS = 16  # made-up samples, to check a graph that comes without data
_LEAST_BOUND = 512  # as many tokens as most encoders take


@dataclass(frozen=True)
class ExecuTorch(Runtime):
    name = "executorch"
    forms = ("pte",)
    lowers_graphs = True
    support = SUPPORT
    preload = library.MODULES

    kernels = staticmethod(kernels.kernels)
    profile = staticmethod(profile.profile)
    layer_memory = staticmethod(memory.layer_memory)
    memory = staticmethod(memory.memory)
    partitions = staticmethod(operators.partitions)

    batch_size: int = 1  # the only batch size that its programs take
    max_length: int | None = None  # the upper bound of any other axis that varies in the data

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (type(value) is int and value > 0) and (name, value) != ("max_length", None):
                raise InputError(f"runtime.{name} must be a positive whole number, not {value!r}")

    def require_device(self, device: str) -> None:
        require_installed(ExecuTorch.name)
        super().require_device(device)

    def lower(self, graph: GraphModel, data: Data | None = None) -> PteModel:
        self.require_device("cpu")
        if graph.provenance.precision == "fake_quantized":
            raise InputError("a fake-quantized graph cannot be lowered. Convert it first.")
        data = _stand_ins(graph) if data is None else data
        batches = data if any(data.varying_axes) else [data.first()]
        size = graph.fixed_batch_size or 2
        seen = zip(*(graph.flat_inputs(it.resized(size)) for it in batches), strict=True)
        shapes = []
        for spec, tensors in zip(graph.inputs, seen, strict=True):
            longest = list(map(max, zip(*(tensor.shape for tensor in tensors), strict=True)))
            bounds = [self.max_length or max(2 * n, _LEAST_BOUND) for n in longest]
            pairs = zip(spec.shape or (), [self.batch_size, *bounds[1:]], strict=False)
            shapes.append(tuple(fixed or bound for fixed, bound in pairs))
            if any(map(operator.gt, longest[1:], shapes[-1][1:])):
                raise InputError(
                    f"runtime.max_length is {self.max_length}, but '{spec.name}' reaches "
                    f"{longest[1:]} in the data. Raise runtime.max_length, or shorten the data."
                )
        return PteModel(self, graph, shapes, smallest_and_largest_first(data))

    def read(self, path: Path, trust_pickle: bool = False) -> Model:
        content, beside = path.read_bytes(), path.with_name(path.name + GRAPH_SUFFIX)
        library.bindings()
        if lowered := as_saved(content, beside):
            meta = library.Method(content).loaded().method_meta()
            shapes = [tuple(meta.input_tensor_meta(n).sizes()) for n in range(meta.num_inputs())]
            return PteModel(self, read_graph(beside, trust_pickle), shapes, (), lowered)
        problem = "belongs to another program" if beside.exists() else "is missing"
        why = (
            f"a .pte file holds no layer names, and the graph that has them, {beside.name}, "
            f"{problem}"
        )
        try:
            return ForeignPte(self, content, why)
        except InputError as error:
            raise InputError(f"cannot read {path}: {error}") from error

    def package(self, model: PteFile, device: str) -> bytes:
        return model.program

    def inputs(self, model: PteFile, batch: Batch) -> list[Tensor]:
        return model.flat_inputs(batch)

    @contextmanager
    def timed_calls(
        self, package: bytes, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Subject]:
        library.use_threads(launch.threads)  # this must not count as loading the model
        start, method = time.perf_counter(), library.Method(package, launch.threads)
        method.loaded()
        facts = {"load_ms": 1000 * (time.perf_counter() - start), "cuda_graph": False}
        yield Subject([partial(method.run, it) for it in inputs], facts=facts)

    def loader(self, model: PteFile, folder: Path) -> Callable[[], Model]:
        """Sends only the program. Its graph is far slower to read, and no measurement runs it."""
        return partial(self._bare, model.program, model.inputs)

    def _bare(self, content: bytes, inputs: Any) -> Model:
        model = ForeignPte(self, content, "only the program was sent to this process")
        model.inputs = inputs
        return model


def _stand_ins(graph: GraphModel) -> Data:
    """Made-up data with the export's shapes. Ones are valid as token ids and as a mask."""
    random = torch.Generator().manual_seed(0)
    inputs = [it.new_ones(_STAND_INS, *it.shape[1:]) for it in examples_of(graph.module)]
    for it in (it for it in inputs if it.ndim > 1):
        if it.is_floating_point():
            it.normal_(generator=random)
        elif it is inputs[0]:
            it.random_(2, generator=random)
    return as_data(tuple(inputs), graph)


RUNTIME = ExecuTorch
