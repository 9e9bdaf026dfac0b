"""`kernels`: the kernel that a runtime really runs for each layer."""

from collections import Counter
from dataclasses import fields
from typing import Any

from pipeline.analysis.inputs import Models, analysis, on_this_processor
from pipeline.analysis.kernels.fallback import fallback_findings, read_kernels
from pipeline.analysis.kernels.float_parts import FloatPart, float_parts
from pipeline.analysis.kernels.mismatch import LayerGap, OutputGap, SimulationCheck
from pipeline.analysis.kernels.options import KernelsOptions
from pipeline.analysis.kernels.saturation import check_saturation, saturation_findings
from pipeline.analysis.lineup import line_up
from pipeline.core.errors import InputError
from pipeline.core.measurements import measured
from pipeline.core.results import Finding, Result, Row, Severity
from pipeline.runtimes.base import NotMeasuredError
from pipeline.runtimes.readings import InexactKernel, LayerKernel, NodeKernel

_TABLES = {
    "kernels": ["model", *(field.name for field in fields(LayerKernel)), "runtime"],
    "saturation": [field.name for field in fields(InexactKernel) if field.name != "bits"],
    "input_rounding": ["model", "layer", "covers", "call", "kernel", "sqnr_db", "reason"],
    "float_parts": [field.name for field in fields(FloatPart)],
    "nodes": ["model", *(field.name for field in fields(NodeKernel))],
    "simulation": [field.name for field in fields(OutputGap)],
    "simulation_layers": [field.name for field in fields(LayerGap)],
}


@analysis(KernelsOptions)
def kernels(models: Models, data: Any, options: KernelsOptions) -> Result:
    """Find which layers get integer kernels, why the others do not, and whether the kernels compute
    what the model's simulation does.

    Torch models only supply layer names. `device` defaults to the device that each model is on.
    """
    named, stream = line_up(models, data, structure_only=True)
    tables: dict[str, list[Row]] = {name: [] for name in _TABLES}
    findings, summaries, not_read, silent = [], {}, {}, []
    for name, model in options.applied_to(named).items():
        # Torch models only supply names, so their device does not matter.
        if model.runtime != "torch":
            model.require_device(device := model.resolve_device(options.device or model.device))
            model = model.on(device)
        found, at_risk = None, []
        try:
            found = read_kernels(model)
            at_risk = check_saturation(name, model, stream)
        except (InputError, NotMeasuredError) as error:
            not_read[name] = str(error)
            if isinstance(error, InputError):
                findings.append(_not_read(name, error, "error"))
                continue
            silent.append(_not_read(name, error, "info"))
        if model.runtime != "torch":
            check = SimulationCheck(name, model, at_risk)
            check.run(stream, options.by_layer)
            tables["simulation"].append(vars(check.output))
            tables["simulation_layers"] += map(vars, check.layers)
            findings += check.findings(found.layers if found else [])
        if found is None:
            continue
        own: dict[str, list[Any]] = {
            "kernels": found.layers,
            "saturation": [it for it in at_risk if not it.rounds_input],
            "input_rounding": [it for it in at_risk if it.rounds_input],
            "float_parts": float_parts(name, model, found.layers, stream),
            "nodes": found.nodes,
        }
        for table, items in own.items():
            rows = ({"model": name, "runtime": model.runtime, **vars(it)} for it in items)
            tables[table] += [{column: row[column] for column in _TABLES[table]} for row in rows]
        findings += on_this_processor(fallback_findings(name, found), model)
        findings += saturation_findings(at_risk)
        providers = Counter(layer.provider or "unknown" for layer in found.layers)
        summaries[name] = {"device": model.device, "layers_by_provider": providers, **found.counts}
        if nodes := found.nodes:
            summaries[name]["conversions"] = sum(node.role == "conversion" for node in nodes)
    counts = [{"model": name, **summary} for name, summary in summaries.items()]
    return Result(
        kind="kernels",
        summary={"models": summaries, "not_read": not_read},
        tables=tables,
        columns={table: columns for table, columns in _TABLES.items() if not tables[table]},
        measurements=measured(counts, "integer_kernels", "quantized_layers")
        + measured(tables["kernels"], "kernel"),
        findings=findings + (silent if len(silent) == len(named) else []),
    )


def _not_read(name: str, error: Exception, severity: Severity) -> Finding:
    message = f"the model's kernels could not be read: {error}"
    return Finding(code="kernels_not_read", severity=severity, model=name, message=message)
