"""Finds the cause of a layer's error, from its weights and the values at its quantizers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pipeline.analysis.ranges.fit import overflowed_channels
from pipeline.analysis.sensitivity.dropped_clips import cutting
from pipeline.analysis.sensitivity.ranking import Entry, Ranking
from pipeline.analysis.sensitivity.subject import Layer, Subject, steps_from_float
from pipeline.analysis.sensitivity.tensor_facts import FAR_APART, TensorFacts
from pipeline.models.layer_graph import Key, Kind
from pipeline.models.quant_params import QuantParams
from pipeline.quantize.plan import QuantizedTensor, quantized_tensors
from pipeline.quantize.simulator.parts import ActivationSwitch, Name, Op, switched_on

Cause = Literal[
    "outlier_channel",
    "clipping",
    "wasted_range",
    "mismatched_inputs",
    "mixed_scales",
    "shared_quantizer",
    "bias_overflow",
    "uneven_weights",
    "wrong_weights",
    "saturation",
    "weight_rounding",
    "activation_rounding",
]
ORDINARY: tuple[Cause, ...] = ("weight_rounding", "activation_rounding")

_UNEVEN_WEIGHTS = 4.0
_FAIR_SHARE = 0.25
_WRONG_WEIGHTS_STEPS = 2.0
_MOSTLY_IN_SMALL_VALUES = 4.0  # the balanced noise over the pooled one
_JOINS = ("add", "cat", "concat", "stack")


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    evidence: str
    tensor: QuantizedTensor | None = None  # the faulty tensor, or one that can be equalised
    is_range_unreached: bool = False
    is_miscalibrated: bool = False  # the model's input does not fit its range either


def diagnose(subject: Subject, ranking: Ranking, worst: Sequence[Entry]) -> dict[Entry, Diagnosis]:
    causes = _Causes(subject, ranking, [entry.layer for entry in worst])
    return {entry: causes.of(entry) for entry in worst}


class _Causes:
    """Tensors are read with every quantizer off, so that no earlier error is taken for a cause."""

    def __init__(self, subject: Subject, ranking: Ranking, layers: Sequence[Layer]) -> None:
        self._subject, self._sim, self._ranking = subject, subject.sim, ranking
        self._qparams = {switch.name: switch.qparams for switch in self._sim.activations}
        self._tensors = [t for t in quantized_tensors(self._sim) if self._qparams[t.name]]
        self._inputs = [t for t in self._tensors if t.switches[0].source in self._sim.inputs]
        near = [t for layer in layers for t in (*self._own(layer), *self._read_by(layer))]
        axes = subject.layer_graph.channel_axes()
        self._facts: dict[QuantizedTensor, TensorFacts] = {}
        for tensor in (*near, *self._inputs):
            first, names = tensor.switches[0], {switch.name for switch in tensor.switches}
            direct = [op.product for op in tensor.products if names.intersection(op.reads)]
            axis = direct[-1].channel_axis if direct[-1:] and direct[-1] else None
            assert first.qparams is not None
            self._facts[tensor] = TensorFacts(
                first.qparams, axes.get(first.members[-1].key, 1) if axis is None else axis
            )
        self._peaks = {name: 0.0 for tensor in near for name in self._joined(tensor)}
        by_name = {tensor.name: facts for tensor, facts in self._facts.items()}
        pieces = subject.meter.values({*by_name, *self._peaks}, "looking for causes")
        for name, value, weight in pieces if layers else ():
            if name in by_name:
                by_name[name].add(value, weight)
            if name in self._peaks and value.numel():
                peak = float(value.float().nan_to_num(0).abs().amax())
                self._peaks[name] = max(self._peaks[name], peak)

    def of(self, entry: Entry) -> Diagnosis:
        layer = entry.layer
        weights, activations, both = (
            self._ranking.noise_of(layer, part) for part in ("weights", "activations", "both")
        )
        if entry.parts == ("kernel",) and (entry.noise or 0) > 2 * both:
            return Diagnosis("saturation", "its integer kernel overflows on this processor")
        if weights > activations:
            # The weights that read a huge channel are tiny, and are quantized to zero.
            faults = (found for t in self._read_by(layer) for found in self._faults(t, "its input"))
            outliers = (it for it in faults if it.cause in ("mismatched_inputs", "outlier_channel"))
            usual = Diagnosis(
                "weight_rounding", "this is ordinary rounding error, mostly in its weights"
            )
            return (*self._of_biases(layer), *self._of_weights(layer), *outliers, usual)[0]
        hits_small = (entry.noise or 0) > _MOSTLY_IN_SMALL_VALUES * (entry.pooled_noise or 0)
        if not (found := self._of_tensors(layer, hits_small)):
            evidence = "this is ordinary rounding error, mostly in its activations"
            tensors = (t for t in reversed(self._own(layer)) if t.can_equalize)
            return Diagnosis("activation_rounding", evidence, next(tensors, None))
        misfit = next(filter(None, map(self._other_preprocessing, self._inputs)), None)
        if misfit and found.cause in ("clipping", "wasted_range"):
            return replace(found, evidence=f"{found.evidence}. {misfit}", is_miscalibrated=True)
        return found

    def _other_preprocessing(self, tensor: QuantizedTensor) -> str | None:
        method = self._subject.options(tensor.switches[0].members).activations.calibration
        return self._facts[tensor].other_preprocessing(method in ("percentile", "histogram"))

    def _own(self, layer: Layer) -> list[QuantizedTensor]:
        return [t for t in self._tensors if set(t.switches) & set(layer.activations)]

    def _read_by(self, layer: Layer) -> list[QuantizedTensor]:
        return [t for t in self._tensors if any(op.key == layer.key for op in t.products)]

    def _of_tensors(self, layer: Layer, hits_small: bool) -> Diagnosis | None:
        """The fault in the layer's input or output that really causes its error, if there is one.

        One tensor may have a flaw while the other does the harm. `hits_small` says that the layer's
        error is mostly in the output's small values.
        """
        tensors, found = self._own(layer), dict[QuantizedTensor, Diagnosis]()
        for tensor in tensors:
            for fault in self._faults(tensor, "its output" if tensor.by_writer else "its input"):
                if fault.cause == "clipping" and not self._loses_by_clipping(layer, tensor):
                    continue
                if hits_small or fault.cause != "mixed_scales":
                    found.setdefault(tensor, fault)
        if not found or len(tensors) == 1:
            return next(iter(found.values()), None)
        alone = {t: switched_on([s for s in t.switches if s in layer.activations]) for t in tensors}
        noise = {t: it.balanced.noise for t, it in self._subject.meter.measure(alone).items()}
        worst = max(found, key=noise.__getitem__)
        return found[worst] if noise[worst] >= _FAIR_SHARE * max(noise.values()) else None

    def _loses_by_clipping(self, layer: Layer, tensor: QuantizedTensor) -> bool:
        """Whether clipping causes at least half of the quantizer's error at the output. A range may
        clip on purpose where the output hardly depends on it."""
        own = [switch for switch in tensor.switches if switch in layer.activations]
        clipped = {s.name: cutting(s, s.qparams.span) for s in own if s.qparams}
        effects = self._subject.meter.measure({"clipped": clipped, "all": switched_on(own)})
        return effects["clipped"].balanced.noise >= effects["all"].balanced.noise / 2

    def _faults(self, tensor: QuantizedTensor, name: str) -> list[Diagnosis]:
        """The tensor's faults, the most specific first."""
        facts = self._facts[tensor]
        found: dict[Cause, str | None] = {
            "clipping": facts.clipping(name),
            "shared_quantizer": self._shared(tensor, name),
            "mismatched_inputs": self._mismatched(tensor, name),
            "outlier_channel": facts.outlier_channel(name),
            "wasted_range": facts.wasted_range(name),
            "mixed_scales": facts.mixed_scales(name),
        }
        unreached = facts.is_range_unreached
        return [Diagnosis(cause, it, tensor, unreached) for cause, it in found.items() if it]

    def _shared(self, tensor: QuantizedTensor, name: str) -> str | None:
        facts, own = self._facts[tensor], self._writer(tensor.switches[0])
        writers = {other: self._writer(other.switches[0]) for other in self._tensors}
        calls = [
            key.call
            for other, key in writers.items()
            if key.layer == own.layer and key != own and self._have_one_scale(tensor, other.name)
        ]
        if not calls or facts.peak * FAR_APART / 2 > facts.reach:
            return None
        return (
            f"{name} shares one range with call {min(calls)} of {own.layer}. The range reaches "
            f"{facts.reach:.3g}, but this call's values reach only {facts.peak:.3g}"
        )

    def _writer(self, switch: ActivationSwitch) -> Key:
        op = self._sim.writers.get(switch.source)
        return (op and op.key) or switch.members[-1].key

    def _have_one_scale(self, tensor: QuantizedTensor, other: Name) -> bool:
        return _scale(self._qparams[tensor.name]) == _scale(self._qparams.get(other))

    def _mismatched(self, tensor: QuantizedTensor, name: str) -> str | None:
        peaks = [self._peaks[own] for own in self._joined(tensor) if self._peaks[own] > 0]
        if len(peaks) < 2 or max(peaks) < FAR_APART * min(peaks):
            return None
        return (
            f"{name} has one scale for the inputs of an add or a concat, whose peaks are as far "
            f"apart as {min(peaks):.3g} and {max(peaks):.3g}. One quantization step is "
            f"{self._facts[tensor].step:.3g}"
        )

    def _joined(self, tensor: QuantizedTensor) -> list[Name]:
        """The operands of the add or concat that writes the tensor, or reads it at one scale."""
        writers = self._sim.writers
        op = writers.get(tensor.switches[0].source)
        while op and (op.keeps_scale or len(self._operands(op)) == 1) and not op.product:
            is_passing = op.keeps_scale or not op.members or op.members[-1].kind is Kind.RELU
            op = writers.get(op.reads[0]) if is_passing else None
        if op and _is_join(op):
            return self._operands(op)
        for reader in filter(_is_join, tensor.consumers):
            if all(self._have_one_scale(tensor, name) for name in self._operands(reader)):
                return self._operands(reader)
        return []

    def _operands(self, op: Op) -> list[Name]:
        return [name for name in op.reads if name not in self._sim.constants]

    def _of_biases(self, layer: Layer) -> Iterator[Diagnosis]:
        for switch in layer.weights:
            bias, qparams = self._sim.constants[switch.name], switch.qparams
            if not qparams or qparams.dtype != "int32" or qparams.scale is None:
                continue
            fits = qparams.scale.numel() in (1, bias.numel())
            if fits and (channels := overflowed_channels(bias, qparams.scale)):
                yield Diagnosis(
                    "bias_overflow",
                    f"its bias overflows int32 in {len(channels)} of {bias.numel()} channels, "
                    f"such as channel {channels[0]}, because the weights' scale there is tiny",
                )

    def _of_weights(self, layer: Layer) -> Iterator[Diagnosis]:
        for switch in (s for s in layer.weights if s.on.ndim > 1 and s.has_float and s.qparams):
            if (steps := steps_from_float(self._sim, switch)) > _WRONG_WEIGHTS_STEPS:
                yield Diagnosis(
                    "wrong_weights",
                    f"its weights are {steps:.1f} quantization steps from the float ones, which "
                    "is more than rounding explains",
                )
            product, kind = switch.reader.product, switch.members[0].kind
            axis = product.output_axis if product else int(kind is Kind.CONV_TRANSPOSE)
            peaks = self._sim.constants[switch.name].movedim(axis, 0).flatten(1).abs().amax(1)
            ratio = float(peaks.max() / peaks[peaks > 0].median()) if peaks.any() else 0
            if _scale(switch.qparams) and ratio >= _UNEVEN_WEIGHTS:
                yield Diagnosis(
                    "uneven_weights",
                    f"its weights have one scale, and channel {int(peaks.argmax())} peaks "
                    f"{ratio:.0f}× above the median channel",
                )


def _is_join(op: Op) -> bool:
    return bool(op.members) and op.members[0].type.lower() in _JOINS and not op.product


def _scale(qparams: QuantParams | None) -> float | None:
    """The scale of a per-tensor quantizer, and otherwise None."""
    scale = qparams.scale if qparams else None
    return float(scale) if scale is not None and scale.numel() == 1 else None
