"""The digits are the default data for the example's network, and for no other model."""

from __future__ import annotations

from pipeline.core import plugins
from pipeline.dag.check import Experiment
from pipeline.stages.base import Stage
from pipeline.stages.data_source import LoadData
from pipeline.stages.model_source import LoadModel

DIGITS = "pipeline.examples.digits.samples"
_EXAMPLES = "pipeline.examples."


def own_model_on_group_digits(experiment: Experiment) -> str | None:
    """The id of a user's model that would get the digits only because they are the default."""
    sources: dict[str, set[str]] = {}  # the stages that each one descends from
    for stage_id in experiment.stages:
        needs = experiment.needs[stage_id]
        found = sources[stage_id] = {stage_id}.union(*(sources[need] for need in needs))
        models = sorted(it for it in found if _is_own_model(experiment.stages[it]))
        if models and any(_takes_group_digits(experiment, it) for it in found):
            return models[0]
    return None


def refusal(model_id: str) -> str:
    return (
        f"data: none was chosen for the model '{model_id}', and figures on the example's digits "
        "would be meaningless. Add data=custom data.path=... for your own samples, or "
        "data=random for structure and timing alone. To use the digits anyway, add data=digits."
    )


def _is_own_model(stage: Stage) -> bool:
    return isinstance(stage, LoadModel) and not _target(stage.factory).startswith(_EXAMPLES)


def _takes_group_digits(experiment: Experiment, stage_id: str) -> bool:
    stage, own = experiment.stages[stage_id], experiment.config["stages"][stage_id].get("factory")
    is_named = isinstance(own, str) or "_target_" in (own or {})
    return isinstance(stage, LoadData) and _target(stage.factory) == DIGITS and not is_named


def _target(factory: str | dict[str, object] | None) -> str:
    return plugins.target_of(factory) if factory else ""
