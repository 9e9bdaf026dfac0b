"""Shows a tensor that a layer works out before each call as the parameter that it stands for."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from pipeline.models.state import frozen, is_quantizer

# The older forms are hooks, which read tensors whose names end like this.
_PARTS = {WeightNorm: ("_g", "_v"), SpectralNorm: ("_orig", "_u", "_v")}
_PARTS_OF_PRUNED = ("_orig", "_mask")


@contextmanager
def with_plain_weights(root: nn.Module) -> Iterator[None]:
    """Weight norm, spectral norm, pruning and any other parametrization, as if it was removed."""
    with ExitStack() as stack:
        for module in list(root.modules()):
            if _hooks(module) or _is_parametrized(module):
                stack.enter_context(_plain(module))
        yield


def copy_of(root: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses the weight that such a hook has worked out, for its gradient."""
    values = (value for module in root.modules() for value in vars(module).values())
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(root, {id(value): value.detach().clone() for value in computed})


def _is_parametrized(module: nn.Module) -> bool:
    """A fake quantizer that is put on a weight in this way must stay in sight."""
    if not parametrize.is_parametrized(module):
        return False
    return not any(map(is_quantizer, module.get_submodule("parametrizations").modules()))


def _hooks(module: nn.Module) -> dict[int, Any]:
    kinds = (*_PARTS, BasePruningMethod)
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, kinds)}


@contextmanager
def _plain(module: Any) -> Iterator[None]:
    own_class, own, hooks = type(module), dict(vars(module)), _hooks(module)
    parametrized = list(module.parametrizations) if _is_parametrized(module) else []
    names, hidden = list(parametrized), {"parametrizations"} if parametrized else set()
    for hook in hooks.values():
        name = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
        names.append(name)
        hidden |= {name + ending for ending in _PARTS.get(type(hook), _PARTS_OF_PRUNED)}
    try:
        with frozen(module):
            for hook in hooks.values():
                hook(module, ())
            values = {name: nn.Parameter(getattr(module, name).detach()) for name in names}
        for table in ("_parameters", "_buffers", "_modules", "_forward_pre_hooks"):
            kept = ((k, v) for k, v in own[table].items() if k not in hidden and k not in hooks)
            vars(module)[table] = type(own[table])(kept)
        for name in names:
            vars(module).pop(name, None)
        module._parameters.update(values)
        if parametrized:
            module.__class__ = parametrize.type_before_parametrizations(module)
        yield
    finally:
        module.__class__ = own_class
        vars(module).clear()
        vars(module).update(own)
