"""How each model's figures moved."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from pipeline.report.decisions.readings import (
    Conditions,
    Kernels,
    Placement,
    Quality,
    Readings,
    Timing,
)
from pipeline.report.diff import timings
from pipeline.report.diff.changes import Move, Verdict, higher_is_better, one_sided, pairs
from pipeline.report.diff.sides import Sides

_MAC_SHARE_TOLERANCE = 0.01
_BYTES_TOLERANCES = {"file_bytes": 0.01, "size_bytes": 0.01}
_BYTES_TOLERANCES |= {"default_peak_bytes": 0.1, "peak_bytes": 0.1}
_CHANNEL_TOLERANCE = 3  # times the output's, since the worst of many moves more than their sum


def figure_moves(sides: Sides, model: str) -> Iterator[Move]:
    old, new = sides.old.of(model), sides.new.of(sides.now(model))
    moves = (
        *_qualities(sides, old, new),
        *_speeds(sides, model, old, new),
        *_placements(old, new),
        *_kernels(sides, model, old.kernels, new.kernels),
        *_peaks(old, new),
        bytes_move("file_bytes", old.file_bytes, new.file_bytes),
        bytes_move("size_bytes", old.size_bytes, new.size_bytes),
    )
    return (move for move in moves if move.old is not None or move.new is not None)


def successor_moves(sides: Sides) -> Iterator[Move]:
    """Where another model is now the one to ship, its quality against that of the one before."""
    old, new = sides.old.of(sides.old.shipped or ""), sides.new.of(sides.new.shipped or "")
    for move in _qualities(sides, old, new):
        if move.old is not None and move.new is not None:
            yield replace(move, where=f"{move.where} in place of {sides.old.shipped}".strip())


def bytes_move(figure: str, old: int | None, new: int | None) -> Move:
    """Growth is shown but is no regression, since it is what a better model usually costs.

    Nor is a lost figure: a sampler may see a small peak in one run, and miss it in the next.
    """
    if old is None or new is None:
        return Move(figure, old, new, "new" if old is None else "gone")
    is_same = abs(new - old) <= _BYTES_TOLERANCES[figure] * old
    return Move(figure, old, new, "same" if is_same else "better" if new < old else "worse")


def partitions_move(old: Placement, new: Placement) -> Move:
    verdict: Verdict = "better" if new.partitions < old.partitions else "regression"
    reason = None
    if old.target != new.target:
        verdict, reason = "not_comparable", f"another target: {old.target} against {new.target}"
    elif old.partitions == new.partitions:
        verdict = "same"
    elif not new.partitions:
        verdict, reason = "regression", "no layer is left on the accelerator"
    elif not old.partitions:
        verdict = "better"
    return Move("partitions", old.partitions, new.partitions, verdict, reason)


def _at(where: str, moves: Iterable[Move]) -> Iterator[Move]:
    return (replace(move, where=where) for move in moves)


def _of(reading: Any, name: str) -> Any:
    return None if reading is None else getattr(reading, name)


def _qualities(sides: Sides, before: Readings, after: Readings) -> Iterator[Move]:
    allowed = sides.tolerances
    is_one = len(before.qualities) < 2 and len(after.qualities) < 2
    for old, new in pairs(before.qualities, after.qualities, lambda own: own.stage, lambda _: 0):
        data = against = None
        if old and new:
            data = sides.other_samples(old.stage, new.stage) or _other_output(old, new)
            against = data or sides.other_reference(old.reference, new.reference)
        moves = [
            higher_is_better(
                "accuracy", _of(old, "accuracy"), _of(new, "accuracy"), allowed.accuracy, data
            )
        ]
        # A reference agrees with itself, which is no figure.
        one, two = (None if own is None or own.is_reference else own for own in (old, new))
        for figure, name in (("agreement", "agreement"), ("sqnr_db", "ranked_sqnr_db")):
            tolerance = getattr(allowed, figure)
            moves += [higher_is_better(figure, _of(one, name), _of(two, name), tolerance, against)]
        yield from _at("" if is_one else _of(new or old, "stage"), moves)
        for path, sqnr_db in old.other_outputs.items() if old and new else ():
            now = _of(new, "other_outputs").get(path)
            if now is not None or path in _of(new, "unmatched_outputs"):
                move = higher_is_better("sqnr_db", sqnr_db, now, allowed.sqnr_db, against)
                yield replace(move, where=f"output {path}")
        for path, sqnr_db in old.worst_channels.items() if old and new and not against else ():
            if (now := _of(new, "worst_channels").get(path)) is not None:
                tolerance = _CHANNEL_TOLERANCE * allowed.sqnr_db
                move = higher_is_better("worst_channel_sqnr_db", sqnr_db, now, tolerance)
                yield replace(move, where=path and f"output {path}")


def _other_output(old: Quality, new: Quality) -> str | None:
    is_same = None in (old.output, new.output) or old.output == new.output
    return None if is_same else f"another output: '{old.output}' against '{new.output}'"


def _by_conditions(old: list[Any], new: list[Any]) -> Iterator[tuple[Any, Any]]:
    """What is left over is paired too: it was measured, though not so that it can be compared."""

    def with_stage(own: Conditions) -> tuple[str, str]:
        return own.where, own.stage

    return pairs(old, new, with_stage, lambda own: own.where, lambda own: own.runtime, lambda _: 0)


def _speeds(sides: Sides, model: str, before: Readings, after: Readings) -> Iterator[Move]:
    real = ([own for own in side.timings if not own.simulated] for side in (before, after))
    for old, new in _by_conditions(*real):
        if old and new:
            moves = list(_timing_moves(sides, model, old, new))
        else:
            moves = [one_sided(n, _of(old, n), _of(new, n)) for n in ("speedup", "median_ms")]
        yield from _at((new or old).where, moves)


def _timing_moves(sides: Sides, model: str, old: Timing, new: Timing) -> Iterator[Move]:
    obstacle = timings.other_conditions(old, new) or sides.other_machine
    against = obstacle or sides.other_reference(old.reference, new.reference)
    has_cause = sides.may_differ(model, old.stage, is_reference=False)
    around = timings.Circumstances(against, has_cause)
    yield timings.speedup_move(old, new, sides.tolerances.speedup, around)
    ratio = None if against else _reference_ratio(sides, old, new)
    if ratio is not None:  # a reference that is the same shows the machine's pace
        has_cause = sides.may_differ(str(old.reference), old.stage, is_reference=True)
    around = timings.Circumstances(obstacle, has_cause, ratio)
    move = timings.time_move(old, new, sides.tolerances.time, around)
    if move.verdict == "regression" and not sides.is_main(model):
        move = replace(move, verdict="worse", reason="milliseconds count for the model to ship")
    yield move


def _reference_ratio(sides: Sides, old: Timing, new: Timing) -> float | None:
    before, after = (
        next((it.median_ms for it in side.of(own.reference or "").timings if _beside(it, own)), 0)
        for side, own in ((sides.old, old), (sides.new, new))
    )
    return after / before if before and after and old.speedup and new.speedup else None


def _beside(one: Timing, other: Timing) -> bool:
    return (one.stage, one.where) == (other.stage, other.where)


def _placements(before: Readings, after: Readings) -> Iterator[Move]:
    keys = (lambda own: (own.target, own.stage), lambda own: own.target, lambda _: 0)
    for old, new in pairs(before.placements, after.placements, *keys):
        if old and new:
            count = partitions_move(old, new)
        else:
            count = one_sided("partitions", _of(old, "partitions"), _of(new, "partitions"))
        obstacle = count.reason if count.verdict == "not_comparable" else None
        shares = _of(old, "mac_share"), _of(new, "mac_share")
        share = higher_is_better("mac_share", *shares, _MAC_SHARE_TOLERANCE, obstacle)
        yield from _at(_of(new or old, "target"), (count, share))


def _kernels(sides: Sides, model: str, old: Kernels | None, new: Kernels | None) -> Iterator[Move]:
    counts = _of(old, "integer_kernels"), _of(new, "integer_kernels")
    if not any(_of(own, "quantized_layers") or _of(own, "integer_kernels") for own in (old, new)):
        return  # a float model
    if old is None or new is None:
        yield one_sided("integer_kernels", *counts)
        return
    obstacle = f"other device: {old.device} against {new.device}" * (old.device != new.device)
    move = higher_is_better("integer_kernels", *counts, 0, obstacle)
    left_before, left_now = (own.quantized_layers - own.integer_kernels for own in (old, new))
    by_layer = all(
        any(row["model"] == name for row in side.report.rows("kernels", "kernels"))
        for side, name in ((sides.old, model), (sides.new, sides.now(model)))
    )
    if left_now > max(left_before, 0) and not obstacle:
        reason = f"quantized layers on float kernels went from {left_before} to {left_now}"
        move = replace(move, verdict="regression", reason=reason)
    elif move.verdict == "regression" and by_layer:  # a layer may be gone, so each is judged alone
        move = replace(move, verdict="worse")
    yield move


def _peaks(before: Readings, after: Readings) -> Iterator[Move]:
    for old, new in _by_conditions(before.peaks, after.peaks):
        has_default = all(own is None or own.default_peak_bytes for own in (old, new))
        figure = "default_peak_bytes" if has_default else "peak_bytes"
        sizes = _of(old, figure), _of(new, figure)
        if old and new and old.where != new.where:
            reason = f"other conditions: {old.where} against {new.where}"
            move = Move(figure, *sizes, "not_comparable", reason)
        else:
            move = bytes_move(figure, *sizes)
        yield replace(move, where=(new or old).where)
