"""Checks a finished run against `fail_on`, `limits` and the goals of `tune`."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.core.errors import did_you_mean
from pipeline.core.limits import Limit, Limits
from pipeline.core.results import SEVERITY_RANK, About, Gate
from pipeline.report.decisions.figures import (
    KIND_ABOUT,
    about_of,
    figures_of,
    in_leading_order,
    model_to_ship,
    models_by_stage,
)
from pipeline.report.store.report import Report


def judge(report: Report, fail_on: str, limits: Limits | None) -> None:
    """Fills the manifest's `gates` and `failed_gates`."""
    manifest, limits = report.manifest, limits or Limits()
    manifest.gates = []  # `model_to_ship` would take its answer from earlier gates
    model = limits.model or model_to_ship(report)
    gates = [
        *_severity_gates(report, fail_on),
        *(_check(report, it, model) for it in limits.each()),
    ]
    gates += (
        gate.model_copy(update={"name": f"{stage}.{gate.name}", "stage": stage})
        for stage, result in report.results.items()
        for gate in result.gates
    )
    manifest.gates = gates
    manifest.failed_gates = [f"{it.name}={it.brief or it.message}" for it in gates if not it.passed]


def lesser_figures(report: Report) -> list[str]:
    """The metrics that a full screen can drop: not a leading metric, and not named by a gate."""
    found = (it for own in figures_of(report, "quality") for it in own.main)
    own = in_leading_order(found)
    leading = {it.relative: name for name, it in reversed(own.items())}
    limits = (it for it in report.manifest.gates if it.limit is not None)
    gated = [Limit.of(it.name.removeprefix(f"{it.stage}."), 0).name for it in limits]
    return [name for name in own if name not in (*leading.values(), *gated, "sqnr_db")]


def limit_of(gate: Gate) -> Limit | None:
    """The limit behind a gate. None for `fail_on`, and for a goal of `tune`."""
    return None if gate.limit is None or gate.stage else Limit.of(gate.name, gate.limit)


def broken_limit(report: Report, model: str) -> Gate | None:
    """A gate that the model fails, or a limit on another model that this one would fail."""
    gates = report.manifest.gates
    own = [gate for gate in gates if gate.model == model]
    checks = (_check(report, limit, model) for limit in filter(None, map(limit_of, gates)))
    return next((it for it in (*own, *(it for it in checks if it.measured)) if not it.passed), None)


def _severity_gates(report: Report, fail_on: str) -> Iterator[Gate]:
    if (least := SEVERITY_RANK.get(fail_on)) is not None:
        grave = (it.code for it in report.findings if SEVERITY_RANK[it.severity] >= least)
        codes, kinds = ", ".join(dict.fromkeys(grave)), "warning or " * (fail_on != "error")
        message = f"No {kinds}error is allowed, and the run has {codes or 'none'}."
        yield Gate(name="fail_on", passed=not codes, message=message, brief=f"{fail_on}: {codes}")


def _check(report: Report, limit: Limit, model: str | None) -> Gate:
    """Quality is taken from the first stage that compares the model with another.

    Any other figure must meet the limit in every stage, and a stage that failed counts against it.
    """
    own = figures_of(report, model=model or "")
    groups = [it for it in own if any(each.name == limit.name for each in it.items)]
    about = about_of(report, limit.name)
    if about == "quality" and groups:
        stage = min(groups, key=lambda it: it.reference == model).stage
        groups = [it for it in groups if it.stage == stage]
    gaps = [] if about == "quality" and groups else list(_unfinished(report, about, model))
    if limit.name == "speedup" and any(it.value("speedup") for it in groups):
        # On one of its runtimes it may be the reference, which has no speed-up.
        groups = [it for it in groups if it.value("speedup") or it.simulated or not it.main]
    if not groups and not gaps and about in KIND_ABOUT:
        gaps = [f"no `{KIND_ABOUT[about]}` stage {'lists it' if model else 'is in the experiment'}"]
    elif not groups and not gaps and own:
        names = {each.name for it in own for each in it.items}
        gaps = [f"no stage gives its {limit.name}. {did_you_mean(limit.name, names)}".rstrip(". ")]
    return limit.check(model, (each for it in groups for each in it.items), gaps)


def _unfinished(report: Report, about: About, model: str | None) -> Iterator[str]:
    for stage, models in models_by_stage(report, about).items():
        record = report.manifest.stages.get(stage)
        if record and not record.succeeded and model in models:
            outcome = "failed" if record.status == "failed" else "was skipped"
            yield f"{stage} {outcome} ({record.reason})"
