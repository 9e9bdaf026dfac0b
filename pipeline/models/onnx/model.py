"""The ONNX form, which a runtime runs on its real kernels."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeGuard, cast

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.models.base import Model, Provenance, Trace, Weight
from pipeline.models.exported import ExportedModel, Filling
from pipeline.models.graph.model import GraphModel
from pipeline.models.layer_graph import Key, LayerGraph, Tap
from pipeline.models.name_map import NameMap
from pipeline.models.onnx import nodes, ops
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.foreign.guide import Guide
from pipeline.models.onnx.foreign.naming import name_layers, relative_of
from pipeline.models.onnx.inputs import input_spec, require_tensors
from pipeline.models.onnx.kv_cache import (
    MASK,
    TOKENS,
    Past,
    cache_names,
    completed,
    has_grouped_attention,
    unmasked,
)
from pipeline.models.onnx.layer_graph import TapPoint, read_layer_graph
from pipeline.models.onnx.notes import (
    NAMED_AFTER_KEY,
    OUTPUT_PATHS_KEY,
    PARAMETERS_KEY,
    PROVENANCE_KEY,
    WEIGHT_NAMES_KEY,
    noted_cut,
    own_notes,
)
from pipeline.models.onnx.quantizers import Probe, activation_quantizers, weight_quantizers
from pipeline.models.onnx.raising import raised, with_layer_ids
from pipeline.models.onnx.weights import OnnxWeight, count_parameters, onnx_weights, stored_bytes
from pipeline.models.quant_params import Quantizer
from pipeline.models.runtime_names import built_in

if TYPE_CHECKING:
    from pipeline.runtimes.base import FileRuntime, Runtime
    from pipeline.runtimes.taps import Tapper

_LARGE_BYTES, _LARGE_DECODER_BYTES = 2**30, 2**28


@dataclass
class _Named:
    """A graph whose nodes have layer ids, with cached results of reading it."""

    graph: ir.Graph
    output_paths: list[str]
    # Source lines that are not in the file.
    sources: Mapping[Key, str] = field(default_factory=dict)
    weight_names: Mapping[str, bool] | None = None
    written: ir.Graph | None = None

    @cached_property
    def structure(self) -> tuple[LayerGraph, dict[Tap, TapPoint]]:
        layer_graph, points = read_layer_graph(self.graph, self.output_paths)
        for key, step in layer_graph.steps.items():
            step.source = self.sources.get(key, step.source)
        return layer_graph, points

    @cached_property
    def activations(self) -> tuple[list[Quantizer], dict[str, Probe]]:
        return activation_quantizers(self.graph)

    @cached_property
    def quantizers(self) -> list[Quantizer]:
        order = {key.layer: n for n, key in reversed(list(enumerate(self.structure[0].steps)))}
        found = (
            *weight_quantizers(onnx_weights(self.graph, self.weight_names)),
            *self.activations[0],
        )
        return sorted(found, key=lambda quantizer: order.get(quantizer.layer, 0))


class OnnxModel(ExportedModel):
    form, suffix = "onnx", ".onnx"
    taps_recompile = True
    may_lack_relus = True
    read_from: Path | None = None  # preprocessing files may lie beside this path

    def __init__(
        self,
        source: onnx.ModelProto | OnnxFile,
        provenance: Provenance | None = None,
        qat_weights: GraphModel | None = None,
        sources: Mapping[Key, str] | None = None,
    ) -> None:
        self.file = source if isinstance(source, OnnxFile) else OnnxFile.of(source)
        self.proto = self.file.proto
        self._as_written = self.file.editable().graph
        self._raised = graph = raised(self._as_written)
        require_tensors(graph)
        self.inputs = [input_spec(value) for value in nodes.real_inputs(graph)]
        self.cache_names = cache_names(graph)  # empty except for a language model
        quantized = any(map(ops.involves_quantization, graph.all_nodes()))
        self._notes = own_notes(self.proto, quantized)
        self.provenance = provenance or Provenance(
            "quantized" if quantized else "float", cut=noted_cut(self.proto)
        )
        self.source_lines = sources or {}  # our export keeps these out of the file
        self._qat_weights = qat_weights
        self._backend = cast("FileRuntime", built_in("onnxruntime"))
        if self._notes:
            self.provenance = provenance or Provenance.from_json(self._notes[PROVENANCE_KEY])
            paths = json.loads(self._notes[OUTPUT_PATHS_KEY])
            names = json.loads(self._notes.get(WEIGHT_NAMES_KEY, "null"))
            self._named = _Named(graph, paths, self.source_lines, names)

    @property
    def backend(self) -> FileRuntime:
        return self._backend

    @property
    def graph(self) -> ir.Graph:
        """The graph that analyses read, with every quantized weight behind a DequantizeLinear."""
        return self._named.graph

    @property
    def written_graph(self) -> ir.Graph:
        """The graph exactly as it is in the file, with layer ids added."""
        if self._raised is self._as_written:
            return self.graph
        if self._named.written is None:
            self._named.written = with_layer_ids(self._as_written, self.graph)
        return self._named.written

    @property
    def names_are_inferred(self) -> bool:
        return not self._notes

    @property
    def side_files(self) -> Sequence[Path]:
        return self.file.side_files

    @property
    def output_paths(self) -> list[str]:
        return self._named.output_paths

    def with_names(self, names: NameMap) -> OnnxModel:
        renamed = self._without("_named") if self.names_are_inferred else copy.copy(self)
        renamed.name_map = names
        return renamed

    def named_after(self, others: Sequence[Model], batch: Batch) -> OnnxModel:
        named = self._without("_tapper")  # so its sessions end with the analysis
        if self.names_are_inferred:
            guide = self._guide_among(others, batch)
            named._named = _Named(*name_layers(self.file, guide, self.name_map))
        named.name_map = NameMap()  # the layer ids include the renaming now
        return named

    def output_name(self, path: str) -> str:
        return path or nodes.real_outputs(self.graph)[self.output_paths.index(path)].name or ""

    def layer_graph(self, batch: Batch) -> LayerGraph:
        return self._named.structure[0]

    def quantizers(self, batch: Batch) -> list[Quantizer]:
        return list(self._named.quantizers)

    def before_rounding(self, batch: Batch) -> dict[str, list[Tensor]]:
        probes = self._named.activations[1]
        filling = Filling.of(batch, self.fixed_batch_size)
        points = [probe.point for probe in probes.values()]
        tensors, _ = self._tapper.run(self.feed(batch), points)
        return {
            name: [probe.meant_for_rounding(tensor)]
            for (name, probe), tensor in zip(probes.items(), map(filling.cut, tensors), strict=True)
            if tensor is not None
        }

    def read_tensors(self, batch: Batch, names: Sequence[str]) -> list[Tensor]:
        """Runs a batch and returns the named graph tensors, without dequantizing them."""
        return self._tapper.run(
            self.feed(batch, fill=False), [TapPoint(name, None) for name in names]
        )[0]

    def flat_inputs(self, batch: Batch) -> list[Tensor]:
        if self.cache_names and MASK in batch.named and has_grouped_attention(self.proto):
            batch = unmasked(batch)
        return super().flat_inputs(completed(batch, self.inputs) if self.cache_names else batch)

    def step(self, tokens: Tensor, past: Past | None = None) -> tuple[Tensor, Past]:
        """Runs a language model on tokens that follow `past`. Returns the logits and the new
        cache."""
        batch = completed(Batch((tokens,), (TOKENS,)), self.inputs, past)
        results = self._results(self._tapper.run(self.feed(batch, fill=False))[1])
        cache = {name: results.pop(present) for name, present in self.cache_names.items()}
        return results.get("logits", next(iter(results.values()))), cache

    def feed(self, batch: Batch, fill: bool = True) -> dict[str, np.ndarray]:
        """A session's inputs for a batch, padded to the file's batch size if that is fixed."""
        batch = Filling.of(batch, self.fixed_batch_size).fill(batch) if fill else batch
        tensors = zip(self.inputs, self.flat_inputs(batch), strict=True)
        return {spec.name: tensor.contiguous().numpy() for spec, tensor in tensors}

    def weights(self) -> dict[str, Weight]:
        self.file.require_unchanged()
        if self.is_large:
            self.unload()  # an idle session holds a copy of all the weights
        return dict(self.stored_weights())

    def stored_weights(self) -> dict[str, OnnxWeight]:
        return onnx_weights(self.graph, self._named.weight_names)

    def parameter_count(self) -> int:
        stated = int(self._notes.get(PARAMETERS_KEY, 0))
        return stated or count_parameters(self.stored_weights().values())

    @property
    def has_half_weights(self) -> bool:
        halves = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
        return any(value.dtype in halves for value in self._as_written.initializers.values())

    def size_bytes(self) -> int:
        return stored_bytes(self._as_written)

    @property
    def is_large(self) -> bool:
        """Whether saving memory matters more than the time that it takes to restart a session.

        The limit is lower for a language model, since one window of text takes longer than a
        restart.
        """
        return self.size_bytes() > (_LARGE_DECODER_BYTES if self.cache_names else _LARGE_BYTES)

    def file_bytes(self) -> int:
        return self.file.disk_bytes()

    def content(self) -> str:
        return self.file.sha256()

    def on(self, device: str) -> OnnxModel:
        device = self.resolve_device(device)
        if device == self.device:
            return self
        self.require_device(device)
        moved = self._without("_tapper")
        moved.device = device
        moved.load()  # only starting a session shows whether the device can run it
        return moved

    def load(self) -> None:
        """Starts the session before the first run. Raises InputError if the runtime refuses the
        model."""
        self._tapper.load()

    def unload(self) -> None:
        """Closes its sessions, which its copies share. The next run starts a new one."""
        self._tapper.unload()

    def with_runtime(self, runtime: Runtime) -> Self:
        if runtime == self.backend or self.form not in runtime.forms:
            return self
        changed = self._without("_tapper")
        changed._backend = cast("FileRuntime", runtime)
        return changed

    def require_onnx(self, work: str) -> None:
        """Raises InputError if the graph is only a view of a file in another format."""

    def on_onnxruntime(self) -> Self:
        """This model on onnxruntime, the reference for what a file means. Its options there are
        kept."""
        self.require_onnx("onnxruntime")
        return self if self.runtime == "onnxruntime" else self.with_runtime(built_in("onnxruntime"))

    def simulation(self) -> OnnxModel:
        """The model with graph optimisation off, so that no fused integer kernel runs or
        saturates."""
        plain = self.with_runtime(built_in("onnxruntime"))._without("_tapper")
        plain.device = "cpu"
        return plain.with_options(session_options={"graph_optimization_level": "disable"})

    @property
    def taps_are_slow(self) -> bool:
        return self.is_large

    def qat_weights(self) -> GraphModel | None:
        return self._qat_weights

    def with_qat_weights(self, qat_weights: GraphModel | None) -> OnnxModel:
        joined = copy.copy(self)
        joined._qat_weights = qat_weights
        return joined

    def also_fitted_on(self, digests: Collection[bytes]) -> OnnxModel:
        """A copy of our own export that also records these samples, in its file's metadata too."""
        provenance = replace(self.provenance, fitted_on=self.provenance.fitted_on | set(digests))
        proto = copy.deepcopy(self.proto)
        notes = self._notes | {PROVENANCE_KEY: provenance.to_json(self.size_bytes())}
        onnx.helper.set_model_props(proto, notes)
        file = replace(self.file, proto=proto, read_bytes=None)
        noted = OnnxModel(file, provenance, self._qat_weights, self.source_lines)
        return noted.with_runtime(self.backend)

    def save(self, folder: Path | str) -> Path:
        """Saves into a folder, or to a path that ends in `suffix`. Returns the file's path."""
        path = self._file_to_save(folder, self.suffix)
        if self._qat_weights is not None:
            self._qat_weights.save_as_qat_weights(path)
        return self.file.write(path)

    @cached_property
    def _named(self) -> _Named:
        """Names the layers of another tool's file, from the hints in the file alone."""
        return _Named(*name_layers(self.file, Guide(), self.name_map))

    @cached_property
    def _tapper(self) -> Tapper:
        tapper = self.backend.tapper(self.file, self.device)
        tapper.is_large = self.is_large
        return tapper

    def _without(self, cached: str) -> Self:
        other = copy.copy(self)
        vars(other).pop(cached, None)
        return other

    def _guide_among(self, others: Sequence[Model], batch: Batch) -> Guide:
        """Picks the model to take names from: a file with the same node names, or else the
        first."""
        files = [it for it in others if isinstance(it, OnnxModel) and not it.name_map]
        for other in () if self.name_map else files:
            if other._notes.get(NAMED_AFTER_KEY) == self.file.outline():
                return Guide()
            if relative := relative_of(self._raised, other.graph, other.output_paths):
                return Guide(other.layer_graph(batch), relative)
        graphs = (it.name_map.rename_layer_graph(it.layer_graph(batch))[0] for it in others)
        return Guide(next(graphs, None))

    def _trace(self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor]) -> Trace:
        points = self._named.structure[1] if taps or forced else {}
        pieces: dict[str, list[Tap]] = {}  # groups the linears that are concatenated
        for tap in sorted(forced, key=lambda tap: points[tap].part or ()):
            name = points[tap].name if points[tap].part else repr(tap)
            pieces.setdefault(name, []).append(tap)
        replacements = [
            (point, torch.cat([forced[it] for it in (tap, *rest)], -1) if rest else forced[tap])
            for tap, *rest in pieces.values()
            for point in (points[tap], *points[tap].copies)
        ]
        layers, outputs = self._tapper.run(
            self.feed(batch, fill=False), [points[t] for t in taps], replacements
        )
        results = self._results(outputs)
        wanted = zip(self.output_paths, nodes.real_outputs(self._raised), strict=True)
        by_path = {path: results[str(value.name)] for path, value in wanted}
        read = ((tap, it, points[tap].part) for tap, it in zip(taps, layers, strict=True))
        return Trace({tap: part.of(it, -1) if part else it for tap, it, part in read}, by_path)

    def _results(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return {it.name: own for it, own in zip(self.proto.graph.output, outputs, strict=True)}


def has_kv_cache(model: Model) -> TypeGuard[OnnxModel]:
    """Whether the model is a language model's file, with a key-value cache."""
    return isinstance(model, OnnxModel) and bool(model.cache_names)
