"""What the analyses that measure case by case say of the cases that gave no figure."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.core.errors import DeviceAbsentError, InputError
from pipeline.core.results import Finding
from pipeline.profiling.cases import Attempt


def require_any(attempts: Sequence[tuple[str, Attempt]]) -> None:
    """Each comes with its model's name."""
    if any(attempt.reason is None for _, attempt in attempts):
        return
    if all(attempt.is_absent for _, attempt in attempts):
        raise DeviceAbsentError(str(attempts[0][1].reason))
    first_reasons: dict[str, str | None] = {}
    for name, attempt in attempts:
        first_reasons.setdefault(name, attempt.reason)
    if len(reasons := set(first_reasons.values())) == 1:
        raise InputError(str(reasons.pop()))
    raise InputError("; ".join(f"{name}: {reason}" for name, reason in first_reasons.items()))


def not_measured(model: str, where: str, reason: str, is_absent: bool = False) -> Finding:
    code = "device_absent" if is_absent else "not_measured"
    at = "" if is_absent else f" {where}"
    return Finding(
        code=code, severity="warning", model=model, message=f"not measured{at}: {reason}"
    )
