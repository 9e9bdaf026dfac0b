"""`sensitivity`: the layers by their effect on the output, and advice on the worst."""

import math
from collections.abc import Iterator
from typing import Any

from pipeline.analysis.comparison.sample_errors import ModelErrors, SampleRow
from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.kernels.saturation import (
    check_saturation,
    input_rounding_findings,
    saturated_layers,
)
from pipeline.analysis.lineup import line_up
from pipeline.analysis.passes import Passes, together
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.analysis.sensitivity.advice import (
    AdviceRow,
    advice_rows,
    caveats,
    is_alarming,
    layer_findings,
)
from pipeline.analysis.sensitivity.options import SensitivityOptions
from pipeline.analysis.sensitivity.ranking import Ranking
from pipeline.analysis.sensitivity.sampling import representatives
from pipeline.analysis.sensitivity.subject import Subject
from pipeline.analysis.sensitivity.weight_advice import WeightAdvice
from pipeline.analysis.sensitivity.weight_ranking import (
    WeightRanking,
    differs_in_weights,
    float_sim,
)
from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.core.measurements import measured
from pipeline.core.results import Finding, Result, Row, Table
from pipeline.models.cut.pairing import prepared_like
from pipeline.profiling.memory.heap import release_memory
from pipeline.quantize.costs import macs_for_each_value, shapes_of
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence
from pipeline.tasks.options import own_metrics

# `max_samples: auto` takes as many samples as cost this many MACs, and at least this many samples.
_AUTO_MACS, _AUTO_SAMPLES = 3e10, 16
_SAMPLING_DB = 3.0  # how far another choice of samples may move a layer's figure


@analysis(SensitivityOptions)
def sensitivity(models: Models, data: Any, options: SensitivityOptions) -> Passes[Result]:
    """Rank the layers of each quantized model by the output's SQNR with only that layer quantized.

    Every layer is estimated from `probes` backward passes. The `top` worst are then measured, and
    get a cause and a remedy. `method="exact"` measures every layer, and can rank by
    `metric(outputs, targets)`. Remedies are fitted to the `calibration` data or, without any, to
    each half of `data` and scored on the other half.

    A quantizer counts for the layer that writes its tensor or, if that layer is float, for each
    layer that reads it. Layers that no gradient reaches are measured, as are all layers of a model
    with integer outputs. ReLUs and clips that another tool merged into its ranges are restored.

    A language model with quantized weights is ranked by KL, with a row for each linear layer and
    embedding. It may be a `MatMulNBits` file, a module with torchao's tensors, or a float model
    whose weights were rounded.
    """
    named, stream = line_up(models, data, at_least=2)
    (reference_name, reference), *candidates = named.items()
    if reference.provenance.precision != "float":
        raise InputError(f"the first model must be the float one, and {reference_name} is not")
    calibration = prepared_like(options.calibration, stream, reference)
    metric = own_metrics([options.metric])[0] if options.metric else None
    stated = metric.higher_is_better if metric else None
    sign = 1 if (options.higher_is_better if stated is None else stated) else -1
    task = choose_task(options.task, Evidence.for_layers(reference, stream, options.output))
    by_weights = {
        name: model
        for name, model in candidates
        if not metric and differs_in_weights(model, stream.first(), task)
    }
    candidates = [(name, model) for name, model in candidates if name not in by_weights]
    errors = {name: ModelErrors(reference, model, task) for name, model in candidates}
    if options.worst_samples or options.advise or options.max_samples:
        yield from together(own.passes(stream) for own in errors.values())

    layers: list[Row] = []
    advice: list[AdviceRow] = []
    worst: list[SampleRow] = []
    findings: list[Finding] = []
    summaries = {}
    sim = float_sim(reference, stream, task) if by_weights else None
    for name, model in by_weights.items():
        assert sim is not None
        weights = WeightRanking(sim, task, name, model, stream, options)
        adviser, top = WeightAdvice(weights, reference_name), options.top * options.advise
        layers += adviser.rows()
        advice += adviser.advice(top)
        findings += adviser.findings(top)
        summaries[name] = {
            "method": "exact" if weights.why_exact else options.method,
            "reason": weights.why_exact,
            "outputs": task.counted,
            **adviser.summary(),
            "layer_samples": weights.data.samples,
        }
        del weights, adviser
    if by_weights:  # free its weights before other analyses run
        del sim
        release_memory()
    for name, model in candidates:
        for count in (None if metric else options.max_samples, None):
            names = reference_name, name
            subject = Subject(names, reference, model, stream, task)
            meter, affordable = subject.meter, _affordable_samples(subject)
            if count:
                _limit_samples(subject, errors[name], affordable if count == "auto" else count)
            kernels = check_saturation(name, model, meter.data)
            ranking = Ranking(subject, saturated_layers(kernels))
            if options.method == "estimate":
                ranking.estimate(options.probes)
            ranking.confirm(options.top, metric, with_parts=stream.samples < affordable)
            own = advice_rows(subject, ranking, options.top, calibration) if options.advise else []
            # A subset must not decide a warning, so near one the ranking is repeated on all
            # samples.
            is_guess = count == "auto" and meter.data.samples < stream.samples
            if not (is_guess and any(is_alarming(subject, row, _SAMPLING_DB) for row in own)):
                break
        findings += input_rounding_findings(kernels)
        rows = list(_layer_rows(subject, ranking))
        layers += sorted(rows, key=lambda row: _by_metric(row, sign)) if metric else rows
        scores = (entry.effect.metric for entry, _ in ranking.rows() if entry.effect)
        worst += errors[name].samples.rows(name, reference_name, stream, options.worst_samples)
        advice += own
        findings += [*layer_findings(subject, own, calibration is not None), *caveats(subject)]
        summaries[name] = {
            "method": "exact" if ranking.why_exact else options.method,
            "reason": ranking.why_exact,
            "outputs": meter.paths,
            "sqnr_db": errors[name].pooled.sqnr_db,
            "unquantized_metric": next((it.reference_value for it in scores if it), None),
            "layer_samples": meter.data.samples,
        }
    in_db = [row for row in layers if "kl" not in row]
    of_all = [row for row in in_db if row["samples"] == stream.samples]
    of_some = [row for row in in_db if row["samples"] < stream.samples]
    return Result(
        kind="sensitivity",
        summary={
            "samples": stream.samples,
            "reference": reference_name,
            "task": task.name,
            "metric": options.metric and plugins.name_of(options.metric),
            "models": summaries,
        },
        tables={
            "layers": layers,
            "advice": Table(AdviceRow, advice),
            "samples": Table(SampleRow, worst),
        },
        findings=findings + overlap_findings(named, stream),
        measurements=measured(of_all, "sensitivity_db")
        + measured(of_some, "sensitivity_db", estimated=True, tolerance=_SAMPLING_DB)
        + measured((row for row in layers if "kl" in row), "sensitivity_kl"),
    )


def _affordable_samples(subject: Subject) -> int:
    sim, shapes = subject.sim, shapes_of(subject.sim, subject.data.first().resized(1))
    layers = (op for op in sim.ops if op.operands)
    macs = sum(macs_for_each_value(sim, op) * math.prod(shapes[op.writes[0]]) for op in layers)
    return max(int(_AUTO_MACS * (sim.fixed_batch_size or 1) / max(macs, 1)), _AUTO_SAMPLES)


def _limit_samples(subject: Subject, errors: ModelErrors, count: int) -> None:
    """Restricts the run to a weighted subset. That needs float outputs with a batch axis."""
    energies = errors.samples.energies
    can_weigh = subject.has_float_outputs and subject.has_sample_axis
    if can_weigh and count < len(energies) == subject.data.samples:
        subject.meter.use_only(representatives(energies, count), errors.balance)


def _layer_rows(subject: Subject, ranking: Ranking) -> Iterator[Row]:
    whole = ranking.worst()
    total, pooled = sum(e.noise or 0 for e in whole), sum(e.pooled_noise or 0 for e in whole)
    positions = {layer: at for at, layer in enumerate(subject.layers.values())}
    for entry, part in ranking.rows():
        effect, is_known = entry.effect, entry.noise is not None
        yield {
            "model": subject.name,
            "reference": subject.reference_name,
            **subject.names(entry.layer),
            "position": positions[entry.layer],
            "part": part,
            "sqnr_db": entry.sqnr_db,
            "exact": effect is not None,
            "state": effect.pooled.state if effect else "ok" if is_known else "not_measured",
            "error_share": _share(entry.pooled_noise, pooled),
            "mismatches": effect and effect.pooled.mismatches,
            "metric": effect and effect.metric and effect.metric.value,
            "reason": None if is_known else "its float weights are not available",
            "balanced_sqnr_db": entry.balanced_sqnr_db,
            "balanced_share": _share(entry.noise, total),
            "ruined": entry.ruined,
            "samples": subject.meter.data.samples,
        }


def _share(noise: float | None, total: float) -> float | None:
    return noise / total if noise is not None and 0 < total < math.inf else None


def _by_metric(row: Row, sign: int) -> float:
    """The sort key. Rows with an undefined metric come first, and unmeasured rows last."""
    if row["metric"] is None:
        return -math.inf if row["exact"] else math.inf
    return sign * row["metric"]
