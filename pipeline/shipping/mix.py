"""Fits a model with weights in blocks into a size, and tells what each layer and size costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.results import Row
from pipeline.models.base import Model
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.mixed_precision import Choice, Mixer
from pipeline.quantize.recipe import Recipe

_AUTO_GROWTH = 1.25  # of the smallest file
_POINTS = 16


class Mix:
    """Sizes here are of the whole file. Nothing is rounded until `fitted` or a table is asked."""

    def __init__(self, calibrator: Calibrator, recipe: Recipe) -> None:
        self._calibrator, self._mixer = calibrator, Mixer(calibrator.statistics, recipe)
        self._rest = 0  # the bytes of all but the blocks, as last seen
        self._wide: Sequence[Choice] = ()

    @property
    def has_blocks(self) -> bool:
        return bool(self._mixer.choices)

    def fitted(self, max_size_mb: float | Literal["auto"] | None) -> Recipe:
        """The recipe whose file is no larger than that, and is predicted to do least harm."""
        mixer = self._mixer
        if not self.has_blocks and max_size_mb not in (None, "auto"):
            raise InputError(
                "max_size_mb spends a size on 8-bit layers, so it needs weights in blocks: use "
                "recipe=int4. To search among int8 models, give the size to tune."
            )
        if not self.has_blocks:
            return mixer.recipe(())
        if isinstance(max_size_mb, int | float):
            _require_room(max_size_mb, mixer.stored_bytes(()))
        _ = mixer.roundings  # both precisions in one sweep
        smallest = self._size_of(())
        if max_size_mb is None:
            return mixer.recipe(())
        most = smallest * _AUTO_GROWTH if max_size_mb == "auto" else max_size_mb * 1e6
        _require_room(most / 1e6, smallest)
        margin = 0.0  # names in the recipe, and factors that come and go, weigh a little too
        while (size := self._size_of(mixer.best_within(most - self._rest - margin))) > most:
            margin += size - most
        return mixer.recipe(self._wide)

    def tables(self) -> dict[str, list[Row]]:
        """Of the last that was `fitted`."""
        if not self.has_blocks:
            return {}
        is_known = not self._calibrator.statistics.underivable
        return {"precisions": list(self._layers(is_known))} | (
            {"sizes": list(self._sizes())} if is_known else {}
        )

    def _size_of(self, wide: Sequence[Choice]) -> int:
        made: Model = self._calibrator.calibrate(self._mixer.recipe(wide), check=False)
        self._wide, size = wide, made.file_bytes() or 0
        self._rest = size - self._mixer.stored_bytes(wide)
        return size

    @property
    def _column(self) -> str:
        return f"predicted_{self._calibrator.statistics.task.harm}"

    def _layers(self, is_known: bool) -> Iterator[Row]:
        mixer, column = self._mixer, self._column
        for it in mixer.choices:
            is_wide = it in self._wide
            own = mixer.roundings[it.wide if is_wide else it.narrow]
            narrow, scheme = mixer.roundings[it.narrow], own.blocks.scheme
            used = {"scaling": own.blocks.factors is not None, "search": scheme.scale_search}
            harms = {
                column: own.harm,
                f"{column}_nearest": own.plain_harm,
                f"{column}_4_bits": narrow.harm if it.narrow.scheme.bits == 4 else None,
            }
            yield {
                "layer": it.names[0],
                "shared_with": it.names[1:],
                "parameters": it.parameters,
                "bits": scheme.bits,
                "block_size": scheme.block_size,
                "size_bytes": it.wide_bytes if is_wide else it.narrow_bytes,
                "methods": [name for name, on in (used | {"gptq": scheme.gptq}).items() if on],
                **(harms if is_known else dict.fromkeys(harms)),
                "reason": None if is_known else "no gradient passes an operator of the model",
            }

    def _sizes(self) -> Iterator[Row]:
        mixer = self._mixer
        budgets = np.geomspace(
            mixer.stored_bytes(()), mixer.stored_bytes(mixer.choices) + 1, _POINTS
        )
        mixes = {
            mixer.stored_bytes(it): it for it in (*map(mixer.best_within, budgets), self._wide)
        }
        for size, wide in sorted(mixes.items()):
            yield {
                "file_bytes": size + self._rest,
                self._column: mixer.harm(wide),
                "layers_at_8_bits": sum(
                    it in wide or it.narrow.scheme.bits == 8 for it in mixer.choices
                ),
                "chosen": wide is self._wide,
            }


def _require_room(max_size_mb: float, least_bytes: float) -> None:
    if max_size_mb * 1e6 < least_bytes:
        raise InputError(
            f"max_size_mb is {max_size_mb:g}, but by this recipe the model takes at least "
            f"{least_bytes / 1e6:.4g} MB. Allow more, or use a larger weights.block_size."
        )
