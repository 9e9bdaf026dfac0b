"""`check_quantizers`: every quantizer with its parameters, and whether they fit the data."""

from __future__ import annotations

from typing import Any

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import line_up
from pipeline.analysis.on_purpose import FADED_DB, UNHARMED_DB, output_db
from pipeline.analysis.passes import Pass, Passes, Runs, Want, together
from pipeline.analysis.ranges.batch_dependence import BatchRow, batch_findings, batch_rows
from pipeline.analysis.ranges.fit import static
from pipeline.analysis.ranges.float16.overflow import overflow_findings
from pipeline.analysis.ranges.options import CheckQuantizersOptions
from pipeline.analysis.ranges.quantizer_biases import bias_findings
from pipeline.analysis.ranges.quantizer_calibration import was_calibrated
from pipeline.analysis.ranges.quantizer_concats import concat_findings
from pipeline.analysis.ranges.quantizer_faults import CHOSEN, Site, find_faults
from pipeline.analysis.ranges.quantizer_fits import Fits, float_reference, parameters
from pipeline.core.results import Finding, Result, Row, Table
from pipeline.data.batch import Data
from pipeline.models.base import Model

_BINS = 64
_MAY_BE_RELU = (
    "negative values are assumed to be removed by a ReLU. List the float model first to check that"
)
_COLUMNS = """model layer covers call part name weight dtype scale zero_point axis quant_min
    quant_max dynamic calibrated range_min range_max min max range_used clipped saturated
    clipping_sqnr_db peak_channel peak_ratio scales zero_points histogram histogram_low
    histogram_high channel_min channel_max reason""".split()  # noqa: SIM905


@analysis(CheckQuantizersOptions)
def check_quantizers(models: Models, data: Any, options: CheckQuantizersOptions) -> Passes[Result]:
    """List each model's quantizers, and flag those that were never calibrated or do not fit `data`.

    It also finds float16 tensors that overflow. Some checks need the float model, listed first. Use
    held-out data. A fault in a channel that the data never activates cannot be seen.
    """
    named, stream = line_up(models, data)
    checked = yield from together(
        _check(name, model, float_reference(name, named), stream, options.channel_axis)
        for name, model in named.items()
    )
    sites, batches, findings = zip(*checked, strict=True)
    counts = (len({site.quantizer.name for site in own}) for own in sites)
    rows = [dict.fromkeys(_COLUMNS) | _row(site) for own in sites for site in own]
    by_batch = Table(BatchRow, (row for own in batches for row in own))
    return Result(
        kind="check_quantizers",
        summary={"samples": stream.samples, "quantizers": dict(zip(named, counts, strict=True))},
        tables={"quantizers": rows, **({"batches": by_batch} if by_batch else {})},
        findings=[finding for own in findings for finding in own],
        columns={} if rows else {"quantizers": _COLUMNS},
    )


def _check(
    name: str, model: Model, reference: Model | None, data: Data, channel_axis: int | None
) -> Passes[tuple[list[Site], list[BatchRow], list[Finding]]]:
    first = data.first()
    if not (quantizers := model.quantizers(first)):
        return [], [], list(overflow_findings(name, model, data))
    layer_graph = model.layer_graph(first)
    fits = Fits(model, layer_graph, quantizers, channel_axis, reference, _BINS)
    want = Want(model, before_rounding=True)
    # Another batch may take a branch that the first one does not.
    idle = {q.name for q in quantizers if q.call is None and not q.calibrated}

    def visit(runs: Runs) -> None:
        fits.add(runs, runs.trace(want).before_rounding if fits.by_name else {})
        if idle:
            idle.difference_update(
                q.name for q in model.quantizers(runs.batch) if q.call is not None
            )

    def fitting() -> Passes[list[Any]]:
        yield Pass(data, "checking quantizers", visit, [want] if fits.by_name else [])
        return []

    by_rows = model.support.dynamic_linears  # with a range for each row, samples do not interact
    dynamic = next((q for q in quantizers if q.dynamic and not by_rows), None)
    parts: list[Passes[list[Any]]] = [fitting(), concat_findings(name, model, reference, data)]
    parts += [batch_rows(name, model, reference or model.qat_weights(), data)] if dynamic else []
    _, of_concats, *batches = yield from together(parts)
    sites, wide = [], model.support.runs(activations={"bits": 16})
    for q in quantizers:
        call = 0 if q.call is None and not q.calibrated and q.name not in idle else q.call
        unsure = not reference and model.may_lack_relus and fits.output_cut_at_zero(q) is not None
        reason = _MAY_BE_RELU if unsure else fits.unmeasured_because(q)
        calibrated = was_calibrated(q, layer_graph, fits)
        place = fits.step_of(q), fits.writer_of(q), call
        sites.append(Site(name, model.provenance, q, fits.get(q), *place, calibrated, reason, wide))
    findings = [*bias_findings(sites, reference), *find_faults(sites), *of_concats]
    source = reference or model.qat_weights()
    if source and any(finding.cause == CHOSEN for finding in findings):
        db = yield from output_db(model, source, data)
        if db is not None and not FADED_DB <= db < UNHARMED_DB:
            judged = {"severity": "warning" if db < FADED_DB else "info"}
            findings = [f.model_copy(update=judged) if f.cause == CHOSEN else f for f in findings]
    findings += overflow_findings(name, model, data)
    findings += batch_findings(batches[0], dynamic) if dynamic else ()
    return sites, batches[0] if dynamic else [], findings


def _row(site: Site) -> Row:
    q, fit = site.quantizer, site.fit
    is_bias = q.part == "weights" and q.dtype == "int32"
    row: Row = {key: getattr(q, key) for key in ("layer", "name", "weight", "dtype", "axis")}
    row |= {key: getattr(site, key) for key in ("model", "covers", "call", "calibrated", "reason")}
    row |= parameters(q) | {"quant_min": q.low, "quant_max": q.high, "dynamic": q.dynamic}
    row["part"] = "bias" if is_bias else q.part
    if qparams := static(q):
        row["range_min"], row["range_max"] = qparams.span
        if qparams.axis is not None:
            row["scales"], row["zero_points"] = qparams.scale, qparams.zero_point
    if site.outlier:
        row["peak_channel"], row["peak_ratio"] = site.outlier.channel, site.outlier.ratio
    if not (fit and fit.count):
        return row
    row["min"], row["max"] = fit.span
    row |= {k: getattr(fit, k) for k in ("range_used", "clipping_sqnr_db", "clipped", "saturated")}
    if fit.histogram and not is_bias:
        row |= fit.histogram.figures()
    if len(fit.min) > 1 and not is_bias:  # to four digits: a transformer has thousands in a tensor
        row["channel_min"], row["channel_max"] = (
            [float(f"{value:.4g}") for value in end] for end in fit.channel_ranges().tolist()
        )
    return row
