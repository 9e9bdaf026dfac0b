"""The findings about quantized layers that run on float kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pipeline.analysis.inputs import on_this_processor
from pipeline.core.results import Finding
from pipeline.models.base import Model
from pipeline.quantize.simulator.onnx_functions import FUNCTIONS
from pipeline.report.formats import counted
from pipeline.runtimes.base import NotMeasuredError
from pipeline.runtimes.readings import Kernels, LayerKernel, is_heavy, renamed

_LAYERS_NAMED = 6


def read_kernels(model: Model) -> Kernels:
    """The model's kernels, under the user's names for its layers."""
    found, names = model.backend.kernels(model), model.name_map
    nodes = [replace(node, layer=node.layer and names(node.layer)) for node in found.nodes]
    layers = [renamed(it, names) for it in found.layers]
    for layer in layers if model.form == "onnx" else ():
        if layer.float_kind == "no_integer_form" and layer.op not in FUNCTIONS:
            layer.float_kind = "unknown_operator"
    return replace(found, layers=layers, nodes=nodes)


def kernel_summary(name: str, model: Model) -> tuple[dict[str, Any], list[Finding]]:
    """Count the quantized layers that get integer kernels here, and warn about the others.

    The warnings are identical to those of `kernels`, so a report shows each only once.
    """
    try:
        found = read_kernels(model)
    except NotMeasuredError:
        return {}, []
    findings = on_this_processor(fallback_findings(name, found), model)
    return found.counts, [it for it in findings if it.severity != "info"]


def fallback_findings(name: str, kernels: Kernels) -> list[Finding]:
    """One finding for each cause. It is a warning only if a conv or a matrix product is
    affected."""
    by_cause: dict[str, list[LayerKernel]] = defaultdict(list)
    for layer in kernels.layers:
        for key in layer.causes:
            by_cause[key].append(layer)
    findings = []
    for key, own in by_cause.items():
        cause = kernels.causes[key]
        own.sort(key=lambda layer: not is_heavy(layer.op))
        verb = "runs on a float kernel" if len(own) == 1 else "run on float kernels"
        heavy = sum(is_heavy(layer.op) for layer in own)
        # The summary's `quantized_layers` counts only convs and matrix products.
        among = (
            f", {heavy} of them with a conv or a matrix product," if 0 < heavy < len(own) else ""
        )
        findings.append(
            Finding(
                code="float_fallback",
                severity="warning" if heavy and not cause.is_by_design else "info",
                model=name,
                layer=own[0].layer,
                call=own[0].call,
                covers=own[0].covers,
                cause=key,
                message=f"{counted(len(own), 'quantized layer')}{among} {verb} instead of in "
                f"integers ({listed(layer.covers[0] for layer in own)}): {cause.reason}",
                advice=cause.remedy,
            )
        )
    return findings


def listed(layers: Iterable[str]) -> str:
    names = list(dict.fromkeys(layers))
    rest = len(names) - _LAYERS_NAMED
    return ", ".join(names[:_LAYERS_NAMED]) + (f" and {rest} more" if rest > 0 else "")
