"""Finds each layer's main kernel on ExecuTorch, and why it is not an integer kernel."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from pipeline.models.graph import nodes
from pipeline.models.layer_graph import WEIGHTED, Key
from pipeline.models.layer_ids import layer_id_of
from pipeline.models.scopes import Scope
from pipeline.runtimes.executorch import library, operators
from pipeline.runtimes.executorch.model import PteFile
from pipeline.runtimes.executorch.operators import Node, op_of
from pipeline.runtimes.executorch.profile import UNPAIRED, Kernel, recorded
from pipeline.runtimes.readings import (
    Cause,
    FloatKind,
    Kernels,
    LayerKernel,
    NodeKernel,
    Value,
    is_heavy,
)

_WORK = ("integer", "float")
CAUSES = {
    "not_delegated": Cause(
        "XNNPACK did not take the layer, so it runs on ExecuTorch's slow portable float kernel",
        "The `deploy_device` analysis gives XNNPACK's reason. Change the layer, or leave it in "
        "float with a recipe override.",
    ),
    "float_input": Cause(
        "the weights are quantized but the input is not",
        "This saves space but not time. For speed, quantize the activations too.",
    ),
}


def kernels(model: PteFile) -> Kernels:
    """XNNPACK reports its kernels only after a run, so this runs the program once."""
    program, method = operators.read(model), library.Method(model.program, profiles=True)
    method(model.ones())
    ((_, run),) = recorded(method, program)
    by_layer: dict[Key, list[Kernel]] = defaultdict(list)
    for kernel in (it for it in run if it.members):
        by_layer[kernel.members[-1].key].append(kernel)
    rounded, counted = set(_with_rounded_weights(model)), set[Value]()
    working = (own for own in by_layer.values() if any(it.role != "conversion" for it in own))
    counts = {
        "quantized_layers": sum(map(_is_quantized_product, program.operators)),
        "integer_kernels": sum(it.role == "integer" and is_heavy(op_of(it.name)) for it in run),
        "kernels": dict(Counter(it.name for it in run)),
    }
    layers = [_layer(own, model, rounded, counted) for own in working]
    if any(not it.sources and it.role in _WORK for it in run):
        left = {it.members[-1].key: it for it in program.operators if it.role in _WORK}
        seen = {(it.layer, it.call) for it in layers}
        layers += [_unpaired(node) for key, node in left.items() if key not in seen]
    return Kernels(layers, [_node(n, it) for n, it in enumerate(run)], counts, CAUSES)


def _unpaired(node: Node) -> LayerKernel:
    scope = Scope.of(node.members)
    names = node.members[-1].layer, list(scope.covers), scope.call, scope.op, node.op
    return LayerKernel(*names, None, None, "xnnpack", [], UNPAIRED, [], [])


def _provider(kernel: Kernel) -> str:
    return "portable" if "::" in kernel.name else "xnnpack"


def _node(position: int, kernel: Kernel) -> NodeKernel:
    layer, call = kernel.members[-1].key if kernel.members else (None, None)
    return NodeKernel(str(position), layer, call, kernel.name, kernel.role, _provider(kernel))


def _with_rounded_weights(model: PteFile) -> Iterator[Key]:
    """The layers whose weights the source graph quantizes. The program stores those weights as
    floats if the layer computes in float."""
    for node in graph.module.graph.nodes if (graph := model.source_graph()) else ():
        is_rounded = nodes.op_kind(node) in WEIGHTED and nodes.is_dequantize(node.args[1])
        if is_rounded and (layer_id := layer_id_of(node)):
            yield layer_id.key


def _stored(value: Value) -> Value:
    """Follow conversions and reshapes back to the stored tensor, or as far as they lead."""
    writer = value.writer
    passes_on = isinstance(writer, Node) and writer.role in ("conversion", "other")
    return _stored(writer.inputs[0]) if writer and passes_on and writer.inputs else value


def _is_quantized_product(node: Node) -> bool:
    weight = _stored(node.inputs[1]) if is_heavy(node.op) else None
    return weight is not None and weight.stored_bytes > 0 and operators.is_quantized(weight)


def _layer(
    own: Sequence[Kernel], model: PteFile, rounded: Collection[Key], counted: set[Value]
) -> LayerKernel:
    def importance(kernel: Kernel) -> tuple[int, ...]:
        """A layer counts as integer only if none of its quantized products falls back."""
        node, role = kernel.sources[0], kernel.role
        falls_back = role == "float" and _is_quantized_product(node)
        # Picks the lookup of the table over that of its scales.
        table = node.inputs[0].stored_bytes if node.op == "Gather" else 0
        return is_heavy(node.op), falls_back, table, *(role == it for it in (*_WORK, "other"))

    main = max(own, key=importance)
    node, scope, others = main.sources[0], Scope.of(main.members), [k for k in own if k is not main]
    kind: FloatKind | None
    reason, kind, causes = None, None, []
    if importance(main)[1]:
        causes = ["not_delegated" if node.partition is None else "float_input"]
        reason, kind = "; ".join(filter(None, (CAUSES[causes[0]].reason, node.reason))), "fallback"
    elif main.role != "integer":
        reason, kind = _why_float(main, model, rounded)
    stored = {value for it in own for source in it.sources for value in source.inputs} - counted
    counted |= stored
    return LayerKernel(
        layer=main.members[-1].layer,
        covers=list(scope.covers),
        call=scope.call,
        type=scope.op,
        op=node.op,
        kernel=main.name,
        integer=main.role == "integer",
        provider=_provider(main),
        causes=causes,
        reason=reason,
        other_kernels=[it.name for it in others if it.role in _WORK],
        conversions=[it.name for it in others if it.role == "conversion"],
        float_kind=kind,
        stored_bytes=sum(value.stored_bytes for value in stored),
    )


def _why_float(
    kernel: Kernel, model: PteFile, rounded: Collection[Key]
) -> tuple[str, FloatKind | None]:
    node, key = kernel.sources[0], kernel.members[-1].key
    stored = [it for it in map(_stored, node.inputs) if it.stored_bytes and "float" in it.dtype]
    if model.provenance.precision == "float":
        return "the model is float", None
    if node.op == "Gather" and any(len(it.shape) > 1 for it in stored):
        return "the embedding table is not quantized", "left_float"
    if kernel.role != "float":
        return (
            "the layer only moves, selects or converts values, or works on indices and masks",
            None,
        )
    if key.call in model.provenance.float_layers.get(key.layer, ()):
        return "the recipe leaves this layer in float", "left_float"
    if key in rounded:
        return (
            "the layer computes in float, and its quantized weights are stored as floats",
            "float_arithmetic",
        )
    if is_heavy(node.op) and stored:
        return "its weights are not quantized", "left_float"
    has_integer_form = node.op in (*model.support.operators, "MaxPool", "ReduceMean")
    if has_integer_form and node.partition is not None:
        return "an input or its output is not quantized", "not_rounded"
    return "ExecuTorch has no integer kernel for this layer", "no_integer_form"
