"""`featuremap_similarity`: how far each layer's output is from the reference's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pipeline.analysis.comparison.findings import caveats, divergences, estimate_is_in_doubt
from pipeline.analysis.comparison.layer_errors import Comparison, Method, Run, Side
from pipeline.analysis.comparison.options import FeaturemapSimilarityOptions
from pipeline.analysis.comparison.sample_errors import worst_of
from pipeline.analysis.comparison.tap_check import TapCheck
from pipeline.analysis.inputs import Models, analysis, references
from pipeline.analysis.kernels.saturation import (
    check_saturation,
    saturated_layers,
    saturation_findings,
)
from pipeline.analysis.lineup import line_up
from pipeline.analysis.passes import Pass, Passes, Runs, Want
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.measurements import measured
from pipeline.core.results import Result, Table
from pipeline.data.batch import Data
from pipeline.metrics.error_sums import ExtraMetrics
from pipeline.metrics.options import bounds_of
from pipeline.models.layer_graph import Kind, Tap
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence


@dataclass
class UnmatchedRow:
    model: str
    reference: str
    layer: str
    call: int
    reason: str


@analysis(FeaturemapSimilarityOptions)
def featuremap_similarity(
    models: Models, data: Any, options: FeaturemapSimilarityOptions
) -> Passes[Result]:
    """Compare every layer of each model with the first model, or with the one before it.

    `metrics` adds `kl` or functions `(reference, candidate) -> number` to the standard figures.
    `devices` maps a model's name to the device that it runs on. `samples` keeps only the samples
    with these indices or file names. `worst_samples` keeps that many samples, those on which the
    last model is furthest from the first.

    An ONNX model is read at the integer tensors that its kernels write, so those kernels still run.
    A `.pte` is lowered again with more outputs, which takes longer than the first time. The table
    `outputs` is from the unmodified model.
    """
    named, stream = line_up(models, data, at_least=2)
    bounds = bounds_of(options.thresholds or {}, options.metrics)
    for name, device in (options.devices or {}).items():
        if name not in named:
            raise InputError(f"devices: no model '{name}'. {did_you_mean(name, named)}")
        named[name] = named[name].on(device)
    stream = stream.only(options.samples) if options.samples else stream
    task = None
    with suppress(InputError):  # labels that do not fit are for `evaluate` to refuse
        task = choose_task(options.task, Evidence.for_layers(next(iter(named.values())), stream))
    if options.worst_samples:
        stream = yield from worst_of(named, stream, options.worst_samples, task)
    at_risk = {name: check_saturation(name, model, stream) for name, model in named.items()}
    sides = {
        name: Side(name, model, model.layer_graph_over(stream), saturated_layers(at_risk[name]))
        for name, model in named.items()
    }
    # The user's own thresholds are checked against full measurements, never against an estimate.
    estimates = options.local == "estimate" and not any(n.startswith("local_") for n in bounds)
    extras = ExtraMetrics.of(options.metrics)
    method = Method(extras, options.channel_axis, bool(options.local), estimates, task)
    by_name = {
        name: Comparison(sides[reference], sides[name], method, stream)
        for name, reference in references(list(named), options.against).items()
    }
    tap_checks = yield from _stream(list(by_name.values()), stream)
    again = {
        name: Comparison(own.reference, own.candidate, replace(method, estimates=False), stream)
        for name, own in by_name.items()
        if own.is_estimate and estimate_is_in_doubt(own, bounds)
    }
    if again:
        tap_checks |= yield from _stream(list(again.values()), stream)
    comparisons = list((by_name | again).values())

    findings = [finding for rows in at_risk.values() for finding in saturation_findings(rows)]
    findings += [finding for own in comparisons for finding in divergences(own, bounds)]
    findings += caveats(comparisons, method.local)
    for name, check in tap_checks.items():
        own = (it for it in comparisons if name in (it.reference.name, it.candidate.name))
        noises = [each.total.noise for it in own for each in it.outputs.values()]
        is_rounded = any(
            it.scale
            for step in sides[name].layer_graph.steps.values()
            for it in step.outputs.values()
        )
        findings += check.findings(min(noises, default=0) * is_rounded)
    rows = [row for own in comparisons for _, row in own.rows()]
    layers, outputs = ([row for row in rows if ("layer" in row) == it] for it in (True, False))
    judged = [row for row in outputs if not comparisons[0].is_by_product(row)]
    measurements = measured(layers, "sqnr_db", about="other") + measured(judged, "output_sqnr_db")
    for row in layers:
        samples = row["local_samples"]
        fields = {"samples": samples, "estimated": 0 < samples < row["samples"]}
        measurements += measured([row], "local_sqnr_db", about="other", **fields)
    is_part = options.samples or options.worst_samples
    return Result(
        kind="featuremap_similarity",
        summary={
            "against": options.against,
            "samples": stream.samples,
            **({"sample_indices": list(stream.indices)} if is_part else {}),
            "devices": {name: model.device for name, model in named.items()},
            "tapped_against_untouched": {name: it.summary() for name, it in tap_checks.items()},
        },
        tables={
            "layers": layers,
            "outputs": outputs,
            "unmatched": Table(UnmatchedRow, (r for own in comparisons for r in _unmatched(own))),
        },
        findings=findings + overlap_findings(named, stream),
        measurements=measurements,
    )


def _stream(everything: list[Comparison], data: Data) -> Passes[dict[str, TapCheck]]:
    """Runs every model once per batch, holding no more than two models' tensors at a time."""
    originals = {
        own: next(it for it in everything if it is own or own.repeats(it)) for own in everything
    }
    comparisons = list(dict.fromkeys(originals.values()))
    wants = _wants(comparisons)
    checks = {name: TapCheck(name) for name, want in wants.items() if want.model.taps_recompile}

    def run(side: Side, runs: Runs) -> Run:
        trace, check = runs.trace(wants[side.name]), checks.get(side.name)
        own = (it for it in comparisons if side is it.reference or side is it.candidate)
        if not check or check.is_settled(o.total for it in own for o in it.outputs.values()):
            return Run(trace, trace.outputs)
        untouched = runs.outputs(side.model)
        check.add(untouched, trace.outputs, len(runs.batch))
        return Run(trace, untouched)

    def compare(own: Comparison, runs: Runs, held: list[Run], following: Side | None) -> None:
        """`held` holds the reference's run on entry, and the `following` reference's on return."""
        candidate = run(own.candidate, runs)
        forced = own.add(runs, held[0], candidate)
        if following is not own.reference:
            held[:] = [candidate]
        if forced is not None:
            own.replay(runs, forced, candidate.tapped)

    def visit(runs: Runs) -> None:
        held = [run(comparisons[0].reference, runs)]
        following = [own.reference for own in comparisons[1:]]
        for own, side in zip(comparisons, [*following, None], strict=True):
            compare(own, runs, held, side)

    yield Pass(data, "comparing", visit, list(wants.values()))
    for own, original in originals.items():
        own.copy_figures(original)
    return checks


def _wants(comparisons: list[Comparison]) -> dict[str, Want]:
    taps: dict[str, set[Tap]] = defaultdict(set)
    sides: dict[str, Side] = {}
    for own in comparisons:
        taps[own.reference.name].update(pair.reference for pair in own.tapped)
        taps[own.candidate.name].update(pair.candidate for pair in own.tapped)
        sides |= {side.name: side for side in (own.reference, own.candidate)}
    for name, side in sides.items():
        # Only some comparisons read the quantized input. Tapping it in all lets them share a
        # session.
        inputs = (step for step in side.layer_graph.steps.values() if step.kind is Kind.INPUT)
        rounded = (Tap(*s.key, p) for s in inputs for p, it in s.outputs.items() if it.scale)
        taps[name].update(rounded if side.model.taps_recompile else ())
    return {name: Want(side.model, taps[name]) for name, side in sides.items()}


def _unmatched(comparison: Comparison) -> Iterator[UnmatchedRow]:
    names = comparison.candidate.name, comparison.reference.name
    for member, reason in comparison.pairing.unmatched:
        yield UnmatchedRow(*names, *member.key, reason)
    for pair, errors in comparison.layers.items():
        if errors.reason:
            yield UnmatchedRow(*names, *pair.members[-1].key, errors.reason)
