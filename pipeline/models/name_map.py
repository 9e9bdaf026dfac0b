"""The user's own word on which of a model's layers are which of the reference's."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from pipeline.core.errors import InputError, did_you_mean
from pipeline.models.layer_graph import Key, LayerGraph, Member, Parameters, Step, Tap

_SEPARATORS = re.compile(r"[.:]")


@dataclass(frozen=True)
class NameMap:
    """Keys are whole names, or module paths that stand for all below them. The longest wins."""

    entries: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        is_text = isinstance(self.entries, Mapping) and all(
            isinstance(name, str) for entry in self.entries.items() for name in entry
        )
        if not is_text:
            raise InputError("names: should map this model's layer names to the reference's")

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __call__(self, name: str) -> str:
        prefix = self._prefix_of(name)
        if prefix is None:
            return name
        new, rest = self.entries[prefix], name[len(prefix) :]
        if not prefix and rest and not rest.startswith(":"):
            rest = f".{rest}"
        return new + rest if new else rest.removeprefix(".")

    def require_keys_among(self, names: Collection[str]) -> None:
        """A key that applies to nothing is a slip, or the map is the wrong way round."""
        used = {self._prefix_of(name) for name in names}
        for key in self.entries:
            if key not in used:
                raise InputError(
                    f"names: the model has no layer '{key}'. The keys are its own names, and the "
                    f"values the reference's. {did_you_mean(key, names)}"
                )

    def rename_layer_graph(self, layer_graph: LayerGraph) -> tuple[LayerGraph, dict[Key, Key]]:
        """The renamed flow, and the key that each of its steps had before."""
        steps = {key: self._step(step) for key, step in layer_graph.steps.items()}
        former: dict[Key, Key] = {}
        for key, step in steps.items():
            if former.setdefault(step.key, key) != key:
                both = f"'{former[step.key].layer}' and '{key.layer}'"
                raise InputError(f"names: {both} would both be called '{step.key.layer}'")
        writers = {path: self._key(key) for path, key in layer_graph.output_writers.items()}
        by_new_key = {step.key: step for step in steps.values()}
        return replace(layer_graph, steps=by_new_key, output_writers=writers), former

    def _prefix_of(self, name: str) -> str | None:
        if name.startswith("<input "):
            return None
        ends = [0, *(match.start() for match in _SEPARATORS.finditer(name)), len(name)]
        return next((name[:end] for end in reversed(ends) if name[:end] in self.entries), None)

    def _key(self, key: Key) -> Key:
        return Key(self(key.layer), key.call)

    def _member(self, member: Member) -> Member:
        return replace(member, layer=self(member.layer))

    def _step(self, step: Step) -> Step:
        stored = step.parameters
        names = (stored.weight, stored.bias, stored.mean, stored.var)
        weight, bias, mean, var = (name and self(name) for name in names)
        return replace(
            step,
            members=tuple(map(self._member, step.members)),
            inputs=[self._key(key) for key in step.inputs],
            reads=[Tap(self(tap.layer), tap.call, tap.output) for tap in step.reads],
            parameters=Parameters(weight, bias, mean, var, stored.eps, stored.computed),
        )
