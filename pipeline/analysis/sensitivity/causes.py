"""Says why a layer loses what it does, from its weights and the values at its quantizers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from pipeline.analysis.sensitivity.measuring import measure
from pipeline.analysis.sensitivity.ranking import Entry, Ranking
from pipeline.analysis.sensitivity.subject import Layer, Subject
from pipeline.analysis.sensitivity.tensor_facts import LARGE, TensorFacts, read_tensors
from pipeline.analysis.sensitivity.variants import Rounded, overflows, product_of
from pipeline.models.layer_graph import Key, Kind
from pipeline.quantize.simulator.parts import ActivationSwitch, Name, Op, WeightSwitch, switched_on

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
# Gives a cause and its evidence, in which {} stands for the tensor.
_Check = Callable[[Rounded, TensorFacts], tuple[Cause, str] | None]

_FAR_APART = 8.0  # three of the eight bits
_UNEVEN_WEIGHTS = 4.0
_RARE = 0.001
_FEW_CHANNELS = 0.1
_FAIR_SHARE = 0.25
_WRONG_WEIGHTS_STEPS = 2.0
_MOSTLY_IN_SMALL_VALUES = 4.0  # the balanced noise over the pooled one
_OFTEN_CLIPPED = 0.05
_JOINS = ("add", "cat", "concat", "stack")


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    evidence: str
    tensor: Rounded | None = None  # the one at fault
    is_range_unreached: bool = False  # by these samples, so others have set it
    bias: WeightSwitch | None = None  # the one that overflows
    is_miscalibrated: bool = False  # the model's input does not fit its range either


def diagnose(
    subject: Subject, ranking: Ranking, worst: Mapping[Layer, Entry], tensors: Sequence[Rounded]
) -> dict[Layer, Diagnosis]:
    return _Doctor(subject, ranking, tensors).diagnose(worst)


class _Doctor:
    def __init__(self, subject: Subject, ranking: Ranking, tensors: Sequence[Rounded]) -> None:
        self._subject, self._sim, self._ranking = subject, subject.sim, ranking
        self._tensors = [tensor for tensor in tensors if tensor.switches[0].qparams]
        self._facts: dict[Name, TensorFacts] = {}

    def diagnose(self, worst: Mapping[Layer, Entry]) -> dict[Layer, Diagnosis]:
        axes = self._subject.model.layer_graph(self._subject.data.first()).channel_axes()
        inputs = [t for t in self._tensors if t.switches[0].source in self._sim.inputs]
        for layer in worst:
            for tensor in (*self._own(layer), *self._read_by(layer), *inputs):
                first = tensor.switches[0]
                axis = axes.get(first.members[-1].key, 1)
                names = {switch.name for switch in tensor.switches}
                for op in (op for op in tensor.products if names & set(op.reads)):
                    axis = product_of(op).channel_axis
                for name in self._joined(tensor):
                    self._facts.setdefault(name, TensorFacts(None, axis))
                self._facts[first.name] = TensorFacts(first.qparams, axis)
        read_tensors(self._sim, self._subject.data, self._facts)
        found = {layer: self._diagnosis(layer, entry) for layer, entry in worst.items()}
        misfit = next(filter(None, map(self._misfit, inputs)), None) if worst else None
        for layer, own in found.items():
            if misfit and own.cause in ("clipping", "wasted_range"):
                evidence = f"{own.evidence}. {misfit}"
                found[layer] = replace(own, evidence=evidence, is_miscalibrated=True)
        return found

    def _misfit(self, tensor: Rounded) -> str | None:
        """Every range follows from that of the model's input."""
        facts, recipe = self._facts[tensor.switches[0].name], self._subject.recipe
        covers = [member.layer for member in tensor.switches[0].members]
        may_clip = recipe and recipe.for_layer(covers).activations.calibration != "minmax"
        is_clipped = facts.clipped > _OFTEN_CLIPPED * facts.count and not may_clip
        if not facts.nonzero or not (is_clipped or not facts.large.any()):
            return None
        return (
            f"The model's input spans [{facts.low:.3g}, {facts.high:.3g}] and was calibrated for "
            f"[{facts.ends[0]:.3g}, {facts.ends[1]:.3g}], so on other data or other preprocessing"
        )

    def _diagnosis(self, layer: Layer, entry: Entry) -> Diagnosis:
        weights, activations, both = (
            self._ranking.noise_of(layer, part) for part in ("weights", "activations", "both")
        )
        if entry.parts == ("kernel",) and (entry.noise or 0) > 2 * both:
            return Diagnosis("saturation", "its integer kernel overflows on this processor")
        if weights > activations:
            outliers = self._outliers(self._read_by(layer))
            found = (*self._of_biases(layer), *self._of_weights(layer), *outliers)
            usual = Diagnosis("weight_rounding", "no fault stands out; its weights lose the most")
            return next(iter(found), usual)
        usual = Diagnosis(
            "activation_rounding", "no fault stands out; its activations lose the most"
        )
        hits_small = (entry.noise or 0) > _MOSTLY_IN_SMALL_VALUES * (entry.pooled_noise or 0)
        return self._of_tensors(layer, hits_small) or usual

    def _own(self, layer: Layer) -> list[Rounded]:
        return [t for t in self._tensors if set(t.switches) & set(layer.activations)]

    def _read_by(self, layer: Layer) -> list[Rounded]:
        return [t for t in self._tensors if any(op.key == layer.key for op in t.products)]

    def _of_tensors(self, layer: Layer, hits_small: bool) -> Diagnosis | None:
        """Of a layer's input and output, one may have a flaw while the other does the harm."""
        subject, tensors = self._subject, self._own(layer)
        found = {tensor: own for tensor in tensors if (own := self._of_tensor(tensor, hits_small))}
        if not found or len(tensors) == 1:
            return next(iter(found.values()), None)
        alone = {t: switched_on([s for s in t.switches if s in layer.activations]) for t in tensors}
        noise = {t: e.balanced.noise for t, e in measure(subject, alone, subject.balance).items()}
        worst = max(found, key=noise.__getitem__)
        return found[worst] if noise[worst] >= _FAIR_SHARE * max(noise.values()) else None

    def _of_tensor(self, tensor: Rounded, hits_small: bool) -> Diagnosis | None:
        """`hits_small` says that the layer's error is mostly in the output's quiet parts."""
        checks = [self._clipping, self._shared, self._mismatched, self._outlier, self._wasted]
        side = "output" if tensor.switches[0].by_writer else "input"
        return next(self._faults(tensor, side, checks + [self._mixed] * hits_small), None)

    def _outliers(self, tensors: Sequence[Rounded]) -> Iterator[Diagnosis]:
        """The weights that read a huge channel are tiny, and round to nothing."""
        for tensor in tensors:
            yield from self._faults(tensor, "input", (self._mismatched, self._outlier))

    def _faults(self, tensor: Rounded, side: str, checks: Sequence[_Check]) -> Iterator[Diagnosis]:
        facts = self._facts[tensor.switches[0].name]
        for check in checks if facts.count else ():
            if found := check(tensor, facts):
                evidence = found[1].replace("{}", f"its {side}", 1)
                yield Diagnosis(found[0], evidence, tensor, not facts.large.any())

    def _clipping(self, tensor: Rounded, facts: TensorFacts) -> tuple[Cause, str] | None:
        if facts.clipping_error <= facts.rounding_error:
            return None
        return "clipping", (
            f"{100 * facts.clipped / facts.count:.2g}% of {{}} is clipped: values span "
            f"[{facts.low:.3g}, {facts.high:.3g}], and the range is "
            f"[{facts.ends[0]:.3g}, {facts.ends[1]:.3g}]"
        )

    def _shared(self, tensor: Rounded, facts: TensorFacts) -> tuple[Cause, str] | None:
        first = tensor.switches[0]
        own = self._writer(first)
        others = (t.switches[0] for t in self._tensors if t is not tensor)
        sharers = {
            self._writer(other) for other in others if _same_qparams(first.qparams, other.qparams)
        }
        calls = [key.call for key in sharers if key.layer == own.layer and key != own]
        if not calls or facts.peak * _FAR_APART / 2 > facts.reach:
            return None
        return "shared_quantizer", (
            f"{{}} shares one range with call {min(calls)} of {own.layer}, and reaches "
            f"{facts.peak:.3g} of {facts.reach:.3g}"
        )

    def _writer(self, switch: ActivationSwitch) -> Key:
        op = self._sim.writers.get(switch.source)
        return (op and op.key) or switch.members[-1].key

    def _mismatched(self, tensor: Rounded, facts: TensorFacts) -> tuple[Cause, str] | None:
        peaks = [self._facts[name].peak for name in self._joined(tensor)]
        peaks = [peak for peak in peaks if peak > 0]
        if len(peaks) < 2 or max(peaks) < _FAR_APART * min(peaks):
            return None
        return "mismatched_inputs", (
            f"{{}} has one scale for values of different kinds: the inputs of an add or a concat, "
            f"whose peaks are {min(peaks):.3g} and {max(peaks):.3g}. One step is {facts.step:.3g}"
        )

    def _mixed(self, tensor: Rounded, facts: TensorFacts) -> tuple[Cause, str] | None:
        if not facts.nonzero:
            return None
        of_channels = float(facts.peaks[facts.peaks > 0].min())
        least, kind = min((of_channels, "channels"), (facts.least_sample_peak, "samples"))
        if facts.peak < _FAR_APART * least:
            return None
        return "mixed_scales", (
            f"{{}} has one scale for {kind} of different sizes, whose peaks run from {least:.3g} "
            f"to {facts.peak:.3g}. One step is {facts.step:.3g}"
        )

    def _outlier(self, tensor: Rounded, facts: TensorFacts) -> tuple[Cause, str] | None:
        peaks = facts.peaks.clamp_max(facts.reach)
        others = peaks[peaks > 0].sort().values[:-1]
        if not len(others):
            return None
        channel = int(facts.peaks.argmax())
        ratio = float(peaks[channel] / others.quantile(1 - _FEW_CHANNELS, interpolation="lower"))
        is_often = float(facts.large[channel]) > max(1, _RARE * facts.count / len(peaks))
        if ratio < _FAR_APART or not is_often:
            return None
        return "outlier_channel", (
            f"channel {channel} of {{}} peaks {ratio:.0f}× above most others, and sets the range "
            "for all"
        )

    def _wasted(self, tensor: Rounded, facts: TensorFacts) -> tuple[Cause, str] | None:
        large = int(facts.large.sum())
        rest = f"within {LARGE * facts.reach:.3g}, in a range that reaches {facts.reach:.3g}"
        if large >= facts.nonzero:
            return None
        if large <= _RARE * facts.nonzero or large == 1:
            but = f"all but {large} value(s)" if large else "all"
            return "wasted_range", f"{but} of {{}} stays {rest}"
        if large == facts.at_the_end:
            return "wasted_range", (
                f"{large / facts.count:.0%} of {{}} is at the end of the range, like a mask, and "
                f"the rest stays {rest}"
            )
        return None

    def _joined(self, tensor: Rounded) -> list[Name]:
        """The operands of the add or concat that writes the tensor, or reads it on one grid."""
        first, writers = tensor.switches[0], self._sim.writers
        op = writers.get(first.source)
        while op and (op.keeps_grid or len(self._operands(op)) == 1) and not op.product:
            is_passing = op.keeps_grid or not op.members or op.members[-1].kind is Kind.RELU
            op = writers.get(op.reads[0]) if is_passing else None
        if op and _is_join(op):
            return self._operands(op)
        grids = {switch.name: switch.qparams for switch in self._sim.activations}
        for reader in filter(_is_join, tensor.consumers):
            if all(
                _same_qparams(first.qparams, grids.get(name)) for name in self._operands(reader)
            ):
                return self._operands(reader)
        return []

    def _operands(self, op: Op) -> list[Name]:
        return [name for name in op.reads if name not in self._sim.constants]

    def _of_biases(self, layer: Layer) -> Iterator[Diagnosis]:
        for switch in layer.weights:
            if channels := overflows(self._sim, switch):
                evidence = (
                    f"its bias overflows int32 in {len(channels)} of {switch.on.numel()} channels, "
                    f"such as channel {channels[0]}, because the weights' scale there is tiny"
                )
                yield Diagnosis("bias_overflow", evidence, bias=switch)

    def _of_weights(self, layer: Layer) -> Iterator[Diagnosis]:
        for switch in (s for s in layer.weights if s.on.ndim > 1 and s.has_float):
            exact, qparams = self._sim.constants[switch.name], switch.qparams
            if qparams is None or qparams.scale is None:
                continue
            steps = float((switch.on - exact).square().mean().sqrt() / qparams.scale.max())
            if steps > _WRONG_WEIGHTS_STEPS:
                yield Diagnosis(
                    "wrong_weights",
                    f"its weights are {steps:.1f} steps from the float ones, which is no rounding",
                )
            peaks = _channel_peaks(switch, exact)
            ratio = float(peaks.max() / peaks[peaks > 0].median()) if peaks.any() else 0
            if qparams.scale.numel() == 1 and ratio >= _UNEVEN_WEIGHTS:
                yield Diagnosis(
                    "uneven_weights",
                    f"its weights have one scale, and channel {int(peaks.argmax())} peaks "
                    f"{ratio:.0f}× above the median channel",
                )


def _channel_peaks(switch: WeightSwitch, weight: Tensor) -> Tensor:
    product = switch.reader.product
    axis = product.output_axis if product else int(switch.members[0].kind is Kind.CONV_TRANSPOSE)
    return weight.movedim(axis, 0).flatten(1).abs().amax(1)


def _is_join(op: Op) -> bool:
    return bool(op.members) and op.members[0].type.lower() in _JOINS and not op.product


def _same_qparams(one: object, other: object) -> bool:
    scales = [getattr(qparams, "scale", None) for qparams in (one, other)]
    return scales[0] is not None and scales[1] is not None and torch.equal(scales[0], scales[1])
