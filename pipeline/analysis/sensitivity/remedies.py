"""Chooses an override for each diagnosis, by measuring what it does to the whole model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.analysis.metrics import decibels
from pipeline.analysis.sensitivity.causes import Diagnosis
from pipeline.analysis.sensitivity.findings import NO_GAIN_DB
from pipeline.analysis.sensitivity.measuring import measure
from pipeline.analysis.sensitivity.rehearsal import Rehearsal
from pipeline.analysis.sensitivity.subject import Layer, Subject
from pipeline.quantize.recipe import Override

# A dearer remedy is only tried where this much is to be had: beyond a cheap one, or in its place.
_WORTH_MORE_DB, _WORTH_ANY_DB = 1.0, 0.3
_GOOD_ENOUGH = 0.5  # of the gain in dB

_FREE, _SLOWER, _FLOAT = "none", "a slower integer kernel", "float kernels on a CPU"
_EQUALIZE = {"activations": {"equalize": 0.5}}
_MIN_MAX = {"activations": {"calibration": "minmax"}}
_PERCENTILE = {"activations": {"calibration": "percentile", "percentile": 99.9}}
_PER_CHANNEL = {"weights": {"per_channel": True}}
_CORRECTED = {"weights": {"bias_correction": True}}
_COMPENSATED = {"weights": {"rounding": "compensated"}}
_BOTH = {"weights": {"bias_correction": True, "rounding": "compensated"}}
_UINT8 = {"weights": {"range": "full", "symmetric": False}}
_WIDE = {"activations": {"bits": 16}}
_UNQUANTIZED = {"activations": {"bits": "float"}}


@dataclass(frozen=True)
class Remedy:
    override: Override
    speed_cost: str
    noise_before: float = math.nan
    noise_after: float = math.nan

    @property
    def gain_db(self) -> float:
        if self.noise_before == self.noise_after:
            return 0.0
        return decibels(self.noise_after) - decibels(self.noise_before)


class Pharmacy:
    """`real_noise` is that of the model as it runs, with any saturation."""

    def __init__(
        self, subject: Subject, rehearsal: Rehearsal, has_calibration: bool, real_noise: float
    ) -> None:
        self._subject, self._rehearsal = subject, rehearsal
        self._has_calibration, self._real_noise = has_calibration, real_noise

    def prescribe(
        self, diagnoses: Mapping[Layer, Diagnosis], own_noise: Mapping[Layer, float]
    ) -> dict[Layer, Remedy]:
        """The cheapest that does most of what can be done for the layer."""
        options = {layer: list(self._options(layer, found)) for layer, found in diagnoses.items()}
        texts = {o.override.to_text(): o.override for own in options.values() for o in own}
        changes = dict(zip(texts, self._rehearsal.changes(list(texts.values())), strict=True))
        options = {
            layer: [option for option in own if changes[option.override.to_text()]]
            for layer, own in options.items()
        }
        noises: dict[str, float] = {}

        def tried(layer: Layer, count: int | None) -> list[Remedy]:
            is_real = diagnoses[layer].cause == "saturation"
            before = self._real_noise if is_real else noises[""]
            return [
                Remedy(o.override, o.speed_cost, before, noises[o.override.to_text()])
                for o in options[layer][:count]
            ]

        def run(remedies: list[Remedy]) -> None:
            due = {"", *(each.override.to_text() for each in remedies)} - set(noises)
            if due:
                variants = {text: changes.get(text, {}) for text in due}
                effects = measure(
                    self._subject, variants, on_top_of=self._subject.circuit.quantized
                )
                noises.update({text: effect.sums.noise for text, effect in effects.items()})

        run([own[0] for own in options.values() if own])
        unsolved = [
            layer
            for layer, own in options.items()
            if own and _leaves_much(tried(layer, 1)[0], own_noise[layer], sum(own_noise.values()))
        ]
        run([option for layer in unsolved for option in options[layer]])
        found = {layer: tried(layer, None if layer in unsolved else 1) for layer in options}
        return {layer: _first_good(own) for layer, own in found.items() if own}

    def _options(self, layer: Layer, diagnosis: Diagnosis) -> Iterator[Remedy]:
        """From the cheapest."""

        def option(options: Mapping[str, Any], cost: str, name: str = layer.covers[0]) -> Remedy:
            return Remedy(Override.of(name, options), cost)

        cause, tensor = diagnosis.cause, diagnosis.tensor
        if cause == "saturation":
            yield Remedy(
                Override.model_validate({"match": "*", "weights": {"range": "reduced"}}), _FREE
            )
            return
        if cause == "wrong_weights":  # no option of a recipe causes that
            return
        if cause in ("outlier_channel", "mismatched_inputs") and tensor and tensor.products:
            reader = tensor.products[0].members or layer.members
            cost = _FREE if tensor.switches[0].by_writer else "one multiplication"
            yield option(_EQUALIZE, cost, reader[0].layer)
        if cause in ("clipping", "shared_quantizer"):
            yield option(_MIN_MAX, _FREE)
        if cause == "wasted_range":
            has_nothing_to_clip = diagnosis.is_range_unreached and not self._has_calibration
            yield option(_MIN_MAX if has_nothing_to_clip else _PERCENTILE, _FREE)
        if cause == "uneven_weights":
            yield option(_PER_CHANNEL, _FREE)
        if cause == "weight_rounding":
            yield option(self._better_rounding(layer), _FREE)
            yield option(_UINT8, _SLOWER)
        else:
            yield option(_WIDE, _FLOAT)
        others = (each for each in self._subject.layers.values() if each.covers != layer.covers)
        if any(each.weights for each in others):  # or it would be the float model
            yield option(_UNQUANTIZED, _FLOAT)

    def _better_rounding(self, layer: Layer) -> Mapping[str, Any]:
        if not self._has_calibration:
            return _CORRECTED  # fitted to the samples that judge it, compensation flatters itself
        recipe = self._subject.recipe
        is_corrected = recipe and recipe.for_layer(layer.covers).weights.bias_correction
        return _COMPENSATED if is_corrected else _BOTH


def _leaves_much(remedy: Remedy, own_noise: float, head_noise: float) -> bool:
    whole = max(remedy.noise_before, head_noise)
    if not math.isfinite(whole):
        return not math.isfinite(remedy.noise_after)
    possible = decibels(max(whole - own_noise, whole / 1e3)) - decibels(whole) if whole else 0
    worth = _WORTH_MORE_DB if remedy.gain_db >= NO_GAIN_DB else _WORTH_ANY_DB
    return possible > worth and remedy.gain_db < _GOOD_ENOUGH * possible


def _first_good(remedies: list[Remedy]) -> Remedy:
    best = max(remedies, key=lambda remedy: remedy.gain_db)
    # A model that is float but for one layer has no end to its gain.
    enough = _GOOD_ENOUGH * min(best.gain_db, 30)
    return next((each for each in remedies if each.gain_db >= enough), best)
