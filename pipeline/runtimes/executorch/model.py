"""The `.pte` form. A program holds no layer names, so those come from the graph that it was
lowered from, which is also its simulation."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from torch import Tensor

from pipeline.core.errors import InputError, with_home
from pipeline.data.batch import Batch, InputSpec
from pipeline.models.base import Model, Trace, Weight
from pipeline.models.exported import ExportedModel
from pipeline.models.graph.model import GraphModel
from pipeline.models.layer_graph import LayerGraph, Tap
from pipeline.models.nested import flatten
from pipeline.models.quant_params import Quantizer
from pipeline.runtimes.executorch.library import Method
from pipeline.runtimes.executorch.lowering import Shapes, lower

if TYPE_CHECKING:
    from pipeline.runtimes.base import Runtime

GRAPH_SUFFIX = ".graph"  # a .pt2, named so that it is not taken for the model


class PteModel(ExportedModel):
    form = "pte"
    taps_recompile = True

    def __init__(
        self, runtime: Runtime, graph: GraphModel, shapes: Shapes, content: bytes | None = None
    ) -> None:
        """Without its `content` it is lowered when that is first needed, which takes long."""
        self._backend, self.graph, self.shapes = runtime, graph, shapes
        self._lowered = [content] if content else []  # its copies share this
        self.provenance, self.name_map = graph.provenance, graph.name_map
        self.inputs = [
            InputSpec(spec.name, spec.dtype, (*largest[:1], *(spec.shape or ())[1:]))
            for spec, largest in zip(graph.inputs, shapes, strict=True)
        ]

    @property
    def backend(self) -> Runtime:
        return self._backend

    @property
    def program(self) -> bytes:
        """The file's bytes."""
        if not self._lowered:
            self._lowered.append(lower(self.graph.module, self.shapes))
        return self._lowered[0]

    def source_graph(self) -> GraphModel:
        return self.graph

    def with_graph(self, graph: GraphModel) -> PteModel:
        return PteModel(self.backend, graph, self.shapes)

    def with_runtime(self, runtime: Runtime) -> Self:
        if runtime == self.backend or self.form not in runtime.forms:
            return self
        changed = copy.copy(self)
        changed._backend = runtime
        return changed

    def flat_inputs(self, batch: Batch) -> list[Tensor]:
        tensors = super().flat_inputs(batch)
        for spec, tensor, largest in zip(self.inputs, tensors, self.shapes, strict=True):
            if any(n > most for n, most in zip(tensor.shape, largest, strict=True)):
                raise InputError(
                    f"the program's memory is planned for '{spec.name}' up to {list(largest)}, and "
                    f"here it is {list(tensor.shape)}. Make it with a greater runtime.max_length."
                )
        return tensors

    def _trace(self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor]) -> Trace:
        flat = self._method(self.flat_inputs(batch))
        return Trace({}, flatten(self.graph.module.graph.process_outputs(flat)))

    def layer_graph(self, batch: Batch) -> LayerGraph:
        return self.graph.layer_graph(batch)

    def weights(self) -> dict[str, Weight]:
        return self.graph.weights()

    def quantizers(self, batch: Batch) -> list[Quantizer]:
        return self.graph.quantizers(batch)

    def before_rounding(self, batch: Batch) -> dict[str, list[Tensor]]:
        return self.graph.before_rounding(batch)

    def qat_weights(self) -> Model | None:
        return self.graph.qat_weights() if self.provenance.precision == "quantized" else None

    @property
    def has_half_weights(self) -> bool:
        return self.graph.has_half_weights

    def size_bytes(self) -> int:
        return len(self.program)

    def file_bytes(self) -> int:
        return len(self.program)

    def content(self) -> str:
        return hashlib.sha256(self.program).hexdigest()

    def on(self, device: str) -> PteModel:
        self.require_device(self.resolve_device(device))
        return self

    def unload(self) -> None:
        if "_method" in vars(self):
            self._method.unload()

    def save(self, folder: Path | str) -> Path:
        """Into a folder, or as the file that a path ending in .pte names."""
        path, program = with_home(folder), self.program
        path = path if path.suffix.lower() == ".pte" and not path.is_dir() else path / "model.pte"
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(tuned := self.qat_weights(), GraphModel):
            tuned.save_as_qat_weights(path.parent)
        self.graph.write(path.with_name(path.name + GRAPH_SUFFIX))
        path.write_bytes(program)
        return path

    @cached_property
    def _method(self) -> Method:
        return Method(self.program)
