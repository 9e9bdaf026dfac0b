"""Finds the model that an eager model was made from, and whether QAT has changed its weights."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.eager.layout import ancestors

_SAME_OUTPUT = 1e-4  # 80 dB. BatchNorm folding alone causes far less error
# Converting shows the weights to their observers once more, which shifts the scales a little.
_SAME_WEIGHT_STEPS = 1.5


def lender(model: Model, others: Sequence[Model]) -> Model | None:
    """The first of `others` whose layer names are more reliable than the model's own."""
    is_float = model.provenance.precision == "float"
    fitting = (
        other
        for other in others
        if (other.runtime == "torch" or not other.names_are_inferred)
        and not other.name_map
        and (other.provenance.precision == "float" or not is_float)
    )
    return next(fitting, None)


def module_paths(model: Model, batch: Batch) -> set[str]:
    layers = (use.layer for use in model.module_uses(batch))
    return {path for layer in layers for path in (*ancestors(layer), layer)}


def differ(source: Model, unrounded: Model, batch: Batch) -> bool:
    """Whether a QAT model with its quantizers switched off gives other outputs than its source."""
    before, after = source.run(batch), unrounded.run(batch)
    return any(_is_far(before[path], after[path]) for path in before.keys() & after.keys())


def converted_from(model: Model, others: Sequence[Model]) -> Model | None:
    """Among `others`, the fine-tuned model that this one was converted from, judged by the
    weights."""
    tuned = [other for other in others if other.provenance.tuned_weights_id and other.qat_weights()]
    if model.provenance.precision != "quantized" or not tuned:
        return None
    weights = model.weights().items()
    rounded = {n: (w.values, scale) for n, w in weights if (scale := w.scale) is not None}
    for other in tuned:
        theirs = other.weights()
        if rounded and all(
            name in theirs
            and theirs[name].shape == values.shape
            and ((theirs[name].values - values).abs() / scale).max() <= _SAME_WEIGHT_STEPS
            for name, (values, scale) in rounded.items()
        ):
            return other
    return None


def _is_far(reference: Tensor, candidate: Tensor) -> bool:
    if reference.shape != candidate.shape or not reference.is_floating_point():
        return False
    error = (reference.double() - candidate.double()).nan_to_num(0.0, 0.0, 0.0).norm()
    return bool(error > _SAME_OUTPUT * reference.double().nan_to_num(0.0, 0.0, 0.0).norm())
