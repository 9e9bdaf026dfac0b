"""How values look in every view, and what each column means."""

from __future__ import annotations

import json
import math
from typing import Any

NOT_MEASURED = "–"  # noqa: RUF001
_BARS, _MAX_BARS = "▁▂▃▄▅▆▇█", 32

COLUMN_HELP = {
    "accelerated_macs": "Those of the MACs that the accelerator would do",
    "accuracy": "Share of predictions that match the labels",
    "activation_bytes": "The most that the run had allocated at once: outputs and scratch memory",
    "agreement": "Share of predictions that match the reference's",
    "allocated_bytes": "Memory allocated in one step, freed or not",
    "assumed": "The model does not state this type; the target's compiler would choose it",
    "boundary_bytes": "All bytes that enter and leave the partitions for one batch",
    "bytes_in": "Bytes that enter the partition for one batch",
    "bytes_out": "Bytes that leave the partition for one batch",
    "calibrated": "Whether the quantizer has seen data",
    "call": "Which call of the layer, from 0",
    "calls": "Calls in one forward pass",
    "cause": "The kind of reason",
    "causes": "What keeps this quantized layer from an integer kernel",
    "changes": "How the trial's recipe differs from the one that the search began with",
    "chosen": "Whether this is the model that was saved",
    "clipped": "Share of values over half a step outside the quantizer's range",
    "clipping_sqnr_db": "The SQNR that clipping alone leaves",
    "conversion_ms": "The part of self_ms spent in quantizing and dequantizing",
    "conversion_share": "Share of the time spent in quantizing and dequantizing",
    "conversions": "The quantizing, rescaling and layout changes that this layer needs",
    "cosine": "Cosine between all elements of the two tensors; blind to scale",
    "count": "Finite values, over all samples",
    "covers": "The float model's layers that this row stands for",
    "cuda_graph": "Timed as the replay of a captured CUDA graph",
    "dims": "The tensor's shape for one batch",
    "dynamic": "Its range is worked out anew for each batch",
    "error_share": "This row's part of the squared error at the output",
    "evidence": "What was seen that points to the cause",
    "exact": "Measured, and not estimated from gradients",
    "first_call_ms": "The first call alone, with any compiling; no part of the other figures",
    "float_share": "Share of the time in kernels that compute on floats",
    "flops": "Twice the multiply-accumulates of convs and matrix products, in one step",
    "fps": "Samples per second, from the median",
    "gain_db": "What the whole model's output SQNR gained from the override, in simulation",
    "histogram": "Counts in even bins from histogram_low to histogram_high, drawn on a log scale",
    "host_ms": "The host's time in launching the kernels on the GPU",
    "index": "The sample's position in the whole data source",
    "input_bytes": "The tensors that it is given",
    "input_shapes": "The shapes that the model was judged at",
    "integer": "Whether the kernel computes on integers",
    "integer_share": "Share of the time in kernels that compute on quantized values",
    "iqr_ms": "Spread of the middle half of the timings",
    "isolated": "Measured in a process of its own",
    "kernel": "What the runtime really runs",
    "kl": "KL divergence of the softmax over the channel axis",
    "l1": "Mean absolute error",
    "live_bytes": "All that the run holds as this layer ends, without weights and the batch",
    "load_ms": "Starting the session, or reading the saved model and moving it to the device",
    "local_channel_sqnr_db": "The layer's own SQNR in its median channel",
    "local_max_steps": "The layer's own largest error, in steps",
    "local_sqnr_db": "SQNR of this layer alone, when both sides get the same input",
    "local_state": "Why the local figures are empty, if they are",
    "mac_share": "Share of the model's MACs",
    "macs": "Multiply-accumulates of convolutions and matrix products, for one batch",
    "max_abs_error": "Largest absolute error",
    "max_steps": "Largest error, in steps of the candidate's quantizer",
    "memory_exponent": "Activations grow as the length to this power: 1 is linear, 2 quadratic",
    "method": "How the figure was obtained",
    "metric": "Your own metric, with only this quantized",
    "mismatches": "Integers that differ",
    "mse": "Mean squared error",
    "no_layer_share": "Share of the time that no layer accounts for",
    "noise": "Why this timing should not be quoted, if there is a reason",
    "nonfinite": "Values left out as NaN or infinite; in a comparison, on either side",
    "on_frontier": "No other point is both better and faster",
    "on_target": "No layer left the accelerator, and it has no more partitions than at the start",
    "origin": "The layer that wrote this input, or the weight's full name",
    "other_cores": "Cores that other programs kept busy during the timing",
    "other_kernels": "The layer's other kernels, such as the Add of a bias",
    "other_share": "Share of the time in moving data, and between kernels",
    "other_side": "Where the tensor comes from, or goes to",
    "output_bytes": "The size of the layer's result",
    "overflows": "Whether the kernel's result is off by more than rounding on this processor",
    "override": "An entry for the recipe's overrides",
    "override_text": "The override, ready to paste into YAML or the command line",
    "part": "Whether the row is about the layer's inputs, outputs or weights",
    "partition": "The piece of the graph that the accelerator runs in one go",
    "partitions_left": "Partitions after this step and those above it",
    "partitions_saved": "Partitions that this step merges away",
    "peak_bytes": "Weights, inputs and activations together, at the highest point of a run",
    "peak_channel": "The channel with the largest values",
    "peak_ratio": "That channel's peak over the one that 9 in 10 other channels stay under",
    "peak_weight": "The largest magnitude among the int8 weights",
    "pool_size": "Different batches that the timed calls rotate through",
    "provider": "The onnxruntime execution provider that ran it",
    "provider_share": "Share of the graph's nodes that the provider took",
    "range_max": "The greatest value that the quantizer can hold",
    "range_min": "The least value that the quantizer can hold",
    "range_used": "Share of the quantizer's range that the values span",
    "reference": "The model that this one is held against",
    "resident_bytes": "How far the process's resident set rose, as a check on the activations",
    "role": "Whether the kernel computes on integers or floats, converts, or does neither",
    "sample_ms": "Median time for a batch, divided by the batch size",
    "saturated": "Share of values that end up at a non-zero end of the range",
    "scale": "One step of this model's quantizer; the largest, if it has several",
    "scales": "The scale of each channel",
    "self_ms": "Mean time in one step, under the profiler",
    "shape": "With all samples in one batch; null where an axis varies",
    "share": "This row's part of the whole time",
    "simulated": "Quantization is imitated in float, so this is not int8 speed",
    "size_bytes": "Stored tensors, at their stored precision",
    "source": "The line of the model's code that makes the call",
    "speed_cost": "What the override takes from the model's speed",
    "speedup": "The reference's median time over this model's",
    "speedup_high": "Upper end of the 95% interval",
    "speedup_low": "Lower end of the 95% interval",
    "sqnr_after_db": "The whole model's output SQNR with the override",
    "sqnr_db": "Signal over error, in dB. Each 6 dB halves the error",
    "state": "Why figures are empty, if they are",
    "std_ms": "Standard deviation between steps",
    "time_exponent": "Time grows as the length to this power: 1 is linear, 2 quadratic",
    "together": "Some of these help only when others are replaced with them",
    "total_ms": "Time in all profiled steps",
    "trial": "One recipe that the search tried",
    "ucl_ms": "Upper control limit: the mean plus three standard deviations",
    "var": "Mean squared distance from the mean",
    "verdict": "Faster or slower only when the interval leaves out 1 and the gap is 5% or more",
    "weight_bytes": "Stored tensors as they are held in memory, each counted once",
    "worst_exact": "The exact value where the kernel is furthest off",
    "worst_real": "What the kernel gave there",
    "wrong_share": "Share of values that differ from the exact result by more than rounding",
    "zero_point": "The integer that stands for zero",
}


def printable(text: str) -> str:
    """On one line, with no control characters that a terminal would act on."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def cell(column: str, value: Any) -> str:
    if value is None:
        return NOT_MEASURED
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list) and value and column in _NUMBER_LISTS and _are_numbers(value):
        return _NUMBER_LISTS[column](value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value) or NOT_MEASURED
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, int | float):
        return str(value)
    if column in ("clipped", "saturated", "range_used", "wrong_share", "mac_share"):
        return f"{100 * value:.3g}%"
    if column in ("accuracy", "agreement", "share") or column.endswith("_share"):
        return f"{value:.1%}"
    if column.endswith("_bytes"):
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


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _bars(counts: list[float]) -> str:
    """On a log scale, since the thin tails are what sets a range. A dot is an empty bin."""
    width = math.ceil(len(counts) / _MAX_BARS)
    merged = [sum(counts[start : start + width]) for start in range(0, len(counts), width)]
    top = math.log1p(max(*merged, 1))
    return "".join(
        _BARS[round(math.log1p(count) / top * (len(_BARS) - 1))] if count > 0 else "·"
        for count in merged
    )


def _span(values: list[float]) -> str:
    return f"{min(values):.3g} to {max(values):.3g} ({len(values):,})"


# The JSON and CSV files hold these in full.
_NUMBER_LISTS = {"histogram": _bars, "scales": _span, "zero_points": _span}


def size(count: float) -> str:
    if count < 0:
        return f"-{size(-count)}"
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
