"""The tables and findings of `tune`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pipeline.core.results import Finding, Row
from pipeline.quantize.recipe import Recipe
from pipeline.report.formats import cell, counted
from pipeline.tuning.goals import Check, Goals
from pipeline.tuning.quality import Quality
from pipeline.tuning.trials import FLOAT, Trial, Workshop

_LEVELS = {"uint8": "with uint8 weights", "16 bits": "at 16 bits", "float": "left float"}


@dataclass
class GoalRow:
    model: str
    goal: str
    wanted: float | str
    reached: float | str | None
    met: bool
    reason: str | None


@dataclass
class TrialRow:
    model: str
    trial: str
    changes: str
    simulated: bool
    sqnr_db: float | None
    agreement: float | None
    accuracy: float | None
    speedup: float | None
    on_target: bool | None
    reason: str | None
    recipe: dict[str, object]


@dataclass
class FrontierRow:
    model: str
    trial: str
    changes: str
    sqnr_db: float | None
    agreement: float | None
    accuracy: float | None
    median_ms: float | None
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None
    size_bytes: int
    on_frontier: bool
    chosen: bool


def checks_of(goals: Goals, shop: Workshop, trial: Trial, quality: Quality) -> list[Check]:
    checks = goals.of_quality(quality)
    if goals.min_speedup is not None:
        noise = shop.timing_noise(trial)
        met = shop.is_fast_enough(trial) and not noise
        reason = noise and f"the timing cannot be trusted, since {noise}"
        checks.append(Check("min_speedup", goals.min_speedup, trial.least_speedup, met, reason))
    if goals.target and trial.placement:
        reached = counted(trial.placement.partitions, "partition")
        if off := trial.placement.off_target:
            since = "" if shop.left_target(trial) else ", as before tuning"
            reached += f", {counted(len(off), 'layer')} off it{since}"
        met = shop.stays_on_target(trial) and trial.placement.partitions > 0
        checks.append(Check("target", goals.target.name, reached, met))
    return checks


def placement_summary(goals: Goals, trial: Trial) -> Row:
    if not (goals.target and trial.placement):
        return dict.fromkeys(("target", "partitions", "mac_share"))
    own = trial.placement
    return {"target": goals.target.name, "partitions": own.partitions, "mac_share": own.mac_share}


def trial_rows(name: str, shop: Workshop) -> Iterator[TrialRow]:
    """On the samples of the search."""
    for trial in shop.trials:
        if quality := trial.real or trial.simulated:
            figures = quality.sqnr_db, quality.agreement, quality.accuracy
        else:
            figures = None, None, None
        yield TrialRow(
            name,
            trial.name,
            changes_in(trial, shop.trials[0].recipe),
            trial.real is None,
            *figures,
            trial.speedup,
            shop.stays_on_target(trial) if trial.placement else None,
            trial.failure or (None if quality else "the time ran out"),
            trial.recipe.to_mapping(),
        )


def frontier_rows(
    name: str, shop: Workshop, held_out: Mapping[Trial, Quality], unchanged: Quality, chosen: Trial
) -> list[FrontierRow]:
    """On the held-out samples. A point is on the frontier unless another is better and faster."""
    start = shop.trials[0].recipe
    points = [(FLOAT, "not quantized", unchanged, shop.float_timing, shop.float_onnx)]
    points += [(t.name, changes_in(t, start), q, t.timing, t.onnx) for t, q in held_out.items()]  # type: ignore[misc]
    costs = [(quality.noise, timing.get("median_ms")) for _, _, quality, timing, _ in points]
    timed = [(noise, ms) for noise, ms in costs if ms is not None]
    return [
        FrontierRow(
            name,
            trial,
            changes,
            quality.sqnr_db,
            quality.agreement,
            quality.accuracy,
            timing.get("median_ms"),
            timing.get("speedup"),
            timing.get("speedup_low"),
            timing.get("speedup_high"),
            size_bytes=model.size_bytes(),
            on_frontier=own in timed and not any(_beats(other, own) for other in timed),
            chosen=trial == chosen.name,
        )
        for (trial, changes, quality, timing, model), own in zip(points, costs, strict=True)
    ]


def _beats(one: tuple[float, float], other: tuple[float, float]) -> bool:
    return one != other and one[0] <= other[0] and one[1] <= other[1]


def changes_in(trial: Trial, start: Recipe) -> str:
    """In a few words."""
    before, after = (_for_most_layers(recipe) for recipe in (start, trial.recipe))
    parts = [
        f"{key}: {str(value).lower()}"
        for group in ("activations", "weights")
        for key, value in after[group].items()
        if value != before[group][key]
    ]
    added = trial.recipe.overrides[len(start.overrides) :]
    for option, words in (("equalize", "equalised"), ("calibration", "calibrated otherwise")):
        if count := sum(option in override.activations.model_fields_set for override in added):
            parts.append(f"{counted(count, 'layer')} {words}")
    raised = Counter(item.level for item in sorted(trial.rung))
    parts += [f"{counted(count, 'layer')} {_LEVELS[level]}" for level, count in raised.items()]
    return "; ".join(parts) or "the recipe as given"


def _for_most_layers(recipe: Recipe) -> dict[str, dict[str, object]]:
    """An override that matches every layer takes the place of the recipe's own options."""
    own = recipe.for_layer([""])
    return {"activations": own.activations.model_dump(), "weights": own.weights.model_dump()}


def missed(
    name: str, goals: Goals, shop: Workshop, chosen: Trial, checks: Sequence[Check], is_late: bool
) -> Iterator[Finding]:
    failed = [check for check in checks if not check.met]
    if not failed:
        return
    assert chosen.real is not None
    gaps = "; ".join(
        f"{c.goal} is {_shown(c, c.wanted)}, and it has {_shown(c, c.reached)}"
        + f", but {c.reason}" * bool(c.reason)
        for c in failed
    )
    good = [t for t in shop.built if t.real and all(c.met for c in goals.of_quality(t.real))]
    if all(check.met for check in checks_of(goals, shop, chosen, chosen.real)):
        advice = (
            "It met them on the samples of the search, and not on those held out. Give more "
            "samples, or ask for a little more than you need."
        )
    elif all(check.reason for check in failed):
        advice = "Run it again on a quiet machine, or with fewer threads."
    elif is_late:
        advice = "The time ran out. Raise `max_seconds`."
    elif good and chosen not in good:
        fastest = max(good, key=lambda trial: trial.speedup or 0)
        advice = (
            f"The trial '{fastest.name}' has the quality, at {cell('speedup', fastest.speedup)} "
            "the float speed. The `trials` table holds its recipe."
        )
    else:
        advice = "The `frontier` table shows what can be had. Ease a goal, or fine-tune with qat."
    yield Finding(
        code="goal_missed",
        severity="warning",
        model=name,
        message=f"no recipe met the goals, so this is the best that was found: {gaps}",
        advice=advice,
    )


def _shown(check: Check, value: float | str | None) -> str:
    column = {"min_speedup": "speedup", "min_sqnr_db": "sqnr_db"}.get(check.goal, "share")
    return cell(column, value) + (" dB" if column == "sqnr_db" else "")


def timing_findings(name: str, shop: Workshop, chosen: Trial) -> Iterator[Finding]:
    for finding in (item for item in shop.timing_findings if item.model == chosen.name):
        message = finding.message.replace(chosen.name, name, 1)
        yield finding.model_copy(update={"model": name, "message": message})


def speed_summary(timing: Row) -> Row:
    keys = ("median_ms", "speedup", "speedup_low", "speedup_high", "batch_size", "threads")
    return {key: timing.get(key) for key in keys}
