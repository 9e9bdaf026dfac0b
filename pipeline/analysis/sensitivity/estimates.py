"""Estimates the effect of any number of local changes on the output, from a few backward passes.

With g the gradient of the output dotted with random signs, and e a change's local error, (g·e)² is
on average the squared error that the change causes at the output, to first order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.analysis.sensitivity.measuring import Indices, Label, Meter
from pipeline.core.errors import describe
from pipeline.data.batch import Batch
from pipeline.metrics.balance import weighted
from pipeline.metrics.error_sums import is_mask
from pipeline.metrics.padding import Padding
from pipeline.quantize.simulator.parts import Changes, Name, Op, is_float
from pipeline.quantize.simulator.runs import Run, needed_for

Gradients = dict[Name, tuple[Tensor, ...]]  # one for each probe


class NoGradientsError(Exception):
    """Gradients are not available, for the reason in the message."""


class Estimator:
    def __init__(self, meter: Meter, probes: int, balanced: bool) -> None:
        self._meter, self._sim, self._probes, self._balanced = meter, meter.sim, probes, balanced
        self._generator = torch.Generator().manual_seed(0)
        self._signal = 0.0  # the energy of the outputs so far

    def noises(
        self,
        variants: Mapping[Label, Changes],
        sums_of: Mapping[Label, Sequence[Label]] | None = None,
        is_late: Callable[[], bool] = bool,
    ) -> dict[Label, float]:
        """Each variant's squared output error over the signal, or NaN if it has no gradient.

        `sums_of` names further variants, each made of several others. No new batch starts once
        `is_late` returns true.
        """
        sim, meter, sums_of = self._sim, self._meter, sums_of or {}
        places = self._places(variants.values())
        keep = needed_for(sim, variants.values(), places) | places | sim.forks
        totals = dict.fromkeys([*variants, *sums_of], 0.0)
        for indices, batch in meter.batches("estimating"):
            run, gradients = self._differentiated(indices, batch, places, keep)
            meter.keep(indices, run)
            stops = {name for name in places if is_float(run.values[name])}
            size = max(len(batch), sim.fixed_batch_size or 0)
            dots = {
                label: self._dot(run.local_errors(changes, stops), gradients, size)
                for label, changes in variants.items()
            }
            for label, parts in sums_of.items():
                dots[label] = torch.stack([dots[part] for part in parts]).sum(0)
            for label, dot in dots.items():
                totals[label] += float(dot.square().sum())
            del run, gradients  # before the next batch's are made
            if is_late():
                break
        return {label: total / (self._signal or math.nan) for label, total in totals.items()}

    def _places(self, variants: Iterable[Changes]) -> set[Name]:
        """The values at which errors are read."""
        sim = self._sim
        places = {sim.outputs[path] for path in self._meter.paths}
        # An input's error is carried on to the next place: a first conv is slow to run backwards.
        at_inputs = {switch.name for switch in sim.activations if switch.source in sim.inputs}
        for name, change in (item for changes in variants for item in changes.items()):
            ops = [change] if isinstance(change, Op) else sim.readers[name]
            places |= {own for op in ops for own in op.writes} - at_inputs
        return places

    def _differentiated(
        self, indices: Indices, batch: Batch, places: set[Name], keep: Collection[Name]
    ) -> tuple[Run, Gradients]:
        sim, live, cut_off = self._sim, set[Name](), set[Name]()

        def watch(name: Name, value: Any) -> Any:
            if is_float(value) and not value.requires_grad:
                op = None if sim.differentiable else sim.writers.get(name)
                cut_off.update(live.intersection(op.reads) if op else ())
                value = value.detach().requires_grad_() if name in places else value
            live.update([name] if is_float(value) and value.requires_grad else ())
            return value

        try:
            with torch.inference_mode(False), torch.enable_grad():
                run = Run(sim, batch, keep=keep, watch=watch)
                ranked = self._meter.ranked(run.outputs, batch).items()
                outputs = [self._weighed(indices, batch, *each) for each in ranked]
                # Before an operator without a derivative, a gradient would miss that path.
                for op in (op for op in reversed(sim.ops) if not cut_off.isdisjoint(op.writes)):
                    cut_off.update(live.intersection(op.reads))
                wanted = live.intersection(run.values, places) - cut_off
                return run, self._gradients(outputs, {name: run.values[name] for name in wanted})
        except (RuntimeError, NotImplementedError) as error:
            raise NoGradientsError(f"the backward pass failed: {describe(error)}") from error

    def _weighed(self, indices: Indices, batch: Batch, path: str, output: Tensor) -> Tensor:
        weights = self._meter.weights(indices, batch, path, output, self._balanced)
        output = weighted(output, weights * (output.isfinite() & ~is_mask(output)))
        output = Padding(batch).zeroed(output)
        self._signal += float(output.detach().double().square().sum())
        return output

    def _gradients(self, outputs: list[Tensor], tensors: Mapping[Name, Tensor]) -> Gradients:
        if not (outputs := [output for output in outputs if output.requires_grad]):
            raise NoGradientsError("no gradient reaches the layers from the output")
        probes = list(zip(*map(self._signs, outputs), strict=True))
        inputs = list(tensors.values())
        found = [
            torch.autograd.grad(outputs, inputs, probe, probe is not probes[-1], allow_unused=True)
            for probe in probes
        ]
        by_name = zip(tensors, zip(*found, strict=True), strict=True)
        return {name: each for name, each in by_name if each[0] is not None}

    def _signs(self, output: Tensor) -> list[Tensor]:
        """Random signs for each probe. Every second probe is the previous one with alternate signs
        flipped, so the pair is orthogonal, and exact for an output of two values."""
        flips = 1 - 2 * (torch.arange(output.numel()).reshape(output.shape) % 2)
        signs: list[Tensor] = []
        for number in range(self._probes):
            drawn = torch.randint(2, output.shape, generator=self._generator) * 2 - 1
            signs.append(signs[-1] * flips if number % 2 else drawn)
        return [each.to(output.dtype) / math.sqrt(self._probes) for each in signs]

    def _dot(self, errors: Mapping[Name, Tensor], gradients: Gradients, size: int) -> Tensor:
        """g·e for each probe and sample."""
        total = torch.zeros(self._probes, size, dtype=torch.float64)
        for name, error in errors.items():
            if name not in gradients or gradients[name][0].shape != error.shape:
                return total + math.nan
            # Without a batch axis, the batch counts as one sample, which is unbiased but noisier.
            # Exported shapes can be wrong: torch 2.11 records one axis too many after an LSTM.
            axis = self._sim.sample_axes.get(name, 0)
            has_samples = error.shape[axis : axis + 1] == (size,)
            for probe, gradient in enumerate(gradients[name]):
                sums = _dot_by_sample(error, gradient, axis if has_samples else None)
                total[probe, : len(sums)] += sums
        return total


def _dot_by_sample(one: Tensor, other: Tensor, axis: int | None) -> Tensor:
    """The dot product for each sample. It follows the memory order, since a plain reshape would
    copy a channels-last tensor."""
    order = sorted(range(one.ndim), key=lambda each: (each != axis, -one.stride()[each]))
    count = 1 if axis is None else one.shape[axis]
    rows = (tensor.permute(order).reshape(count, one.numel() // count) for tensor in (one, other))
    return torch.stack([torch.dot(a, b.to(a.dtype)) for a, b in zip(*rows, strict=True)])
