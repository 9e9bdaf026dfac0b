"""Explains from a short profile why a quantized model is slow, and what to change."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.analysis.kernels.causes import CAUSES
from pipeline.analysis.kernels.layers import LayerKernel, layer_kernels
from pipeline.analysis.lineup import line_up
from pipeline.core.results import NO_LAYER
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.onnx.model import OnnxModel
from pipeline.profiling.ops.events import Event, Role
from pipeline.profiling.ops.plan import Plan
from pipeline.profiling.ops.torch_runtime import record_torch
from pipeline.runtimes.onnxruntime.providers import CPU
from pipeline.runtimes.onnxruntime.running.graph import running
from pipeline.runtimes.onnxruntime.running.profile import read_profile

_WARMUP, _STEPS = 2, 3
_WORTH_NAMING = 0.2  # of the time; under it, no change there would help much
_LAYERS_NAMED = 3
_LOG = logging.getLogger(__name__)

# What takes the time, and the remedy. The keys of CAUSES are burdens too.
_BURDENS = {
    "dynamic_conv": (
        "dynamically quantized convs, whose ConvInteger kernel is slow and has its input "
        "quantized and its output rescaled at each run",
        "Quantize convs statically, so that they run as QLinearConv: +experiment=ptq_vs_float, or "
        "quantize_static with uint8 activations. Dynamic quantization suits only linears and "
        'LSTMs: op_types_to_quantize=["MatMul"].',
    ),
    "conversion": (
        "conversions between float and integers",
        "Quantize whole runs of layers, so that tensors stay integers between them, and leave "
        "float those too small to repay a conversion. An activation without an integer kernel, "
        "such as SiLU or GELU, breaks such a run, and a ReLU does not.",
    ),
    "float": (
        "layers that are not quantized",
        "Quantize these too where an integer kernel exists (`kernels` says why each is float), "
        "or replace them: the rest cannot make up for their time.",
    ),
    "integer": (
        "the integer kernels themselves",
        "They gain nothing at this size on this processor. Try a larger batch, or ship the float "
        "model. On x86, int8 weights are faster than uint8 ones.",
    ),
}


@dataclass(frozen=True)
class Slowness:
    """Shares of the time in kernels. What they leave is spent in moving data."""

    conversion_share: float
    float_share: float
    integer_share: float
    cause: str  # what the advice is about: `dynamic_conv`, `conversion`, `activation_type`, ...
    sentence: str
    advice: str


@dataclass(frozen=True)
class Cost:
    """One kernel's time in one step."""

    layer: str
    role: Role
    burden: str  # its role, unless its whole layer is slow for one cause
    time: float


def explain_slowness(
    model: Model, batch: Batch, threads: int, device: str, among: Iterable[Model] = ()
) -> Slowness | None:
    """None for a model that is float or only simulated, or that cannot be profiled there.

    The models that it was timed `among` lend it their layer names, as in every other analysis.
    """
    if model.provenance.precision != "quantized" or model.simulated:
        return None
    try:
        placed = _with_shared_names(model, among, batch).on(device)
        if isinstance(placed, OnnxModel):
            steps = _onnx_steps(placed, batch, threads)
        else:
            steps = _torch_steps(placed, batch, threads)
    except Exception:  # the timing stands without its explanation
        _LOG.debug("no profile to explain the timing", exc_info=True)
        return None
    steps.sort(key=_total)
    return explain(steps[len(steps) // 2]) if steps else None


def explain(costs: Sequence[Cost]) -> Slowness | None:
    total = _total(costs)
    if not total:
        return None
    conversion, in_float, integer = (
        _total(cost for cost in costs if cost.role == role) / total
        for role in ("conversion", "float", "integer")
    )
    by_burden: dict[str, list[Cost]] = defaultdict(list)
    for cost in costs:
        by_burden[cost.burden].append(cost)
    shares = {key: _total(own) / total for key, own in by_burden.items() if key != "other"}
    avoidable = [key for key in shares if key != "integer" and shares[key] >= _WORTH_NAMING]
    cause = max(avoidable or shares, key=shares.__getitem__, default=None)
    if cause is None:
        return None
    what, advice = _BURDENS.get(cause) or (
        f"quantized layers that run on float kernels, since {CAUSES[cause].reason}",
        CAUSES[cause].remedy,
    )
    sentence = (
        f"{conversion:.0%} of its time is in conversions, {in_float:.0%} in layers left on float "
        f"kernels and {integer:.0%} in integer kernels. {shares[cause]:.0%} goes to {what}"
        f"{_slowest(by_burden[cause])}."
    )
    return Slowness(conversion, in_float, integer, cause, sentence, advice)


def _with_shared_names(model: Model, among: Iterable[Model], batch: Batch) -> Model:
    lenders = [other for other in among if other is not model]
    named, _ = line_up([*lenders, model], batch)
    return list(named.values())[-1]


def _onnx_steps(model: OnnxModel, batch: Batch, threads: int) -> list[list[Cost]]:
    feed = model.feed(batch)
    with running(model, threads, profile=True) as graph:
        # Other providers work on after the host has timed them, or hide their kernels.
        if graph.file is None or any(item.provider not in (CPU, None) for item in graph.nodes):
            return []
        graph.rename(model.name_map)
        for _ in range(_WARMUP + _STEPS):
            graph.run(feed)
        runs = read_profile(graph, _WARMUP + _STEPS)[_WARMUP:]
        layers = layer_kernels(graph, model)
    layer_of = {item: layer for layer in layers for item in (layer.main, *layer.others)}
    steps: list[list[Cost]] = [[] for _ in runs]
    for step, run in zip(steps, runs, strict=True):
        for event in run.nodes:
            layer = layer_of.get(event.node) if event.node else None
            role = event.node.role if event.node else "other"
            name = layer.covers[0] if layer else NO_LAYER
            step.append(Cost(name, role, _burden_of(layer) or role, event.self_us))
    return steps


def _burden_of(layer: LayerKernel | None) -> str | None:
    """One that all of a layer's time goes to, its conversions too."""
    if layer is None:
        return None
    return "dynamic_conv" if layer.main.kernel == "ConvInteger" else next(iter(layer.causes), None)


def _torch_steps(model: Model, batch: Batch, threads: int) -> list[list[Cost]]:
    plan = Plan(skip_first=_WARMUP - 1, warmup=1, active=_STEPS, threads=threads)
    (window,) = record_torch(model, batch, plan)

    def cost(event: Event) -> Cost:
        # As for ONNX: of a fused group, the conv and not the ReLU that it is named after.
        layer = model.name_map(event.covers[0]) if event.covers else NO_LAYER
        return Cost(layer, event.role, event.role, event.self_ms)

    return [list(map(cost, step)) for step in window.steps]


def _total(costs: Iterable[Cost]) -> float:
    return sum(cost.time for cost in costs)


def _slowest(costs: Sequence[Cost]) -> str:
    times: dict[str, float] = defaultdict(float)
    for cost in (cost for cost in costs if cost.layer != NO_LAYER):
        times[cost.layer] += cost.time
    names = sorted(times, key=lambda name: -times[name])[:_LAYERS_NAMED]
    return f" (most in {', '.join(names)})" if names else ""
