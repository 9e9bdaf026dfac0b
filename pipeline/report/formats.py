"""How values look in every view, and what each column means."""

from __future__ import annotations

import json
from typing import Any

NOT_MEASURED = "–"  # noqa: RUF001

COLUMN_HELP = {
    "accuracy": "Share of predictions that match the labels",
    "agreement": "Share of predictions that match the reference's",
    "call": "Which call of the layer, from 0",
    "calls": "Calls in one forward pass",
    "cosine": "Cosine between all elements of the two tensors; blind to scale",
    "covers": "The float model's layers that this row stands for",
    "fps": "Samples per second, from the median",
    "iqr_ms": "Spread of the middle half of the timings",
    "isolated": "Timed in a process of its own",
    "kl": "KL divergence of the softmax over the channel axis",
    "l1": "Mean absolute error",
    "local_channel_sqnr_db": "The layer's own SQNR in its median channel",
    "local_max_steps": "The layer's own largest error, in steps",
    "local_sqnr_db": "SQNR of this layer alone, when both sides get the same input",
    "local_state": "Why the local figures are empty, if they are",
    "max_abs_error": "Largest absolute error",
    "max_steps": "Largest error, in steps of the candidate's quantizer",
    "mismatches": "Integers that differ",
    "mse": "Mean squared error",
    "nonfinite": "Values left out because they are NaN or infinite on either side",
    "other_cores": "Cores that other programs kept busy during the timing",
    "partition": "The piece of the graph that the accelerator runs in one go",
    "reference": "The model that this one is held against",
    "sample_ms": "Median time for a batch, divided by the batch size",
    "scale": "One step of the candidate's quantizer",
    "simulated": "Quantization is imitated in float, so this is not int8 speed",
    "size_bytes": "Stored tensors, at their stored precision",
    "speedup": "The reference's median time over this model's",
    "speedup_high": "Upper end of the 95% interval",
    "speedup_low": "Lower end of the 95% interval",
    "sqnr_db": "Signal over error, in dB. Each 6 dB halves the error",
    "state": "Why figures are empty, if they are",
}


def printable(text: str) -> str:
    """On one line, with no control characters that a terminal would act on."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def cell(column: str, value: Any) -> str:
    if value is None:
        return NOT_MEASURED
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value) or NOT_MEASURED
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, int | float):
        return str(value)
    if column in ("accuracy", "agreement"):
        return f"{value:.1%}"
    if column == "size_bytes":
        return size(value)
    if isinstance(value, int):
        return f"{value:,}"
    if column.endswith(("_db", "_steps")):
        return f"{value:.1f}"
    if column.startswith("speedup"):
        return f"{value:.2f}×"
    if column == "cosine":
        return f"{value:.5f}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
