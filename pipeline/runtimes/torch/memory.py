"""The memory of a torch model's weights, and of each of its layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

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
from pipeline.runtimes.readings import LayerUsage
from pipeline.runtimes.torch.holdings import Tally, bytes_of, own_tensors, tensors_in
from pipeline.runtimes.torch.layer_meters import LayerMeter, layer_meter

TorchModel = EagerModel | GraphModel


def weight_bytes(module: nn.Module, device: str) -> int:
    held = Tally().add(tensor for _, tensor in _held(module, device))
    return held + sum(packed_bytes(Layout(module)).values())


def layer_memory(model: TorchModel, batch: Batch, threads: int) -> list[LayerUsage]:
    """In running order, and then the modules whose weights nothing reads."""
    meter = layer_meter(model.device)
    book = _Book(meter)
    with model.scoped_call(batch, book.around) as call, torch_threads(threads):
        call()  # as the warm-up
        book.start(_held(model.module, model.device))
        levels = meter.run(call)
    for key, row in book.rows.items():
        row.live_bytes, row.activation_bytes = levels.get(_label(key), (None, None))
    packed = model.packed_bytes() if isinstance(model, EagerModel) else {}
    return book.finish(packed)


class _Book:
    """Gives each stored tensor to the first layer that reads it."""

    def __init__(self, meter: LayerMeter) -> None:
        self._meter = meter
        self.rows: dict[Key, LayerUsage] = {}
        self._unread: dict[int, tuple[str, Tensor]] = {}
        self._tally = Tally()

    def start(self, held: Iterator[tuple[str, Tensor]]) -> None:
        self.rows, self._unread = {}, {id(tensor): (path, tensor) for path, tensor in held}

    def around(
        self,
        scope: Scope,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if scope.layer is None:
            return function(*args, **kwargs)
        key = Key(scope.layer, scope.call)
        with self._meter.range(_label(key)):
            result = function(*args, **kwargs)
        if tensors_in(result):
            row = self.rows.pop(key, None) or LayerUsage(*key, list(scope.covers), scope.op)
            self.rows[key] = row
            read = (t for t in tensors_in((args, kwargs)) if self._unread.pop(id(t), None))
            row.weight_bytes += self._tally.add(read)
            row.output_bytes = bytes_of(result)
        return result

    def finish(self, packed: Mapping[str, int]) -> list[LayerUsage]:
        """A tensor that no call was seen to read goes by the path of its module."""
        rest = [(path, self._tally.add([tensor])) for path, tensor in self._unread.values()]
        rest += [(name.rpartition(".")[0], size) for name, size in packed.items()]
        rows = list(self.rows.values())
        owners = {layer: row for row in reversed(rows) for layer in row.covers}
        idle: dict[str, LayerUsage] = {}
        for path, size in filter(lambda item: item[1], rest):
            owner = next((owners[p] for p in (path, *ancestors(path)) if p in owners), None)
            (owner or idle.setdefault(path, LayerUsage(path, covers=[path]))).weight_bytes += size
        return [*rows, *idle.values()]


def _label(key: Key) -> str:
    return f"memory of {key.layer}@{key.call}"


def _held(root: nn.Module, device: str) -> Iterator[tuple[str, Tensor]]:
    for path, module in root.named_modules():
        yield from ((path, t) for t in own_tensors(module) if t.device.type == device_type(device))
