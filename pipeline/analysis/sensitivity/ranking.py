"""Ranks the layers: estimates for all, and then measurements until the head of the list holds."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from pipeline.analysis.sensitivity.estimates import Estimator, Guide, NoGradientsError
from pipeline.analysis.sensitivity.measuring import Effect, Observer, measure
from pipeline.analysis.sensitivity.subject import Layer, Subject
from pipeline.core.errors import describe
from pipeline.core.results import RUINED_DB
from pipeline.metrics.balance import Balance
from pipeline.metrics.error_sums import OutputMetric
from pipeline.models.rescaling import Units
from pipeline.quantize.fusion import fuse
from pipeline.quantize.simulator.build import simulate
from pipeline.quantize.simulator.parts import Changes, switched_on

Part = Literal["both", "weights", "activations", "kernel"]
_RUINED = 10 ** (-RUINED_DB / 10)


@dataclass(eq=False)
class Entry:
    """One thing to measure. A layer with only weights or only activations has one for two rows."""

    layer: Layer
    parts: tuple[Part, ...]
    changes: Changes | None  # None: it cannot be measured
    estimate: float | None = None  # of the noise
    pooled_estimate: float | None = None
    effect: Effect | None = None

    @property
    def noise(self) -> float | None:
        """The balanced one, which the ranking goes by."""
        return self.effect.balanced.noise if self.effect else self.estimate

    @property
    def pooled_noise(self) -> float | None:
        return self.effect.sums.noise if self.effect else self.pooled_estimate

    @property
    def ruined(self) -> str | None:
        return self.effect.ruined if self.effect else None

    @property
    def place(self) -> tuple[bool, float]:
        """One ruined channel among thousands adds little to any mean, so it goes first."""
        noise = -1.0 if self.noise is None else self.noise
        return not self.ruined and noise < _RUINED, -noise


class Ranking:
    def __init__(self, subject: Subject, saturated: Collection[str]) -> None:
        self._subject = subject
        self.entries = [e for layer in subject.layers.values() for e in self._of(layer, saturated)]
        self.why_exact: str | None = None
        self.unchanged: Effect | None = None

    def estimate(self, probes: int) -> None:
        """What gets no estimate is measured."""
        subject = self._subject
        try:
            guide = self._guide()
            pooled = balanced = self._estimates(probes, guide, None)
            if subject.balance and not subject.balance.is_pooled:
                balanced = self._estimates(probes, guide, subject.balance)
        except NoGradientsError as error:
            self.why_exact = str(error)
            return
        for entry in pooled.keys() & balanced.keys():
            entry.estimate, entry.pooled_estimate = balanced[entry], pooled[entry]

    def _estimates(
        self, probes: int, guide: Guide | None, balance: Balance | None
    ) -> dict[Entry, float]:
        simple = {
            entry: entry.changes
            for entry in self.entries
            if entry.changes and entry.parts[-1] in ("weights", "activations")
        }
        whole = {e.layer: e for e in self.entries if e.changes and e.parts == ("both",)}
        sums = dict.fromkeys([*simple, *whole.values()], 0.0)
        gains = dict.fromkeys(self._subject.paths, 1.0)
        estimator = Estimator(self._subject, gains, probes, guide, balance)
        for effects in estimator.effects(simple):
            for entry in simple:
                if together := whole.get(entry.layer):
                    effects[together] = effects.get(together, 0) + effects[entry]
            for entry, effect in effects.items():
                sums[entry] += float(effect.square().sum())
        # A flat step, such as a rounding in the model itself, hides an error from the gradient.
        signal = estimator.signal
        return {e: total / signal for e, total in sums.items() if 0 < total < math.inf and signal}

    def confirm(self, top: int, metric: OutputMetric | None, observer: Observer | None) -> None:
        """Until the `top` worst layers and the `top` first rows are all measured."""
        subject = self._subject
        while (due := self._due(top)) or observer:
            variants = {
                entry: entry.changes or {} for entry in (*due, *[_UNCHANGED] * bool(metric))
            }
            effects = measure(subject, variants, subject.balance, metric=metric, observer=observer)
            self.unchanged, observer = effects.get(_UNCHANGED), None
            for entry in due:
                entry.effect = effects[entry]
            for entry in due:
                self._correct_siblings(entry)

    def rows(self) -> list[tuple[Entry, Part]]:
        """Worst first. Those that have no figure come last."""
        rows = [(entry, part) for entry in self.entries for part in entry.parts]
        return sorted(rows, key=lambda row: row[0].place)

    def worst_layers(self, top: int) -> dict[Layer, Entry]:
        """Each with its worst row among those that stand for the whole layer."""
        found: dict[Layer, Entry] = {}
        for entry, part in self.rows():
            is_whole = part in ("both", "kernel") or entry.layer.lacks_float_weights
            if is_whole and entry.noise is not None and len(found) < top:
                found.setdefault(entry.layer, entry)
        return found

    def noise_of(self, layer: Layer, part: Part) -> float:
        own = (entry for entry in self.entries if entry.layer is layer and part in entry.parts)
        return next((entry.noise for entry in own), None) or 0.0

    def _of(self, layer: Layer, saturated: Collection[str]) -> Iterator[Entry]:
        weights = None if layer.lacks_float_weights else switched_on(layer.weights)
        activations = switched_on(layer.activations)
        if layer.weights and layer.activations:
            yield Entry(layer, ("both",), None if weights is None else weights | activations)
            yield Entry(layer, ("weights",), weights)
            yield Entry(layer, ("activations",), activations)
        elif layer.weights:
            yield Entry(layer, ("both", "weights"), weights)
        else:
            yield Entry(layer, ("both", "activations"), activations)
        real_kernel = self._subject.sim.real_kernel
        is_saturated = any(name in saturated for name in layer.covers)
        if real_kernel and is_saturated and (changes := real_kernel(layer.key)):
            yield Entry(layer, ("kernel",), activations | dict(changes))

    def _due(self, top: int) -> list[Entry]:
        head = {*self.worst_layers(top).values(), *(entry for entry, _ in self.rows()[:top])}
        open_ones = (e for e in self.entries if e.changes is not None and e.effect is None)
        return [entry for entry in open_ones if entry.estimate is None or entry in head]

    def _correct_siblings(self, entry: Entry) -> None:
        """The estimates of a layer's parts share the probes' luck with that of the whole."""
        noise, pooled = entry.noise or 0, entry.pooled_noise or 0
        is_finite = 0 < noise < math.inf and 0 < pooled < math.inf
        if entry.parts == ("both",) and entry.estimate and entry.pooled_estimate and is_finite:
            for other in (e for e in self.entries if e.layer is entry.layer and not e.effect):
                if other.estimate and other.pooled_estimate:
                    other.estimate *= noise / entry.estimate
                    other.pooled_estimate *= pooled / entry.pooled_estimate

    def _guide(self) -> Guide | None:
        subject, model = self._subject, self._subject.model
        if not subject.has_float_outputs:
            raise NoGradientsError("its outputs are integers")
        if subject.sim.differentiable:
            return None
        if model.names_are_inferred:
            raise NoGradientsError("it is another tool's ONNX file")
        try:
            source = fuse(model.qat_weights() or subject.reference, subject.data)
        except Exception as error:  # whatever keeps the reference from being a graph
            raise NoGradientsError(f"the reference gives no graph: {describe(error)}") from error
        sim = simulate(source)
        sizes = {sim.fixed_batch_size, subject.sim.fixed_batch_size}
        if len(sizes) > 1 or not set(subject.paths) <= set(sim.outputs):
            raise NoGradientsError("the reference has other outputs or another fixed batch size")
        return Guide(sim, Units(source.provenance.rescalings, model.provenance.rescalings))


_UNCHANGED = Entry(Layer(()), (), {})
