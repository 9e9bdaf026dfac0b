"""A model as onnxruntime offers it to a provider, which is after its basic optimisations.

These change the partitions: they expand HardSwish, fuse a MatMul and an Add into a Gemm, and copy
quantizers across reshapes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.models.layer_graph import Member
from pipeline.models.onnx import nodes
from pipeline.models.onnx.model import OnnxModel
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, running
from pipeline.runtimes.onnxruntime.runtime import OnnxRuntime


@dataclass(frozen=True)
class Offered:
    model: OnnxModel
    # Keyed by a node's first output, since the runtime drops the layer ids.
    members: Mapping[str, tuple[Member, ...]] = field(default_factory=dict)

    def members_of(self, node: ir.Node) -> tuple[Member, ...]:
        return self.members.get(str(node.outputs[0].name)) or nodes.layer_id_of(node).members


@contextmanager
def offered(model: OnnxModel, lengths: Mapping[str, Sequence[int]]) -> Iterator[Offered]:
    """`lengths` fixes the leading axes of each input. The weights are valid only inside the
    context."""
    named = _named_lengths(model, lengths)

    def fix_axes(options: Any) -> None:
        for name, length in named.items():
            options.add_free_dimension_override_by_name(name, length)

    basic = model.with_runtime(OnnxRuntime(session_options={"graph_optimization_level": "basic"}))
    with ExitStack() as stack:
        found = Offered(model)
        try:
            # The CPU lacks many float16 kernels, and would add casts that no provider is offered.
            if not _has_float16(model.written_graph):
                found = _untagged(stack.enter_context(running(basic, adjust=fix_axes)), named)
        except InputError:  # this build cannot run one of its operators, so it stays as written
            pass
        yield found


def _named_lengths(model: OnnxModel, lengths: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The length of each named axis. A name that is also used for an axis that stays dynamic, or
    for one of another length, is left out."""
    found: dict[str, set[int | None]] = defaultdict(set)
    for value in nodes.real_inputs(model.written_graph):
        fixed = dict(enumerate(lengths[str(value.name)]))
        for position, axis in enumerate(value.shape or ()):
            if not isinstance(axis, int) and axis.value:
                found[axis.value].add(fixed.get(position))
    return {name: n for name, (n, *others) in found.items() if n and not others}


def _has_float16(graph: ir.Graph) -> bool:
    values = (*graph.inputs, *graph.initializers.values())
    return any(value.dtype == ir.DataType.FLOAT16 for value in values)


def _untagged(run: RunGraph, named: Mapping[str, int]) -> Offered:
    assert run.file is not None  # the CPU provider compiles nothing
    copy = run.file.editable()
    for node in copy.graph.all_nodes():
        node.name = run.tags.untagged(node.name)
    for value in ir.convenience.create_value_mapping(copy.graph).values():
        if not value.is_initializer():
            value.name = run.tags.untagged(value.name)
        # Keep the exporter's shapes, which inference loses. Skip outputs, whose axes users may
        # name.
        if value.shape is not None and not value.is_graph_output():
            axes = (n if isinstance(n, int) else named.get(n.value or "", n) for n in value.shape)
            value.shape = ir.Shape(axes)
    members = {run.tags.untagged(it.node.outputs[0].name): it.members for it in run.nodes}
    return Offered(OnnxModel(replace(run.file, proto=ir.to_proto(copy))), members)
