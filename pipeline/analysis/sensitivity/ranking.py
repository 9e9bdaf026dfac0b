"""Ranks the layers: estimates all of them, then measures until the top of the list is exact."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from pipeline.analysis.sensitivity.estimates import Estimator, NoGradientsError
from pipeline.analysis.sensitivity.measuring import Effect
from pipeline.analysis.sensitivity.subject import Layer, Subject
from pipeline.core.results import RUINED_DB
from pipeline.metrics.error_sums import decibels
from pipeline.quantize.simulator.parts import Changes, switched_on
from pipeline.tasks.options import UserMetric

Part = Literal["both", "weights", "activations", "kernel"]
# At most this many times `top` rows are measured. Among many similar layers, some unmeasured
# estimate is always a little higher.
_MOST_MEASURED = 4
_RUINED = 10 ** (-RUINED_DB / 10)


@dataclass(eq=False)
class Entry:
    """One thing to measure. A layer that has only weights or only activations fills two rows with
    one."""

    layer: Layer
    parts: tuple[Part, ...]
    changes: Changes | None  # None: it cannot be measured
    noise: float | None = None  # the balanced one, which the ranking goes by
    pooled_noise: float | None = None
    effect: Effect | None = None  # without one, the noises are estimates

    @property
    def ruined(self) -> str | None:
        return self.effect.ruined if self.effect else None

    @property
    def sqnr_db(self) -> float | None:
        return self.effect.pooled.sqnr_db if self.effect else _decibels(self.pooled_noise)

    @property
    def balanced_sqnr_db(self) -> float | None:
        return self.effect.balanced.sqnr_db if self.effect else _decibels(self.noise)

    @property
    def place(self) -> tuple[bool, float]:
        """The sort key. Entries that ruin something come first, since one ruined channel among
        thousands hardly changes the mean error."""
        noise = -1.0 if self.noise is None else self.noise
        return not self.ruined and noise < _RUINED, -noise


class Ranking:
    def __init__(self, subject: Subject, saturated: Collection[str]) -> None:
        self._subject, self._meter = subject, subject.meter
        self.entries = {own: list(self._of(own, saturated)) for own in subject.layers.values()}
        self._all = [entry for own in self.entries.values() for entry in own]
        self.why_exact: str | None = None

    def estimate(self, probes: int) -> None:
        """Estimates every entry from gradients. `confirm` measures those that get no estimate."""
        usable = [entry for entry in self._all if entry.changes]
        simple = {e: e.changes or {} for e in usable if e.parts[-1] in ("weights", "activations")}
        sums = {e: self.entries[e.layer][1:3] for e in usable if e.parts == ("both",)}
        sums = {entry: [part for part in parts if part in simple] for entry, parts in sums.items()}
        try:
            if not self._subject.has_float_outputs:
                raise NoGradientsError("its outputs are integers")
            pooled = balanced = Estimator(self._meter, probes, False).noises(simple, sums)
            if not self._meter.balance.is_pooled:
                balanced = Estimator(self._meter, probes, True).noises(simple, sums)
        except NoGradientsError as error:
            self.why_exact = str(error)
            return
        for entry in pooled:
            # A flat step, such as a rounding in the model itself, hides an error from the gradient.
            if 0 < pooled[entry] < math.inf and 0 < balanced[entry] < math.inf:
                entry.noise, entry.pooled_noise = balanced[entry], pooled[entry]

    def confirm(self, top: int, metric: UserMetric | None, with_parts: bool) -> None:
        """Measures until the `top` worst layers are exact and, if `with_parts`, the first `top`
        rows too."""
        room = _MOST_MEASURED * top
        while room > 0 and (due := self._due(top, with_parts)):
            room -= sum(entry.noise is not None for entry in due)
            for entry, effect in self._meter.measure(due, metric=metric).items():
                self._record(entry, effect)

    def rows(self) -> list[tuple[Entry, Part]]:
        """All rows, worst first. Rows without a figure come last."""
        entries = sorted(self._all, key=lambda entry: entry.place)
        return [(entry, part) for entry in entries for part in entry.parts]

    def worst(self) -> list[Entry]:
        """For each layer, its worst row among those that cover the whole layer."""
        found: dict[Layer, Entry] = {}
        for entry, part in self.rows():
            is_whole = part in ("both", "kernel") or entry.layer.lacks_float_weights
            if is_whole and entry.noise is not None:
                found.setdefault(entry.layer, entry)
        return list(found.values())

    def noise_of(self, layer: Layer, part: Part) -> float:
        return next((e.noise for e in self.entries[layer] if part in e.parts), None) or 0.0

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

    def _due(self, top: int, with_parts: bool) -> dict[Entry, Changes]:
        head = {*self.worst()[:top], *(entry for entry, _ in self.rows()[:top] if with_parts)}
        waiting = (e for e in self._all if not e.effect and (e.noise is None or e in head))
        return {entry: entry.changes for entry in waiting if entry.changes is not None}

    def _record(self, entry: Entry, effect: Effect) -> None:
        noise, pooled = effect.balanced.noise, effect.pooled.noise
        is_finite = 0 < noise < math.inf and 0 < pooled < math.inf
        if entry.parts == ("both",) and entry.noise and entry.pooled_noise and is_finite:
            for part in self.entries[entry.layer][1:]:
                if part.noise and part.pooled_noise and not part.effect:
                    part.noise = _corrected(part.noise, entry.noise, noise)
                    part.pooled_noise = _corrected(part.pooled_noise, entry.pooled_noise, pooled)
        entry.noise, entry.pooled_noise, entry.effect = noise, pooled, effect


def _corrected(part: float, whole: float, measured: float) -> float:
    """Corrects the estimate for a layer's weights or activations, once the whole layer is measured.
    Both estimates used the same probes, so they share their error in proportion to the part's size.
    """
    return float(min(part * (measured / whole) ** min(part / whole, 1), measured))


def _decibels(noise: float | None) -> float | None:
    return None if noise is None else decibels(noise)
