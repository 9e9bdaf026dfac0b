"""Decides whether a measurement changed, and if that is a regression. The index uses it too."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.core.results import LAST_BIT, Measurement
from pipeline.report.decisions.figures import Figures
from pipeline.report.decisions.wording import figure_notes
from pipeline.report.diff.changes import Move, Tolerances, Verdict

Ruling = tuple[Verdict, str | None]  # with its reason

_RATES = ("fps", "decode_tokens_per_s", "prefill_tokens_per_s")
_DETAILS = ("min_ms", "iqr_ms", "p90_ms", "quantized_layers", *_RATES)  # only used as evidence
_OF_PREFILL = {"prefill_speedup": "speedup", "first_token_ms": "median_ms"}  # whose rule applies
_WORST_CHANNEL = "worst_channel_sqnr_db"
_ERRORS = ("sqnr_db", _WORST_CHANNEL, "mse", "l1", "kl")
_FLOAT_ROUNDING_DB = 80.0  # above this, an error comes from the order of float32 sums
# A virtual machine's speed can change by a factor of about 1.7 with no sign of noise, and other
# programs can slow even the fastest call of a timing by a factor of nearly 4.
_BEYOND_DRIFT, _BEYOND_NOISE = 2.5, 5.0


@dataclass(frozen=True)
class Circumstances:
    """What the rest of the two reports says about two groups of figures."""

    tolerances: Tolerances = field(default_factory=Tolerances)
    obstacle: str | None = None  # why none of them can be compared
    other_reference: str | None = None  # why figures relative to the reference cannot be
    # Whether the timed model may have changed. None means that the reports do not say.
    has_cause: bool | None = False
    reference_ratio: float | None = None  # the reference's new time divided by its old time
    reference_has_cause: bool | None = None
    has_layers: bool = False  # whether each layer's kernel is compared too


def other_conditions(old: Figures, new: Figures) -> str | None:
    if old.conditions.get("matched") != new.conditions.get("matched"):
        return "different task: only one run matches the outputs up before it compares them"
    for name, one in old.conditions.items():
        two = new.conditions.get(name)
        is_free = old.about == "quality" and name in ("device", "runtime")
        if one is not None and two is not None and one != two and not is_free:
            return f"different {name.replace('_', ' ')}: {one} against {two}"
    return None


def other_task(old: Figures, new: Figures, name: str) -> str | None:
    """Why a metric may mean something else now. The outputs' error is the same under any task."""
    # A report that names no task dates from when every task was classification.
    tasks = [f"{it.task or 'classification'} {it.task_settings or ''}".strip() for it in (old, new)]
    if tasks[0] == tasks[1] or name in _ERRORS:
        return None
    # A metric still means the same if the reference's value of it is unchanged.
    one, two = (
        it.reference_value if it and not it.relative else None
        for it in (old.get(name), new.get(name))
    )
    is_same = one is not None and two is not None and math.isclose(one, two, rel_tol=1e-6)
    return None if is_same else f"different task: {tasks[0]} against {tasks[1]}"


def moves(old: Figures | None, new: Figures | None, around: Circumstances) -> Iterator[Move]:
    before, after = _listed(old), _listed(new)
    has_default = all(("default_peak_bytes", "") in own for own in (before, after) if own)
    hidden = "peak_bytes" if has_default else "default_peak_bytes"
    for key, sample in (before | after).items():
        one, two = before.get(key), after.get(key)
        values = [None if it is None else it.ranked for it in (one, two)]
        if sample.name == hidden or values == [None, None]:
            continue
        if sample.name == "sqnr_db" and any(it and it.is_of_tokens for it in (old, new)):
            continue
        obstacle = around.obstacle or (around.other_reference if sample.relative else None)
        if sample.name == _WORST_CHANNEL and (obstacle or None in values):
            continue
        if sample.part and (one is None or two is None):  # an output that was added or taken out
            continue
        if values[0] is None:
            ruling: Ruling = "new", None
        elif old and new and (task := other_task(old, new, sample.name)):
            ruling = "not_comparable", task
        elif values[1] is None:
            # A sampler may see a small peak in one run, and miss it in the next.
            ruling = ("regression", "no longer measured") if _counts(sample) else ("gone", None)
        elif obstacle:
            ruling = "not_comparable", obstacle
        elif old and new and (special := _SPECIAL.get(sample.name)):
            ruling = special(old, new, around)
        elif old and new and sample.name in _OF_PREFILL:
            ruling = _SPECIAL[_OF_PREFILL[sample.name]](_prefill(old), _prefill(new), around)
        elif old and new and sample.name == "common_speedup":
            ruling = _speedup(old, new, around, sample.name)
        else:
            assert one and two
            ruling = judged(one, two, around.tolerances), None
            if ruling[0] != "same" and (noise := one.noise or two.noise):
                ruling = "not_comparable", f"a noisy timing: {noise}"
        verdict = "worse" if ruling[0] == "regression" and sample.example else ruling[0]
        note = ", ".join(figure_notes(two)) if two and two.drop is not None else ""
        move = Move(sample.name, values[0], values[1], verdict, ruling[1], sample.part)
        yield replace(move, unit=sample.unit, note=note or None)


def _listed(figures: Figures | None) -> dict[tuple[str, str], Measurement]:
    own = (it for it in figures.items if it.name not in _DETAILS) if figures else ()
    own = (it for it in own if not (it.relative and it.reference == it.model))
    return {(it.name, it.part): it for it in own if it.part or it.ranked is not None}


def _prefill(own: Figures) -> Figures:
    items = (it for it in own.items if it.name in _OF_PREFILL)
    renamed = [it.model_copy(update={"name": _OF_PREFILL[it.name]}) for it in items]
    return own.model_copy(update={"items": renamed})


def _counts(it: Measurement) -> bool:
    """Whether a worse value is a regression. Size, memory and a layer's error are not.

    A more accurate model is usually larger, and a layer's error may not reach the output.
    """
    if it.layer is not None:
        return it.about in ("kernels", "placement") and not it.example
    return it.about not in ("size", "memory")


def judged(old: Measurement, new: Measurement, tolerances: Tolerances) -> Verdict:
    """The verdict on two measurements that both have values and can be compared."""
    ceiling = _FLOAT_ROUNDING_DB if old.unit == "dB" and old.relative else math.inf
    before, after = (min(it.ranked or 0, ceiling) for it in (old, new))
    if before == after or abs(after - before) <= _tolerance(new, before, tolerances) + LAST_BIT:
        return "same"
    if (after > before) == new.higher_is_better:
        return "better"
    return "regression" if _counts(new) else "worse"


def _tolerance(it: Measurement, before: float, allowed: Tolerances) -> float:
    by_name = {
        "accuracy": allowed.accuracy,
        "agreement": allowed.agreement,
        _WORST_CHANNEL: 3 * allowed.sqnr_db,  # the worst of many moves more than their sum
        "mac_share": 0.01,
        **allowed.by_name,
    }
    by_unit = {
        "fraction": 0.005,
        "dB": allowed.sqnr_db,
        "count": 0.0,
        "ms": allowed.time * before,
        "bytes": (0.1 if it.about == "memory" else 0.01) * before,
    }
    own = by_unit.get(it.unit, 0.005 * abs(before)) if it.tolerance is None else it.tolerance
    return by_name.get(it.name, own)


def _partitions(old: Figures, new: Figures, around: Circumstances) -> Ruling:
    before, after = (it.value("partitions") or math.inf for it in (old, new))  # 0 is the worst
    if before == after:
        return "same", None
    reason = "no layer is left on the accelerator" if math.isinf(after) else None
    return "better" if after < before else "regression", reason


def _integer_kernels(old: Figures, new: Figures, around: Circumstances) -> Ruling:
    before, after = (int(it.value("integer_kernels") or 0) for it in (old, new))
    left = [int(it.value("quantized_layers") or 0) - n for it, n in ((old, before), (new, after))]
    if left[1] > max(left[0], 0):
        return "regression", f"quantized layers on float kernels went from {left[0]} to {left[1]}"
    if after < before:  # a layer may be gone from the network, so each is judged alone
        return "worse" if around.has_layers else "regression", None
    return "same" if after == before else "better", None


def _speedup(old: Figures, new: Figures, around: Circumstances, name: str = "speedup") -> Ruling:
    """Judges a speed-up. It is a ratio within one run, so the machine's speed hardly affects it."""
    slow, quick = sorted((old, new), key=lambda it: it.value(name) or 0)
    low: Any = slow.get(name)
    high: Any = quick.get(name)
    factor = 1 + around.tolerances.speedup
    gap = (high.low or high.value) / (low.high or low.value)
    if high.value <= low.value * factor:
        return "same", None
    # A scheduler interrupts long calls more than short ones, which can triple a speed-up and leave
    # its interval narrow. The fastest call escapes that, unless it needs several cores at once.
    is_open = slow.conditions.get("threads") == 1 and around.has_cause is not False
    shows_through = is_open and gap > factor**2 and _fastest_call_moved(quick, slow, factor**2)
    if (noise := low.noise or high.noise) and not shows_through:
        return "not_comparable", f"a noisy timing: {noise}"
    if gap <= 1:
        return "same", "the intervals overlap"
    if quick is new:
        return "better", None
    if gap <= factor:
        return "worse", "the gap between the intervals is within normal variation between runs"
    return "regression", None


def _median_time(old: Figures, new: Figures, around: Circumstances) -> Ruling:
    """Judges a time. It varies with the machine, so a regression needs a wide gap and a cause."""
    quick, slow = sorted((old, new), key=lambda it: it.value("median_ms") or 0)
    least, most = (it.value("median_ms") or 0 for it in (quick, slow))
    factor, ratio = 1 + around.tolerances.time, around.reference_ratio
    # An unchanged reference shows how the machine's speed changed.
    has_cause = around.has_cause if ratio is None else around.reference_has_cause
    moved: Ruling = "better" if quick is new else "regression", None
    if most <= least * factor or not least:
        return "same", None
    if noise := getattr(slow.get("median_ms"), "noise", None):  # noise only adds time
        is_beyond = has_cause is not False and (slow.value("min_ms") or 0) > _BEYOND_NOISE * least
        return moved if is_beyond else ("not_comparable", f"a noisy timing: {noise}")
    above, below = ((it.value("iqr_ms") or 0) / 2 for it in (quick, slow))  # to the quartiles
    if most - below <= (least + above) * factor:
        return "same", "the call times vary too widely to tell the runs apart"
    if has_cause or most >= _BEYOND_DRIFT * least:
        return moved
    if has_cause is None and _fastest_call_moved(quick, slow, factor):
        return moved
    drift = "the machine's speed probably changed, since"
    if ratio is None:
        return "not_comparable", f"{drift} nothing changed that could explain it"
    if math.log(ratio) / math.log(most / least if slow is new else least / most) > 0.5:
        return "not_comparable", f"{drift} the unchanged reference's time moved too"
    return moved


def _fastest_call_moved(quick: Figures, slow: Figures, factor: float) -> bool:
    least, most = quick.value("min_ms"), slow.value("min_ms")
    return bool(least and most and most > least * factor)


_SPECIAL = {
    "partitions": _partitions,
    "integer_kernels": _integer_kernels,
    "speedup": _speedup,
    "median_ms": _median_time,
}
