"""What opens under a layer's row: its figures in full, its histograms and its channels' ranges."""

from __future__ import annotations

import base64
import gzip
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pipeline.core.results import Row
from pipeline.report.formats import NOT_MEASURED, cell
from pipeline.report.views.column_help import column_meanings
from pipeline.report.views.page import layers as join
from pipeline.report.views.page.layers import Layer, Source
from pipeline.report.views.templating import split_at_code

_LEAST_SHARE = 1e-4
_ERROR = ("sqnr_db", "local_sqnr_db", "cosine", "max_abs_error", "max_steps", "state", "reason")
_KL = ("bits", "predicted_kl", "kl")
_GRID = ("dtype", "scale", "zero_point", "range_min", "range_max", "min", "max", "clipped")
_TABLES: tuple[tuple[str, Source, tuple[str, ...]], ...] = (
    ("Error", join.ERRORS, ("reference", "output", *_ERROR)),
    ("Not compared", join.UNMATCHED, ("reference", "reason")),
    ("Weights", join.WEIGHTS, ("reference", "name", "sqnr_db", "cosine", "max_steps", "state")),
    (
        "Sensitivity",
        join.SENSITIVITY,
        (*_KL, "part", "balanced_sqnr_db", "ruined", "sqnr_db", "error_share", "exact", "reason"),
    ),
    (
        "Advice",
        join.ADVICE,
        ("evidence", "override_text", "gain_db", "gain_is_estimate", "speed_cost", "reason"),
    ),
    ("Quantizers", join.QUANTIZERS, ("part", *_GRID, "range_used", "peak_ratio", "reason")),
    ("Statistics", join.STATS, ("part", "output", "shape", "min", "max", "mean", "var", "reason")),
    ("Kernel", join.KERNELS, ("kernel", "integer", "other_kernels", "conversions", "reason")),
    ("Saturation", join.SATURATION, ("overflows", "wrong_share", "sqnr_db", "reason")),
    ("Placement", join.PLACEMENT, ("ops", "device", "partition", "macs", "reason")),
    ("Time", join.TIMES, ("kernel", "role", "self_ms", "share", "conversion_ms", "flops")),
    ("Memory", join.MEMORY, ("batch_size", "weight_bytes", "output_bytes", "live_bytes", "reason")),
)


class _Level(NamedTuple):
    bars: int  # in one plot of channels
    plots: int  # of each kind, for one layer
    note: str


_MERGED = "To keep this page small, "
_LEVELS = (
    _Level(256, 24, ""),
    _Level(32, 6, f"{_MERGED}at most 6 plots of each kind are shown. The CSV files have them all."),
    _Level(16, 2, f"{_MERGED}at most 2 plots of each kind are shown. The CSV files have them all."),
    _Level(0, 0, f"{_MERGED}no plots are shown. The CSV files have their figures."),
)


def packed_details(layers: Sequence[Layer], most_bytes: int) -> str:
    """Compress all layers' details for the page, with fewer plots if they exceed `most_bytes`."""
    words = [_words(layer) for layer in layers]
    meanings = {
        title: column_meanings(str(source.kind), ("model", "layer", *columns))
        for title, source, columns in _TABLES
    }
    for level in _LEVELS:
        rows = [own | _plots(layer, level) for own, layer in zip(words, layers, strict=True)]
        text = _packed({"layers": rows, "meanings": meanings, "note": level.note})
        if len(text) <= most_bytes:
            break
    return text


def _packed(content: Any) -> str:
    """For `unpacked` in page.js. It is compressed, since layers' names fill most of it."""
    text = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _words(layer: Layer) -> dict[str, Any]:
    findings = dict.fromkeys((f.severity, f.code, f.message, f.advice) for f in layer.findings)
    return {
        "covers": layer.covers,
        "call": layer.call,
        "source": layer.source_line,
        "findings": [
            (severity, code, split_at_code(f"{message.removesuffix('.')}."), split_at_code(advice))
            for severity, code, message, advice in findings
        ],
        "tables": list(_tables(layer)),
    }


def _tables(layer: Layer) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """The title, header and rows of each of a layer's tables, without its empty columns."""
    for title, source, columns in _TABLES:
        rows = layer.rows(source)
        is_by_member = any(row["layer"] != layer.name for row in rows)
        texts = {
            name: [cell(name, row.get(name)) for row in rows]
            for name in ("model", *["layer"] * is_by_member, *columns)
        }
        shown = {name: own for name, own in texts.items() if set(own) - {NOT_MEASURED, "", "ok"}}
        if shown:
            lines = dict.fromkeys(zip(*shown.values(), strict=True))
            yield title, list(shown), [list(line) for line in lines]


def _plots(layer: Layer, level: _Level) -> dict[str, Any]:
    quantizers, stats = layer.rows(join.QUANTIZERS), layer.rows(join.STATS)
    by_tensor: dict[str, list[Row]] = defaultdict(list)
    for row in layer.rows(join.CHANNELS):
        by_tensor[_title(layer, row)].append(row)
    histograms = [_histogram(layer, row) for row in (*quantizers, *stats) if row.get("histogram")]
    ranges = [_quantizer_channels(layer, row) for row in quantizers if row.get("part") != "bias"]
    ranges += [
        {"title": title, "low": [r["min"] for r in rows], "high": [r["max"] for r in rows]}
        for title, rows in by_tensor.items()
    ]
    channels = [_merged(each, level.bars) for each in list(filter(None, ranges))[: level.plots]]
    return {"histograms": histograms[: level.plots], "channels": channels}


def _title(layer: Layer, row: Row) -> str:
    part = str(row.get("part"))
    tensor = row.get("output") or (part if part == "weights" else part.removesuffix("s"))
    tensor = f"output {tensor}" if row.get("output") and part == "outputs" else tensor
    member = "" if row["layer"] == layer.name else f" of {row['layer']}"
    return f"{row['model']}: {tensor}{member}"


def _histogram(layer: Layer, row: Row) -> dict[str, Any]:
    is_quantizer = "quant_min" in row
    before = " before quantization" if is_quantizer and row.get("clipped") is not None else ""
    share = row.get("clipped") or 0
    clipped = f"{cell('clipped', share) if share >= _LEAST_SHARE else 'under 0.01%'} clipped"
    return {
        "title": _title(layer, row) + before,
        "counts": row["histogram"],
        "low": _short(row["histogram_low"], 7),
        "high": _short(row["histogram_high"], 7),
        "range": None if row.get("range_min") is None else _range(row),
        "note": ", ".join(filter(None, (row.get("dtype"), clipped if share else None))),
        "is_widest": bool(row.get("scales")),  # with a scale per channel, the widest range is shown
    }


def _range(row: Row) -> list[float | None]:
    return [_short(row["range_min"], 7), _short(row["range_max"], 7)]


def _quantizer_channels(layer: Layer, row: Row) -> dict[str, Any] | None:
    plot: dict[str, Any] = {"title": _title(layer, row)}
    if row.get("channel_min"):
        plot |= {"low": row["channel_min"], "high": row["channel_max"]}
    if row.get("scales") and row.get("zero_points"):
        grids = list(zip(row["scales"], row["zero_points"], strict=True))
        for name, end in (("floor", row["quant_min"]), ("ceiling", row["quant_max"])):
            plot[name] = [None if scale is None else (end - zero) * scale for scale, zero in grids]
    elif "low" in plot and row.get("range_min") is not None:
        plot["range"] = _range(row)
    return plot if len(plot) > 1 else None


def _merged(plot: dict[str, Any], bars: int) -> dict[str, Any]:
    """Neighbouring channels share a bar that spans them all, so an outlier still stands out."""
    count = len(plot.get("low") or plot["floor"])
    width = math.ceil(count / bars)
    picks: dict[str, Callable[..., Any]] = {"low": min, "high": max, "floor": min, "ceiling": max}
    merged = {
        name: [
            _short(pick((v for v in plot[name][at : at + width] if v is not None), default=None), 3)
            for at in range(0, count, width)
        ]
        for name, pick in picks.items()
        if name in plot
    }
    return plot | merged | {"count": count, "width": width}


def _short(value: float | None, digits: int) -> float | None:
    return None if value is None else float(f"{value:.{digits}g}")
