"""Builds an eager module's layer graph from the record of one run."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator

from pipeline.models.eager.events import Call, Conversion, Record
from pipeline.models.eager.layout import Layout
from pipeline.models.eager.owners import find_owners
from pipeline.models.eager.structure import Rounding, Structure, TapSite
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
from pipeline.models.naming import Frame, Naming, Operation
from pipeline.models.torch_ao import modules as ao


def build_structure(record: Record, layout: Layout) -> Structure:
    return _Builder(record, layout).build()


class _Builder:
    def __init__(self, record: Record, layout: Layout) -> None:
        self._record, self._layout = record, layout
        self._calls = [event for event in record.events if isinstance(event, Call)]
        self._naming = Naming([op for call in self._calls for op in call.operations])
        self._module_calls = {call.stack[-1] for call in self._calls if not call.operations}
        self._builder = LayerGraphBuilder()
        self._parameters: dict[Frame, Parameters] = {}
        self._sites: dict[Tap, TapSite] = {}
        self._keys: dict[Site, Key] = {}
        self._holders: dict[int | None, list[Tap]] = defaultdict(list)
        self._readers: dict[int | None, dict[Key, None]] = defaultdict(dict)
        self._identities: set[Key] = set()
        self._workers: set[Key] = set()
        self._origins: dict[int | None, int | None] = {}  # of the values that conversions make

    def build(self) -> Structure:
        for position, call in enumerate(self._record.inputs):
            value, output = call.outputs[""]
            tap = self._builder.add_input(position, value, output)
            self._hold(tap, call.site, "", value)
        escaping = self._values_read_outside_their_layer()
        for event in self._record.events:
            if isinstance(event, Conversion):
                self._builder.pass_through(event.before, event.after)
                if event.after != event.before:
                    self._origins[event.after] = event.before
            elif event.operations:
                self._add_function(event, escaping)
            elif self._naming.layer_frame(event.stack) is event.stack[-1]:
                self._add_module(event)
        outputs = self._record.outputs
        layer_graph = self._builder.finish(
            {path: value for path, (value, _) in outputs.items()},
            {path: output.scale for path, (_, output) in outputs.items()},
        )
        conversions = [e for e in self._record.events if isinstance(e, Conversion) and e.name]
        self._tap_after_quantizers(layer_graph, conversions)
        roundings = [item for each in conversions for item in self._roundings(layer_graph, each)]
        return Structure(
            layer_graph, self._sites, roundings, find_owners(self._record, self._naming)
        )

    def _add_function(self, call: Call, escaping: set[int | None]) -> None:
        first, layer = call.operations[0], self._naming.layer_frame(call.stack)
        if not first.on_data:
            return
        if layer is None:
            members = tuple(map(self._function_member, call.operations))
            self._add(call, members, first.parameters)
        elif layer in self._module_calls:
            if first.parameters:
                self._parameters[layer] = first.parameters
        else:
            self._add_traced(call, layer, escaping)

    def _add_traced(self, call: Call, layer: Frame, escaping: set[int | None]) -> None:
        """Part of a module that FX traced through. Its output is whatever is read outside it."""
        members, parameters = (self._naming.module_member(layer),), call.operations[0].parameters
        step = self._builder.add(members, call.reads, call.writes, parameters)
        assert step is not None
        self._note(step, call)
        step.source = step.source or (str(call.line) if call.line else None)
        for path, (value, output) in call.outputs.items():
            if value in escaping:
                # With several, their places in what the module returned are lost.
                name = f"?{len(step.outputs)}" if step.outputs else ""
                tap = self._builder.add_output(step, name, value, output)
                self._hold(tap, call.site, path, value)

    def _function_member(self, operation: Operation) -> Member:
        member = self._naming.member_of(operation)
        return dataclasses.replace(member, kind=Kind.MOVE) if member.type == "numpy" else member

    def _add_module(self, call: Call) -> None:
        frame = call.stack[-1]
        member, parameters = self._naming.module_member(frame), self._parameters.get(frame)
        module = self._layout.modules[frame.path]
        if kind := ao.layer_kind(module):
            member = dataclasses.replace(member, kind=kind)
            parameters = ao.layer_parameters(frame.path, module)
        self._add(call, (member,), parameters)

    def _add(self, call: Call, members: tuple[Member, ...], parameters: Parameters | None) -> None:
        step = self._builder.add(members, call.reads, call.writes, parameters)
        if step is not None:
            self._note(step, call)
            step.source = str(call.line) if call.line else None
            for path, (value, output) in call.outputs.items():
                tap = self._builder.add_output(step, path, value, output)
                self._hold(tap, call.site, path, value)

    def _hold(self, tap: Tap, site: Site, path: str, value: int | None) -> None:
        self._sites[tap] = TapSite(site, path, tap.key in self._workers)
        self._keys.setdefault(site, tap.key)
        if value is not None:
            self._holders[value].append(tap)

    def _values_read_outside_their_layer(self) -> set[int | None]:
        writers: dict[int | None, Frame | None] = {}
        escaping = {value for value, _ in self._record.outputs.values()}
        conversions = []
        for event in self._record.events:
            if isinstance(event, Conversion):
                writers[event.after] = writers.get(event.before)
                conversions.append(event)
            elif event.operations:
                layer = self._naming.layer_frame(event.stack)
                escaping.update(value for value in event.reads if writers.get(value) != layer)
                writers.update(dict.fromkeys(event.writes, layer))
        for conversion in reversed(conversions):
            if conversion.after in escaping:
                escaping.add(conversion.before)
        return escaping

    def _tap_after_quantizers(self, layer_graph: LayerGraph, conversions: list[Conversion]) -> None:
        """Where every reader gets a tensor through one quantizer, that is the layer's output."""
        readers: Counter[int | None] = Counter(
            value for call in self._calls if call.operations and call.writes for value in call.reads
        )
        readers.update(value for value, _ in self._record.outputs.values())
        readers.update(
            event.before
            for event in self._record.events
            if isinstance(event, Conversion) and event.after != event.before
        )
        for conversion in conversions:
            is_sole = conversion.scale and readers[conversion.before] == 1
            if not is_sole or self._working_layer(conversion):
                continue
            for tap in self._holders.get(conversion.before, []):
                outputs = layer_graph.steps[tap.key].outputs
                outputs[tap.output] = dataclasses.replace(
                    outputs[tap.output], scale=conversion.scale
                )
                self._sites[tap] = TapSite(conversion.site, "")

    def _working_layer(self, conversion: Conversion) -> Frame | None:
        """The layer that has the quantizer inside it, unless that is a stub."""
        layer = self._naming.layer_frame(conversion.stack)
        works = layer and self._naming.module_member(layer).kind is not Kind.IDENTITY
        return layer if works else None

    def _roundings(self, layer_graph: LayerGraph, conversion: Conversion) -> list[Rounding]:
        layer = self._naming.layer_frame(conversion.stack)
        key = Key(layer.path, layer.call) if layer else None
        given = self._tap_of(conversion.before)
        if conversion.is_input:
            return [Rounding(conversion, key or self._keys.get(conversion.site), "inputs", given)]
        if self._working_layer(conversion):
            if given and given.key != key:
                return [Rounding(conversion, key, "inputs", given)]
            result = (tap for tap in self._holders.get(conversion.after, []) if tap.key == key)
            return [Rounding(conversion, key, "outputs", given or next(result, None))]
        if key or given is None:  # a stub is the layer of its own quantizer
            return [Rounding(conversion, key, "outputs", given)]
        writer = layer_graph.steps[given.key]
        has_no_row = writer.kind in (Kind.INPUT, Kind.MOVE) and not writer.members[0].is_module
        is_for_some = conversion.scale and conversion.scale != writer.outputs[given.output].scale
        readers = self._readers[conversion.after] if has_no_row or is_for_some else {}
        found = [Rounding(conversion, reader, "inputs", given) for reader in readers]
        return found or [Rounding(conversion, writer.key, "outputs", given)]

    def _note(self, step: Step, call: Call) -> None:
        if step.kind is Kind.IDENTITY:
            self._identities.add(step.key)
            return
        if step.kind is not Kind.MOVE:
            self._workers.add(step.key)
        for read in call.reads:
            for value in self._with_origins(read):
                self._readers[value][step.key] = None

    def _tap_of(self, value: int | None) -> Tap | None:
        """The step that wrote a value, through any conversions."""
        taps = (tap for each in self._with_origins(value) for tap in self._holders.get(each, []))
        return next((tap for tap in taps if tap.key not in self._identities), None)

    def _with_origins(self, value: int | None) -> Iterator[int]:
        while value is not None:
            yield value
            value = self._origins.get(value)
