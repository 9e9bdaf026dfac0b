"""The `.pte` form. A program holds no layer names, so those come from the graph that it was
lowered from, which is also its simulation."""

from __future__ import annotations

import copy
import hashlib
import json
import zipfile
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, Data, InputSpec
from pipeline.models.base import Model, Trace, Weight
from pipeline.models.export_check import HALF_PRECISION_DB, OTHER_KERNELS_DB, require_alike
from pipeline.models.exported import ExportedModel
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.quantizers import without_quantizers
from pipeline.models.layer_graph import LayerGraph, Tap
from pipeline.models.nested import flatten
from pipeline.models.quant_params import Quantizer
from pipeline.runtimes.executorch.library import Method
from pipeline.runtimes.executorch.lowering import Lowered, Shapes, examples, lower
from pipeline.runtimes.executorch.taps import Tapper, simulation

if TYPE_CHECKING:
    from pipeline.runtimes.base import Runtime

GRAPH_SUFFIX = ".graph"  # a .pt2, named so that it is not taken for the model
# An entry of that file, with the program's hash and notes.
_PROGRAM_ENTRY = "quantscope.program.json"


class PteFile(ExportedModel):
    """The part of a `.pte` model that needs only the program, and not its source graph."""

    form = "pte"

    _backend: Runtime
    shapes: Shapes
    dim_orders: Sequence[tuple[int, ...]]  # for each input, the order of its axes in memory

    @property
    @abstractmethod
    def program(self) -> bytes:
        """The file's bytes."""

    @property
    def backend(self) -> Runtime:
        return self._backend

    def with_runtime(self, runtime: Runtime) -> Self:
        if runtime == self.backend or self.form not in runtime.forms:
            return self
        changed = copy.copy(self)
        changed._backend = runtime
        return changed

    def flat_inputs(self, batch: Batch) -> list[Tensor]:
        """Copy the inputs to the program's layout. ExecuTorch would misread any other layout
        silently."""
        tensors, given = [], super().flat_inputs(batch)
        for spec, it, largest, order in zip(
            self.inputs, given, self.shapes, self.dim_orders, strict=True
        ):
            if any(n > most for n, most in zip(it.shape, largest, strict=True)):
                raise InputError(
                    f"the program's memory is planned for '{spec.name}' up to the shape "
                    f"{list(largest)}, but this batch has {list(it.shape)}. Shorten the data, or "
                    "make the program again with a larger runtime.max_length."
                )
            tensors.append(torch.empty_permuted(it.shape, order, dtype=it.dtype).copy_(it))
        return tensors

    def ones(self, samples: int | None = None) -> list[Tensor]:
        """Inputs for a run without data. Ones are valid as token ids, and as a mask."""
        shapes = [(samples or it[0], *it[1:]) if it else it for it in self.shapes]
        specs = zip(self.inputs, shapes, self.dim_orders, strict=True)
        return [torch.empty_permuted(n, order, dtype=it.dtype).fill_(1) for it, n, order in specs]

    def size_bytes(self) -> int:
        return len(self.program)

    file_bytes = size_bytes

    def content(self) -> Any:
        return hashlib.sha256(self.program).hexdigest()

    def on(self, device: str) -> Self:
        self.require_device(self.resolve_device(device))
        return self

    def unload(self) -> None:
        if "_method" in vars(self):
            self._method.unload()

    def save(self, folder: Path | str) -> Path:
        """Save into a folder, or to a path that ends in `.pte`."""
        path, program = self._file_to_save(folder, ".pte"), self.program
        path.write_bytes(program)
        return path

    @cached_property
    def _method(self) -> Method:
        return Method(self.program)


class PteModel(PteFile):
    taps_recompile = taps_are_slow = True

    def __init__(
        self,
        runtime: Runtime,
        graph: GraphModel,
        shapes: Shapes,
        checks: Sequence[Data] = (),
        lowered: Lowered | None = None,
    ) -> None:
        """Lowering is slow, so it happens on first use. The program is then compared with the graph
        on each of the `checks`."""
        self._backend, self.graph, self.shapes, self._checks = runtime, graph, shapes, checks
        self._lowered = [lowered] if lowered else []  # a list, so that copies of the model share it
        self._tapper = Tapper(graph, shapes)  # copies share this too
        self.provenance, self.name_map = graph.provenance, graph.name_map
        self.dim_orders = [tuple(range(len(largest))) for largest in shapes]
        self.inputs = [
            InputSpec(spec.name, spec.dtype, (*largest[:1], *(spec.shape or ())[1:]))
            for spec, largest in zip(graph.inputs, shapes, strict=True)
        ]

    @property
    def lowered(self) -> Lowered:
        if not self._lowered:
            lowered = lower(self.graph.module, self.shapes)
            self._require_as_graph(PteModel(self.backend, self.graph, self.shapes, (), lowered))
            self._lowered.append(lowered)
        return self._lowered[0]

    def _require_as_graph(self, made: PteModel) -> None:
        """Refuse a program whose outputs differ from the graph's. A quantized program may differ by
        as much as quantizing the activations changes the graph."""

        @cache
        def unrounded() -> GraphModel:
            return GraphModel(without_quantizers(self.graph.module, True), self.provenance)

        what, expected = "the program that ExecuTorch made", self.graph.run
        least_db = HALF_PRECISION_DB if self.has_half_weights else OTHER_KERNELS_DB
        for data in self._checks:
            require_alike(what, made, expected, lambda it: unrounded().run(it), data, least_db)

    @property
    def program(self) -> bytes:
        return self.lowered.content

    def ones(self, samples: int | None = None) -> list[Tensor]:
        return list(examples(self.graph.module, self.shapes))

    def flat_inputs(self, batch: Batch) -> list[Tensor]:
        if self.fixed_batch_size not in (None, len(batch)):
            raise InputError(
                f"the program was made only for batches of {self.fixed_batch_size}. Make one for "
                f"this size with runtime.batch_size={len(batch)}."
            )
        return super().flat_inputs(batch)

    def source_graph(self) -> GraphModel:
        return self.graph

    def with_graph(self, graph: GraphModel, data: Data | None = None) -> PteModel:
        same = graph is self.graph
        changed = copy.copy(self) if same else PteModel(self.backend, graph, self.shapes)
        changed._checks = self._checks if data is None else smallest_and_largest_first(data)
        return changed

    def _trace(self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor]) -> Trace:
        if taps or forced:
            return self._tapper.trace(self.flat_inputs(batch), taps, forced)
        flat = self._method(self.flat_inputs(batch))
        return Trace({}, flatten(self.graph.module.graph.process_outputs(flat)))

    def simulation(self) -> GraphModel:
        return simulation(self.graph)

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

    def content(self) -> Any:
        """Includes the layer names, since graphs that differ only in names give the same
        program."""
        members = self.graph.layer_graph(Batch(())).members()
        return super().content(), [it.layer for it in members]

    def save(self, folder: Path | str) -> Path:
        path = super().save(folder)
        if isinstance(tuned := self.qat_weights(), GraphModel):
            tuned.save_as_qat_weights(path)
        facts = json.dumps({"sha256": super().content(), "notes": self.lowered.notes})
        self.graph.write(path.with_name(path.name + GRAPH_SUFFIX), {_PROGRAM_ENTRY: facts})
        return path


def as_saved(content: bytes, graph_file: Path) -> Lowered | None:
    """The program with its saved notes, or None if the graph file belongs to another program."""
    try:
        with zipfile.ZipFile(graph_file) as archive:
            (entry,) = (it for it in archive.namelist() if it.endswith(_PROGRAM_ENTRY))
            facts = json.loads(archive.read(entry))
    except (FileNotFoundError, ValueError, zipfile.BadZipFile):
        return None
    is_its_own = facts["sha256"] == hashlib.sha256(content).hexdigest()
    return Lowered(content, facts["notes"]) if is_its_own else None


def smallest_and_largest_first(data: Data) -> list[Data]:
    """The data sorted by size in both directions, so that checks see the smallest and the largest
    samples first. Data of one shape is returned as it is."""
    if not any(data.varying_axes):
        return [data]
    by_size = sorted(data.indices, key=lambda index: data.source.shapes(index)[0].numel())
    return [replace(data, indices=it) for it in (by_size, by_size[::-1])]
