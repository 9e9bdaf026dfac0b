"""The base of exported models, which declare their inputs and may have a fixed batch size."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, InputSpec
from pipeline.models.base import Model, Trace
from pipeline.models.guards import conform_to_guards
from pipeline.models.layer_graph import Tap

# A kernel may sum a row at the edge of a tile in another order, so that a copy of a sample rounds
# differently.
_COPY_TOLERANCE = 0.02


class ExportedModel(Model):
    inputs: list[InputSpec]

    @abstractmethod
    def _trace(self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor]) -> Trace:
        """Traces a batch whose size the model accepts."""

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
        """Pads a short batch with copies of its last sample, and removes them from the results.

        A layer's tensor is left out if the copies cannot be found in it.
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
        widened = {
            tap: filling.like(tensor, own[tap]) for tap, tensor in forced.items() if tap in own
        }
        trace = self._trace(filled, taps, {tap: t for tap, t in widened.items() if t is not None})
        layers = {tap: filling.cut(tensor) for tap, tensor in trace.layers.items()}
        outputs = {path: filling.cut_output(path, t) for path, t in trace.outputs.items()}
        return Trace({tap: tensor for tap, tensor in layers.items() if tensor is not None}, outputs)


@dataclass(frozen=True)
class Filling:
    """Pads a short batch to a fixed size, and removes the padding from the results."""

    samples: int
    size: int

    @classmethod
    def of(cls, batch: Batch, fixed_size: int | None) -> Filling:
        """The padding for a batch. It changes nothing unless the batch is smaller than
        `fixed_size`."""
        return cls(len(batch), max(len(batch), fixed_size or 0))

    def fill(self, batch: Batch) -> Batch:
        return replace(batch, inputs=tuple(t[self._order] for t in batch.inputs), labels=None)

    def cut(self, tensor: Tensor) -> Tensor | None:
        if self.samples == self.size:
            return tensor
        axis = self._batch_axis(tensor)
        if axis is None:
            return None
        return tensor.narrow(axis, 0, tensor.shape[axis] // self.size * self.samples)

    def cut_output(self, path: str, tensor: Tensor) -> Tensor:
        cut = self.cut(tensor)
        if cut is None:
            raise InputError(
                f"the model takes batches of {self.size} only, and its output {path} does not keep "
                f"the samples apart, so the last {self.samples} sample(s) cannot be run. Set the "
                f"data's limit to a multiple of {self.size}."
            )
        return cut

    def like(self, tensor: Tensor, filled: Tensor) -> Tensor | None:
        """Pads a tensor of the real samples, with copies in the places where `filled` has them."""
        axis, cut = self._batch_axis(filled), self.cut(filled)
        if axis is None or cut is None or cut.shape != tensor.shape:
            return None
        by_sample = tensor.unflatten(axis, (self.samples, -1))
        return by_sample.index_select(axis, self._order).flatten(axis, axis + 1)

    @property
    def _order(self) -> Tensor:
        return torch.arange(self.size).clamp(max=self.samples - 1)

    def _batch_axis(self, tensor: Tensor) -> int | None:
        """Finds the axis that ends in the copies. Heads or positions may be merged into that
        axis."""
        axes = [axis for axis, length in enumerate(tensor.shape) if length % self.size == 0]
        for axis in sorted(axes, key=lambda axis: tensor.shape[axis] != self.size):
            by_sample = tensor.movedim(axis, 0).reshape(self.size, -1).double().nan_to_num(0, 0, 0)
            copies = by_sample[self.samples - 1 :]
            if (copies - copies[0]).norm() <= _COPY_TOLERANCE * copies.norm():
                return axis
        return None
