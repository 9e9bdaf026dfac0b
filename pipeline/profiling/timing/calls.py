"""`time_call` and `compare_calls`: any callable, timed as `latency` times a model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pipeline.core.configs.keywords import checks_keywords
from pipeline.core.errors import InputError
from pipeline.models import devices
from pipeline.models.state import torch_threads
from pipeline.profiling.timing.figures import Timing
from pipeline.profiling.timing.rounds import pool_size_for, time_side_by_side
from pipeline.profiling.timing.settings import Budget, Launch, StreamName, Sync
from pipeline.profiling.timing.timers import torch_subject

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


def time_call(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Timing:
    """Time `function(*args, **kwargs)` in this process, with the options of `compare_calls`."""
    return compare_calls({"function": function}, args, kwargs, **options)["function"]


@checks_keywords
def compare_calls(
    functions: Mapping[str, Callable[..., Any]],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | None = None,
    threads: PositiveInt | None = None,
    warmup: NonNegativeInt | None = None,
    runs: PositiveInt | None = 200,
    max_seconds: PositiveFloat | None = 2.0,
    pool_size: PositiveInt = 4,
    pool: list[tuple[Any, ...]] | None = None,
    sync: Sync = "each",
    stream: StreamName | torch.Stream = "default",
    cuda_graph: bool = False,
) -> dict[str, Timing]:
    """Time functions on the same arguments in interleaved rounds, and compare each with the first.

    The functions run in this process, with gradients and training mode as you set them, and any
    exception that they raise is passed on. `threads`, `warmup`, `runs`, `max_seconds`, `sync`,
    `stream` and `cuda_graph` are as in `latency`, and `stream` may be a `torch.cuda.Stream`.

    Calls rotate through `pool_size` copies of the tensors and arrays among the arguments, so an
    `out` buffer rotates too. With `pool_size=1` the arguments themselves are used. For different
    inputs, give `pool=[(x1,), (x2,)]` instead of `args`.

    `device` is the device to wait for. It defaults to where the arguments or a module's parameters
    are. Once the process has used a GPU, a call that shows neither must name its device.
    """
    _require_callables(functions, args, pool)
    budget = Budget(warmup, runs, max_seconds)
    given = [(each, kwargs or {}) for each in pool or [tuple(args)]]
    device = devices.resolve(device or _device_of(functions, given))
    devices.require_torch_device(device)
    launch = Launch(threads or torch.get_num_threads(), device, sync, stream, cuda_graph)
    subjects = {}
    for name, function in functions.items():
        own = given if pool else _copies(given[0], pool_size)
        subjects[name] = torch_subject([partial(function, *a, **k) for a, k in own], launch)
    with torch_threads(launch.threads):
        return time_side_by_side(subjects, budget, launch)


def _require_callables(functions: Any, args: Any, pool: Any) -> None:
    if not isinstance(functions, Mapping) or not functions:
        raise InputError("`functions` should map names to callables, the reference first")
    for name, function in functions.items():
        if not callable(function):
            raise InputError(f"'{name}' is a {type(function).__name__}, which cannot be called")
    if not isinstance(args, tuple | list):
        raise InputError(f"`args` should be a tuple such as (x,), not a {type(args).__name__}")
    if pool is not None and (args or not pool):
        raise InputError("`pool` takes the place of `args`, and needs at least one tuple")


def _device_of(functions: Mapping[str, Any], arguments: Sequence[Arguments]) -> str:
    owners = (getattr(function, "__self__", function) for function in functions.values())
    weights = [[*owner.parameters()] for owner in owners if isinstance(owner, torch.nn.Module)]
    for leaf in tree_leaves([arguments, weights]):
        if isinstance(leaf, Tensor) and leaf.device.type in ("cuda", "mps"):
            return str(leaf.device) if leaf.is_cuda else "mps"
    # A closure hides its tensors, and the host's clock would time only its GPU launches.
    if torch.cuda.is_initialized():
        raise InputError(
            "this process uses a GPU, and the arguments do not show whether the call does. "
            "Give device='cuda' or device='cpu'."
        )
    return "cpu"


def _copies(arguments: Arguments, wanted: int) -> list[Arguments]:
    arrays = [leaf for leaf in tree_leaves(arguments) if _is_copied(leaf)]
    if not arrays or wanted == 1:
        return [arguments]

    def copied() -> Arguments:
        # A tensor that is given twice stays one object: attention has a fast path for `query is
        # key`.
        own = {id(leaf): _copy(leaf) for leaf in arrays}
        return tree_map(lambda leaf: own.get(id(leaf), leaf), arguments)

    return [copied() for _ in range(pool_size_for(wanted, sum(it.nbytes for it in arrays)))]


def _is_copied(leaf: Any) -> bool:
    """A copy must take as long to process as the original, so a view with gaps is not copied."""
    if isinstance(leaf, np.ndarray):
        return bool(leaf.flags.forc)
    if type(leaf) is not Tensor or leaf.layout != torch.strided or leaf.is_quantized:
        return False
    return torch.empty_like(leaf, device="meta").stride() == leaf.stride()


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    return leaf.copy(order="K")
