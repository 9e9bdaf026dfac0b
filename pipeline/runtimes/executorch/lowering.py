"""Lowers a torch graph to an ExecuTorch program, with all that XNNPACK takes delegated to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from pipeline.core import progress
from pipeline.models.graph.program import call_structure, is_dynamic
from pipeline.runtimes.executorch import library
from pipeline.runtimes.executorch.notes import Notes
from pipeline.runtimes.executorch.patterns import as_views, for_xnnpack

Shapes = Sequence[tuple[int, ...]]  # the largest that each input may have


@dataclass(frozen=True)
class Lowered:
    content: bytes
    notes: dict[str, Any] = field(default_factory=dict)  # JSON, saved beside the program


def lower(module: GraphModule, shapes: Shapes) -> Lowered:
    library.bindings()
    progress.announce("lowering to ExecuTorch")
    with library.refusing("lower the model"):
        notes = Notes()
        with notes.listening():
            program = to_edge(exported(for_xnnpack(module), shapes), notes).to_executorch()
        return Lowered(bytes(program.buffer), notes.of(program))


def exported(module: GraphModule, shapes: Shapes) -> ExportedProgram:
    """The batch is fixed, since XNNPACK takes no reshape or slice with an open length. Memory is
    planned ahead, so any other open axis needs a bound."""
    examples, open_axes = [], ShapesCollection()
    for node, largest in zip(module.graph.find_nodes(op="placeholder"), shapes, strict=True):
        given = node.meta["val"]
        axes = [axis for axis, n in enumerate(given.shape) if axis and is_dynamic(n)]
        lengths = list(largest)
        for axis in axes:
            lengths[axis] = min(given.shape[axis].node.hint or largest[axis], largest[axis])
        examples.append(torch.zeros(lengths, dtype=given.dtype))
        open_axes[examples[-1]] = {axis: Dim.AUTO(max=largest[axis]) for axis in axes}
    args, kwargs = call_structure(module, examples)
    with torch.no_grad():
        return torch.export.export(module, args, kwargs, dynamic_shapes=open_axes, strict=False)


def to_edge(program: ExportedProgram, notes: Notes) -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils import configs
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(
        program,
        transform_passes=[as_views, notes.number],
        partitioner=[XnnpackPartitioner()],
        compile_config=configs.get_xnnpack_edge_compile_config(),
    )
