"""What runs a model. A format knows names, weights and quantizers; a runtime knows execution."""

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
    """The runtime has no way to measure this. The message is the reason beside the nulls."""


class Runtime(ABC):
    """It holds its options and no state, and goes to a measuring process by pickling.

    A method that takes a model works on the device that the model is on.
    """

    name: ClassVar[str]
    forms: ClassVar[tuple[str, ...]]  # those of the models that it runs
    support: ClassVar[Support] = SUPPORT  # what it runs in integers
    lowers_graphs: ClassVar[bool] = False  # whether it deploys torch graphs, and not ONNX files
    preload: ClassVar[tuple[str, ...]] = ()  # slow imports, made once for all measuring processes

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def with_options(self, **options: Any) -> Runtime:
        """Under an analysis's `provider`, `provider_options` and `session_options`."""
        if given := [key for key, value in options.items() if value]:
            raise InputError(f"`{given[0]}` is an option of onnxruntime, and not of {self.name}")
        return self

    @property
    def computes_in_half(self) -> bool:
        """Whether its float layers work in 16 bits, whatever the model states."""
        return False

    def require_device(self, device: str) -> None:
        if device != "cpu":
            raise DeviceAbsentError(f"{device} is not available: {self.name} runs on the CPU only")

    def provider_of(self, model: Any) -> tuple[str | None, float | None]:
        """The part of it that runs the model, and that part's share of the graph's nodes."""
        return None, None

    def lower(self, graph: GraphModel, data: Data | None = None) -> Model:
        """For one that `lowers_graphs`: a float or converted graph, in its own format."""
        raise NotImplementedError

    def read(self, path: Path, trust_pickle: bool = False) -> Model:
        """A file in its own format."""
        raise NotImplementedError

    @abstractmethod
    def package(self, model: Any, device: str) -> Any:
        """The least that `timed_calls` needs of a model."""

    def package_loader(self, package: Any, folder: Path) -> Callable[[], Any]:
        """What gives another process the package. It may keep files in the folder."""
        return lambda: package

    @abstractmethod
    def inputs(self, model: Any, batch: Batch) -> Any:
        """A batch as `timed_calls` takes it."""

    @abstractmethod
    def timed_calls(
        self, package: Any, inputs: Sequence[Any], launch: Launch
    ) -> AbstractContextManager[Subject]:
        """For each of the inputs, a call that runs it and nothing else: no hook, no conversion."""

    @contextmanager
    def timed_call(self, model: Model, batch: Batch, threads: int) -> Iterator[Call]:
        package, inputs = self.package(model, model.device), [self.inputs(model, batch)]
        with self.timed_calls(package, inputs, Launch(threads, model.device)) as subject:
            yield subject.calls[0]

    @abstractmethod
    def loader(self, model: Any, folder: Path) -> Callable[[], Model]:
        """The same for the whole model, which may be slower to load."""

    def find_part(self, model: Any, path: str, call: int, batch: Batch) -> Any:
        """One call of the module with this path in the float model, for `measure_part`."""
        raise NotMeasuredError(f"{self.name} runs only whole models. profile_ops times each layer")

    def measure_part(
        self, model: Any, part: Any, batch: Batch, threads: int, budget: Budget
    ) -> tuple[Timing, Usage | str]:
        """The part alone, on what it gets when the model runs the batch. Text says why its memory
        was not measured."""
        raise NotImplementedError

    def kernels(self, model: Any) -> Kernels:
        raise NotMeasuredError(f"{self.name} does not tell which kernels it runs")

    def inexact_kernels(self, model: Any, data: Data) -> list[InexactKernel]:
        """Those that are known to overflow, or to round more than the file says."""
        return []

    def partitions(self, model: Any) -> Partitioned | None:
        """For one that has really divided the model. Others are placed by a target's rules."""
        return None

    def profile(self, model: Any, batch: Batch, plan: Plan) -> list[Window]:
        """A window for each repeat of the plan."""
        raise NotMeasuredError(f"{self.name} has no profiler")

    def memory(self, model: Any, batch: Batch, threads: int) -> Usage:
        raise NotMeasuredError(f"{self.name} does not tell how much memory it holds")

    def layer_memory(self, model: Any, batch: Batch, threads: int) -> list[LayerUsage]:
        raise NotMeasuredError(f"{self.name} does not tell what each layer holds")

    def generation_peaks(
        self, model: Any, pairs: Sequence[tuple[Batch, Batch]], threads: int, timeout: float | None
    ) -> list[int]:
        """The peak of a process that holds only this language model, after each prompt and the
        decode step that follows it. The step's own cache gives way to the prompt's."""
        raise NotMeasuredError(f"{self.name} does not tell how much memory it holds")


class FileRuntime(Runtime):
    """Runs ONNX files. With `load` alone, its models are scored, compared by layer and timed."""

    forms: ClassVar[tuple[str, ...]] = ("onnx",)

    @abstractmethod
    def load(self, file: OnnxFile, device: str = "cpu", threads: int | None = None) -> Session:
        """`file.proto` is the model. `threads` is None unless the session is to be measured."""

    def tapper(self, file: OnnxFile, device: str) -> Tapper:
        """What runs the file, reading or replacing any of its tensors."""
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
        """A file from another tool does not hold the layer names that it was given."""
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
