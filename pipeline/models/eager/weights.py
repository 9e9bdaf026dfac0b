"""An eager module's stored tensors, as its layers use them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn

from pipeline.models import torchao_tensors
from pipeline.models.base import Weight
from pipeline.models.eager.forms import has_packed_kernels
from pipeline.models.eager.fx import is_scale_name, packed_stems
from pipeline.models.eager.layout import Layout, ancestors, join
from pipeline.models.state import frozen, is_quantizer, is_torchao_fake_quantizer
from pipeline.models.torch_ao import modules as ao
from pipeline.models.torch_ao import weights as ao_weights


def stored_tensors(layout: Layout) -> dict[str, Weight]:
    """The stored tensors under the float model's names. Call it inside `frozen`."""
    found: dict[str, Weight] = {}
    for module, path in layout.paths.items():
        is_plain = layout.modules.get(path) is module or layout.graphs.get(path) is module
        if is_plain and not (ao.is_stub(module) or _is_part_of_a_layer(layout, path)):
            found.update({join(path, name): item for name, item in _own(module).items()})
    for path in layout.graphs:
        _settle_graph(layout, path, found)
    for path, module in layout.modules.items():
        if ao_weights.is_rebuilt(module):
            stem = f"{path}." if path else ""
            own = {n.removeprefix(stem): found.pop(n) for n in list(found) if n.startswith(stem)}
            found.update(
                {stem + n: item for n, item in ao_weights.float_names(module, own).items()}
            )
    return found


def parameter_count(layout: Layout) -> int:
    """The number of parameters. Tied weights count once, and those of quantizers do not count."""
    of_quantizers = {p for module in layout.quantizers.values() for p in module.parameters()}
    plain = sum(p.numel() for p in layout.root.parameters() if p not in of_quantizers)
    return plain + sum(item.shape.numel() for item in _packed(layout).values())


def size_bytes(layout: Layout) -> int:
    tensors = {
        id(tensor): tensor
        for module in layout.paths
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    plain = sum(map(torchao_tensors.stored_bytes, tensors.values()))
    return plain + sum(packed_bytes(layout).values())


def packed_bytes(layout: Layout) -> dict[str, int]:
    """The sizes, by name, of the packed weights, which are neither parameters nor buffers."""
    return {name: item.packed_bytes for name, item in _packed(layout).items()}


def _packed(layout: Layout) -> dict[str, Weight]:
    if not has_packed_kernels(layout.root):
        return {}
    with frozen(layout.root):
        return {name: item for name, item in stored_tensors(layout).items() if item.packed_bytes}


def _is_part_of_a_layer(layout: Layout, path: str) -> bool:
    return bool(path) and any(ao.layer_kind(layout.modules.get(p)) for p in ancestors(path))


def _own(module: nn.Module) -> dict[str, Weight]:
    layer = ao.first_layer(module)
    found = dict(_plain(layer))
    quantizer = getattr(layer, "weight_fake_quantizer", None)
    if quantizer is not None and is_torchao_fake_quantizer(quantizer):
        found["weight"] = torchao_tensors.fake_quantized(layer.weight, quantizer)
    return ao_weights.layer_weights(module, found) if ao.is_layer(module) else found


def _plain(module: nn.Module) -> Iterator[tuple[str, Weight]]:
    computed = getattr(module, "weight", None)  # pruning or a parametrization may compute it
    is_stored = "weight" in module._parameters or "weight" in module._buffers
    for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
        is_quantized = torchao_tensors.is_quantized(tensor)
        yield (
            name,
            torchao_tensors.unpack(tensor) if is_quantized else Weight(tensor.detach().cpu()),
        )
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_floating_point():
            yield name, Weight(buffer.detach().cpu(), is_buffer=True)
    if not is_stored and isinstance(computed, Tensor) and computed.is_floating_point():
        yield "weight", Weight(computed.detach().cpu(), is_buffer=True)


def _settle_graph(layout: Layout, path: str, found: dict[str, Weight]) -> None:
    """Corrects `found` for an FX graph, which keeps scales, packed weights and quantizers as
    nodes."""
    graph = layout.graphs[path]
    for attribute, stem in packed_stems(layout, path).items():
        pair = ao_weights.packed_pair(getattr(graph, attribute))
        found.update({f"{stem}{role}": item for role, item in pair.items()})
    for node in graph.graph.find_nodes(op="get_attr"):
        name = layout.traced_path(path, str(node.target))
        users = (graph.get_submodule(str(u.target)) for u in node.users if u.op == "call_module")
        quantizer = next(filter(is_quantizer, users), None)
        if is_scale_name(str(node.target)):
            found.pop(name, None)
        elif quantizer is not None and name in found:
            found[name] = ao_weights.fake_quantized(found[name].values, quantizer)
