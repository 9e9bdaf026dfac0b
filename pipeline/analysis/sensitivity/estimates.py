"""Estimates the effect of any number of local changes on the output, from a few backward passes.

With g the gradient of the output dotted with random signs, and e a change's local error, (g·e)² is
on average the squared error that the change causes at the output, to first order.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from pipeline.analysis.sensitivity.subject import Subject
from pipeline.core.errors import describe
from pipeline.data.batch import Batch
from pipeline.metrics.balance import Balance, weighted
from pipeline.metrics.padding import Padding
from pipeline.models.rescaling import Units
from pipeline.quantize.simulator.parts import Changes, Name, QuantSim
from pipeline.quantize.simulator.runs import Run, needed_for

Label = TypeVar("Label", bound=Hashable)


class NoGradientsError(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Guide:
    """A float graph that lends its gradients to a circuit without any, layer by layer."""

    sim: QuantSim
    units: Units  # from the guide's scale to the other's


class Estimator:
    """`gains` weighs the outputs that count, by path, and a `balance` each of their values."""

    def __init__(
        self,
        subject: Subject,
        gains: Mapping[str, float],
        probes: int,
        guide: Guide | None = None,
        balance: Balance | None = None,
    ) -> None:
        self._balance = balance
        self._subject, self._gains, self._probes, self._guide = subject, gains, probes, guide
        self._sim = sim = subject.sim
        self._generator = torch.Generator().manual_seed(0)
        self.signal = 0.0  # the energy of the outputs so far
        if guide is None:
            own = [switch.name for switch in sim.activations]
            own += [name for switch in sim.weights for name in switch.reader.writes]
            self._places = {name: name for name in own}
        else:
            theirs = {tap: name for name, tap in guide.sim.taps.items()}
            self._places = {n: theirs[tap] for n, tap in sim.taps.items() if tap in theirs}
            self._places |= {sim.outputs[p]: guide.sim.outputs[p] for p in gains}

    def effects(self, variants: Mapping[Label, Changes]) -> Iterator[dict[Label, Tensor]]:
        """For each batch and variant, g·e for each probe and sample. NaN where there is none."""
        keep = needed_for(self._sim, variants.values(), self._places) | set(self._places)
        data, forks = self._subject.data, self._sim.forks
        for indices, batch in zip(data.batches, data.tracked("estimating"), strict=True):
            run, gradients = self._differentiated(batch, keep | forks)
            self._subject.outputs.add(indices, run.outputs)
            at_forks = {n: run.values[n] for n in forks if isinstance(run.values[n], Tensor)}
            self._subject.forks.add(indices, at_forks)
            stops = {name for name in self._places if _is_float(run.values[name])}
            size = max(len(batch), self._sim.fixed_batch_size or 0)
            yield {
                label: self._dot(run.local_errors(changes, stops), gradients, size)
                for label, changes in variants.items()
            }

    def _differentiated(
        self, batch: Batch, keep: Collection[Name]
    ) -> tuple[Run, dict[Name, list[Tensor]]]:
        sim = self._guide.sim if self._guide else self._sim
        places = set(self._places.values())

        def watch(name: Name, value: Any) -> Any:
            starts_here = name in places and _is_float(value) and not value.requires_grad
            return value.detach().requires_grad_() if starts_here else value

        try:
            with torch.inference_mode(False), torch.enable_grad():
                run = Run(sim, batch, keep=places if self._guide else keep, watch=watch)
                names = [name for name in places if _is_float(run.values[name])]
                gradients = self._gradients(run, names, batch)
        except (RuntimeError, NotImplementedError) as error:
            raise NoGradientsError(f"the backward pass failed: {describe(error)}") from error
        if self._guide:
            with torch.no_grad():
                run = Run(self._sim, batch, keep=keep)
        return run, gradients

    def _gradients(self, run: Run, names: Sequence[Name], batch: Batch) -> dict[Name, list[Tensor]]:
        outputs = [self._weighed(path, run.outputs[path], batch) for path in self._gains]
        self.signal += sum(
            float(o.detach().double().nan_to_num(0, 0, 0).square().sum()) for o in outputs
        )
        outputs = [output for output in outputs if output.requires_grad]
        if not outputs or not names:
            raise NoGradientsError("no gradient reaches the layers from the output")
        probes = list(zip(*(self._signs(output) for output in outputs), strict=True))
        tensors = [run.values[name] for name in names]
        found = [
            torch.autograd.grad(outputs, tensors, probe, probe is not probes[-1], allow_unused=True)
            for probe in probes
        ]
        by_name = zip(names, zip(*found, strict=True), strict=True)
        return {name: list(each) for name, each in by_name if each[0] is not None}

    def _weighed(self, path: str, output: Tensor, batch: Batch) -> Tensor:
        if self._balance:
            output = weighted(output, self._balance.weights(path, output, batch))
        return Padding(batch).zeroed(output) * self._gains[path]

    def _signs(self, output: Tensor) -> list[Tensor]:
        """Each second probe flips every other sign of the one before. The two are then orthogonal,
        and exact for an output of two values."""
        flips = 1 - 2 * (torch.arange(output.numel()).reshape(output.shape) % 2)
        signs: list[Tensor] = []
        for number in range(self._probes):
            drawn = torch.randint(2, output.shape, generator=self._generator) * 2 - 1
            signs.append(signs[-1] * flips if number % 2 else drawn * output.isfinite())
        return [each.to(output.dtype) / math.sqrt(self._probes) for each in signs]

    def _dot(
        self, errors: Mapping[Name, Tensor], gradients: Mapping[Name, list[Tensor]], size: int
    ) -> Tensor:
        total = torch.zeros(self._probes, size, dtype=torch.float64)
        for name, error in errors.items():
            place = self._places[name]
            own = gradients.get(place)
            if own is None or own[0].numel() != error.numel():
                return total + math.nan
            tap = self._sim.taps.get(name)
            if self._guide and tap and (factors := self._guide.units.of_layer(tap.key)) is not None:
                error = error / factors
            axis = self._sample_axis(place, own[0], size)
            error = error.reshape(own[0].shape)
            for probe, gradient in enumerate(own):
                sums = _sum_by_sample(error * gradient, axis)
                total[probe, : len(sums)] += sums
        return total

    def _sample_axis(self, name: Name, tensor: Tensor, size: int) -> int | None:
        """Without one the batch counts as one sample, which is as right on average, but noisier."""
        sim = self._guide.sim if self._guide else self._sim
        axis = sim.sample_axes.get(name) if sim.fixed_batch_size is None else 0
        # Exported shapes can be wrong: torch 2.11 records an axis too many after an LSTM.
        return axis if axis is not None and tensor.shape[axis : axis + 1] == (size,) else None


def _sum_by_sample(tensor: Tensor, axis: int | None) -> Tensor:
    """Without a reshape, which would copy a channels-last tensor."""
    if axis is None:
        return tensor.sum().reshape(1)
    others = [each for each in range(tensor.ndim) if each != axis]
    return tensor.sum(others) if others else tensor


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
