"""Weighs everything that a run knows of a model into one decision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.core.results import Finding, Result, Row
from pipeline.report.decisions import gains, lineage, quality
from pipeline.report.decisions.gates import broken_limit
from pipeline.report.decisions.quality import Doubt
from pipeline.report.decisions.readings import model_to_ship, score_rows
from pipeline.report.formats import counted
from pipeline.report.store.files import Report
from pipeline.report.store.manifest import DECISIONS, Candidate

# These make the figures worthless, whatever they are.
_VOIDING = ("random_calibration", "guessed_preprocessing", "data_overlap", "labels_unfit")
# The model would do worse in use than it did here.
_HIDDEN = ("float16_overflow", "batch_dependent", "calibration_mismatch", "bias_overflow")
_WORDS = ("a", "it", "its", "the", "channel", "sample", "stage", "your")  # that start our sentences
_METRIC_CHANGE = 0.02  # of the reference's value


@dataclass
class Evidence:
    """Against one model, the gravest first."""

    ruin: str | None = None
    findings: list[Finding] = field(default_factory=list)  # those that stand in its way
    doubts: list[Doubt] = field(default_factory=list)  # of its measured quality
    gaps: list[str] = field(default_factory=list)  # what was not measured, or not gained
    score: Row | None = None


def candidates_of(report: Report) -> list[Candidate]:
    """As the run decided. A report that holds no decisions gets today's."""
    return report.manifest.candidates or decide(report)


def featured(report: Report) -> str | None:
    """The model that the page leads with: the one held to limits, or else the best candidate."""
    last, found = model_to_ship(report), candidates_of(report)
    if not found or any(gate.model for gate in report.manifest.gates):
        return last
    return min(
        reversed(found), key=lambda it: (DECISIONS.index(it.decision), it.model != last)
    ).model


def decide(report: Report) -> list[Candidate]:
    return [_decide(report, model) for model in lineage.candidate_models(report)]


def _decide(report: Report, model: str) -> Candidate:
    found, gained = evidence(report, model), gains.gains_of(report, model)
    ruin = found.ruin or broken_limit(report, model)
    against = [f"{it.message} ({it.code})" for it in found.findings]
    against += [*(it.reason for it in found.doubts), *found.gaps]
    if not gained.is_worthwhile:
        against.append("it was not shown to be smaller or faster")
    sentences = [cause.rstrip(".") for cause in ([ruin] if ruin else against[:2])]
    if found.score:
        samples = counted(found.score["samples"], "sample")
        sentences.append(f"Quality on {samples}: {', '.join(quality.in_words(found.score))}")
    sentences += gained.words
    return Candidate(
        model=model,
        decision="reject" if ruin else "check" if against else "ship",
        reason=" ".join(f"{_capitalised(text)}." for text in sentences),
        file=lineage.file_of(report, model),
    )


def _capitalised(text: str) -> str:
    """Only our own words: a model's or a layer's name keeps its case."""
    first = text.partition(" ")[0]
    return first.capitalize() + text[len(first) :] if first in _WORDS else text


def evidence(report: Report, model: str) -> Evidence:
    """From the scores that speak most against it, among those that can be believed."""
    each = [_of_scores(report, model, *own) for own in _scores(report, model)]
    believed = [it for it in each if it.ruin or not any(f.code in _VOIDING for f in it.findings)]
    unmeasured = Evidence(gaps=["its quality was not measured against a float model"])
    found = max(believed or each or [unmeasured], key=lambda it: (bool(it.ruin), len(it.doubts)))
    found.findings = [*found.findings, *_of_model(report, model)]
    if lineage.is_simulation(report, model):
        found.gaps.append("it only simulates quantization. Export it, and score the real kernels")
    manifest = report.manifest
    unfinished = [stage for stage, it in manifest.stages.items() if it.status == "failed"]
    found.gaps += [
        f"stage {stage} did not finish"
        for stage in (*unfinished, *manifest.stages_left)
        if model in manifest.needs.get(stage, ())
    ][:1]
    found.gaps += ["the run did not finish"] * (manifest.status == "interrupted")
    return found


def _scores(report: Report, model: str) -> Iterator[tuple[str, Result, Row]]:
    """`tune` has scores too, on the samples that it held out."""
    for stage, result in report.results.items():
        for row in score_rows(result).values() if result.kind in ("evaluate", "tune") else ():
            is_against_float = not lineage.is_quantized(report, row["reference"])
            if row["model"] == model != row["reference"] and is_against_float:
                yield stage, result, row


def _of_scores(report: Report, model: str, stage: str, result: Result, row: Row) -> Evidence:
    outputs = [own for own in result.tables.get("outputs", []) if own["model"] == model]
    found = Evidence(quality.ruin(row, outputs), doubts=quality.doubts(row, outputs), score=row)
    loaders = (it for it in report.manifest.needs.get(stage, ()) if it in report.results)
    stages = [result, *(report.results[it] for it in loaders)]
    found.findings = [
        finding
        for own in stages
        for finding in own.findings
        if finding.code in _VOIDING and finding.model in (model, None)
    ]
    if result.summary.get("random_input"):
        found.ruin = None  # noise leaves the calibrated ranges, and so spoils a healthy model
        found.doubts.insert(0, Doubt("it was scored on random input", "real samples"))
    reference = result.tables["scores"][0]
    for metric in result.summary.get("task_metrics", ()):
        before, after = reference[metric], row[metric]
        if None in (before, after) or abs(after - before) > _METRIC_CHANGE * abs(before):
            change = " to ".join("none" if it is None else f"{it:.4g}" for it in (before, after))
            found.doubts.insert(0, Doubt(f"your metric {metric} moves from {change}"))
    return found


def _of_model(report: Report, model: str) -> Iterator[Finding]:
    """What was found in the model, in its simulation, or in the stages that made it."""
    sources = lineage.sources(report, model)
    for stage, result in report.results.items():
        for finding in (it for it in result.findings if it.severity != "info"):
            is_inherited = finding.code in _HIDDEN and finding.model in sources
            is_in_making = finding.code in _VOIDING and stage in sources - {model}
            is_own = finding.model == model and (
                finding.severity == "error" or finding.code == "random_calibration"
            )
            if is_inherited or is_in_making or is_own:
                yield finding
