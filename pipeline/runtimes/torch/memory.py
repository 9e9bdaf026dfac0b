"""The memory of a torch model's weights, and of each of its layers."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.profiler import record_function

from pipeline.data.batch import Batch
from pipeline.models.device_names import device_type
from pipeline.models.eager import EagerModel
from pipeline.models.eager.layout import Layout, ancestors
from pipeline.models.eager.weights import packed_bytes
from pipeline.models.graph.model import GraphModel
from pipeline.models.layer_graph import Key
from pipeline.models.scopes import Scope
from pipeline.models.state import torch_threads
from pipeline.profiling.memory.allocations import record_allocations
from pipeline.profiling.memory.gauges import Gauge, gauge_of
from pipeline.profiling.memory.watch import Watch
from pipeline.runtimes.readings import LayerUsage
from pipeline.runtimes.torch.holdings import Tally, bytes_of, own_tensors, tensors_in

TorchModel = EagerModel | GraphModel
Levels = Mapping[str, tuple[int, int | None]]  # by range: at its end, and the most inside it


def weight_bytes(module: nn.Module, device: str) -> int:
    held = Tally().add(tensor for _, tensor in _held(module, device))
    return held + sum(packed_bytes(Layout(module)).values())


def layer_memory(model: TorchModel, batch: Batch, threads: int) -> list[LayerUsage]:
    """In running order, and then the modules whose weights nothing reads."""
    meter = FromProfiler() if model.device == "cpu" else FromGauge(gauge_of(model.device))
    rows: dict[Key, LayerUsage] = {}
    unread: dict[int, tuple[str, Tensor]] = {}  # each goes to the first layer that reads it
    tally = Tally()

    def around(scope: Scope, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if scope.layer is None:
            return function(*args, **kwargs)
        key = Key(scope.layer, scope.call)
        with meter.range(_label(key)):
            result = function(*args, **kwargs)
        if tensors_in(result):
            row = rows[key] = rows.pop(key, LayerUsage(*key, list(scope.covers), scope.op))
            read = (t for t in tensors_in((args, kwargs)) if unread.pop(id(t), None))
            row.weight_bytes += tally.add(read)
            row.output_bytes = bytes_of(result)
        return result

    with model.scoped_call(batch, around) as call, torch_threads(threads):
        call()  # as the warm-up
        rows.clear()
        unread |= {id(t): (path, t) for path, t in _held(model.module, model.device)}
        levels = meter.run(call)
    for key, row in rows.items():
        row.live_bytes, row.activation_bytes = levels.get(_label(key), (None, None))
    # A tensor that no call was seen to read goes by the path of its module.
    rest = [(path, tally.add([tensor])) for path, tensor in unread.values()]
    packed = model.packed_bytes() if isinstance(model, EagerModel) else {}
    rest += [(name.rpartition(".")[0], size) for name, size in packed.items()]
    owners = {layer: row for row in reversed(rows.values()) for layer in row.covers}
    idle: dict[str, LayerUsage] = {}
    for path, size in filter(lambda item: item[1], rest):
        owner = next((owners[p] for p in (path, *ancestors(path)) if p in owners), None)
        (owner or idle.setdefault(path, LayerUsage(path, covers=[path]))).weight_bytes += size
    return [*rows.values(), *idle.values()]


def _label(key: Key) -> str:
    return f"memory of {key.layer}@{key.call}"


def _held(root: nn.Module, device: str) -> Iterator[tuple[str, Tensor]]:
    for path, module in root.named_modules():
        yield from ((path, t) for t in own_tensors(module) if t.device.type == device_type(device))


class FromProfiler:
    """What one call holds during each named range of it, and as the range ends."""

    range = record_function

    def run(self, call: Callable[[], Any]) -> Levels:
        ledger = record_allocations(call, "cpu")
        return ledger.ranges if ledger is not None and ledger.peak_bytes else {}


class FromGauge:
    """The same on a GPU, where the profiler misses releases between operators."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._before = 0
        self._levels: dict[str, tuple[int, int | None]] = {}

    @contextmanager
    def range(self, name: str) -> Iterator[None]:
        with Watch(self._gauge) as watch:
            yield
        at_end, inside = self._levels.get(name, (0, 0))
        most = max(inside or 0, watch.peak_bytes - self._before)
        # Samples would miss the scratch memory of a short layer.
        known = None if watch.is_sampled or inside is None else most
        self._levels[name] = max(at_end, watch.end_bytes - self._before), known

    def run(self, call: Callable[[], Any]) -> Levels:
        gc.collect()  # or garbage from before could be freed in the middle of the call
        self._before, self._levels = self._gauge.in_use(), {}
        call()
        return self._levels
