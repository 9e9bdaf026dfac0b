"""Brings the models of one analysis to common layer names and a batch size that all can take."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from pipeline.analysis.inputs import Models, named_models
from pipeline.analysis.passes import once
from pipeline.data.batch import Data
from pipeline.data.loading import as_data
from pipeline.models.base import Model
from pipeline.models.cut.pairing import cut_alike


def line_up(
    models: Models, data: Any, at_least: int = 1, structure_only: bool = False
) -> tuple[dict[str, Model], Data]:
    """Loads the models and data. Set `structure_only` if the analysis does not depend on how images
    are preprocessed."""
    named = named_models(models, at_least)
    named, stream = cut_alike(named, as_data(data, next(iter(named.values())), structure_only))
    if size := common_batch_size(named):
        stream = stream.with_batch_size(size)
    return _with_common_names(named, stream), stream


def common_batch_size(named: Mapping[str, Model]) -> int | None:
    """The smallest fixed batch size, or None. A model with a larger one pads each batch."""
    return min(filter(None, (model.fixed_batch_size for model in named.values())), default=None)


def _with_common_names(named: Mapping[str, Model], data: Data) -> dict[str, Model]:
    """Names the layers of models from other tools after the models that know their names,
    preferring the one closest to the float source."""

    def in_order_of_trust(name: str) -> tuple[bool, ...]:
        model = named[name]
        is_changed = model.provenance.precision != "float"
        return model.names_are_inferred, bool(model.name_map), is_changed, model.provenance.fused

    done: dict[str, Model] = {}
    for name in sorted(named, key=in_order_of_trust):
        model = named[name]
        if model.names_are_inferred:
            others, samples = (
                [it for it in done.values() if not it.why_no_layers],
                (id(data.source), data.indices[0], data.batch_size),
            )
            naming = partial(model.named_after, others, data.first())
            model = once((model, *others, samples), naming)
        elif model.name_map:
            layers = (member.layer for member in model.layer_graph(data.first()).members())
            model.name_map.require_keys_among({*layers, *model.weights()})
        done[name] = model
    return {name: done[name] for name in named}
