"""Checks an export against its source, on a sample of each input shape in the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from pipeline.core.errors import InputError, describe
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.exported import ExportedModel

Outputs = Mapping[str, Tensor]

# The minimum SQNR of an export. Correct exports are far above it, and faulty ones far below.
SAME_KERNELS_DB, OTHER_KERNELS_DB, HALF_PRECISION_DB = 60, 40, 20
_NOISE_MARGIN = 10  # two draws of the same noise differ by twice its power
_NEGLIGIBLE_POWER = 1e-12
# If an output is a single number, one sample in five differs by chance, and some agree by chance.
_TRIES, _TRIES_FOR_ONE = 8, 3
_VALUES_AT_ONCE = 2**19


@dataclass(frozen=True)
class ExportCheck:
    """Compares an export with its source, allowing for noise that is not the export's fault.

    A quantized export may differ by as much as its source differs from `unrounded`, the source with
    float activations, because one value that rounds the other way changes later ones. A source with
    random behaviour may differ by as much as two of its own runs do.
    """

    export: ExportedModel
    source: Model
    data: Data
    least_db: float
    unrounded: Callable[[], Model] | None = None

    def require_same(self) -> None:
        """Refuse an export that breaks a guard, fails, or gives other results."""
        guards, size = self.export.provenance.guards, self.export.fixed_batch_size
        for whole in _one_batch_of_each_shape(self.data, by_size_too=bool(guards)):
            if guards:
                self.export.flat_inputs(whole.first().resized(size or whole.samples))
            with suppress(Exception):  # if one sample leaves any doubt, the whole batch decides
                one = replace(whole, indices=whole.indices[:1]).first().resized(size or 1)
                expected, found = seeded_run(self.source, one), seeded_run(self.export, one)
                if self._is_as_usual(expected, found):
                    continue
            self._require_same_on(whole.first().resized(size or whole.samples))

    def fault(self, batch: Batch, expected: Outputs, found: Outputs) -> str | None:
        """Describes any difference that rounding or randomness does not explain, or returns
        None."""
        if self._is_as_usual(expected, found):
            return None
        return difference(expected, found, self.least_db, self._noise(batch, self._usual_noise))

    def _is_as_usual(self, expected: Outputs, found: Outputs) -> bool:
        compare = partial(difference, expected, found, self.least_db)
        return not compare() or not compare(self._usual_noise)

    @cached_property
    def _usual_noise(self) -> dict[str, float]:
        return self._noise(self.data.first(), {})

    def _noise(self, batch: Batch, least: Mapping[str, float]) -> dict[str, float]:
        again = seeded_run(self.unrounded() if self.unrounded else self.source, batch, seed=1)
        return dict(least) | {
            path: max(least.get(path, 0), _power(want, again[path]))
            for path, want in seeded_run(self.source, batch).items()
            if want.is_floating_point() and want.shape == again[path].shape
        }

    def _require_same_on(self, batch: Batch) -> None:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in batch.inputs)
        expected = seeded_run(self.source, batch)
        try:
            found = seeded_run(self.export, batch)
        except Exception as error:
            cause = error if isinstance(error, InputError) else describe(error)
            raise InputError(f"the export fails on inputs of shape {shapes}: {cause}") from error
        if fault := self.fault(batch, expected, found):
            raise InputError(
                f"the export differs from its source on inputs of shape {shapes}: {fault}. No "
                "figure from it could be trusted. Look in `forward` for code that export cannot "
                "follow, such as a Python number taken from a tensor, or state kept between "
                "calls."
            )


def require_alike(
    what: str,
    made: ExportedModel,
    expected: Callable[[Batch], Outputs],
    noisy: Callable[[Batch], Outputs],
    data: Data,
    least_db: float = OTHER_KERNELS_DB,
) -> None:
    """Refuses a model that differs from `expected` by far more than `noisy` does.

    It passes if one of the first batches agrees, or else two later ones: a wrong graph shows in
    every batch, but a tie only in some. For the same reason an output may have a different length,
    once its length is known to depend on the values.
    """
    fault, seen, has_agreed = None, dict[object, torch.Size](), False
    for tried, start in enumerate(range(0, len(data.indices), 2)[:_TRIES]):
        batch = replace(data, indices=data.indices[start : start + 2]).first()
        batch = batch.resized(made.fixed_batch_size or len(batch))
        want = expected(batch)
        try:
            got = made.run(batch)
        except InputError as error:
            fault = str(error)
            break
        is_enough = tried < _TRIES_FOR_ONE or has_agreed
        if is_enough and not difference(want, got, least_db):
            return
        other, given, noise = noisy(batch), [it.shape for it in batch.inputs], {}
        for path, it in want.items():
            is_steady = it.shape == other[path].shape
            noise[path] = _power(it, other[path]) if is_steady else math.inf
            is_steady &= it.shape == seen.setdefault((path, *given), it.shape)
            if not is_steady and it.shape != got[path].shape:
                got = {**got, path: it}
        found = difference(want, got, least_db, noise)
        if is_enough and not found:
            return
        fault, has_agreed = found or fault, has_agreed or not found
    raise InputError(f"{what} does not compute what it should, so it is not used: {fault}")


def seeded_run(model: Model, batch: Batch, seed: int = 0) -> Outputs:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return model.run(batch)


def difference(
    expected: Outputs, found: Outputs, least_db: float, noise: Mapping[str, float] | None = None
) -> str | None:
    """Describes the first output that differs. Integer outputs may differ, since scores can tie."""
    if expected.keys() != found.keys():
        return f"its outputs are {list(found)}, not {list(expected)}"
    for path, want in expected.items():
        got, name = found[path], f"the output '{path}'" if path else "the output"
        if want.squeeze().shape != got.squeeze().shape:  # a graph keeps a batch axis of 1
            return f"{name} has shape {list(got.shape)}, not {list(want.shape)}"
        if want.is_floating_point():
            signal, error = _power(want, want.new_zeros(()).expand(want.numel())), _power(want, got)
            floor = max(_NOISE_MARGIN * (noise or {}).get(path, 0), _NEGLIGIBLE_POWER)
            if not math.isfinite(error):
                return f"{name} holds NaN or infinity"
            if error > max(signal * 10 ** (-least_db / 10), floor):
                return f"{name} is at {10 * math.log10(max(signal / error, 1e-30)):.1f} dB SQNR"
    return None


def _power(want: Tensor, got: Tensor) -> float:
    """The mean squared error, over the positions where `want` is finite."""
    total, count = 0.0, 0
    for a, b in zip(*(it.flatten().split(_VALUES_AT_ONCE) for it in (want, got)), strict=True):
        errors = (a.double() - b.double())[a.isfinite()]
        total, count = total + float(errors.square().sum()), count + len(errors)
    return total / max(count, 1)


def _one_batch_of_each_shape(data: Data, by_size_too: bool) -> Iterator[Data]:
    inputs, seen = len(data.varying_axes), set()
    for indices in data.batches:
        shape = data.source.shapes(indices[0])[:inputs], by_size_too and len(indices)
        if shape not in seen:
            seen.add(shape)
            yield replace(data, indices=indices)
