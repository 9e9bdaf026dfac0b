"""Streams the data through one model for `featuremap_stats`, and makes its rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from pipeline.analysis.passes import Pass, Passes, Runs, Want
from pipeline.analysis.ranges.options import FeaturemapStatsOptions
from pipeline.analysis.ranges.profiles import Profile, Statistics
from pipeline.analysis.ranges.quantizer_fits import Fits, parameters
from pipeline.analysis.ranges.subjects import Subject, list_subjects
from pipeline.analysis.ranges.tensor_files import Dump
from pipeline.core.results import Row
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.layer_graph import Tap


class Survey:
    """One model's statistics. `subjects` lists all its tensors, and `chosen` those asked for."""

    def __init__(
        self, name: str, model: Model, data: Data, options: FeaturemapStatsOptions
    ) -> None:
        self.name, self.model, self._data, self._options = name, model, data, options
        # Observers do not change values, so a model that has only observers counts as float.
        is_float = model.provenance.precision == "float"
        self._quantizers = [] if is_float else model.quantizers(data.first())
        self._layer_graph = model.layer_graph_over(data)
        found = self._layer_graph, model.weights(), self._quantizers
        self.subjects = list(list_subjects(*found, options.skip_identities))
        if (axis := options.channel_axis) is not None:
            self.subjects = [
                s if s.part == "weights" else replace(s, axis=axis) for s in self.subjects
            ]
        self.chosen = [
            subject
            for subject in self.subjects
            if subject.part in options.parts and subject.matches(options.prefixes, options.types)
        ]
        self._profiles: dict[Subject, Profile] = {}

    def measure(
        self, statistics: Statistics, reference: Model | None, dump: Dump | None
    ) -> Passes[None]:
        options = self._options
        # One layer's output is the next layer's input, so both share one Profile.
        shared: dict[tuple[Any, ...], Profile] = {}
        for s in self.chosen:
            key = s.stored, s.quantizer, s.axis if options.per_channel else None
            self._profiles[s] = shared.setdefault(key, Profile(s, options, statistics))
        dumped = [s for s in self.chosen if any(map(s.is_named, options.dump))]

        def add(tensors: Mapping[Any, Tensor], runs: Runs | None) -> None:
            for (stored, *_), profile in shared.items():
                if stored in tensors:
                    profile.add(tensors[stored], len(runs.batch) if runs else None)
            if dump:
                present = (s for s in dumped if s.stored in tensors)
                shown = {s.label: self._profiles[s].shown(tensors[s.stored]) for s in present}
                dump.write(runs.number if runs else None, shown)

        def count(tensors: Mapping[Any, Tensor]) -> None:
            for (stored, *_), profile in shared.items():
                if stored in tensors:
                    profile.count(tensors[stored])

        def visit(runs: Runs) -> None:
            trace = runs.trace(want)
            self._fits.add(runs, trace.before_rounding)
            add(trace.layers, runs)

        # Load the weights one at a time, except those that must go into the dump's file together.
        weights, kept = self.model.weights(), {s.stored for s in dumped}
        singly = ([name] for name in weights.keys() & {key[0] for key in shared} - kept)
        for names in (*singly, [name for name in weights if name in kept]):
            add(values := {name: weights[name].values for name in names}, None)
            count(values)
            del values
        del weights
        used = {subject.quantizer.name for subject in self.chosen if subject.quantizer}
        own = [quantizer for quantizer in self._quantizers if quantizer.name in used]
        self._fits = Fits(self.model, self._layer_graph, own, options.channel_axis, reference)
        taps = {stored for stored, *_ in shared if isinstance(stored, Tap)}
        want, again = Want(self.model, taps, bool(self._fits.by_name)), Want(self.model, taps)
        if taps:
            yield Pass(self._data, "measuring", visit, [want])
        if taps and options.bins:
            yield Pass(
                self._data, "counting", lambda runs: count(runs.trace(again).layers), [again]
            )

    def _scaling(self, subject: Subject) -> str | None:
        """A note if the tensor is equalised. Its figures stay scaled, to match its quantizer's."""
        own = subject.stored if isinstance(subject.stored, str) else subject.stored.key
        for item in self.model.provenance.rescalings:
            if own in (*item.layers, *(slot.name for slot in (*item.multiplied, *item.divided))):
                return "equalisation has scaled its channels, so it differs from the float model's"
        return None

    def rows(self) -> Iterator[tuple[Subject, Row, list[Row]]]:
        """Each subject with its row, and with its channels' rows."""
        for subject, profile in self._profiles.items():
            q, identity = subject.quantizer, {"model": self.name, **subject.identity()}
            fit, reason = (
                (self._fits.get(q), self._fits.unmeasured_because(q)) if q else (None, None)
            )
            if subject.is_carried:
                fit, reason = None, "it keeps the scale of an earlier quantizer"
            row = identity | profile.figures() | (parameters(q) if q else {})
            row |= {"clipped": fit.clipped, "saturated": fit.saturated} if fit else {}
            row |= {
                "dtype": q.dtype if q else profile.dtype,
                "origin": subject.origin if subject.part != "outputs" else None,
                "source": subject.source,
                "reason": profile.obstacle or reason or self._scaling(subject),
            }
            channels = profile.channel_figures()
            shares = fit.channel_shares() if fit and fit.axis == profile.axis else []
            for channel, own in enumerate(channels):
                own |= identity | {"channel": channel}
                own |= shares[channel] if len(shares) == len(channels) else {}
                if (qparams := profile.qparams) and qparams.axis in (None, profile.axis):
                    index = 0 if qparams.axis is None else channel
                    own |= {key: getattr(qparams, key)[index] for key in ("scale", "zero_point")}
            yield subject, row, channels
