"""`evaluate`: each model's metrics, output SQNR and size."""

from typing import Any

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import line_up
from pipeline.analysis.passes import Pass, Passes, Runs
from pipeline.analysis.scores.continuations import continuation_table
from pipeline.analysis.scores.findings import provider_findings
from pipeline.analysis.scores.options import EvaluateOptions
from pipeline.analysis.scores.overlap import overlap_findings
from pipeline.analysis.scores.result import scores_result
from pipeline.analysis.scores.scoring import Scores, Scoring
from pipeline.analysis.scores.worst import WorstSamples
from pipeline.core.results import Result, to_json_value
from pipeline.tasks.choice import settings_of


@analysis(EvaluateOptions)
def evaluate(models: Models, data: Any, options: EvaluateOptions) -> Passes[Result]:
    """Score each model by its task, and compare it with the first model.

    The first output is scored, and the error of the other outputs is measured too. Set `output` to
    score one named output only.
    """
    named, stream = line_up(models, data)
    named = options.applied_to(named)
    placed = {name: it.on(options.device) if options.device else it for name, it in named.items()}
    providers = {name: it.backend.provider_of(it) for name, it in placed.items()}
    reference = next(iter(placed.values()))
    scores: dict[str, Scores] = {}

    def visit(runs: Runs) -> None:
        expected = runs.outputs(reference)
        if not scores:
            chosen = options.output, options.task, options.metrics, options.class_axis
            scoring = Scoring(reference, expected, stream, *chosen)
            for name, it in placed.items():
                # An export to another format often leaves some outputs out on purpose.
                is_alike = it.runtime == reference.runtime or it.form == reference.form
                scores[name] = Scores(name, scoring, needs_all_outputs=is_alike)
            first, *others = placed
            for name in others:
                is_shown = options.show_samples and name == others[-1]
                scores[name].worst = WorstSamples(scoring.task, first, name, is_shown)
        answer = next(iter(scores.values())).scoring.expected(expected, runs.batch, runs.indices)
        for name, model in placed.items():
            scores[name].add(answer, model, None if model is reference else runs.outputs(model))

    yield Pass(stream, "evaluating", visit)
    result = scores_result(placed, scores)
    for row in result.tables["scores"]:
        row["provider"], row["provider_share"] = providers[row["model"]]
        result.findings += provider_findings([row])
    result.summary["task_settings"] = to_json_value(settings_of(options.task))
    result.findings += overlap_findings(named, stream)
    worst = [(it.worst, it.scorer) for it in scores.values() if it.worst]
    if rows := [row for own, _ in worst for row in own.rows()]:
        result.tables["worst_samples"] = to_json_value(rows)
    task = next(iter(scores.values())).scoring.task
    result.tables |= continuation_table(placed, task, options.new_tokens)
    result.shown_samples = [it for own, scorer in worst for it in own.shown(scorer)]
    return result
