"""The columns of the one table of layers, each with what it means."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from pipeline.core.results import Row
from pipeline.report.decisions.readings import on_own_scale
from pipeline.report.formats import NOT_MEASURED, cell, counted, model_label, size
from pipeline.report.store.files import Report
from pipeline.report.views.page import layers as join
from pipeline.report.views.page.layers import Layer, Source, covers_of

_SHADED_DB = 60.0  # a cell's shade grows as its SQNR falls from here to zero
_STATES = {
    "identical": ("same", math.inf, "No difference at all"),
    "nonfinite": ("NaN", -math.inf, "NaN or infinity on one side only"),
    "zero_reference": ("zero", -math.inf, "The reference is all zeros here, and this is not"),
}
DEVICES = {"accelerator": "accelerator", "cpu": "CPU", "unsupported": "unsupported"}


@dataclass(frozen=True)
class Cell:
    text: str = NOT_MEASURED
    order: float | None = None  # what a column of figures sorts by
    hint: str | None = None
    shade: float = 0.0  # from 0 to 1
    flag: str | None = None  # what the table's filter finds it by


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[Cell]


@dataclass(frozen=True)
class Group:
    """Columns with one meaning, for one model each."""

    title: str
    meaning: str
    columns: list[Column]
    style: str = "number"  # or "text", or "bar" for a figure with a bar under it


def column_groups(report: Report, layers: list[Layer]) -> list[Group]:
    table = _Table(layers)
    groups = [*_error_groups(report, table), *_cost_groups(report, table)]
    return [group for group in groups if group.columns]


def row_flags(layers: list[Layer], groups: list[Group]) -> list[list[str]]:
    """For each layer, what the table's filter finds it by."""
    cells = (column.cells for group in groups for column in group.columns)
    return [
        sorted({each.flag for each in own if each.flag}) + ["alarm"] * bool(layer.alarms)
        for layer, *own in zip(layers, *cells, strict=True)
    ]


class _Table:
    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers

    def columns(
        self,
        source: Source,
        cell_of: Callable[[Layer, list[Row]], Cell],
        stage: str | None = None,
        name_of: Callable[[Row], str] = lambda row: row["model"],
    ) -> list[Column]:
        """One for each model that has something to show. Stages are never mixed in a column."""
        rows: dict[tuple[str, str], dict[Layer, list[Row]]] = {}
        for layer in self.layers:
            for entry in layer.entries.get(source, []):
                if stage in (None, entry.stage):
                    own = rows.setdefault((entry.stage, name_of(entry.row)), defaultdict(list))
                    own[layer].append(entry.row)
        names = [name for _, name in rows]
        made = (
            Column(
                name if names.count(name) == 1 else f"{name} ({stage_id})",
                [cell_of(layer, own[layer]) if layer in own else Cell() for layer in self.layers],
            )
            for (stage_id, name), own in rows.items()
        )
        return [column for column in made if any(c.text != NOT_MEASURED for c in column.cells)]


def _in_listed_order(columns: list[Column], names: list[str]) -> list[Column]:
    return sorted(columns, key=lambda column: names.index(column.name))


def _error_groups(report: Report, table: _Table) -> Iterator[Group]:
    stages = {
        stage_id: rows
        for stage_id, result in report.results.items()
        if result.kind == join.ERRORS.kind and (rows := result.tables.get("layers"))
    }
    stepwise = [s for s in stages if report.results[s].summary.get("against") == "previous"]
    whole = [stage_id for stage_id in stages if stage_id not in stepwise]
    for stage_id in (*whole, *stepwise):
        rows = stages[stage_id]
        models = list(dict.fromkeys(row["model"] for row in rows))
        of_kind = stepwise if stage_id in stepwise else whole
        suffix = f" ({stage_id})" if len(of_kind) > 1 else ""
        totals = _in_listed_order(table.columns(join.ERRORS, _total, stage_id), models)
        if stage_id in stepwise:
            meaning = "SQNR of the layer's output against the model before it, which shows the "
            meaning += f"step that lost accuracy: {' → '.join([rows[0]['reference'], *models])}."
            yield Group(f"Each step, dB{suffix}", meaning, totals)
        else:
            reference = rows[0]["reference"]
            meaning = f"SQNR of the layer's output against {reference}, with all the error that "
            meaning += "came before it. Higher is better, and each 6 dB halves the error."
            yield Group(f"Against {reference}, dB{suffix}", meaning, totals)
        if stage_id in whole or not whole:
            own = _in_listed_order(table.columns(join.ERRORS, _own, stage_id), models)
            meaning = "SQNR of this layer alone, when both sides get the same input. A low figure "
            meaning += "shows where error arises."
            # The forms of one quantized model differ little, and the steps show by how much.
            yield Group(f"Own, dB{suffix}", meaning, own[-1:] if stepwise and whole else own)
    meaning = "SQNR of the model's output with only this layer quantized. The lowest is the most "
    meaning += "to blame. ≈ marks an estimate from gradients."
    yield Group("Sensitivity, dB", meaning, table.columns(join.SENSITIVITY, _sensitivity))


def _cost_groups(report: Report, table: _Table) -> Iterator[Group]:
    meaning = "One step of the quantizer at the layer's output, or, marked 'in', at its input."
    scales: dict[str, Column] = {}
    for source in (join.QUANTIZERS, join.STATS):
        scales = {column.name: column for column in table.columns(source, _scale)} | scales
    made = {stage_id: position for position, stage_id in enumerate(report.manifest.stages)}
    columns = sorted(scales.values(), key=lambda column: made.get(column.name, len(made)))
    yield Group("Scale", meaning, columns or table.columns(join.ERRORS, _scale)[-1:])
    meaning = "What onnxruntime runs on this host. '(float)' marks a quantized layer that it "
    meaning += "computes in float."
    yield Group("Kernel", meaning, table.columns(join.KERNELS, _kernel), "text")
    meaning = "Where the layer would run on the target, with the number of its partition. It is "
    meaning += "an estimate from the vendor's published limits."
    yield Group("Placement, estimated", meaning, table.columns(join.PLACEMENT, _place), "text")
    for stage_id, result in report.results.items():
        if result.kind == join.TIMES.kind and result.tables.get("layers"):
            summary = result.summary
            meaning = f"Mean time under a profiler, for a batch of {summary.get('batch_size')} on "
            meaning += f"{counted(summary.get('threads', 0), 'thread')}. The bar is against the "
            meaning += "slowest layer. + marks a kernel that does later layers too."
            columns = table.columns(join.TIMES, _time, stage_id, model_label)
            names = [model_label(row) for row in result.tables["layers"]]
            yield Group("Time, ms", meaning, _with_bars(_in_listed_order(columns, names)), "bar")
    meaning = "All that the run holds as this layer ends, without weights and the batch."
    columns = table.columns(join.MEMORY, _memory, None, _memory_name)
    yield Group("Live memory", meaning, _with_bars(columns), "bar")


def _memory_name(row: Row) -> str:
    return f"{row['model']}, batch {row.get('batch_size')}"


def _decibels(rows: list[Row], figure: str, state: str) -> Cell:
    """Of a layer with several outputs, the worst."""
    cells = []
    for row in rows:
        if (value := row.get(figure)) is not None and row.get(state) != "nonfinite":
            shade = min(max(1 - value / _SHADED_DB, 0), 1)
            cells.append(Cell(cell(figure, value), value, shade=shade))
        elif row.get(state) in _STATES:
            text, order, hint = _STATES[row[state]]
            cells.append(Cell(text, order, hint, float(order < 0)))
    reason = next(filter(None, (row.get("reason") for row in rows)), None)
    return min(cells, key=lambda each: each.order or 0, default=Cell(hint=reason))


def _total(layer: Layer, rows: list[Row]) -> Cell:
    return _decibels([row for row in rows if layer.ends_with(row)], "sqnr_db", "state")


def _own(layer: Layer, rows: list[Row]) -> Cell:
    whole = [row for row in rows if layer.is_all_of(row)]
    if not whole:
        return Cell(hint="This model does not fuse these layers. Open the row for each one's own")
    return _decibels(whole, "local_sqnr_db", "local_state")


def blamed_rows(rows: list[Row]) -> list[Row]:
    """The rows for the whole layer, where there are any besides those for its parts."""
    whole = [row for row in rows if row.get("part") in ("both", "kernel")]
    return list(map(on_own_scale, whole or rows))


def _sensitivity(layer: Layer, rows: list[Row]) -> Cell:
    cells = [(_decibels([row], "sqnr_db", "state"), row) for row in blamed_rows(rows)]
    worst, row = min(cells, key=lambda item: math.inf if item[0].order is None else item[0].order)
    if row.get("exact") or worst.order is None:
        return worst
    return Cell(f"≈{worst.text}", worst.order, "An estimate from gradients", worst.shade)


def _scale(layer: Layer, rows: list[Row]) -> Cell:
    known = [row for row in rows if row.get("scale") is not None]
    outputs = [r for r in known if r.get("part", "outputs") == "outputs" and layer.ends_with(r)]
    inputs = [row for row in known if row.get("part") == "inputs"]
    if not outputs and not inputs:
        return Cell()
    scale = max(row["scale"] for row in outputs or inputs)
    return Cell(("" if outputs else "in ") + cell("scale", scale), scale)


def _kernel(layer: Layer, rows: list[Row]) -> Cell:
    fell_back = any(row.get("causes") for row in rows)
    text = _listed(row.get("kernel") for row in rows) + " (float)" * fell_back
    reason = _listed(row.get("reason") for row in rows)
    return Cell(text or NOT_MEASURED, None, reason or None, flag="float" if fell_back else None)


def _place(layer: Layer, rows: list[Row]) -> Cell:
    def place(row: Row) -> str:
        number = "" if row.get("partition") is None else f" {row['partition']}"
        return f"{DEVICES.get(row['device'], row['device'])}{number}"

    reason = _listed(row.get("reason") for row in rows)
    is_off = any(row["device"] != "accelerator" for row in rows)
    return Cell(_listed(map(place, rows)), None, reason or None, flag="off" if is_off else None)


def _time(layer: Layer, rows: list[Row]) -> Cell:
    total = sum(row["self_ms"] for row in rows)
    share = sum(row.get("share") or 0 for row in rows)
    text, hint = f"{total:.3f}" if total < 10 else f"{total:,.1f}", f"{share:.1%} of the time"
    if others := [name for row in rows for name in covers_of(row) if name not in layer.covers]:
        text, hint = f"{text}+", f"{hint}, with {', '.join(others)}"
    return Cell(text, total, hint)


def _memory(layer: Layer, rows: list[Row]) -> Cell:
    held = [r["live_bytes"] for r in rows if layer.ends_with(r) and r["live_bytes"] is not None]
    return Cell(size(max(held)), max(held)) if held else Cell()


def _with_bars(columns: list[Column]) -> list[Column]:
    """On one scale, so that the models can be compared."""
    most = max((each.order or 0 for column in columns for each in column.cells), default=0) or 1
    return [
        Column(c.name, [Cell(e.text, e.order, e.hint, (e.order or 0) / most) for e in c.cells])
        for c in columns
    ]


def _listed(values: Iterator[Hashable]) -> str:
    return ", ".join(map(str, filter(None, dict.fromkeys(values))))
