"""`sensitivity`: the layers by their effect on the output, and advice on the worst."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from pipeline.analysis.comparison.sample_errors import SampleErrors, SampleRow
from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.kernels.saturation import check_saturation, saturated_layers
from pipeline.analysis.lineup import line_up
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.analysis.sensitivity.causes import diagnose
from pipeline.analysis.sensitivity.findings import (
    NO_GAIN_DB,
    AdviceRow,
    blame_findings,
    caveats,
)
from pipeline.analysis.sensitivity.measuring import Baseline, Effect
from pipeline.analysis.sensitivity.ranking import Entry, Part, Ranking
from pipeline.analysis.sensitivity.remedies import Pharmacy, Remedy
from pipeline.analysis.sensitivity.subject import SAME_MODEL_NOISE, Subject
from pipeline.analysis.sensitivity.variants import rounded_tensors
from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Result, Table
from pipeline.data.batch import Batch, Data
from pipeline.data.loading import as_data
from pipeline.metrics.balance import weighted
from pipeline.metrics.error_sums import ErrorSums, OutputMetric, decibels, shaped_like
from pipeline.metrics.options import require_exact_for
from pipeline.quantize.simulator.runs import Run


@dataclass
class LayerRow:
    model: str
    reference: str
    layer: str
    covers: list[str]
    call: int
    type: str
    part: Part
    sqnr_db: float | None
    exact: bool
    state: str
    error_share: float | None
    mismatches: int | None
    metric: float | None
    reason: str | None
    balanced_sqnr_db: float | None
    balanced_share: float | None
    ruined: str | None


@checks_options
def sensitivity(
    models: Models,
    data: Any,
    *,
    method: Literal["estimate", "exact"] = "estimate",
    top: PositiveInt = 5,
    probes: PositiveInt = 2,
    metric: plugins.Reference | None = None,
    higher_is_better: bool = True,
    output: str | None = None,
    advise: bool = True,
    calibration: Any = None,
    worst_samples: NonNegativeInt = 10,
) -> Result:
    """Rank the layers of each quantized model by the output's SQNR with only that layer quantized.

    All are estimated from `probes` backward passes, and the `top` worst are measured and get
    advice. `method="exact"` measures all, and can rank by `metric(outputs, targets)`. Remedies
    take their ranges from the `calibration` data, or else from the other half of `data`.
    """
    require_exact_for(metric, method)
    named, stream = line_up(models, data, at_least=2)
    (reference_name, reference), *candidates = named.items()
    if reference.provenance.precision != "float":
        raise InputError(f"the first model must be the float one, and {reference_name} is not")
    samples = None if calibration is None else as_data(calibration, reference)
    own_metric = (
        OutputMetric(plugins.name_of(metric), plugins.as_callable(metric)) if metric else None
    )
    layers: list[LayerRow] = []
    advice: list[AdviceRow] = []
    worst: list[SampleRow] = []
    findings: list[Finding] = []
    summaries = {}
    for name, model in candidates:
        subject = Subject((reference_name, name), reference, model, stream, output)
        ranking = Ranking(subject, saturated_layers(check_saturation(name, model, stream)))
        if method == "estimate":
            ranking.estimate(probes)
        whole = _WholeModel(subject)
        ranking.confirm(top, own_metric, whole.add if worst_samples or advise else None)
        layers += _by_metric(_layer_rows(subject, ranking), higher_is_better)
        worst += whole.samples.rows(name, reference_name, stream, worst_samples)
        own = _advice(subject, ranking, top, samples, whole) if advise else []
        advice += own
        findings += blame_findings(own, samples is not None, subject.recipe is not None)
        findings += caveats(subject)
        summaries[name] = {
            "method": "exact" if method == "exact" or ranking.why_exact else "estimate",
            "reason": ranking.why_exact,
            "outputs": subject.paths,
            "sqnr_db": whole.against_reference.sqnr_db,
            "unquantized_metric": ranking.unchanged and ranking.unchanged.metric,
        }
    return Result(
        kind="sensitivity",
        summary={
            "samples": stream.samples,
            "reference": reference_name,
            "metric": own_metric and own_metric.name,
            "models": summaries,
        },
        tables={
            "layers": Table(LayerRow, layers),
            "advice": Table(AdviceRow, advice),
            "samples": Table(SampleRow, worst),
        },
        findings=findings + overlap_findings(named, stream),
    )


class _WholeModel:
    """The error of the model as it runs, gathered while the first rows are measured."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.samples = SampleErrors()
        self.against_reference, self.against_unrounded = ErrorSums(), Effect(subject.balance)

    def add(self, batch: Batch, baseline: Baseline) -> None:
        unrounded, padding = baseline.outputs, baseline.padding
        subject, sim = self._subject, self._subject.sim
        # The circuit gives what a simulated model does, without rounding its weights anew.
        is_simulated = subject.model.simulated
        found = Run(sim, batch, sim.quantized).outputs if is_simulated else subject.model.run(batch)
        is_same = subject.unrounded.count and subject.unrounded.noise <= SAME_MODEL_NOISE / 1e3
        expected = unrounded if is_same else subject.reference.run(batch)
        pairs = {
            p: (padding.zeroed(expected[p]), padding.zeroed(shaped_like(found[p], expected[p])))
            for p in subject.paths
            if p in expected
        }
        pairs = {path: pair for path, pair in pairs.items() if pair[0].shape == pair[1].shape}
        weights = baseline.weights
        balanced = (
            (weighted(one, weights[p]), weighted(other, weights[p]))
            if p in weights
            else (one, other)
            for p, (one, other) in pairs.items()
        )
        self.samples.add(baseline.indices, balanced)
        for pair in pairs.values():
            self.against_reference.add(*pair)
        for path in (p for p in subject.paths if unrounded[p].shape == found[p].shape):
            self.against_unrounded.add(baseline, path, found[path])


def _layer_rows(subject: Subject, ranking: Ranking) -> list[LayerRow]:
    whole = ranking.worst_layers(len(subject.layers)).values()
    total, pooled = sum(e.noise or 0 for e in whole), sum(e.pooled_noise or 0 for e in whole)
    rows = []
    for entry, part in ranking.rows():
        members, effect = subject.in_float_names(entry.layer), entry.effect
        is_known = entry.noise is not None
        rows.append(
            LayerRow(
                subject.name,
                subject.reference_name,
                members[-1].layer,
                [member.layer for member in members],
                members[-1].call,
                "+".join(member.type for member in members),
                part,
                sqnr_db=_sqnr_db(entry),
                exact=effect is not None,
                state=effect.sums.state if effect else "ok" if is_known else "not_measured",
                error_share=_share(entry.pooled_noise, pooled),
                mismatches=effect.sums.mismatches if effect else None,
                metric=effect.metric if effect else None,
                reason=None if is_known else "its weights from before rounding are not at hand",
                balanced_sqnr_db=_balanced_sqnr_db(entry),
                balanced_share=_share(entry.noise, total),
                ruined=entry.ruined,
            )
        )
    return rows


def _sqnr_db(entry: Entry) -> float | None:
    if entry.effect:
        return entry.effect.sums.sqnr_db
    return None if entry.pooled_estimate is None else decibels(entry.pooled_estimate)


def _balanced_sqnr_db(entry: Entry) -> float | None:
    if entry.effect:
        return entry.effect.balanced.sqnr_db
    return None if entry.estimate is None else decibels(entry.estimate)


def _share(noise: float | None, total: float) -> float | None:
    return noise / total if noise is not None and 0 < total < math.inf else None


def _by_metric(rows: list[LayerRow], higher_is_better: bool) -> list[LayerRow]:
    """Ties, and rows without a metric, keep their order."""

    def place(row: LayerRow) -> float:
        if row.metric is None or math.isnan(row.metric):
            return math.inf if row.metric is None else -math.inf
        return row.metric if higher_is_better else -row.metric

    return sorted(rows, key=place)


def _advice(
    subject: Subject, ranking: Ranking, top: int, calibration: Data | None, whole: _WholeModel
) -> list[AdviceRow]:
    worst = {layer: entry for layer, entry in ranking.worst_layers(top).items() if entry.noise}
    diagnoses = diagnose(subject, ranking, worst, rounded_tensors(subject.sim))
    pharmacy = Pharmacy(subject, calibration, whole.against_unrounded)
    own_noise = {layer: entry.noise or 0 for layer, entry in worst.items()}
    remedies = pharmacy.prescribe(diagnoses, own_noise)
    rows = []
    for layer, entry in worst.items():
        found, remedy = diagnoses[layer], remedies.get(layer)
        members = subject.in_float_names(layer)
        row = AdviceRow(
            subject.name,
            members[-1].layer,
            [member.layer for member in members],
            members[-1].call,
            _sqnr_db(entry),
            found.cause,
            found.evidence,
            changed=None if subject.has_float_outputs else entry.noise,
            ruined=entry.ruined,
            balanced_sqnr_db=_balanced_sqnr_db(entry),
        )
        if remedy is None or not remedy.gain_db >= NO_GAIN_DB:
            row.reason = "no override that was tried for this layer alone gained 0.1 dB"
        else:
            _write_remedy(row, remedy, subject.has_float_outputs)
        rows.append(row)
    return rows


def _write_remedy(row: AdviceRow, remedy: Remedy, has_float_outputs: bool) -> None:
    option, before, after = remedy.option, remedy.before, remedy.after
    row.remedy, row.speed_cost = option.action, option.speed_cost
    if option.override:
        row.override = option.override.model_dump(exclude_unset=True)
        row.override_text = option.override.to_text()
    if has_float_outputs:
        row.gain_db, row.sqnr_after_db = remedy.pooled_gain_db, decibels(after.sums.noise)
        row.balanced_gain_db, row.balanced_after_db = remedy.gain_db, decibels(after.balanced.noise)
    else:
        row.changed_before, row.changed_after = before.sums.noise, after.sums.noise
