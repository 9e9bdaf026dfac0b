"""Finds the model whose preprocessing a data stage should use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import with_home
from pipeline.core.results import Finding
from pipeline.stages.base import Context, Product
from pipeline.stages.model_source import LoadModel, gets_a_cache

if TYPE_CHECKING:
    from pipeline.data.batch import Data

_NAME_ARGUMENTS = {
    "pipeline.models.hub.timm": "name",
    "pipeline.models.hub.huggingface": "name",
    "timm.create_model": "model_name",
}
# What these stages report does not depend on the values of the input.
_STRUCTURE_AND_TIMING = (
    *("fuse", "calibrate", "convert", "export_onnx", "quantize"),
    *("check_shared", "check_fused", "compare_weights", "deploy_device", "kernels"),
    *("latency", "memory", "profile_module", "profile_ops"),
)


def model_for(edge: str | None, context: Context) -> Any:
    """The model to prepare data for. With no `model` edge, all loaded models must agree on it."""
    from pipeline.data.model_facts import NamedModel
    from pipeline.models.hub import without_weights

    model = context.values.get(edge or "")
    if model is not None and gets_a_cache(edge, context) and model.keeps_modules:
        model = without_weights(model.content())  # the data must not keep the weights alive
    stages = [context.stages[edge]] if edge else context.stages.values()
    named = [_preprocessing_of(stage) for stage in stages if isinstance(stage, LoadModel)]
    if not named or named[0] is None or named.count(named[0]) < len(named):
        return model
    return NamedModel(model, *named[0])


def is_structure_only(context: Context) -> bool:
    """Whether no stage scores either this data or a model that was calibrated on it."""
    waiting = [context.stage_id]
    while waiting:
        given = waiting.pop()
        for stage_id, stage in context.stages.items():
            edges = (getattr(stage, option, None) for option in stage.takes)
            if any(given in (edge if isinstance(edge, list) else [edge]) for edge in edges):
                if stage.kind not in _STRUCTURE_AND_TIMING:
                    return False
                waiting.append(stage_id)
    return True


def only_compares(context: Context) -> bool:
    """Whether the run only loads several models. Each analysis then decides where to cut them."""
    givers = [
        it
        for it in context.stages.values()
        if it.gives & Product.MODEL or isinstance(it, LoadModel)
    ]
    return len(givers) > 1 and all(isinstance(it, LoadModel) for it in givers)


def check_preprocessing(data: Data, context: Context) -> list[Finding]:
    guess = data.source.guessed_preprocessing
    finding = Finding(
        code="guessed_preprocessing",
        severity="warning",
        message=f"the model does not state its image preprocessing, so the images were given "
        f"{guess}. Structure and timing are valid, but do not ship a model calibrated on them",
        advice="Before you judge or ship a model, set `data.preprocess` as in training. "
        "+experiment=ptq_vs_float lists the usual choices.",
    )
    return [finding] if guess else []


def _preprocessing_of(stage: LoadModel) -> tuple[str, Mapping[str, Any]] | None:
    """The name of a model or a folder, and the arguments that say where its files are."""
    from pipeline.data.pretrained import files_beside, hub_options

    if isinstance(stage.factory, Mapping):
        argument = _NAME_ARGUMENTS.get(stage.factory["_target_"], "pretrained_model_name_or_path")
        name = stage.factory.get(argument)
        return (name, hub_options(name, stage.factory)) if isinstance(name, str) else None
    if stage.factory is not None or stage.path is None:
        return None
    place = files_beside(with_home(stage.path))
    return (place, {}) if place else None
