"""Lowers a torch graph to an ExecuTorch program, and delegates all that it can to XNNPACK."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule

from pipeline.core import progress
from pipeline.models.graph.program import call_structure, examples_of
from pipeline.runtimes.executorch import library
from pipeline.runtimes.executorch.notes import Notes
from pipeline.runtimes.executorch.patterns import as_views, for_xnnpack

Shapes = Sequence[tuple[int, ...]]  # the largest shape that each input may have


@dataclass(frozen=True)
class Lowered:
    content: bytes
    notes: dict[str, Any]  # JSON, saved beside the program


def lower(module: GraphModule, shapes: Shapes) -> Lowered:
    library.bindings()
    progress.announce("lowering to ExecuTorch")
    with library.refusing("lower the model"), (notes := Notes()).listening():
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.backends.xnnpack.utils.configs import get_xnnpack_edge_compile_config
        from executorch.exir import to_edge_transform_and_lower

        program = to_edge_transform_and_lower(
            exported(for_xnnpack(module), shapes),
            transform_passes=[as_views, notes.number],
            partitioner=[XnnpackPartitioner()],
            compile_config=get_xnnpack_edge_compile_config(),
        ).to_executorch()
        return Lowered(bytes(program.buffer), notes.of(program))


def examples(module: GraphModule, shapes: Shapes) -> dict[Tensor, list[int]]:
    """A tensor of ones for each input, with its dynamic axes other than the batch. These axes keep
    the lengths of the export, since their upper bound may exceed the model's positions."""
    found = {}
    for (given, axes), largest in zip(examples_of(module).items(), shapes, strict=True):
        lengths = (*largest[:1], *map(min, given.shape[1:], largest[1:]))
        found[given.new_ones(lengths)] = [axis for axis in axes if axis]
    return found


def exported(module: GraphModule, shapes: Shapes) -> ExportedProgram:
    """Export with a fixed batch size, since XNNPACK takes no reshape or slice of a dynamic length.
    Memory is planned in advance, so every other dynamic axis needs an upper bound."""
    given, open_axes = examples(module, shapes), ShapesCollection()
    for (tensor, axes), largest in zip(given.items(), shapes, strict=True):
        open_axes[tensor] = {axis: Dim.AUTO(max=largest[axis]) for axis in axes}
    args, kwargs = call_structure(module, list(given))
    with torch.no_grad():
        return torch.export.export(module, args, kwargs, dynamic_shapes=open_axes, strict=False)
