"""A model's data flow, in terms of the float model's layers, which every form shares."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple


class Kind(StrEnum):
    """The kind of an operation, as far as fusion and pairing need to know it."""

    CONV = "conv"
    CONV_TRANSPOSE = "conv_transpose"
    LINEAR = "linear"
    BATCH_NORM = "batch_norm"
    ADD = "add"
    RELU = "relu"
    RELU6 = "relu6"
    IDENTITY = "identity"  # does nothing at inference: Identity, Dropout
    MOVE = "move"  # rearranges or casts values: view, permute, pad, slicing
    INPUT = "input"
    OTHER = "other"


WEIGHTED = frozenset({Kind.CONV, Kind.CONV_TRANSPOSE, Kind.LINEAR})
ACTIVATIONS = frozenset({Kind.RELU, Kind.RELU6})
_CHANNELS_LAST = ("Embedding", "LayerNorm", "MultiheadAttention", "LSTM", "GRU", "RNN")


class Key(NamedTuple):
    """One call of one layer."""

    layer: str
    call: int


class Tap(NamedTuple):
    """One output tensor of one call of a layer."""

    layer: str
    call: int
    output: str

    @property
    def key(self) -> Key:
        return Key(self.layer, self.call)


@dataclass(frozen=True)
class Member:
    """A call of a layer of the float model."""

    layer: str
    call: int
    type: str
    kind: Kind
    # For `path:op#n`, how many such ops that call of `path` makes. 0 for a module.
    peers: int = 0

    @property
    def key(self) -> Key:
        return Key(self.layer, self.call)

    @property
    def is_module(self) -> bool:
        return self.peers == 0

    @property
    def stores_inputs_first(self) -> bool:
        """Whether a linear stores its weight as (inputs, outputs), as GPT-2 and its relatives
        do."""
        return self.type == "Conv1D"


@dataclass(frozen=True)
class Parameters:
    """The names of the stored tensors that a conv, linear or BatchNorm reads."""

    weight: str | None = None
    bias: str | None = None
    mean: str | None = None
    var: str | None = None
    eps: float = 0.0
    computed: bool = False  # one of them is computed at run time

    @staticmethod
    def of_module(path: str) -> Parameters:
        return Parameters(f"{path}.weight", f"{path}.bias")

    def renamed(self, new_name: Callable[[str], str]) -> Parameters:
        names = (self.weight, self.bias, self.mean, self.var)
        weight, bias, mean, var = (name and new_name(name) for name in names)
        return Parameters(weight, bias, mean, var, self.eps, self.computed)


@dataclass(frozen=True)
class Output:
    rank: int | None
    scale: float | None = None  # set if every reader goes through one per-tensor quantizer


@dataclass
class Step:
    """One unit of execution: a layer's call, or a fused group named after its last member."""

    members: tuple[Member, ...]
    inputs: list[Key] = field(default_factory=list)
    outputs: dict[str, Output] = field(default_factory=dict)
    parameters: Parameters = Parameters()
    is_model_output: bool = False
    reads: list[Tap] = field(default_factory=list)  # the tensors that it reads, in argument order
    # The line that makes the call, as `file.py:12`. A saved ONNX file omits it, so it is not
    # compared.
    source: str | None = field(default=None, compare=False)

    @property
    def key(self) -> Key:
        return self.members[-1].key

    @property
    def kind(self) -> Kind:
        return self.members[0].kind


@dataclass
class LayerGraph:
    """The steps in execution order. Work on constants alone, such as on weights, is left out."""

    steps: dict[Key, Step]
    output_scales: dict[str, float | None]
    output_writers: dict[str, Key]

    @cached_property
    def _readers(self) -> dict[Key, list[Step]]:
        readers: dict[Key, list[Step]] = defaultdict(list)
        for step in self.steps.values():
            if step.kind is not Kind.IDENTITY:
                for key in dict.fromkeys(step.inputs):
                    readers[key].append(step)
        return readers

    def readers(self, step: Step) -> list[Step]:
        return self._readers.get(step.key, [])

    def sole_reader(self, step: Step) -> Step | None:
        readers = self.readers(step)
        return readers[0] if len(readers) == 1 and not step.is_model_output else None

    def before_moves(self, key: Key) -> Step:
        """The step that computed this one's values, before any reshapes."""
        step = self.steps[key]
        while step.kind in (Kind.MOVE, Kind.IDENTITY) and step.inputs:
            step = self.steps[step.inputs[0]]
        return step

    def channel_axes(self) -> dict[Key, int]:
        """Each step's channel axis: 1 after a conv, the last after a linear, or else its
        input's."""
        axes: dict[Key, int] = {}
        for key, step in self.steps.items():
            if step.kind is Kind.LINEAR or step.members[0].type in _CHANNELS_LAST:
                axes[key] = -1
            elif step.kind is Kind.MOVE:
                axes[key] = -1 if any(out.rank == 3 for out in step.outputs.values()) else 1
            elif step.kind in WEIGHTED or step.kind is Kind.BATCH_NORM or not step.inputs:
                axes[key] = 1
            else:
                axes[key] = axes.get(step.inputs[0], 1)
        return axes

    def output_channel_axis(self, path: str) -> int:
        return self.channel_axes()[self.output_writers[path]] if path in self.output_writers else 1

    def renamed(
        self, members: Mapping[Key, tuple[Member, ...]], weight_name: Callable[[str], str]
    ) -> LayerGraph:
        """A copy in which each step has its new `members`. A step with no entry there is left
        out."""
        keys = {key: own[-1].key for key, own in members.items()}
        steps = {
            keys[key]: replace(
                step,
                members=members[key],
                inputs=[keys[own] for own in step.inputs],
                reads=[Tap(*keys.get(tap.key, tap.key), tap.output) for tap in step.reads],
                parameters=step.parameters.renamed(weight_name),
            )
            for key, step in self.steps.items()
            if key in members
        }
        writers = {path: keys[key] for path, key in self.output_writers.items()}
        return LayerGraph(steps, self.output_scales, writers)

    def members(self) -> Iterable[Member]:
        return (member for step in self.steps.values() for member in step.members)


def input_member(position: int) -> Member:
    return Member(f"<input {position}>", 0, "input", Kind.INPUT, peers=1)


class LayerGraphBuilder:
    """Builds a layer graph from operations in execution order. A value is any handle to a
    tensor."""

    def __init__(self) -> None:
        self._steps: dict[Key, Step] = {}
        self._writers: dict[Hashable, Key] = {}
        self._taps: dict[Hashable, Tap] = {}

    def add_input(self, position: int, value: Hashable, output: Output) -> Tap:
        member = input_member(position)
        self._steps[member.key] = step = Step((member,))
        self._writers[value] = member.key
        return self.add_output(step, "", value, output)

    def add(
        self,
        members: tuple[Member, ...],
        reads: Iterable[Hashable],
        writes: Iterable[Hashable],
        parameters: Parameters | None = None,
    ) -> Step | None:
        """Record an operation. Several may belong to one step."""
        key, reads = members[-1].key, list(reads)
        sources = [self._writers[value] for value in reads if value in self._writers]
        if not sources and not members[-1].is_module:
            return None
        step = self._steps.pop(key, None) or Step(members)
        self._steps[key] = step  # a group is ordered by its last operation
        step.inputs += [source for source in sources if source != key]
        taps = (self._taps[value] for value in reads if value in self._taps)
        step.reads += [tap for tap in taps if tap.key != key and tap not in step.reads]
        step.parameters = parameters or step.parameters
        if sources and step.kind is not Kind.IDENTITY:
            self._writers.update(dict.fromkeys(writes, key))
        return step

    def add_output(self, step: Step, path: str, value: Hashable, output: Output) -> Tap:
        """Record that a value is one of the tensors that a step gives."""
        tap = Tap(*step.key, path)
        step.outputs[path] = output
        if self._writers.get(value) == step.key:
            self._taps[value] = tap
        return tap

    def pass_through(self, source: Hashable, result: Hashable) -> None:
        """Record an operation that belongs to no layer, such as a quantizer."""
        if source in self._writers:
            self._writers[result] = self._writers[source]
        if source in self._taps:
            self._taps[result] = self._taps[source]

    def finish(
        self, outputs: Mapping[str, Hashable], scales: Mapping[str, float | None]
    ) -> LayerGraph:
        """Returns the graph. `outputs` and `scales` are both keyed by output path."""
        writers = {path: self._writers[v] for path, v in outputs.items() if v in self._writers}
        for key in writers.values():
            self._steps[key].is_model_output = True
        return LayerGraph(self._steps, dict(scales), writers)
