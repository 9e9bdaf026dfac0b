"""The bytes that a torch model's tensors really occupy, in total and by layer."""

from __future__ import annotations

import gc
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.data.batch import Batch
from pipeline.models.device_names import device_type
from pipeline.models.eager import EagerModel
from pipeline.models.eager.layout import Layout, ancestors
from pipeline.models.eager.weights import packed_bytes
from pipeline.models.graph.model import GraphModel
from pipeline.models.layer_graph import Key
from pipeline.models.scopes import Scope
from pipeline.models.state import torch_threads
from pipeline.profiling.memory.gauges import Gauge, Watch, gauge_of
from pipeline.profiling.ops.events import Detail
from pipeline.profiling.ops.torch_trace import Recording, live_bytes
from pipeline.runtimes.readings import LayerUsage

TorchModel = EagerModel | GraphModel
# For each layer: the bytes held at its end, and at its peak.
Levels = Mapping[Key, tuple[int, int | None]]
_BY_ROWS = "crow_indices", "col_indices", "values"
_BY_COLUMNS = "ccol_indices", "row_indices", "values"
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), _BY_ROWS),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), _BY_COLUMNS),
}


def weight_bytes(module: nn.Module, device: str) -> int:
    held = Tally().add(tensor for _, tensor in _held(module, device))
    return held + sum(packed_bytes(Layout(module)).values())


def layer_memory(model: TorchModel, batch: Batch, threads: int) -> list[LayerUsage]:
    """The layers in running order, followed by the modules whose weights are never read."""
    meter = FromProfiler() if model.device == "cpu" else FromGauge(gauge_of(model.device))
    rows: dict[Key, LayerUsage] = {}
    # Each weight counts for the first layer that reads it.
    unread: dict[int, tuple[str, Tensor]] = {}
    tally = Tally()

    def around(scope: Scope, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if scope.layer is None:
            return function(*args, **kwargs)
        key = Key(scope.layer, scope.call)
        with meter.range(key):
            result = function(*args, **kwargs)
        if tensors_in(result):
            row = rows[key] = rows.pop(key, LayerUsage(*key, list(scope.covers), scope.op))
            read = (t for t in tensors_in((args, kwargs)) if unread.pop(id(t), None))
            row.weight_bytes += tally.add(read)
            row.output_bytes = bytes_of(result)
        return result

    with model.scoped_call(batch, around) as call, torch_threads(threads):
        call()  # a warm-up
        rows.clear()
        unread |= {id(t): (path, t) for path, t in _held(model.module, model.device)}
        levels = meter.run(call)
    for key, row in rows.items():
        row.live_bytes, row.activation_bytes = levels.get(key, (None, None))
    # A tensor that no call was seen to read is listed under the path of its module.
    rest = [(path, tally.add([tensor])) for path, tensor in unread.values()]
    packed = model.packed_bytes() if isinstance(model, EagerModel) else {}
    rest += [(name.rpartition(".")[0], size) for name, size in packed.items()]
    owners = {layer: row for row in reversed(rows.values()) for layer in row.covers}
    idle: dict[str, LayerUsage] = {}
    for path, size in filter(lambda item: item[1], rest):
        owner = next((owners[p] for p in (path, *ancestors(path)) if p in owners), None)
        (owner or idle.setdefault(path, LayerUsage(path, covers=[path]))).weight_bytes += size
    return [*rows.values(), *idle.values()]


def _held(root: nn.Module, device: str) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, saved or not, and tensors that are plain attributes."""
    for path, module in root.named_modules():
        for name, value in vars(module).items():
            held = list(value.values()) if isinstance(value, dict) else value
            for item in held if isinstance(held, list | tuple) else [held]:
                # `meta` holds a graph's metadata, whose tensors are fake.
                if name != "meta" and isinstance(item, Tensor):
                    yield from [(path, item)] if item.device.type == device_type(device) else ()


class FromProfiler:
    """Measures what a call holds during each layer and at its end, with torch's profiler."""

    _recording: Recording | None = None

    def range(self, key: Key) -> AbstractContextManager[Any]:
        return self._recording.mark(key) if self._recording else nullcontext()

    def run(self, call: Callable[[], Any]) -> Levels:
        if Recording.is_taken():
            call()
            return {}
        with Recording(Detail(memory=True), on_gpu=False) as self._recording:
            self._recording.start()
            call()
            peak, by_mark = live_bytes(self._recording.stop(), on_gpu=False)
        levels: dict[Key, tuple[int, int]] = {}
        for number, (at_end, inside) in by_mark.items() if peak else ():
            earlier = levels.get(key := self._recording.labels[number], (0, 0))
            levels[key] = max(at_end, earlier[0]), max(inside, earlier[1])
        return levels


class FromGauge:
    """Measures the same from a GPU's allocator, since there the profiler misses some releases."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge, self._before = gauge, 0
        self._levels: dict[Key, tuple[int, int | None]] = {}

    @contextmanager
    def range(self, key: Key) -> Iterator[None]:
        with Watch(self._gauge) as watch:
            yield
        at_end, inside = self._levels.get(key, (0, 0))
        most = max(inside or 0, watch.peak_bytes - self._before)
        # Samples would miss the scratch memory of a short layer.
        known = None if watch.is_sampled or inside is None else most
        self._levels[key] = max(at_end, watch.end_bytes - self._before), known

    def run(self, call: Callable[[], Any]) -> Levels:
        gc.collect()  # otherwise older garbage could be freed during the call
        self._before, self._levels = self._gauge.in_use(), {}
        call()
        return self._levels


class Tally:
    """Counts each byte once, however many tensors are tied to it or are views of it."""

    def __init__(self) -> None:
        self._views: dict[object, dict[object, int]] = defaultdict(dict)

    def add(self, tensors: Iterable[Tensor]) -> int:
        """The bytes of these tensors that were not counted before."""
        return sum(self._add(part) for tensor in tensors for part in _parts(tensor))

    def _add(self, tensor: Tensor) -> int:
        if tensor.is_mkldnn:  # an MKL-DNN tensor exposes no storage
            storage, capacity, view = id(tensor), tensor.nbytes, None
        else:
            own, view = tensor.untyped_storage(), (tensor.storage_offset(), tensor.numel())
            storage, capacity = own.data_ptr(), own.nbytes()
        views = self._views[tensor.device, storage]
        before = min(capacity, sum(views.values()))
        views[view] = tensor.numel() * tensor.element_size()
        return min(capacity, sum(views.values())) - before


def bytes_of(value: Any) -> int:
    return Tally().add(tensors_in(value))


def tensors_in(value: Any) -> list[Tensor]:
    """All tensors in a value, also inside objects such as a key-value cache, but not inside
    modules."""
    found, seen, waiting = [], set(), [value]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, Mapping):
            waiting += item.values()
        elif isinstance(item, list | tuple | set | frozenset):
            waiting += item
        elif hasattr(item, "__dict__") and not (callable(item) or inspect.ismodule(item)):
            waiting += vars(item).values()
    return found


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    # A tensor subclass reports the float type that it imitates.
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _parts(getattr(tensor, name))
    elif tensor.layout in _SPARSE_PARTS:
        yield from (getattr(tensor, part)() for part in _SPARSE_PARTS[tensor.layout])
    elif not tensor.is_meta:
        yield tensor
