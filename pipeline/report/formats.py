"""Formats values in the same way for every view."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.core.measurements import STANDARD

NOT_MEASURED = "–"  # noqa: RUF001
_SHARE = re.compile(r"(accuracy(_drop)?|agreement)(_low|_high)?|(.*_)?share")
_METRICS = {
    "miou": "mIoU",
    "rmse": "RMSE",
    "spearman": "Spearman",
    "neighbour_overlap": "neighbour overlap",
    "map": "mAP",
    "detection_agreement": "detection agreement",
    "pearson": "Pearson",
    "tag_agreement": "tag agreement",
    "foreground_agreement": "foreground agreement",
    "entity_f1": "entity F1",
    "entity_agreement": "entity agreement",
    "kl": "KL",
    "kl_p99": "p99 KL",
    "wer": "WER",
    "transcript_wer": "transcript WER",
}
_BARS, _MAX_BARS = "▁▂▃▄▅▆▇█", 32


@dataclass(frozen=True)
class Grid:
    """A small table of text, with a note under it."""

    header: list[str]
    rows: list[list[str]]
    note: str = ""
    labels: int = 0  # how many columns, from the left, say what a row is about
    remarks: int = 0  # how many, from the right, hold free text
    details: Collection[str] = ()  # the columns that are dropped when the screen is narrow

    def without_details(self) -> Grid:
        kept = [at for at, name in enumerate(self.header) if name not in self.details]
        header, *rows = ([row[at] for at in kept] for row in (self.header, *self.rows))
        return replace(self, header=header, rows=rows)


def label(name: str) -> str:
    """The name under which a measurement is shown."""
    return STANDARD[name].label if name in STANDARD else _METRICS.get(name, name)


def figure_text(value: Any, unit: str, with_unit: bool = True) -> str:
    """Formats the value of a measurement for its unit."""
    if not isinstance(value, int | float):
        return NOT_MEASURED if value is None else str(value)
    if math.isinf(value):
        return "identical" if value > 0 else "nonfinite"
    if unit == "bytes":
        return size(value)
    if form := {"fraction": "{:.1%}", "count": "{:,.0f}", "×": "{:.2f}×"}.get(unit):
        return form.format(value)
    if not unit and 0.99 < value < 1:  # cosines differ only in their later digits
        return f"{value:.5f}"
    text = f"{value:z.1f}" if unit == "dB" else _number(value, 3 if unit == "ms" else 4)
    return f"{text} {unit}" if unit and with_unit else text


def _number(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def printable(text: str) -> str:
    """The text on one line, without control characters that a terminal would act on."""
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
    if _SHARE.fullmatch(column):
        return f"{value:.1%}"
    if column.endswith("_bytes"):
        return size(value)
    if isinstance(value, int):
        return f"{value:,}"
    if column.endswith(("_db", "_steps")):
        return f"{value:.1f}"
    if column.removeprefix("prefill_").startswith("speedup"):
        return f"{value:.2f}×"
    if column == "cosine":
        return f"{value:.5f}"
    return _number(value, 3)


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _bars(counts: list[float]) -> str:
    """A histogram as text, on a log scale since the tails set the range. A dot is an empty bin."""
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
_NUMBER_LISTS: dict[str, Callable[[list[float]], str]] = {"histogram": _bars}
_NUMBER_LISTS |= dict.fromkeys(("scales", "zero_points", "channel_min", "channel_max"), _span)


def size(count: float) -> str:
    if count < 0:
        return f"-{size(-count)}"
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def group_name(covers: list[str], call: int | None) -> str:
    """Names a fused group after its first member. The call number is that of its last member."""
    first, *rest = covers
    of_last = f" of {rest[-1]}" if rest else ""
    return first + f" + {len(rest)} fused" * bool(rest) + f" (call {call}{of_last})" * bool(call)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def model_label(row: Mapping[str, Any]) -> str:
    """A model's name for use beside a time. It marks a simulation, whose time is not int8 speed."""
    return f"{row['model']} (simulated)" if row.get("simulated") else str(row["model"])
