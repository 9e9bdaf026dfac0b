"""The findings about kernels that overflow on some processors, or that quantize their input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pipeline.analysis.kernels.fallback import listed
from pipeline.core.results import Finding
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.report.formats import cell, counted
from pipeline.runtimes.readings import SAFE_WEIGHT, InexactKernel, renamed

_HARMLESS_DB = 35.0  # inputs without outliers keep over 40 dB
_HARMLESS_AT_4_BITS_DB = 25.0  # 4-bit weights alone leave about 20 dB
_CAUSE = "x86 processors without VNNI add pairs of uint8 × int8 products in 16 bits"
REMEDY = (
    "Use a narrower weight range, which costs no speed: `weights.range=auto` (as in "
    "`recipe=default`), `reduce_range=True` in onnxruntime's quantizers, or "
    "`overflow_fix=OverflowFix.ENABLE` in NNCF."
)


def check_saturation(name: str, model: Model, data: Data) -> list[InexactKernel]:
    """A row for each kernel that is at risk. A model that has none is not run."""
    found = (renamed(it, model.name_map) for it in model.backend.inexact_kernels(model, data))
    return [replace(it, model=name) for it in found]


def saturated_layers(rows: Sequence[InexactKernel]) -> frozenset[str]:
    return frozenset(layer for row in rows if row.overflows for layer in row.covers)


def saturation_findings(rows: Sequence[InexactKernel]) -> Iterator[Finding]:
    """All rows must belong to one model."""
    yield from input_rounding_findings(rows)
    rows = [row for row in rows if not row.rounds_input]
    for row in (row for row in rows if row.overflows):
        call = f" (call {row.call})" if row.call else ""
        exact, real = (cell("value", value) for value in (row.worst_exact, row.worst_real))
        yield Finding(
            code="runtime_mismatch",
            severity="warning",
            model=row.model,
            layer=row.layer,
            call=row.call,
            covers=row.covers,
            message=f"{' + '.join(row.covers)}{call}: {row.kernel} saturates on this processor. "
            f"{cell('wrong_share', row.wrong_share)} of its values differ from the exact integer "
            f"result; the worst is {real} in place of {exact}",
            advice=f"{_CAUSE}, and the sum overflows. {REMEDY}",
        )
    if rows:
        wrong, unknown = (sum(row.overflows is state for row in rows) for state in (True, None))
        seen = f"{wrong or 'none'} saturated on this processor with this data"
        yield Finding(
            code="saturation_risk",
            severity="info",
            model=rows[0].model,
            layer=rows[0].layer,
            covers=rows[0].covers,
            message=f"{counted(len(rows), 'layer')} with int8 weights beyond ±{SAFE_WEIGHT} can "
            "saturate, and so give wrong results, on x86 processors without VNNI "
            f"({listed(row.covers[0] for row in rows)}); "
            + (f"{unknown} could not be checked, and of the rest {seen}" if unknown else seen),
            advice=f"Ignore this if the model only runs on Arm or with VNNI. {REMEDY}",
        )


def input_rounding_findings(rows: Sequence[InexactKernel]) -> Iterator[Finding]:
    known = [(row.sqnr_db, row) for row in rows if row.rounds_input and row.sqnr_db is not None]
    least = _HARMLESS_AT_4_BITS_DB if any(row.bits <= 4 for row in rows) else _HARMLESS_DB
    if order := [row for db, row in sorted(known, key=lambda it: it[0]) if db < least]:
        worst, names = order[0], listed(row.covers[0] for row in order)
        yield Finding(
            code="input_rounding",
            severity="warning",
            model=worst.model,
            layer=worst.layer,
            call=worst.call,
            covers=worst.covers,
            message=f"{worst.kernel} quantizes the input of {counted(len(order), 'layer')} to "
            f"int8, although the file quantizes only the weights ({names}). This alone lowers the "
            f"SQNR of {worst.covers[0]} to {worst.sqnr_db:.1f} dB",
            advice="An outlier in the input makes this quantization coarse. To multiply in float, "
            "which is slower, set the session option `session.qdq_matmulnbits_accuracy_level=1` "
            "for a QDQ file, or `accuracy_level=1` on the file's MatMulNBits nodes. With 8-bit "
            "weights that is far slower than float, so leave such a layer in float instead.",
        )
