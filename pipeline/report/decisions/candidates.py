"""Finds the models that could be shipped, and decides on each from what the run measured."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.core.results import Finding, Objection, Row
from pipeline.report.decisions import wording
from pipeline.report.decisions.figures import Figures, figures_in, first, model_to_ship
from pipeline.report.decisions.gates import broken_limit
from pipeline.report.formats import counted, size
from pipeline.report.store.manifest import DECISIONS, Candidate, Decision
from pipeline.report.store.report import STAGES_FOLDER, Report

# With one of these findings, the scores cannot be trusted, however good they are.
_VOIDING = ("random_calibration", "guessed_preprocessing", "data_overlap", "labels_unfit")
# With one of these, the model would do worse in production than it did in the run.
_HIDDEN = ("float16_overflow", "batch_dependent", "calibration_mismatch", "bias_overflow")
# The words that our own reasons start with.
_WORDS = ("a", "it", "its", "the", "channel", "sample", "stage", "your", "no", "there")


@dataclass
class Evidence:
    """What a run found for and against one model."""

    quality: Figures | None = None
    objections: list[Objection] = field(default_factory=list)  # the most serious first
    findings: list[Finding] = field(default_factory=list)  # those that rule out `ship`

    @property
    def rejection(self) -> str | None:
        return next((it.reason for it in self.objections if it.decision == "reject"), None)


def candidates_of(report: Report) -> list[Candidate]:
    """The stored decisions. A report without any is decided by the current rules."""
    return report.manifest.candidates or decide(report)


def featured(report: Report) -> str | None:
    """The model that the page leads with: the one that limits apply to, or the best candidate."""
    last, found = model_to_ship(report), candidates_of(report)
    if not found or any(gate.model for gate in report.manifest.gates):
        return last
    return min(found[::-1], key=lambda it: (DECISIONS.index(it.decision), it.model != last)).model


def decide(report: Report) -> list[Candidate]:
    """Decides on each quantized or 16-bit model, unless the run has a later form of it."""
    models = [it for it in report.results if report.is_quantized(it) or _is_reduced(report, it)]
    return [_decide(report, it) for it in models if not _has_a_later_form(report, it, models)]


def is_simulation(report: Report, model: str) -> bool:
    return bool((facts := report.model(model)) and facts.is_simulation)


def _is_reduced(report: Report, model: str) -> bool:
    """Whether it is a candidate with 16-bit or quantized weights in a float graph.

    One that other models are made from, or compared with, counts as the float model instead.
    """
    facts = report.model(model)
    if not (facts and (facts.half_precision or facts.rounded_weights)):
        return False
    is_a_step = not facts.is_deployed and report.models_read_by(model)
    parents = (it for stage in report.manifest.needs for it in report.models_read_by(stage)[:1])
    return not is_a_step and model not in parents


def _has_a_later_form(report: Report, model: str, models: list[str]) -> bool:
    origin, own = report.path_to(model)[0], report.results[model]
    if own.kind == "quantize":  # `tune` has already tried the recipe that it starts from
        tuned = (it for at, it in report.of_kind("tune").items() if report.path_to(at)[0] == origin)
        starts = (row for it in tuned for row in it.tables.get("trials", [])[:1])
        return _methods(own.summary) in map(_methods, starts)
    if not is_simulation(report, model):
        return False
    ids = {it: getattr(report.model(it), "quantization_id", None) for it in models}
    for other in (it for it in models if it != model):
        path = report.path_to(other)
        is_akin = origin == path[0] or (ids[model] and ids[model] == ids[other])
        if model in path or (is_akin and not is_simulation(report, other)):
            return True
    return False


def _methods(row: Row) -> Row:
    """The recipe without `calibration_share`, which `tune` lowers when it has few samples."""
    return {**(row.get("recipe") or {}), "calibration_share": None}


def _decide(report: Report, model: str) -> Candidate:
    decision, why = weigh(report, model)
    facts = (f"{name}: {text}." for name, text in figures_in_words(report, model))
    reason = " ".join([why, *facts])
    return Candidate(model=model, decision=decision, reason=reason, file=file_of(report, model))


def weigh(report: Report, model: str) -> tuple[Decision, str]:
    """The decision on a model, and the reason for it without the figures."""
    found, gate = evidence(report, model), broken_limit(report, model)
    if rejection := found.rejection or (gate and f"it fails a limit: {gate.message}"):
        return "reject", _sentence(rejection)
    sizes, speed = (
        wording.sizes_of(report, model),
        wording.shown_speed(first(report, "speed", model)),
    )
    gains = (
        [f"{sizes.ratio:.1f}× smaller"] if sizes and sizes.ratio >= wording.NOTABLE_RATIO else []
    )
    gains = ["faster"] * (speed == "faster") + gains  # first, or the ratio would seem to cover it
    against = [f"{it.message} ({it.code})" for it in found.findings]
    against += [*(it.reason for it in found.objections), *_gaps(report, model, found)]
    against += ["it was not shown to be smaller or faster"] * (not gains)
    if against:
        return "check", " ".join(map(_sentence, against[:2]))
    but = ", but it is slower on this machine" * (speed == "slower")
    if not but and any((it.code, it.model) == ("slower_prefill", model) for it in report.findings):
        but = ", but its prefill is slower on this machine"
    return "ship", f"It is {' and '.join(gains)}, and its quality holds{but}."


def figures_in_words(report: Report, model: str) -> Iterator[tuple[str, str]]:
    """The model's quality, size, speed and memory, as far as they were measured."""
    if quality := evidence(report, model).quality:
        lead, *others = wording.quality_words(quality, brief=True) or [""]
        samples = quality.items[0].samples
        lead += f" on {counted(samples, 'sample')}" if samples else ""
        yield "Quality", "; ".join([lead, *others]).strip()
    if sizes := wording.sizes_of(report, model):
        yield "Size", sizes.text
    if (timing := first(report, "speed", model)) and not timing.simulated:
        runtime = timing.conditions.get("runtime")
        yield "Speed", f"on {runtime}, " * bool(runtime) + wording.speed_words(timing)
    if (memory := first(report, "memory", model)) and (peak := memory.value("default_peak_bytes")):
        yield "Memory", f"{size(peak)} at its peak"


def file_of(report: Report, model: str) -> str | None:
    """The model's file: relative to the report, or the path that the user gave."""
    if saved := getattr(report.model(model), "file", None):
        return f"{STAGES_FOLDER}/{model}/{saved}"
    given = report.manifest.inputs.get(model, {})
    return given.get("given_path") or given.get("path")


def _sentence(text: str) -> str:
    """Only our own words get a capital: a model's or a layer's name keeps its case."""
    text = text[0].upper() + text[1:] if text.partition(" ")[0] in _WORDS else text
    return text if text.endswith("?") else f"{text.rstrip('.')}."


def _gaps(report: Report, model: str, found: Evidence) -> Iterator[str]:
    manifest = report.manifest
    if found.quality is None:
        yield "its quality was not measured against a float model"
    if is_simulation(report, model):
        yield "it only simulates quantization, so the real integer kernels were not scored"
    failed = (stage for stage, it in manifest.stages.items() if it.status == "failed")
    readers = [it for it in (*failed, *manifest.stages_left) if model in manifest.needs.get(it, ())]
    if readers:
        yield f"stage {readers[0]} did not finish"
    if manifest.status == "interrupted":
        yield "the run did not finish"


def evidence(report: Report, model: str) -> Evidence:
    """Where several stages scored the model, the worst result that can be trusted counts."""
    scored, others = [], []
    for stage, result in report.results.items():
        if model not in result.objections:
            continue
        groups = figures_in(report, stage)
        quality = next((it for it in groups if (it.model, it.about) == (model, "quality")), None)
        if quality is None:
            others += result.objections[model]
        elif quality.reference != model and not report.is_quantized(quality.reference):
            read = (report.results.get(it) for it in (stage, *report.manifest.needs.get(stage, ())))
            findings = (it for own in filter(None, read) for it in own.findings)
            voiding = [it for it in findings if it.code in _VOIDING and it.model in (model, None)]
            scored.append(Evidence(quality, result.objections[model], voiding))
    believed = [it for it in scored if it.rejection or not it.findings] or scored or [Evidence()]
    worst = max(believed, key=lambda it: (bool(it.rejection), len(it.objections)))
    against = dict.fromkeys((*worst.findings, *_findings_against(report, model)))
    return Evidence(worst.quality, [*worst.objections, *others], list(against))


def _findings_against(report: Report, model: str) -> Iterator[Finding]:
    """The findings that rule out `ship`: on the model, its simulation or the stages before it."""
    sources = report.sources(model)
    for stage, result in report.results.items():
        for it in (it for it in result.findings if it.severity != "info"):
            is_inherited = it.code in _HIDDEN and it.model in sources
            is_in_making = it.code in _VOIDING and stage in sources - {model}
            is_grave = it.severity == "error" or it.code == "random_calibration"
            if is_inherited or is_in_making or (is_grave and it.model == model):
                yield it
