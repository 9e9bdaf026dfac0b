"""Builds a recipe's model, and measures its quality, its speed and its placement on a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from pipeline.analysis.placement.deploy import deploy_device
from pipeline.analysis.speed.latency import latency
from pipeline.core import progress
from pipeline.core.errors import InputError
from pipeline.core.limits import Limit
from pipeline.core.measurements import TIMINGS, measured
from pipeline.core.results import Finding, Measurement, Row
from pipeline.models.base import Model
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.recipe import Recipe
from pipeline.shipping.mix import Mix
from pipeline.tuning.goals import PLACEMENTS, SIZES
from pipeline.tuning.options import TuneOptions
from pipeline.tuning.quality import FLOAT, Evaluator, Quality


@dataclass(eq=False)
class Trial:
    """One recipe that was tried. `quality` is measured on the search's samples."""

    name: str
    recipe: Recipe
    model: Model | None = None  # None for blockwise weights, which are quick to rebuild
    quality: Quality | None = None
    failure: str | None = None
    facts: Row = field(default_factory=dict)  # its sizes and predicted error
    timing: Row = field(default_factory=dict)
    coverage: Row = field(default_factory=dict)  # how much of it runs on the target
    off_target: frozenset[str] = frozenset()  # layers

    @property
    def misplacement(self) -> tuple[int, int]:
        return len(self.off_target), self.coverage.get("partitions", 0)


class Trials:
    """All the trials of a search. Their measurements all have `name` as the model."""

    def __init__(
        self,
        name: str,
        source: Model,
        calibrator: Calibrator,
        evaluator: Evaluator,
        options: TuneOptions,
    ) -> None:
        self.name, self.calibrator, self.evaluator = name, calibrator, evaluator
        self._options, self.float = options, Trial(FLOAT, options.recipe, source)
        self.float.facts, self.mix = source.describe(), Mix.of(calibrator, options.recipe)
        self.all: list[Trial] = []
        self.best_placed: Trial | None = None  # the baseline for placement. None: the first trial
        self.timing_findings: list[Finding] = []

    @property
    def built(self) -> list[Trial]:
        return [trial for trial in self.all if trial.quality]

    def model(self, trial: Trial) -> Model:
        return trial.model or cast(Mix, self.mix).model(trial.recipe)

    def simulated(self, recipe: Recipe) -> Quality | None:
        """Scores the recipe in simulation, which avoids lowering it. It only guides the search."""
        progress.announce("simulating a trial")
        try:
            return self.evaluator.quality("", self.calibrator.calibrate(recipe).simulation())
        except InputError:
            return None

    def build(self, name: str, recipe: Recipe) -> Trial:
        """Builds and scores a recipe, or returns the earlier trial that gave the same model. A
        recipe that the runtime refuses is recorded as failed, unless it is the first."""
        for known in (it for it in self.all if it.recipe.to_mapping() == recipe.to_mapping()):
            return known
        progress.announce(f"trial '{name}'")
        trial, data, mix = Trial(name, recipe), self.evaluator.data, self.mix
        try:
            model = mix.model(recipe, not self.all) if mix else self.calibrator.calibrate(recipe)
            for known in self.all:
                if known.model and _essence(known.model) == _essence(model):
                    return known
            trial.quality = self.evaluator.quality(self.name, model)
            trial.model = None if mix else model
            trial.facts = model.describe() | (mix.summary(recipe) if mix else {})
        except InputError as error:
            if not self.all:
                raise
            trial.failure = str(error)
        if trial.quality and (target := self._options.target):
            tables = deploy_device([model], data, target=target).tables
            off = (row for row in tables["placement"] if row["device"] != "accelerator")
            trial.off_target = frozenset(row["covers"][0] for row in off)
            trial.coverage = tables["coverage"][0] | {"target": target.name}
        self.all.append(trial)
        return trial

    def left_target(self, trial: Trial) -> frozenset[str]:
        return trial.off_target - (self.best_placed or self.all[0]).off_target

    def stays_on_target(self, trial: Trial) -> bool:
        most = (self.best_placed or self.all[0]).misplacement
        return not self.left_target(trial) and trial.misplacement[1] <= most[1]

    def count_kept(self, trial: Trial, limits: Sequence[Limit]) -> int:
        """How many limits the trial meets. A noisy timing counts here, though not in the final
        check."""
        found = [it.model_copy(update={"noise": None}) for it in self.measurements(trial)]
        return sum(limit.check(self.name, found).passed for limit in limits)

    def time(self, trials: Sequence[Trial]) -> None:
        """Times the trials side by side with the float model, in a separate process."""
        trials, options = [self.float, *trials], self._options
        models = {trial.name: self.model(trial) for trial in trials}
        timing: Row = {"batch_size": options.batch_size, "threads": options.threads}
        timing |= {"context_lengths": [128], "peak_memory": False}  # for a language model
        result = latency(models, self.evaluator.data, **timing)
        rows = {row["model"]: row for row in result.tables["timings"]}
        earlier = (it for it in self.timing_findings if it.model not in models)
        self.timing_findings = [*earlier, *result.findings]
        for trial in trials:
            trial.timing = rows.get(trial.name, {})
            if trial.timing:  # a speed-up is also noisy if the float model's timing is
                trial.timing["noise"] = trial.timing.get("noise") or self.float.timing.get("noise")

    def measurements(self, trial: Trial) -> list[Measurement]:
        """A built trial's speed, size and placement."""
        own = {"model": self.name}
        found = measured([trial.facts | own], *SIZES)
        timed = [trial.timing | own] if trial.timing else []
        reference = f"float {self.model(self.float).form.upper()}"  # it is not a stage of the run
        found += measured(timed, *TIMINGS, reference=reference)
        placed = [trial.coverage | own] if trial.coverage else []
        return found + measured(placed, *PLACEMENTS, estimated=True)


def _essence(model: Model) -> object:
    """A value that is equal for two recipes that give the same model. It does not need lowering."""
    return model.proto.graph if isinstance(model, OnnxModel) else model.provenance.quantization_id
