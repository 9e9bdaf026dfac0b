"""The eager form: any `nn.Module`, seen through hooks while it really runs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from pipeline.data.batch import Batch
from pipeline.errors import InputError
from pipeline.models.base import LeafRule, Model, ModuleUse, Precision, Provenance, Trace, Weight
from pipeline.models.binding import call_arguments
from pipeline.models.eager_flow import FlowRecorder
from pipeline.models.eager_taps import Tapper
from pipeline.models.eager_watch import class_name, watched_modules
from pipeline.models.eager_weights import module_weights
from pipeline.models.flow import Flow, Kind, Tap
from pipeline.models.naming import Naming
from pipeline.models.nested import flatten
from pipeline.models.state import fake_quantizer_scale, frozen, is_quantizer, to_cpu, torch_threads

# Known without a call, for those that are never called.
_INERT_MODULES = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Flatten)


class EagerModel(Model):
    runtime = "torch"
    form = "eager"
    keeps_modules = True

    def __init__(self, module: nn.Module, provenance: Provenance | None = None) -> None:
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise InputError("TorchScript hides its layers. Give the module before it is scripted.")
        self.module = module
        self.provenance = provenance or Provenance(_precision(module))
        stored = next(iter([*module.parameters(), *module.buffers()]), None)
        self.device = "cpu" if stored is None else str(stored.device).replace("mps:0", "mps")
        self._structure: tuple[Flow, Naming] | None = None

    @property
    def simulated(self) -> bool:
        return self.provenance.precision == "fake_quantized"

    def bind(self, batch: Batch) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """Copies of the batch's tensors as the arguments of `forward`."""
        tensors = [self._prepared(tensor) for tensor in batch.inputs]
        return call_arguments(self.module.forward, Batch(tuple(tensors), batch.names))

    def run(self, batch: Batch) -> dict[str, Tensor]:
        args, kwargs = self.bind(batch)
        with frozen(self.module):
            return _outputs(self.module(*args, **kwargs))

    def flow(self, batch: Batch) -> Flow:
        with frozen(self.module):
            self._structure = FlowRecorder(self.module).record(*self.bind(batch))
        return self._structure[0]

    def trace(
        self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor] | None = None
    ) -> Trace:
        if self._structure is None:
            self.flow(batch)
        assert self._structure is not None
        flow, naming = self._structure
        tapper = Tapper(self.module, flow, naming.containers, taps, forced or {})
        with frozen(self.module):
            outputs = _outputs(tapper.run(*self.bind(batch)))
        return Trace(tapper.kept, outputs)

    def module_uses(self, batch: Batch, is_leaf: LeafRule | None = None) -> list[ModuleUse]:
        with frozen(self.module):
            recorder = FlowRecorder(self.module)
            flow, _ = recorder.record(*self.bind(batch))
        inert = {m.layer for m in flow.members() if m.kind in (Kind.IDENTITY, Kind.MOVE)}
        owners = {name.rpartition(".")[0] for name in recorder.stored_read}
        uses: list[ModuleUse] = []
        for path, module in watched_modules(self.module):
            inside_last_leaf = bool(uses) and path.startswith(f"{uses[-1].layer}.")
            if not inside_last_leaf and (is_leaf or _is_leaf)(module):
                calls, name = recorder.calls[path], type(module).__name__
                is_inert = path in inert or isinstance(module, _INERT_MODULES)
                uses.append(ModuleUse(path, name, calls, is_inert, path in owners))
        return uses

    def weights(self) -> dict[str, Weight]:
        with frozen(self.module):
            return module_weights(self.module)

    def parameter_count(self) -> int:
        if self.provenance.precision == "quantized":  # packed weights are not Parameters
            return super().parameter_count()
        return sum(parameter.numel() for parameter in self.module.parameters())

    def size_bytes(self) -> int:
        stored = flatten(self.module.state_dict(keep_vars=True)).values()
        return sum(t.numel() * t.element_size() for t in {id(t): t for t in stored}.values())

    def on(self, device: str) -> EagerModel:
        self.require_device(device)
        if device == self.device:
            return self
        return EagerModel(copy.deepcopy(self.module).to(device), self.provenance)

    def save(self, folder: Path) -> Path:
        """The weights alone. `load_model` reads them as the checkpoint of the same factory."""
        path = folder / "model.pt"
        torch.save(self.module.state_dict(), path)
        return path

    def hand_over(self, stem: Path) -> Path:
        path = stem.with_suffix(".pickle")
        path.write_bytes(cloudpickle.dumps(self.module))  # it also takes a notebook's classes
        return path

    @contextmanager
    def timed_call(self, batch: Batch, threads: int) -> Iterator[Callable[[], Any]]:
        args, kwargs = self.bind(batch)
        with frozen(self.module, fast_attention=True), torch_threads(threads):
            yield lambda: self.module(*args, **kwargs)

    def _prepared(self, tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        if tensor.is_floating_point():
            stored = (p.dtype for p in self.module.parameters() if p.is_floating_point())
            dtype = next(stored, torch.float32)
        return tensor.to(self.device, dtype, copy=True)


def _outputs(result: Any) -> dict[str, Tensor]:
    return {path: to_cpu(tensor) for path, tensor in flatten(result).items()}


def _is_leaf(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention) or class_name(module).startswith("torch.ao.nn."):
        return True
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
        return False
    children = (child for name, child in module.named_children() if name != "parametrizations")
    return all(is_quantizer(child) for child in children)


def _precision(module: nn.Module) -> Precision:
    names = [class_name(part) for part in module.modules()]
    if any(name.startswith("torch.ao.nn.") and ".quantized." in name for name in names):
        return "quantized"
    simulates = any(fake_quantizer_scale(part) is not None for part in module.modules())
    return "fake_quantized" if simulates else "float"
