"""Explains from a short profile why a quantized model is slow, and what to change."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from pipeline.analysis.lineup import line_up
from pipeline.core.results import NO_LAYER
from pipeline.data.batch import Batch
from pipeline.models.base import Model
from pipeline.models.onnx.model import has_kv_cache
from pipeline.profiling.ops.events import RUNTIME, Event, Plan, Role
from pipeline.runtimes.base import NotMeasuredError
from pipeline.runtimes.readings import Cause, Kernels

_WORTH_NAMING = 0.2  # a share of the time. Below it, no change would help much
_LAYERS_NAMED = 3
_LOG = logging.getLogger(__name__)

# What takes the time, and the advice for it. A runtime's causes of float fallback count too.
_BURDENS = {
    "dynamic_conv": (
        "dynamically quantized convs, which use the slow ConvInteger kernel and convert their "
        "input and output on every run",
        "Quantize convs statically, so that they run as QLinearConv: use `+experiment=quantize`, "
        "or `quantize_static` with uint8 activations. Keep dynamic quantization for linears and "
        "LSTMs, with `op_types_to_quantize=['MatMul']`.",
    ),
    "conversion": (
        "conversions between float and integers",
        "Quantize longer runs of layers, so that tensors stay in integers between them, and leave "
        "very small layers in float. `+experiment=tune` measures which layers are worth "
        "quantizing.",
    ),
    "float": (
        "layers that compute in float",
        "The `kernels` analysis says why each layer is float, and `+experiment=tune` measures "
        "where integers are faster on this processor. Replace layers that have no integer kernel.",
    ),
    "integer": (
        "the integer kernels themselves",
        "At this size, integer kernels are no faster than float ones on this processor. Try a "
        "larger batch. On x86, int8 weights are faster than uint8 weights.",
    ),
}
_WEIGHTS_ONLY = (
    " `recipe=weights_only` gives an equally small file that computes in float, with no "
    "conversions."
)
_OF_DECODING = (
    "Small weights speed up decoding only when memory is the bottleneck, which needs a model too "
    "large for the processor's cache and a short context. Otherwise quantizing gains only size."
)


class Slowness(NamedTuple):
    """The shares are of the time in kernels. The remainder is spent moving data."""

    conversion_share: float
    float_share: float
    integer_share: float
    cause: str  # what the advice is about: `dynamic_conv`, `conversion`, `activation_type`, ...
    sentence: str
    advice: str


class Cost(NamedTuple):
    """One kernel's time in one step."""

    layer: str
    role: Role
    burden: str  # its role, or the cause that makes its whole layer slow
    time: float


def explain_slowness(
    model: Model, batch: Batch, threads: int, device: str, among: Iterable[Model] = ()
) -> Slowness | None:
    """Returns None for a float or simulated model, or one that cannot be profiled on the device.

    The models that it was timed `among` supply its layer names, as in every other analysis.
    """
    if model.provenance.precision != "quantized" or model.simulated:
        return None
    kernels = Kernels([], [], {}, {})
    try:
        named, _ = line_up([*(other for other in among if other is not model), model], batch)
        model = list(named.values())[-1].on(device)
        plan = Plan(skip_first=1, warmup=1, active=3, repeat=1, threads=threads)
        (window,) = model.backend.profile(model, batch, plan)
        with suppress(NotMeasuredError):
            kernels = model.backend.kernels(model)
    except Exception:  # the timing is still valid without an explanation
        _LOG.debug("no profile to explain the timing", exc_info=True)
        return None
    if window.not_measured.keys() & {"role", "device_ms"}:
        return None  # a provider hides its kernels, or the host's times miss the GPU's work
    burdens = {
        (it.layer, it.call): "dynamic_conv" if it.kernel == "ConvInteger" else it.causes[0]
        for it in kernels.layers
        if it.kernel == "ConvInteger" or it.causes
    }

    def cost(event: Event) -> Cost:
        # For a fused group, name the conv rather than the ReLU that the group is named after.
        layer = model.name_map(event.covers[0]) if event.covers else NO_LAYER
        burden = burdens.get((event.layer, event.call), event.role)
        return Cost(layer, event.role, burden, event.self_ms)

    steps = ([cost(event) for event in step if event.kernel != RUNTIME] for step in window.steps)
    found = explain(sorted(steps, key=_total)[len(window.steps) // 2], kernels.causes)
    if found and found.cause in ("conversion", "integer") and model.support.unpacks_weights:
        found = found._replace(advice=found.advice + _WEIGHTS_ONLY)
    is_inherent = found and found.cause in ("float", "integer") and has_kv_cache(model)
    return found._replace(advice=_OF_DECODING) if found and is_inherent else found


def explain(costs: Sequence[Cost], causes: Mapping[str, Cause]) -> Slowness | None:
    if not (total := _total(costs)):
        return None
    roles, shares = (_shares(costs, field, total) for field in ("role", "burden"))
    conversion, in_float, integer = (roles[role] for role in ("conversion", "float", "integer"))
    shares.pop("other", None)
    avoidable = [key for key in shares if key != "integer" and shares[key] >= _WORTH_NAMING]
    cause = max(avoidable or shares, key=shares.__getitem__, default=None)
    if cause is None:
        return None
    what, advice = _BURDENS.get(cause) or (
        f"quantized layers that run on float kernels, since {causes[cause].reason}",
        causes[cause].remedy,
    )
    layers = _shares([it for it in costs if it.burden == cause], "layer", total)
    layers.pop(NO_LAYER, None)
    slowest = ", ".join(sorted(layers, key=lambda name: -layers[name])[:_LAYERS_NAMED])
    sentence = (
        f"It spends {conversion:.0%} of its time on conversions, {in_float:.0%} in float kernels "
        f"and {integer:.0%} in integer kernels. {shares[cause]:.0%} goes to {what}"
        + (f" (mostly in {slowest})." if slowest else ".")
    )
    return Slowness(conversion, in_float, integer, cause, sentence, advice)


def _total(costs: Iterable[Cost]) -> float:
    return sum(cost.time for cost in costs)


def _shares(costs: Iterable[Cost], field: str, total: float) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for cost in costs:
        times[getattr(cost, field)] += cost.time
    return defaultdict(float, {key: time / total for key, time in times.items()})
