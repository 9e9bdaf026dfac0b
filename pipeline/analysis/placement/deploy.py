"""`deploy_device`: accelerator or CPU for each layer, and the partitions that this makes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from pipeline import configs
from pipeline.analysis.inputs import Models, checks_options
from pipeline.analysis.lineup import line_up
from pipeline.analysis.placement.lowering import LayerOp, lower
from pipeline.analysis.placement.ops import Op
from pipeline.analysis.placement.target import Device, Target, Verdict
from pipeline.errors import InputError, describe
from pipeline.models.base import Model, Provenance
from pipeline.models.flow import Key
from pipeline.quantize.onnx_export import to_onnx
from pipeline.results import Finding, Result, Table

_HEAVY_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU")
_FUSED_ACTIVATIONS = ("Relu", "Clip")


@dataclass
class PlacementRow:
    model: str
    layer: str
    covers: list[str]
    call: int
    op: str
    ops: list[str]
    device: Device
    partition: int | None
    reason: str | None


@dataclass
class PartitionRow:
    model: str
    partition: int
    first_layer: str
    last_layer: str
    layers: int


@checks_options
def deploy_device(
    models: Models,
    data: Any,
    *,
    target: str | Target | Mapping[str, Any] = "bpu_bayes",
    batch_size: PositiveInt = 1,
    require_graph: bool = True,
) -> Result:
    """Estimate the split from a target's published limits. Torch models are exported first.

    `target` is a built-in name, the path of a rule file, or the rules themselves. Without
    `require_graph`, a model that gives no ONNX graph is listed as not placed, and is no error.
    """
    named, stream = line_up(models, data)
    entry = configs.read_entry("target", target) if isinstance(target, str) else target
    rules = configs.parse(Target, entry, "target")
    rows: list[PlacementRow] = []
    not_placed: dict[str, str] = {}
    for name, model in named.items():
        try:
            exported = to_onnx(model, stream)
            ops = lower(exported, stream.first().resized(batch_size))
        except Exception as error:  # exporters and shape inference fail in many ways
            not_placed[name] = _why_no_graph(model, error)
            if require_graph:
                raise InputError(f"cannot place {name}: {not_placed[name]}") from error
        else:
            rows += _rows(name, ops, _verdicts(ops, rules, exported.provenance))
    partitions = list(_partition_rows(rows))
    summary = {
        "target": rules.name,
        "estimate": True,
        "note": "An estimate from the target's published limits. Its compiler has the last word. "
        "A float model is judged as if that compiler quantized all of it.",
        "source": rules.source,
        "batch_size": batch_size,
        "partitions": {
            name: sum(row.model == name for row in partitions)
            for name in named
            if name not in not_placed
        },
    }
    findings = [_finding(row, rules) for row in rows if row.device != "accelerator"]
    findings += [
        Finding(code="not_placed", severity="info", model=name, message=f"not placed: {reason}")
        for name, reason in not_placed.items()
    ]
    return Result(
        kind="deploy_device",
        summary=summary,
        tables={
            "placement": Table(PlacementRow, rows),
            "partitions": Table(PartitionRow, partitions),
        },
        findings=findings,
    )


def _why_no_graph(model: Model, error: Exception) -> str:
    if model.keeps_modules and model.provenance.precision != "float":
        return "a quantized eager or FX model gives no ONNX graph. Pass an ONNX export of it."
    return describe(error)


def _verdicts(ops: list[LayerOp], target: Target, provenance: Provenance) -> dict[Op, Verdict]:
    float_layers = {
        Key(layer, call) for layer, calls in provenance.float_layers.items() for call in calls
    }
    if provenance.precision != "float":
        float_layers.update(item.members[-1].key for item in ops if item.has_float_weights)
    verdicts: dict[Op, Verdict] = {}
    leaders: dict[Key, Verdict] = {}
    for item in ops:
        last, verdict = item.members[-1], target.judge(item.op)
        if verdict.device == "accelerator" and last.key in float_layers:
            verdict = Verdict(
                "cpu",
                "the layer is float in a quantized model, and the accelerator computes in integers",
            )
        elif len(item.members) > 1 and item.op.type in _FUSED_ACTIVATIONS:
            verdict = leaders.get(last.key, verdict)  # it runs inside the layer that it follows
        verdicts[item.op] = leaders[last.key] = verdict
    return verdicts


def _partition_numbers(verdicts: Mapping[Op, Verdict]) -> dict[Op, int]:
    """The fewest partitions: an operator's is the most times that a path to it has left one."""
    exits: dict[Op, int] = {}
    accelerated = {op for op, verdict in verdicts.items() if verdict.device == "accelerator"}
    for op in verdicts:
        leaves = op not in accelerated
        exits[op] = max((exits[w] + (leaves and w in accelerated) for w in op.writers), default=0)
    return {op: exits[op] for op in accelerated}


def _rows(name: str, ops: list[LayerOp], verdicts: Mapping[Op, Verdict]) -> Iterator[PlacementRow]:
    """One row for a layer, or one for each part of a layer that is split between devices."""
    partitions = _partition_numbers(verdicts)
    parts: dict[tuple[Key, Device, int | None], list[LayerOp]] = defaultdict(list)
    for item in ops:
        parts[item.members[-1].key, verdicts[item.op].device, partitions.get(item.op)].append(item)
    for (key, device, partition), items in parts.items():
        types = [item.op.type for item in items]
        main = next((op_type for op_type in types if op_type in _HEAVY_OPS), types[0])
        reasons = dict.fromkeys(filter(None, (verdicts[item.op].reason for item in items)))
        covers = [member.layer for member in items[0].members]
        yield PlacementRow(
            name,
            key.layer,
            covers,
            key.call,
            main,
            types,
            device,
            partition,
            "; ".join(reasons) or None,
        )


def _partition_rows(rows: list[PlacementRow]) -> Iterator[PartitionRow]:
    layers: dict[tuple[str, int], list[str]] = defaultdict(list)
    for row in rows:
        if row.partition is not None:
            layers[row.model, row.partition].append(row.layer)
    for (model, partition), names in layers.items():
        yield PartitionRow(model, partition, names[0], names[-1], len(names))


def _finding(row: PlacementRow, target: Target) -> Finding:
    on_cpu = row.device == "cpu"
    outcome = "would leave the accelerator" if on_cpu else "cannot run at all"
    return Finding(
        code="cpu_fallback" if on_cpu else "unsupported_op",
        severity="warning" if on_cpu else "error",
        model=row.model,
        layer=row.layer,
        message=f"{' + '.join(row.covers)} {outcome} on {target.name} (an estimate): {row.reason}",
        advice="Change the layer to fit the limit, or move it to the start or end of the model, "
        "where it splits no partition.",
    )
