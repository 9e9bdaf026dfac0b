"""Finds the biases that are cut off at the end of int32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from pipeline.analysis.ranges.fit import Fit, overflowed_channels
from pipeline.analysis.ranges.quantizer_concats import listed
from pipeline.analysis.ranges.quantizer_faults import Site
from pipeline.core.results import Finding
from pipeline.models.base import Model
from pipeline.models.layer_graph import ACTIVATIONS, Step


def bias_findings(sites: Sequence[Site], reference: Model | None) -> Iterator[Finding]:
    biases = {site.quantizer.weight: site for site in sites if site.quantizer.dtype == "int32"}
    for name, site in biases.items():
        fit, step = site.fit, site.step
        if fit is None or len(fit.min) != fit.count or not fit.count:
            continue
        channels = overflowed_channels(fit.min, fit.scale)
        true = _float_bias(str(name), fit, channels, reference) if channels else None
        if true is not None and step is not None:
            channels = _changed(channels, true, fit.min.clamp(fit.low, fit.high), step)
        if channels:
            message = (
                f"{name} does not fit int32 in {len(channels)} of {fit.count} channels "
                f"({listed(channels)}). A bias's scale is the input's scale times the weight's, "
                "and these weights are so small that the bias is clipped"
            )
            advice = (
                "Widen the weight scales of those channels until the bias fits. onnxruntime's "
                "newer quantizers do so, unless `QDQDisableWeightAdjustForInt32Bias` is set."
            )
            yield site.finding("bias_overflow", message, advice)


def _float_bias(name: str, fit: Fit, cut: list[int], reference: Model | None) -> Tensor | None:
    """The float bias. None if the reference's differs, as it does before BatchNorm is folded in."""
    if not fit.rounded:
        return fit.min
    stored = reference.weights().get(name) if reference else None
    if stored is None or stored.values.shape != fit.min.shape:
        return None
    true = stored.values.double()
    agrees = (true - fit.min).abs() <= fit.scale + 1e-3 * true.abs()
    return true if int(agrees.sum()) >= max(fit.count - len(cut), 1) else None


def _changed(channels: list[int], true: Tensor, stored: Tensor, step: Step) -> list[int]:
    """The channels whose output changes. A dead channel's bias is tiny, or a ReLU removes it."""
    if step.members[-1].kind in ACTIVATIONS:
        true, stored = true.clamp_min(0), stored.clamp_min(0)
    output = step.outputs.get("")
    is_changed = (true - stored).abs() > (output.scale or 0 if output else 0) / 2
    return [channel for channel in channels if is_changed[channel]]
