"""What `latency` has to say of its rows. Rows with one cause make one finding."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from pipeline.analysis.speed.rows import NotTimedRow, TimingRow
from pipeline.core.results import Finding
from pipeline.report.formats import counted

AnyRow = TypeVar("AnyRow")
# What the time of a slower model goes into, and what to change. None where that is not known.
Explainer = Callable[[TimingRow], tuple[str, str] | None]

_GENERAL_ADVICE = (
    "Layers on float kernels, 16-bit activations and very small layers cost more in conversions "
    "than integers save. So do dynamically quantized convs. `profile_ops` shows the time by layer."
)


def timing_findings(rows: Sequence[TimingRow], explain: Explainer) -> Iterator[Finding]:
    for own in _grouped(rows, lambda row: row.model):
        real = [row for row in own if not row.simulated]
        if slower := [row for row in real if row.verdict == "slower"]:
            yield _slower(slower, len(own), explain)
        if noisy := [row for row in real if row.noise]:
            yield Finding(
                code="noisy_timing",
                severity="warning",
                model=own[0].model,
                message=f"{noisy[0].noise}{_where(noisy, len(own))}",
                advice="Time it again on a quiet machine, or with fewer threads, before you "
                "quote it.",
            )
        if shared := [row for row in own if (row.provider_share or 1) < 1]:
            yield Finding(
                code="provider_fallback",
                severity="info",
                model=own[0].model,
                message=f"{shared[0].provider} took {shared[0].provider_share:.0%} of the nodes. "
                "The rest ran on another provider, and count in the time",
                advice="`kernels` names them. Shape arithmetic on the CPU is harmless.",
            )
        if not own[0].isolated:
            yield Finding(
                code="timed_in_process",
                severity="info",
                model=own[0].model,
                message="timed in the main process, since a model of this runtime could not be "
                "saved for a fresh one",
            )


def not_timed_findings(
    rows: Sequence[NotTimedRow], timed: Sequence[TimingRow]
) -> Iterator[Finding]:
    rows_of = Counter([row.model for row in rows] + [row.model for row in timed])
    for own in _grouped(rows, lambda row: (row.model, row.reason)):
        first = own[0]
        is_only_some = len(own) < rows_of[first.model]
        cases = "; ".join(map(_condition, own))
        yield Finding(
            code="timing_failed" if first.failed else "device_absent",
            severity="error" if first.failed else "warning",
            model=first.model,
            message=f"not timed{f' ({cases})' if is_only_some else ''}: {first.reason}",
        )


def _slower(rows: list[TimingRow], of: int, explain: Explainer) -> Finding:
    rows = sorted(rows, key=lambda row: row.speedup or 0)
    worst = rows[0]
    cause, advice = explain(worst) or ("", _GENERAL_ADVICE)
    return Finding(
        code="slower",
        severity="warning",
        model=worst.model,
        message=f"{worst.model} runs at {worst.speedup:.2f}× the speed of {worst.reference} on "
        f"{worst.device} (95% interval {worst.speedup_low:.2f} to {worst.speedup_high:.2f})"
        f"{_where(rows, of)}{cause and '. ' + cause}",
        advice=advice,
    )


def _where(rows: Sequence[TimingRow], of: int) -> str:
    if of == 1:
        return ""
    others = f" and in {len(rows) - 1} more of its {of} rows" if len(rows) > 1 else ""
    return f", with {_condition(rows[0])}{others}"


def _condition(row: TimingRow | NotTimedRow) -> str:
    return f"{row.runtime}, batch {row.batch_size}, {counted(row.threads, 'thread')}"


def _grouped(rows: Iterable[AnyRow], key: Callable[[AnyRow], Hashable]) -> Iterable[list[AnyRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups.values()
