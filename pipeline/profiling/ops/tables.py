"""The rows of a merged profile, the costliest first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from pipeline.core.results import Row
from pipeline.profiling.ops.merging import Merged, Tally

Name = TypeVar("Name")


def layer_rows(merged: Merged) -> list[Row]:
    rows = []
    for (layer, call), tally in costliest_first(merged.layers):
        first, by_kernel = tally.first, tally.by_kernel
        assert first is not None
        # A layer is known by the kernel that computes, even where its conversions cost more.
        kernel, role = max(by_kernel, key=lambda k: (k[1] in ("integer", "float"), by_kernel[k]))
        converting = tally.by_role["conversion"] / merged.steps
        rows.append(
            {
                "layer": layer,
                "call": call,
                "op": first.op if first.covers else "",
                "kernel": kernel,
                "role": role if merged.knows_roles else None,
                **merged.figures(tally),
                "conversion_ms": converting if merged.knows_roles else None,
                "covers": list(first.covers),
                "reason": tally.uncounted,
            }
        )
    return rows


def operator_rows(merged: Merged) -> list[Row]:
    return [
        {"kernel": kernel, "role": role if merged.knows_roles else None, **_figures(merged, tally)}
        for (kernel, role), tally in costliest_first(merged.operators)
    ]


def shape_rows(merged: Merged) -> list[Row]:
    return [
        {"layer": layer, "call": call, "kernel": kernel, "shapes": shapes, **_figures(merged, own)}
        for (layer, call, kernel, shapes), own in costliest_first(merged.shapes)
    ]


def costliest_first(tallies: Mapping[Name, Tally]) -> list[tuple[Name, Tally]]:
    return sorted(tallies.items(), key=lambda item: -item[1].total_ms)


def _figures(merged: Merged, tally: Tally) -> dict[str, Any]:
    count, rest = divmod(tally.count, merged.steps)
    calls = tally.count / merged.steps if rest else count
    return {"calls": calls, **merged.figures(tally), "reason": tally.uncounted}
