"""Chooses an override for each diagnosis, by measuring what it does to the whole model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.analysis.sensitivity.causes import ORDINARY, Diagnosis
from pipeline.analysis.sensitivity.measuring import Effect
from pipeline.analysis.sensitivity.ranking import Entry, Ranking
from pipeline.analysis.sensitivity.subject import Layer, Subject
from pipeline.core.results import Row
from pipeline.data.batch import Data
from pipeline.data.splits import fixed_share, without
from pipeline.metrics.error_sums import decibels
from pipeline.quantize.plan import Plan
from pipeline.quantize.recipe import Override
from pipeline.quantize.requantize import Requantizer
from pipeline.quantize.simulator.parts import Changes

NO_GAIN_DB = 0.1
# A slower remedy is tried only if this much could be gained: the first figure if a faster remedy
# has helped, and the second if none has.
_WORTH_MORE_DB, _WORTH_ANY_DB = 1.0, 0.3
_GOOD_ENOUGH = 0.5  # of the gain in dB
_MOST_GAIN_DB = 30.0  # caps the gain, which is infinite if only one layer is quantized


# Each remedy in words that apply to any tool, with {} for the layer, and as recipe options.
_ACTIVATIONS: dict[str, tuple[str, Row]] = {
    "equalize": ("equalise the channels that {} reads", {"equalize": 0.5}),
    "minmax": ("calibrate {} by min-max", {"calibration": "minmax"}),
    "gradient": ("calibrate {} by gradients", {"calibration": "gradient"}),
    "percentile": ("calibrate {} by percentile", {"calibration": "percentile", "percentile": 99.9}),
    "16 bits": ("give {} 16-bit activations", {"bits": 16}),
    "arithmetic": ("compute {} in float, with int8 weights", {"arithmetic": "float"}),
    "float": ("leave {} in float", {"bits": "float"}),
}
_WEIGHTS: dict[str, tuple[str, Row]] = {
    "correct": ("correct the bias of {}", {"bias_correction": True}),
    "gptq": ("round the weights of {} by GPTQ", {"rounding": "compensated"}),
    "gptq, correct": (
        "round the weights of {} by GPTQ, and correct its bias",
        {"bias_correction": True, "rounding": "compensated"},
    ),
    "per channel": ("quantize the weights of {} per channel", {"per_channel": True}),
    "7 bits": ("give {} seven-bit weights", {"range": "reduced"}),
    "safe": ("keep the weights of {} from saturating", {"range": "auto"}),
    "8 bits": ("give {} eight-bit weights", {"bits": 8}),
    "uint8": ("give {} uint8 weights", {"range": "full", "symmetric": False}),
}
_FITTED = ("equalize", "minmax", "gradient", "percentile", "correct")  # these need samples
_UNEVEN_CHANNELS = ("outlier_channel", "mismatched_inputs")
_SPEED_COSTS = dict.fromkeys(
    ("16 bits", "arithmetic", "float"), "the layer runs on float kernels on a CPU"
)
_SPEED_COSTS["uint8"] = "a slower integer kernel"


@dataclass(frozen=True)
class Option:
    """A remedy to try. Without an override, the layer is quantized again with its current
    options."""

    action: str
    speed_cost: str
    layer: Layer = field(compare=False)
    override: Override | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Remedy:
    """An option, and the whole model's error without and with it."""

    option: Option
    before: Effect
    after: Effect

    @property
    def gain_db(self) -> float:
        return _gain_db(self.before.balanced.noise, self.after.balanced.noise)

    @property
    def pooled_gain_db(self) -> float:
        return _gain_db(self.before.pooled.noise, self.after.pooled.noise)


def best_remedies(
    subject: Subject,
    ranking: Ranking,
    diagnoses: Mapping[Entry, Diagnosis],
    calibration: Data | None,
) -> dict[Entry, Remedy]:
    """For each layer, the fastest remedy that achieves most of the possible gain."""
    trials = _Trials(subject, calibration)
    total = sum(entry.noise or 0 for entry in ranking.worst())
    waiting = {
        entry: list(trials.options(entry.layer, found))
        for entry, found in diagnoses.items()
        # Without a fault, a layer has little more to gain than its own share of the error.
        if found.cause not in ORDINARY or not _possible_db(entry, total) < NO_GAIN_DB
    }
    trials.fit([option for own in waiting.values() for option in own])
    waiting = {entry: list(filter(trials.does_anything, own)) for entry, own in waiting.items()}
    tried: dict[Entry, list[Remedy]] = {}
    head = sum(entry.noise or 0 for entry in diagnoses)
    while due := {entry: own.pop(0) for entry, own in waiting.items() if own}:
        effects = trials.effects(["as it is", *due.values()])
        for entry, option in due.items():
            before = effects["as it is"]
            if diagnoses[entry].cause == "saturation":
                before = trials.on_real_kernels(ranking)
            tried.setdefault(entry, []).append(Remedy(option, before, effects[option]))
            if not _leaves_much(max(tried[entry], key=_gain), entry, head):
                del waiting[entry]
    return {entry: _first_good(own) for entry, own in tried.items()}


class _Trials:
    """Tries remedies. Each is fitted to some samples and scored on others."""

    def __init__(self, subject: Subject, calibration: Data | None) -> None:
        self._subject, self._has_calibration = subject, calibration is not None
        data, scored, recipe = subject.data, subject.meter.data, subject.recipe
        self._can_fit = bool(calibration) or len(set(data.digests)) > 1
        if calibration:
            folds = [(fixed_share(calibration, recipe.calibration_share if recipe else 1), scored)]
        elif self._can_fit:
            half = fixed_share(data, 0.5)
            folds = [(own, without(scored, own)) for own in (half, without(data, half))]
        else:
            folds = [(data, scored)]
        self._folds = [fold for fold in folds if fold[1].samples]
        self._changes: list[dict[object, Changes]] = []
        self._effects: dict[object, Effect] = {}

    def fit(self, options: Sequence[Option]) -> None:
        options = list(dict.fromkeys(options))
        for fitted_on, _ in self._folds:
            requantizer = Requantizer(
                self._subject.sim, self._subject.recipe, fitted_on, self._subject.task
            )
            wanted = [own.override or _as_it_is(own.layer, requantizer) for own in options]
            self._changes.append(dict(zip(options, requantizer.changes(wanted), strict=True)))

    def does_anything(self, option: Option) -> bool:
        return bool(self._changes[0][option])

    def effects(self, labels: Sequence[object]) -> Mapping[object, Effect]:
        """The whole quantized model's error under each option. Any other label means no change."""
        meter = self._subject.meter
        due = {label: Effect(meter.balance) for label in labels if label not in self._effects}
        for changes, (_, data) in zip(self._changes, self._folds, strict=True) if due else ():
            variants = {label: changes.get(label, {}) for label in due}
            meter.measure(variants, on_top_of=meter.sim.quantized, data=data, into=due)
        self._effects |= due
        return self._effects

    def on_real_kernels(self, ranking: Ranking) -> Effect:
        """The whole quantized model's error, with the real kernels in the layers that saturate."""
        kernels = [entry.changes or {} for entry, part in ranking.rows() if part == "kernel"]
        for changes in self._changes:
            changes["real"] = {name: change for own in kernels for name, change in own.items()}
        return self.effects(["real"])["real"]

    def options(self, layer: Layer, diagnosis: Diagnosis) -> Iterator[Option]:
        if diagnosis.cause == "bias_overflow":  # our own calibration widens them by itself
            action = (
                f"widen the weight scales of {self._in_words(layer.covers[:1])} to fit its bias"
            )
            yield Option(action, "none", layer)
            return
        sim, options = self._subject.sim, self._subject.options(layer.members)
        for action, names in self._actions(layer, diagnosis):
            # A corrected bias is fitted again whenever the layer's rounding changes.
            is_fitted = action in _FITTED or (options.weights.bias_correction and action != "float")
            words, own = (_WEIGHTS | _ACTIVATIONS)[action]
            own = {"weights" if action in _WEIGHTS else "activations": own}
            override = Override.of(names, own) if names else Override(match="*", **own)
            cost = _SPEED_COSTS.get(action, "none")
            if action == "equalize" and diagnosis.tensor and not diagnosis.tensor.writer:
                cost = "one extra multiplication"
            if not (layer.activations or any(sim.reads_integers(s.reader) for s in layer.weights)):
                cost = (
                    "none, but the layer's weights take four times the space"
                    if action == "float"
                    else "none"
                )
            if action == "8 bits" and options.weights.block_size:
                cost = "the layer reads twice as many bytes of weights"
            if (self._can_fit or not is_fitted) and self._subject.model.support.runs(**own):
                yield Option(words.format(self._in_words(names)), cost, layer, override)

    def _actions(self, layer: Layer, diagnosis: Diagnosis) -> Iterator[tuple[str, list[str]]]:
        """The remedies to try, fastest first, each with its layers. An empty list means all
        layers."""
        cause, tensor, name = diagnosis.cause, diagnosis.tensor, layer.covers[:1]
        subject, options = self._subject, self._subject.options(layer.members)
        now, weights = options.activations, options.weights
        by_gradient = now.calibration == "gradient"
        support = subject.model.support
        has_floats = subject.offers_floats(layer.covers)
        has_floats |= not support.runs(activations={"bits": 16})
        if cause == "saturation":
            yield "safe" if subject.recipe else "7 bits", []
        if cause in ("saturation", "wrong_weights"):  # no option of a recipe causes the latter
            return
        if diagnosis.is_miscalibrated:
            yield "gradient" if by_gradient else "minmax", []
        is_plain = cause == "activation_rounding" and subject.recipe
        if tensor and tensor.products and (is_plain or cause in _UNEVEN_CHANNELS):
            yield "equalize", (tensor.products[0].covers or layer.covers)[:1]
        if cause == "mismatched_inputs" and tensor and not tensor.consumers and not layer.weights:
            yield "float", name  # it only joins the model's outputs
        is_stale = diagnosis.is_range_unreached and not self._has_calibration  # nothing to clip
        if cause in ("clipping", "shared_quantizer") or (cause == "wasted_range" and is_stale):
            yield "minmax", name
        elif subject.recipe and (tensor or is_plain) and not by_gradient:
            yield "gradient", name
        if cause == "wasted_range" and not (by_gradient or is_stale):
            yield "percentile", name
        if cause == "uneven_weights":
            yield "per channel", name
        if cause == "weight_rounding":
            gptq = "gptq" if weights.bias_correction else "gptq, correct"
            yield gptq if self._has_calibration else "correct", name  # half is too few for GPTQ
            if weights.bits < 8 or not has_floats:
                yield "8 bits" if weights.bits < 8 else "uint8", name
        elif has_floats:  # a quantizer is removed only if its readers compute in float too
            readers = (op for it in layer.activations for op in subject.sim.consumers(it.name))
            others = [op.covers[0] for op in readers if op.key in subject.layers]
            yield (
                "arithmetic" if support.unpacks_weights else "float",
                list(dict.fromkeys(name + others)),
            )
        else:
            yield "16 bits", name
        if any(it.weights and it.covers != layer.covers for it in subject.layers.values()):
            yield "float", name  # not for the only layer: that gives the float model
        if cause == "mixed_scales":  # quiet samples are quiet in every layer
            yield "arithmetic" if has_floats else "16 bits", []

    def _in_words(self, layers: Sequence[str]) -> str:
        """The layers' names. For another tool's ONNX file, it adds the node names that tool
        needs."""
        ops = () if self._subject.recipe else self._subject.sim.ops
        nodes = [op.node_name for op in ops if op.members and op.members[0].layer in layers]
        words, named = " and ".join(layers), ", ".join(filter(None, nodes))
        return f"{words} (ONNX: {named})" if named else words or "every layer"


def _as_it_is(layer: Layer, requantizer: Requantizer) -> Plan:
    options = {switch.reader: requantizer.weights_of(switch.reader) for switch in layer.weights}
    return Plan(weights={op: own for op, own in options.items() if own})


def _gain(remedy: Remedy) -> float:
    return remedy.gain_db


def _gain_db(before: float, after: float) -> float:
    return 0.0 if before == after else decibels(after) - decibels(before)


def _possible_db(entry: Entry, whole: float) -> float:
    """What the model would gain if the layer's error were gone."""
    return min(_gain_db(whole, max(whole - (entry.noise or 0), 0)), _MOST_GAIN_DB)


def _leaves_much(remedy: Remedy, entry: Entry, head_noise: float) -> bool:
    whole = max(remedy.before.balanced.noise, head_noise)
    if not math.isfinite(whole):
        return not math.isfinite(remedy.after.balanced.noise)
    possible = _possible_db(entry, whole)
    worth = _WORTH_MORE_DB if remedy.gain_db >= NO_GAIN_DB else _WORTH_ANY_DB
    return possible > worth and remedy.gain_db < _GOOD_ENOUGH * possible


def _first_good(remedies: list[Remedy]) -> Remedy:
    best = max(remedies, key=_gain)
    enough = _GOOD_ENOUGH * min(best.gain_db, _MOST_GAIN_DB)
    return next((each for each in remedies if each.gain_db >= enough), best)
