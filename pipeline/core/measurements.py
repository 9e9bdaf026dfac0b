"""The standard measurements, and making measurements from the rows of a table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.core.results import About, Measurement, Row

DEVICES = ("unsupported", "cpu", "accelerator")  # where a layer may be placed, the worst first
_FIELDS = ("reference", "layer", "call", "covers", "reason", "noise", "simulated", "samples")
RUN_CONDITIONS = ("runtime", "device", "batch_size", "threads", "context_length")
_TIMING = ("hardware", *RUN_CONDITIONS, "provider", "sample_shapes", "timer", "sync", "cuda_graph")
_CONDITIONS: dict[object, tuple[str, ...]] = {
    "speed": _TIMING,
    "memory": RUN_CONDITIONS,
    "kernels": ("device",),
    "placement": ("target",),
}


@dataclass(frozen=True)
class Standard:
    """What a measurement of this name means, whichever analysis makes it."""

    label: str
    unit: str
    about: About
    higher_is_better: bool = True
    relative: bool = False
    read: Callable[[Row], Row] | None = None  # reads it from a row that has no column of its name


def _sqnr(column: str, state: str = "state") -> Callable[[Row], Row]:
    def read(row: Row) -> Row:
        is_infinite = row.get(state) in ("identical", "nonfinite")
        return {"value": row.get(column), "state": row[state] if is_infinite else None}

    return read


def _sensitivity(row: Row) -> Row:
    """The figure that the layers are ranked by."""
    column = "balanced_sqnr_db" if "balanced_sqnr_db" in row else "sqnr_db"
    part = "" if row.get("part") == "both" else row.get("part") or ""
    return _sqnr(column)(row) | {"estimated": not row.get("exact"), "part": part}


def _layer_kl(row: Row) -> Row:
    is_measured = row["kl"] is not None
    return {"value": row["kl" if is_measured else "predicted_kl"], "estimated": not row["exact"]}


def _kernel(row: Row) -> Row:
    note = "float" if row.get("causes") else None
    return {"value": row.get("integer"), "text": row.get("kernel"), "note": note}


def _device(row: Row) -> Row:
    note = None if row.get("partition") is None else str(row["partition"])
    return {"value": DEVICES.index(row["device"]), "text": row["device"], "note": note}


STANDARD = {
    "accuracy": Standard("accuracy", "fraction", "quality"),
    "agreement": Standard("agreement", "fraction", "quality", relative=True),
    "sqnr_db": Standard("SQNR", "dB", "quality", True, True, _sqnr("sqnr_db")),
    "worst_channel_sqnr_db": Standard("worst channel", "dB", "quality", relative=True),
    "output_sqnr_db": Standard("SQNR", "dB", "other", True, True, _sqnr("sqnr_db")),
    "local_sqnr_db": Standard(
        "own SQNR", "dB", "other", True, True, _sqnr("local_sqnr_db", "local_state")
    ),
    "sensitivity_db": Standard("sensitivity", "dB", "other", True, True, _sensitivity),
    "sensitivity_kl": Standard("KL alone", "", "other", False, True, _layer_kl),
    "speedup": Standard("speed-up", "×", "speed", relative=True),
    "common_speedup": Standard("common speed-up", "×", "speed", relative=True),
    "median_ms": Standard("median time", "ms", "speed", False),
    "min_ms": Standard("fastest call", "ms", "speed", False),
    "iqr_ms": Standard("spread", "ms", "speed", False),
    "p90_ms": Standard("90th percentile", "ms", "speed", False),
    "fps": Standard("samples a second", "", "speed"),
    "decode_tokens_per_s": Standard("decode", "tokens/s", "speed"),
    "prefill_tokens_per_s": Standard("prefill", "tokens/s", "speed"),
    "prefill_speedup": Standard("prefill speed-up", "×", "speed", relative=True),
    "first_token_ms": Standard("first token", "ms", "speed", False),
    "process_peak_bytes": Standard("peak of the process", "bytes", "memory", False),
    "partitions": Standard("partitions", "count", "placement", False),
    "mac_share": Standard("MACs accelerated", "fraction", "placement"),
    "device": Standard("placement", "", "placement", read=_device),
    "integer_kernels": Standard("integer kernels", "count", "kernels"),
    "quantized_layers": Standard("quantized layers", "count", "kernels"),
    "kernel": Standard("kernel", "", "kernels", read=_kernel),
    "default_peak_bytes": Standard("peak memory", "bytes", "memory", False),
    "peak_bytes": Standard("memory in use", "bytes", "memory", False),
    "file_bytes": Standard("size on disk", "bytes", "size", False),
    "size_bytes": Standard("tensors", "bytes", "size", False),
}
TIMINGS = ("speedup", "median_ms", "min_ms", "iqr_ms", "p90_ms", "fps")


def conditions_text(own: Row) -> str:
    """Describes the conditions of a measurement, such as its runtime, device and batch size."""
    threads = own.get("threads") and f"{own['threads']} thread{'s' * (own['threads'] != 1)}"
    batch = own.get("batch_size") and f"batch {own['batch_size']}"
    context = own.get("context_length") and f"context {own['context_length']}"
    parts = own.get("target"), own.get("runtime"), own.get("device"), batch, threads, context
    return ", ".join(map(str, filter(None, parts)))


def measured(rows: Iterable[Row], *names: str, **fields: Any) -> list[Measurement]:
    """Makes a `Measurement` from each row, for each of the column `names`.

    A row gives the value in the column NAME, and its interval in NAME_low and NAME_high. The row's
    `model`, `reference`, `layer`, `call`, `covers`, `output`, `reason` and `samples` are copied
    too. Give a value that you could not measure as None, with a `reason`; a limit on it fails.

    `fields` apply to every measurement, such as `unit`, `higher_is_better`, further `conditions`,
    or the `tolerance` for `diff`.
    """
    return [it for row in rows for it in _of_row(row, names, fields)]


def _of_row(row: Row, names: tuple[str, ...], fields: Row) -> Iterator[Measurement]:
    shared = {key: row[key] for key in _FIELDS if row.get(key) is not None}
    shared["part"] = f"output {row['output']}" if row.get("output") else ""
    for name in names:
        own = {
            "value": row.get(name),
            "low": row.get(f"{name}_low"),
            "high": row.get(f"{name}_high"),
        }
        if known := STANDARD.get(name):
            own |= {
                key: getattr(known, key)
                for key in ("unit", "about", "higher_is_better", "relative")
            }
            own |= known.read(row) if known.read else {}
        own = shared | own | fields
        # In a layer's row, a column such as `device` is a result and not a condition.
        keys = () if "layer" in row else _CONDITIONS.get(own.get("about", "other"), ())
        conditions = {key: row.get(key) for key in keys} | fields.get("conditions", {})
        own["conditions"] = {key: it for key, it in conditions.items() if it is not None}
        yield Measurement(name=name, model=row["model"], **own)
