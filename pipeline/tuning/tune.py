"""`tune`: a quantized ONNX model that meets goals of quality, speed and size, and its recipe."""

import os
import time
from pathlib import Path
from typing import Any

import yaml
from pydantic import PrivateAttr

from pipeline.analysis.kernels.fallback import kernel_summary
from pipeline.analysis.placement.target import load_target
from pipeline.analysis.ranges.tensor_files import made_folder
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.analysis.scores.result import scores_result
from pipeline.core import configs
from pipeline.core.configs.schemas import signature_with
from pipeline.core.errors import InputError
from pipeline.core.measurements import measured
from pipeline.core.results import Finding, Result, Table
from pipeline.data.loading import as_data
from pipeline.models.cut.pairing import cut_alike, prepared_like
from pipeline.models.loading import load_model
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import fuse
from pipeline.quantize.recipe import Recipe
from pipeline.tasks.choice import settings_of
from pipeline.tuning import tables
from pipeline.tuning.goals import Goals
from pipeline.tuning.options import TuneOptions
from pipeline.tuning.parts import divide
from pipeline.tuning.quality import FLOAT, Evaluator
from pipeline.tuning.search import Search
from pipeline.tuning.trials import Trials

RECIPE_FILE = "recipe.yaml"


class Tuned(Result):
    """A result that also holds the model. The recipe is in its summary."""

    _model: OnnxModel = PrivateAttr()

    @property
    def model(self) -> OnnxModel:
        return self._model


class _Call(TuneOptions):
    calibration: Any = None
    holdout: Any = None
    runtime: Any = None
    folder: str | Path | None = None
    name: str = "tuned"


def tune(model: Any, data: Any, **keywords: Any) -> Tuned:
    """Search from `recipe` for the fastest one that meets the goals, or else the best there is.

    With no goal of quality, it aims at a model that is good enough to ship.

    It calibrates on `calibration`, searches on `data` and reports on `holdout`; what is not given
    is cut from `data`. `batch_size` and `threads` are those of the timing. With a `folder`, it
    writes `model.onnx` and `recipe.yaml` there. `name` stands for the model in rows and findings.
    """
    started = time.monotonic()
    if isinstance(start := keywords.get("recipe"), str | os.PathLike):
        keywords["recipe"] = configs.read_entry("recipe", os.fspath(start))
    if keywords.get("target") is not None:
        keywords["target"] = load_target(keywords["target"])
    options = configs.parse(_Call, keywords, "tune", strict=False)
    name, source, goals = options.name, load_model(model), Goals(options.name, options)
    # Before the search, whose work a folder that cannot be written would lose.
    folder = None if options.folder is None else _unused(made_folder(Path(options.folder)))
    named, samples = cut_alike({name: source}, as_data(data, source))
    source = named[name]
    given = (prepared_like(it, samples, source) for it in (options.calibration, options.holdout))
    parts = divide(samples, next(given), next(given), options.recipe.calibration_share)
    fused = fuse(source, parts.calibration)
    searching, reporting = (Evaluator(fused, it, options) for it in (parts.search, parts.holdout))
    if goals.quality:
        goals.settle(searching.quality(name, None), reporting.quality(name, None))
    trials = Trials(name, Calibrator(fused, parts.calibration), searching, options, options.runtime)
    search = Search(trials, goals, started + options.max_seconds)
    chosen = search.run(options.recipe.model_copy(update={"calibration_share": parts.share}))

    held_out = {trials.float: reporting.quality(FLOAT, None)}
    held_out |= {trial: reporting.quality(name, trial.onnx) for trial in trials.built}
    assert chosen.onnx is not None
    best, quality = chosen.onnx.also_fitted_on(parts.search.digests), held_out[chosen]
    chosen.onnx = best  # the file that is saved, whose size the goals go by
    checked = tables.checked_goals(goals, trials, chosen, quality)
    gates, accuracy = [gate for gate, _ in checked], quality.scores.metrics.get("accuracy")
    scores = {FLOAT: held_out[trials.float].scores, name: quality.scores}
    scored = scores_result({FLOAT: fused, name: best}, scores)
    census, fallbacks = kernel_summary(name, best)
    timed = (it for it in trials.timing_findings if it.model == chosen.name)
    result = Tuned(
        kind="tune",
        summary={
            **best.describe(),
            "goals_met": all(gate.passed for gate in gates),
            "trial": chosen.name,
            **{key: quality.figures[key] for key in ("sqnr_db", "agreement", "accuracy")},
            "accuracy_drop": accuracy and accuracy.drop,
            **{k: chosen.timing.get(k) for k in (*tables.SPEEDS, "batch_size", "threads", "noise")},
            **census,
            **{key: chosen.coverage.get(key) for key in ("target", "partitions", "mac_share")},
            "samples": {p: getattr(parts, p).samples for p in ("calibration", "search", "holdout")},
            "random_input": parts.holdout.source.is_random,
            **{key: scored.summary[key] for key in ("task", "task_reason")},
            "task_settings": settings_of(options.task),
            "notes": [*scored.summary["notes"], *goals.notes],
            "out_of_time": search.ran_out_of_time,
            "recipe": chosen.recipe.to_mapping(),
            **_write(best, chosen.recipe, folder),
        },
        tables={
            "goals": Table(tables.GoalRow, (row for _, row in checked)),
            "frontier": list(tables.frontier_rows(trials, held_out, chosen)),
            **{
                table: [row for row in scored.tables.get(table, ()) if row["model"] == name]
                for table in ("scores", "metrics", "outputs")
            },
            "trials": list(tables.trial_rows(trials)),
        },
        findings=[
            *tables.missed(goals, trials, chosen, gates, search.ran_out_of_time),
            *(_renamed(it, name) for it in timed),
            *fallbacks,
            *overlap_findings({name: best}, parts.holdout),
        ],
        measurements=[
            *quality.measurements,
            *trials.measurements(chosen),
            *measured([census | {"model": name}], "integer_kernels", "quantized_layers"),
        ],
        objections=scored.objections,
        gates=gates,
    )
    result._model = best
    return result


vars(tune)["__signature__"] = signature_with(tune, _Call)


def _renamed(finding: Finding, name: str) -> Finding:
    message = finding.message.replace(finding.model or name, name, 1)
    return finding.model_copy(update={"model": name, "message": message})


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
