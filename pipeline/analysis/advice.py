"""What to try on a layer that diverges, given how it is quantized now."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.analysis.comparison import Comparison
from pipeline.models.flow import WEIGHTED, Flow, Kind
from pipeline.quantize.recipe import Recipe

_OVERFLOW = (
    "On x86 without VNNI, full-range weights overflow in the real kernels: use recipe=default."
)


def advise(comparison: Comparison, covers: Sequence[str], beyond_rounding: bool) -> str:
    """`covers` is empty for an output of the model."""
    models = comparison.candidate.model, comparison.reference.model
    if all(model.provenance.precision == "float" for model in models):
        return "Neither model is quantized, so compare their weights, code and precision here."
    stored = models[0].provenance.recipe
    covers = _quantized_for(comparison.candidate.flow, covers)
    own = Recipe.model_validate(stored).for_layer(covers) if stored else None
    on_real_kernels = any(m.provenance.precision != "float" and not m.simulated for m in models)
    may_overflow = own and on_real_kernels and own.weights.range == "full" and own.weights.symmetric
    if may_overflow:
        return f"{_OVERFLOW} Elsewhere, look for an outlier channel or clipping."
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


def _quantized_for(flow: Flow, covers: Sequence[str]) -> Sequence[str]:
    """A GELU or a LayerNorm is rounded only for the linear that reads it, so that one is meant."""
    step = next((s for s in flow.steps.values() if covers and s.key.layer == covers[-1]), None)
    if step is None or step.kind in {*WEIGHTED, Kind.ADD} or step.members[0].type == "Conv1D":
        return covers
    reader = next((reader for reader in flow.readers(step) if reader.kind in WEIGHTED), None)
    return [member.layer for member in reader.members] if reader else covers
