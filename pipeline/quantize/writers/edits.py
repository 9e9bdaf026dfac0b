"""The edits that make a quantized graph of a float one, in any format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.models.layer_graph import ACTIVATIONS
from pipeline.models.quant_params import QuantParams
from pipeline.models.rescaling import Rescaling, Slot, pack
from pipeline.quantize.encodings import Encodings, Equalization, LayerEncoding
from pipeline.quantize.simulator.parts import Name, Op, QuantSim


class Editor(Protocol):
    """Edits one graph. Each edit of a value is applied after those that its readers already
    have."""

    def write_layer(self, op: Op, layer: LayerEncoding) -> None: ...

    def round(self, name: Name, qparams: QuantParams, readers: Sequence[Op] | None) -> None:
        """Quantizes a value for these readers or, with None, for all readers and the model's
        outputs."""

    def multiply(
        self, name: Name, factors: Tensor, readers: Sequence[Op], qparams: QuantParams | None
    ) -> None:
        """Multiplies a value by channel factors. `qparams` quantizes them, for an integer
        kernel."""


def write(encodings: Encodings, editor: Editor) -> list[Rescaling]:
    """Applies the encodings through the editor, and returns what equalisation did to the model."""
    if any(
        it.qparams.dynamic and it.qparams.dtype != "uint8" for it in encodings.activations.values()
    ):
        raise InputError("activations.dynamic needs activations.bits: 8 and symmetric: false")
    for op, layer in encodings.layers.items():
        editor.write_layer(op, layer)
    for tensor, own in encodings.activations.items():
        for name in (tensor.name, *tensor.carriers) if tensor.by_writer else ():
            editor.round(name, own.qparams, None)
    for restoration in encodings.restorations:
        editor.multiply(*restoration)
    for tensor, own in encodings.activations.items():
        if not tensor.by_writer:
            if own.factors is not None:
                editor.multiply(tensor.name, own.factors, tensor.consumers, None)
            editor.round(tensor.name, own.qparams, tensor.consumers)
    return [it for own in encodings.equalizations for it in _rescalings(encodings.sim, own)]


def _rescalings(sim: QuantSim, done: Equalization) -> Iterator[Rescaling]:
    """A Rescaling for each channel axis. Only the first lists the weights."""
    divided = [
        Slot(_names(op)[0], 1 - op.as_product.output_axis, op.as_product.groups)
        for op in done.readers
    ]
    multiplied = [
        slot
        for op in done.writers
        for slot in map(Slot, _names(op), (op.as_product.output_axis, 0))
    ]
    for axis in dict.fromkeys(done.axes.values()) or [done.readers[0].as_product.channel_axis]:
        names = [name for name, own in done.axes.items() if own == axis]
        names += [op.writes[0] for op in done.writers if op.as_product.channel_axis == axis]
        names += [
            op.reads[0] for op in map(sim.writers.get, names) if op and op.kind in ACTIVATIONS
        ]
        taps = map(sim.taps.get, names)
        keys = tuple(dict.fromkeys(tap.key for tap in taps if tap))
        yield Rescaling(pack(done.factors), axis, keys, tuple(multiplied), tuple(divided))
        multiplied, divided = [], []


def _names(op: Op) -> list[str]:
    return list(filter(None, op.operands.names if op.operands else ()))
