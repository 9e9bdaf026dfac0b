"""The user's mapping from a model's layer names to the reference's."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from pipeline.core.errors import InputError, did_you_mean
from pipeline.models.layer_graph import Key, LayerGraph

_SEPARATORS = re.compile(r"[.:]")


@dataclass(frozen=True)
class NameMap:
    """A key is a whole name, or a module path that covers everything below it. The longest wins."""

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
        """Refuses a key that matches nothing: it is a typo, or the map is the wrong way round."""
        used = {self._prefix_of(name) for name in names}
        for key in self.entries:
            if key not in used:
                raise InputError(
                    f"names: the model has no layer '{key}'. The keys are this model's layer "
                    f"names, and the values are the reference's. {did_you_mean(key, names)}"
                )

    def rename_layer_graph(self, layer_graph: LayerGraph) -> tuple[LayerGraph, dict[Key, Key]]:
        """The renamed graph, and the key that each of its steps had before."""
        members = {
            key: tuple(replace(member, layer=self(member.layer)) for member in step.members)
            for key, step in layer_graph.steps.items()
        }
        former: dict[Key, Key] = {}
        for key, (*_, last) in members.items():
            if former.setdefault(last.key, key) != key:
                both = f"'{former[last.key].layer}' and '{key.layer}'"
                raise InputError(f"names: {both} would both be called '{last.layer}'")
        return layer_graph.renamed(members, self), former

    def _prefix_of(self, name: str) -> str | None:
        if name.startswith("<input "):
            return None
        ends = [0, *(match.start() for match in _SEPARATORS.finditer(name)), len(name)]
        return next((name[:end] for end in reversed(ends) if name[:end] in self.entries), None)
