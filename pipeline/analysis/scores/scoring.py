"""Streams a model's outputs against the reference's, for `evaluate` and for `tune`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

from torch import Tensor

from pipeline.analysis.scores.predictions import Predictions
from pipeline.core.errors import InputError, did_you_mean
from pipeline.core.results import Row
from pipeline.data.batch import Batch, Data
from pipeline.metrics.error_sums import ErrorSums, shaped_like
from pipeline.metrics.output_errors import OutputErrors
from pipeline.metrics.padding import Padding
from pipeline.models.base import Model

Outputs = Mapping[str, Tensor]

_EMBEDDING = re.compile(r"(hidden_states?|pooler_output|embed(s|dings?))[\W\d]*$")  # a path


@dataclass(frozen=True)
class Scoring:
    """What is scored. It is the same for all the models."""

    path: str  # the output that predicts
    embedding: str | None  # that output's name, if it says that it predicts nothing
    channel_axes: dict[str, int]  # of each output that counts
    ranks: dict[str, int]  # of the outputs, where a batch of several samples showed them
    class_axis: int | None
    folders: int | None  # the `assumed_classes` of the data's source

    @classmethod
    def of(
        cls,
        reference: Model,
        outputs: Outputs,
        data: Data,
        output: str | None,
        class_axis: int | None = None,
    ) -> Self:
        """From the reference's `outputs` for the first batch."""
        if not outputs:
            raise InputError("the reference returns no tensor to score")
        if output is not None and output not in outputs:
            hint = did_you_mean(output, outputs)
            raise InputError(f"the reference has no output '{output}'. {hint}")
        first = next((path for path, it in outputs.items() if it.ndim), next(iter(outputs)))
        batch, paths = data.first(), outputs if output is None else [output]
        layer_graph = reference.layer_graph(batch)
        ranks = {path: outputs[path].ndim for path in paths if len(batch) > 1}
        axes = {path: layer_graph.output_channel_axis(path) for path in paths}
        path = first if output is None else output
        name = reference.output_name(path)
        embedding = name if class_axis is None and _EMBEDDING.search(name) else None
        return cls(path, embedding, axes, ranks, class_axis, data.source.assumed_classes)

    def axis_of(self, output: Tensor, labels: Tensor | None) -> int:
        asked, usual = self.class_axis, self.channel_axes[self.path]
        if asked is not None:
            if not -output.ndim <= asked < output.ndim:
                raise InputError(
                    f"class_axis {asked} is outside the output's shape {list(output.shape)}"
                )
            return asked
        if labels is None or output.ndim <= 2:
            return usual
        fitting = (axis for axis in (usual, 1, -1) if output.select(axis, 0).shape == labels.shape)
        return next(fitting, usual)


class Scores:
    """Of one model."""

    def __init__(self, name: str, scoring: Scoring, needs_all_outputs: bool = True) -> None:
        self._needs_all_outputs = needs_all_outputs
        self.predictions = Predictions()
        self.outputs = {path: OutputErrors(axis) for path, axis in scoring.channel_axes.items()}
        self.samples = 0
        self._name, self._scoring = name, scoring

    @property
    def error(self) -> ErrorSums:
        """Of the scored output."""
        return self.outputs[self._scoring.path].pooled

    def add(
        self, expected: Outputs, found: Outputs, batch: Batch, indices: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Returns the scored output of the reference and of the model, in one shape."""
        scored, padding = self._scoring.path, Padding(batch)
        if scored not in found and len(found) != 1:
            hint = did_you_mean(scored, found)
            raise InputError(f"{self._name} has no output '{scored}'. {hint}")
        found = found if scored in found else {scored: next(iter(found.values()))}
        pairs = {}
        for path in self.outputs.keys() & expected.keys():
            reference = expected[path]
            if path not in found:
                self.outputs[path].is_unmatched |= self._needs_all_outputs
                continue
            is_short = reference.ndim < self._scoring.ranks.get(path, reference.ndim + 1)
            if len(batch) == 1 and 1 not in reference.shape and is_short:
                reference = reference.unsqueeze(0)  # a bare squeeze() took the batch axis
            pairs[path] = reference, shaped_like(found[path], reference)
            self.outputs[path].add(*pairs[path], padding, indices)
        reference, value = pairs[scored]
        if value.shape != reference.shape:
            raise InputError(
                f"{self._name} gives shape {list(value.shape)}, but the reference gives "
                f"{list(reference.shape)}"
            )
        if value.is_floating_point() != reference.is_floating_point():
            raise InputError(
                f"{self._name} gives {value.dtype}, but the reference gives {reference.dtype}. "
                "Have it dequantize its output."
            )
        self.samples += len(batch)
        self._predict(value, reference, batch.labels, padding)
        return reference, value

    def _predict(
        self, value: Tensor, reference: Tensor, labels: Tensor | None, padding: Padding
    ) -> None:
        scoring = self._scoring
        axis, is_real = scoring.axis_of(reference, labels), padding.real_positions(reference)
        fits_folders = not scoring.folders or value[0].numel() == scoring.folders
        if is_real is not None and axis % reference.ndim == reference.ndim - 1:
            reference, value = padding.dropped(reference), padding.dropped(value)
            if labels is not None and labels.numel() == is_real.numel():
                labels = labels.reshape(is_real.shape)[is_real]
        if scoring.embedding:
            self.predictions.rule_out(f"{scoring.embedding} is an embedding, not class scores")
            return
        if value.is_complex():
            self.predictions.rule_out("the output holds complex numbers, not class scores")
            return
        self.predictions.add(value, reference, labels, axis)
        if not fits_folders:
            reason = f"the output is not a score for each of {scoring.folders} folders"
            self.predictions.accuracy.reason = reason

    def figures(self) -> Row:
        """Once all the batches are in."""
        self.predictions.check_labels()
        return self.predictions.figures(self.samples) | {
            "sqnr_db": self.error.sqnr_db,
            "state": self.error.state,
            "samples": self.samples,
            "reason": self.predictions.reason,
        }

    def output_rows(self) -> list[Row]:
        return [
            {"output": path, "scored": path == self._scoring.path, **asdict(errors.figures())}
            for path, errors in self.outputs.items()
            if errors.pooled.count or errors.pooled.nonfinite or errors.is_unmatched
        ]
