"""Compares two runs, or two sweeps job by job."""

from __future__ import annotations

from dataclasses import replace

from pipeline.core.errors import InputError, did_you_mean
from pipeline.report.diff import settings
from pipeline.report.diff.changes import Change, Comparison, Move, Tolerances, pairs
from pipeline.report.diff.figures import figure_moves, successor_moves
from pipeline.report.diff.judgements import decision_moves, gate_moves
from pipeline.report.diff.layers import layer_moves, output_moves
from pipeline.report.diff.sides import Side, Sides
from pipeline.report.store.files import JOBS_FOLDER, Report
from pipeline.report.store.manifest import JobRecord
from pipeline.report.views.digest import first_problem
from pipeline.report.views.sweep_table import job_records, settings_of, swept_keys

_QUALITY = ("accuracy", "agreement", "sqnr_db")
_PLACEMENT = ("partitions", "mac_share", "device")


def compare(
    old: Report, new: Report, tolerances: Tolerances | None = None, model: str | None = None
) -> Comparison:
    """With `model`, only that one's figures and layers are compared."""
    tolerances = tolerances or Tolerances()
    sweeps = [report for report in (old, new) if report.manifest.jobs is not None]
    if len(sweeps) == 1:
        raise InputError(
            f"{sweeps[0].folder} is a sweep, and the other report is one run. "
            f"Name one of its jobs, such as {sweeps[0].folder / JOBS_FOLDER / '0'}."
        )
    if model is not None:
        runs = [run for report in (old, new) for run in (report, *report.jobs.values())]
        known = {name for run in runs for name in Side(run).models}
        if model not in known:
            raise InputError(
                f"neither report measured a model '{model}'. {did_you_mean(model, known)}"
            )
    return (_of_sweeps if sweeps else _of_runs)(old, new, tolerances, model)


def _begin(old: Report, new: Report) -> Comparison:
    found = Comparison(old.title, new.title, incomplete=_shortcoming(new))
    if shortcoming := _shortcoming(old):
        found.notes.append(f"Only what the old report holds was compared: {shortcoming}.")
    return found


def _shortcoming(report: Report) -> str | None:
    status = report.manifest.status
    if status == "ok":
        return None
    problem = None if status == "running" else first_problem(report)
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
    found.models = _model_changes(sides)
    for model in dict.fromkeys([*sides.old.models, *(former.get(m, m) for m in sides.new.models)]):
        if chosen is None or sides.is_chosen(model):
            _add_model(found, sides, model)
    if chosen is None and sides.ships_another:
        name = str(sides.new.shipped)
        found.figures += [replace(move, model=name) for move in successor_moves(sides)]
    found.figures += [*gate_moves(sides), *decision_moves(sides)]
    found.incomparable = _why_incomparable(found.figures, chosen, sides)
    found.notes = list(dict.fromkeys(found.notes))
    return found


def _why_incomparable(moves: list[Move], chosen: str | None, sides: Sides) -> str | None:
    """None where a figure of quality was compared, or where neither run measured any."""
    model = sides.now(chosen) if chosen else sides.new.shipped
    own = [move for move in moves if move.model == model and move.figure in _QUALITY]
    if not own or any(move.verdict not in ("not_comparable", "new") for move in own):
        return None
    reason = next((move.reason for move in own if move.reason), "the old report has none")
    return f"The quality of {model} could not be compared ({reason})"


def _add_model(found: Comparison, sides: Sides, model: str) -> None:
    name = sides.now(model)
    figures = [*figure_moves(sides, model), *output_moves(sides, model)]
    if not sides.new.has_stage(name) and not sides.is_main(model):
        # A step on the way was taken out of the experiment, and nothing is left to measure.
        figures = [replace(move, verdict="gone", reason=None) for move in figures]
    elif found.incomplete:  # what it did not get to is not known to be lost
        figures = [
            replace(it, verdict="gone", reason=None) if it.new is None else it for it in figures
        ]
    layers, obstacles = layer_moves(sides, model)
    if any(placement.example for placement in sides.new.of(name).placements):
        figures, layers = (list(map(_without_placement, own)) for own in (figures, layers))
    found.figures += [replace(move, model=name) for move in figures]
    found.layers += [replace(move, model=name) for move in layers]
    found.notes += obstacles


def _without_placement(move: Move) -> Move:
    """On a chip that the user did not choose, it is shown and does not count."""
    counts = move.verdict == "regression" and move.figure in _PLACEMENT
    return replace(move, verdict="worse") if counts else move


def _model_changes(sides: Sides) -> list[Change]:
    old, new = sides.old, sides.new
    gone = [model for model in old.models if sides.now(model) not in new.models]
    came = [model for model in new.models if model not in map(sides.now, old.models)]
    changes = [Change("renamed", *ids) for ids in sides.renamed.items()]
    changes += [Change(model, "measured", None) for model in gone]
    changes += [Change(model, None, "measured") for model in came]
    if sides.ships_another:
        changes.append(Change("to ship", old.shipped, new.shipped))
    return changes


def _of_sweeps(old: Report, new: Report, tolerances: Tolerances, chosen: str | None) -> Comparison:
    found = _begin(old, new)
    before, after = job_records(old), job_records(new)
    # A key that all of a sweep's jobs share is a change to the config, and names no job.
    swept = {key for jobs in (before, after) for key in swept_keys([*map(_overrides, jobs)])}

    def identity(job: JobRecord) -> str:
        return " ".join(
            f"{key}={it}" for key, it in sorted(_overrides(job).items()) if key in swept
        )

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
            lost = Move("job", one.status, None, "regression", "no longer measured", label)
            found.figures.append(lost)
    return found


def _overrides(job: JobRecord) -> dict[str, str]:
    given = settings_of(job.overrides)
    return {key: value for key, value in given.items() if key not in settings.HOUSEKEEPING}
