"""Holds a model's real kernels against its simulation.

Two sound runs drift apart: a value that rounds the other way tips others in the next layer. So the
outputs are judged by how far the simulation drifts from itself, and each layer on its real inputs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pipeline.analysis.kernels.fallback import listed
from pipeline.analysis.speed.batches import is_language_model
from pipeline.core.errors import InputError
from pipeline.core.results import Finding
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ErrorSums, State, decibels, is_mask
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model
from pipeline.models.layer_graph import Key, LayerGraph, Step, Tap
from pipeline.report.formats import cell, counted
from pipeline.runtimes.readings import InexactKernel, LayerKernel, few_tokens, renamed

# Two forms of one quantized model may round a value, and one of its inputs, the other way.
ROUNDING_MAX_STEPS = 2.5
ROUNDING_SQNR_DB = 40.0  # for a tensor that is not rounded
NOTICEABLE_DB = 30.0
DRIFT = (
    "A few values round the other way, and each tips more in the next layer, until the two runs "
    "hold different draws of the same rounding noise"
)
_ROUNDING_RMS_STEPS = 0.6  # an average's ties reach 0.5, and always rounding down gives 0.7
_IN_HALF = 4  # times the error, where floats have 16 bits
_LEVELS = 255
_SAMPLES, _AT_ONCE = 8, 2
_NUDGED = 100  # one value in so many
_SUSPECT_DB, _UNEXPLAINED_DB = 2.0, 10.0  # under the drift


@dataclass
class OutputGap:
    model: str
    runtime: str
    samples: int = 0
    state: State = "not_measured"
    sqnr_db: float | None = None
    drift_db: float | None = None
    layers_checked: int | None = None
    mismatched_layers: int | None = None
    reason: str | None = None


@dataclass
class LayerGap:
    model: str
    layer: str
    covers: list[str]
    call: int
    mismatch: bool | None = None
    state: State = "not_measured"
    sqnr_db: float | None = None
    max_steps: float | None = None
    differing_share: float | None = None
    reason: str | None = None


@dataclass
class _Sums:
    """Of one tensor. A float one counts in the steps that 8 bits would give it."""

    errors: ErrorSums = field(default_factory=ErrorSums)
    step: float = 0.0
    differing: int = 0
    reason: str | None = None

    def add(self, simulated: Tensor, real: Tensor, scale: float | None) -> None:
        self.errors.add(simulated, real)
        self.step = max(self.step, _step(simulated, scale))
        self.differing += int(((simulated - real).abs() > self.step / 2).sum())

    def is_mismatch(self, scale: float | None, slack: float) -> bool:
        errors, step = self.errors, self.step * slack
        if errors.state != "ok":
            return errors.state == "nonfinite" or (errors.max_steps(scale or 1e-6) or 0) > 1.5
        if (errors.max_steps(step) or 0) > ROUNDING_MAX_STEPS:
            return True
        if scale:
            return (errors.rms_steps(step) or 0) > _ROUNDING_RMS_STEPS
        return decibels(errors.noise / slack**2) < ROUNDING_SQNR_DB


class SimulationCheck:
    """`inexact` has the kernels that the runtime knows to differ, which others report."""

    def __init__(self, name: str, model: Model, inexact: Sequence[InexactKernel]) -> None:
        self.output, self.layers = OutputGap(name, model.runtime), list[LayerGap]()
        self._model, self._known = model, _explained(inexact)
        is_half = model.has_half_weights or model.backend.computes_in_half
        self._slack = _IN_HALF if is_half else 1
        self._gap, self._drift, self._tapped_gap = ErrorSums(), ErrorSums(), ErrorSums()
        self._has_ties = False  # indices differ, after which outputs may hold other rows

    def run(self, data: Data, by_layer: bool | None) -> None:
        """With `by_layer` None, taps that are slow are only made if the outputs give cause."""
        model, row = self._model, self.output
        if (simulation := model.simulation()) is None:
            row.reason = "its file does not hold the graph that simulates it"
            return
        few = data.indices[:: max(data.samples // _SAMPLES, 1)][:_SAMPLES]
        data = replace(data, indices=few, batch_size=model.fixed_batch_size or _AT_ONCE)
        batches = [few_tokens(data.first())] if is_language_model(model) else list(data)
        try:
            graph = simulation.layer_graph(batches[0])
            self._compare_outputs(simulation, graph, batches)
            is_cheap = model.provenance.precision != "float" and not model.taps_are_slow
            if by_layer or (by_layer is None and (is_cheap or self._exceeds(_SUSPECT_DB))):
                self._compare_layers(simulation, graph, batches, data)
            else:
                row.reason = "its layers were not checked one by one: by_layer=true does that"
        except InputError as error:
            row.reason = str(error)
        finally:
            simulation.unload()

    def _compare_outputs(self, simulation: Model, graph: LayerGraph, batches: list[Batch]) -> None:
        first, row = _first_rounded(graph), self.output
        real = [self._model.run(batch) for batch in batches]
        _add_outputs(again := ErrorSums(), real[0], self._model.run(batches[0]), batches[0])
        if decibels(again.noise) < 2 * ROUNDING_SQNR_DB:
            raise InputError("it gives another result at each run")
        for batch, outputs in zip(batches, real, strict=True):
            own = simulation.trace(batch, first)
            nudged = {tap: _nudged(tensor, first[tap]) for tap, tensor in own.layers.items()}
            self._has_ties |= not _add_outputs(self._gap, own.outputs, outputs, batch)
            drifted = simulation.trace(batch, (), nudged).outputs
            _add_outputs(self._drift, own.outputs, drifted, batch)
        row.samples, row.state = sum(map(len, batches)), self._gap.state
        row.sqnr_db, row.drift_db = self._gap.sqnr_db, self._drift.sqnr_db

    def _compare_layers(
        self, simulation: Model, graph: LayerGraph, batches: list[Batch], data: Data
    ) -> None:
        scales = {
            Tap(*key, path): output.scale
            for key, step in graph.steps.items()
            for path, output in step.outputs.items()
        }
        sums: dict[Tap, _Sums] = defaultdict(_Sums)
        for batch in batches:
            real, padding = self._model.trace(batch, scales), Padding(batch)
            own = simulation.trace(batch, real.layers, real.layers).layers
            _add_outputs(self._tapped_gap, simulation.run(batch), real.outputs, batch)
            unlike = {t for t, it in own.items() if not _is_forced(it, real.layers[t])}
            self._has_ties |= bool(unlike)
            for tap in scales:
                is_unlike = unlike.intersection([tap, *graph.steps[tap.key].reads])
                if tap not in own:
                    unlike.update([tap] if is_unlike else [])
                elif is_unlike:
                    sums[tap].reason = "indices differ, as they may where scores are tied"
                elif own[tap].is_floating_point() and own[tap].numel():
                    pair = (padding.dropped(it[tap]).float() for it in (own, real.layers))
                    sums[tap].add(*pair, scales[tap])
        inexact = _explained(simulation.backend.inexact_kernels(simulation, data))
        read = {tap.key for tap in sums}
        for tap in filter(sums.__contains__, scales):
            own_sums, covers = sums[tap], _covers(graph, graph.steps[tap.key], read)
            row = LayerGap(self.output.model, tap.layer, covers, tap.call, reason=own_sums.reason)
            if inexact.intersection(covers):
                row.reason = "its simulation needs an integer kernel that is not exact here"
            elif errors := own_sums.errors if own_sums.errors.state != "not_measured" else None:
                row.mismatch = own_sums.is_mismatch(scales[tap], self._slack)
                row.state, row.sqnr_db = errors.state, errors.sqnr_db
                row.max_steps = errors.max_steps(own_sums.step)
                row.differing_share = own_sums.differing / max(errors.count, 1)
            self.layers.append(renamed(row, self._model.name_map))
        self.output.layers_checked = sum(it.mismatch is not None for it in self.layers)
        self.output.mismatched_layers = sum(bool(it.mismatch) for it in self.layers)

    def _exceeds(self, margin_db: float) -> bool:
        """Whether the outputs are further off than rounding explains."""
        explained = decibels(max(self._drift.noise, self._tapped_gap.noise)) - margin_db
        return decibels(self._gap.noise / self._slack**2) < min(explained, ROUNDING_SQNR_DB)

    def findings(self, kernels: Sequence[LayerKernel]) -> Iterator[Finding]:
        row, runtime = self.output, self.output.runtime
        gap = f"agree to {row.sqnr_db:.1f} dB" if row.sqnr_db is not None else "differ"
        gap = f"The outputs of {runtime} and of the simulation {gap}"
        wrong = [it for it in self.layers if it.mismatch and not self._known & {*it.covers}]
        if wrong:
            worst = min(wrong, key=lambda it: -math.inf if it.sqnr_db is None else it.sqnr_db)
            kernel = next((it.kernel for it in kernels if worst.covers[0] in it.covers), None)
            others = [it.covers[0] for it in wrong if it is not worst]
            more = f". So it is with {counted(len(others), 'more layer')} ({listed(others)})"
            yield Finding(
                code="runtime_mismatch",
                severity="warning",
                **{key: getattr(worst, key) for key in ("model", "layer", "call", "covers")},
                message=f"{' + '.join(worst.covers)}: given the same input, "
                f"{kernel or 'its kernel'} {_difference(worst)}{more * bool(others)}. {gap}",
                advice="That is more than rounding. Leave the layer float, with a recipe override "
                f"that has match: '{worst.covers[0].replace('[', '[[]')}' and activations: "
                f"{{bits: float}}, or try another version of {runtime}.",
            )
        elif self._known or row.mismatched_layers or self._has_ties:
            return
        elif self._exceeds(_UNEXPLAINED_DB):
            where = row.reason or "no layer differs once its output is read"
            yield Finding(
                code="runtime_mismatch",
                severity="warning",
                model=row.model,
                message=f"{gap}, which is more than rounding explains; {where}",
                advice="The fault may be in a fused kernel, or in how the file was made. Make the "
                f"file again from its source, or try another version of {runtime}.",
            )
        elif max(
            row.sqnr_db or math.inf, (row.drift_db or math.inf) - _UNEXPLAINED_DB
        ) < NOTICEABLE_DB and (row.layers_checked or not self._exceeds(_SUSPECT_DB)):
            yield Finding(
                code="rounding_drift",
                severity="info",
                model=row.model,
                message=f"{gap}, and rounding explains that. {DRIFT}. The simulation agrees "
                f"with itself to {row.drift_db:.1f} dB after a nudge of one step",
                advice="Judge the model by its score on this runtime.",
            )


def _difference(row: LayerGap) -> str:
    if row.state == "nonfinite":
        return "gives NaN or infinity where the simulation does not, or the reverse"
    share = cell("wrong_share", row.differing_share)
    return f"is up to {row.max_steps or 0:.0f} steps from the simulation, in {share} of its values"


def _explained(rows: Sequence[InexactKernel]) -> frozenset[str]:
    return frozenset(n for it in rows if it.overflows or it.rounds_input for n in it.covers)


def _first_rounded(graph: LayerGraph) -> dict[Tap, float | None]:
    """On each path from the inputs, with its scale. Where none is, the first layer's output."""
    found: dict[Tap, float | None] = {}
    after: set[Key] = set()
    for key, step in graph.steps.items():
        own = {Tap(*key, path): it.scale for path, it in step.outputs.items() if it.scale}
        if not (is_after := after.intersection(step.inputs)):
            found |= own
        after.update([key] if own or is_after else [])
    working = (it for it in graph.steps.values() if it.parameters.weight and it.outputs)
    return found or {Tap(*it.key, path): None for it in [*working][:1] for path in it.outputs}


def _step(tensor: Tensor, scale: float | None) -> float:
    values = tensor.nan_to_num(0, 0, 0).masked_fill(is_mask(tensor), 0)
    return max(scale or 0, float(values.max().clamp(min=0) - values.min().clamp(max=0)) / _LEVELS)


def _nudged(tensor: Tensor, scale: float | None) -> Tensor:
    draws = torch.randint(2 * _NUDGED, tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor + (scale or _step(tensor, None)) * ((draws == 0).int() - (draws == 1).int())


def _is_forced(simulated: Tensor, real: Tensor) -> bool:
    """Whether later layers get the same on both sides."""
    is_float = simulated.is_floating_point()
    return simulated.shape == real.shape and (is_float or simulated.equal(real))


def _add_outputs(
    sums: ErrorSums, expected: Mapping[str, Tensor], found: Mapping[str, Tensor], batch: Batch
) -> bool:
    """False if their shapes or indices differ."""
    alike = [path for path, it in expected.items() if _is_forced(it, found[path])]
    for path in (path for path in alike if expected[path].is_floating_point()):
        sums.add(*(Padding(batch).dropped(it[path]) for it in (expected, found)))
    return len(alike) == len(expected)


def _covers(graph: LayerGraph, step: Step, read: Collection[Key]) -> list[str]:
    """With the layers before it whose outputs stay inside its kernel."""
    inside = [graph.steps[key] for key in step.inputs if key not in read]
    before = (it for it in inside if it.parameters.weight or len(it.inputs) > 1)
    return [member.layer for it in (*before, step) for member in it.members]
