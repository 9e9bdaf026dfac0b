"""Chooses the trial that `tune` returns."""

from __future__ import annotations

from collections.abc import Mapping

from pipeline.tuning.goals import Attained, Goals
from pipeline.tuning.trials import Trial, Trials

_SAME_SPEED = 0.95


def choose(trials: Trials, goals: Goals, attained: Mapping[Trial, Attained]) -> Trial:
    """The fastest trial that meets the goals, or else the most accurate one within the limits."""

    def rank(trial: Trial) -> tuple[int, ...]:
        limits = trials.stays_on_target(trial), trials.count_kept(trial, goals.limits)
        is_slower = trial.timing.get("verdict") == "slower" and not (goals.target or trials.mix)
        return *limits, attained[trial].goals, not is_slower, attained[trial].is_enough

    ranks = {trial: rank(trial) for trial in attained}
    rivals = [trial for trial, own in ranks.items() if own == max(ranks.values())]
    if not attained[rivals[0]].is_enough:
        return min(rivals, key=_noise)
    if trials.mix:  # size predicts decoding speed more reliably than a timing does
        return min(rivals, key=lambda trial: trial.facts["file_bytes"])
    # Among trials of about equal speed, decide by figures that are the same in every run.
    fastest = max(rivals, key=_speedup)
    least = _SAME_SPEED * _speedup(fastest)
    least = min(least, fastest.timing.get("speedup_low") or least)
    tied = (trial for trial in rivals if _speedup(trial) >= least)
    if not trials.calibrator.sim.support.unpacks_weights:  # float layers then cost size
        return min(tied, key=lambda trial: trial.facts["file_bytes"])
    return min(tied, key=lambda trial: (_raised_layers(trial), _noise(trial)))


def _speedup(trial: Trial) -> float:
    return trial.timing.get("speedup") or 0.0


def _raised_layers(trial: Trial) -> int:
    return sum(it.activations.bits != 8 for it in trial.recipe.overrides)


def _noise(trial: Trial) -> float:
    assert trial.quality is not None
    return trial.quality.noise
