"""`sensitivity`: the layers by their effect on the output, and advice on the worst."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from pipeline import plugins
from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.kernels.saturation import check_saturation, saturated_layers
from pipeline.analysis.lineup import line_up
from pipeline.analysis.metric_options import require_exact_for
from pipeline.analysis.metrics import ErrorSums, OutputMetric, decibels, shaped_like
from pipeline.analysis.overlap import overlap_findings
from pipeline.analysis.padding import Padding
from pipeline.analysis.sample_errors import SampleErrors, SampleRow
from pipeline.analysis.sensitivity.causes import diagnose
from pipeline.analysis.sensitivity.findings import (
    NO_GAIN_DB,
    AdviceRow,
    blame_findings,
    caveats,
)
from pipeline.analysis.sensitivity.ranking import Entry, Part, Ranking
from pipeline.analysis.sensitivity.rehearsal import Rehearsal
from pipeline.analysis.sensitivity.remedies import Pharmacy
from pipeline.analysis.sensitivity.subject import SAME_MODEL_NOISE, Subject
from pipeline.data.batch import Batch, Data
from pipeline.data.loading import as_data
from pipeline.data.splits import fixed_share
from pipeline.errors import InputError
from pipeline.models.circuit.passes import Pass
from pipeline.results import Result, Table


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
    take their ranges from the `calibration` data, or else from `data`.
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
    summaries, findings = {}, []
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
        findings += [*blame_findings(own, samples is not None), *caveats(subject)]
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
        self.against_reference, self.against_unrounded = ErrorSums(), ErrorSums()

    def add(self, indices: Sequence[int], batch: Batch, unrounded: Mapping[str, Tensor]) -> None:
        subject, circuit = self._subject, self._subject.circuit
        # The circuit gives what a simulated model does, without rounding its weights anew.
        is_simulated = subject.model.simulated
        found = (
            Pass(circuit, batch, circuit.quantized).outputs
            if is_simulated
            else subject.model.run(batch)
        )
        is_same = subject.unrounded.count and subject.unrounded.noise <= SAME_MODEL_NOISE / 1e3
        expected = unrounded if is_same else subject.reference.run(batch)
        padding = Padding(batch)
        pairs = [
            (padding.zeroed(expected[p]), padding.zeroed(shaped_like(found[p], expected[p])))
            for p in subject.paths
            if p in expected
        ]
        pairs = [pair for pair in pairs if pair[0].shape == pair[1].shape]
        self.samples.add(indices, pairs)
        for pair in pairs:
            self.against_reference.add(*pair)
        for path in (p for p in subject.paths if unrounded[p].shape == found[p].shape):
            self.against_unrounded.add(*map(padding.dropped, (unrounded[path], found[path])))


def _layer_rows(subject: Subject, ranking: Ranking) -> list[LayerRow]:
    total = sum(entry.noise or 0 for entry in ranking.worst_layers(len(subject.layers)).values())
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
                error_share=(entry.noise or 0) / total
                if is_known and 0 < total < math.inf
                else None,
                mismatches=effect.sums.mismatches if effect else None,
                metric=effect.metric if effect else None,
                reason=None if is_known else "its weights from before rounding are not at hand",
            )
        )
    return rows


def _sqnr_db(entry: Entry) -> float | None:
    if entry.effect:
        return entry.effect.sums.sqnr_db
    return None if entry.estimate is None else decibels(entry.estimate)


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
    if calibration and subject.recipe:
        calibration = fixed_share(calibration, subject.recipe.calibration_share)
    rehearsal = Rehearsal(subject, calibration or subject.data)
    diagnoses = diagnose(subject, ranking, worst, rehearsal.tensors)
    pharmacy = Pharmacy(subject, rehearsal, calibration is not None, whole.against_unrounded.noise)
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
        )
        if remedy is None or not remedy.gain_db >= NO_GAIN_DB:
            row.reason = "no override that was tried for this layer alone gained 0.1 dB"
        else:
            row.override = remedy.override.model_dump(exclude_unset=True)
            row.override_text, row.speed_cost = remedy.override.to_text(), remedy.speed_cost
            if subject.has_float_outputs:
                row.gain_db, row.sqnr_after_db = remedy.gain_db, decibels(remedy.noise_after)
            else:
                row.changed_before, row.changed_after = remedy.noise_before, remedy.noise_after
        rows.append(row)
    return rows
