"""An eager model's flow, with where in a run each of its tensors and quantizers is found."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from pipeline.models.eager_alignment import align, weight_names
from pipeline.models.eager_record import Conversion
from pipeline.models.eager_watch import Site
from pipeline.models.flow import Flow, Key, Step, Tap
from pipeline.models.quantizers import Part


@dataclass(frozen=True)
class Rounding:
    """One call of an activation's quantizer, and a step that it belongs to."""

    conversion: Conversion
    key: Key | None
    part: Part
    tap: Tap | None


@dataclass
class Structure:
    flow: Flow
    sites: dict[Tap, tuple[Site, str]]  # the event that gives each tensor, and its path there
    roundings: list[Rounding]
    weight_names: dict[str, str] = field(default_factory=dict)  # where the source's differ

    def named_after(self, source: Flow, is_traced: bool) -> Structure:
        names = align(self.flow, source, is_traced)
        keys = {key: members[-1].key for key, members in names.items()}
        weights = weight_names(self.flow, source, names)

        def tap(own: Tap) -> Tap:
            return Tap(*keys.get(Key(*own[:2]), own[:2]), own.output)

        def step(own: Step) -> Step:
            given = {"weight": own.parameters.weight, "bias": own.parameters.bias}
            renamed = {role: weights[name] for role, name in given.items() if name in weights}
            return dataclasses.replace(
                own,
                members=names[own.key],
                inputs=[keys[key] for key in own.inputs],
                reads=[tap(read) for read in own.reads],
                parameters=dataclasses.replace(own.parameters, **renamed),
            )

        flow = dataclasses.replace(
            self.flow,
            steps={keys[key]: step(self.flow.steps[key]) for key in names},
            output_writers={path: keys[key] for path, key in self.flow.output_writers.items()},
        )
        sites = {tap(own): site for own, site in self.sites.items() if own[:2] in keys}
        roundings = [
            dataclasses.replace(r, key=r.key and keys.get(r.key, r.key), tap=r.tap and tap(r.tap))
            for r in self.roundings
        ]
        return Structure(flow, sites, roundings, weights)
