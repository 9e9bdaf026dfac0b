"""Streams the data through one model for `featuremap_stats`, and makes its rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pipeline.analysis.ranges.fit import Fit, StaticGrid
from pipeline.analysis.ranges.profiles import Profile, Wanted
from pipeline.analysis.ranges.quantizer_fits import (
    ActivationFits,
    common_zero_point,
    unmeasured_because,
    weight_fits,
)
from pipeline.analysis.ranges.subjects import Subject, list_subjects
from pipeline.analysis.ranges.tensor_files import Dump
from pipeline.core.results import Row
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.layer_graph import Tap
from pipeline.models.quant_params import Quantizer

IDENTITY = ("model", "layer", "covers", "call", "output", "type", "part")


class Survey:
    """Narrow `subjects` down and fill `dumped` before `measure`."""

    def __init__(
        self,
        name: str,
        model: Model,
        data: Data,
        skip_identities: bool,
        channel_axis: int | None,
        reference: Model | None = None,
    ) -> None:
        self._reference = reference
        self.name, self.model, self._channel_axis = name, model, channel_axis
        # Observers only watch, so a model that has nothing else holds no integers.
        is_float = model.provenance.precision == "float"
        self._quantizers = [] if is_float else model.quantizers(data.first())
        self._layer_graph, self._weights = model.layer_graph_over(data), model.weights()
        self.subjects = [
            *list_subjects(self._layer_graph, self._weights, self._quantizers, skip_identities)
        ]
        self.dumped: list[Subject] = []
        self._profiles: dict[Subject, Profile] = {}
        self._fits: dict[Quantizer, Fit] = {}

    def measure(self, data: Data, wanted: Wanted, dump: Dump | None) -> None:
        # One layer's output is the next one's input, and is only worked through once.
        shared: dict[tuple[Any, ...], Profile] = {}
        for s in self.subjects:
            axis = (
                s.axis if s.part == "weights" or self._channel_axis is None else self._channel_axis
            )
            key = s.stored, s.quantizer, axis if wanted.per_channel else None
            fresh = Profile(wanted, StaticGrid.of(s.quantizer), s.needs_rounding, axis)
            self._profiles[s] = shared.setdefault(key, fresh)
        tapped = [(key[0], profile) for key, profile in shared.items() if isinstance(key[0], Tap)]
        for (name, *_), profile in shared.items():
            if isinstance(name, str):
                profile.add(self._weights[name].values, None)
                profile.count(self._weights[name].values)
        if dump:
            dump.write(None, self._to_dump({n: w.values for n, w in self._weights.items()}))
        used = {subject.quantizer.name for subject in self.subjects if subject.quantizer}
        quantizers = [quantizer for quantizer in self._quantizers if quantizer.name in used]
        activations = ActivationFits(
            self.model, self._layer_graph, quantizers, self._channel_axis, reference=self._reference
        )
        taps = {tap for tap, _ in tapped}
        for number, batch in enumerate(data.tracked("measuring") if taps else ()):
            activations.add(batch)
            tensors = self.model.trace(batch, taps).layers
            for tap, profile in tapped:
                if tap in tensors:
                    profile.add(tensors[tap], len(batch))
            if dump:
                dump.write(number, self._to_dump(tensors))
            del tensors  # before the next batch's are made
        self._fits = activations.fits | weight_fits(self.model, self._layer_graph, quantizers)
        for batch in data.tracked("counting") if taps and wanted.bins else ():
            tensors = self.model.trace(batch, taps).layers
            for tap, profile in tapped:
                if tap in tensors:
                    profile.count(tensors[tap])
            del tensors

    def rows(self) -> Iterator[tuple[Subject, Row, list[Row]]]:
        """Each subject with its row, and with its channels' rows."""
        for subject, profile in self._profiles.items():
            q = subject.quantizer
            fit, kind = self._fits.get(q) if q else None, "+".join(subject.types) or None
            reason = unmeasured_because(q, fit) if q else None
            if subject.is_carried:
                fit, reason = None, "it stays on the grid of an earlier quantizer"
            values = self.name, subject.layer, subject.covers, subject.call, subject.output, kind
            identity = dict(zip(IDENTITY, (*values, subject.part), strict=True))
            own_type = profile.dtype and str(profile.dtype).removeprefix("torch.")
            row = {
                **identity,
                **profile.figures(),
                "shape": profile.shape.lengths(),
                "dtype": q.dtype if q else own_type,
                "scale": float(q.scale.max()) if q and q.scale is not None else None,
                "zero_point": common_zero_point(q),
                **profile.qparams_ends(),
                "clipped": fit.clipped if fit else None,
                "saturated": fit.saturated if fit else None,
                "samples": profile.shape.samples if subject.part != "weights" else None,
                "origin": subject.origin if subject.part != "outputs" else None,
                "source": subject.source,
                "reason": profile.obstacle or reason,
            }
            yield subject, row, list(_channel_rows(identity, profile, StaticGrid.of(q), fit))

    def _to_dump(self, tensors: dict[Any, Tensor]) -> dict[str, Tensor]:
        present = (subject for subject in self.dumped if subject.stored in tensors)
        return {s.label: self._profiles[s].shown(tensors[s.stored]) for s in present}


def _channel_rows(
    identity: Row, profile: Profile, qparams: StaticGrid | None, fit: Fit | None
) -> Iterator[Row]:
    figures = profile.channel_figures()
    shares = fit.channel_shares() if fit and fit.axis == profile.axis else []
    for channel, own in enumerate(figures):
        row = {**identity, "channel": channel, **own}
        if len(shares) == len(figures):
            row |= shares[channel]
        if qparams and qparams.axis in (None, profile.axis):
            index = 0 if qparams.axis is None else channel
            row["scale"] = float(qparams.scale[index])
            row["zero_point"] = int(qparams.zero_point[index])
        yield row
