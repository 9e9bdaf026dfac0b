"""Saves a module for another process. An exported graph goes as its generated code, since torch
would trace it anew on loading, and fail."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.fx import GraphModule

from pipeline.core.errors import InputError
from pipeline.models.eager import forms
from pipeline.models.graph.program import is_exported_graph


def module_loader(module: nn.Module, folder: Path) -> Callable[[], nn.Module]:
    """By `torch.save`, since a plain pickle gives each view a storage of its own: tied weights
    would count twice, and cuDNN would pack an LSTM's weights again at every call."""
    if forms.is_lost_in_pickling(module):
        raise InputError("a model that torch.ao has converted does not survive pickling")
    is_exported = isinstance(module, GraphModule) and is_exported_graph(module)
    pickler = SimpleNamespace(__name__="", Pickler=_Pickler if is_exported else cloudpickle.Pickler)
    torch.save(module, path := folder / "module.pt", pickler, cloudpickle.DEFAULT_PROTOCOL)
    return partial(torch.load, path, weights_only=False)  # a file that we have just written


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, GraphModule):
            return super().reducer_override(item)
        code = item.graph.python_code("self")
        names = {*type(item).forward.__code__.co_names, "_parameters", "_buffers", "_modules"}
        state = {name: value for name, value in vars(item).items() if name in names}
        targets = (node.target for node in item.graph.nodes)
        ops = {str(target) for target in targets if isinstance(target, torch._ops.OpOverload)}
        return _module, (code.src, code.globals, state, ops)


def _module(source: str, scope: dict[str, Any], state: dict[str, Any], ops: set[str]) -> nn.Module:
    importlib.import_module("torch.ao.quantization.fx._decomposed")  # it registers PT2E's operators
    for name in ops:  # one that only the parent has registered must fail the load, not the timing
        attrgetter(name)(torch.ops)
    exec(source, scope)
    module = nn.Module()
    vars(module).update(state, forward=MethodType(scope["forward"], module))
    return module
