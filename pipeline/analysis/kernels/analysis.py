"""`kernels`: the kernel that onnxruntime really runs for each layer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.kernels.census import census_of
from pipeline.analysis.kernels.fallback import fallback_findings
from pipeline.analysis.kernels.layers import LayerKernel, layer_kernels
from pipeline.analysis.kernels.saturation import SaturationRow, saturation_findings, saturation_rows
from pipeline.analysis.lineup import line_up
from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Result, Severity, Table
from pipeline.data.batch import Data
from pipeline.models.base import Model
from pipeline.models.onnx.model import OnnxModel
from pipeline.runtimes.onnxruntime.providers import require_provider
from pipeline.runtimes.onnxruntime.running.graph import RunGraph, running
from pipeline.runtimes.onnxruntime.session_setup import (
    ProviderOptions,
    SessionOptions,
    SessionSetup,
)


@dataclass
class KernelRow:
    model: str
    layer: str
    covers: list[str]
    call: int
    type: str
    op: str
    kernel: str | None
    integer: bool | None
    provider: str | None
    causes: list[str]
    reason: str | None
    other_kernels: list[str]
    conversions: list[str]


@dataclass
class NodeRow:
    model: str
    node: str
    layer: str | None
    call: int | None
    kernel: str
    role: str
    provider: str | None


@dataclass
class _Reading:
    kernels: list[KernelRow] = field(default_factory=list)
    nodes: list[NodeRow] = field(default_factory=list)
    saturation: list[SaturationRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)


@checks_options
def kernels(
    models: Models,
    data: Any,
    *,
    device: str | None = None,
    provider: str | None = None,
    provider_options: ProviderOptions | None = None,
    session_options: SessionOptions | None = None,
) -> Result:
    """Which layers of each ONNX model get integer kernels, why the rest do not, and whether the
    integer ones saturate. Torch models only lend their layer names.

    `device` defaults to where each model is.
    """
    named, stream = line_up(models, data, structure_only=True)
    setup = SessionSetup(provider, provider_options or {}, session_options or {})
    readable = {
        name: _placed(model, device, setup)
        for name, model in named.items()
        if isinstance(model, OnnxModel)
    }
    not_read = {name: _why_no_kernels(named[name]) for name in named if name not in readable}
    findings = [] if readable else [_not_read(*item, "info") for item in not_read.items()]
    readings: dict[str, _Reading] = {}
    for name, model in readable.items():
        try:
            readings[name] = _read(name, model, stream)
        except InputError as error:
            not_read[name] = str(error)
            findings.append(_not_read(name, str(error), "error"))
    parts = readings.values()
    tables: dict[str, Any] = {
        "kernels": Table(KernelRow, (row for part in parts for row in part.kernels)),
        "saturation": Table(SaturationRow, (row for part in parts for row in part.saturation)),
        "nodes": Table(NodeRow, (row for part in parts for row in part.nodes)),
    }
    findings += [finding for part in parts for finding in part.findings]
    summary = {"models": {name: part.summary for name, part in readings.items()}}
    return Result(
        kind="kernels", summary={**summary, "not_read": not_read}, tables=tables, findings=findings
    )


def _placed(model: OnnxModel, device: str | None, setup: SessionSetup) -> OnnxModel:
    model = model.with_options(**vars(setup))
    device = model.resolve_device(device or model.device)
    require_provider(device, setup.provider)
    return model.on(device)


def _read(name: str, model: OnnxModel, data: Data) -> _Reading:
    with running(model) as graph:
        graph.rename(model.name_map)
        layers = layer_kernels(graph, model)
        saturation = saturation_rows(name, model, graph, data)
    providers = Counter(layer.main.provider or "unknown" for layer in layers)
    summary: dict[str, Any] = {"device": model.device, "layers_by_provider": dict(providers)}
    if graph.file is not None:
        summary |= census_of(graph)
        summary["conversions"] = sum(item.role == "conversion" for item in graph.nodes)
    return _Reading(
        list(_kernel_rows(name, layers, is_visible=graph.file is not None)),
        list(_node_rows(name, graph)),
        saturation,
        [*fallback_findings(name, layers), *saturation_findings(saturation)],
        summary,
    )


def _kernel_rows(name: str, layers: Sequence[LayerKernel], is_visible: bool) -> Iterator[KernelRow]:
    for layer in layers:
        others = layer.others if is_visible else []
        yield KernelRow(
            model=name,
            layer=layer.key.layer,
            covers=layer.covers,
            call=layer.key.call,
            type="+".join(member.type for member in layer.main.members),
            op=layer.op,
            kernel=layer.main.kernel if is_visible else None,
            integer=layer.main.role == "integer" if is_visible else None,
            provider=layer.main.provider,
            causes=layer.causes,
            reason=layer.reason,
            other_kernels=[item.kernel for item in others if item.role in ("integer", "float")],
            conversions=[item.kernel for item in others if item.role == "conversion"],
        )


def _node_rows(name: str, graph: RunGraph) -> Iterator[NodeRow]:
    for item in graph.nodes if graph.file else ():
        layer, call = item.members[-1].key if item.members else (None, None)
        yield NodeRow(name, item.name, layer, call, item.kernel, item.role, item.provider)


def _why_no_kernels(model: Model) -> str:
    if model.simulated:
        return "torch imitates its quantization on float kernels. Export it to ONNX"
    return "torch runs it, and has no graph of its kernels. Export it to ONNX, or use profile_ops"


def _not_read(name: str, reason: str, severity: Severity) -> Finding:
    message = f"its kernels were not read: {reason}"
    return Finding(code="kernels_not_read", severity=severity, model=name, message=message)
