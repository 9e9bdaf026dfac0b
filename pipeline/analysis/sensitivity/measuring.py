"""Measures the effect of changes on the output. What a change does not reach is not run again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from pipeline.analysis.sensitivity.subject import Subject
from pipeline.core.errors import InputError
from pipeline.core.results import RUINED_DB
from pipeline.data.batch import Batch, Data
from pipeline.metrics.balance import Balance, weighted
from pipeline.metrics.error_sums import ErrorSums, OutputMetric
from pipeline.metrics.output_errors import OutputErrors
from pipeline.metrics.padding import Padding
from pipeline.quantize.simulator.parts import Changes
from pipeline.quantize.simulator.runs import Run, needed_for
from pipeline.report.formats import counted

Label = TypeVar("Label", bound=Hashable)


class Baseline:
    """One batch's outputs with every quantizer off."""

    def __init__(
        self,
        indices: Sequence[int],
        batch: Batch,
        outputs: Mapping[str, Tensor],
        balance: Balance | None,
    ) -> None:
        self.indices, self.outputs, self.padding = indices, outputs, Padding(batch)
        paths = balance.axes if balance and not balance.is_pooled else ()
        self.weights = {p: balance.weights(p, outputs[p], batch) for p in paths if balance}


Observer = Callable[[Batch, Baseline], None]


class Effect:
    """On the outputs that count. `sums` pools them, and `metric` is the user's, if there is one."""

    def __init__(self, balance: Balance | None) -> None:
        self.sums = ErrorSums()
        self.balanced = ErrorSums() if balance and not balance.is_pooled else self.sums
        self.metric: float | None = None
        axes = balance.axes if balance else {}
        self._outputs = {path: OutputErrors(axis) for path, axis in axes.items()}

    def add(self, baseline: Baseline, path: str, found: Tensor) -> None:
        expected, padding = baseline.outputs[path], baseline.padding
        if expected.shape != found.shape:
            raise InputError(
                f"quantizing changes the shape of an output from {list(expected.shape)} to "
                f"{list(found.shape)}, so the two cannot be compared. Choose another with `output`."
            )
        self.sums.add(padding.dropped(expected), padding.dropped(found))
        if (weights := baseline.weights.get(path)) is not None:
            self.balanced.add(weighted(expected, weights), weighted(found, weights))
        if path in self._outputs:
            self._outputs[path].add(expected, found, padding, baseline.indices)

    @cached_property
    def ruined(self) -> str | None:
        """The outputs, channels and samples that are ruined, in words."""
        parts = []
        for path, errors in self._outputs.items():
            own, name = errors.figures(), f"the output '{path}'" if path else "the output"
            varies = own.variation_sqnr_db is not None
            if varies and own.sqnr_db is not None and own.sqnr_db < RUINED_DB:
                parts.append(name)
            elif own.ruined_channels:
                parts.append(f"{counted(len(own.ruined_channels), 'channel')} of {name}")
            elif own.ruined_samples:
                parts.append(f"{counted(own.ruined_samples, 'sample')} of {name}")
        return " and ".join(parts) or None


@torch.no_grad()
def measure(
    subject: Subject,
    variants: Mapping[Label, Changes],
    balance: Balance | None = None,
    *,
    on_top_of: Changes | None = None,
    metric: OutputMetric | None = None,
    observer: Observer | None = None,
    data: Data | None = None,
    into: Mapping[Label, Effect] | None = None,
) -> Mapping[Label, Effect]:
    """Against the model with every quantizer off. `observer` is shown that model's outputs.

    `data` is a part of the subject's, whose errors are added `into` those of the other parts.
    """
    sim, data, first_path = subject.sim, data or subject.data, subject.paths[0]
    keep = needed_for(sim, variants.values())
    effects = into or {label: Effect(balance) for label in variants}
    kept: dict[Label, list[Tensor]] = {label: [] for label in variants}
    targets = []
    for indices, batch in zip(data.batches, data.tracked("measuring"), strict=True):
        unrounded, forks = subject.outputs.get(indices), subject.forks.get(indices)
        is_partial = unrounded is not None and not on_top_of
        start = Run(sim, batch, on_top_of, keep, partial=is_partial, known=forks)
        if unrounded is None:
            unrounded = (Run(sim, batch) if on_top_of else start).outputs
            subject.outputs.add(indices, unrounded)
        baseline = Baseline(indices, batch, unrounded, balance)
        if observer:
            observer(batch, baseline)
        for label, changes in variants.items():
            outputs = unrounded | start.outputs_with(changes)
            for path in subject.paths:
                effects[label].add(baseline, path, outputs[path])
            kept[label] += [outputs[first_path]] if metric else []
        if metric:
            targets.append(unrounded[first_path] if batch.labels is None else batch.labels)
    for label, effect in effects.items():
        effect.metric = metric.of(kept[label], targets) if metric else None
    return effects
