"""The tables of `tune`, and its finding for a missed goal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pipeline.core.results import Finding, Gate, Row
from pipeline.quantize.recipe import Recipe
from pipeline.report.formats import cell, counted
from pipeline.tuning.goals import SIZES, Attained, Goals
from pipeline.tuning.quality import Quality
from pipeline.tuning.trials import Trial, Trials

SPEEDS = ("median_ms", "speedup", "speedup_low", "speedup_high")


@dataclass
class GoalRow:
    model: str
    goal: str
    wanted: float | str | None
    reached: float | str | None
    met: bool
    reason: str | None  # why it is not met, where the figure does not show that


def checked_goals(
    goals: Goals, trials: Trials, trial: Trial, quality: Quality
) -> list[tuple[Gate, GoalRow]]:
    name, found = trials.name, []
    for it in goals.gates(goals.all, [*quality.measurements, *trials.measurements(trial)]):
        reason = None if it.measured else it.message
        found.append((it, GoalRow(name, it.name, it.limit, it.found, it.passed, reason)))
    if goals.target:
        reached = counted(trial.coverage["partitions"], "partition")
        if trial.off_target:
            since = "" if trials.left_target(trial) else ", as before tuning"
            reached += f", {counted(len(trial.off_target), 'layer')} off it{since}"
        met = trials.stays_on_target(trial) and trial.coverage["partitions"] > 0
        brief = f"{goals.target.name}: {name} has {reached}"
        gate = Gate(name="target", passed=met, message=f"On {brief}.", brief=brief, model=name)
        found.append((gate, GoalRow(name, "target", goals.target.name, reached, met, None)))
    return found


def trial_rows(trials: Trials) -> Iterator[Row]:
    """A row for each trial, measured on the search's samples."""
    assert trials.all[0].quality is not None
    unknown = dict.fromkeys(trials.all[0].quality.figures)
    for trial in trials.all:
        yield {
            **_names(trials, trial),
            "simulated": False,
            **(trial.quality.figures if trial.quality else unknown),
            "file_bytes": trial.facts.get("file_bytes"),
            **{key: it for key, it in trial.facts.items() if key.startswith("predicted_")},
            "speedup": trial.timing.get("speedup"),
            "on_target": trials.stays_on_target(trial) if trial.coverage else None,
            "reason": trial.failure,
            "recipe": trial.recipe.to_mapping(),
        }


def frontier_rows(
    trials: Trials, held_out: Mapping[Trial, Quality], chosen: Trial
) -> Iterator[Row]:
    """A row for each trial that was scored on the held-out samples. A timed trial is on the
    frontier unless another has less error and is at least as fast, beyond both their intervals."""
    speeds = {it: _speedup_interval(it.timing) for it in held_out if it.timing.get("median_ms")}
    for trial, quality in held_out.items():
        better = (low for it, (low, _) in speeds.items() if held_out[it].noise < quality.noise)
        yield {
            **_names(trials, trial),
            **quality.figures,
            **{
                f"{it.name}_{end}": getattr(it, end)
                for it in quality.measurements
                for end in ("low", "high")
                if it.low is not None and not it.part and it.value == quality.figures.get(it.name)
            },
            **{key: trial.timing.get(key) for key in (*SPEEDS, "noise")},
            **{key: trial.facts[key] for key in SIZES},
            "on_frontier": max(better, default=0) < speeds[trial][1] if trial in speeds else None,
            "chosen": trial is chosen,
        }


def _speedup_interval(timing: Row) -> tuple[float, float]:
    """Trials are timed in several processes, so only their ratios to the float model compare."""
    if timing.get("noise"):
        return 0, math.inf
    speedup = timing.get("speedup") or 1.0  # the float model has none
    return timing.get("speedup_low") or speedup, timing.get("speedup_high") or speedup


def _names(trials: Trials, trial: Trial) -> Row:
    changes = "not quantized" if trial is trials.float else _changes(trial, trials.float.recipe)
    return {"model": trials.name, "trial": trial.name, "changes": changes}


def _changes(trial: Trial, start: Recipe) -> str:
    """What the trial changed, in a few words. An override that matches every layer counts as the
    recipe's own options."""
    before, after = (it.for_layer([""]) for it in (start, trial.recipe))
    parts = [
        "GPTQ" if value == "compensated" else f"{key}: {str(value).lower()}"
        for old, new in ((before.activations, after.activations), (before.weights, after.weights))
        for key, value in new
        if value != getattr(old, key)
    ]
    own = (it for it in trial.recipe.overrides if it not in start.overrides)
    added = Counter[object](it.activations.bits for it in own)
    added[8] = trial.facts.get("layers_at_8_bits", 0)
    for bits, words in ((8, "at 8 bits"), (16, "at 16 bits"), ("float", "left float")):
        parts += [f"{counted(added[bits], 'layer')} {words}"] if added[bits] else []
    return "; ".join(parts) or "the recipe as given"


def missed(
    goals: Goals,
    trials: Trials,
    chosen: Trial,
    attained: Mapping[Trial, Attained],
    gates: Sequence[Gate],
    is_late: bool,
) -> Iterator[Finding]:
    if not (failed := [gate for gate in gates if not gate.passed]):
        return
    assert chosen.quality is not None
    good = [trial for trial, own in attained.items() if own.is_enough and goals.quality]
    searched = (gate for gate, _ in checked_goals(goals, trials, chosen, chosen.quality))
    is_aim_met = not (indirect := goals.stand_ins | goals.scaled) or goals.are_safely_met(
        chosen.quality
    )
    if is_aim_met and all(gate.passed or gate.name in indirect for gate in searched):
        cause = "held_out"
        advice = (
            "The model met the goals on the search's samples, but not on the held-out ones. Give "
            "more samples, or set the goals a little higher than you need."
        )
    elif chosen.timing.get("noise") and all(gate.measured is False for gate in failed):
        cause, advice = (
            "noisy_timing",
            "The timing was too noisy. Run again on a quiet machine, or with fewer threads.",
        )
    elif is_late:
        cause, advice = "out_of_time", "The search ran out of time. Raise `max_seconds`."
    elif good and chosen not in good:
        fastest = max(good, key=lambda trial: trial.timing.get("speedup") or 0)
        cause, speedup = "limits", cell("speedup", fastest.timing.get("speedup"))
        advice = (
            f"The trial '{fastest.name}' meets the quality goals, at {speedup} the float model's "
            "speed. The `trials` table has its recipe."
        )
    else:
        cause = "out_of_reach"
        advice = (
            "The `frontier` table shows what the trials reached. Relax a goal, or fine-tune with "
            "`qat`."
        )
        if trials.mix:
            advice = "The `trials` and `sizes` tables show what each size gives. Relax a goal."
    gaps = " ".join(gate.message for gate in failed).rstrip(".")
    yield Finding(
        code="goal_missed",
        severity="warning",
        model=trials.name,
        cause=cause,
        message=f"no recipe met the goals, so this is the best that was found: {gaps}",
        advice=advice,
    )
