"""What every view shows first: the verdict, the candidates, and how the inputs were read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from pipeline.core.results import Row
from pipeline.report.decisions import wording
from pipeline.report.decisions.candidates import candidates_of, featured, figures_in_words, weigh
from pipeline.report.decisions.figures import figures_of, first, scores
from pipeline.report.decisions.topics import topics
from pipeline.report.formats import counted
from pipeline.report.store.manifest import DECISIONS, Choice
from pipeline.report.store.report import Report
from pipeline.report.views.summary_table import job_status

_NOTES_SHOWN = 6  # for each stage, since a checkpoint has a note for every tied weight
_NAMES_SHOWN = 3
_FLOAT_KINDS = {  # the words for one layer, and for several
    "float_arithmetic": (
        "has quantized weights but computes in float",
        "have quantized weights but compute in float",
    ),
    "left_float": ("was left in float", "were left in float"),
    "fallback": ("is quantized but runs a float kernel", "are quantized but run float kernels"),
    "not_rounded": ("without weights was left in float", "without weights were left in float"),
    "no_integer_form": ("has no integer kernel", "have no integer kernel"),
    "unknown_operator": ("is unknown to quantscope", "are unknown to quantscope"),
}
_WITHOUT_WEIGHTS = ("not_rounded", "no_integer_form")  # a language model keeps these in float
_CONDITIONS = {
    "runtime": "with {}".format,
    "device": "on {}".format,
    "batch_size": "at batch size {}".format,
    "threads": lambda count: f"on {counted(count, 'thread')}",
    "context_length": "at a context of {} tokens".format,
}


@dataclass(frozen=True)
class Verdict:
    level: Literal["good", "attention", "bad"]
    title: str
    detail: str

    @property
    def text(self) -> str:
        return f"{self.title}. {self.detail}".strip()


@dataclass(frozen=True)
class Card:
    """What the first screen says about one candidate."""

    model: str
    decision: str
    why: str
    facts: list[tuple[str, str]]  # its quality, size and speed, each with a label
    file: str | None


def cards(report: Report) -> list[Card]:
    """The featured first. A stored decision that today's rules would change keeps its reason."""
    found, lead = [], featured(report)
    order = sorted(candidates_of(report), key=lambda it: (it.model != lead, it.decision != "ship"))
    for it in order:
        decision, why = weigh(report, it.model)
        absent = dict.fromkeys(("Quality", "Size", "Speed"), "not measured")
        facts = list((absent | dict(figures_in_words(report, it.model))).items())
        why, facts = (why, facts) if decision == it.decision else (it.reason, [])
        found.append(Card(it.model, it.decision, why, facts, it.file))
    return found


def record_verdict(report: Report) -> None:
    found = verdict(report)
    report.manifest.verdict, report.manifest.verdict_title = found.text, found.title


def verdict(report: Report) -> Verdict:
    manifest = report.manifest
    if report.is_sweep:
        failed = [str(job.number) for job in report.job_records() if job.status != "ok"]
        noun, detail = "job", f"A sweep of {counted(len(report.job_records()), 'job')}."
    else:
        failed = [stage for stage, it in manifest.stages.items() if it.status == "failed"]
        noun, detail = "stage", _headline(report)
    if manifest.status in ("running", "interrupted"):
        return Verdict("bad", f"Incomplete: the run is {manifest.status}", detail)
    if failed:
        return Verdict(
            "bad", f"Incomplete: {counted(len(failed), noun)} failed ({', '.join(failed)})", detail
        )
    if manifest.status == "failed" and manifest.reason:
        return Verdict("bad", "Incomplete: the run failed", detail)
    if manifest.failed_gates:
        return Verdict("bad", f"Gate failed ({'; '.join(manifest.failed_gates)})", detail)
    counts = Counter(topic.severity for topic in topics(report))
    tally = " and ".join(counted(counts[it], it) for it in ("error", "warning") if counts[it])
    runs = (it for it in report.jobs.values() if job_status(it, "ok") == "ok" or scores(it))
    found = [it for run in (runs if report.jobs else [report]) for it in candidates_of(run)]
    models = {each: [it.model for it in found if it.decision == each] for each in DECISIONS}
    decisions = {each for each, own in models.items() if own}
    lead = "; ".join(map(_choice, manifest.choices)) or _decisions(report, models)
    title = "; ".join(filter(None, (lead, tally and f"{tally} to look at")))
    if manifest.choices:
        decisions = {"ship" if it.is_settled else "check" for it in manifest.choices}
    if counts["error"] or decisions == {"reject"}:
        return Verdict("bad", title, detail)
    is_good = not tally and (decisions == {"ship"} or not title)
    return Verdict("good" if is_good else "attention", title or "No faults found", detail)


def _choice(choice: Choice) -> str:
    picks = choice.picked + ", by a noisy timing" * bool(choice.noise)
    return (f"Ship {picks}" if picks else "No choice") + f" ({choice.where})" * bool(choice.where)


def _decisions(report: Report, models: dict[str, list[str]]) -> str:
    runs, parts = report.runs.values(), list[str]()
    known = {it.about for run in runs for it in figures_of(run) if it.main}
    asked = " and ".join(it for it in ("speed", "memory") if it in known)
    if asked and models["check"] and not (models["reject"] or "quality" in known):
        return f"Measured {asked}, but not quality"  # "Check" would sound like a fault
    for decision, own in ((decision, own) for decision, own in models.items() if own):
        named = counted(len(own), "model") if report.jobs else ", ".join(own)
        parts.append(f"{decision if parts else decision.capitalize()} {named}")
    parts += [
        f"{it.model} is not quantized" for it in report.findings if it.code == "not_quantized"
    ]
    if parts:
        return "; ".join(dict.fromkeys(parts))
    if all(len(scores(run)) > 1 for run in runs):
        return "No quantized model was found"
    is_made = any(run.model(it) and run.models_read_by(it) for run in runs for it in run.results)
    return "Quality was not measured" * is_made


def _headline(report: Report) -> str:
    """The featured model's figures. Empty with several candidates, since each has its own line."""
    model = featured(report)
    if model is None or len(candidates_of(report)) > 1:
        return ""
    parts = []
    if quality := first(report, "quality", model):
        parts = wording.quality_words(quality)
        parts += [f"but {loss}"] if (loss := wording.hidden_loss(quality)) else []
        parts += [sizes.text] if (sizes := wording.sizes_of(report, model)) else []
    if (timing := first(report, "speed", model)) and not timing.simulated:
        # If the model has other timings, name the conditions that set this one apart.
        others, own = figures_of(report, "speed", model), timing.conditions
        varied = (
            key
            for key in _CONDITIONS
            if any(it.conditions.get(key) != own.get(key) for it in others if it.main)
        )
        parts.append(
            " ".join(
                [wording.speed_words(timing), *(_CONDITIONS[key](own.get(key)) for key in varied)]
            )
        )
    return f"{model}: {', '.join(parts)}." if parts else ""


def task_notes(report: Report) -> list[str]:
    """Which task was used to score the models, why it was chosen, and what it assumed."""

    def lines(run: Report) -> Iterator[str]:
        stages: dict[str, list[str]] = {}
        told = {it.summary.get("task") for it in run.of_kind("evaluate").values()}
        for stage, result in run.results.items():
            is_told = run.model(stage) and result.summary.get("task") in told
            if not is_told and (text := task_text(result.summary)):
                stages.setdefault(text, []).append(stage)
        return (f"{', '.join(ids)}: " * (len(stages) > 1) + text for text, ids in stages.items())

    return _of_runs(report, lines)


def task_text(summary: Row) -> str:
    if not (why := summary.get("task_reason")):
        return ""
    name = "none (SQNR alone)" if summary.get("task") == "none" else summary.get("task")
    return (
        ". Notes: ".join(it.rstrip(".") for it in (f"{name}, since {why}", _notes(summary)) if it)
        + "."
    )


def float_notes(report: Report) -> list[str]:
    """What stayed float in each candidate: a sentence for each kind."""

    def lines(run: Report) -> Iterator[str]:
        tables = (it.tables.get("float_parts", ()) for it in run.of_kind("kernels").values())
        rows = {(row["model"], row["kind"]): row for table in tables for row in table}
        models = [it.model for it in candidates_of(run)]
        for model in models:
            own = [rows[model, kind] for kind in _FLOAT_KINDS if (model, kind) in rows]
            if (quality := first(run, "quality", model)) and quality.is_of_tokens:
                own = [it for it in own if it["kind"] not in _WITHOUT_WEIGHTS]
            why = next(filter(None, (row["time_reason"] for row in own)), None)
            texts = [*map(_float_part, own), *[f"The time was not measured: {why}."] * bool(why)]
            yield from [f"{model}: " * (len(models) > 1) + " ".join(texts)] * bool(own)

    return _of_runs(report, lines)


def _float_part(row: Row) -> str:
    named = row["layers"] if row["kind"] == "left_float" else row["operators"]
    listed = ", ".join(named[:_NAMES_SHOWN]) + ", ..." * (len(named) > _NAMES_SHOWN)
    shares = " and ".join(
        f"{'under 1%' if share < 0.01 else f'{share:.0%}'} of the {what}"
        for what in ("bytes", "time")
        if (share := row[f"{what}_share"])
    )
    verb = _FLOAT_KINDS[row["kind"]][row["count"] > 1]
    return f"{counted(row['count'], 'layer')} {verb} ({listed}){f': {shares}' if shares else ''}."


def input_notes(report: Report) -> list[str]:
    """What was assumed, left out or unwrapped in loading the models and the data."""

    def lines(run: Report) -> Iterator[str]:
        stages: dict[str, list[str]] = {}
        for stage, result in run.results.items():
            if result.kind in ("load_model", "load_data") and (text := _notes(result.summary)):
                stages.setdefault(text, []).append(stage)
        return (f"{', '.join(ids)}: {text}" for text, ids in stages.items())

    return _of_runs(report, lines)


def _notes(summary: Row) -> str:
    notes = summary.get("notes") or []
    rest = f"; and {len(notes) - _NOTES_SHOWN} more" * (len(notes) > _NOTES_SHOWN)
    return "; ".join(notes[:_NOTES_SHOWN]) + rest


def _of_runs(report: Report, lines: Callable[[Report], Iterator[str]]) -> list[str]:
    """Gathers the lines of all jobs. A line that only some jobs have starts with their numbers."""
    jobs: dict[str, list[str]] = {}
    for number, run in report.runs.items():
        for line in lines(run):
            jobs.setdefault(line, []).append(str(number))
    return [
        line if len(numbers) == len(report.runs) else f"job {', '.join(numbers)}, {line}"
        for line, numbers in jobs.items()
    ]
