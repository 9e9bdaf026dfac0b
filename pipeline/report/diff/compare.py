"""Compares two runs, or two sweeps job by job."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, get_args

from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.results import About
from pipeline.report.decisions.candidates import candidates_of
from pipeline.report.decisions.figures import Figures
from pipeline.report.decisions.wording import quality_words
from pipeline.report.diff import rules, settings
from pipeline.report.diff.changes import Change, Comparison, Move, Tolerances, Verdict, pairs
from pipeline.report.diff.layers import add_layers
from pipeline.report.diff.sides import Side, Sides
from pipeline.report.store.manifest import DECISIONS, JobRecord, swept_keys
from pipeline.report.store.report import JOBS_FOLDER, Report

_OUTPUT_SQNR = "output_sqnr_db"  # from a layer comparison. It is used if there is no score


def compare(
    old: Report, new: Report, tolerances: Tolerances | None = None, model: str | None = None
) -> Comparison:
    """Compares two reports. With `model`, only that model's figures and layers are compared."""
    if old.is_sweep != new.is_sweep:
        sweep = (old if old.is_sweep else new).folder
        raise InputError(
            f"{sweep} is a sweep, and the other report is one run. "
            f"Name one of its jobs, such as {sweep / JOBS_FOLDER / '0'}."
        )
    if model is not None:
        runs = *old.runs.values(), *new.runs.values()
        if model not in (known := {it for run in runs for it in Side(run).models}):
            hint = did_you_mean(model, known)
            raise InputError(f"neither report measured a model '{model}'. {hint}")
    return (_of_sweeps if old.is_sweep else _of_runs)(old, new, tolerances or Tolerances(), model)


def _begin(old: Report, new: Report) -> Comparison:
    found = Comparison(old.title, new.title, incomplete=_shortcoming(new))
    if shortcoming := _shortcoming(old):
        found.notes.append(f"Only what the old report holds was compared: {shortcoming}.")
    return found


def _shortcoming(report: Report) -> str | None:
    if (status := report.manifest.status) == "ok":
        return None
    problem = None if status == "running" else report.first_problem
    state = "failed" if status == "failed" else f"is {status}"
    return f"the run {state}" + (f" ({problem.rstrip('.')})" if problem else "")


def _of_runs(old: Report, new: Report, tolerances: Tolerances, chosen: str | None) -> Comparison:
    found, sides = _begin(old, new), Sides(Side(old), Side(new), tolerances, chosen)
    if sides.old.config is None or sides.new.config is None:
        found.notes.append("A config.yaml cannot be read, so the configs were not compared.")
    else:
        found.config = settings.config_changes(sides.old.config, sides.new.config)
    found.environment = settings.environment_changes(old.manifest, new.manifest)
    found.inputs = settings.input_changes(old.manifest, new.manifest)
    found.stages = settings.stage_changes(old.manifest, new.manifest)
    found.gates = settings.gate_changes(old.manifest, new.manifest)
    former = {now: before for before, now in sides.renamed.items()}
    found.new_findings = settings.findings_only_in(new, old, former)
    found.gone_findings = settings.findings_only_in(old, new, sides.renamed)
    were, are = sides.old.models, [former.get(it, it) for it in sides.new.models]
    found.models = [Change("renamed", *ids) for ids in sides.renamed.items()]
    found.models += [Change(it, "measured", None) for it in were if it not in are]
    found.models += [Change(it, None, "measured") for it in are if it not in were]
    for model in filter(sides.counts, dict.fromkeys([*were, *are])):
        found.figures += _of_model(sides, model, is_complete=not found.incomplete)
        add_layers(found, sides, model)
    if sides.ships_another:
        found.models.append(Change("to ship", sides.old.shipped, sides.new.shipped))
        found.figures += _of_successor(sides) if chosen is None else ()
    found.score = _score(sides)
    found.incomparable = _why_incomparable(found.figures, sides)
    found.figures += [*_gate_moves(sides), *_decision_moves(sides)]
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _of_model(sides: Sides, model: str, is_complete: bool) -> Iterator[Move]:
    name = sides.now(model)
    # An intermediate model may be taken out of the experiment, which leaves nothing to measure.
    has_left = not sides.new.has_stage(name) and not sides.is_main(model)
    was_scored, is_scored = sides.old.of(model, "quality"), sides.new.of(name, "quality")
    for about in get_args(About):
        for move in _moves(sides, sides.old.of(model, about), sides.new.of(name, about)):
            change: dict[str, Any] = {}
            if move.figure == _OUTPUT_SQNR:
                if was_scored or (is_scored and None in (move.old, move.new)):
                    continue
                change = {"figure": "sqnr_db"}
            is_slower = move.figure == "median_ms" and move.verdict == "regression" and move.new
            is_its_own = about in ("kernels", "speed", "memory") or move.figure == "size_bytes"
            if is_its_own and (other := sides.other_runtime(model)):
                if move.old is not None:
                    change |= {"verdict": "not_comparable", "reason": other}
            elif has_left or (move.new is None and not is_complete):
                change |= {"verdict": "gone", "reason": None}
            elif is_slower and not sides.is_main(model):
                change |= {
                    "verdict": "worse",
                    "reason": "only the time of the model to ship can be a regression",
                }
            yield replace(move, model=name, **change)


def _moves(sides: Sides, old: list[Figures], new: list[Figures]) -> Iterator[Move]:
    """Pairs groups of figures. Leftovers pair too, and show as not comparable instead of gone."""
    if not old and not new:
        return
    about = (old or new)[0].about
    if about == "kernels" and not any(it.value for own in (*old, *new) for it in own.items):
        return  # a float model
    keys = [
        lambda it: (it.where, it.stage),
        lambda it: it.where,
        lambda it: it.conditions.get("runtime"),
        lambda _: 0,
    ]
    if is_by_stage := about in ("quality", "other"):
        keys = [
            lambda it: (it.stage, (it.main or it.items)[0].name),
            lambda it: it.stage,
            lambda it: about == "quality" or it.main[0].name,
        ]
    for one, two in pairs(old, new, *keys):
        own = two or one
        assert own is not None
        where = own.stage * (max(len(old), len(new)) > 1) if is_by_stage else own.where
        for move in rules.moves(one, two, sides.circumstances(one, two)):
            yield replace(move, where=move.where or where * (about != "kernels"))


def _of_successor(sides: Sides) -> Iterator[Move]:
    """The quality of the new model to ship, against that of the previous one."""
    old, new = sides.old.shipped, str(sides.new.shipped)
    for move in _moves(sides, sides.old.of(old, "quality"), sides.new.of(new, "quality")):
        if move.old is not None and move.new is not None:
            yield replace(move, model=new, where=f"{move.where} in place of {old}".strip())


def _score(sides: Sides) -> str | None:
    model = sides.now(sides.chosen) if sides.chosen else sides.new.shipped
    for own in sides.new.of(model, "quality"):
        for words in quality_words(own)[:1]:
            return f"{model} now has {words}{f', under the task {own.task}' * bool(own.task)}."
    return None


def _why_incomparable(moves: list[Move], sides: Sides) -> str | None:
    """Why quality could not be compared. None if it was, or if neither run measured it.

    If the old run had a score against labels, the outputs' error cannot stand in for it.
    """
    model = sides.now(sides.chosen) if sides.chosen else sides.new.shipped
    names = {"sqnr_db", *(it.name for own in sides.new.of(model, "quality") for it in own.items)}
    before = (it for it in sides.old.models if sides.now(it) == model)
    labelled = {
        it.name
        for own in sides.old.of(next(before, None), "quality")
        for it in own.main
        if not it.relative
    }
    own = [move for move in moves if move.model == model and move.figure in (labelled or names)]
    if not own or any(move.verdict not in ("not_comparable", "new") for move in own):
        return None
    reason = next(
        (move.reason for move in own if move.reason), "the old report has no figure of quality"
    )
    return f"The quality of {model} could not be compared ({reason})"


def _gate_moves(sides: Sides) -> Iterator[Move]:
    before = {gate.name: gate.passed for gate in sides.old.report.manifest.gates}
    for gate in sides.new.report.manifest.gates:
        if sides.counts(gate.model) and not gate.passed and before.get(gate.name, True):
            old = "passed" if gate.name in before else None
            yield Move(
                "gate", old, "failed", "regression", gate.message, gate.name, gate.model or ""
            )


def _decision_moves(sides: Sides) -> Iterator[Move]:
    before = {sides.now(it.model): it.decision for it in candidates_of(sides.old.report)}
    for new in candidates_of(sides.new.report):
        if (old := before.get(new.model)) != new.decision and sides.counts(new.model):
            verdict: Verdict = (
                "regression" if new.decision == "reject" else "worse" if old else "new"
            )
            is_better = old and DECISIONS.index(new.decision) < DECISIONS.index(old)
            yield Move(
                "decision", old, new.decision, "better" if is_better else verdict, model=new.model
            )


def _of_sweeps(old: Report, new: Report, tolerances: Tolerances, chosen: str | None) -> Comparison:
    found, before, after = _begin(old, new), old.job_records(), new.job_records()
    # A key that all of a sweep's jobs share is a config change, and identifies no job.
    swept = sorted({*swept_keys(before), *swept_keys(after)} - {*settings.HOUSEKEEPING})

    def identity(job: JobRecord) -> str:
        return " ".join(f"{key}={job.settings[key]}" for key in swept if key in job.settings)

    picks = [{it.where: it.picked or None for it in own.manifest.choices} for own in (old, new)]
    for where in (it for it in picks[0] | picks[1] if picks[0].get(it) != picks[1].get(it)):
        found.models.append(Change(f"to ship {where}".strip(), *(it.get(where) for it in picks)))
    for one, two in pairs(before, after, identity):
        record = two or one
        assert record is not None
        label = identity(record) or f"job {record.number}"
        label += f" (job {record.number})" * (label in found.jobs)
        runs = one and old.jobs.get(one.number), two and new.jobs.get(two.number)
        if runs[0] and runs[1]:
            found.jobs[label] = _of_runs(runs[0], runs[1], tolerances, chosen)
        elif two and not runs[1]:
            found.incomplete = found.incomplete or f"{label} has no report"
        elif two:
            found.figures.append(Move("job", None, two.status, "new", where=label))
        elif one and one.status == "ok":
            found.figures.append(Move("job", "ok", None, "regression", "no longer measured", label))
    return found
