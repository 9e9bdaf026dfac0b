"""An eager model's layer graph, with where in a run each of its tensors and quantizers is found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.models.eager.alignment import align, weight_names
from pipeline.models.eager.events import Conversion, Record
from pipeline.models.eager.watch import Site
from pipeline.models.layer_graph import Key, LayerGraph, Member, Step, Tap
from pipeline.models.quant_params import Part

Owners = dict[Site, tuple[Member, ...]]  # the layer that each event belongs to


class TapSite(NamedTuple):
    site: Site  # the event that gives the tensor
    path: str  # into that event's result
    may_write: bool = False  # if the result is one of its arguments, it has worked in place


class Rounding(NamedTuple):
    """One call of an activation's quantizer, and a step that it belongs to."""

    conversion: Conversion
    key: Key | None
    part: Part
    tap: Tap | None


@dataclass
class Structure:
    record: Record
    layer_graph: LayerGraph
    sites: dict[Tap, TapSite]
    roundings: list[Rounding]
    owners: Owners
    weight_names: dict[str, str] = field(default_factory=dict)  # where the source's differ

    def named_after(self, source: LayerGraph, is_traced: bool) -> Structure:
        names = align(self.layer_graph, source, is_traced)
        keys = {key: members[-1].key for key, members in names.items()}
        weights = weight_names(self.layer_graph, source, names)

        def tap(own: Tap) -> Tap:
            return Tap(*keys.get(own.key, own.key), own.output)

        layer_graph = self.layer_graph.renamed(names, lambda name: weights.get(name, name))
        sites = {tap(own): site for own, site in self.sites.items() if own.key in keys}
        roundings = [
            r._replace(key=r.key and keys.get(r.key, r.key), tap=r.tap and tap(r.tap))
            for r in self.roundings
        ]
        owners = {site: own and names.get(own[-1].key, own) for site, own in self.owners.items()}
        return Structure(self.record, layer_graph, sites, roundings, owners, weights)


def union(layer_graph: LayerGraph, other: LayerGraph) -> LayerGraph:
    """The steps of two runs of one model. A new step goes after the one that ran before it."""
    following: dict[Key | None, list[Key]] = {}
    known = None
    for key in other.steps:
        if key in layer_graph.steps:
            known = key
        else:
            following.setdefault(known, []).append(key)
    order, both = following.get(None, []), (layer_graph, other)
    order += [each for key in layer_graph.steps for each in (key, *following.get(key, ()))]
    return dataclasses.replace(
        layer_graph,
        steps={key: _joined(*(it.steps[key] for it in both if key in it.steps)) for key in order},
        output_scales=other.output_scales | layer_graph.output_scales,
        output_writers=other.output_writers | layer_graph.output_writers,
    )


def _joined(step: Step, other: Step | None = None) -> Step:
    if other is None:
        return step
    return dataclasses.replace(
        step,
        inputs=step.inputs + [key for key in other.inputs if key not in step.inputs],
        reads=step.reads + [tap for tap in other.reads if tap not in step.reads],
        outputs=other.outputs | step.outputs,
        is_model_output=step.is_model_output or other.is_model_output,
    )
