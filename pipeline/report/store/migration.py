"""Upgrades older reports as they are read, mainly by deriving measurements from their tables.

Only here are old tables and old messages interpreted. The files on disk stay as they are.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.core.measurements import TIMINGS, measured
from pipeline.core.results import (
    MORE_SAMPLES,
    REAL_SAMPLES,
    WITH_LABELS,
    Finding,
    Gate,
    Measurement,
    Objection,
    Result,
    Row,
)
from pipeline.report.store.manifest import Candidate, Manifest

_EDGES = ("model", "models", "data", "calibration", "holdout")
_RUN_AGAIN = "Run the experiment again, for the figures that a decision needs."
# How old decisions worded a loss that only a better model can fix, and too few samples.
_LOSS = re.compile(
    r"accuracy falls by|predictions changed|agrees mostly|misses most|holds NaN"
    r"|no task score vouches|our metric \S+ moves"
)
_WANT = re.compile(r"cannot settle it|no accuracy vouches")


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Adds newer keys with the values that older runs implied, so that `diff` sees no change."""
    implied: Row = {"task": "auto", "metrics": [], "runtime": {"name": "onnxruntime"}}
    if isinstance(recipe := config.get("recipe"), dict):
        config = config | {"recipe": recipe | {"algorithms": recipe.get("algorithms", [])}}
    return config | {key: it for key, it in implied.items() if key not in config}


def migrate_manifest(manifest: Manifest, config: dict[str, Any] | None) -> None:
    stages = (config or {}).get("stages")
    if "needs" not in manifest.model_fields_set and isinstance(stages, dict):
        for stage in (it for it in manifest.kinds if isinstance(stages.get(it), dict)):
            edges = (stages[stage].get(key) for key in _EDGES)
            named = (it for edge in edges for it in (edge if isinstance(edge, list) else [edge]))
            manifest.needs[stage] = [it for it in named if isinstance(it, str) and it in stages]
    if "verdict_title" not in manifest.model_fields_set and manifest.verdict:
        manifest.verdict_title = re.sub(r"\. \S+: .*", "", manifest.verdict)
    if not manifest.gates and manifest.jobs is None:
        manifest.gates = [
            Gate(name=text.partition("=")[0], passed=False, message=text)
            for text in manifest.failed_gates
        ]
    for gate in manifest.gates:
        if "stage" not in gate.model_fields_set and "." in gate.name:
            gate.stage = gate.name.rpartition(".")[0]


def migrate_result(stage: str, result: Result, manifest: Manifest) -> Result:
    update: Row = {"findings": list(map(_finding, result.findings))}
    if not result.measurements and result.kind in _MEASUREMENTS:
        update["measurements"] = own = list(_MEASUREMENTS[result.kind](stage, result))
        scored = (it.model for it in own if it.about == "quality" and it.model != it.reference)
        update["objections"] = {model: _objections(model, own, manifest) for model in scored}
    return result.model_copy(update=update)


def _finding(old: Finding) -> Finding:
    if "cause" in old.model_fields_set:
        return old
    if old.code in ("cpu_fallback", "unsupported_op"):
        update: Row = {"cause": old.message.rpartition("(an estimate): ")[2]}
    else:  # the remedy, without its names and numbers
        update = {"cause": re.sub(r"'[^']*'|\d+", "", old.advice.replace(old.layer or "''", ""))}
    if old.layer and old.code != "shared_op":
        named = rf"(?<!\S)((?:\S+ \+ )*{re.escape(old.layer)})(?![\w.])(?: \(call (\d+)\))?"
        if found := re.search(named, old.message):
            update |= {"covers": found[1].split(" + "), "call": found[2] and int(found[2])}
    return old.model_copy(update=update)


def _objections(model: str, own: list[Measurement], manifest: Manifest) -> list[Objection]:
    """Keeps the run's own decision. A report without one has too little evidence for `ship`."""
    if decided := next((it for it in manifest.candidates if it.model == model), None):
        return _of_decision(decided)
    if any(it.model == model and it.state == "nonfinite" for it in own):
        return [Objection(decision="reject", reason="its output holds NaN or infinity")]
    reason = "the report has no intervals and no figures by channel"
    return [Objection(decision="check", reason=reason, advice=_RUN_AGAIN)]


def _of_decision(decided: Candidate) -> list[Objection]:
    """The objections behind an old decision. A `check` caused by a finding needs none."""
    reason = decided.reason
    if "scored on random input" in reason:
        return [Objection(decision="check", reason=reason, advice=REAL_SAMPLES)]
    if decided.decision == "reject":
        return [Objection(decision="reject", reason=reason)]
    if _LOSS.search(reason):
        return [Objection(decision="check", reason=reason)]
    advice = MORE_SAMPLES if "% accuracy" in reason else WITH_LABELS
    return [Objection(decision="check", reason=reason, advice=advice)] * bool(_WANT.search(reason))


def _evaluate(stage: str, result: Result) -> Iterator[Measurement]:
    rows = result.tables.get("scores", [])
    by_model = {row["model"]: row for row in rows}
    for row in rows:
        yield from _scores(row, by_model.get(row["reference"], {}), result)
    yield from measured(rows, "size_bytes", "file_bytes", reason=None)


def _scores(row: Row, reference: Row, result: Result) -> Iterator[Measurement]:
    conditions = {"output": result.summary.get("output"), "device": row.get("device")}
    shared: Row = {"about": "quality", "conditions": conditions, "samples": row.get("samples")}
    for name in ("accuracy", *result.summary.get("task_metrics", ())):
        before, after = reference.get(name), row.get(name)
        drop = None if before is None or after is None else before - after
        drops = {key: row.get(f"{name}_{key}", drop if key == "drop" else None) for key in _DROPS}
        skipped = name == "accuracy" and row.get("skipped_labels")
        note = f"{skipped} skipped label{'s' * (skipped != 1)}" if skipped else None
        why = re.search(rf"{re.escape(name)}(?: drop)?: ([^;]*)", row.get("reason") or "")
        known: Row = {"reason": why and why[1], "reference_value": before, "note": note, **drops}
        if name != "accuracy":  # its direction is unknown, so no change counts as a regression
            known["tolerance"] = sys.float_info.max
        yield from measured([row], name, **known, **shared)
    why = re.search(r"agreement: ([^;]*)", row.get("reason") or "")
    yield from measured([row], "agreement", reason=why and why[1], **shared)
    yield from measured([row], "sqnr_db", reason=None, **shared)
    own = {
        table: [
            it | {"reference": row["reference"]}
            for it in result.tables.get(table, [])
            if it["model"] == row["model"]
        ]
        for table in ("other_outputs", "outputs")
    }
    others = [it for it in own["other_outputs"] if it["state"] in ("ok", "identical", "nonfinite")]
    yield from measured(others, "sqnr_db", **shared)
    for output in own["outputs"]:
        place, worst = (
            f"output {output['output']}" * bool(output["output"]),
            output["worst_channel_sqnr_db"],
        )
        if output["state"] == "not_measured":
            gap = f"its {place or 'output'} is missing, or has another shape"
            yield from measured([output], "sqnr_db", reason=gap, **shared)
        if worst is not None:
            part = "" if output["scored"] else place
            yield from measured([output], "worst_channel_sqnr_db", part=part, **shared)
        if output["ruined_channels"]:
            part = "ruined channel" + f" of {place}" * (not output["scored"])
            yield from measured([output], "sqnr_db", value=worst, part=part, **shared)


_DROPS = ("drop", "drop_low", "drop_high")


def _latency(stage: str, result: Result) -> Iterator[Measurement]:
    shapes = {"sample_shapes": result.summary.get("sample_shapes")}
    yield from measured(result.tables.get("timings", []), *TIMINGS, conditions=shapes)
    yield from measured(result.tables.get("not_timed", []), "speedup")


def _memory(stage: str, result: Result) -> list[Measurement]:
    return measured(result.tables.get("memory", []), "peak_bytes", "default_peak_bytes")


def _kernels(stage: str, result: Result) -> Iterator[Measurement]:
    counts = [{"model": model, **it} for model, it in result.summary.get("models", {}).items()]
    yield from measured(counts, "integer_kernels", "quantized_layers")
    yield from measured(_of_layers(result, "kernels"), "kernel")


def _deploy_device(stage: str, result: Result) -> Iterator[Measurement]:
    summary = result.summary
    shared = {
        "conditions": {"target": summary.get("target")},
        "example": summary.get("example", False),
    }
    rows = [
        {"model": model, "partitions": count, "mac_share": summary.get("mac_share", {}).get(model)}
        for model, count in summary.get("partitions", {}).items()
    ]
    rows += [
        {"model": f.model, "reason": f.message} for f in result.findings if f.code == "not_placed"
    ]
    yield from measured(rows, "partitions", "mac_share", estimated=True, **shared)
    yield from measured(_of_layers(result, "placement"), "device", **shared)


def _similarity(stage: str, result: Result) -> Iterator[Measurement]:
    yield from measured(_of_layers(result, "layers"), "sqnr_db", "local_sqnr_db", about="other")
    yield from measured(result.tables.get("outputs", []), "output_sqnr_db")


def _sensitivity(stage: str, result: Result) -> list[Measurement]:
    return measured(_of_layers(result, "layers"), "sensitivity_db")


def _tune(stage: str, result: Result) -> Iterator[Measurement]:
    summary, goals = result.summary, {it["goal"]: it for it in result.tables.get("goals", [])}
    if not summary:
        return
    is_exact = summary.get("sqnr_db") is None and goals.get("min_sqnr_db", {}).get("met")
    row = summary | {
        "model": stage,
        "reference": "float",
        "state": "identical" if is_exact else "ok",
    }
    row["samples"] = summary.get("samples", {}).get("holdout")
    scores = result.tables.get("scores", [])
    yield from _scores(scores[-1] if scores else row, scores[0] if scores else {}, result)
    if summary.get("median_ms"):
        said = (it.message for it in result.findings if it.code == "noisy_timing")
        row |= {"runtime": "onnxruntime", "device": "cpu", "reference": "float ONNX"}
        yield from measured([row], *TIMINGS, noise=next(said, summary.get("noise")))
    if count := re.match(r"(\d+) partition", str(goals.get("target", {}).get("reached"))):
        placed = {
            "model": stage,
            "partitions": int(count[1]),
            "mac_share": summary.get("mac_share"),
        }
        target = {"target": goals["target"]["wanted"]}
        yield from measured([placed], "partitions", "mac_share", conditions=target, estimated=True)


def _of_layers(result: Result, table: str) -> list[Row]:
    return [row for row in result.tables.get(table, []) if row.get("layer") is not None]


_MEASUREMENTS: dict[str, Callable[[str, Result], Iterator[Measurement] | list[Measurement]]] = {
    "evaluate": _evaluate,
    "latency": _latency,
    "memory": _memory,
    "kernels": _kernels,
    "deploy_device": _deploy_device,
    "featuremap_similarity": _similarity,
    "sensitivity": _sensitivity,
    "tune": _tune,
}
