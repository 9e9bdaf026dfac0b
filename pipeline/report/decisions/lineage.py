"""Which stages a model was made from, and which models could be shipped."""

from __future__ import annotations

from pipeline.core.results import Row
from pipeline.report.store.files import STAGES_FOLDER, Report

_KINDS = ("load_model", "calibrate", "qat", "convert", "export_onnx", "tune")


def sources(report: Report, stage: str) -> set[str]:
    """The stage, and every stage that it needed."""
    found, pending = {stage}, [stage]
    while pending:
        new = set(report.manifest.needs.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def path_to(report: Report, model: str) -> list[str]:
    """The models that it was made through, from the loaded one to itself."""
    path = [model]
    while (parent := _parent(report, path[0])) and parent not in path:  # damage may make a circle
        path.insert(0, parent)
    return path


def _parent(report: Report, stage: str) -> str | None:
    """The first model that a stage reads."""
    kinds, needs = report.manifest.kinds, report.manifest.needs.get(stage, ())
    return next((need for need in needs if kinds.get(need) != "load_data"), None)


def is_quantized(report: Report, model: str) -> bool:
    return made(report, model).get("precision", "float") != "float"


def is_simulation(report: Report, model: str) -> bool:
    own = made(report, model)
    is_graph = own.get("form") == "graph" and is_quantized(report, model)
    return own.get("simulated", is_graph or own.get("precision") == "fake_quantized")


def made(report: Report, model: str) -> Row:
    """The summary of the stage that made or loaded a model."""
    return report.results[model].summary if model in report.results else {}


def candidate_models(report: Report) -> list[str]:
    """The quantized and the 16-bit models, but for simulations that another model stands for."""
    manifest = report.manifest
    stages = [it for it in report.results if manifest.kinds.get(it) in _KINDS]
    models = [it for it in stages if is_quantized(report, it) or _is_reduced(report, it)]
    return [model for model in models if not _has_a_later_form(report, model, models)]


def _is_reduced(report: Report, model: str) -> bool:
    """A 16-bit model that others are made from, or held against, is the user's float model."""
    parents = (_parent(report, stage) for stage in report.manifest.needs)
    return bool(made(report, model).get("half_precision")) and model not in parents


def _has_a_later_form(report: Report, model: str, models: list[str]) -> bool:
    if not is_simulation(report, model):
        return False
    origin, identity = path_to(report, model)[0], made(report, model).get("quantization_id")
    for other in (other for other in models if other != model):
        path = path_to(report, other)
        is_akin = origin == path[0] or identity == made(report, other).get("quantization_id", "")
        is_akin |= not report.manifest.needs  # the earliest reports do not say
        if model in path or (is_akin and not is_simulation(report, other)):
            return True
    return False


def file_of(report: Report, model: str) -> str | None:
    """Within the report, or the path that was given. None for a model that is in no one file."""
    if name := made(report, model).get("file"):
        return f"{STAGES_FOLDER}/{model}/{name}"
    entry = report.manifest.inputs.get(model, {})
    return entry.get("given_path") or entry.get("path")
