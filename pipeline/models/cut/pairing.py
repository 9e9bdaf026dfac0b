"""Adapts data and models to a cut. The data carries the cut, so it reaches every model form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from pipeline.core.errors import InputError
from pipeline.data.batch import Data, Sample, Source
from pipeline.data.loading import as_data
from pipeline.data.spool import KeptInputs
from pipeline.models.base import Model
from pipeline.models.cut.parts import Cut, asked_cut, find_cut

_SIZES_LOOKED_AT = 64
_WIDE_AND_TALL = ((360, 640), (640, 360))


class CutSource(Source):
    """Gives another source's samples as the network takes them, and delegates everything else."""

    def __init__(self, whole: Source, cut: Cut) -> None:
        self._whole, self._cut, self._kept = whole, cut, KeptInputs()
        self._shapes: dict[tuple[torch.Size, ...], tuple[torch.Size, ...]] = {}

    names, scalars, sequences = None, (), ()

    def __getattribute__(self, name: str) -> Any:
        is_own = name.startswith("_") or name in vars(CutSource)
        return super().__getattribute__(name) if is_own else getattr(self._whole, name)

    @property
    def cut(self) -> Cut:
        return self._cut

    @property
    def uncut(self) -> Source:
        return self._whole

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        return [str(self._cut.network.provenance.cut), *self._whole.notes]

    def __len__(self) -> int:
        return len(self._whole)

    def __getitem__(self, index: int) -> Sample:
        sample = self._whole[index]
        if self._cut.prepares:
            images = self._kept.get(index, lambda _: {"": self._cut.prepared(sample.inputs)})[""]
        else:
            images = self._cut.prepared(sample.inputs)
        return replace(sample, inputs=(images,), original=sample.inputs)

    def shapes(self, index: int) -> tuple[torch.Size, ...]:
        given = self._whole.shapes(index)
        if given not in self._shapes:
            sample = self[index]
            self._shapes[given] = sample.inputs[0].shape, *given[len(sample.original) :]
        return self._shapes[given]

    def other_shapes(self) -> list[tuple[torch.Size, ...]]:
        """Shapes that later samples may have. If photos differ in size, a tall one may follow wide
        ones."""
        others, inputs = self._whole.other_shapes(), self._whole[0].inputs
        spread = range(len(self))[:: max(1, len(self) // _SIZES_LOOKED_AT)]
        if not others and self._cut.prepares and len(set(map(self._whole.shapes, spread))) > 1:
            others = [
                tuple(torch.Size([len(it), *size]) if it.ndim == 3 else it.shape for it in inputs)
                for size in _WIDE_AND_TALL
            ]
        blanks = (
            [it if it.shape == own else it.new_zeros(own) for it, own in zip(inputs, shapes)]  # noqa: B905
            for shapes in others
        )
        return [(self._cut.prepared(it).shape,) for it in blanks]

    def digest(self, index: int, sample: Sample | None = None) -> bytes:
        return self._whole.digest(index, sample and replace(sample, inputs=sample.original))


def cut_of(data: Data) -> Cut | None:
    return data.source.cut if isinstance(data.source, CutSource) else None


def with_cut(data: Data, cut: Cut | None) -> Data:
    """The samples prepared for the network of `cut` or, if that is None, for the whole model."""
    if cut is cut_of(data):
        return data
    whole = data.source.uncut if isinstance(data.source, CutSource) else data.source
    if cut and whole not in cut.sources:
        cut.sources[whole] = CutSource(whole, cut)
    return replace(data, source=cut.sources[whole] if cut else whole)


def prepared_like(given: Any, data: Data, model: Model) -> Data | None:
    """Loads further samples, if any are given, and prepares them in the same way as `data`."""
    cut = cut_of(data)
    return None if given is None else with_cut(as_data(given, cut.whole if cut else model), cut)


def network_for(model: Any, cut: Cut | None) -> Any:
    """Returns the network if `model` is the one that was cut. Anything else is returned
    unchanged."""
    return cut.network if cut and getattr(model, "module", None) is cut.whole.module else model


def with_networks(values: Mapping[str, Any]) -> dict[str, Any]:
    """A stage's inputs, with each model replaced by its network if the data is prepared for
    that."""
    for cut in [cut_of(it) for it in values.values() if isinstance(it, Data)]:
        values = {name: network_for(it, cut) for name, it in values.items()}
    return dict(values)


def cut_alike(named: Mapping[str, Model], data: Data) -> tuple[dict[str, Model], Data]:
    """Cuts the first model if all the others are forms of its network.

    Otherwise all models stay whole, since each may have its own post-processing.
    """
    cut, first = cut_of(data), next(iter(named.values()))
    source = cut.whole if cut else first

    def is_network(model: Model) -> bool:
        # Only the user knows that a foreign file holds just the network, and says so by naming the
        # cut.
        return bool(model.provenance.cut or (asked_cut(source) and not model.keeps_modules))

    whole = [name for name, it in named.items() if not (is_network(it) or _is_same(it, source))]
    cut = None if whole else cut or find_cut(first, data)
    if cut:
        return {name: network_for(it, cut) for name, it in named.items()}, with_cut(data, cut)
    if old := cut_of(data):
        named = {name: old.whole if it is old.network else it for name, it in named.items()}
    networks = [name for name, it in named.items() if it.provenance.cut]
    if networks and len(networks) < len(named):
        other = whole[0] if whole else next(name for name in named if name not in networks)
        raise InputError(
            f"{networks[0]} is a network without its post-processing, and {other} is a whole "
            f"model. Compare {networks[0]} with the module that it was made from, listed first."
        )
    return dict(named), with_cut(data, None)


def _is_same(one: Model, other: Model) -> bool:
    return one.keeps_modules and other.keeps_modules and one.content() is other.content()
