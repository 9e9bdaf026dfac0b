"""An eager model's layer graph, and where each tensor and quantizer appears in a run."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import nn

from pipeline.models.base import LeafRule, ModuleUse
from pipeline.models.eager.alignment import align, weight_names
from pipeline.models.eager.layout import ancestors
from pipeline.models.eager.record import Call, Conversion, Record, Value
from pipeline.models.eager.watch import Site
from pipeline.models.layer_graph import (
    Key,
    Kind,
    LayerGraph,
    LayerGraphBuilder,
    Member,
    Parameters,
    Step,
    Tap,
)
from pipeline.models.naming import Frame, Naming
from pipeline.models.quant_params import Part
from pipeline.models.state import is_quantizer
from pipeline.models.torch_ao import modules as ao

Owners = dict[Site, tuple[Member, ...]]  # the layer that each event belongs to
# These modules are known to change no values, even if they are never called.
_INERT_MODULES = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Flatten)


class TapSite(NamedTuple):
    site: Site  # the event that gives the tensor
    path: str  # the tensor's path within that event's result
    may_write: bool = False  # if the result is one of its arguments, the call worked in place


class Rounding(NamedTuple):
    """One call of an activation quantizer, and a step that it belongs to."""

    conversion: Conversion
    key: Key | None
    part: Part
    tap: Tap | None


@dataclass
class Structure:
    record: Record
    layer_graph: LayerGraph
    sites: dict[Tap, TapSite]
    roundings: list[Rounding]
    owners: Owners
    weight_names: dict[str, str] = field(default_factory=dict)  # names that differ in the source

    def named_after(self, source: LayerGraph, is_traced: bool) -> Structure:
        names = align(self.layer_graph, source, is_traced)
        keys = {key: members[-1].key for key, members in names.items()}
        weights = weight_names(self.layer_graph, source, names)

        def tap(own: Tap) -> Tap:
            return Tap(*keys.get(own.key, own.key), own.output)

        layer_graph = self.layer_graph.renamed(names, lambda name: weights.get(name, name))
        sites = {tap(own): site for own, site in self.sites.items() if own.key in keys}
        roundings = [
            r._replace(key=r.key and keys.get(r.key, r.key), tap=r.tap and tap(r.tap))
            for r in self.roundings
        ]
        owners = {site: own and names.get(own[-1].key, own) for site, own in self.owners.items()}
        return Structure(self.record, layer_graph, sites, roundings, owners, weights)


def union(layer_graph: LayerGraph, other: LayerGraph) -> LayerGraph:
    """Merges the steps of two runs of one model. A new step goes after the one that ran before
    it."""
    following: dict[Key | None, list[Key]] = {}
    known = None
    for key in other.steps:
        if key in layer_graph.steps:
            known = key
        else:
            following.setdefault(known, []).append(key)
    order, both = following.get(None, []), (layer_graph, other)
    order += [each for key in layer_graph.steps for each in (key, *following.get(key, ()))]
    return dataclasses.replace(
        layer_graph,
        steps={key: _joined(*(it.steps[key] for it in both if key in it.steps)) for key in order},
        output_scales=other.output_scales | layer_graph.output_scales,
        output_writers=other.output_writers | layer_graph.output_writers,
    )


def _joined(step: Step, other: Step | None = None) -> Step:
    if other is None:
        return step
    return dataclasses.replace(
        step,
        inputs=step.inputs + [key for key in other.inputs if key not in step.inputs],
        reads=step.reads + [tap for tap in other.reads if tap not in step.reads],
        outputs=other.outputs | step.outputs,
        is_model_output=step.is_model_output or other.is_model_output,
    )


class StructureBuilder:
    def __init__(self, record: Record) -> None:
        self._record = record
        calls = [event for event in record.events if isinstance(event, Call)]
        self._naming = Naming([operation for call in calls for operation in call.operations])
        self._module_calls = {call.stack[-1] for call in calls if not call.operations}
        self._builder = LayerGraphBuilder()
        self._parameters: dict[Frame, Parameters] = {}
        self._sites: dict[Tap, TapSite] = {}
        self._keys: dict[Site, Key] = {}
        self._taps: dict[Value | None, list[Tap]] = defaultdict(list)
        self._readers: dict[Value, dict[Key, None]] = defaultdict(dict)

    def build(self) -> Structure:
        record = self._record
        for position, (given, output) in enumerate(record.inputs):
            tap = self._builder.add_input(position, given, output)
            self._sites[tap], self._taps[given] = TapSite(Site(*tap.key), ""), [tap]
        for event in record.events:
            if isinstance(event, Conversion):
                self._builder.pass_through(event.before, event.after)
            elif event.operations:
                self._add_function(event)
            elif self._naming.layer_frame(event.stack) is event.stack[-1]:
                self._add_module(event)
        graph = self._builder.finish(
            {path: value for path, (value, _) in record.outputs.items()},
            {path: output.scale for path, (_, output) in record.outputs.items()},
        )
        quantizers = [e for e in record.events if isinstance(e, Conversion) and e.name]
        for quantizer in quantizers:
            self._tap_after(graph, quantizer)
        roundings = [item for each in quantizers for item in self._roundings(graph, each)]
        return Structure(record, graph, self._sites, roundings, self._owners())

    def _members(self, call: Call | Conversion | None) -> tuple[Member, ...]:
        if call and (layer := self._naming.layer_frame(call.stack)):
            return (self._naming.module_member(layer),)
        return tuple(map(self._naming.member_of, call.operations)) if isinstance(call, Call) else ()

    def _add_function(self, call: Call) -> None:
        first, layer = call.operations[0], self._naming.layer_frame(call.stack)
        if not first.on_data:
            return
        if layer not in self._module_calls:
            own = (
                replace(m, kind=Kind.MOVE) if m.type == "numpy" else m for m in self._members(call)
            )
            self._add(call, tuple(own), first.parameters, traced=layer)
        elif layer and first.parameters:
            self._parameters[layer] = first.parameters

    def _add_module(self, call: Call) -> None:
        frame = call.stack[-1]
        member, parameters = self._naming.module_member(frame), self._parameters.get(frame)
        if member.kind is Kind.LINEAR and member.stores_inputs_first:
            parameters = Parameters.of_module(frame.path)
        module = self._record.layout.modules[frame.path]
        if kind := ao.layer_kind(module):
            member, parameters = replace(member, kind=kind), ao.layer_parameters(frame.path, module)
        self._add(call, (member,), parameters)

    def _add(
        self,
        call: Call,
        members: tuple[Member, ...],
        parameters: Parameters | None,
        traced: Frame | None = None,
    ) -> None:
        """Adds a step. If FX traced through its module, `traced`, the outputs are the values that
        are read outside that module."""
        step = self._builder.add(members, call.reads, call.writes, parameters)
        if step is None:
            return
        step.source = step.source or (str(call.line) if call.line else None)
        for read in call.reads if step.kind is not Kind.IDENTITY else ():
            for each in read.with_origins():
                self._readers[each][step.key] = None
        for path, (value, output) in call.outputs.items():
            name = path
            if traced:
                stacks = (
                    reader.stack if reader else () for reader in (value.readers if value else ())
                )
                if all(self._naming.layer_frame(stack) == traced for stack in stacks):
                    continue
                # With several outputs, their positions in the module's return value are unknown.
                name = f"?{len(step.outputs)}" if step.outputs else ""
            tap = self._builder.add_output(step, name, value, output)
            self._sites[tap] = TapSite(call.site, path, step.kind not in (Kind.IDENTITY, Kind.MOVE))
            self._keys.setdefault(call.site, step.key)
            self._taps[value].append(tap)

    def _tap_after(self, graph: LayerGraph, quantizer: Conversion) -> None:
        """If every reader gets a tensor through one quantizer, moves the layer's tap to after
        it."""
        if quantizer.scale and quantizer.before.uses == 1 and not self._is_inside(quantizer):
            for tap in self._taps[quantizer.before]:
                outputs = graph.steps[tap.key].outputs
                outputs[tap.output] = replace(outputs[tap.output], scale=quantizer.scale)
                self._sites[tap] = TapSite(quantizer.site, "")

    def _is_inside(self, quantizer: Conversion) -> bool:
        """Whether the quantizer is inside a real layer, rather than a stub."""
        return any(member.kind is not Kind.IDENTITY for member in self._members(quantizer))

    def _roundings(self, graph: LayerGraph, quantizer: Conversion) -> list[Rounding]:
        key = next((member.key for member in self._members(quantizer)), None)
        taps = (tap for value in quantizer.before.with_origins() for tap in self._taps[value])
        given = next((tap for tap in taps if graph.steps[tap.key].kind is not Kind.IDENTITY), None)
        if quantizer.is_input:
            return [Rounding(quantizer, key or self._keys.get(quantizer.site), "inputs", given)]
        if self._is_inside(quantizer):
            if given and given.key != key:
                return [Rounding(quantizer, key, "inputs", given)]
            result = (tap for tap in self._taps[quantizer.after] if tap.key == key)
            return [Rounding(quantizer, key, "outputs", given or next(result, None))]
        if key or given is None:  # a stub counts as the layer of its own quantizer
            return [Rounding(quantizer, key, "outputs", given)]
        writer = graph.steps[given.key]
        has_no_row = writer.kind in (Kind.INPUT, Kind.MOVE) and not writer.members[0].is_module
        is_for_some = quantizer.scale and quantizer.scale != writer.outputs[given.output].scale
        readers = self._readers[quantizer.after] if has_no_row or is_for_some else {}
        found = [Rounding(quantizer, reader, "inputs", given) for reader in readers]
        return found or [Rounding(quantizer, writer.key, "outputs", given)]

    def _owners(self) -> Owners:
        """Assigns each event to a layer. A layer module is listed once, for all events inside it.

        Outside any layer, quantizing belongs to the layer that wrote the tensor, and dequantizing
        to its first reader. At the model's inputs and outputs, only one of those two exists.
        """
        owners: Owners = {}
        for event in self._record.events:
            if layer := self._naming.layer_frame(event.stack):
                owners[Site(layer.path, layer.call)] = self._members(event)
            elif isinstance(event, Conversion):
                writer = self._members(event.before.writer)
                reader = self._members(next(iter(event.after.readers), None))
                owners.setdefault(
                    event.site, (writer or reader) if event.name else (reader or writer)
                )
            elif event.operations:
                owners[event.site] = self._members(event)
        return owners


def module_uses(structure: Structure, is_leaf: LeafRule | None) -> list[ModuleUse]:
    record, layer_graph = structure.record, structure.layer_graph
    # The whole model is one layer, such as a bare Linear.
    if ao.is_layer(record.layout.modules.get("")):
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
    """Whether it is a quantizing stub. It may change nothing yet, but its calls share one range."""
    return ao.ao_name(module) in ("QuantStub", "Quantize")


def _is_leaf(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention) or ao.is_layer(module) or ao.is_functional(module):
        return True
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
        return False
    children = (child for name, child in module.named_children() if name != "parametrizations")
    return all(is_quantizer(child) for child in children)
