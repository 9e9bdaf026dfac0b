"""`tune`: a quantized model that meets goals of quality, speed and size, and its recipe."""

import time
from pathlib import Path
from typing import Any

from pipeline.analysis.kernels.fallback import kernel_summary
from pipeline.analysis.scores.continuations import continuation_table
from pipeline.analysis.scores.options import NEW_TOKENS
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.analysis.scores.result import scores_result
from pipeline.core import configs, notebook
from pipeline.core.configs.schemas import signature_with
from pipeline.core.measurements import measured
from pipeline.core.results import Finding, Table
from pipeline.data.loading import as_data
from pipeline.models.cut.pairing import cut_alike, prepared_like
from pipeline.models.loading import load_model
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.fusion import prepared
from pipeline.quantize.recipe import Recipe
from pipeline.shipping.files import unused_folder, write_model
from pipeline.shipping.findings import calibration_findings
from pipeline.shipping.options import recipe_for, with_entries
from pipeline.shipping.result import WithModel
from pipeline.shipping.source import float_source, is_language_model
from pipeline.tasks.choice import settings_of
from pipeline.tuning import tables
from pipeline.tuning.choice import choose
from pipeline.tuning.goals import Goals
from pipeline.tuning.mix_search import MixSearch
from pipeline.tuning.options import TuneOptions
from pipeline.tuning.parts import divide, samples_for
from pipeline.tuning.quality import FLOAT, Evaluator
from pipeline.tuning.search import Search
from pipeline.tuning.trials import Trials

_INT4_INSTEAD = "the search starts from recipe=int4, which is the default for a language model"
_NOT_FOR_THE_TARGET = (
    "the file is for {}. The target {} takes only ONNX, so its rules were applied to the same "
    "graph in that form"
)
_CHOSEN_BY_HOLDOUT = (
    "this trial was chosen over '{}' on the held-out samples, so its figures may be slightly "
    "optimistic"
)


class _Call(TuneOptions):
    calibration: Any = None
    holdout: Any = None
    runtime: Any = None
    folder: str | Path | None = None
    name: str = "tuned"


@notebook.progress_bar()
def tune(model: Any, data: Any, **keywords: Any) -> WithModel:
    """Search for the fastest recipe that meets the goals, or else return the best that was found.

    `model` is a float torch or ONNX model, and the search starts from `recipe`. With no quality
    goal, it aims at a model that can ship. The trials are made for `runtime`, and are scored and
    timed on it, with `batch_size` and `threads`. With a `folder`, the model and `recipe.yaml` are
    written there. `name` is the model's name in rows and findings.

    It calibrates on `calibration`, searches on `data` and reports on `holdout`. A set that is not
    given is taken from `data`. To leave room for unseen samples, the search aims one standard error
    above a goal for a task metric, and two (at most 3 dB) above a goal for SQNR. If `data` has no
    labels, it aims at agreement with the float model instead, and allows three changed predictions
    for each one that the goal allows to be lost.

    The search follows predictions of error and speed, so it finds a fast model but cannot prove it
    the fastest. Trials within 5% of the fastest count as tied.
    """
    started = time.monotonic()
    options = configs.parse(_Call, with_entries(keywords), "tune", strict=False)
    name, source, goals = options.name, load_model(model), Goals(options.name, options)
    folder = None if options.folder is None else unused_folder(options.folder)
    named, samples = cut_alike({name: source}, as_data(data, source))
    source = named[name]
    calibration, holdout = (
        prepared_like(it, samples, source) for it in (options.calibration, options.holdout)
    )
    options = options.model_copy(update={"recipe": recipe_for(options.recipe, options.target)})
    start, most = options.recipe, None
    if is_language_model(source):
        start, most = _for_language_model(start), samples_for(options.max_tokens, samples)
    notes = [_INT4_INSTEAD] * (start is not options.recipe)
    parts = divide(samples, calibration, holdout, start.calibration_share, most)
    options = options.model_copy(
        update={"recipe": start.model_copy(update={"calibration_share": parts.share})}
    )
    # Export on the samples that `quantize` will get, so that the recipe rebuilds the same model.
    source = float_source(source, calibration or samples, options.runtime, start)
    if options.target and source.source_graph():
        notes.append(_NOT_FOR_THE_TARGET.format(source.runtime, options.target.name))
    searching, reporting = (Evaluator(source, it, options) for it in (parts.search, parts.holdout))
    if goals.quality:
        goals.settle(searching.quality(name, None), reporting.quality(name, None))
    # The file stores hashes of the search's samples too, and they count towards a size limit.
    ready = prepared(source, parts.calibration).also_fitted_on(parts.search.digests)
    trials = Trials(
        name, source, Calibrator(ready, parts.calibration, options.task), searching, options
    )
    search = (MixSearch if trials.mix else Search)(trials, goals, started + options.max_seconds)
    search.run(options.recipe)

    searched = {trial: trial.quality for trial in trials.built if trial.quality}
    favourite = choose(trials, goals, {it: goals.attained(own) for it, own in searched.items()})
    held_out, attained = {trials.float: reporting.quality(FLOAT, None)}, {}
    for trial in search.finalists(favourite):
        assert trial.quality is not None
        held_out[trial] = reporting.quality(name, trials.model(trial))
        attained[trial] = goals.attained(trial.quality, held_out[trial])
        if trials.mix and attained[trial].is_enough:
            break
    chosen = choose(trials, goals, attained)
    if trials.mix and not chosen.timing:
        trials.time([chosen])
    notes += goals.notes + [_CHOSEN_BY_HOLDOUT.format(favourite.name)] * (favourite is not chosen)
    best, quality = trials.model(chosen), held_out[chosen]
    checked = tables.checked_goals(goals, trials, chosen, quality)
    gates, accuracy = [gate for gate, _ in checked], quality.scores.metrics.get("accuracy")
    scores = {FLOAT: held_out[trials.float].scores, name: quality.scores}
    scored = scores_result({FLOAT: source, name: best}, scores)
    census, fallbacks = kernel_summary(name, best)
    timed = (_renamed(it, name) for it in trials.timing_findings if it.model == chosen.name)
    result = WithModel(
        kind="tune",
        summary={
            **chosen.facts,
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
            "notes": [*scored.summary["notes"], *notes],
            "out_of_time": search.ran_out_of_time,
            "recipe": chosen.recipe.to_mapping(),
            **write_model(best, chosen.recipe, parts.calibration, folder),
        },
        tables={
            "goals": Table(tables.GoalRow, (row for _, row in checked)),
            "frontier": list(tables.frontier_rows(trials, held_out, chosen)),
            **{
                table: [row for row in scored.tables.get(table, ()) if row["model"] == name]
                for table in ("scores", "metrics", "outputs")
            },
            "trials": list(tables.trial_rows(trials)),
            **(trials.mix.tables(chosen.recipe) if trials.mix else {}),
            **continuation_table({FLOAT: source, name: best}, reporting.scoring.task, NEW_TOKENS),
        },
        findings=[
            *tables.missed(goals, trials, chosen, attained, gates, search.ran_out_of_time),
            *calibration_findings(name, parts.calibration),
            *timed,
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


def _for_language_model(recipe: Recipe) -> Recipe:
    """Replaces the default recipe's formats with `int4`, since quantized activations ruin a
    language model. Overrides are kept, and any other recipe is left as it is."""
    formats = {"activations", "weights"}
    if recipe.model_dump(include=formats) != Recipe().model_dump(include=formats):
        return recipe
    int4 = Recipe.model_validate(configs.read_entry("recipe", "int4"))
    return recipe.model_copy(update={key: getattr(int4, key) for key in formats})


def _renamed(finding: Finding, name: str) -> Finding:
    message = finding.message.replace(finding.model or name, name, 1)
    return finding.model_copy(update={"model": name, "message": message})
