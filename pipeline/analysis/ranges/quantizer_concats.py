"""Finds concats whose single scale quantizes their smaller inputs to almost nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from pipeline.analysis.passes import Pass, Passes, Runs, Want
from pipeline.core.results import Finding
from pipeline.data.batch import Data
from pipeline.metrics.error_sums import ErrorSums, is_mask
from pipeline.models.base import Model
from pipeline.models.layer_graph import Key, LayerGraph, Step, Tap

_CONCATS = ("cat", "concat", "concatenate", "hstack", "stack", "qlinearconcat")
_LOST_DB = 10.0
_LEAST_RATIO = 16.0


@dataclass
class _Input:
    """The error that one input of a concat gets from being quantized at the concat's scale."""

    sums: ErrorSums
    peak: float = 0.0

    def add(self, tensor: Tensor, step: float) -> None:
        values = tensor[tensor.isfinite() & ~is_mask(tensor)].float()
        self.sums.add(values, (values / step).round() * step)
        self.peak = max(self.peak, float(values.abs().max()) if len(values) else 0)


def concat_findings(
    name: str, model: Model, reference: Model | None, data: Data
) -> Passes[list[Finding]]:
    """A finding for each concat that loses an input.

    The inputs are read in the float model, if there is one. Some tools give them the concat's
    scale, so in the quantized model they are lost before they are joined.
    """
    first = data.first()
    scales = _concat_scales(model.layer_graph(first))
    if not scales:
        return []
    source = model.qat_weights() or reference or model
    graph = source.layer_graph(first)
    if not scales.keys() <= graph.steps.keys():
        source, graph = model, model.layer_graph(first)
    steps = [graph.steps[key] for key in scales]
    want = Want(source, {tap for step in steps for tap in (*step.reads, Tap(*step.key, ""))})
    inputs = {step.key: [_Input(ErrorSums()) for _ in step.reads] for step in steps}
    shapes: dict[Tap, Sequence[int]] = {}

    def visit(runs: Runs) -> None:
        tensors = runs.trace(want).layers
        shapes.update({} if shapes else {tap: tensor.shape for tap, tensor in tensors.items()})
        for step in steps:
            for tap, own in zip(step.reads, inputs[step.key], strict=True):
                if tap in tensors:
                    own.add(tensors[tap], scales[step.key])

    yield Pass(data, "checking concats", visit, [want])
    return [
        Finding(
            code="shared_scale",
            severity="warning",
            model=name,
            layer=step.key.layer,
            call=step.key.call,
            message=message,
            advice="Leave this concat and the layers after it in float, or return its inputs "
            "as separate outputs, or bring them to one scale before they are joined.",
        )
        for step in steps
        if (message := _loss(step, inputs[step.key], scales[step.key], shapes))
    ]


def listed(channels: Sequence[int]) -> str:
    """Lists channels, with consecutive ones as a range: `channels 1, 4 to 6`."""
    own = set(channels)
    starts, ends = (sorted(n for n in own if n + side not in own) for side in (-1, 1))
    runs = [str(a) if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True)]
    return f"channel{'s' * (len(own) > 1)} {', '.join(runs[:8])}{' and more' * (len(runs) > 8)}"


def _concat_scales(layer_graph: LayerGraph) -> dict[Key, float]:
    return {
        key: scale
        for key, step in layer_graph.steps.items()
        if step.members[-1].type.lower() in _CONCATS and len(step.reads) > 1
        if "" in step.outputs and (scale := step.outputs[""].scale)
    }


def _loss(
    step: Step, inputs: list[_Input], scale: float, shapes: Mapping[Tap, Sequence[int]]
) -> str | None:
    top = max((own.peak for own in inputs), default=0)
    lost = [
        position
        for position, own in enumerate(inputs)
        if own.sums.sqnr_db is not None and own.sums.sqnr_db < _LOST_DB
        if own.peak * _LEAST_RATIO <= top
    ]
    if not lost:
        return None
    sources = " and ".join(step.reads[position].layer for position in lost)
    channels = _channels(step, lost, shapes)
    best_db = max(inputs[position].sums.sqnr_db or 0 for position in lost)
    return (
        f"{step.key.layer} has one scale for values of very different sizes. Some reach "
        f"{top:.3g}, so a quantization step is {scale:.3g}, but those from {sources} reach only "
        f"{max(inputs[position].peak for position in lost):.3g}. Their SQNR is {best_db:.1f} dB"
        + (f", so the signal is lost in {listed(channels)}" if channels else "")
    )


def _channels(step: Step, lost: list[int], shapes: Mapping[Tap, Sequence[int]]) -> list[int]:
    """The positions of the lost inputs along the joined axis. Empty if the shapes do not show
    them."""
    whole, parts = shapes.get(Tap(*step.key, ""), ()), [shapes.get(tap, ()) for tap in step.reads]
    for axis in range(len(whole)) if all(len(part) == len(whole) for part in parts) else ():
        lengths = [part[axis] for part in parts]
        if sum(lengths) == whole[axis]:
            return [sum(lengths[:n]) + offset for n in lost for offset in range(lengths[n])]
    return []
