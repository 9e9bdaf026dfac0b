"""Pairs the layers of two models by name and by graph structure, never by shape or order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.models.layer_graph import ACTIVATIONS, Key, Kind, LayerGraph, Member, Step, Tap
from pipeline.models.name_map import NameMap

_ABSORBED = ACTIVATIONS | {Kind.BATCH_NORM}


@dataclass(frozen=True)
class Pair:
    """Two tensors that stand for the same output of the float model."""

    members: tuple[Member, ...]
    output: str
    reference: Tap
    candidate: Tap
    scale: float | None  # the candidate's
    source: str | None = field(default=None, compare=False)  # the first member's line of code


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    unmatched: list[tuple[Member, str]] = field(default_factory=list)  # with the reason
    # Model inputs and reshapes get no rows, but a quantizer can sit on them.
    quantized_handovers: list[Pair] = field(default_factory=list)


def pair_layers(
    reference: LayerGraph, candidate: LayerGraph, names: tuple[NameMap, NameMap]
) -> Pairing:
    """Pairs the layers, in the reference's running order. Each tap keeps its own model's name."""
    (reference, reference_keys), (candidate, candidate_keys) = (
        name_map.rename_layer_graph(layer_graph)
        for name_map, layer_graph in zip(names, (reference, candidate), strict=True)
    )
    references, candidates = _groups(reference, candidate), _groups(candidate, reference)
    call_counts = [
        Counter(
            member.layer for member in layer_graph.members() if member.kind is not Kind.IDENTITY
        )
        for layer_graph in (reference, candidate)
    ]
    pairing = Pairing()
    reasons: dict[Key, str] = {}
    for key, (members, step) in references.items():
        if key not in candidates:
            continue
        other_members, other = candidates[key]
        # Calls are told apart by counting them, so one more or less would shift the rest.
        counts = {calls[key.layer] for calls in call_counts} - {0}
        if members[-1].peers != other_members[-1].peers or len(counts) > 1:
            reasons[key] = "the two models call it a different number of times"
            continue
        reasons[key] = "its outputs cannot be matched between the two models"
        for path in (path for path in step.outputs if path in other.outputs):
            covers, scale = max(members, other_members, key=len), other.outputs[path].scale
            taps = Tap(*reference_keys[step.key], path), Tap(*candidate_keys[other.key], path)
            start = reference.steps.get(covers[0].key, step)
            pair = Pair(covers, path, *taps, scale, start.source or other.source)
            if has_row(members[-1]):
                pairing.pairs.append(pair)
            elif scale and scale == step.outputs[path].scale and _rounds(other, scale, candidate):
                pairing.quantized_handovers.append(pair)
    pairing.unmatched = list(_unmatched(reference, candidate, pairing.pairs, reasons))
    return pairing


def _rounds(step: Step, scale: float, layer_graph: LayerGraph) -> bool:
    """Whether the step adds a quantizer. A reshape of values that have this scale does not."""
    sources = [layer_graph.steps[tap.key].outputs.get(tap.output) for tap in step.reads]
    return not sources or any(source is None or source.scale != scale for source in sources)


def _unmatched(
    reference: LayerGraph, candidate: LayerGraph, pairs: list[Pair], reasons: dict[Key, str]
) -> Iterator[tuple[Member, str]]:
    covered = {member.key for pair in pairs for member in pair.members}
    for layer_graph, other_layer_graph, side in (
        (reference, candidate, "reference"),
        (candidate, reference, "candidate"),
    ):
        elsewhere = {member.key for member in other_layer_graph.members()}
        for member in layer_graph.members():
            if member.key in covered or not has_row(member) or member.kind is Kind.IDENTITY:
                continue
            grouped = "the two models fuse it with different layers"
            fallback = grouped if member.key in elsewhere else f"only the {side} runs it"
            yield member, reasons.get(member.key, fallback)
            covered.add(member.key)


def _groups(
    layer_graph: LayerGraph, other: LayerGraph
) -> dict[Key, tuple[tuple[Member, ...], Step]]:
    """Each step with all the layers that it stands for, keyed by the last of those layers.

    If the other model continues with a BatchNorm or a ReLU that is missing here, this model has
    folded it in, or its quantizer does the clipping.
    """
    working = {member.key for member in layer_graph.members() if member.kind is not Kind.IDENTITY}
    groups = {}
    absorbed: set[Key] = set()
    for step in layer_graph.steps.values():
        members, counterpart = step.members, other.steps.get(step.key)
        own_next = layer_graph.sole_reader(step)
        while counterpart and step.kind not in (Kind.IDENTITY, Kind.INPUT):
            counterpart = other.sole_reader(counterpart)
            following = counterpart.members if counterpart else ()
            if any(m.kind not in _ABSORBED or m.key in working for m in following):
                break
            if counterpart and own_next and own_next.kind is counterpart.kind:
                break  # it is there after all, under another name
            members += following
            absorbed.update(member.key for member in following)
        if step.key not in absorbed:
            groups[members[-1].key] = (members, step)
    return groups


def has_row(member: Member) -> bool:
    return member.is_module or member.kind not in (Kind.INPUT, Kind.MOVE, Kind.IDENTITY)
