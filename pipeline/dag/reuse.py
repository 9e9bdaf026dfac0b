"""Runs a stage for the runner."""

from __future__ import annotations

from collections.abc import Callable

from pipeline.dag.check import Experiment
from pipeline.report.manifest import StageRecord
from pipeline.stages.base import Context, Outcome


class Reuse:
    def __init__(self, experiment: Experiment, say: Callable[[str], None]) -> None:
        self._experiment = experiment
        self._say = say

    def outcome(self, context: Context, record: StageRecord) -> Outcome:
        return self._experiment.stages[context.stage_id].run(context)
