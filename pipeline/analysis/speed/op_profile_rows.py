"""One model's rows and findings in `profile_ops`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pipeline.core.results import NO_LAYER, Finding, Row
from pipeline.models.base import Model
from pipeline.profiling.ops import tables
from pipeline.profiling.ops.events import Window
from pipeline.profiling.ops.merging import Merged
from pipeline.profiling.ops.plan import Plan


class ModelProfile:
    def __init__(
        self, name: str, model: Model, plan: Plan, batch_size: int, windows: Sequence[Window]
    ) -> None:
        self._name, self._model, self._plan, self._batch_size = name, model, plan, batch_size
        self._provider = windows[0].facts.get("provider")
        self.merged = Merged(windows)

    def tables(self) -> dict[str, list[Row]]:
        labels = {"device": self._model.device, "simulated": self._model.simulated}
        own = {
            "totals": [self._totals()],
            "layers": [row | labels for row in tables.layer_rows(self.merged)],
            "operators": tables.operator_rows(self.merged),
            "shapes": tables.shape_rows(self.merged),
            "not_measured": [{"figure": f, "reason": why} for f, why in self._gaps().items()],
        }
        return {name: [{"model": self._name, **row} for row in rows] for name, rows in own.items()}

    def findings(self) -> Iterator[Finding]:
        if reason := self.merged.not_measured.get("layer"):
            yield Finding(
                code="unnamed_time",
                severity="info",
                model=self._name,
                message=f"{self._no_layer_share():.0%} of the time has no layer: {reason}",
                advice="Profile the module from before `torch.compile`, or read `operators`.",
            )

    def _totals(self) -> Row:
        merged, model = self.merged, self._model
        figures = merged.figures(merged.whole)
        del figures["share"]
        return {
            "runtime": model.runtime,
            "device": model.device,
            "provider": self._provider,
            "threads": self._plan.threads,
            "batch_size": self._batch_size,
            "simulated": model.simulated,
            "steps": merged.steps,
            **figures,
            **({"flops": None} if "flops" in self._gaps() else {}),
            **{f"{role}_share": share for role, share in merged.role_shares().items()},
            "no_layer_share": self._no_layer_share(),
        }

    def _no_layer_share(self) -> float | None:
        own = (tally for (layer, _), tally in self.merged.layers.items() if layer == NO_LAYER)
        return self.merged.share(sum(tally.total_ms for tally in own))

    def _gaps(self) -> dict[str, str]:
        """Why a figure is null, or means less than its name says."""
        merged, detail = self.merged, self._plan.detail
        gaps = dict(merged.not_measured)
        if not detail.memory:
            gaps["allocated_bytes"] = "`memory` is off"
        if not detail.flops:
            gaps["flops"] = "`flops` is off"
        elif merged.whole.uncounted:
            gaps["flops"] = merged.whole.uncounted
        elif "layer" in gaps:
            gaps["flops"] = "the operators that have no layer may hide products"
        elif "flops" not in merged.whole.amounts:
            gaps.setdefault("flops", "it runs no conv and no matrix product")
        if merged.steps == 1:
            gaps["ucl_ms"] = "one step has no spread"
        return gaps
