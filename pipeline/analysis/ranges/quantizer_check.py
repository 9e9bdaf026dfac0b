"""`check_quantizers`: every quantizer with its parameters, and whether they fit the data."""

from dataclasses import dataclass, replace
from typing import Any

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import line_up
from pipeline.analysis.ranges.fit import Fit, StaticGrid
from pipeline.analysis.ranges.float16.overflow import overflow_findings
from pipeline.analysis.ranges.quantizer_biases import bias_findings
from pipeline.analysis.ranges.quantizer_calibration import was_calibrated
from pipeline.analysis.ranges.quantizer_concats import concat_findings
from pipeline.analysis.ranges.quantizer_faults import Site, find_faults, find_outlier
from pipeline.analysis.ranges.quantizer_fits import (
    ActivationFits,
    common_zero_point,
    float_reference,
    output_cut_at_zero,
    unmeasured_because,
    weight_fits,
    writer_of,
)
from pipeline.analysis.scores.batch_dependence import BatchRow, batch_findings, batch_rows
from pipeline.core.results import Finding, Result, Table
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.layer_graph import Key

_BINS = 64
_MAY_BE_RELU = (
    "what it cuts at zero is taken for a ReLU's work. List the float model first to check"
)


@dataclass
class QuantizerRow:
    model: str
    layer: str
    covers: list[str]
    call: int | None
    part: str
    name: str
    weight: str | None
    dtype: str
    scale: float | None
    zero_point: int | None
    axis: int | None
    quant_min: int | None
    quant_max: int | None
    dynamic: bool
    calibrated: bool
    range_min: float | None = None
    range_max: float | None = None
    min: float | None = None
    max: float | None = None
    range_used: float | None = None
    clipped: float | None = None
    saturated: float | None = None
    clipping_sqnr_db: float | None = None
    peak_channel: int | None = None
    peak_ratio: float | None = None
    scales: list[float] | None = None
    zero_points: list[int] | None = None
    histogram: list[int] | None = None
    histogram_low: float | None = None
    histogram_high: float | None = None
    channel_min: list[float] | None = None
    channel_max: list[float] | None = None
    reason: str | None = None


@checks_options
def check_quantizers(models: Models, data: Any, *, channel_axis: int | None = None) -> Result:
    """List each model's quantizers, and flag those that were never calibrated or do not fit
    `data`, and float16 tensors that overflow. Some checks need the float model, listed first."""
    named, stream = line_up(models, data)
    sites: dict[str, list[Site]] = {}
    batches: list[BatchRow] = []
    findings: list[Finding] = []
    for name, model in named.items():
        reference = float_reference(name, named)
        own = sites[name] = _sites(name, model, reference, stream, channel_axis)
        findings += [*bias_findings(own, reference), *find_faults(own)]
        findings += concat_findings(name, model, reference, stream) if own else ()
        findings += overflow_findings(name, model, stream)
        if dynamic := [site.quantizer for site in own if site.quantizer.dynamic]:
            measured = batch_rows(name, model, reference or model.qat_weights(), stream)
            batches += measured
            findings += batch_findings(measured, dynamic[0])
    counts = {name: len({site.quantizer.name for site in own}) for name, own in sites.items()}
    rows = Table(QuantizerRow, (_row(site) for own in sites.values() for site in own))
    return Result(
        kind="check_quantizers",
        summary={"samples": stream.samples, "quantizers": counts},
        tables={"quantizers": rows, **({"batches": Table(BatchRow, batches)} if batches else {})},
        findings=findings,
    )


def _sites(
    name: str, model: Model, reference: Model | None, data: Data, channel_axis: int | None
) -> list[Site]:
    first = data.first()
    quantizers = model.quantizers(first)
    if not quantizers:
        return []
    layer_graph = model.layer_graph(first)
    activations = ActivationFits(model, layer_graph, quantizers, channel_axis, _BINS, reference)
    # Another batch may take a branch that the first one does not.
    idle = {q.name for q in quantizers if q.call is None and not q.calibrated}
    for batch in data.tracked("checking quantizers"):
        activations.add(batch)
        if idle:
            idle -= {q.name for q in model.quantizers(batch) if q.call is not None}
    fits = activations.fits | weight_fits(model, layer_graph, quantizers, _BINS)
    sites = []
    for q in quantizers:
        step, fit = layer_graph.steps.get(Key(q.layer, q.call or 0)), fits.get(q)
        writer = writer_of(q, layer_graph)
        outlier = find_outlier(q, fit, writer)
        calibrated = was_calibrated(q, writer, layer_graph, fits)
        if q.call is None and not q.calibrated and q.name not in idle:
            q = replace(q, call=0)
        q = replace(q, calibrated=calibrated)
        unsure = (
            not reference
            and model.form == "onnx"
            and output_cut_at_zero(q, layer_graph) is not None
        )
        sites.append(Site(name, model.provenance, q, step, fit, outlier, writer, unsure))
    return sites


def _row(site: Site) -> QuantizerRow:
    q, fit = site.quantizer, site.fit
    row = QuantizerRow(
        model=site.model,
        layer=q.layer,
        covers=[member.layer for member in site.step.members] if site.step else [q.layer],
        call=q.call,
        part="bias" if q.part == "weights" and q.dtype == "int32" else q.part,
        name=q.name,
        weight=q.weight,
        dtype=q.dtype,
        scale=None if q.scale is None else float(q.scale.max()),
        zero_point=common_zero_point(q),
        axis=q.axis,
        quant_min=q.low,
        quant_max=q.high,
        dynamic=q.dynamic,
        calibrated=q.calibrated,
        reason=_MAY_BE_RELU if site.may_be_relu else unmeasured_because(q, fit),
    )
    if qparams := StaticGrid.of(q):
        row.range_min, row.range_max = qparams.span
        if qparams.axis is not None:
            row.scales, row.zero_points = qparams.scale.tolist(), qparams.zero_point.long().tolist()
    if fit and fit.count:
        row.min, row.max = float(fit.min.min()), float(fit.max.max())
        row.range_used, row.clipping_sqnr_db = fit.range_used, fit.clipping_sqnr_db
        row.clipped, row.saturated = fit.clipped, fit.saturated
    if fit and fit.count and row.part != "bias":
        _add_distribution(row, fit)
    if site.outlier:
        row.peak_channel, row.peak_ratio = site.outlier.channel, site.outlier.ratio
    return row


def _add_distribution(row: QuantizerRow, fit: Fit) -> None:
    if fit.histogram:
        row.histogram, row.histogram_low, row.histogram_high = fit.histogram.figures()
    if len(fit.min) > 1:  # to four digits, since a transformer has thousands in each tensor
        row.channel_min, row.channel_max = (
            [float(f"{value:.4g}") for value in end.tolist()] for end in fit.channel_ranges()
        )
