"""Builds an eager module's layer graph from the record of one run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from pipeline.models.eager.events import Call, Conversion, Record, Value
from pipeline.models.eager.structure import Owners, Rounding, Structure, TapSite
from pipeline.models.eager.watch import Site
from pipeline.models.layer_graph import (
    Key,
    Kind,
    LayerGraph,
    LayerGraphBuilder,
    Member,
    Parameters,
    Tap,
)
from pipeline.models.naming import Frame, Naming
from pipeline.models.torch_ao import modules as ao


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
        """`traced` is a module that FX traced through. It gives whatever is read outside it."""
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
                # With several, their places in what the module returned are lost.
                name = f"?{len(step.outputs)}" if step.outputs else ""
            tap = self._builder.add_output(step, name, value, output)
            self._sites[tap] = TapSite(call.site, path, step.kind not in (Kind.IDENTITY, Kind.MOVE))
            self._keys.setdefault(call.site, step.key)
            self._taps[value].append(tap)

    def _tap_after(self, graph: LayerGraph, quantizer: Conversion) -> None:
        """Where every reader gets a tensor through one quantizer, that is the layer's output."""
        if quantizer.scale and quantizer.before.uses == 1 and not self._is_inside(quantizer):
            for tap in self._taps[quantizer.before]:
                outputs = graph.steps[tap.key].outputs
                outputs[tap.output] = replace(outputs[tap.output], scale=quantizer.scale)
                self._sites[tap] = TapSite(quantizer.site, "")

    def _is_inside(self, quantizer: Conversion) -> bool:
        """Whether it is in a layer that is more than a stub."""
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
        if key or given is None:  # a stub is the layer of its own quantizer
            return [Rounding(quantizer, key, "outputs", given)]
        writer = graph.steps[given.key]
        has_no_row = writer.kind in (Kind.INPUT, Kind.MOVE) and not writer.members[0].is_module
        is_for_some = quantizer.scale and quantizer.scale != writer.outputs[given.output].scale
        readers = self._readers[quantizer.after] if has_no_row or is_for_some else {}
        found = [Rounding(quantizer, reader, "inputs", given) for reader in readers]
        return found or [Rounding(quantizer, writer.key, "outputs", given)]

    def _owners(self) -> Owners:
        """A module that is a layer is listed once, by its own site, for all that happens inside it.

        Outside any layer, rounding goes to the layer that wrote the tensor, and dequantizing to the
        first to read it. At the model's inputs and outputs there is only one of the two.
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
