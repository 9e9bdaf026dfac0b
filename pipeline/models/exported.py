"""What exported models share: they state their inputs, and may take one batch size only."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.data.batch import Batch, InputSpec
from pipeline.models.base import Model, Trace
from pipeline.models.fixed_batch import Filling
from pipeline.models.guards import conform_to_guards
from pipeline.models.layer_graph import Tap


class ExportedModel(Model):
    inputs: list[InputSpec]

    @abstractmethod
    def _trace(self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor]) -> Trace:
        """Of a batch whose size the model takes."""

    @property
    def fixed_batch_size(self) -> int | None:
        shapes = (spec.shape for spec in self.inputs if spec.shape != ())
        lengths = {shape[0] if shape else None for shape in shapes}
        return lengths.pop() if len(lengths) == 1 else None

    def flat_inputs(self, batch: Batch) -> list[Tensor]:
        """Copies of the batch's tensors, in the order and types of `inputs`."""
        return conform_to_guards(batch, self.inputs, self.provenance.guards)

    def run(self, batch: Batch) -> dict[str, Tensor]:
        return self.trace(batch, ()).outputs

    def trace(
        self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor] | None = None
    ) -> Trace:
        """A short batch is filled with copies of its last sample, which are then cut off again.

        A layer's tensor in which the copies cannot be found is left out.
        """
        size, forced = self.fixed_batch_size or len(batch), forced or {}
        if len(batch) == size or (len(batch) > size and (taps or forced)):
            return self._trace(batch, taps, forced)
        if len(batch) > size:
            chunks = zip(*(tensor.split(size) for tensor in batch.inputs), strict=True)
            parts = [self.run(replace(batch, inputs=chunk, labels=None)) for chunk in chunks]
            return Trace({}, {path: torch.cat([p[path] for p in parts]) for path in parts[0]})
        filling = Filling(len(batch), size)
        filled = filling.fill(batch)
        own = self._trace(filled, forced, {}).layers if forced else {}
        widened = {tap: filling.like(tensor, own[tap]) for tap, tensor in forced.items()}
        trace = self._trace(filled, taps, {tap: t for tap, t in widened.items() if t is not None})
        layers = {tap: filling.cut(tensor) for tap, tensor in trace.layers.items()}
        outputs = {path: filling.cut_output(path, t) for path, t in trace.outputs.items()}
        return Trace({tap: tensor for tap, tensor in layers.items() if tensor is not None}, outputs)
