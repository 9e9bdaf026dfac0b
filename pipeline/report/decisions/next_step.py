"""The one thing to do next for the model that the report leads with, and the command for it."""

from __future__ import annotations

from pipeline.core.results import About, Gate
from pipeline.report.decisions import commands
from pipeline.report.decisions.candidates import candidates_of, evidence, featured, is_simulation
from pipeline.report.decisions.commands import in_experiment, rerun
from pipeline.report.decisions.figures import (
    about_of,
    figures_of,
    first,
    model_to_ship,
    scores,
)
from pipeline.report.decisions.gates import limit_of
from pipeline.report.decisions.quality_steps import (
    if_chance,
    limit_it_meets,
    more_samples,
    to_regain_quality,
)
from pipeline.report.decisions.steps import (
    Step,
    findings_about,
    may_change_runtime,
    other_runtimes,
    remedy_step,
    then_rerun,
)
from pipeline.report.decisions.topics import Topic
from pipeline.report.decisions.wording import shown_speed
from pipeline.report.formats import label
from pipeline.report.store.report import Report

# For a limit that is not on quality: the findings that can explain why it fails.
_BEHIND_A_LIMIT: dict[About, tuple[str, ...]] = {
    "speed": ("noisy_timing", "slower", "float_fallback"),
    "placement": ("unsupported_op", "cpu_fallback"),
    "kernels": ("float_fallback",),
}


def next_step(report: Report, found: list[Topic]) -> Step | None:
    step = _step(report, found)
    if step and commands.SECRET_VARIABLE in (step.command or ""):
        variable = f"{commands.SECRET_VARIABLE}_1"
        return step.after(f"(Secrets are not stored: export yours as {variable}, and so on.)")
    return step


def _step(report: Report, found: list[Topic]) -> Step | None:
    alarms, manifest = [topic for topic in found if topic.is_alarm], report.manifest
    if manifest.status == "running":
        return Step("Wait for the run to end.")
    if manifest.status == "interrupted":
        return Step("The run did not finish. Start it again:", rerun(report))
    if manifest.status == "failed" or any(it.status == "failed" for it in manifest.stages.values()):
        where = "Each job's page has its cause." if report.jobs else "run.log has the traceback."
        return then_rerun(report, f"Fix the error above. {where}")
    if report.is_sweep:
        if not (manifest.choices and all(it.ship for it in manifest.choices)):
            return remedy_step(report, alarms)
        again = Step("Confirm the choice on a quiet machine, or with fewer threads:", rerun(report))
        return again if any(it.noise for it in manifest.choices) else None
    if gate := next((gate for gate in manifest.gates if not gate.passed), None):
        return _to_pass(report, gate, found)
    model = featured(report)
    candidate = next((it for it in candidates_of(report) if it.model == model), None)
    if model is None or candidate is None:
        is_scored = len(scores(report)) > 1
        return remedy_step(report, alarms) or (None if is_scored else _measure(report, model))
    if candidate.decision == "ship":
        return _after_ship(report, model)
    against = evidence(report, model)
    if against.quality is None:
        return _measure(report, model)
    if against.findings and not against.rejection:
        advice = against.findings[0].advice
        return then_rerun(report, advice) if advice else remedy_step(report, alarms)
    if against.objections:
        if not against.rejection and (more := if_chance(report, against.quality)):
            return more
        gravest = min(against.objections, key=lambda it: it.decision != "reject")
        if gravest.advice:
            return more_samples(report, gravest.advice, against.quality)
        return to_regain_quality(report, model, found)
    if is_simulation(report, model):
        return _measure(report, model).after(f"{model} only simulates quantization.")
    no_gain = f"{model} was not shown to be smaller or faster than the float model."
    if may_change_runtime(report, model):
        return remedy_step(report, alarms) or other_runtimes(report).after(no_gain)
    return remedy_step(report, alarms) or _measure(report, model).after(no_gain)


def _measure(report: Report, model: str | None) -> Step:
    if command := in_experiment(report, "quantize", model):
        return Step("Make the quantized file, and measure its quality, size and speed:", command)
    return Step("To measure quality, compare it with its float model, using +experiment=compare.")


def _after_ship(report: Report, model: str) -> Step:
    timing, quality = first(report, "speed", model), evidence(report, model).quality
    factory = report.manifest.inputs.get(report.path_to(model)[0], {}).get("factory")
    target = factory.get("_target_") if isinstance(factory, dict) else factory
    if str(target).startswith("pipeline.examples."):
        speedup = timing and timing.get("speedup")
        is_slow = bool(speedup and not speedup.noise and shown_speed(timing) != "faster")
        has_timm = "timm" in report.manifest.environment.get("packages", {})
        return Step(
            "This example network is too small to show what int8 does for speed. " * is_slow
            + f"Try a real model, ResNet-18 (a 45 MB download{', needs timm' * (not has_timm)}):",
            commands.on_another_model(
                report, "+experiment=quantize", "model=resnet18", "data=photos"
            ),
        )
    has_limits = any(map(limit_of, report.manifest.gates))
    if may_change_runtime(report, model) and (has_limits or shown_speed(timing) == "slower"):
        return other_runtimes(report).after(f"Ship {model}.")
    if has_limits or not (limit := quality and limit_it_meets(quality)):
        return Step(f"Ship {model}.")
    named = [f"limits.model={model}"] * (model != model_to_ship(report))
    text = f"Ship {model}. To make a later run fail if it loses quality, add a limit:"
    return Step(text, rerun(report, f"++limits.{limit}", *named))


def _to_pass(report: Report, gate: Gate, found: list[Topic]) -> Step:
    alarms, limit = [topic for topic in found if topic.is_alarm], limit_of(gate)
    if gate.model is None or limit is None:
        missed = findings_about(alarms, {gate.model or ""}, ("goal_missed",))
        otherwise = "Add a stage that measures the figure that the limit is on."
        return remedy_step(report, missed or alarms) or then_rerun(report, otherwise)
    if gate.measured is False:
        return then_rerun(report, f"{gate.message} Fix that, or remove the limit.")
    about = about_of(report, limit.name)
    if about == "quality":
        return to_regain_quality(report, gate.model, found)
    floats = (it.model for it in figures_of(report, "speed") if not report.is_quantized(it.model))
    causes = findings_about(found, {gate.model, *floats}, _BEHIND_A_LIMIT.get(about, ()))
    if step := remedy_step(report, causes):
        return step
    if about == "speed" and may_change_runtime(report, gate.model):
        return other_runtimes(report)
    change = "Quantize more weights, or use fewer bits," if about == "size" else "Change the model"
    return then_rerun(report, f"{change} until its {label(limit.name)} meets the limit.")
