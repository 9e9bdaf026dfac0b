"""How a model's timed calls are made, and what it hands back to be timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.core.errors import InputError

_RECOMPILES = 256


@dataclass(frozen=True)
class Launch:
    threads: int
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


@contextmanager
def compiled(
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
