"""Restores the layer names that fusing and converting removed, from the float source model.

A fused module keeps only the path of its first layer, and FX renumbers functional ops. Both models
still have the same graph, so each step is matched to the source's step that does the same thing to
the same tensors.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping

from pipeline.models.layer_graph import ACTIVATIONS, WEIGHTED, Key, Kind, LayerGraph, Member, Step
from pipeline.models.naming import fused_functions

Names = dict[Key, tuple[Member, ...]]
_PASSIVE = (Kind.IDENTITY, Kind.MOVE)
_NOWHERE = Key("", -1)
_ANONYMOUS = ACTIVATIONS | {Kind.ADD}  # these match whether a module or a function does the work


def align(layer_graph: LayerGraph, source: LayerGraph, is_traced: bool) -> Names:
    """The source's layers that each step stands for. An Identity left by fusion has none."""
    return _Aligner(layer_graph, source, is_traced).names()


def weight_names(layer_graph: LayerGraph, source: LayerGraph, names: Names) -> dict[str, str]:
    """The source's names for the weights that lost their names when they were packed."""
    theirs = {step.members[0].key: step.parameters for step in source.steps.values()}
    known = {parameters.weight for parameters in theirs.values()}
    found = {}
    for key, members in names.items():
        own, other = layer_graph.steps[key].parameters, theirs.get(members[0].key)
        if other and own.weight not in known:
            pairs = (own.weight, other.weight), (own.bias, other.bias)
            found.update({before: after for before, after in pairs if before and after})
    return found


class _Aligner:
    def __init__(self, layer_graph: LayerGraph, source: LayerGraph, is_traced: bool) -> None:
        self._layer_graph, self._source, self._is_traced = layer_graph, source, is_traced
        self._origins, self._source_origins = _origins(layer_graph), _origins(source)
        self._stands_for = {
            key: key for key, s in layer_graph.steps.items() if s.kind is Kind.INPUT
        }
        self._taken: set[Key] = set()
        self._counts = [
            Counter(f for s in x.steps.values() for f in _functions(s))
            for x in (layer_graph, source)
        ]
        # The source's steps that compute something, indexed by function and inputs, and by their
        # first key.
        self._alike: dict[tuple[str, frozenset[Key | None]], list[Step]] = defaultdict(list)
        self._by_first_key: dict[Key, Step] = {}
        for key, step in source.steps.items():
            if step.kind not in _PASSIVE:
                self._alike[_identity(step.members[0]), self._source_origins[key]].append(step)
                self._by_first_key[step.members[0].key] = step

    def names(self) -> Names:
        found: Names = {}
        for key, step in self._layer_graph.steps.items():
            if step.kind not in (*_PASSIVE, Kind.INPUT) and (members := self._match(step)):
                found[key] = members
        given = {member.key for members in found.values() for member in members}
        for key, step in self._layer_graph.steps.items():
            is_taken = any(member.key in given for member in step.members)
            if key in found or (step.kind is Kind.IDENTITY and (is_taken or self._has_moved(step))):
                continue
            found[key] = tuple(map(_set_apart, step.members)) if is_taken else step.members
        return {key: found[key] for key in self._layer_graph.steps if key in found}

    def _match(self, step: Step) -> tuple[Member, ...] | None:
        options = self._options(step)
        for start in options:
            if chain := self._extend(step, start):
                self._taken.update(link.key for link in chain)
                self._stands_for[step.key] = chain[-1].key
                return tuple(member for link in chain for member in link.members)
        tail = fused_functions(step.members[0].type)
        if options and tail and len(_functions(step)) > len(_functions(options[0])):
            # It was fused with something that is not a layer of the source, so its output has no
            # counterpart.
            first = step.members[0]
            self._stands_for[step.key] = _NOWHERE
            return first, Member(f"{first.layer}:{tail[-1]}", first.call, tail[-1], Kind.OTHER, 1)
        return None

    def _options(self, step: Step) -> list[Step]:
        first = step.members[0]
        inputs = frozenset(self._stands_for.get(key) for key in self._origins[step.key])
        fitting = [s for s in self._alike[_identity(first), inputs] if s.key not in self._taken]
        if not (self._is_traced or first.is_module):
            # The two models' code may differ. If the counts of this op differ, the nearest match
            # could be wrong.
            function = _function(first)
            fitting = fitting if self._counts[0][function] == self._counts[1][function] else []
        if first.is_module:
            fitting.sort(key=lambda s: s.members[0].layer != first.layer)
        namesake = self._by_first_key.get(first.key)
        if fitting or namesake is None or namesake.key in self._taken:
            return fitting
        other = namesake.members[0]
        return (
            [namesake] if (_identity(other), other.peers) == (_identity(first), first.peers) else []
        )

    def _extend(self, step: Step, start: Step) -> list[Step] | None:
        """The source's steps from `start` on that together do what `step` does."""
        chain, wanted = [start], _functions(step)[1:]
        kinds_after = {reader.kind for reader in self._layer_graph.readers(step)}
        may_hide_a_norm = step.kind in WEIGHTED and bool(
            wanted or Kind.BATCH_NORM not in kinds_after
        )
        if not may_hide_a_norm and any(m.kind is Kind.BATCH_NORM for m in start.members[1:]):
            return None  # only the source has folded this BatchNorm
        while True:
            done = _functions(*chain)[1:]
            if done != wanted[: len(done)]:
                return None
            following = self._source.sole_reader(chain[-1])
            if following is None or following.key in self._taken:
                return chain if done == wanted else None
            is_next_norm = following.kind is Kind.BATCH_NORM and len(chain) == 1 and not done
            is_folded = is_next_norm and may_hide_a_norm and not self._is_elsewhere(following)
            if done == wanted and not is_folded:
                return chain
            chain.append(following)

    def _is_elsewhere(self, norm: Step) -> bool:
        """Whether this model has a working layer under the BatchNorm's name, so that it was not
        folded."""
        own = self._layer_graph.steps.get(norm.key)
        return own is not None and own.kind is not Kind.IDENTITY and norm.members[0].is_module

    def _has_moved(self, identity: Step) -> bool:
        """Whether an Identity has other inputs than in the source, where it may sit between layers
        that are fused here."""
        if identity.key not in self._source.steps:
            return False
        inputs = {self._stands_for.get(key) for key in self._origins[identity.key]}
        return None not in inputs and inputs != self._source_origins[identity.key]


def _origins(layer_graph: LayerGraph) -> Mapping[Key, frozenset[Key]]:
    """The computing steps that feed each step. Reshapes are skipped, since they depend on the
    layout."""
    found: dict[Key, frozenset[Key]] = {}
    for key, step in layer_graph.steps.items():
        found[key] = frozenset(
            origin
            for own in step.inputs
            for origin in (found.get(own, ()) if layer_graph.steps[own].kind in _PASSIVE else [own])
        )
    return found


def _identity(member: Member) -> str:
    is_named = member.is_module and member.kind not in _ANONYMOUS
    return member.layer if is_named else f":{_function(member)}"


def _function(member: Member) -> str:
    is_known = member.kind is not Kind.OTHER
    return member.kind.value if is_known else member.type.lower().replace("_", "")


def _functions(*steps: Step) -> list[str]:
    """The functions that the steps apply, in order. A later BatchNorm is left out, as it may be
    folded."""
    first, *rest = (
        function
        for step in steps
        for member in step.members
        for function in (_function(member), *fused_functions(member.type))
    )
    return [first, *(name.replace("_", "") for name in rest if name != "batch_norm")]


def _set_apart(member: Member) -> Member:
    """Adds a prime to a layer name that turned out to belong to another layer."""
    return dataclasses.replace(member, layer=f"{member.layer}'")
