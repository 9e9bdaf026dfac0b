"""Recognises errors that gradient calibration accepts on purpose, so that they raise no alarm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pipeline.analysis.passes import Pass, Passes, Runs
from pipeline.data.batch import Data
from pipeline.metrics.error_sums import ErrorSums, decibels
from pipeline.models.base import Model, Provenance
from pipeline.models.layer_graph import Key
from pipeline.models.rescaling import Units
from pipeline.quantize.recipe import Recipe

# While the outputs keep this SQNR, a coarsely quantized tensor is taken to be harmless.
FADED_DB = 15.0
UNHARMED_DB = 30.0


def goes_by_gradients(provenance: Provenance, covers: Sequence[str]) -> bool:
    """Whether the layer has gradient calibration, which may clip or stay coarse on purpose."""
    own = provenance.recipe and Recipe.model_validate(provenance.recipe).for_layer(covers)
    return bool(own and own.activations.calibration == "gradient" and not own.activations.dynamic)


def least_db(outputs: Iterable[ErrorSums]) -> float | None:
    return min((decibels(sums.noise) for sums in outputs if sums.count), default=None)


def output_db(model: Model, reference: Model, data: Data) -> Passes[float | None]:
    """The SQNR of the model's worst output against the reference."""
    sums: dict[str, ErrorSums] = defaultdict(ErrorSums)

    def visit(runs: Runs) -> None:
        ours, theirs = runs.outputs(reference), runs.outputs(model)
        for path in (
            path for path in ours.keys() & theirs if ours[path].shape == theirs[path].shape
        ):
            sums[path].add(*map(runs.padding.dropped, (ours[path], theirs[path])))

    yield Pass(data, "checking outputs", visit)
    return least_db(sums.values())


def gate_bounds(provenance: Provenance) -> dict[Key, tuple[Tensor, Tensor]]:
    """The bounds beyond which a following SiLU, sigmoid or the like ignores a layer's output.

    The quantizer's range leaves such values out on purpose. The bounds are at the model's own,
    equalised scale.
    """
    units, found = Units((), provenance.rescalings), {}
    for layer, call, low, high in provenance.gated:
        factors = units.of_layer(key := Key(layer, call))
        factors = torch.ones(()) if factors is None else factors
        found[key] = low * factors, (high or math.inf) * factors
    return found
