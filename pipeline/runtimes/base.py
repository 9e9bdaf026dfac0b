"""The interface of a runtime. A model's format knows its names, weights and quantizers, and its
runtime knows how to execute it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.graph.model import GraphModel
from pipeline.models.layer_ids import LAYER_ID_KEY
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.model import OnnxModel
from pipeline.profiling.ops.events import Plan, Window
from pipeline.profiling.timing.figures import Timing
from pipeline.profiling.timing.rounds import time_side_by_side
from pipeline.profiling.timing.settings import Budget, Launch
from pipeline.profiling.timing.timers import Call, Subject
from pipeline.runtimes.onnxruntime.support import SUPPORT
from pipeline.runtimes.parts import Cut, cut_out, find_cut
from pipeline.runtimes.readings import InexactKernel, Kernels, LayerUsage, Partitioned, Usage
from pipeline.runtimes.support import Support
from pipeline.runtimes.taps import Session, Tapper


class NotMeasuredError(Exception):
    """The runtime cannot measure this. The message becomes the reason beside the null figures."""


class Runtime(ABC):
    """A runtime holds only its options, and is pickled to reach a measuring process.

    A method that takes a model works on the device that the model is on.
    """

    name: ClassVar[str]
    forms: ClassVar[tuple[str, ...]]  # the forms of model that it runs
    support: ClassVar[Support] = SUPPORT  # what it runs in integers
    lowers_graphs: ClassVar[bool] = False  # whether it deploys torch graphs instead of ONNX files
    preload: ClassVar[tuple[str, ...]] = ()  # slow imports, made once for all measuring processes

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def with_options(self, **options: Any) -> Runtime:
        """This runtime with an analysis's `provider`, `provider_options` and `session_options`."""
        if given := [key for key, value in options.items() if value]:
            raise InputError(f"`{given[0]}` is an option of onnxruntime, not of {self.name}")
        return self

    @property
    def computes_in_half(self) -> bool:
        """Whether float layers are computed in 16 bits, whatever type the model states."""
        return False

    def require_device(self, device: str) -> None:
        if device != "cpu":
            raise DeviceAbsentError(f"{device} is not available: {self.name} runs on the CPU only")

    def provider_of(self, model: Any) -> tuple[str | None, float | None]:
        """The provider that runs the model, and the share of the graph's nodes that it takes."""
        return None, None

    def lower(self, graph: GraphModel, data: Data | None = None) -> Model:
        """Convert a float or quantized torch graph to the runtime's format, if it
        `lowers_graphs`."""
        raise NotImplementedError

    def read(self, path: Path, trust_pickle: bool = False) -> Model:
        """Read a file in the runtime's own format."""
        raise NotImplementedError

    @abstractmethod
    def package(self, model: Any, device: str) -> Any:
        """The smallest part of a model that `timed_calls` needs."""

    def package_loader(self, package: Any, folder: Path) -> Callable[[], Any]:
        """A function that rebuilds the package in another process. It may keep files in the
        folder."""
        return lambda: package

    @abstractmethod
    def inputs(self, model: Any, batch: Batch) -> Any:
        """Convert a batch to the inputs that `timed_calls` takes."""

    @abstractmethod
    def timed_calls(
        self, package: Any, inputs: Sequence[Any], launch: Launch
    ) -> AbstractContextManager[Subject]:
        """For each input, a call that only runs the model, with no hooks and no conversions."""

    @contextmanager
    def timed_call(self, model: Model, batch: Batch, threads: int) -> Iterator[Call]:
        package, inputs = self.package(model, model.device), [self.inputs(model, batch)]
        with self.timed_calls(package, inputs, Launch(threads, model.device)) as subject:
            yield subject.calls[0]

    @abstractmethod
    def loader(self, model: Any, folder: Path) -> Callable[[], Model]:
        """A function that rebuilds the whole model in another process."""

    def find_part(self, model: Any, path: str, call: int, batch: Batch) -> Any:
        """Locate one call of the module that has this path in the float model, for
        `measure_part`."""
        raise NotMeasuredError(
            f"{self.name} runs only whole models. Use profile_ops to time each layer"
        )

    def measure_part(
        self, model: Any, part: Any, batch: Batch, threads: int, budget: Budget
    ) -> tuple[Timing, Usage | str]:
        """Time the part alone and measure its memory, on the inputs that it receives when the model
        runs the batch. If memory cannot be measured, the second result is the reason."""
        raise NotImplementedError

    def kernels(self, model: Any) -> Kernels:
        """The kernel of each layer, for the analysis `kernels`."""
        raise NotMeasuredError(f"{self.name} does not report which kernels it runs")

    def inexact_kernels(self, model: Any, data: Data) -> list[InexactKernel]:
        """The kernels that can overflow, or that quantize more than the file says."""
        return []

    def partitions(self, model: Any) -> Partitioned | None:
        """The real partitions, if the runtime divides the model. None: a target's rules estimate
        them."""
        return None

    def profile(self, model: Any, batch: Batch, plan: Plan) -> list[Window]:
        """Each kernel's time for `profile_ops`, in one window for each cycle of the plan."""
        raise NotMeasuredError(f"{self.name} has no profiler")

    def memory(self, model: Any, batch: Batch, threads: int) -> Usage:
        """What one run of the batch holds at its peak, for the analysis `memory`."""
        raise NotMeasuredError(f"{self.name} does not report how much memory it holds")

    def layer_memory(self, model: Any, batch: Batch, threads: int) -> list[LayerUsage]:
        raise NotMeasuredError(f"{self.name} does not report each layer's memory")

    def generation_peaks(
        self, model: Any, pairs: Sequence[tuple[Batch, Batch]], threads: int, timeout: float | None
    ) -> list[int]:
        """The peak memory of a process that holds only this language model, after each pair of a
        prompt and a decode step. The step uses the cache that the prompt produced."""
        raise NotMeasuredError(f"{self.name} does not report how much memory it holds")


class FileRuntime(Runtime):
    """The base class for your own runtime of ONNX files.

    Set `name` and write `load`. That is enough for scores, comparisons by layer and timings. In
    config, choose it with `runtime.name=my_runtime.MyClass`. The arguments of its `__init__` are
    its options.

    The other figures are null, with the reason, until you override their methods: `kernels`,
    `profile`, `memory` and `partitions`. Override `require_device` to run on more than the CPU. It
    raises DeviceAbsentError for a device that is not available. The package
    `pipeline.runtimes.onnxruntime` is a full example.
    """

    forms: ClassVar[tuple[str, ...]] = ("onnx",)

    @abstractmethod
    def load(self, file: OnnxFile, device: str = "cpu", threads: int | None = None) -> Session:
        """Return a function from the inputs, a dict of arrays by name, to the list of outputs in
        the file's order. That function must not return before the outputs are ready.

        `file.proto` is the `onnx.ModelProto`. If its weights exceed 128 MiB, `file.path` is set,
        and the side files are in that path's folder. `threads` is given only if the session will be
        timed.
        """

    def tapper(self, file: OnnxFile, device: str) -> Tapper:
        """The object that runs the file while reading or replacing its inner tensors."""
        return Tapper(self.load, file, device)

    def package(self, model: OnnxModel, device: str) -> OnnxFile:
        return model.file

    def inputs(self, model: OnnxModel, batch: Batch) -> Mapping[str, np.ndarray]:
        return model.feed(batch, fill=False)

    @contextmanager
    def timed_calls(
        self, package: OnnxFile, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Subject]:
        start = time.perf_counter()
        session = self.load(package, launch.device, launch.threads)
        facts = {"load_ms": 1000 * (time.perf_counter() - start), "cuda_graph": False}
        yield Subject([partial(session, feed) for feed in inputs], facts=facts)

    def loader(self, model: OnnxModel, folder: Path) -> Callable[[], Model]:
        layer_ids = [
            node.metadata_props.get(LAYER_ID_KEY) for node in model.written_graph.all_nodes()
        ]
        return partial(self._named, type(model), model.file, layer_ids)

    def _named(
        self, form: type[OnnxModel], file: OnnxFile, layer_ids: Sequence[str | None]
    ) -> OnnxModel:
        """Restore the layer names, which a file from another tool does not store."""
        model = form(file).with_runtime(self)
        for node, layer_id in zip(model.written_graph.all_nodes(), layer_ids, strict=True):
            if layer_id is not None:
                node.metadata_props[LAYER_ID_KEY] = layer_id
        return model

    def find_part(self, model: OnnxModel, path: str, call: int, batch: Batch) -> Cut:
        return find_cut(model, path, call, batch)

    def measure_part(
        self, model: OnnxModel, part: Cut, batch: Batch, threads: int, budget: Budget
    ) -> tuple[Timing, Usage | str]:
        alone, inputs = cut_out(part, model, batch)
        launch = Launch(threads, model.device)
        with self.timed_calls(alone.file, [self.inputs(alone, inputs)], launch) as subject:
            timing = time_side_by_side({"": subject}, budget, launch)[""]
        try:
            return timing, self.memory(alone, inputs, threads)
        except NotMeasuredError as error:
            return timing, str(error)
