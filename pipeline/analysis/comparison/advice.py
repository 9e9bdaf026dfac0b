"""What to try on a layer that diverges, given how it is quantized now."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.analysis.comparison.layer_errors import Comparison
from pipeline.analysis.kernels.saturation import REMEDY
from pipeline.models.layer_graph import WEIGHTED, Kind, LayerGraph
from pipeline.quantize.recipe import Recipe


def advise(comparison: Comparison, covers: Sequence[str], beyond_rounding: bool) -> str:
    """`covers` is empty for an output of the model."""
    if comparison.saturated and (not covers or comparison.saturated.intersection(covers)):
        return f"The real kernels saturate on this processor: see runtime_mismatch. {REMEDY}"
    models = comparison.candidate.model, comparison.reference.model
    if all(model.provenance.precision == "float" for model in models):
        return "Neither model is quantized, so compare their weights, code and precision here."
    stored = models[0].provenance.recipe
    covers = _quantized_for(comparison.candidate.layer_graph, covers)
    own = Recipe.model_validate(stored).for_layer(covers) if stored else None
    if beyond_rounding:
        return "These two should compute the same. Check this layer's scales and weights in both."
    look = "Look for an outlier channel or clipping in this layer's input, weights and output."
    if own is None or not covers:
        return look
    if own.is_float:
        return "The layer is float, so the error is in the quantizers of the layers next to it."
    options = [
        *(["weights: {per_channel: true}"] if not own.weights.per_channel else []),
        *(["activations: {bits: 16}"] if own.activations.bits == 8 else []),
        *(["weights: {range: full, symmetric: false}"] if own.weights.range == "reduced" else []),
        "activations: {bits: float}",
    ]
    glob = covers[0].replace("[", "[[]")
    return f"{look} Try a recipe override with match: '{glob}' and one of: {'; '.join(options)}."


def _quantized_for(layer_graph: LayerGraph, covers: Sequence[str]) -> Sequence[str]:
    """A GELU or a LayerNorm is rounded only for the linear that reads it, so that one is meant."""
    step = next(
        (s for s in layer_graph.steps.values() if covers and s.key.layer == covers[-1]), None
    )
    if step is None or step.kind in {*WEIGHTED, Kind.ADD} or step.members[0].type == "Conv1D":
        return covers
    reader = next((reader for reader in layer_graph.readers(step) if reader.kind in WEIGHTED), None)
    return [member.layer for member in reader.members] if reader else covers
