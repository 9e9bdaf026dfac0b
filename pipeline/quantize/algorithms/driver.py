"""Runs the algorithms in turn, so that they share their passes over the data.

An algorithm is a function of `(encodings, statistics)` that edits the encodings. One that needs
data is a generator: it requests statistics, yields, and is resumed once they are gathered. Its code
before the first `yield` runs before all other algorithms, so it must only make requests.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pipeline.quantize.algorithms.biases import correct_biases, make_room_for_biases, round_biases
from pipeline.quantize.algorithms.block_weights import round_blocks
from pipeline.quantize.algorithms.equalization import equalize
from pipeline.quantize.algorithms.gptq import gptq
from pipeline.quantize.algorithms.ranges import (
    calibrate_activations,
    calibrate_weights,
    keep_from_overflowing,
)
from pipeline.quantize.encodings import Encodings
from pipeline.quantize.statistics import Statistics

Algorithm = Callable[[Encodings, Statistics], Any]

_RANGES = equalize, calibrate_activations, calibrate_weights, make_room_for_biases
_ROUNDING = round_blocks, gptq, keep_from_overflowing, correct_biases, round_biases


@torch.no_grad()
def encode(
    wanted: Sequence[Encodings], statistics: Statistics, added: Sequence[Algorithm] = ()
) -> None:
    """Fills in each of the encodings. The `added` algorithms run once every range is set."""
    turns = [
        [_steps(algorithm, encodings, statistics) for encodings in wanted]
        for algorithm in (*_RANGES, *added, *_ROUNDING)
    ]
    requested = list(map(_advance, turns))
    if any(own.options.needs_gradients for each in wanted for own in each.activations.values()):
        statistics.gradients()
    for running in requested:
        while running:
            statistics.gather()
            running = _advance(running)


def request_for_weights(encodings: Encodings, statistics: Statistics) -> None:
    """Makes the weight algorithms' requests before the pass that chooses the plan, so that `encode`
    needs no second pass."""
    _advance([gptq(encodings, statistics), correct_biases(encodings, statistics)])


def _steps(algorithm: Algorithm, encodings: Encodings, statistics: Statistics) -> Iterator[None]:
    if not inspect.isgeneratorfunction(algorithm):
        yield  # until its turn
    yield from algorithm(encodings, statistics) or ()


def _advance(running: list[Iterator[None]]) -> list[Iterator[None]]:
    """Runs each algorithm to its next `yield`, and returns those that have not ended."""
    return [steps for steps in running if next(steps, StopIteration) is not StopIteration]
