"""`featuremap_similarity`: how far each layer's output is from the reference's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from pipeline.analysis.comparison.divergence import judge
from pipeline.analysis.comparison.layer_errors import BatchSums, Comparison, Measurement, Run, Side
from pipeline.analysis.comparison.sample_errors import worst_of
from pipeline.analysis.comparison.tap_check import TapCheck
from pipeline.analysis.inputs import Models, checks_options, references
from pipeline.analysis.kernels.saturation import (
    check_saturation,
    saturated_layers,
    saturation_findings,
)
from pipeline.analysis.lineup import line_up
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.core import plugins
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.results import Finding, Result, Row, Table
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ExtraMetrics
from pipeline.metrics.options import Threshold, bounds_of, user_metrics
from pipeline.models.layer_graph import Tap


@dataclass
class UnmatchedRow:
    model: str
    reference: str
    layer: str
    call: int
    reason: str


@checks_options
def featuremap_similarity(
    models: Models,
    data: Any,
    *,
    against: Literal["first", "previous"] = "first",
    metrics: Sequence[plugins.Reference] = (),
    thresholds: Mapping[str, Threshold] | None = None,
    local: bool = True,
    devices: Mapping[str, str] | None = None,
    channel_axis: int | None = None,
    samples: Annotated[Sequence[int | str], Field(min_length=1)] | None = None,
    worst_samples: PositiveInt | None = None,
) -> Result:
    """Compare every layer of each model with the first model, or with the one before it.

    `metrics` adds `kl` or functions `(reference, candidate) -> number` to the standard figures.
    `devices` maps a model's name to the device that it runs on. `samples` keeps only those with
    these indices or file names, and `worst_samples` so many where the last model is furthest off.
    """
    named, stream = line_up(models, data, at_least=2)
    bounds = bounds_of(thresholds or {}, metrics)
    of_user = {name: plugins.as_callable(item) for name, item in user_metrics(metrics).items()}
    extras = ExtraMetrics("kl" in metrics, of_user)
    for name, device in (devices or {}).items():
        if name not in named:
            raise InputError(f"devices: no model '{name}'. {did_you_mean(name, named)}")
        named[name] = named[name].on(device)
    stream = stream.only(samples) if samples else stream
    stream = worst_of(named, stream, worst_samples) if worst_samples else stream
    first = stream.first()
    at_risk = {name: check_saturation(name, model, stream) for name, model in named.items()}
    sides = {
        name: Side(name, model, model.layer_graph_over(stream), saturated_layers(at_risk[name]))
        for name, model in named.items()
    }
    comparisons = [
        Comparison(sides[reference], sides[name], extras, local, channel_axis, first)
        for name, reference in references(list(named), against).items()
    ]
    tap_checks = _stream(comparisons, stream)

    tables: dict[str, list[Row]] = {"layers": [], "outputs": []}
    findings = [finding for rows in at_risk.values() for finding in saturation_findings(rows)]
    for comparison in comparisons:
        measured = []
        for table, measurement, row in _rows(comparison):
            tables[table].append(row)
            measured.append((measurement, row))
        findings += judge(comparison, measured, bounds)
    tables["unmatched"] = Table(UnmatchedRow, (row for c in comparisons for row in _unmatched(c)))
    findings += [finding for c in comparisons for finding in _caveats(c, comparisons, local)]
    findings += [finding for check in tap_checks.values() for finding in check.findings()]
    summary = {
        "against": against,
        "samples": stream.samples,
        **({"sample_indices": list(stream.indices)} if samples or worst_samples else {}),
        "devices": {name: model.device for name, model in named.items()},
        "tapped_against_untouched": {name: check.summary() for name, check in tap_checks.items()},
    }
    findings += overlap_findings(named, stream)
    return Result(kind="featuremap_similarity", summary=summary, tables=tables, findings=findings)


def _stream(comparisons: list[Comparison], data: Data) -> dict[str, TapCheck]:
    """Run every model once per batch, holding no more than two models' tensors at a time."""
    taps: dict[str, set[Tap]] = {}
    for comparison in comparisons:
        taps.setdefault(comparison.reference.name, set()).update(comparison.reference_taps)
        taps.setdefault(comparison.candidate.name, set()).update(comparison.candidate_taps)
    tap_checks: dict[str, TapCheck] = {}

    def run(side: Side, batch: Batch) -> Run:
        trace = side.model.trace(batch, taps[side.name])
        if not side.model.taps_recompile:
            return Run(trace.layers, trace.outputs, trace.outputs)
        check = tap_checks.setdefault(side.name, TapCheck(side.name))
        own = (c for c in comparisons if side.name in (c.reference.name, c.candidate.name))
        if check.is_settled(output.total for c in own for output in c.outputs.values()):
            return Run(trace.layers, trace.outputs, trace.outputs)
        untouched = side.model.run(batch)
        check.add(untouched, trace.outputs, len(batch))
        return Run(trace.layers, untouched, trace.outputs)

    def compare(
        comparison: Comparison, batch: Batch, indices: list[int], held: dict[str, Run], keep: str
    ) -> None:
        reference, candidate = comparison.reference, comparison.candidate
        held[reference.name] = held.get(reference.name) or run(reference, batch)
        own = run(candidate, batch)
        forced = comparison.add(BatchSums(batch, indices), held[reference.name], own)
        if keep != reference.name:
            del held[reference.name]
        if keep == candidate.name:
            held[keep] = own
        comparison.add_local(BatchSums(batch, indices), forced, own)

    next_references = [comparison.reference.name for comparison in comparisons[1:]] + [""]
    for indices, batch in zip(data.batches, data.tracked("comparing"), strict=True):
        held: dict[str, Run] = {}
        for comparison, keep in zip(comparisons, next_references, strict=True):
            compare(comparison, batch, indices, held, keep)
    return tap_checks


def _rows(comparison: Comparison) -> Iterator[tuple[str, Measurement, Row]]:
    names = {"model": comparison.candidate.name, "reference": comparison.reference.name}
    for pair, measurement in comparison.layers.items():
        last = pair.members[-1]
        identity = {
            "layer": last.layer,
            "covers": [member.layer for member in pair.members],
            "call": last.call,
            "output": pair.output,
            "type": "+".join(member.type for member in pair.members),
        }
        yield (
            "layers",
            measurement,
            {**names, **identity, **_figures(measurement), "source": pair.source},
        )
    for path, measurement in comparison.outputs.items():
        yield "outputs", measurement, {**names, "output": path, **_figures(measurement)}


def _figures(measurement: Measurement) -> Row:
    total, local, scale = measurement.total, measurement.local, measurement.scale
    return {
        **total.figures(),
        **measurement.extra.figures(),
        "scale": scale,
        "max_steps": total.max_steps(scale),
        "local_state": local.state,
        "local_sqnr_db": local.sqnr_db,
        "local_channel_sqnr_db": measurement.local_channels.median_sqnr_db,
        "local_max_steps": local.max_steps(scale),
        "mismatches": total.mismatches,
        "samples": measurement.samples,
        "reason": measurement.reason,
    }


def _unmatched(comparison: Comparison) -> Iterator[UnmatchedRow]:
    names = comparison.candidate.name, comparison.reference.name
    for item in comparison.pairing.unmatched:
        yield UnmatchedRow(*names, *item.member.key, item.reason)
    for pair, measurement in comparison.layers.items():
        if measurement.reason:
            yield UnmatchedRow(*names, *pair.members[-1].key, measurement.reason)


def _caveats(
    comparison: Comparison, everything: list[Comparison], local: bool
) -> Iterator[Finding]:
    if unpaired := _nothing_paired(comparison):
        message, advice = unpaired
        name = comparison.candidate.name
        yield Finding(
            code="unpaired", severity="warning", model=name, message=message, advice=advice
        )
    if comparison.weights_moved:
        yield _weights_moved(comparison, everything, local)


def _nothing_paired(comparison: Comparison) -> tuple[str, str] | None:
    """An empty comparison raises no divergence, and must not pass for a clean one."""
    reference, candidate = comparison.reference, comparison.candidate
    if not any(measurement.samples for measurement in comparison.outputs.values()):
        obstacles = [item.obstacle for item in comparison.outputs.values() if item.obstacle]
        ours, theirs = (list(side.layer_graph.output_scales) for side in (reference, candidate))
        cause = obstacles[0] if obstacles else f"their names differ: {ours} and {theirs}"
        message = f"no output could be compared with {reference.name}: {cause}"
        return message, "Check that both are forms of one model."
    if comparison.pairing.unmatched and not comparison.layers:
        message = (
            f"no layer shares its name with one of {reference.name}; only outputs are compared"
        )
        return message, "Give load_model a `names` map from its layers to the reference's."
    return None


def _weights_moved(comparison: Comparison, everything: list[Comparison], local: bool) -> Finding:
    message = (
        f"QAT moved the weights, so part of the difference from {comparison.reference.name} "
        "is training and not rounding."
    )
    if comparison.replayer is not None:
        message += " The local figures use the fine-tuned weights on both sides."
    elif local:
        message += " The local figures are null: the fine-tuned float weights are not at hand."
    provenances = ((c.candidate.name, c.candidate.model.provenance) for c in everything)
    calibrated = [n for n, p in provenances if p.precision != "float" and not p.tuned_weights_id]
    advice = (
        f"The rows of {calibrated[0]} show the same quantization before fine-tuning."
        if calibrated
        else "Add the calibrated model to `models` to see rounding alone."
    )
    name = comparison.candidate.name
    return Finding(
        code="weights_moved", severity="info", model=name, message=message, advice=advice
    )
