"""Counts the calls of an eager model's leaf modules."""

from __future__ import annotations

from torch import nn

from pipeline.models.base import LeafRule, ModuleUse
from pipeline.models.eager.layout import ancestors
from pipeline.models.eager.structure import Structure
from pipeline.models.layer_graph import Kind
from pipeline.models.state import is_quantizer
from pipeline.models.torch_ao import modules as ao

# Known without a call, for those that are never called.
_INERT_MODULES = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Flatten)


def module_uses(structure: Structure, is_leaf: LeafRule | None) -> list[ModuleUse]:
    record, layer_graph = structure.record, structure.layer_graph
    if ao.is_layer(record.layout.modules.get("")):  # one layer, like a bare Linear
        return []
    inert = {m.layer for m in layer_graph.members() if m.kind in (Kind.IDENTITY, Kind.MOVE)}
    owners = {name.rpartition(".")[0] for name in record.stored_read}
    uses: dict[str, ModuleUse] = {}
    for path, module in record.layout.modules.items():
        if path and uses.keys().isdisjoint(ancestors(path)) and (is_leaf or _is_leaf)(module):
            is_inert = (path in inert or isinstance(module, _INERT_MODULES)) and not _rounds(module)
            calls, name = record.calls[path], type(module).__name__
            uses[path] = ModuleUse(path, name, calls, is_inert, path in owners)
    return list(uses.values())


def _rounds(module: nn.Module) -> bool:
    """A QuantStub changes nothing yet, but all its calls will share one range."""
    return ao.ao_name(module) in ("QuantStub", "Quantize")


def _is_leaf(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention) or ao.is_layer(module) or ao.is_functional(module):
        return True
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
        return False
    children = (child for name, child in module.named_children() if name != "parametrizations")
    return all(is_quantizer(child) for child in children)
