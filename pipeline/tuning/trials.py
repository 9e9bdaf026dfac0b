"""Makes a recipe's model and measures it: simulated, on real kernels, on a target, by the clock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.analysis.placement.deploy import deploy_device
from pipeline.analysis.speed.latency import latency
from pipeline.core.errors import InputError
from pipeline.core.results import Finding, Row
from pipeline.models.graph.model import GraphModel
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe
from pipeline.tuning.goals import Goals
from pipeline.tuning.ladder import Rung
from pipeline.tuning.quality import Judge, Quality

FLOAT = "float"


@dataclass(frozen=True)
class Placement:
    off_target: frozenset[str]  # layers
    partitions: int
    mac_share: float | None


@dataclass(eq=False)
class Trial:
    name: str
    recipe: Recipe
    rung: Rung = frozenset()
    cost: float = 0.0  # the ladder's guess, which only orders trials
    simulated: Quality | None = None
    real: Quality | None = None  # on the search samples, as is `simulated`
    onnx: OnnxModel | None = None
    timing: Row = field(default_factory=dict)
    placement: Placement | None = None
    failure: str | None = None

    @property
    def speedup(self) -> float | None:
        return self.timing.get("speedup")

    @property
    def least_speedup(self) -> float | None:
        """The lower end of the interval, which a goal goes by."""
        return self.timing.get("speedup_low")


class Workshop:
    def __init__(
        self, calibrator: Calibrator, judge: Judge, goals: Goals, timing_options: dict[str, Any]
    ) -> None:
        self.calibrator, self.judge, self._goals = calibrator, judge, goals
        self._timing_options = timing_options
        self.float_onnx = to_onnx(calibrator.fused, calibrator.data)
        self.float_timing: Row = {}
        self.timing_findings: list[Finding] = []
        self.trials: list[Trial] = []
        self._latest: dict[Trial, GraphModel] = {}

    @property
    def built(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.onnx]

    def trial(self, name: str, recipe: Recipe, rung: Rung = frozenset(), cost: float = 0) -> Trial:
        """A recipe that was tried before keeps its trial."""
        for known in self.trials:
            if known.recipe.to_mapping() == recipe.to_mapping():
                return known
        self.trials.append(Trial(name, recipe, rung, cost))
        return self.trials[-1]

    def graph(self, trial: Trial) -> GraphModel:
        """Only the latest is kept, since each is as large as the float model."""
        if trial not in self._latest:
            self._latest.clear()
            self._latest[trial] = self.calibrator.calibrate(trial.recipe)
        return self._latest[trial]

    def simulate(self, trial: Trial) -> Quality:
        trial.simulated = trial.simulated or self.judge.quality(self.graph(trial))
        return trial.simulated

    def build(self, trial: Trial) -> None:
        """A trial that onnxruntime refuses is recorded as that, unless it is the first."""
        if trial.onnx or trial.failure:
            return
        try:
            exported = to_onnx(self.graph(trial), self.calibrator.data).with_qat_weights(None)
            trial.real = self.judge.quality(exported)
        except InputError as error:
            if not self.built:
                raise
            trial.failure = str(error)
            return
        trial.onnx = exported
        if self._goals.target:
            tables = deploy_device([exported], self.judge.data, target=self._goals.target).tables
            off = (
                row["covers"][0] for row in tables["placement"] if row["device"] != "accelerator"
            )
            (whole,) = tables["coverage"]
            trial.placement = Placement(frozenset(off), whole["partitions"], whole["mac_share"])

    def time(self, trials: Sequence[Trial]) -> None:
        """Side by side with the float model, in a process of their own."""
        models = {FLOAT: self.float_onnx} | {trial.name: trial.onnx for trial in trials}
        result = latency(models, self.judge.data, **self._timing_options)
        rows = {row["model"]: row for row in result.tables["timings"]}
        self.float_timing, self.timing_findings = rows.get(FLOAT, {}), result.findings
        for trial in trials:
            trial.timing = rows.get(trial.name, {})

    def left_target(self, trial: Trial) -> frozenset[str]:
        """The layers that are off the accelerator, and were not with the recipe at the start."""
        own, start = trial.placement, self.trials[0].placement
        return own.off_target - start.off_target if own and start else frozenset()

    def stays_on_target(self, trial: Trial) -> bool:
        own, start = trial.placement, self.trials[0].placement
        is_cut_up = own and start and own.partitions > start.partitions
        return not self.left_target(trial) and not is_cut_up

    def is_fast_enough(self, trial: Trial) -> bool:
        return (trial.least_speedup or 0) >= (self._goals.min_speedup or 0)

    def timing_noise(self, trial: Trial) -> str | None:
        return trial.timing.get("noise") or self.float_timing.get("noise")
