"""Words the findings about quantized layers that run on float kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pipeline.analysis.kernels.causes import CAUSES
from pipeline.analysis.kernels.layers import LayerKernel
from pipeline.core.results import Finding
from pipeline.report.formats import counted

_LAYERS_NAMED = 6


def fallback_findings(name: str, layers: Sequence[LayerKernel]) -> list[Finding]:
    """One for each cause. It is only a note unless a conv or a matrix product is among them."""
    by_cause: dict[str, list[LayerKernel]] = defaultdict(list)
    for layer in layers:
        for cause in layer.causes:
            by_cause[cause].append(layer)
    findings = []
    for key, own in by_cause.items():
        own.sort(key=lambda layer: not layer.is_heavy)
        verb = "runs on a float kernel" if len(own) == 1 else "run on float kernels"
        heavy = sum(layer.is_heavy for layer in own)
        # The summary's `quantized_layers` counts only these.
        among = (
            f", {heavy} of them with a conv or a matrix product," if 0 < heavy < len(own) else ""
        )
        findings.append(
            Finding(
                code="float_fallback",
                severity="warning" if own[0].is_heavy and not CAUSES[key].is_by_design else "info",
                model=name,
                layer=own[0].key.layer,
                message=f"{counted(len(own), 'quantized layer')}{among} {verb} "
                f"({listed(layer.covers[0] for layer in own)}): {CAUSES[key].reason}",
                advice=CAUSES[key].remedy,
            )
        )
    return findings


def listed(layers: Iterable[str]) -> str:
    names = list(dict.fromkeys(layers))
    rest = len(names) - _LAYERS_NAMED
    return ", ".join(names[:_LAYERS_NAMED]) + (f" and {rest} more" if rest > 0 else "")
