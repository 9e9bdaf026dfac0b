"""An `nn.Module` behind the model interface."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import uuid
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.data.batch import Batch, Data, raw_bytes
from pipeline.models.base import LeafRule, Model, ModuleUse, Provenance, Trace, Weight, is_half
from pipeline.models.binding import call_arguments
from pipeline.models.devices import same_device
from pipeline.models.eager import forms, origin, weights
from pipeline.models.eager.failure import located
from pipeline.models.eager.layout import Layout
from pipeline.models.eager.plain import as_batch_norms, copy_of, with_plain_weights
from pipeline.models.eager.quantizers import list_quantizers
from pipeline.models.eager.record import Recorder
from pipeline.models.eager.scopes import Scoper
from pipeline.models.eager.structure import Structure, StructureBuilder, TapSite, module_uses, union
from pipeline.models.eager.taps import Tapper
from pipeline.models.eager.watch import Watcher
from pipeline.models.layer_graph import LayerGraph, Tap
from pipeline.models.nested import flatten
from pipeline.models.quant_params import Quantizer
from pipeline.models.scopes import Around
from pipeline.models.state import frozen, replaced, state_summary, to_cpu


class EagerModel(Model):
    form = "eager"
    keeps_modules = True
    cut: str | bool = "auto"  # the `cut` option of `load_model`

    def __init__(self, module: nn.Module, provenance: Provenance | None = None) -> None:
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise InputError("TorchScript hides its layers. Give the module before it is scripted.")
        self.module = module
        self.provenance = provenance or Provenance(forms.precision(module))
        self.device = _device(module)
        self._sites: dict[Tap, TapSite] = {}  # collected from every layer graph so far
        self._weight_names: dict[str, str] = {}
        self._source: Model | None = None  # the model whose layer names this one takes
        self._source_paths: set[str] | None = None
        self._qat_weights: Model | None = None
        self._recorded: tuple[Any, Structure] | None = None
        self._rounds = True  # false in the copy that gives a QAT model's float weights

    @property
    def simulated(self) -> bool:
        return forms.is_simulated(self.module)

    @property
    def names_are_inferred(self) -> bool:
        return not self.name_map and forms.is_rewritten(self.module)

    def named_after(self, others: Sequence[Model], batch: Batch) -> Model:
        source = origin.lender(self, others)
        if source is None:
            return self
        named = copy.copy(self)
        named._source, named._sites = source, {}
        named._source_paths = (
            set(source.layout().modules)
            if isinstance(source, EagerModel)
            else origin.module_paths(source, batch)
        )
        named._note_training(source, others, batch)
        return named

    def aliases(self) -> dict[str, str]:
        first = {module: path for path, module in self.module.named_modules()}
        every = self.module.named_modules(remove_duplicate=False)
        return {path: first[module] for path, module in every if path != first[module]}

    def qat_weights(self) -> Model | None:
        return self._qat_weights

    def bind(self, batch: Batch) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """Copies of the batch's tensors as the arguments of `forward`."""
        tensors = tuple(map(self._prepared, batch.inputs))
        return call_arguments(self.module.forward, dataclasses.replace(batch, inputs=tensors))

    def run(self, batch: Batch) -> dict[str, Tensor]:
        layout = self.layout()
        args, kwargs = self.bind(batch)
        with self._running(layout, batch):
            # A GraphModule's own forward would print a failure, and drop its traceback.
            if layout.graphs:
                return _outputs(Watcher(layout).run(args, kwargs))
            return _outputs(self.module(*args, **kwargs))

    def layer_graph(self, batch: Batch) -> LayerGraph:
        return self._structure(batch).layer_graph

    def layer_graph_over(self, data: Data) -> LayerGraph:
        structure = self._structure(data.first())
        layer_graph = structure.layer_graph
        if structure.record.reads_values or any(data.varying_axes):
            for batch in itertools.islice(data.tracked("following branches"), 1, None):
                layer_graph = union(layer_graph, self.layer_graph(batch))
        return layer_graph

    def trace(
        self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor] | None = None
    ) -> Trace:
        if not self._sites and (taps or forced):
            self.layer_graph(batch)
        args, kwargs = self.bind(batch)
        with with_plain_weights(self.module):
            tapper = Tapper(self.layout(), self._sites, taps, forced or {})
            with self._running(tapper.layout, batch):
                outputs = _outputs(tapper.run(args, kwargs))
        return Trace(tapper.kept, outputs)

    def quantizers(self, batch: Batch) -> list[Quantizer]:
        return list_quantizers(self._structure(batch), self.weights())

    def before_rounding(self, batch: Batch) -> dict[str, list[Tensor]]:
        found = defaultdict(list)
        roundings = self._record(batch, keeps_values=True).roundings
        for conversion in dict.fromkeys(rounding.conversion for rounding in roundings):
            if conversion.values is not None:
                found[str(conversion.name)].append(conversion.values)
        return dict(found)

    @contextmanager
    def counted_calls(self) -> Iterator[Counter[nn.Module]]:
        calls: Counter[nn.Module] = Counter()
        with ExitStack() as hooks:
            for part in self.module.modules():
                hooks.enter_context(part.register_forward_pre_hook(lambda m, _: calls.update([m])))
            yield calls

    def module_uses(self, batch: Batch, is_leaf: LeafRule | None = None) -> list[ModuleUse]:
        with with_plain_weights(self.module):
            return module_uses(self._last_record(batch), is_leaf)

    def weights(self) -> dict[str, Weight]:
        with with_plain_weights(self.module), frozen(self.module):
            found = weights.stored_tensors(self.layout())
        return {self._weight_names.get(name, name): item for name, item in found.items()}

    @property
    def has_rounded_weights(self) -> bool:
        return self.provenance.precision == "float" and forms.has_rounded_weights(self.module)

    def parameter_count(self) -> int:
        with with_plain_weights(self.module):
            return weights.parameter_count(self.layout())

    @property
    def has_half_weights(self) -> bool:
        return any(map(is_half, self.module.parameters()))

    def size_bytes(self) -> int:
        return weights.size_bytes(self.layout())

    def content(self) -> nn.Module:
        return self.module

    def require_device(self, device: str) -> None:
        super().require_device(device)
        if device != "cpu" and forms.has_packed_kernels(self.module):
            raise DeviceAbsentError(f"torch.ao's quantized kernels do not run on {device}")

    def packed_bytes(self) -> dict[str, int]:
        """The sizes of the weights that torch.ao's kernels hold, under the float model's names."""
        found = weights.packed_bytes(self.layout())
        return {self._weight_names.get(name, name): size for name, size in found.items()}

    def on(self, device: str) -> EagerModel:
        device = self.resolve_device(device)
        self.require_device(device)
        if device == self.device:
            return self
        moved = copy.copy(self)
        if not same_device(device, self.device):
            moved.module = copy_of(self.module).to(device)
        moved.device = device
        return moved

    def save(self, folder: Path | str) -> Path:
        """Saves only the weights. `load_model` reads them as a checkpoint for the same factory."""
        path = self._file_to_save(folder, ".pt")
        torch.save(self.module.state_dict(), path)
        return path

    @contextmanager
    def scoped_call(self, batch: Batch, around: Around) -> Iterator[Callable[[], Any]]:
        layout, structure = self.layout(), self._structure(batch)
        args, kwargs = self.bind(batch)
        with frozen(self.module, fast_attention=True), located(layout, batch):
            yield lambda: Scoper(layout, structure, around).run(args, kwargs)

    def layout(self) -> Layout:
        return Layout(self.module, self._source_paths)

    def _structure(self, batch: Batch) -> Structure:
        structure = self._last_record(batch)
        if self._source is not None:
            structure = structure.named_after(
                self._source.layer_graph(batch), bool(self.layout().graphs)
            )
        self._sites = self._sites | structure.sites
        self._weight_names = self._weight_names | structure.weight_names
        return structure

    def _note_training(self, source: Model, others: Sequence[Model], batch: Batch) -> None:
        """Works out whether QAT changed the weights, since torch.ao keeps no record of that."""
        if self.provenance.precision == "fake_quantized" and self.layout().quantizers:
            unrounded = copy.copy(self)
            unrounded._rounds = False
            if source.provenance.precision == "float" and origin.differ(source, unrounded, batch):
                self._qat_weights = unrounded
                self.provenance = dataclasses.replace(
                    self.provenance, tuned_weights_id=uuid.uuid4().hex
                )
        elif tuned := origin.converted_from(self, others):
            self._qat_weights, mark = tuned.qat_weights(), tuned.provenance.tuned_weights_id
            self.provenance = dataclasses.replace(self.provenance, tuned_weights_id=mark)

    @contextmanager
    def _running(self, layout: Layout, batch: Batch) -> Iterator[None]:
        with frozen(self.module), ExitStack() as idle, located(layout, batch):
            for quantizer in layout.quantizers.values():
                if forms.only_observes(quantizer) or not self._rounds:
                    idle.enter_context(replaced(quantizer, "forward", lambda tensor: tensor))
            yield

    def _last_record(self, batch: Batch) -> Structure:
        """Records a run, or reuses the last record, since every analysis asks about its first
        batch."""
        inputs = [(t.shape, t.dtype, zlib.crc32(raw_bytes(t))) for t in batch.inputs]
        asked = [batch.names, inputs, self._source_paths, self._rounds, self.device]
        if self._recorded is None or self._recorded[0] != (asked, state_summary(self.module)):
            with torch.random.fork_rng([]):  # later random draws must not depend on the reuse
                found = self._record(batch)
            self._recorded = (asked, state_summary(self.module)), found
        return self._recorded[1]

    def _record(self, batch: Batch, keeps_values: bool = False) -> Structure:
        args, kwargs = self.bind(batch)
        with with_plain_weights(self.module):
            layout = self.layout()
            with self._running(layout, batch), as_batch_norms(self.module):
                record = Recorder(layout, keeps_values).record(args, kwargs)
            return StructureBuilder(record).build()

    def _prepared(self, tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        if tensor.is_floating_point():
            stored = (p.dtype for p in self.module.parameters() if p.is_floating_point())
            dtype = next(stored, torch.float32)
        return tensor.to(self.device, dtype, copy=True)


def _device(module: nn.Module) -> str:
    stored = next(iter([*module.parameters(), *module.buffers()]), None)
    return "cpu" if stored is None else str(stored.device).replace("mps:0", "mps")


def _outputs(result: Any) -> dict[str, Tensor]:
    return {path: to_cpu(tensor) for path, tensor in flatten(result).items()}
