"""Gives images, text and random input the model that they are for, where their stage names none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from pipeline.dag.edges import Draft
from pipeline.stages.base import Product
from pipeline.stages.data_source import LoadData
from pipeline.stages.model_source import LoadModel


def with_implied_models(drafts: Mapping[str, Draft]) -> dict[str, Draft]:
    """It is the first model that is run on the data. One from a factory knows more than a file."""
    users: dict[str, list[str]] = defaultdict(list)
    for draft in drafts.values():
        edges = [(draft.stage_class.takes[option], target) for option, target in draft.edges()]
        models = [target for takes, target in edges if takes != Product.DATA]
        for data_id in (target for takes, target in edges if takes == Product.DATA):
            users[data_id] += models[:1]
    completed = dict(drafts)
    for stage_id, draft in drafts.items():
        if draft.stage_class is LoadData and LoadData.lacks_a_model(draft.options):
            origins = [origin for user in users[stage_id] if (origin := _origin(user, drafts))]
            origins.sort(key=lambda origin: drafts[origin].options.get("factory") is None)
            if origins:
                completed[stage_id] = Draft(LoadData, {**draft.options, "model": origins[0]})
    return completed


def _origin(stage_id: str, drafts: Mapping[str, Draft]) -> str | None:
    """The `load_model` stage that a model was made from."""
    for _ in drafts:  # bounded, since cycles are reported only later
        if stage_id not in drafts:
            break
        if drafts[stage_id].stage_class is LoadModel:
            return stage_id
        stage_id = str(drafts[stage_id].options.get("model"))
    return None
