"""What every runtime does. A measuring process imports this, so it needs no torch."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.core.errors import DeviceAbsentError, InputError

if TYPE_CHECKING:
    import numpy as np

    from pipeline.data.batch import Batch
    from pipeline.models.base import Model
    from pipeline.models.onnx.files import OnnxFile
    from pipeline.models.onnx.model import OnnxModel
    from pipeline.runtimes.taps import Tapper

# A loaded file: from its inputs by name to its outputs, in the file's order.
Session = Callable[[Mapping[str, "np.ndarray"]], Sequence[Any]]


@dataclass(frozen=True)
class Launch:
    threads: int
    device: str = "cpu"
    compile_options: Mapping[str, Any] | None = None  # torch.compile's. None: not compiled
    # These two are for onnxruntime. Torch's calls are put on a stream, or captured, from outside.
    cuda_stream: int | None = None
    cuda_graph: bool = False


@dataclass(frozen=True)
class Ready:
    calls: Sequence[Callable[[], Any]]  # one for each batch
    after_first_call: Callable[[], None] = lambda: None
    load_seconds: float | None = None
    provider: str | None = None
    provider_share: float | None = None  # of the graph's nodes


class Runtime(ABC):
    """It holds its options and no state, and goes to a measuring process by pickling."""

    name: ClassVar[str]
    forms: ClassVar[tuple[str, ...]]  # those of the models that it runs

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def with_options(self, **options: Any) -> Runtime:
        """Under an analysis's `provider`, `provider_options` and `session_options`."""
        if given := [key for key, value in options.items() if value]:
            raise InputError(f"`{given[0]}` is an option of onnxruntime, and not of {self.name}")
        return self

    def require_device(self, device: str) -> None:
        if device != "cpu":
            raise DeviceAbsentError(f"{device} is not available: {self.name} runs on the CPU only")

    @abstractmethod
    def package(self, model: Any, device: str) -> Any:
        """The least that `timed_calls` needs of a model."""

    @abstractmethod
    def inputs(self, model: Any, batch: Batch) -> Any:
        """A batch as `timed_calls` takes it."""

    @abstractmethod
    def timed_calls(
        self, package: Any, inputs: Sequence[Any], launch: Launch
    ) -> AbstractContextManager[Ready]:
        """For each of the inputs, a call that runs it and nothing else."""

    @contextmanager
    def timed_call(self, model: Model, batch: Batch, threads: int) -> Iterator[Callable[[], Any]]:
        """One such call in this process, on the device that the model is on."""
        package, inputs = self.package(model, model.device), [self.inputs(model, batch)]
        with self.timed_calls(package, inputs, Launch(threads, model.device)) as ready:
            yield ready.calls[0]


class FileRuntime(Runtime):
    """Runs ONNX files. With `load` alone, its models are scored, compared by layer and timed."""

    forms = ("onnx",)

    @abstractmethod
    def load(self, file: OnnxFile, device: str = "cpu", threads: int | None = None) -> Session:
        """`file.proto` is the model. `threads` is None unless the session is to be timed."""

    def tapper(self, file: OnnxFile, device: str) -> Tapper:
        """What runs the file, reading or replacing any of its tensors."""
        from pipeline.runtimes.taps import Tapper

        return Tapper(self, file, device)

    def package(self, model: OnnxModel, device: str) -> OnnxFile:
        return model.file

    def inputs(self, model: OnnxModel, batch: Batch) -> dict[str, np.ndarray]:
        return model.feed(batch, fill=False)

    @contextmanager
    def timed_calls(
        self, package: OnnxFile, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Ready]:
        start = time.perf_counter()
        session = self.load(package, launch.device, launch.threads)
        seconds = time.perf_counter() - start
        yield Ready([partial(session, feed) for feed in inputs], load_seconds=seconds)
