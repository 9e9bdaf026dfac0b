"""`tune`: a quantized ONNX model that meets goals of quality and speed, and its recipe."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import Field, InstanceOf, PositiveFloat, PositiveInt, PrivateAttr

from pipeline.analysis.kernels.fallback import kernel_summary
from pipeline.analysis.placement.target import Target, load_target
from pipeline.analysis.ranges.tensor_files import made_folder
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.analysis.scores.result import output_rows, score_row
from pipeline.core import configs
from pipeline.core.configs.keywords import checks_keywords
from pipeline.core.errors import InputError
from pipeline.core.results import Result, Table
from pipeline.data.loading import as_data
from pipeline.models.loading import load_model
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import fuse
from pipeline.quantize.recipe import Recipe
from pipeline.tuning import account
from pipeline.tuning.goals import Goals
from pipeline.tuning.parts import divide
from pipeline.tuning.quality import Judge
from pipeline.tuning.search import Search
from pipeline.tuning.trials import FLOAT, Workshop

RECIPE_FILE = "recipe.yaml"
Share = Annotated[float, Field(ge=0, le=1)]


class Tuned(Result):
    """A result that also holds the model. The recipe is in its summary."""

    _model: OnnxModel = PrivateAttr()

    @property
    def model(self) -> OnnxModel:
        return self._model


@checks_keywords
def tune(
    model: Any,
    data: Any,
    *,
    min_sqnr_db: float | None = None,
    min_agreement: Share | None = None,
    max_accuracy_drop: Share | None = None,
    min_speedup: PositiveFloat | None = None,
    target: str | Path | Target | Mapping[str, Any] | None = None,
    max_seconds: PositiveFloat = 600.0,
    recipe: str | Path | InstanceOf[Recipe] | Mapping[str, Any] = "default",
    calibration: Any = None,
    holdout: Any = None,
    output: str | None = None,
    batch_size: PositiveInt | None = None,
    threads: PositiveInt | None = None,
    folder: str | Path | None = None,
    name: str = "tuned",
) -> Tuned:
    """Search from `recipe` for the cheapest one that meets the goals, or else the best there is.

    With no goal of quality, it aims at a model that is good enough to ship.

    It calibrates on `calibration`, searches on `data` and reports on `holdout`; what is not given
    is cut from `data`. `batch_size` and `threads` are those of the timing. With a `folder`, it
    writes `model.onnx` and `recipe.yaml` there. `name` stands for the model in rows and findings.
    """
    started = time.monotonic()
    rules = None if target is None else load_target(target)
    goals = Goals(min_sqnr_db, min_agreement, max_accuracy_drop, min_speedup, rules)
    start, source = _recipe(recipe), load_model(model)
    # Before the search, whose work a folder that cannot be written would lose.
    folder = None if folder is None else _unused(made_folder(Path(folder)))
    calibration, holdout = (p if p is None else as_data(p, source) for p in (calibration, holdout))
    parts = divide(as_data(data, source), calibration, holdout, start.calibration_share)
    fused = fuse(source, parts.calibration)
    judge, examiner = (Judge(fused, part, output) for part in (parts.search, parts.holdout))
    goals.require_measurable(judge.unchanged)
    goals.require_measurable(examiner.unchanged)
    timing = {"batch_size": batch_size, "threads": threads}
    shop = Workshop(Calibrator(fused, parts.calibration), judge, goals, timing)
    search = Search(shop, goals, started + max_seconds)
    chosen = search.run(start.model_copy(update={"calibration_share": parts.calibration_share}))

    held_out = {trial: examiner.quality(trial.onnx) for trial in shop.built if trial.onnx}
    best, quality = chosen.onnx, held_out[chosen]
    assert best is not None
    best = best.also_fitted_on(parts.search.digests)
    checks = account.checks_of(goals, shop, chosen, quality)
    census, fallbacks = kernel_summary(name, best)
    result = Tuned(
        kind="tune",
        summary={
            **best.describe(),
            "goals_met": all(check.met for check in checks),
            "trial": chosen.name,
            "sqnr_db": quality.sqnr_db,
            "agreement": quality.agreement,
            "accuracy": quality.accuracy,
            "accuracy_drop": quality.accuracy_drop,
            **account.speed_summary(chosen.timing),
            "noise": shop.timing_noise(chosen),
            **census,
            **account.placement_summary(goals, chosen),
            "samples": {p: getattr(parts, p).samples for p in ("calibration", "search", "holdout")},
            "random_input": parts.holdout.source.is_random,
            "out_of_time": search.ran_out_of_time,
            "recipe": chosen.recipe.to_mapping(),
            **_write(best, chosen.recipe, folder),
        },
        tables={
            "goals": Table(account.GoalRow, (account.GoalRow(name, **vars(c)) for c in checks)),
            "frontier": Table(
                account.FrontierRow,
                account.frontier_rows(name, shop, held_out, examiner.unchanged, chosen),
            ),
            "scores": [score_row(quality.scores, FLOAT, best) | {"model": name}],
            "outputs": [it | {"model": name} for it in output_rows(quality.scores, FLOAT)],
            "trials": Table(account.TrialRow, account.trial_rows(name, shop)),
        },
        findings=[
            *account.missed(name, goals, shop, chosen, checks, search.ran_out_of_time),
            *account.timing_findings(name, shop, chosen),
            *fallbacks,
            *overlap_findings({name: best}, parts.holdout),
        ],
    )
    result._model = best
    return result


def _recipe(recipe: str | Path | Recipe | Mapping[str, Any]) -> Recipe:
    """A mapping merges over the default recipe, as it does in config."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        values = configs.merged(configs.read_entry("recipe", "default"), recipe)
    else:
        values = configs.read_entry("recipe", str(recipe))
    return configs.parse(Recipe, values, "recipe")


def _unused(folder: Path) -> Path:
    for file in (folder / "model.onnx", folder / RECIPE_FILE):
        if file.exists():
            raise InputError(f"{file} is there already. Move it, or name another `folder`.")
    return folder


def _write(model: OnnxModel, recipe: Recipe, folder: Path | None) -> dict[str, str | None]:
    if folder is None:
        return {"file": None, "recipe_file": None}
    plain = recipe.to_mapping()
    lines = "".join(f"  - {override.to_text()}\n" for override in recipe.overrides)
    del plain["overrides"]
    text = (
        "# Rebuilds model.onnx: calibrate the float model with it, on the data that `tune` got\n"
        "# as `calibration` or else as `data`, and export that.\n"
        f"{yaml.safe_dump(plain, sort_keys=False)}overrides:{'' if lines else ' []'}\n{lines}"
    )
    (folder / RECIPE_FILE).write_text(text, encoding="utf-8")
    return {"file": model.save(folder).name, "recipe_file": RECIPE_FILE}
