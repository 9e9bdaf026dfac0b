"""Measures the effect of changes on the output. What a change does not reach is not run again."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.core.results import RUINED_DB
from pipeline.data.batch import Batch, Data
from pipeline.metrics.balance import Balance, weighted
from pipeline.metrics.error_sums import ErrorSums, is_mask
from pipeline.metrics.intervals import Score
from pipeline.metrics.output_errors import OutputErrors
from pipeline.metrics.padding import Padding
from pipeline.models.base import along
from pipeline.quantize.simulator.parts import Changes, Name, QuantSim
from pipeline.quantize.simulator.runs import Run, needed_for
from pipeline.report.formats import counted
from pipeline.tasks.base import Answer, Task
from pipeline.tasks.evidence import Outputs
from pipeline.tasks.options import UserMetric
from pipeline.tasks.user_metrics import user_score

Label = TypeVar("Label", bound=Hashable)
Indices = tuple[int, ...]  # of a batch's samples

_KEPT_BYTES = 2**27


class Effect:
    """The error that a change causes in the outputs. `metric` is the user's metric, if there is
    one."""

    def __init__(self, balance: Balance) -> None:
        self.pooled = ErrorSums()
        self.balanced = self.pooled if balance.is_pooled else ErrorSums()
        self.outputs = {path: OutputErrors(axis) for path, axis in balance.axes.items()}
        self.metric: Score | None = None

    @property
    def ruined(self) -> str | None:
        """The outputs, channels and samples that are ruined, in words."""
        return " and ".join(self._ruins) or None

    @property
    def ruined_samples(self) -> int | None:
        """The number of ruined samples. None if channels or whole outputs are ruined."""
        return max(self._ruins.values(), default=0) if all(self._ruins.values()) else None

    @cached_property
    def _ruins(self) -> dict[str, int]:
        parts = {}
        for path, errors in self.outputs.items():
            own, name = errors.figures(), f"the output '{path}'" if path else "the output"
            varies = own.variation_sqnr_db is not None
            if varies and own.sqnr_db is not None and own.sqnr_db < RUINED_DB:
                parts[name] = 0
            elif own.ruined_channels:
                parts[f"{counted(len(own.ruined_channels), 'channel')} of {name}"] = 0
            elif own.ruined_samples:
                parts[f"{counted(own.ruined_samples, 'sample')} of {name}"] = own.ruined_samples
        return parts


class Meter:
    """Measures changes to a simulator, against the same simulator with every quantizer off.

    `paths` are the outputs that count, and `axes` has the channel axes of the float ones. The task
    decides which part of each output counts.
    """

    def __init__(
        self,
        sim: QuantSim,
        data: Data,
        paths: Sequence[str],
        axes: Mapping[str, int | None],
        task: Task,
    ) -> None:
        self._task = task
        self.sim, self.data, self.paths, self.axes = sim, data, paths, axes
        self._stands_for: Mapping[int, float] = {}
        self._outputs: dict[Indices, dict[str, Tensor]] = {}
        self._forks: dict[Indices, dict[Name, Tensor]] = {}

    def use_only(self, stands_for: Mapping[int, float], balance: Balance) -> None:
        """Uses only these samples from now on, each weighted by the number that it represents."""
        self.data, self._stands_for = self.data.only(list(stands_for)), stands_for
        if balance.axes.keys() == self.axes.keys():  # the balance over all samples is more accurate
            self.balance = balance

    @cached_property
    def balance(self) -> Balance:
        balance = Balance(self.axes)
        for indices, batch in self.batches("weighing outputs") if self.axes else ():
            with torch.no_grad():
                outputs = self._outputs.get(indices) or self.keep(indices, Run(self.sim, batch))
            balance.add(batch, self.ranked(outputs, batch))
        return balance

    def ranked(self, outputs: Outputs, batch: Batch, expected: Outputs | None = None) -> Outputs:
        """The parts of the outputs that the task ranks by. Pass the float outputs as `expected` if
        `outputs` are from a changed model."""
        expected = expected or {path: it.detach() for path, it in outputs.items()}
        ranked = self._task.ranked_outputs(outputs, expected, batch)
        return {path: ranked[path] for path in self.paths}

    def batches(self, activity: str, data: Data | None = None) -> Iterator[tuple[Indices, Batch]]:
        data = data or self.data
        return zip(map(tuple, data.batches), data.tracked(activity), strict=True)

    def keep(self, indices: Indices, run: Run) -> dict[str, Tensor]:
        """Caches as much of a float run as the budget allows, and returns its outputs. The last
        layers' inputs are cached first, since they take longest to recompute."""
        room = _KEPT_BYTES * len(indices) / self.data.samples
        outputs = {path: run.outputs[path].detach() for path in self.paths}
        if (room := room - sum(tensor.nbytes for tensor in outputs.values())) >= 0:
            self._outputs[indices] = outputs
        forks = self._forks.setdefault(indices, {})
        for name in filter(self.sim.forks.__contains__, reversed(self.sim.writers)):
            value = run.values.get(name)
            if isinstance(value, Tensor) and (room := room - value.nbytes) >= 0:
                forks[name] = value.detach()
        return outputs

    @torch.no_grad()
    def values(self, names: set[Name], activity: str) -> Iterator[tuple[Name, Tensor, float]]:
        """Yields these tensors of the float model piece by piece, each with its sample weight."""
        for indices, batch in self.batches(activity):
            known = self._forks.get(indices)
            run = Run(self.sim, batch, keep=names, partial=True, known=known)
            counts = [self._stands_for.get(index, 1.0) for index in indices]
            for name, value in ((name, run.values[name]) for name in names):
                axis = self.sim.sample_axes.get(name, 0)
                if self._stands_for and value.shape[axis : axis + 1] == (len(counts),):
                    yield from zip(repeat(name), value.split(1, axis), counts)
                else:
                    yield name, value, fmean(counts)

    def weights(
        self, indices: Indices, batch: Batch, path: str, reference: Tensor, balanced: bool
    ) -> Tensor:
        """The weight of each value of an output, from sampling and balancing."""
        counts = torch.tensor([self._stands_for.get(index, 1.0) for index in indices]).sqrt()
        factors = along(counts, reference, 0) if len(counts.unique()) > 1 else counts[0]
        if balanced:
            return factors * self.balance.weights(path, reference, batch)
        return factors.where(~is_mask(reference), 1)  # masks are recognised by their value

    @torch.no_grad()
    def measure(
        self,
        variants: Mapping[Label, Changes],
        *,
        on_top_of: Changes | None = None,
        metric: UserMetric | None = None,
        data: Data | None = None,
        into: Mapping[Label, Effect] | None = None,
    ) -> Mapping[Label, Effect]:
        """The effect of each variant. To measure in parts, pass a subset as `data` and the earlier
        effects as `into`."""
        sim, keep = self.sim, needed_for(self.sim, variants.values())
        effects = into or {label: Effect(self.balance) for label in variants}
        # The first run may stop early unless some variant takes an output from it unchanged.
        may_stop = not on_top_of or (len(sim.outputs) == 1 and all(variants.values()))
        scored: dict[Label, list[Any]] = {label: [] for label in variants}
        references, labels = [], []
        for indices, batch in self.batches("measuring", data):
            expected = self._outputs.get(indices)
            known = None if on_top_of else self._forks.get(indices)
            partial = may_stop and bool(expected or on_top_of)
            start = Run(sim, batch, on_top_of, keep, partial=partial, known=known)
            expected = expected or self.keep(indices, Run(sim, batch) if on_top_of else start)
            for label, changes in variants.items():
                found = expected | start.outputs_with(changes)
                sides = self.ranked(expected, batch), self.ranked(found, batch, expected)
                for path in self.paths:
                    self._add(effects[label], indices, batch, path, *(it[path] for it in sides))
                scored[label] += [self._metric_inputs(found, batch, indices)[0]] if metric else []
            if metric:
                values, targets = self._metric_inputs(expected, batch, indices)
                references.append(values)
                labels += [] if targets is None else [targets]
        for label, effect in effects.items():
            one_group = torch.zeros(1)  # so that it is called once, with no interval
            effect.metric = metric and user_score(
                metric, scored[label], references, labels, one_group
            )
        return effects

    def _metric_inputs(self, outputs: Outputs, batch: Batch, indices: Indices) -> tuple[Any, Any]:
        task = self._task
        if task.reruns_model:
            raise InputError(
                f"layers cannot be ranked by `metric` here: the task {task.name} runs this model "
                "step by step. Leave `metric` out."
            )
        return task.metric_inputs(Answer(task, task.evidence.model, batch, indices, outputs))

    def _add(
        self, effect: Effect, indices: Indices, batch: Batch, path: str, *pair: Tensor
    ) -> None:
        (expected, found), padding = pair, Padding(batch)
        if expected.shape != found.shape:
            raise InputError(
                f"quantizing changes the shape of an output from {list(expected.shape)} to "
                f"{list(found.shape)}, so the two cannot be compared. Choose another with `output`."
            )
        if path in effect.outputs:
            effect.outputs[path].add(expected, found, padding, indices)
        if effect.balanced is not effect.pooled:
            weights = self.weights(indices, batch, path, expected, balanced=True)
            effect.balanced.add(weighted(expected, weights), weighted(found, weights))
        if self._stands_for:
            weights = self.weights(indices, batch, path, expected, balanced=False)
            expected, found = expected * weights, found * weights
        effect.pooled.add(padding.dropped(expected), padding.dropped(found))
