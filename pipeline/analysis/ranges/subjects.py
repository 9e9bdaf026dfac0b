"""Lists the tensors that `featuremap_stats` describes: each op's outputs, inputs and weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from pipeline.analysis.comparison.pairing import has_row
from pipeline.analysis.ranges.quantizer_fits import weight_axis
from pipeline.models.layer_graph import WEIGHTED, Key, Kind, LayerGraph, Step, Tap
from pipeline.models.naming import ROLES
from pipeline.models.quant_params import Part, Quantizer
from pipeline.models.state import per_tensor


@dataclass(frozen=True)
class Subject:
    """One row's tensor. `stored` is a tap, or a key of the model's weights."""

    layer: str
    covers: tuple[str, ...]
    call: int
    output: str
    types: tuple[str, ...]
    part: Part
    stored: Tap | str
    axis: int
    source: str | None = None
    quantizer: Quantizer | None = None
    # True if only this reader has the quantizer, so the tapped values are not quantized yet.
    needs_rounding: bool = False
    # True if an op such as a max pool only passes on values that were quantized earlier.
    is_carried: bool = False

    @property
    def label(self) -> str:
        """Its name in a dump and in TensorBoard."""
        if isinstance(self.stored, str):
            return self.stored
        return _label(self.layer, self.call, self.output)

    @property
    def origin(self) -> str:
        return self.stored if isinstance(self.stored, str) else _label(*self.stored)

    def identity(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("layer", "covers", "call", "output", "part")}
        return own | {"type": "+".join(self.types) or None}

    def is_named(self, glob: str) -> bool:
        return any(fnmatchcase(name, glob) for name in (*self.covers, self.label))

    def matches(self, prefixes: Sequence[str], types: Sequence[str]) -> bool:
        names = (*self.covers, self.label)
        own = {name.lower() for name in (*self.types, "+".join(self.types))}
        has_prefix = not prefixes or any(name.startswith(tuple(prefixes)) for name in names)
        return has_prefix and (not types or any(name.lower() in own for name in types))


def list_subjects(
    layer_graph: LayerGraph,
    weights: Collection[str],
    quantizers: list[Quantizer],
    skip_identities: bool,
) -> Iterator[Subject]:
    """The tensors in running order. Stored tensors that belong to no layer come last."""
    axes, owned = layer_graph.channel_axes(), _weights_by_step(layer_graph, weights)
    of_weight = {q.weight: q for q in reversed(quantizers) if q.weight}
    of_output = {q.tap: q for q in quantizers if q.tap and q.part == "outputs"}
    of_input = {(q.layer, q.call, q.tap): q for q in quantizers if q.part == "inputs"}
    carried = _carried_grids(layer_graph, of_output, of_input)
    of_output |= carried
    for key, step in layer_graph.steps.items():
        if not has_row(step.members[-1]) or (skip_identities and step.kind is Kind.IDENTITY):
            continue
        covers, types = zip(*((member.layer, member.type) for member in step.members), strict=True)
        base = Subject(
            key.layer, covers, key.call, "", types, "outputs", "", axes[key], step.source
        )
        for path in step.outputs:
            tap = Tap(*key, path)
            q = of_output.get(tap)
            yield replace(base, output=path, stored=tap, quantizer=q, is_carried=tap in carried)
        for position, tap in enumerate(step.reads):
            own = of_input.get((*key, tap))
            yield replace(
                base,
                output=f"input{position}",
                part="inputs",
                stored=tap,
                axis=axes[key if step.kind in WEIGHTED else tap.key],
                quantizer=own or of_output.get(tap),
                needs_rounding=own is not None,
                is_carried=own is None and tap in carried,
            )
        for name in owned.get(key, ()):
            short = next(
                (name.removeprefix(f"{c}.") for c in covers if name.startswith(f"{c}.")), name
            )
            axis = weight_axis(step) if name == step.parameters.weight else 0
            q = of_weight.get(name)
            yield replace(base, output=short, part="weights", stored=name, axis=axis, quantizer=q)
    for name in owned.get(None, ()):
        layer, _, short = name.rpartition(".")
        yield Subject(layer, (layer,), 0, short, (), "weights", name, 0, None, of_weight.get(name))


def _carried_grids(
    layer_graph: LayerGraph, of_output: Mapping[Tap, Quantizer], of_input: Mapping[Any, Quantizer]
) -> dict[Tap, Quantizer]:
    """The outputs that have no quantizer and keep an input's scale, each with that input's
    quantizer."""
    carried: dict[Tap, Quantizer] = {}
    for key, step in layer_graph.steps.items():
        given = (of_input.get((*key, t)) or of_output.get(t) or carried.get(t) for t in step.reads)
        source = next(filter(None, given), None)
        scale = per_tensor(source.scale) if source else None
        for path, output in step.outputs.items():
            tap = Tap(*key, path)
            is_same = scale and output.scale and math.isclose(scale, output.scale, rel_tol=1e-6)
            if source and is_same and tap not in of_output:
                carried[tap] = source
    return carried


def _weights_by_step(
    layer_graph: LayerGraph, weights: Collection[str]
) -> dict[Key | None, list[str]]:
    """Assigns each stored tensor to the first step that reads it, or whose module holds it."""
    owners: dict[str, Step] = {}
    for step in layer_graph.steps.values():
        names = (getattr(step.parameters, role) for role in ROLES)
        for name in (*filter(None, names), *(m.layer for m in step.members if m.is_module)):
            owners.setdefault(name, step)
    owned: dict[Key | None, list[str]] = defaultdict(list)
    for name in weights:
        path = name
        while path and path not in owners:
            path = path.rpartition(".")[0]
        owned[owners[path].key if path else None].append(name)
    return owned


def _label(layer: str, call: int, output: str) -> str:
    return layer + (f"@{call}" if call else "") + (f"/{output}" if output else "")
