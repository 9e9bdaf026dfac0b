"""Builds the columns of the page's table of layers, each with its explanation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pipeline.core.measurements import STANDARD
from pipeline.core.results import Measurement, Row
from pipeline.report.formats import NOT_MEASURED, cell, counted, figure_text, model_label, size
from pipeline.report.store.report import Report
from pipeline.report.views.page import layers as join
from pipeline.report.views.page.layers import ByLayer, Layer, Source, gathered, place_of

_SHADED_DB = 60.0  # a cell's shade grows as its SQNR falls from here to zero
_STATES = {
    "identical": ("same", "No difference at all"),
    "nonfinite": ("NaN", "NaN or infinity on one side only"),
}
DEVICES = {"accelerator": "accelerator", "cpu": "CPU", "unsupported": "unsupported"}
_MEANINGS = {
    "Against": "SQNR of the layer's output against {}, including the error of all earlier "
    "layers. Higher is better, and each 6 dB halves the error.",
    "Each step": "SQNR of the layer's output against the previous model in this chain: {}. "
    "A low figure shows which step lost accuracy.",
    "Own": "SQNR of this layer alone, when both models give it the same input. A low figure "
    "shows where the error starts.",
    "Sensitivity, dB": "SQNR of the model's output with only this layer quantized. The lowest "
    "figure marks the most sensitive layer. ≈ marks an estimate, which comes from gradients or "
    "from only some of the samples.",
    "KL alone": "The model's KL divergence with only this layer quantized. The highest figure "
    "marks the most sensitive layer. ≈ marks an estimate from gradients.",
    "Scale": "The step size of the quantizer at the layer's output. 'in' marks the quantizer at "
    "its input, where the output has none.",
    "Kernel": "The kernel that the runtime chose on this machine. '(float)' marks a quantized "
    "layer that is computed in float.",
    "Placement, estimated": "Where the layer would run on the target, with the number of its "
    "partition. It is an estimate from the vendor's published limits.",
    "Placement": "Where the runtime runs the layer, with the number of its partition.",
    "Time, ms": "Mean time under a profiler, for a batch of {} on {}. A full bar is the "
    "slowest layer. + marks a fused kernel whose time includes later layers.",
    "Live memory": "The memory in use when this layer ends, without the weights and the input.",
}


@dataclass(frozen=True)
class Cell:
    text: str = NOT_MEASURED
    order: float | None = None  # what a column of figures sorts by
    hint: str | None = None
    shade: float = 0.0  # from 0 to 1
    flag: str | None = None  # the choice in the table's filter menu that selects this row


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[Cell]


@dataclass(frozen=True)
class Group:
    """Columns that show the same figure, one column for each model."""

    title: str
    meaning: str
    columns: list[Column]
    style: str = "number"  # or "text", or "bar" for a figure with a bar under it
    samples: str = ""  # how many samples its figures come from


CellOf = Callable[[Layer, list[Any]], Cell]


def column_groups(report: Report, layers: list[Layer]) -> list[Group]:
    def columns(source: Source, cell_of: CellOf) -> list[Column]:
        return _columns(layers, gathered(report, layers, source), cell_of)

    def group(title: str, own: list[Column], style: str = "number") -> Group:
        return Group(title, _MEANINGS[title], own, style)

    def ranking(title: str, name: str, cell_of: CellOf) -> Group:
        stages = gathered(report, layers, Source(None, name))
        own = _columns(layers, stages, cell_of)
        return Group(title, _MEANINGS[title], own, samples=_samples(report, stages))

    scales = {
        it.name: it for source in (join.STATS, join.QUANTIZERS) for it in columns(source, _scale)
    }
    made = [scales[stage] for stage in report.manifest.stages if stage in scales]
    placed = report.of_kind("deploy_device").values()
    is_estimate = any(it.summary.get("estimate", True) for it in placed)
    groups = [
        *_error_groups(report, layers),
        ranking("Sensitivity, dB", "sensitivity_db", lambda _, it: worst_cell(whole_layer(it))),
        ranking("KL alone", "sensitivity_kl", _worst),
        group("Scale", made or list(scales.values()) or columns(join.ERRORS, _scale)[-1:]),
        group("Kernel", columns(Source(None, "kernel"), _kernel), "text"),
        group(
            "Placement" + ", estimated" * is_estimate,
            columns(Source(None, "device"), _place),
            "text",
        ),
    ]
    for stage, models in gathered(report, layers, join.TIMES).items():
        summary = report.results[stage].summary
        setting = summary.get("batch_size"), counted(summary.get("threads", 0), "thread")
        named = {model_label(next(iter(own.values()))[0]): own for own in models.values()}
        times = _with_bars(_columns(layers, {stage: named}, _time))
        groups.append(Group("Time, ms", _MEANINGS["Time, ms"].format(*setting), times, "bar"))
    by_batch: dict[str, dict[str, ByLayer]] = {}
    for stage, models in gathered(report, layers, join.MEMORY).items():
        for layer, rows in (item for own in models.values() for item in own.items()):
            for row in rows:
                name = f"{row['model']}, batch {row.get('batch_size')}"
                by_batch.setdefault(stage, {}).setdefault(name, {}).setdefault(layer, []).append(
                    row
                )
    groups.append(group("Live memory", _with_bars(_columns(layers, by_batch, _memory)), "bar"))
    groups += (
        Group(
            name,
            f"The worst {name} that was measured in the layer.",
            columns(Source(None, name), _worst),
        )
        for name in join.measurement_names(report)
        if name not in STANDARD
    )
    return [it for it in groups if it.columns]


def row_flags(layers: list[Layer], groups: list[Group]) -> list[list[str]]:
    """For each layer, the choices in the table's filter menu that select it."""
    cells = (column.cells for group in groups for column in group.columns)
    return [
        sorted({each.flag for each in own if each.flag}) + ["alarm"] * bool(layer.alarms)
        for layer, *own in zip(layers, *cells, strict=True)
    ]


def _columns(
    layers: list[Layer], stages: dict[str, dict[str, ByLayer]], cell_of: CellOf
) -> list[Column]:
    """A column for each model that has figures. A model in two stages gets two columns."""
    names = [name for models in stages.values() for name in models]
    made = (
        Column(
            name if names.count(name) == 1 else f"{name} ({stage})",
            [cell_of(layer, own[layer]) if layer in own else Cell() for layer in layers],
        )
        for stage, models in stages.items()
        for name, own in models.items()
    )
    return [column for column in made if any(it.text != NOT_MEASURED for it in column.cells)]


def _error_groups(report: Report, layers: list[Layer]) -> Iterator[Group]:
    totals, owns = (
        gathered(report, layers, Source(None, it)) for it in ("sqnr_db", "local_sqnr_db")
    )
    stepwise = [it for it in totals if report.results[it].summary.get("against") == "previous"]
    whole = [it for it in totals if it not in stepwise]
    for stage in (*whole, *stepwise):
        models, is_whole = totals[stage], stage in whole
        suffix = ", dB" + f" ({stage})" * (len(whole if is_whole else stepwise) > 1)
        reference = next(iter(next(iter(models.values())).values()))[0].reference
        own = _columns(
            layers, {stage: models}, lambda at, items: worst_cell([*filter(at.ends_with, items)])
        )
        if is_whole:
            title, meaning = f"Against {reference}", _MEANINGS["Against"].format(reference)
        else:
            steps = " → ".join([reference, *models])
            title, meaning = "Each step", _MEANINGS["Each step"].format(steps)
        yield Group(title + suffix, meaning, own, samples=_samples(report, {stage: models}))
        if is_whole or not whole:
            own = _columns(layers, {stage: owns[stage]}, _own)
            # The forms of one quantized model have nearly the same error, so the last will do.
            own = own[-1:] if stepwise and whole else own
            samples = _samples(report, {stage: owns[stage]})
            yield Group(f"Own{suffix}", _MEANINGS["Own"], own, samples=samples)


def _samples(report: Report, stages: dict[str, dict[str, ByLayer]]) -> str:
    """Layers are often measured on fewer samples than the task's score, so each group says so."""
    counts = {
        it.samples or report.results[stage].summary.get("samples")
        for stage, models in stages.items()
        for own in models.values()
        for items in own.values()
        for it in items
        if it.ranked is not None
    }
    known = sorted(it for it in counts if isinstance(it, int))
    return f"{known[0]} to " * (len(known) > 1) + counted(known[-1], "sample") if known else ""


def whole_layer(items: list[Measurement]) -> list[Measurement]:
    """A layer's sensitivity as a whole, without that of only its weights or its activations."""
    return [it for it in items if it.part in ("", "kernel")] or items


def worst_cell(items: list[Measurement]) -> Cell:
    """The cell for the worst of a layer's measurements, if it has several outputs or parts."""
    known = (it for it in items if it.ranked is not None)
    it = min(
        known, key=lambda it: (it.ranked or 0) * (1 if it.higher_is_better else -1), default=None
    )
    if it is None:
        return Cell(hint=_listed(each.reason for each in items))
    text, hint = _STATES.get(it.state or "") or (
        it.text or figure_text(it.value, it.unit, False),
        it.note,
    )
    shade = min(max(1 - (it.ranked or 0) / _SHADED_DB, 0), 1) if it.unit == "dB" else 0
    return Cell(
        "≈" * it.estimated + text, it.ranked, "An estimate" if it.estimated else hint, shade
    )


def _own(layer: Layer, items: list[Measurement]) -> Cell:
    if whole := [it for it in items if layer.is_all_of(it)]:
        return worst_cell(whole)
    return Cell(
        hint="This model does not fuse these layers. Open the row to see each layer's error"
    )


def _worst(layer: Layer, items: list[Measurement]) -> Cell:
    return worst_cell(items)


def _kernel(layer: Layer, items: list[Measurement]) -> Cell:
    flag = "float" if any(it.note for it in items) else None
    text = (_listed(it.text for it in items) or NOT_MEASURED) + " (float)" * bool(flag)
    return Cell(text, hint=_listed(it.reason for it in items), flag=flag)


def _place(layer: Layer, items: list[Measurement]) -> Cell:
    text = _listed(f"{DEVICES.get(it.text or '', it.text)} {it.note or ''}".strip() for it in items)
    flag = "off" if any(it.text != "accelerator" for it in items) else None
    return Cell(text or NOT_MEASURED, hint=_listed(it.reason for it in items), flag=flag)


def _scale(layer: Layer, rows: list[Row]) -> Cell:
    known = [row for row in rows if row.get("scale") is not None]
    outputs = [it for it in known if it.get("part", "outputs") == "outputs" and layer.ends_with(it)]
    own = outputs or [row for row in known if row.get("part") == "inputs"]
    scale = max((row["scale"] for row in own), default=None)
    return Cell("in " * bool(own and not outputs) + cell("scale", scale), scale)


def _time(layer: Layer, rows: list[Row]) -> Cell:
    total = sum(row["self_ms"] for row in rows)
    share = sum(row.get("share") or 0 for row in rows)
    text, hint = f"{total:.3f}" if total < 10 else f"{total:,.1f}", f"{share:.1%} of the time"
    if others := [
        name for row in rows for name in place_of(row).covers if name not in layer.covers
    ]:
        text, hint = f"{text}+", f"{hint}, with {', '.join(others)}"
    return Cell(text, total, hint)


def _memory(layer: Layer, rows: list[Row]) -> Cell:
    held = [it["live_bytes"] for it in rows if layer.ends_with(it) and it["live_bytes"] is not None]
    return Cell(size(max(held)), max(held)) if held else Cell()


def _with_bars(columns: list[Column]) -> list[Column]:
    """Give each cell a bar. All columns share one scale, so that models can be compared."""
    most = max((it.order or 0 for own in columns for it in own.cells), default=0) or math.inf
    return [
        Column(own.name, [replace(it, shade=(it.order or 0) / most) for it in own.cells])
        for own in columns
    ]


def _listed(values: Iterable[str | None]) -> str | None:
    return ", ".join(filter(None, dict.fromkeys(values))) or None
