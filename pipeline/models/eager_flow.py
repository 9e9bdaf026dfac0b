"""Builds an eager module's data flow from the record of one run."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass

from pipeline.models.eager_layout import Layout
from pipeline.models.eager_record import Call, Conversion, Record
from pipeline.models.eager_watch import Site
from pipeline.models.flow import Flow, FlowBuilder, Key, Kind, Member, Parameters, Tap
from pipeline.models.naming import Frame, Naming, Operation
from pipeline.models.quantizers import Part
from pipeline.models.torch_ao import modules as ao


@dataclass(frozen=True)
class Rounding:
    """One call of an activation's quantizer, and the step that it belongs to."""

    conversion: Conversion
    key: Key | None
    part: Part
    tap: Tap | None


@dataclass
class Structure:
    flow: Flow
    sites: dict[Tap, tuple[Site, str]]  # the event that gives each tensor, and its path there
    roundings: list[Rounding]


def build_structure(record: Record, layout: Layout) -> Structure:
    return _Builder(record, layout).build()


class _Builder:
    def __init__(self, record: Record, layout: Layout) -> None:
        self._record, self._layout = record, layout
        self._calls = [event for event in record.events if isinstance(event, Call)]
        self._naming = Naming([op for call in self._calls for op in call.operations])
        self._module_calls = {call.stack[-1] for call in self._calls if not call.operations}
        self._builder = FlowBuilder()
        self._parameters: dict[Frame, Parameters] = {}
        self._sites: dict[Tap, tuple[Site, str]] = {}
        self._holders: dict[int | None, list[Tap]] = defaultdict(list)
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
        flow = self._builder.finish(
            {path: value for path, (value, _) in outputs.items()},
            {path: output.scale for path, (_, output) in outputs.items()},
        )
        conversions = [e for e in self._record.events if isinstance(e, Conversion) and e.name]
        self._tap_after_quantizers(flow, conversions)
        return Structure(flow, self._sites, [self._rounding(item) for item in conversions])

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
            step.source = str(call.line) if call.line else None
            for path, (value, output) in call.outputs.items():
                tap = self._builder.add_output(step, path, value, output)
                self._hold(tap, call.site, path, value)

    def _hold(self, tap: Tap, site: Site, path: str, value: int | None) -> None:
        self._sites[tap] = site, path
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

    def _tap_after_quantizers(self, flow: Flow, conversions: list[Conversion]) -> None:
        """Where every reader gets a tensor through one quantizer, that is the layer's output."""
        readers = Counter(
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
                outputs = flow.steps[Key(*tap[:2])].outputs
                outputs[tap.output] = dataclasses.replace(
                    outputs[tap.output], scale=conversion.scale
                )
                self._sites[tap] = conversion.site, ""

    def _working_layer(self, conversion: Conversion) -> Frame | None:
        """The layer that has the quantizer inside it, unless that is a stub."""
        layer = self._naming.layer_frame(conversion.stack)
        works = layer and self._naming.module_member(layer).kind is not Kind.IDENTITY
        return layer if works else None

    def _rounding(self, conversion: Conversion) -> Rounding:
        layer = self._naming.layer_frame(conversion.stack)
        key = Key(layer.path, layer.call) if layer else None
        given = self._tap_of(conversion.before)
        if conversion.is_input:
            reader = (tap for tap, (site, _) in self._sites.items() if site == conversion.site)
            return Rounding(
                conversion, key or next((Key(*t[:2]) for t in reader), None), "inputs", given
            )
        if not self._working_layer(conversion):
            tap = given or self._tap_of(conversion.after)
            return Rounding(conversion, key or (Key(*tap[:2]) if tap else None), "outputs", tap)
        if given and given[:2] != key:
            return Rounding(conversion, key, "inputs", given)
        own = (tap for tap in self._holders.get(conversion.after, []) if tap[:2] == key)
        return Rounding(conversion, key, "outputs", given or next(own, None))

    def _tap_of(self, value: int | None) -> Tap | None:
        """The step that wrote a value, through any conversions."""
        while value is not None:
            if self._holders.get(value):
                return self._holders[value][0]
            value = self._origins.get(value)
        return None
