"""Compares a model's real kernels with its simulation.

Two correct runs can end far apart, because one value that rounds the other way changes more values
in the next layer. This is called drift. So the gap between the outputs is judged against the
simulation's own drift after a tiny change, and each layer is compared on its real inputs.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.analysis.kernels.fallback import listed
from pipeline.analysis.kernels.saturation import REMEDY
from pipeline.core.errors import InputError
from pipeline.core.results import Finding
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ErrorSums, State, decibels, is_mask
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model
from pipeline.models.layer_graph import Key, LayerGraph, Step, Tap
from pipeline.models.onnx.model import has_kv_cache
from pipeline.report.formats import cell, counted
from pipeline.runtimes.readings import InexactKernel, LayerKernel, few_tokens, renamed

# Two forms of one quantized model may round both a value and one of its inputs differently.
ROUNDING_STEPS = 2.5
ROUNDING_DB = 40.0  # the limit for a tensor that is not quantized
DRIFT = (
    "Rounding explains this gap: a few values near a tie round the other way, and each of them "
    "changes more values in later layers"
)
# Output SQNRs. Under the second, drift could hide a fault.
_NOTICEABLE_DB, _MAY_HIDE_DB = 30.0, 20.0
ROUNDING_RMS_STEPS = 0.6  # ties in an average reach 0.5, and always rounding down gives 0.7
_IN_HALF = 4  # how much more error is allowed where floats have 16 bits
_LEVELS, _NEAR_ZERO, _PERTURBATION = 255, 1e-6, 2e-4
_SAMPLES, _AT_ONCE = 8, 2
_NUDGED = 100  # the drift test changes one value in this many
_SUSPECT_DB, _UNEXPLAINED_DB = 2.0, 10.0  # how far the outputs' SQNR is below the drift's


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


class _Sums:
    """The error sums of one tensor. For a float tensor, a step is what 8 bits would give it."""

    def __init__(self, scale: float | None) -> None:
        self.scale, self.step, self.differing, self.has_ties = scale, 0.0, 0, False
        self.errors, self.perturbed = ErrorSums(), ErrorSums()

    def add(self, simulated: Tensor, real: Tensor, perturbed: Tensor) -> None:
        self.errors.add(simulated, real)
        self.perturbed.add(simulated, perturbed if perturbed.shape == real.shape else simulated)
        self.step = max(self.step, _step(simulated, self.scale))
        self.differing += int(((simulated - real).abs() > self.step / 2).sum())

    def fill(self, row: LayerGap, slack: float) -> None:
        errors, step = self.errors, slack * (self.step or _NEAR_ZERO)
        row.state, row.sqnr_db = errors.state, errors.sqnr_db
        row.max_steps = errors.max_steps(self.step)
        row.differing_share = self.differing / max(errors.count, 1)
        largest = (errors.max_abs_error or 0) - 2 * (self.perturbed.max_abs_error or 0)
        if self.scale or not self.step:
            is_off = (errors.mse or 0) - (self.perturbed.mse or 0) > (
                ROUNDING_RMS_STEPS * step
            ) ** 2
        else:
            is_off = decibels(max(errors.noise - self.perturbed.noise, 0) / slack**2) < ROUNDING_DB
        row.mismatch = errors.state == "nonfinite" or is_off or largest > ROUNDING_STEPS * step


class SimulationCheck:
    """`inexact` lists the kernels that are known to saturate or to quantize their input. They have
    their own findings, so they are not reported here."""

    def __init__(self, name: str, model: Model, inexact: Sequence[InexactKernel]) -> None:
        self.output, self.layers = OutputGap(name, model.runtime), list[LayerGap]()
        self._model, self._known = model, _explained(inexact)
        self._at_risk = {name for it in inexact for name in it.covers} - self._known
        is_half = model.has_half_weights or model.backend.computes_in_half
        self._slack = _IN_HALF if is_half else 1
        self._gap, self._drift, self._tapped_gap = ErrorSums(), ErrorSums(), ErrorSums()
        self._has_ties = False  # index outputs differ, so later tensors may hold different rows

    def run(self, data: Data, by_layer: bool | None) -> None:
        model, row = self._model, self.output
        if (simulation := model.simulation()) is None:
            row.reason = "the file does not include the graph that would simulate it"
            return
        few = data.indices[:: max(data.samples // _SAMPLES, 1)][:_SAMPLES]
        data = replace(data, indices=few, batch_size=model.fixed_batch_size or _AT_ONCE)
        batches = [few_tokens(data.first())] if has_kv_cache(model) else list(data)
        batches = [it for it in batches if not any(x.isnan().any() for x in it.inputs)]
        try:
            if not batches:
                raise InputError("the samples contain NaN, which each kernel treats differently")
            graph = simulation.layer_graph(batches[0])
            self._compare_outputs(simulation, graph, batches)
            if self._is_worth_tapping() if by_layer is None else by_layer:
                self._compare_layers(simulation, graph, batches, data)
            else:
                row.reason = (
                    "the layers were not checked one by one. Set `by_layer=true` to check them"
                )
        except InputError as error:
            row.reason = str(error)
        finally:
            simulation.unload()

    def _is_worth_tapping(self) -> bool:
        """A float model, or one whose layers are slow to read, is checked by layer only if its
        outputs look suspicious."""
        is_float, gap = self._model.provenance.precision == "float", decibels(self._gap.noise)
        if not (is_float or self._model.taps_are_slow) or self._has_ties:
            return True
        return gap < (ROUNDING_DB if is_float else _MAY_HIDE_DB) or self._exceeds(_SUSPECT_DB)

    def _compare_outputs(self, simulation: Model, graph: LayerGraph, batches: list[Batch]) -> None:
        first, row = _first_rounded(graph), self.output
        real = [self._model.run(batch) for batch in batches]
        _add_outputs(again := ErrorSums(), real[0], self._model.run(batches[0]), batches[0])
        if decibels(again.noise) < 2 * ROUNDING_DB:
            raise InputError("the model gives a different result on each run")
        # This keeps one session in use at a time.
        traces = [simulation.trace(batch, first) for batch in batches]
        for batch, outputs, own in zip(batches, real, traces, strict=True):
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
        sums: dict[Tap, _Sums] = {}
        for batch in batches:
            real, padding = self._model.trace(batch, scales), Padding(batch)
            given = {tap: it if scales[tap] else _perturbed(it) for tap, it in real.layers.items()}
            own, perturbed = (simulation.trace(batch, it, it).layers for it in (real.layers, given))
            _add_outputs(self._tapped_gap, simulation.run(batch), real.outputs, batch)
            unlike = {tap for tap, it in own.items() if not _is_forced(it, real.layers[tap])}
            self._has_ties |= bool(unlike)
            for tap, scale in scales.items():
                is_unlike = unlike.intersection([tap, *graph.steps[tap.key].reads])
                if tap not in own:
                    unlike.update([tap] if is_unlike else [])
                elif is_unlike:
                    sums.setdefault(tap, _Sums(scale)).has_ties = True
                elif own[tap].is_floating_point() and own[tap].numel():
                    sides = (it.get(tap, own[tap]) for it in (own, real.layers, perturbed))
                    sums.setdefault(tap, _Sums(scale)).add(*map(padding.dropped, sides))
        inexact = _explained(simulation.backend.inexact_kernels(simulation, data))
        read = {tap.key for tap in sums}
        for tap, each in sums.items():
            covers = _covers(graph, graph.steps[tap.key], read)
            row = LayerGap(self.output.model, tap.layer, covers, tap.call)
            if inexact.intersection(covers):
                row.reason = "simulating this layer needs an integer kernel that is not exact here"
            elif each.has_ties:
                row.reason = self.output.reason = (
                    "the indices differ, which can happen when scores are tied"
                )
            else:
                each.fill(row, self._slack)
            self.layers.append(renamed(row, self._model.name_map))
        self.output.layers_checked = sum(it.mismatch is not None for it in self.layers)
        self.output.mismatched_layers = sum(bool(it.mismatch) for it in self.layers)

    def _exceeds(self, margin_db: float) -> bool:
        """Whether the outputs are further off than rounding explains."""
        explained = decibels(max(self._drift.noise, self._tapped_gap.noise)) - margin_db
        return decibels(self._gap.noise / self._slack**2) < min(explained, ROUNDING_DB)

    def findings(self, kernels: Sequence[LayerKernel]) -> Iterator[Finding]:
        row, runtime = self.output, self.output.runtime
        gap = f"agree to {row.sqnr_db:.1f} dB" if row.sqnr_db is not None else "differ"
        gap = f"The outputs of {runtime} and of the simulation {gap}"
        wrong = [it for it in self.layers if it.mismatch and not self._known & {*it.covers}]
        if wrong:
            worst = min(wrong, key=lambda it: -math.inf if it.sqnr_db is None else it.sqnr_db)
            kernel = next((it.kernel for it in kernels if worst.covers[0] in it.covers), None)
            others = [it.covers[0] for it in wrong if it is not worst]
            more = f". The same holds for {counted(len(others), 'more layer')} ({listed(others)})"
            yield Finding(
                code="runtime_mismatch",
                severity="warning",
                **{key: getattr(worst, key) for key in ("model", "layer", "call", "covers")},
                message=f"{' + '.join(worst.covers)}: given the same input, "
                f"{kernel or 'its kernel'} {_difference(worst)}{more * bool(others)}. {gap}",
                advice="Rounding cannot explain this, so the file's results may be wrong here. "
                f"{self._remedy(worst)}",
            )
        elif self._known or row.mismatched_layers or self._has_ties:
            return
        elif self._exceeds(_UNEXPLAINED_DB):
            where = (
                row.reason
                or "no single layer differs when its output is read, which also undoes fusions"
            )
            yield Finding(
                code="runtime_mismatch",
                severity="warning",
                model=row.model,
                message=f"{gap}, which is more than rounding explains; {where}",
                advice="The fault may be in a fused kernel, or in how the file was made. Make the "
                f"file again from its source, or try another version of {runtime}.",
            )
        elif row.layers_checked or not self._exceeds(_SUSPECT_DB):
            both, more = f"{runtime} and of the simulation", f"; {row.reason}" * bool(row.reason)
            yield from drift_findings(row.model, both, row.sqnr_db, more)

    def _remedy(self, layer: LayerGap) -> str:
        model, glob = self._model, layer.covers[0].replace("[", "[[]")
        if self._at_risk.intersection(layer.covers):
            return f"The layer's weights are large enough to saturate the kernel. {REMEDY}"
        if model.backend.computes_in_half:
            return f"{model.runtime} is set to compute floats in 16 bits. Try 32 bits."
        override = (
            f", or keep the layer in float with a recipe override that has `match: '{glob}'` and "
            f"`activations: {{bits: float}}`"
        )
        is_quantized = model.provenance.precision != "float"
        return f"Try another version of {model.runtime}{override * is_quantized}."


def drift_findings(
    model: str, both: str, sqnr_db: float | None, more: str = ""
) -> Iterator[Finding]:
    """A note on the gap between two runs of one quantized model, where no fault was found."""
    if sqnr_db is not None and sqnr_db < _NOTICEABLE_DB:
        yield Finding(
            code="rounding_drift",
            severity="info",
            model=model,
            message=f"The outputs of {both} agree to only {sqnr_db:.1f} dB. {DRIFT}{more}",
            advice="This is not a fault. Judge the model by its score on the runtime that you "
            "ship.",
        )


def _difference(row: LayerGap) -> str:
    if row.state == "nonfinite":
        return "gives NaN or infinity where the simulation does not, or the reverse"
    share = cell("wrong_share", row.differing_share)
    return (
        f"differs from the simulation in {share} of its values, by up to {row.max_steps or 0:.0f} "
        "quantization steps"
    )


def _explained(rows: Sequence[InexactKernel]) -> frozenset[str]:
    return frozenset(n for it in rows if it.overflows or it.rounds_input for n in it.covers)


def _first_rounded(graph: LayerGraph) -> dict[Tap, float | None]:
    """The first quantized tensor on each path from the inputs, with its scale. If no tensor has a
    static scale, the output of the first layer with weights is used."""
    found: dict[Tap, float | None] = {}
    after: set[Key] = set()
    is_static = any(it.scale for step in graph.steps.values() for it in step.outputs.values())
    for key, step in graph.steps.items():
        own = {
            Tap(*key, path): it.scale
            for path, it in step.outputs.items()
            if (it.scale if is_static else step.parameters.weight)
        }
        found |= {} if after.intersection(step.inputs) else own
        after.update([key] if own or after.intersection(step.inputs) else [])
    return found


def _step(tensor: Tensor, scale: float | None) -> float:
    values = tensor.nan_to_num(0, 0, 0).masked_fill(is_mask(tensor), 0)
    return max(scale or 0, float(values.max().clamp(min=0) - values.min().clamp(max=0)) / _LEVELS)


def _nudged(tensor: Tensor, scale: float | None) -> Tensor:
    draws = torch.randint(2 * _NUDGED, tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor + (scale or _step(tensor, None)) * ((draws == 0).int() - (draws == 1).int())


def _perturbed(tensor: Tensor) -> Tensor:
    """Change a float tensor very slightly. A layer may quantize its own input, and this shows how
    much ties in that rounding change its output."""
    factors = 1 + _PERTURBATION * torch.rand(
        tensor.shape, generator=torch.Generator().manual_seed(0)
    )
    return (tensor * factors).to(tensor.dtype) if tensor.is_floating_point() else tensor


def _is_forced(simulated: Tensor, real: Tensor) -> bool:
    """Whether the real tensor can replace the simulated one, so that later layers get equal
    inputs."""
    is_float = simulated.is_floating_point()
    return simulated.shape == real.shape and (is_float or simulated.equal(real))


def _add_outputs(
    sums: ErrorSums, expected: Mapping[str, Tensor], found: Mapping[str, Tensor], batch: Batch
) -> bool:
    """Add the outputs to the sums. Returns False if their shapes or indices differ."""
    alike = [path for path, it in expected.items() if _is_forced(it, found[path])]
    for path in (path for path in alike if expected[path].is_floating_point()):
        sums.add(*(Padding(batch).dropped(it[path]) for it in (expected, found)))
    return len(alike) == len(expected)


def _covers(graph: LayerGraph, step: Step, read: Collection[Key]) -> list[str]:
    """The step's layers, with the earlier layers whose outputs stay inside the same kernel."""
    inside = [graph.steps[key] for key in step.inputs if key not in read]
    before = (it for it in inside if it.parameters.weight or len(it.inputs) > 1)
    return [member.layer for it in (*before, step) for member in it.members]
