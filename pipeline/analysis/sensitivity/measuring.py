"""Measures the effect of changes on the output. What a change does not reach is not run again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from pipeline.analysis.metrics import ErrorSums, OutputMetric
from pipeline.analysis.padding import Padding
from pipeline.analysis.sensitivity.subject import Subject
from pipeline.data.batch import Batch
from pipeline.errors import InputError
from pipeline.models.circuit.parts import Changes
from pipeline.models.circuit.passes import Pass, needed_for

Label = TypeVar("Label", bound=Hashable)
Observer = Callable[[Sequence[int], Batch, Mapping[str, Tensor]], None]


@dataclass
class Effect:
    """On the outputs that count. `metric` is the user's, where there is one."""

    sums: ErrorSums = field(default_factory=ErrorSums)
    metric: float | None = None


@torch.no_grad()
def measure(
    subject: Subject,
    variants: Mapping[Label, Changes],
    *,
    on_top_of: Changes | None = None,
    metric: OutputMetric | None = None,
    observer: Observer | None = None,
) -> dict[Label, Effect]:
    """Against the model with every quantizer off. `observer` is shown that model's outputs."""
    circuit, data, first_path = subject.circuit, subject.data, subject.paths[0]
    keep = needed_for(circuit, variants.values())
    effects = {label: Effect() for label in variants}
    kept: dict[Label, list[Tensor]] = {label: [] for label in variants}
    targets = []
    for indices, batch in zip(data.batches, data.tracked("measuring"), strict=True):
        unrounded, forks = subject.outputs.get(indices), subject.forks.get(indices)
        is_partial = unrounded is not None and not on_top_of
        start = Pass(circuit, batch, on_top_of, keep, partial=is_partial, known=forks)
        if unrounded is None:
            unrounded = (Pass(circuit, batch) if on_top_of else start).outputs
            subject.outputs.add(indices, unrounded)
        padding = Padding(batch)
        if observer:
            observer(indices, batch, unrounded)
        for label, changes in variants.items():
            outputs = unrounded | start.outputs_with(changes)
            for path in subject.paths:
                _add(effects[label].sums, unrounded[path], outputs[path], padding)
            kept[label] += [outputs[first_path]] if metric else []
        if metric:
            targets.append(unrounded[first_path] if batch.labels is None else batch.labels)
    for label, effect in effects.items():
        effect.metric = metric.of(kept[label], targets) if metric else None
    return effects


def _add(sums: ErrorSums, expected: Tensor, found: Tensor, padding: Padding) -> None:
    if expected.shape != found.shape:
        raise InputError(
            f"quantizing changes the shape of an output from {list(expected.shape)} to "
            f"{list(found.shape)}, so the two cannot be compared. Choose another with `output`."
        )
    sums.add(padding.dropped(expected), padding.dropped(found))
