"""Tells a quantizer that was never calibrated from one that was calibrated on other data."""

from __future__ import annotations

from pipeline.analysis.ranges.fit import Fit
from pipeline.analysis.ranges.quantizer_fits import Fits
from pipeline.models.layer_graph import Key, Kind, LayerGraph, Step
from pipeline.models.quant_params import Quantizer

_FULL_USE = 0.9
_LEAST_VALUES = 256
_MANY_CLIPPED = 0.05


def was_calibrated(quantizer: Quantizer, layer_graph: LayerGraph, fits: Fits) -> bool:
    """Whether the quantizer was calibrated.

    Scale 1 and zero point 0 are the defaults, and usually mean that it was not. But calibration
    also gives them to pixels from 0 to 255, and to a tensor of zeros.
    """
    fit, writer = fits.get(quantizer), fits.writer_of(quantizer)
    if quantizer.calibrated or fit is None or not fit.count:
        return quantizer.calibrated
    if fit.clipped == 0 and (fit.range_used or 0) > _FULL_USE:
        return True
    is_silent = not fit.rounded and not fit.channel_ranges().any()
    if writer is None or not (writer.kind is Kind.INPUT or is_silent):
        return False
    # Data that reached the quantizers after this one has passed through it.
    later = _keys_after(writer, layer_graph)
    following = (
        q for q in fits if q.tap and q.tap.key in later and not _only_moves(q.tap.key, layer_graph)
    )
    return next((q.calibrated for q in following), False)


def other_preprocessing(fit: Fit) -> tuple[str, str] | None:
    """The input's scale in calibration and in this data, if they are two different common ones.

    A range that is merely too narrow or too wide says nothing about preprocessing.
    """
    if fit.count < _LEAST_VALUES:
        return None
    (low, high), now = fit.qparams.span, _convention(*fit.span)
    then = _convention(low, high)
    if then is None or now is None or then == now:
        return None
    is_symmetric_fit = low < 0 and now == "from 0 to 1" and high < 1.5
    is_stray = then == "from 0 to 1" and (fit.clipped or 0) < _MANY_CLIPPED
    return None if is_symmetric_fit or is_stray else (then, now)


def _convention(low: float, high: float) -> str | None:
    if 200 <= high <= 257:
        return "from 0 to 255"
    if low >= 0:
        return "from 0 to 1" if 0.8 <= high <= 1.01 else None
    return "centred on 0" if high / 4 <= -low <= 4 * high and high < 20 else None


def _only_moves(key: Key, layer_graph: LayerGraph) -> bool:
    """Whether the layer only rearranges or pools values, and so keeps its input's parameters."""
    step = layer_graph.steps[key]
    return step.kind is Kind.MOVE or "pool" in step.members[-1].type.lower()


def _keys_after(step: Step, layer_graph: LayerGraph) -> set[Key]:
    found = {step.key}
    for key, other in layer_graph.steps.items():
        if found.intersection(other.inputs):
            found.add(key)
    return found - {step.key}
