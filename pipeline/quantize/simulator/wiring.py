"""Builds a simulator from operations and quantizers, and assigns each quantizer to a layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Key, Kind, Member, input_member
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.operators import JOINS, UNARY
from pipeline.quantize.simulator.parts import ActivationSwitch, Name, Op, QuantSim, WeightSwitch

_JOINING = ACTIVATIONS | {Kind.BATCH_NORM}


@dataclass(frozen=True)
class Rounding:
    """A quantize and a dequantize of an activation."""

    source: Name
    on: Callable[..., Tensor]  # takes the source, and then `parameters`
    qparams: QuantParams | None
    identity: Hashable  # equal for quantizers with the same levels
    parameters: tuple[Name, ...] = ()
    bounds: tuple[float | None, float | None] = (None, None)  # of a dropped ReLU


@dataclass(frozen=True)
class Stored:
    """A constant as the model uses it. `exact` is its float form, if that is available."""

    value: Any
    exact: Tensor | None = None
    qparams: QuantParams | None = None

    @property
    def is_changed(self) -> bool:
        """Whether quantizing or a bias correction has changed it."""
        is_corrected = self.exact is not None and not torch.equal(self.exact, self.value)
        return isinstance(self.value, Tensor) and bool(self.qparams or is_corrected)


def wire(
    draft: QuantSim, roundings: Mapping[Name, Rounding], stored: Callable[[Name], Stored | None]
) -> QuantSim:
    """Builds the simulator. `draft` has the model's operations, and `roundings` is keyed by each
    quantizer's output."""
    ops, constants = _needed(draft, roundings, stored)
    ops = [op for op in ops if not _fold(op, constants)]
    if roundings or any(item.qparams for item in constants.values()):
        _join_activations(ops, draft, roundings)
    sim = replace(draft, ops=[], constants={})
    _wire_weights(sim, ops, constants)
    _Activations(sim, ops, roundings).wire()
    return sim


def _needed(
    draft: QuantSim, roundings: Mapping[Name, Rounding], stored: Callable[[Name], Stored | None]
) -> tuple[list[Op], dict[Name, Stored]]:
    """Copies of the operations that the outputs depend on, and the constants that they read."""
    constants: dict[Name, Stored] = {}
    used: set[Op] = set()
    seen: set[Name] = set(draft.inputs)
    waiting = list(draft.outputs.values())
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if name in roundings:
            waiting += [roundings[name].source, *roundings[name].parameters]
        elif (constant := stored(name)) is not None:
            constants[name] = constant
        else:
            used.add(draft.writers[name])
            waiting += draft.writers[name].reads
    return [replace(op) for op in draft.ops if op in used], constants


def _fold(op: Op, constants: dict[Name, Stored]) -> bool:
    """Folds an op that reads only constants, for both their quantized and their float values."""
    if not all(name in constants for name in op.reads):
        return False
    given = [constants[name] for name in op.reads]
    values = op.call(*(item.value for item in given))
    exact: Any = [None] * len(values)
    if any(item.exact is not None for item in given):
        exact = op.call(*(item.value if item.exact is None else item.exact for item in given))
    qparams = next((item.qparams for item in given if item.qparams), None)
    for name, value, own in zip(op.writes, values, exact, strict=True):
        constants[name] = Stored(value, own, qparams)
    return True


def _join_activations(ops: list[Op], draft: QuantSim, roundings: Mapping[Name, Rounding]) -> None:
    """Joins a ReLU or a BatchNorm to the layer before it, if no quantizer lies between them. Other
    tools list them as separate layers."""
    uses = Counter(name for op in ops if not op.reads_shape_only for name in set(op.reads))
    uses.update([*draft.outputs.values(), *(item.source for item in roundings.values())])
    writers = {name: op for op in ops for name in op.writes}
    by_layer: dict[Key | None, list[Op]] = defaultdict(list)
    for op in ops:
        by_layer[op.key].append(op)
    for op in (op for op in ops if op.members and op.members[0].kind in _JOINING):
        before = writers.get(op.reads[0])
        if not before or before.key in (None, op.key) or uses[op.reads[0]] > 1:
            continue
        if before.members[0].kind in WEIGHTED | {Kind.ADD}:
            members = before.members + op.members
            by_layer[op.key] += by_layer.pop(before.key)
            for own in by_layer[op.key]:
                own.members = members


def _wire_weights(sim: QuantSim, ops: list[Op], constants: Mapping[Name, Stored]) -> None:
    def is_rounded(name: Name) -> bool:
        return name in constants and constants[name].qparams is not None

    sim.constants.update({name: item.value for name, item in constants.items()})
    rounded_layers = {op.key for op in ops if any(map(is_rounded, op.reads))} - {None}
    for op in ops:
        may_round = op.key in rounded_layers and not op.reads_shape_only
        reads = list(op.reads)
        for position, name in enumerate(op.reads):
            if (item := constants.get(name)) is None:
                continue
            is_switched = may_round and item.is_changed
            if is_switched or op.operands or op.kind is Kind.ADD or position == op.table:
                # A separate name for each reader, so that it can be changed alone.
                reads[position] = name = (name, op.writes, position)
            sim.constants[name] = item.value
            if is_switched:
                sim.constants[name] = item.value if item.exact is None else item.exact
                switch = WeightSwitch(name, op, item.value, item.qparams, item.exact is not None)
                sim.weights.append(switch)
        op.reads = tuple(reads)


class _Activations:
    """Assigns activation quantizers to layers. A quantizer counts for the quantized layer that
    writes its tensor. After anything else, such as a GELU or the model's input, it counts for each
    reader."""

    def __init__(self, sim: QuantSim, ops: list[Op], roundings: Mapping[Name, Rounding]) -> None:
        self._sim, self._ops, self._roundings = sim, ops, roundings
        self._writers = {name: op for op in ops for name in op.writes}
        self._identities: dict[Name, Hashable] = {}  # of the switches made so far
        self._reads_integers: set[Key | None] = set()
        self._weighted = {
            switch.reader.key
            for switch in sim.weights
            if switch.reader.product or switch.members[0].kind in WEIGHTED
        }
        # For each tensor, its readers by the quantizer that they read through. None: unquantized.
        self._audiences: dict[Name, dict[Hashable, list[Op | None]]] = defaultdict(
            lambda: defaultdict(list)
        )
        edges = [(name, op) for op in ops if not op.reads_shape_only for name in op.reads]
        for name, reader in (*edges, *((name, None) for name in sim.outputs.values())):
            identity = None
            while name in roundings:
                name, identity = roundings[name].source, roundings[name].identity
            self._audiences[name][identity].append(reader)

    def wire(self) -> None:
        for op in self._ops:
            op.reads = tuple(self._resolved(name, op) for name in op.reads)
            if any(name in self._identities for name in op.reads):
                self._reads_integers.add(op.key)
            self._sim.ops.append(op)
        outputs = self._sim.outputs
        self._sim.outputs = {path: self._resolved(name, None) for path, name in outputs.items()}

    def _resolved(self, name: Name, reader: Op | None) -> Name:
        """The value that this reader gets in place of a dequantized one."""
        if name not in self._roundings:
            return name
        rounding = self._roundings[name]
        source = self._resolved(rounding.source, reader)
        if (reader and reader.reads_shape_only) or self._levels_of(source) == rounding.identity:
            return source
        writer = self._writers.get(source)
        by_writer = bool(writer and self._belongs_to_writer(source, writer))
        owner = writer if by_writer or not (reader and reader.members) else reader
        members = (owner and owner.members) or self._nameless(source)
        own = (source, rounding.identity, members[-1].key)
        if own not in self._identities:
            self._add_switch(own, source, rounding, members, by_writer)
        return own

    def _add_switch(
        self,
        name: Name,
        source: Name,
        rounding: Rounding,
        members: tuple[Member, ...],
        by_writer: bool,
    ) -> None:
        low, high = rounding.bounds

        def unrounded(x: Tensor, *_: Any) -> list[Tensor]:
            # A view, so that each switch has a gradient of its own.
            return [x.view_as(x) if low is None else x.clamp(low, high)]

        reads = (source, *rounding.parameters)
        off = Op(reads, (name,), unrounded)
        on = Op(reads, (name,), lambda *given: [rounding.on(*given)])
        sim = self._sim
        sim.ops.append(off)
        sim.activations.append(
            ActivationSwitch(name, source, members, on, off, rounding.qparams, by_writer)
        )
        self._identities[name] = rounding.identity
        if source in sim.sample_axes:
            sim.sample_axes[name] = sim.sample_axes[source]

    def _levels_of(self, name: Name) -> Hashable | None:
        """The identity of the quantizer whose levels a value has. Repeating that quantizer after a
        max pool or a reshape adds no error."""
        while name in self._writers and self._writers[name].keeps_scale:
            name = self._writers[name].reads[0]
        return self._identities.get(name)

    def _belongs_to_writer(self, source: Name, writer: Op) -> bool:
        (_, readers), *others = self._audiences[source].items()
        if others or not writer.members:
            return False
        if not writer.product and any(op and op.product and op.key == writer.key for op in readers):
            return False  # the layer pads its input itself
        is_add = writer.members[0].kind is Kind.ADD and writer.key in self._reads_integers
        is_integer = writer.type in (*JOINS, *UNARY) and all(map(self._levels_of, writer.reads))
        if is_add or is_integer or writer.key in self._weighted:
            return True
        is_layer = writer.members[-1].is_module or writer.members[-1].kind is not Kind.MOVE
        return is_layer and not any(op and op.key in self._weighted for op in readers)

    def _nameless(self, source: Name) -> tuple[Member, ...]:
        inputs = self._sim.inputs
        return (input_member(inputs.index(source) if source in inputs else 0),)
