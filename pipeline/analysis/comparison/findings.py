"""Turns a comparison's figures into findings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from pipeline.analysis.comparison.layer_errors import Comparison
from pipeline.analysis.comparison.tensor_errors import TensorErrors
from pipeline.analysis.kernels.mismatch import (
    ROUNDING_DB,
    ROUNDING_RMS_STEPS,
    ROUNDING_STEPS,
    drift_findings,
)
from pipeline.analysis.kernels.saturation import REMEDY
from pipeline.analysis.on_purpose import FADED_DB, UNHARMED_DB, goes_by_gradients, least_db
from pipeline.analysis.ranges.quantizer_concats import listed
from pipeline.core.results import Finding, Row, Severity
from pipeline.metrics.error_sums import ErrorSums, decibels
from pipeline.metrics.options import Bound
from pipeline.models.layer_graph import WEIGHTED, Key, Kind, LayerGraph
from pipeline.quantize.recipe import Override, Recipe

# docs/benchmarks.md shows these thresholds on a healthy and a faulty model.
DEFAULT_LOCAL_SQNR_DB = 15.0
DEFAULT_CHANNEL_SQNR_DB = 10.0
DEFAULT_SQNR_DB_WITHOUT_LOCAL = 3.0
_TIES_DB = 60.0
_INTEGER_MISMATCH_SHARE = 0.25  # ties may be broken either way
_HIDDEN_DB = 15.0  # a sample this far below the pooled SQNR is not just unlucky
_MARGIN_DB = 1.0  # an estimate this near a threshold is measured in full
_USUAL_PEAK = 3.0  # a multiple of the largest error in the replayed batches
_FLOAT_NOISE = 1e-8
_IN_WORDS = {
    "sqnr_db": "its SQNR",
    "local_sqnr_db": "given the same input, its SQNR",
    "local_channel_sqnr_db": "given the same input, its median channel's SQNR",
}


def divergences(comparison: Comparison, bounds: Mapping[str, Bound]) -> Iterator[Finding]:
    """The findings for the rows of the `layers` and `outputs` tables, layers first."""
    by_parts = bounds.get("local_channel_sqnr_db") != Bound()
    for errors, row in comparison.rows():
        if comparison.is_by_product(row):
            continue
        layer = row.get("layer")
        where = {key: row[key] for key in ("model", "layer", "call", "covers") if key in row}
        own = errors.local if layer and errors.has_local else errors.total
        if own.state == "nonfinite":
            yield Finding(**where, **_nonfinite(comparison, row, own.nonfinite_one_sided))
            continue
        is_alike = comparison.same_quantization and layer not in comparison.ranged_apart
        beyond_rounding = (
            _beyond_rounding(errors, layer in comparison.reads_floats) if is_alike else None
        )
        faults = [*filter(None, [beyond_rounding]), *_broken_bounds(errors, row, bounds)]
        if by_parts and (hidden := _ruined_parts(errors)):
            faults += hidden
            by_parts = not layer  # the model output would repeat this layer's finding
        if faults:
            message = (
                f"{_subject(comparison, row)} differs from {row['reference']}: {'; '.join(faults)}"
            )
            advice = _advice(comparison, row.get("covers", []), bool(beyond_rounding))
            is_harmless = {*faults} <= {*_broken_bounds(errors, row, {})} and _fades(
                comparison, row, bounds
            )
            if is_harmless:
                message += (
                    ". The recipe allows this, because little of the error reaches the outputs"
                )
            severity: Severity = "info" if is_harmless else "warning"
            yield Finding(
                code="divergence", severity=severity, message=message, advice=advice, **where
            )


def _fades(comparison: Comparison, row: Row, bounds: Mapping[str, Bound]) -> bool:
    """Whether the recipe left this layer coarse on purpose and the outputs are still good. A
    threshold that the user set applies regardless."""
    provenance = comparison.candidate.model.provenance
    if "layer" not in row or any(
        bound.min is not None for name, bound in bounds.items() if "local" in name
    ):
        return False
    return (
        goes_by_gradients(provenance, row["covers"])
        and (least_db(_judged(comparison)) or 0) >= FADED_DB
    )


def _judged(comparison: Comparison) -> list[ErrorSums]:
    outputs = (it for path, it in comparison.outputs.items() if path not in comparison.by_products)
    return [each.total for each in outputs if each.samples]


def estimate_is_in_doubt(comparison: Comparison, bounds: Mapping[str, Bound]) -> bool:
    """Whether a layer might break a threshold once all batches are replayed.

    The accumulated error covers every batch. As a worst case, all that the batches without a replay
    add to it is counted as the layer's own error.
    """
    for errors in comparison.layers.values():
        total, replayed = errors.total, errors.replayed
        if total.noise <= _FLOAT_NOISE:
            continue
        at_worst = decibels(errors.local.noise + max(total.noise - replayed.noise, 0))
        median = errors.local_channels.median_sqnr_db
        usual = _USUAL_PEAK * max(replayed.max_abs_error or 0, errors.scale or 0)
        if (
            not at_worst >= DEFAULT_LOCAL_SQNR_DB + _MARGIN_DB  # it may be NaN
            or (median is not None and median < DEFAULT_CHANNEL_SQNR_DB + _MARGIN_DB)
            or (comparison.same_quantization and (total.max_abs_error or 0) > usual)
        ):
            return True
    return any(divergences(comparison, bounds))


def _subject(comparison: Comparison, row: Row) -> str:
    if not row.get("layer"):
        return f"the model's output {row['output']}".strip()
    name = " + ".join(row["covers"]) + (f" (call {row['call']})" if row.get("call") else "")
    step = comparison.reference.layer_graph.steps.get(Key(row["layer"], row["call"]))
    if ":" not in row["covers"][0] or not (step and step.inputs):
        return name
    # A name such as `:mul` does not say where in the model it is.
    return f"the operation {name} after {' and '.join(key.layer for key in step.inputs[:2])}"


def _nonfinite(comparison: Comparison, row: Row, count: int) -> Row:
    """The finding for NaN or infinity. Its severity depends on the effect at the model's
    outputs."""
    reference, model = comparison.reference.name, comparison.candidate.name
    outputs = _judged(comparison)
    message = f"{_subject(comparison, row)}: {count} value(s) are NaN or infinite in only one of "
    message += f"{model} and {reference}"
    severity = "error"
    if outputs and all(each.state != "nonfinite" for each in outputs):
        db = decibels(max(each.noise for each in outputs))
        severity = "info" if db >= UNHARMED_DB else "warning"
        message += ". The outputs stay finite"
        message += f", with an SQNR of {db:.1f} dB" if math.isfinite(db) else ""
    advice = (
        "Look in this layer for an overflow, or for a division by a value that was quantized to "
        "zero."
    )
    return {"code": "nonfinite", "severity": severity, "message": message, "advice": advice}


def _ruined_parts(errors: TensorErrors) -> list[str]:
    """Describes the ruined channels and samples of a model output, which its pooled SQNR hides."""
    if errors.parts.pooled.state != "ok":
        return []
    parts, faults = errors.parts.figures(), []
    if parts.ruined_channels:
        faults.append(
            f"the signal is lost in {listed(parts.ruined_channels)} of axis {parts.channel_axis} "
            f"(worst SQNR {parts.worst_channel_sqnr_db or 0:.1f} dB)"
        )
    worst_db = parts.worst_sample_sqnr_db
    if parts.ruined_samples and (parts.sqnr_db or 0) - (worst_db or 0) >= _HIDDEN_DB:
        faults.append(
            f"the signal is lost in {parts.ruined_samples} sample(s), and the worst, sample "
            f"{parts.worst_sample}, has an SQNR of {worst_db or 0:.1f} dB"
        )
    return faults


def _beyond_rounding(errors: TensorErrors, reads_floats: bool) -> str | None:
    local, scale = errors.local, errors.scale
    largest, typical = local.max_steps(scale), local.rms_steps(scale)
    if largest is not None and typical is not None:
        # At 16 bits a step is close to float32's own error, so the difference must show in the SQNR
        # too. A layer may also quantize a float input internally, and then one tie that rounds the
        # other way moves a few outputs by several steps.
        is_float_noise = (local.sqnr_db or 0) > (_TIES_DB if reads_floats else 2 * ROUNDING_DB)
        if (largest > ROUNDING_STEPS or typical > ROUNDING_RMS_STEPS) and not is_float_noise:
            return (
                f"given the same input, its output is up to {largest:.0f} quantization steps off, "
                "which is more than rounding explains"
            )
    elif local.sqnr_db is not None and local.sqnr_db < ROUNDING_DB:
        return f"given the same input, its output agrees to only {local.sqnr_db:.1f} dB"
    return None


def _broken_bounds(errors: TensorErrors, row: Row, bounds: Mapping[str, Bound]) -> list[str]:
    default = (
        {
            "local_sqnr_db": Bound(min=DEFAULT_LOCAL_SQNR_DB),
            "local_channel_sqnr_db": Bound(min=DEFAULT_CHANNEL_SQNR_DB),
        }
        if errors.has_local
        else {"sqnr_db": Bound(min=DEFAULT_SQNR_DB_WITHOUT_LOCAL)}
    )
    faults = []
    for name, bound in {**default, **bounds}.items():
        sums = errors.local if name.startswith("local_") else errors.total
        value, words, unit = row.get(name), _IN_WORDS.get(name, name), " dB" * (name in _IN_WORDS)
        if name in ("sqnr_db", "local_sqnr_db") and bound.min is not None:
            if sums.state == "zero_reference":
                faults.append("the reference is all zeros here, and this model is not")
            elif sums.mismatches and sums.mismatches > _INTEGER_MISMATCH_SHARE * sums.count:
                faults.append(f"{sums.mismatches} of {sums.count} integers differ")
        if value is not None and bound.min is not None and value < bound.min:
            faults.append(f"{words} is {value:.4g}{unit}, under the threshold of {bound.min:g}")
        if value is not None and bound.max is not None and value > bound.max:
            faults.append(f"{words} is {value:.4g}{unit}, over the threshold of {bound.max:g}")
    return list(dict.fromkeys(faults))


def _advice(comparison: Comparison, covers: Sequence[str], beyond_rounding: bool) -> str:
    """What to try, given how the layer is quantized now. `covers` is empty for a model output."""
    saturated = comparison.reference.saturated | comparison.candidate.saturated
    if saturated and (not covers or saturated.intersection(covers)):
        return (
            "The integer kernels saturate on this processor: see the finding `runtime_mismatch`. "
            f"{REMEDY}"
        )
    models = comparison.candidate.model, comparison.reference.model
    if all(it.provenance.precision == "float" and not it.has_rounded_weights for it in models):
        return (
            "Neither model is quantized. Compare this layer's weights, code and precision in the "
            "two."
        )
    stored = models[0].provenance.recipe
    covers = _quantized_for(comparison.candidate.layer_graph, covers)
    own = Recipe.model_validate(stored).for_layer(covers) if stored else None
    if beyond_rounding:
        return (
            "Both are forms of one quantized model and should agree. Check this layer's scales "
            "and weights in each."
        )
    look = "Look for an outlier channel or clipping in this layer's input, weights and output."
    if own is None or not covers:
        return look
    if own.is_float or covers[-1] in models[0].provenance.float_layers:
        return (
            "This layer is not quantized, so the error comes from the quantizers of the layers "
            "next to it."
        )
    is_rounded = own.activations.arithmetic != "float"
    remedies: list[tuple[Row, bool]] = [
        ({"weights": {"per_channel": True}}, not own.weights.per_channel),
        ({"weights": {"bits": 8}}, own.weights.bits < 8),
        ({"activations": {"arithmetic": "float"}}, is_rounded),
        ({"activations": {"bits": 16}}, is_rounded and own.activations.bits == 8),
        ({"weights": {"range": "full", "symmetric": False}}, own.weights.range == "reduced"),
        ({"activations": {"bits": "float"}}, True),
    ]
    usable = (options for options, helps in remedies if helps and models[0].support.runs(**options))
    overrides = " or ".join(f"`{Override.of(covers[0], it).to_text()}`" for it in usable)
    return f"{look} Try adding {overrides} to the recipe's overrides." if overrides else look


def _quantized_for(layer_graph: LayerGraph, covers: Sequence[str]) -> Sequence[str]:
    """The layer that an override must name. The output of a GELU or a LayerNorm is quantized only
    for the linear layer that reads it, so that layer is the one to change."""
    step = layer_graph.steps.get(Key(covers[-1], 0)) if covers else None
    if step is None or step.kind in {*WEIGHTED, Kind.ADD}:
        return covers
    reader = next((reader for reader in layer_graph.readers(step) if reader.kind in WEIGHTED), None)
    return [member.layer for member in reader.members] if reader else covers


def caveats(comparisons: Sequence[Comparison], local: bool) -> Iterator[Finding]:
    """Findings about what the figures leave out, or how to read them."""
    provenances = ((own.candidate.name, own.candidate.model.provenance) for own in comparisons)
    calibrated = [n for n, p in provenances if p.precision != "float" and not p.tuned_weights_id]
    for own in comparisons:
        name = own.candidate.name
        if unpaired := _nothing_paired(own):
            message, advice = unpaired
            yield Finding(
                code="unpaired", severity="warning", model=name, message=message, advice=advice
            )
        if own.same_quantization and own.replayer is not None and not any(divergences(own, {})):
            both = f"{name} and of {own.reference.name}"
            yield from drift_findings(name, both, least_db(_judged(own)))
        if not own.weights_moved:
            continue
        message = (
            f"QAT changed the weights, so part of the difference from {own.reference.name} comes "
            "from training, not from quantization."
        )
        if own.replayer is not None:
            message += " The local figures use the fine-tuned weights on both sides."
        elif local:
            message += (
                " The local figures are null, because the fine-tuned float weights are not "
                "available."
            )
        advice = (
            f"The rows of {calibrated[0]} show the same quantization before fine-tuning."
            if calibrated
            else "Add the calibrated model to `models` to see the quantization error alone."
        )
        yield Finding(
            code="weights_moved", severity="info", model=name, message=message, advice=advice
        )


def _nothing_paired(comparison: Comparison) -> tuple[str, str] | None:
    """A message and advice if nothing could be compared, which must not look like a clean
    result."""
    reference, candidate = comparison.reference, comparison.candidate
    if not any(errors.samples for errors in comparison.outputs.values()):
        obstacles = [item.obstacle for item in comparison.outputs.values() if item.obstacle]
        ours, theirs = (list(side.layer_graph.output_scales) for side in (reference, candidate))
        cause = obstacles[0] if obstacles else f"their names differ: {ours} and {theirs}"
        message = f"no output could be compared with {reference.name}: {cause}"
        return message, "Check that both are forms of one model."
    if comparison.pairing.unmatched and not comparison.layers:
        message = (
            f"no layer has the same name as a layer of {reference.name}, so only the outputs are "
            "compared"
        )
        return (
            message,
            "Give `load_model` a `names` map from this model's layer names to the reference's.",
        )
    return None
