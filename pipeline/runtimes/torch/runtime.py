"""torch behind the runtime interface. Its models run and tap themselves, through their modules."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch
from pipeline.models import devices
from pipeline.models.base import Model
from pipeline.models.eager import forms
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.program import is_exported_graph
from pipeline.models.loading import load_model
from pipeline.models.state import frozen, torch_threads
from pipeline.profiling.memory.peak import measure_peak
from pipeline.profiling.timing.settings import Launch
from pipeline.profiling.timing.timers import Call, Subject, torch_subject
from pipeline.runtimes.base import NotMeasuredError, Runtime
from pipeline.runtimes.readings import Kernels, Usage
from pipeline.runtimes.torch import memory, parts, profile
from pipeline.runtimes.torch.memory import TorchModel, bytes_of

_RECOMPILES = 256


@dataclass(frozen=True)
class TorchRuntime(Runtime):
    name = "torch"
    forms = ("eager", "graph")

    find_part = staticmethod(parts.find_part)
    measure_part = staticmethod(parts.measure_part)
    profile = staticmethod(profile.profile)
    layer_memory = staticmethod(memory.layer_memory)

    def with_options(self, **options: Any) -> TorchRuntime:
        return self  # these options are meant for the ONNX models in the same analysis

    def require_device(self, device: str) -> None:
        devices.require_torch_device(device)

    def package(self, model: TorchModel, device: str) -> nn.Module:
        return model.on(device).module

    def inputs(self, model: TorchModel, batch: Batch) -> Any:
        return model.bind(batch)

    @contextmanager
    def timed_calls(
        self, package: nn.Module, inputs: Sequence[Any], launch: Launch
    ) -> Iterator[Subject]:
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(launch.device), list(inputs))
        # A graph's own `__call__` would check every input's shape again.
        forward = package.forward if isinstance(package, GraphModule) else package
        with frozen(package, fast_attention=True), torch_threads(launch.threads), ExitStack() as es:
            if launch.compile_options is not None:
                forward = es.enter_context(_compiled(forward, launch.compile_options))
            subject = torch_subject([partial(forward, *a, **k) for a, k in inputs], launch)
            if launch.compile_options is not None:
                subject = replace(subject, prepare=partial(_if_compiled, subject.prepare))
            yield subject

    @contextmanager
    def timed_call(self, model: Model, batch: Batch, threads: int) -> Iterator[Call]:
        try:
            with super().timed_call(model, batch, threads) as call:
                yield call
        except Exception:
            if model.device == "cpu":
                model.run(batch)  # the ordinary run fails again, with an error that names the layer
            raise

    def package_loader(self, package: nn.Module, folder: Path) -> Callable[[], nn.Module]:
        """Uses `torch.save`, since a plain pickle gives each view its own storage. Tied weights
        would then count twice, and cuDNN would pack an LSTM's weights again on every call."""
        if forms.is_lost_in_pickling(package):
            raise InputError("a model that torch.ao has converted cannot be pickled")
        is_exported = isinstance(package, GraphModule) and is_exported_graph(package)
        how = SimpleNamespace(__name__="", Pickler=_GraphPickler if is_exported else _Pickler)
        torch.save(package, path := folder / "module.pt", how, cloudpickle.DEFAULT_PROTOCOL)
        return partial(torch.load, path, weights_only=False)  # a file that we have just written

    def loader(self, model: TorchModel, folder: Path) -> Callable[[], Model]:
        if isinstance(model, GraphModel):
            return partial(load_model, model.write(folder / "model.pt2"), trust_pickle=True)
        module = self.package_loader(model.module, folder)
        return lambda: load_model(module())

    def kernels(self, model: TorchModel) -> Kernels:
        raise NotMeasuredError(
            "torch only imitates this model's quantization, on float kernels. Export it to ONNX"
            if model.simulated
            else "torch does not list a model's kernels. Export it to ONNX, or use profile_ops"
        )

    def memory(self, model: TorchModel, batch: Batch, threads: int) -> Usage:
        with self.timed_call(model, batch, threads) as call:
            activations = measure_peak(lambda: call, model.device)
            # Measured after the run, to include cached tensors.
            weights = memory.weight_bytes(model.module, model.device)
        usage = Usage(weights, bytes_of(model.bind(batch)), activations)
        return replace(usage, default_peak_bytes=usage.peak_bytes)


RUNTIME = TorchRuntime


@contextmanager
def _compiled(forward: Callable[..., Any], options: dict[str, Any]) -> Iterator[Callable[..., Any]]:
    from torch._dynamo import config

    # Models of one class share a limit on recompiles, past which they silently run eagerly. And by
    # default, a second batch size would get slower code that works for any size.
    with config.patch(recompile_limit=_RECOMPILES, suppress_errors=False):
        yield torch.compile(forward, **{"dynamic": False, **options})


def _if_compiled(prepare: Callable[..., Sequence[Call]], calls: Sequence[Call]) -> Sequence[Call]:
    from torch._dynamo.utils import counters

    if not counters["stats"]["unique_graphs"]:
        raise InputError(
            "torch.compile compiled nothing, so the timing would be that of the eager model"
        )
    return prepare(calls)


class _Pickler(cloudpickle.Pickler):
    """Pickles parametrized modules, such as those with weight norm, which torch itself refuses."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, nn.Module) and nn.utils.parametrize.is_parametrized(item):
            return object.__new__, (type(item),), vars(item)
        return super().reducer_override(item)


class _GraphPickler(_Pickler):
    """Pickles an exported graph as its code, since torch would trace it again on loading, and
    fail."""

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
    # This registers PT2E's operators.
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    for name in ops:  # an unregistered operator must fail the load, not the timing
        attrgetter(name)(torch.ops)
    exec(source, scope)
    module = nn.Module()
    vars(module).update(state, forward=MethodType(scope["forward"], module))
    return module
