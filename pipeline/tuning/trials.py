"""Makes a recipe's model and measures it: simulated, on real kernels, on a target, by the clock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.analysis.placement.deploy import deploy_device
from pipeline.analysis.speed.latency import latency
from pipeline.core.errors import InputError
from pipeline.core.measurements import TIMINGS, measured
from pipeline.core.results import Finding, Measurement, Row
from pipeline.models.graph.model import GraphModel
from pipeline.models.loading import load_model
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.recipe import Recipe
from pipeline.tuning.goals import PLACEMENTS, SIZES
from pipeline.tuning.mixed_precision import Assignment
from pipeline.tuning.options import TuneOptions
from pipeline.tuning.quality import FLOAT, Evaluator, Quality


@dataclass(eq=False)
class Trial:
    """Its quality is that on the samples of the search."""

    name: str
    recipe: Recipe
    assignment: Assignment = frozenset()
    cost: float = 0.0  # a guess, which only orders trials
    quality: Quality | None = None  # in simulation, until it is built
    onnx: OnnxModel | None = None
    failure: str | None = None
    timing: Row = field(default_factory=dict)
    coverage: Row = field(default_factory=dict)  # of the target
    # The layers that are off the target. Of those, some may have `left_target` since the start.
    off_target: frozenset[str] = frozenset()
    left_target: frozenset[str] = frozenset()
    stays_on_target: bool = True


class Trials:
    """`name` stands for each trial's model in its measurements."""

    def __init__(
        self,
        name: str,
        calibrator: Calibrator,
        evaluator: Evaluator,
        options: TuneOptions,
        runtime: Any,
    ) -> None:
        self.name, self.calibrator, self.evaluator = name, calibrator, evaluator
        self._options, self._runtime = options, runtime
        self.float = Trial(FLOAT, options.recipe, onnx=self._exported(calibrator.fused))
        self.all: list[Trial] = []
        self.timing_findings: list[Finding] = []
        self._latest: dict[Trial, GraphModel] = {}  # only one: each is as large as the float model

    @property
    def built(self) -> list[Trial]:
        return [trial for trial in self.all if trial.onnx]

    def add(self, trial: Trial) -> Trial:
        """A recipe that was tried before keeps its trial."""
        for known in self.all:
            if known.recipe.to_mapping() == trial.recipe.to_mapping():
                return known
        self.all.append(trial)
        return trial

    def simulate(self, trial: Trial) -> Quality:
        trial.quality = trial.quality or self.evaluator.quality(self.name, self._graph(trial))
        return trial.quality

    def build(self, trial: Trial) -> None:
        """A trial that the runtime refuses is recorded as that, unless it is the first."""
        if trial.onnx or trial.failure:
            return
        try:
            exported = self._exported(self._graph(trial))
            trial.quality, trial.onnx = self.evaluator.quality(self.name, exported), exported
        except InputError as error:
            if not self.built:
                raise
            trial.failure = str(error)
            return
        if target := self._options.target:
            tables = deploy_device([exported], self.evaluator.data, target=target).tables
            off = (row for row in tables["placement"] if row["device"] != "accelerator")
            trial.off_target, start = frozenset(row["covers"][0] for row in off), self.all[0]
            trial.coverage = tables["coverage"][0] | {"target": target.name}
            trial.left_target = trial.off_target - start.off_target
            is_cut_up = trial.coverage["partitions"] > start.coverage["partitions"]
            trial.stays_on_target = not trial.left_target and not is_cut_up

    def time(self, trials: Sequence[Trial]) -> None:
        """Side by side with the float model, in a process of their own."""
        trials, options = [self.float, *trials], self._options
        models = {trial.name: trial.onnx for trial in trials}
        timing: Row = {"batch_size": options.batch_size, "threads": options.threads}
        result = latency(models, self.evaluator.data, **timing)
        rows = {row["model"]: row for row in result.tables["timings"]}
        self.timing_findings = result.findings
        for trial in trials:
            trial.timing = rows.get(trial.name, {})
            if trial.timing:  # a speed-up is no better than the float model's timing
                trial.timing["noise"] = trial.timing.get("noise") or self.float.timing.get("noise")

    def measurements(self, trial: Trial) -> list[Measurement]:
        """Of a built trial's speed, size and placement."""
        assert trial.onnx is not None
        own = {"model": self.name}
        found = measured([trial.onnx.describe() | own], *SIZES)
        timed = [trial.timing | own] if trial.timing else []
        found += measured(timed, *TIMINGS, reference="float ONNX")  # it is no stage of the run
        placed = [trial.coverage | own] if trial.coverage else []
        return found + measured(placed, *PLACEMENTS, estimated=True)

    def _graph(self, trial: Trial) -> GraphModel:
        if trial not in self._latest:
            self._latest.clear()
            self._latest[trial] = self.calibrator.calibrate(trial.recipe)
        return self._latest[trial]

    def _exported(self, model: Any) -> Any:
        exported = to_onnx(model, self.calibrator.data).with_qat_weights(None)
        return load_model(exported, runtime=self._runtime)
