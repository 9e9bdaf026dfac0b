"""torch behind the runtime interface. Its models run and tap themselves, through their modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pipeline.core.errors import InputError
from pipeline.models import devices
from pipeline.models.state import frozen, torch_threads
from pipeline.runtimes.base import Launch, Ready, Runtime

if TYPE_CHECKING:
    from pipeline.data.batch import Batch
    from pipeline.models.eager import EagerModel
    from pipeline.models.graph.model import GraphModel

_RECOMPILES = 256


@dataclass(frozen=True)
class TorchRuntime(Runtime):
    name = "torch"
    forms = ("eager", "graph")

    def with_options(self, **options: Any) -> TorchRuntime:
        return self  # they are meant for the ONNX models beside these

    def require_device(self, device: str) -> None:
        devices.require_torch_device(device)

    def package(self, model: EagerModel | GraphModel, device: str) -> nn.Module:
        return model.on(device).module

    def inputs(self, model: EagerModel | GraphModel, batch: Batch) -> Any:
        return model.bind(batch)

    @contextmanager
    def timed_calls(
        self, package: nn.Module, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Ready]:
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(launch.device), list(inputs))
        # An exported graph's hook would check every input's shape again.
        function = package.forward if isinstance(package, torch.fx.GraphModule) else package
        with (
            frozen(package, fast_attention=True),
            torch_threads(launch.threads),
            _compiled(function, launch) as (forward, check),
        ):
            yield Ready([partial(forward, *args, **kwargs) for args, kwargs in inputs], check)


@contextmanager
def _compiled(
    forward: Callable[..., Any], launch: Launch
) -> Iterator[tuple[Callable[..., Any], Callable[[], None]]]:
    """`forward` as the launch wants it, and a check to make once it has been called."""
    if launch.compile_options is None:
        yield forward, lambda: None
        return
    from torch._dynamo import config
    from torch._dynamo.utils import counters

    def require_a_graph() -> None:
        if not counters["stats"]["unique_graphs"]:
            raise InputError("torch.compile compiled nothing, so this would be eager time")

    # Models of one class share a limit on recompiles, past which they silently run eagerly. And
    # by default a second batch size would get slower code, made for any size.
    with config.patch(recompile_limit=_RECOMPILES, suppress_errors=False):
        options: dict[str, Any] = {"dynamic": False, **launch.compile_options}
        yield torch.compile(forward, **options), require_a_graph


RUNTIME = TorchRuntime
