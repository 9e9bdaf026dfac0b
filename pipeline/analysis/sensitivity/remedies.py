"""Chooses an override for each diagnosis, by measuring what it does to the whole model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.analysis.sensitivity.causes import Diagnosis
from pipeline.analysis.sensitivity.findings import NO_GAIN_DB
from pipeline.analysis.sensitivity.measuring import Effect, measure
from pipeline.analysis.sensitivity.rehearsal import Rehearsal
from pipeline.analysis.sensitivity.subject import Layer, Subject
from pipeline.analysis.sensitivity.variants import with_room_for_bias
from pipeline.data.batch import Data
from pipeline.data.splits import fixed_share, without
from pipeline.metrics.error_sums import decibels
from pipeline.quantize.recipe import Override
from pipeline.quantize.simulator.parts import Changes

# A dearer remedy is only tried where this much is to be had: beyond a cheap one, or in its place.
_WORTH_MORE_DB, _WORTH_ANY_DB = 1.0, 0.3
_GOOD_ENOUGH = 0.5  # of the gain in dB

_FREE, _SLOWER, _FLOAT = "none", "a slower integer kernel", "float kernels on a CPU"

# Each is what to do in any tool, with {} for the layer, and the same as a recipe's options.
_Action = tuple[str, Mapping[str, Any]]
_EQUALIZE = "equalise the channels that {} reads", {"activations": {"equalize": 0.5}}
_MIN_MAX = "calibrate {} by min-max", {"activations": {"calibration": "minmax"}}
_PERCENTILE = (
    "calibrate {} by percentile",
    {"activations": {"calibration": "percentile", "percentile": 99.9}},
)
_PER_CHANNEL = "quantize the weights of {} per channel", {"weights": {"per_channel": True}}
_CORRECTED = "correct the bias of {}", {"weights": {"bias_correction": True}}
_COMPENSATED = "round the weights of {} by GPTQ", {"weights": {"rounding": "compensated"}}
_BOTH = (
    "round the weights of {} by GPTQ, and correct its bias",
    {"weights": {"bias_correction": True, "rounding": "compensated"}},
)
_REDUCED = "give {} seven-bit weights", {"weights": {"range": "reduced"}}
_UINT8 = "give {} uint8 weights", {"weights": {"range": "full", "symmetric": False}}
_WIDE = "give {} 16-bit activations", {"activations": {"bits": 16}}
_UNQUANTIZED = "leave {} in float", {"activations": {"bits": "float"}}
_FITTED = (_EQUALIZE, _MIN_MAX, _PERCENTILE, _CORRECTED)


@dataclass(frozen=True)
class Option:
    """Something to try. Where no override says it, it brings its own `changes`."""

    action: str
    speed_cost: str
    override: Override | None = field(default=None, compare=False)
    changes: Changes | None = field(default=None, compare=False)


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
        return _gain_db(self.before.sums.noise, self.after.sums.noise)


_NOTHING = Option("", "")


class Pharmacy:
    """`real` is the error of the model as it runs, with any saturation."""

    def __init__(self, subject: Subject, calibration: Data | None, real: Effect) -> None:
        self._subject, self._has_calibration, self._real = subject, calibration is not None, real
        self._folds = _folds(subject, calibration)

    def prescribe(
        self, diagnoses: Mapping[Layer, Diagnosis], own_noise: Mapping[Layer, float]
    ) -> dict[Layer, Remedy]:
        """The cheapest that does most of what can be done for the layer."""
        subject = self._subject
        options = {layer: list(self._options(layer, found)) for layer, found in diagnoses.items()}
        distinct = list(dict.fromkeys(option for own in options.values() for option in own))
        by_fold = [self._changes(distinct, fitted_on) for fitted_on, _ in self._folds]
        options = {layer: [o for o in own if by_fold[0][o]] for layer, own in options.items()}
        effects: dict[Option, Effect] = {}

        def tried(layer: Layer, count: int | None) -> list[Remedy]:
            before = self._real if diagnoses[layer].cause == "saturation" else effects[_NOTHING]
            return [Remedy(option, before, effects[option]) for option in options[layer][:count]]

        def run(wanted: list[Option]) -> None:
            due = {o: Effect(subject.balance) for o in (_NOTHING, *wanted) if o not in effects}
            for changes, (_, data) in zip(by_fold, self._folds, strict=True) if due else ():
                variants = {option: changes.get(option, {}) for option in due}
                base = subject.sim.quantized
                measure(subject, variants, subject.balance, on_top_of=base, data=data, into=due)
            effects.update(due)

        run([own[0] for own in options.values() if own])
        unsolved = [
            layer
            for layer, own in options.items()
            if own and _leaves_much(tried(layer, 1)[0], own_noise[layer], sum(own_noise.values()))
        ]
        run([option for layer in unsolved for option in options[layer]])
        found = {layer: tried(layer, None if layer in unsolved else 1) for layer in options}
        return {layer: _first_good(own) for layer, own in found.items() if own}

    def _changes(self, options: Sequence[Option], fitted_on: Data) -> dict[Option, Changes]:
        overrides = {option: option.override for option in options if option.override}
        played = Rehearsal(self._subject, fitted_on).changes(list(overrides.values()))
        own = {option: option.changes for option in options if option.changes is not None}
        return own | dict(zip(overrides, played, strict=True))

    def _options(self, layer: Layer, diagnosis: Diagnosis) -> Iterator[Option]:
        if diagnosis.bias:
            changes = with_room_for_bias(self._subject.sim, diagnosis.bias, layer.weights)
            action = f"widen the weight scales of {self._in_words(layer.covers[0])} to fit its bias"
            yield Option(action, _FREE, changes=changes)
            return
        can_fit = self._has_calibration or len(self._folds) > 1
        for own, cost, name in self._actions(layer, diagnosis):
            if can_fit or own not in _FITTED:
                override = Override.of(name, own[1]) if name else Override(match="*", **own[1])
                yield Option(own[0].format(self._in_words(name)), cost, override)

    def _in_words(self, layer: str | None) -> str:
        """Another tool knows a layer of its ONNX file by the names of the nodes."""
        ops = () if self._subject.recipe else self._subject.sim.ops
        nodes = [op.node_name for op in ops if op.members and op.members[0].layer == layer]
        named = ", ".join(filter(None, nodes))
        return f"{layer} (ONNX: {named})" if named else layer or "every layer"

    def _actions(
        self, layer: Layer, diagnosis: Diagnosis
    ) -> Iterator[tuple[_Action, str, str | None]]:
        """From the cheapest, each with its cost and its layer. None stands for every layer."""
        cause, tensor, name = diagnosis.cause, diagnosis.tensor, layer.covers[0]
        if cause == "saturation":
            yield _REDUCED, _FREE, None
        if cause in ("saturation", "wrong_weights"):  # no option of a recipe causes the latter
            return
        if diagnosis.is_miscalibrated:
            yield _MIN_MAX, _FREE, None
        if cause in ("outlier_channel", "mismatched_inputs") and tensor and tensor.products:
            reader = tensor.products[0].members or layer.members
            cost = _FREE if tensor.switches[0].by_writer else "one multiplication"
            yield _EQUALIZE, cost, reader[0].layer
        if cause == "mismatched_inputs" and tensor and not tensor.consumers and not layer.weights:
            yield _UNQUANTIZED, _FLOAT, name  # it only joins the model's outputs
        if cause in ("clipping", "shared_quantizer"):
            yield _MIN_MAX, _FREE, name
        if cause == "wasted_range":
            has_nothing_to_clip = diagnosis.is_range_unreached and not self._has_calibration
            yield _MIN_MAX if has_nothing_to_clip else _PERCENTILE, _FREE, name
        if cause == "uneven_weights":
            yield _PER_CHANNEL, _FREE, name
        if cause == "weight_rounding":
            yield self._better_rounding(layer), _FREE, name
            yield _UINT8, _SLOWER, name
        else:
            yield _WIDE, _FLOAT, name
        others = (each for each in self._subject.layers.values() if each.covers != layer.covers)
        if any(each.weights for each in others):  # or it would be the float model
            yield _UNQUANTIZED, _FLOAT, name
        if cause == "mixed_scales":  # quiet samples are quiet in every layer
            yield _WIDE, _FLOAT, None

    def _better_rounding(self, layer: Layer) -> _Action:
        if not self._has_calibration:
            return _CORRECTED  # half of the data is seldom enough to fit compensation to
        recipe = self._subject.recipe
        is_corrected = recipe and recipe.for_layer(layer.covers).weights.bias_correction
        return _COMPENSATED if is_corrected else _BOTH


def _folds(subject: Subject, calibration: Data | None) -> list[tuple[Data, Data]]:
    """The samples that a remedy is fitted to, and those that it is then scored on."""
    data, recipe = subject.data, subject.recipe
    if calibration:
        return [(fixed_share(calibration, recipe.calibration_share if recipe else 1), data)]
    half = fixed_share(data, 0.5)
    rest = without(data, half)
    return [(half, rest), (rest, half)] if rest.samples else [(data, data)]


def _gain_db(before: float, after: float) -> float:
    return 0.0 if before == after else decibels(after) - decibels(before)


def _leaves_much(remedy: Remedy, own_noise: float, head_noise: float) -> bool:
    whole = max(remedy.before.balanced.noise, head_noise)
    if not math.isfinite(whole):
        return not math.isfinite(remedy.after.balanced.noise)
    possible = decibels(max(whole - own_noise, whole / 1e3)) - decibels(whole) if whole else 0
    worth = _WORTH_MORE_DB if remedy.gain_db >= NO_GAIN_DB else _WORTH_ANY_DB
    return possible > worth and remedy.gain_db < _GOOD_ENOUGH * possible


def _first_good(remedies: list[Remedy]) -> Remedy:
    best = max(remedies, key=lambda remedy: remedy.gain_db)
    # A model that is float but for one layer has no end to its gain.
    enough = _GOOD_ENOUGH * min(best.gain_db, 30)
    return next((each for each in remedies if each.gain_db >= enough), best)
