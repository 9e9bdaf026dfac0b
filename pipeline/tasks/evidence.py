"""What is known of a model and its data, from which a task is chosen and set up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pipeline.core.errors import InputError, did_you_mean
from pipeline.data.batch import Batch, Data
from pipeline.data.embeddings.outputs import is_feature
from pipeline.data.model_facts import ModelFacts, facts_of
from pipeline.models.base import Model

Outputs = Mapping[str, Tensor]

_LABELS_SURVEYED, _LABEL_VALUES_SURVEYED = 256, 2**22


class UnclearError(Exception):
    """The task cannot be detected. The message says why, and which `task` to try."""


@dataclass(frozen=True)
class Evidence:
    model: Model  # the reference
    data: Data
    outputs: Outputs  # the reference's, for the first batch
    asked: str | None = None  # the option `output`
    class_axis: int | None = None  # as the user gave it
    is_for_layers: bool = False  # nothing is scored, so classes need not be told from other values

    def __post_init__(self) -> None:
        if not self.outputs:
            raise InputError("the reference returns no tensor to score")
        if self.asked is not None and self.asked not in self.outputs:
            hint = did_you_mean(self.asked, self.outputs)
            raise InputError(f"the reference has no output '{self.asked}'. {hint}")

    @staticmethod
    def of(model: Model, data: Data, asked: str | None = None) -> Evidence:
        return Evidence(model, data, model.run(data.first()), asked)

    @staticmethod
    def for_layers(model: Model, data: Data, asked: str | None = None) -> Evidence:
        return Evidence(model, data, model.run(data.first()), asked, is_for_layers=True)

    @cached_property
    def batch(self) -> Batch:
        return self.data.first()

    @cached_property
    def labels(self) -> Tensor | None:
        """The labels of samples from across the data, since one batch may miss most values."""
        if (first := self.batch.labels) is None:
            return None
        count = max(1, min(_LABELS_SURVEYED, _LABEL_VALUES_SURVEYED // max(first[0].numel(), 1)))
        step = -(-self.data.samples // count)
        found = (self.data.source[index].label for index in self.data.indices[::step])
        return torch.stack(
            [*first, *(it for it in found if it is not None and it.shape == first.shape[1:])]
        )

    def spread(self, samples: int, if_dense: int, width: int = 1) -> Data:
        """About `samples` samples from across the data, which may be sorted.

        `if_dense` is the number to take where each sample gives many predictions of `width` values.
        """
        is_dense = self.output.numel() > samples * width * len(self.batch)
        step = max(1, self.data.samples // (if_dense if is_dense else samples))
        return self.data.only(self.data.indices[::step])

    @cached_property
    def path(self) -> str:
        """The path of the output to score, unless the task chooses another."""
        first = next((path for path, it in self.outputs.items() if it.ndim), None)
        return next(it for it in (self.asked, first, *self.outputs) if it is not None)

    @property
    def output(self) -> Tensor:
        return self.outputs[self.path]

    @cached_property
    def names(self) -> dict[str, str]:
        """What the model itself calls each output, by its path."""
        return {path: self.model.output_name(path) for path in self.outputs}

    @property
    def features(self) -> list[str]:
        """The paths of the outputs that are named as hidden states or embeddings."""
        return [path for path, name in self.names.items() if is_feature(name)]

    @cached_property
    def facts(self) -> ModelFacts:
        """The model's config and preprocessing. For a graph, those that the data was prepared with.

        Those may come from `data.preprocess`, which can name the same network with another head.
        """
        reading = self.data.source.reading
        own, of_data = facts_of(self.model, None), reading.facts if reading else None
        return own if own.config or own.timm_config or of_data is None else of_data

    def has_head(self, *endings: str) -> bool:
        """Whether the name of the model's transformers class has one of these endings."""
        named = getattr(self.facts.config, "architectures", None) or ()
        return any(it.endswith(endings) for it in (type(self.facts.module).__name__, *named))

    def axis_of(self, output: Tensor, labels: Tensor | None) -> int:
        """The axis of classes in the scored output."""
        asked, usual = self.class_axis, self._usual_axis
        if asked is not None:
            if not -output.ndim <= asked < output.ndim:
                shape = list(output.shape)
                raise InputError(f"class_axis {asked} is outside the output's shape {shape}")
            return asked
        if labels is None or output.ndim <= 2:
            return usual
        fitting = (axis for axis in (usual, 1, -1) if output.select(axis, 0).shape == labels.shape)
        return next(fitting, usual)

    @cached_property
    def _usual_axis(self) -> int:
        return self.model.layer_graph(self.batch).output_channel_axis(self.path)
