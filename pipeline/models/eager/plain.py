"""Temporarily presents special parts of a module as the plain ones that they stand for.

A weight that is computed before each call appears as a parameter, and a FrozenBatchNorm as a
BatchNorm.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from pipeline.models.state import frozen, is_quantizer, replaced

# The older implementations are hooks, which read tensors with these suffixes.
_PARTS = {WeightNorm: ("_g", "_v"), SpectralNorm: ("_orig", "_u", "_v")}
_PARTS_OF_PRUNED = ("_orig", "_mask")
_TENSORS = ("running_mean", "running_var", "weight", "bias")


@contextmanager
def with_plain_weights(root: nn.Module) -> Iterator[None]:
    """Temporarily replaces weight norm, spectral norm, pruning and other parametrizations with
    their results."""
    with ExitStack() as stack:
        for module in list(root.modules()):
            if _hooks(module) or _is_parametrized(module):
                stack.enter_context(_plain(module))
        yield


def copy_of(root: nn.Module) -> nn.Module:
    """A deep copy. `deepcopy` alone fails on a weight that a hook computed, since it is not a
    leaf."""
    values = (value for module in root.modules() for value in vars(module).values())
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(root, {id(value): value.detach().clone() for value in computed})


def _is_parametrized(module: nn.Module) -> bool:
    """Whether the module has a parametrization to hide. A fake quantizer must stay visible."""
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


@contextmanager
def as_batch_norms(root: nn.Module) -> Iterator[None]:
    """Runs each FrozenBatchNorm as `batch_norm`. Libraries write it as a multiply and an add."""
    with ExitStack() as stack:
        for module in root.modules():
            if "FrozenBatchNorm" in type(module).__name__ and _is_batch_norm(module):
                stack.enter_context(replaced(module, "forward", _batch_norm_of(module)))
        yield


def _batch_norm_of(module: Any) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        mean, var, weight, bias = (getattr(module, name) for name in _TENSORS)
        eps = getattr(module, "eps", 1e-5)
        return nn.functional.batch_norm(x, mean, var, weight, bias, eps=eps)

    return forward


def _is_batch_norm(module: Any) -> bool:
    """Tests the module on a probe, since some versions add an activation or use another epsilon."""
    if not all(isinstance(getattr(module, name, None), Tensor) for name in _TENSORS):
        return False
    steps = torch.tensor([-3.0, -1.0, 0.5, 3.0]).to(module.running_var).reshape(1, 1, 2, 2)
    probe = module.running_mean.reshape(1, -1, 1, 1) + steps
    with torch.no_grad():
        own, plain = module.forward(probe.clone()), _batch_norm_of(module)(probe)
    gap = (own - plain).abs().amax((0, 2, 3))
    return bool((gap <= 1e-4 * plain.abs().amax((0, 2, 3))).all())
