"""Which layers moved: in error, sensitivity, kernel or placement."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pipeline.core.results import Row
from pipeline.report.decisions.readings import on_own_scale, ranked_sqnr_db
from pipeline.report.diff.changes import Move, Verdict, higher_is_better, pairs
from pipeline.report.diff.sides import Side, Sides

Rows = dict[tuple[Any, ...], Row]
Judge = Callable[[Sides, Row, Row], Iterator[Move]]

_IDENTITY = ("layer", "call", "output", "part")


def layer_moves(sides: Sides, model: str) -> tuple[list[Move], list[str]]:
    """The layers that moved, came or went, and why any table could not be compared."""
    moves: list[Move] = []
    obstacles: list[str] = []
    for (kind, table), judge in _JUDGES.items():
        for stages, old, new in _tables(sides, model, kind, table):
            if stages is None:
                continue
            if obstacle := _obstacle(sides, kind, stages, old, new):
                obstacles.append(f"The layers of {stages[1]} are not comparable: {obstacle}.")
                continue
            for key in old | new:
                row = new.get(key) or old[key]
                own = judge(sides, old[key], row) if key in old and key in new else ()
                moves += [
                    replace(move, layer=_name(row), where=_where(row))
                    for move in own
                    if move.verdict != "same"
                ]
            moves += _came_and_went(old, new)
    return list(dict.fromkeys(moves)), obstacles


def output_moves(sides: Sides, model: str) -> Iterator[Move]:
    """Where no `evaluate` stage scored a model, its output's SQNR is in `featuremap_similarity`."""
    kind = "featuremap_similarity"
    if sides.old.of(model).qualities:
        return
    for stages, old, new in _tables(sides, model, kind, "outputs"):
        if stages is None and sides.new.of(sides.now(model)).qualities:
            continue
        obstacle = stages and _obstacle(sides, kind, stages, old, new)
        for key in old | new:
            before, after = (_sqnr(side.get(key, {})) for side in (old, new))
            row = new.get(key) or old[key]
            if before is not None or after is not None:
                move = higher_is_better(
                    "sqnr_db", before, after, sides.tolerances.sqnr_db, obstacle
                )
                yield replace(move, where=f"{row.get('output') or 'output'} {_where(row)}")


def _tables(
    sides: Sides, model: str, kind: str, table: str
) -> Iterator[tuple[tuple[str, str] | None, Rows, Rows]]:
    """A model's rows in each pair of stages. A stage without a partner comes without their ids."""
    old, new = _rows(sides.old, model, kind, table), _rows(sides.new, sides.now(model), kind, table)
    for one, two in pairs(list(old), list(new), lambda stage: stage, lambda _: 0):
        yield (one, two) if one and two else None, old.get(one or "", {}), new.get(two or "", {})


def _rows(side: Side, model: str, kind: str, table: str) -> dict[str, Rows]:
    found: dict[str, Rows] = {}
    for stage, result in side.report.results.items():
        for row in result.tables.get(table, []) if result.kind == kind else []:
            if row.get("model") == model:
                own, key = found.setdefault(stage, {}), tuple(map(row.get, _IDENTITY))
                while key in own:  # a layer has a row for each partition that it lies in
                    key = (*key, "again")
                own[key] = row
    return found


def _obstacle(sides: Sides, kind: str, stages: tuple[str, str], old: Rows, new: Rows) -> str | None:
    before, after = (next(iter(rows.values())) for rows in (old, new))
    summaries = (
        sides.old.report.results[stages[0]].summary,
        sides.new.report.results[stages[1]].summary,
    )
    if kind == "deploy_device":
        one, two = (summary.get("target") for summary in summaries)
        return None if one == two else f"another target: {one} against {two}"
    if kind == "kernels":
        one, two = (
            summary.get("models", {}).get(row["model"], {}).get("device")
            for summary, row in zip(summaries, (before, after), strict=True)
        )
        return None if one == two else f"other device: {one} against {two}"
    references = before.get("reference"), after.get("reference")
    return sides.other_samples(*stages) or sides.other_reference(*references)


def _came_and_went(old: Rows, new: Rows) -> Iterator[Move]:
    before, after = ({row["layer"]: None for row in rows.values()} for rows in (old, new))
    yield from (Move("layer", True, None, "gone", layer=it) for it in before if it not in after)
    yield from (Move("layer", None, True, "new", layer=it) for it in after if it not in before)


def _name(row: Row) -> str:
    details = [f"call {row['call']}" if row.get("call") else None, row.get("output")]
    details += [row.get("part") if row.get("part") != "both" else None]
    return (
        f"{row['layer']} ({said})" if (said := ", ".join(filter(None, details))) else row["layer"]
    )


def _where(row: Row) -> str:
    return f"against {row['reference']}" if row.get("reference") else ""


def _sqnr(row: Row, prefix: str = "") -> float | None:
    return ranked_sqnr_db(row.get(f"{prefix}sqnr_db"), row.get(f"{prefix}state"))


def _decibels(sides: Sides, figure: str, old: float | None, new: float | None) -> Iterator[Move]:
    """A layer's error explains a regression, and is none itself: the output may not suffer."""
    if old is not None and new is not None:
        move = higher_is_better(figure, old, new, sides.tolerances.sqnr_db)
        yield replace(move, verdict="worse") if move.verdict == "regression" else move


def _errors(sides: Sides, old: Row, new: Row) -> Iterator[Move]:
    for prefix in ("local_", ""):
        yield from _decibels(sides, f"{prefix}sqnr_db", _sqnr(old, prefix), _sqnr(new, prefix))


def _sensitivity(sides: Sides, old: Row, new: Row) -> Iterator[Move]:
    if old.get("exact") == new.get("exact"):  # an estimate and a measurement differ anyway
        rows = map(on_own_scale, (old, new)) if old.keys() == new.keys() else (old, new)
        yield from _decibels(sides, "sensitivity_db", *map(_sqnr, rows))


def _kernel(sides: Sides, old: Row, new: Row) -> Iterator[Move]:
    was, now = old.get("integer"), new.get("integer")
    if was is not None and now is not None and was != now:
        verdict: Verdict = "better" if now else "regression"
        reason = None if now else new.get("reason") or "it lost its integer kernel"
        yield Move("kernel", old.get("kernel"), new.get("kernel"), verdict, reason)
    elif old.get("kernel") != new.get("kernel"):
        yield Move("kernel", old.get("kernel"), new.get("kernel"), "changed")


def _placement(sides: Sides, old: Row, new: Row) -> Iterator[Move]:
    order = ("accelerator", "cpu", "unsupported")
    if old["device"] != new["device"]:
        is_better = order.index(new["device"]) < order.index(old["device"])
        verdict: Verdict = "better" if is_better else "regression"
        yield Move("device", old["device"], new["device"], verdict, new.get("reason"))


_JUDGES: dict[tuple[str, str], Judge] = {
    ("kernels", "kernels"): _kernel,
    ("deploy_device", "placement"): _placement,
    ("featuremap_similarity", "layers"): _errors,
    ("sensitivity", "layers"): _sensitivity,
}
