"""What a dynamically quantized model loses because the samples of a batch share one range."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.analysis.comparison.sample_errors import SampleErrors
from pipeline.analysis.passes import Pass, Passes, Runs
from pipeline.core.errors import InputError
from pipeline.core.results import Finding
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import decibels
from pipeline.models.base import Model
from pipeline.models.quant_params import Quantizer

_LEAST_LOSS_DB = 6.0  # one bit
_GOOD_DB, _GOOD_SAMPLE_DB = 30.0, 20.0
_POOR_SHARE = 0.1


@dataclass
class BatchRow:
    """An output's SQNR in the data's batches, and with each sample alone."""

    model: str
    output: str | None = None
    batch_size: int | None = None
    sqnr_db: float | None = None
    alone_sqnr_db: float | None = None
    poor_sample_sqnr_db: float | None = None
    alone_poor_sample_sqnr_db: float | None = None
    reason: str | None = None


def batch_rows(
    name: str, model: Model, reference: Model | None, data: Data
) -> Passes[list[BatchRow]]:
    size = max(map(len, data.batches))
    if reference is None or size == 1:
        reason = "the batches hold one sample each" if reference else "no float model is listed"
        return [BatchRow(name, reason=reason)]
    together: dict[str, SampleErrors] = defaultdict(SampleErrors)
    alone: dict[str, SampleErrors] = defaultdict(SampleErrors)
    refusals: list[BatchRow] = []

    def visit(runs: Runs) -> None:
        if refusals:
            return
        expected, found, zeroed = runs.outputs(reference), runs.outputs(model), runs.padding.zeroed
        try:
            singles = [model.run(_sample(runs.batch, row)) for row in range(len(runs.batch))]
        except InputError:
            refusals.append(BatchRow(name, reason="the model does not run on one sample"))
            return
        for path, true in expected.items():
            parts = [single[path] for single in singles if path in single]
            joined = _joined(parts, true) if len(parts) == len(singles) and path in found else None
            if joined is not None and true.is_floating_point():
                together[path].add(runs.indices, [(zeroed(true), zeroed(found[path]))])
                alone[path].add(runs.indices, [(zeroed(true), zeroed(joined))])

    yield Pass(data, "running samples alone", visit)
    rows = []
    for path in (path for path in together if together[path].energies):
        (pooled, poor), (pooled_alone, poor_alone) = _figures(together[path]), _figures(alone[path])
        rows.append(BatchRow(name, path, size, pooled, pooled_alone, poor, poor_alone))
    return refusals or rows or [BatchRow(name, reason="no float output has a batch axis")]


def batch_findings(rows: Sequence[BatchRow], site: Quantizer) -> Iterator[Finding]:
    """At most one finding for the model, placed at `site`, its first dynamic quantizer."""
    for row in rows:
        output = f"the output {row.output}".strip()
        if _is_loss(row.sqnr_db, row.alone_sqnr_db, _GOOD_DB):
            subject, figures = output, (row.sqnr_db, row.alone_sqnr_db)
        elif _is_loss(row.poor_sample_sqnr_db, row.alone_poor_sample_sqnr_db, _GOOD_SAMPLE_DB):
            subject = f"for the worst tenth of the samples, {output}"
            figures = row.poor_sample_sqnr_db, row.alone_poor_sample_sqnr_db
        else:
            continue
        yield Finding(
            code="batch_dependent",
            severity="warning",
            model=row.model,
            layer=site.layer,
            message=f"{subject} has an SQNR of {figures[0]:.1f} dB at batch size "
            f"{row.batch_size}, and {figures[1]:.1f} dB at batch size 1. Dynamic quantization "
            "takes one range for the whole batch, so a sample with large values costs the others "
            "their precision",
            advice="Run one sample at a time, and measure that with `data.batch_size=1`. Or bring "
            "the samples to one scale, or quantize only the weights.",
        )
        return


def _is_loss(together: float | None, alone: float | None, good: float) -> bool:
    if together is None or alone is None:
        return False
    return together < good and alone - together >= _LEAST_LOSS_DB


def _sample(batch: Batch, row: int) -> Batch:
    return Batch(tuple(tensor[row : row + 1] for tensor in batch.inputs), batch.names)


def _joined(parts: list[Tensor], like: Tensor) -> Tensor | None:
    """Stacks the outputs of single samples. None if the output's first axis is not the batch."""
    if like.shape[:1] != (len(parts),) or any(part.numel() != like[0].numel() for part in parts):
        return None
    return torch.stack([part.reshape(like.shape[1:]) for part in parts])


def _figures(errors: SampleErrors) -> tuple[float | None, float | None]:
    """The pooled SQNR, and the one that a tenth of the samples stay under."""
    signal, error = torch.tensor(list(errors.energies.values()), dtype=torch.float64).T
    if not signal.any():
        return None, None
    noise = (error / signal)[signal > 0].sort(descending=True).values
    poor = noise[int(_POOR_SHARE * len(noise))]
    return decibels(float(error.sum() / signal.sum())), decibels(float(poor))
