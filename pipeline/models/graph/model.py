"""The graph form: a `torch.export` graph, float, fake-quantized or converted."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from pipeline.core.native_writes import unfailing_file
from pipeline.data.batch import Batch, InputSpec
from pipeline.models.base import (
    PROVENANCE_ENTRY,
    Model,
    Precision,
    Provenance,
    Trace,
    Weight,
    is_half,
)
from pipeline.models.exported import ExportedModel, Filling
from pipeline.models.graph import nodes
from pipeline.models.graph.archive import write_safetensors
from pipeline.models.graph.equality import compute_alike
from pipeline.models.graph.guards import add_guards
from pipeline.models.graph.layer_graph import read_layer_graph
from pipeline.models.graph.naming import under_first_paths
from pipeline.models.graph.program import call_structure, drop_history, is_dynamic, program_of
from pipeline.models.graph.quantizers import (
    read_quantizers,
    with_observers_lowered,
    without_quantizers,
)
from pipeline.models.graph.taps import ScopedInterpreter, Tapper
from pipeline.models.graph.weights import graph_weights
from pipeline.models.layer_graph import LayerGraph, Tap
from pipeline.models.nested import flatten
from pipeline.models.qat_weights import qat_weights_path
from pipeline.models.quant_params import Quantizer
from pipeline.models.scopes import Around
from pipeline.models.state import frozen, to_cpu
from pipeline.models.torchao_tensors import is_quantized


class GraphModel(ExportedModel):
    form = "graph"
    read_bytes: int | None = None  # the size of the file that it was read from

    def __init__(
        self,
        module: GraphModule,
        provenance: Provenance | None = None,
        qat_weights: GraphModel | None = None,
        device: str = "cpu",
    ) -> None:
        """`module` must have layer ids, and must not be edited afterwards."""
        self.module = module
        self.provenance = provenance or Provenance(_precision(module))
        self.device = device
        self.inputs = [_input_spec(node) for node in module.graph.find_nodes(op="placeholder")]
        self._qat_weights = qat_weights

    @property
    def simulated(self) -> bool:
        # Even a converted graph dequantizes and then computes in float.
        return self.provenance.precision != "float"

    def with_guards(self, guards: tuple[str, ...]) -> GraphModel:
        provenance = replace(self.provenance, guards=guards)
        return GraphModel(self.module, provenance, self._qat_weights, self.device)

    def with_aliases(self, aliases: Mapping[str, str]) -> Model:
        module = under_first_paths(self.module, aliases) if aliases else self.module
        if module is self.module:
            return self
        return self._as_copy(GraphModel(module, self.provenance, device=self.device))

    def _as_copy(self, other: GraphModel) -> GraphModel:
        """Gives a copy of this model the same name map and file size."""
        other.name_map, other.read_bytes = self.name_map, self.read_bytes
        return other

    def program(self) -> ExportedProgram:
        """The program to save. Its example input is saved too, so it is kept small."""
        module = with_observers_lowered(self.on("cpu").module)
        program = program_of(module, small_example=not self.provenance.guards)
        drop_history(program.graph_module)
        add_guards(program, self.provenance.guards)
        return program

    def layer_graph(self, batch: Batch) -> LayerGraph:
        return self._structure[0]

    def trace_unrounded(self, batch: Batch, taps: Collection[Tap]) -> Trace:
        if self.fixed_batch_size in (None, len(batch)):
            return self._trace(batch, taps, {}, self._quantizers[1])
        return super().trace_unrounded(batch, taps)

    def computes_as(self, other: Model) -> bool:
        if not isinstance(other, GraphModel) or other.module is self.module:
            return other is self  # a copy is listed as a control, so it must really run
        ours, theirs = (
            (it.provenance.quantization_id, it.provenance.tuned_weights_id, it.inputs, it.device)
            for it in (self, other)
        )
        paths = (list(it._structure[0].output_scales) for it in (self, other))
        if ours != theirs or not ours[0] or self.device != "cpu" or operator.ne(*paths):
            return False
        with torch.no_grad():
            return compute_alike(*((model.module, model._structure[1]) for model in (self, other)))

    def _trace(
        self,
        batch: Batch,
        taps: Collection[Tap],
        forced: Mapping[Tap, Tensor],
        readers: Mapping[Node, str] | None = None,
    ) -> Trace:
        tapper = Tapper(self.module, self._structure[1], frozenset(taps), forced, readers or {})
        with frozen(self.module):
            flat = tapper.run(*self.flat_inputs(batch), enable_io_processing=False)
        outputs = flatten(self.module.graph.process_outputs(flat))
        return Trace(tapper.kept, {path: to_cpu(it) for path, it in outputs.items()}, tapper.read)

    def flat_inputs(self, batch: Batch) -> list[Tensor]:
        return [tensor.to(self.device) for tensor in super().flat_inputs(batch)]

    def bind(self, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The batch's tensors as the arguments of `forward`."""
        return call_structure(self.module, self.flat_inputs(batch))

    def weights(self) -> dict[str, Weight]:
        with frozen(self.module):
            return graph_weights(self.module)

    def quantizers(self, batch: Batch) -> list[Quantizer]:
        return list(self._quantizers[0])

    def before_rounding(self, batch: Batch) -> dict[str, list[Tensor]]:
        filling = Filling.of(batch, self.fixed_batch_size)
        read = self._trace(filling.fill(batch), (), {}, self._quantizers[1]).before_rounding
        real = {name: list(map(filling.cut, tensors)) for name, tensors in read.items()}
        return {name: [t for t in tensors if t is not None] for name, tensors in real.items()}

    @property
    def has_half_weights(self) -> bool:
        return any(map(is_half, self.module.parameters()))

    def size_bytes(self) -> int:
        stored = map(nodes.constant_value, self.module.graph.find_nodes(op="get_attr"))
        tensors = {id(item): item for item in stored if isinstance(item, Tensor)}
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())

    def file_bytes(self) -> int | None:
        return self.read_bytes

    def content(self) -> GraphModule:
        return self.module

    def on(self, device: str) -> GraphModel:
        device = self.resolve_device(device)
        self.require_device(device)
        if device == self.device:
            return self
        module = copy.deepcopy(self.module).to(device)
        for node in module.graph.nodes:  # export writes the device into factories and assertions
            if node.kwargs.get("device") is not None:
                node.update_kwarg("device", torch.device(device))
            if node.op == "get_attr" and isinstance(value := nodes.constant_value(node), Tensor):
                owner, _, name = str(node.target).rpartition(".")
                if value.device.type != torch.device(device).type:  # a plain attribute
                    setattr(module.get_submodule(owner), name, value.to(device))
        module.recompile()
        return self._as_copy(GraphModel(module, self.provenance, self._qat_weights, device))

    def qat_weights(self) -> GraphModel | None:
        if self._qat_weights is None and self.provenance.precision == "fake_quantized":
            provenance = replace(
                self.provenance,
                precision="float",
                recipe=None,
                float_layers={},
                quantization_id=None,
            )
            self._qat_weights = GraphModel(without_quantizers(self.on("cpu").module), provenance)
        return self if self.provenance.precision == "float" else self._qat_weights

    def save(self, folder: Path | str) -> Path:
        path = self._file_to_save(folder, ".pt2")
        if self.provenance.precision == "quantized" and self._qat_weights is not None:
            self._qat_weights.save_as_qat_weights(path)
        return self.write(path)

    def provenance_json(self) -> str:
        return self.provenance.to_json(self.size_bytes())

    def save_as_qat_weights(self, beside: Path) -> None:
        """Saves this float model as the QAT weights that go beside a quantized model's file."""
        write_safetensors(self.program(), self.provenance_json(), qat_weights_path(beside))

    def write(self, path: Path, notes: Mapping[str, str] | None = None) -> Path:
        extra_files = {PROVENANCE_ENTRY: self.provenance_json(), **(notes or {})}
        program = self.program()  # first, so that a failed export leaves no empty file
        with unfailing_file(path) as file:
            torch.export.save(program, file, extra_files=extra_files)
        return path

    @contextmanager
    def scoped_call(self, batch: Batch, around: Around) -> Iterator[Callable[[], Any]]:
        interpreter, inputs = ScopedInterpreter(self.module, around), self.flat_inputs(batch)
        with frozen(self.module):
            yield lambda: interpreter.run(*inputs, enable_io_processing=False)

    @cached_property
    def _structure(self) -> tuple[LayerGraph, dict[Node, list[Tap]]]:
        return read_layer_graph(self.module)

    @cached_property
    def _quantizers(self) -> tuple[list[Quantizer], dict[Node, str]]:
        with frozen(self.module):
            return read_quantizers(self.module, self._structure[0])


def _input_spec(node: Node) -> InputSpec:
    example = node.meta["val"]
    shape = tuple(None if is_dynamic(length) else int(length) for length in example.shape)
    return InputSpec(str(node.target), example.dtype, shape)


def _precision(module: GraphModule) -> Precision:
    quantizers = [node for node in module.graph.nodes if nodes.is_quantizer_node(node)]
    rounding = [n for n in quantizers if n.op != "call_module" or nodes.scale_at(n) is not None]
    if any(nodes.is_dequantize(n) and n.all_input_nodes[0].op == "get_attr" for n in rounding):
        return "quantized"
    stored = (*module.named_parameters(), *module.named_buffers())
    if any(is_quantized(t) or (".weight." in f".{n}" and t.element_size() == 1) for n, t in stored):
        return "quantized"  # torchao's `quantize_` made these tensors, or their parts
    return "fake_quantized" if rounding else "float"
