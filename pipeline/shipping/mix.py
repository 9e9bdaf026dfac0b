"""Fits a model with blockwise weights into a size, and reports each layer's and size's error."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, cast

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.results import Row
from pipeline.models.onnx.model import OnnxModel
from pipeline.quantize.algorithms.block_rounding import round_matrix
from pipeline.quantize.algorithms.block_weights import Rounding
from pipeline.quantize.blocks import matrix_of
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.mixed_precision import Choice, Mixer
from pipeline.quantize.recipe import Recipe
from pipeline.quantize.writers.onnx import require_as_simulated

_AUTO_GROWTH = 4 / 3  # of the smallest file
_POINTS = 16
_NODE_BYTES = 448  # a node that multiplies by channel factors, with its metadata


class Mix:
    """Chooses 4 or 8 bits for each layer.

    Sizes here are of the whole file. No weights are quantized until a size or a table is needed.
    """

    def __init__(self, calibrator: Calibrator, recipe: Recipe) -> None:
        self._calibrator, self._statistics = calibrator, calibrator.statistics
        self._mixer = Mixer(self._statistics, recipe)
        self._last: tuple[Recipe, OnnxModel] | None = None

    @classmethod
    def of(cls, calibrator: Calibrator, recipe: Recipe) -> Mix | None:
        """The mix for this recipe, or None if no layer gets blockwise weights."""
        return (
            mix if recipe.has_blocks and (mix := cls(calibrator, recipe))._mixer.choices else None
        )

    def model(self, recipe: Recipe, check: bool = False) -> OnnxModel:
        """Builds the recipe's model, and caches only the latest. `check` compares it with its
        simulation."""
        # Quantize at 4 and 8 bits in one sweep.
        calibrator, _ = self._calibrator, self._mixer.roundings
        if self._last is None or self._last[0] != recipe:
            self._last = None  # free it before the next is built
            self._last = recipe, cast(OnnxModel, calibrator.calibrate(recipe, check=False))
        if check:
            (encodings,) = calibrator.encodings([calibrator.plan(recipe)], recipe.algorithms)
            require_as_simulated(self._last[1], encodings, calibrator.data)
        return self._last[1]

    def fitted(self, max_size_mb: float | Literal["auto"] | None) -> Recipe:
        """The recipe with the least predicted error whose file fits in that size."""
        mixer = self._mixer
        if max_size_mb is None:
            return mixer.recipe(())
        is_auto, least = max_size_mb == "auto", self._plain_bytes
        most = round(least * _AUTO_GROWTH if is_auto else float(max_size_mb) * 1e6)
        if most < least:  # refuse early, assuming that every layer gets channel factors
            matrices = (matrix_of(self._calibrator.sim, it.narrow.ops[0]) for it in mixer.choices)
            raise _too_small(most, least + sum(4 * it.shape[1] + _NODE_BYTES for it in matrices))
        spare, margin = most - least, self._extra_bytes(())
        while True:
            wide = mixer.best_within(mixer.stored_bytes(()) + spare - margin)
            if (size := self._bytes(wide)) <= most or not wide:
                size = self.model(mixer.recipe(wide)).file_bytes()
            if size <= most or not wide:
                break
            # The larger margin excludes this mix, so each round tries a smaller one.
            margin = max(size - least - mixer.added_bytes(wide), margin + 1)
        if size > most and not is_auto:
            raise _too_small(most, size)
        if (blind := self._statistics.underivable) and not is_auto:
            raise InputError(
                f"the layers cannot be ranked, since no gradient passes {min(blind)}. Leave out "
                "max_size_mb, and name the 8-bit layers in the recipe's overrides."
            )
        return mixer.recipe(wide)

    def curve(self, points: int, max_size_mb: float | None) -> list[tuple[Recipe, float]]:
        """The best recipes with their predicted error, from the smallest file up to that size."""
        mixer, mixes = self._mixer, self._mixes(points)
        if max_size_mb and mixes[1:] and self._bytes(mixes[-1]) > max_size_mb * 1e6:
            last = mixer.widened_by(self.fitted(max_size_mb))
            mixes = [it for it in mixes if mixer.added_bytes(it) < mixer.added_bytes(last)] + [last]
        return [(mixer.recipe(it), mixer.error(it)) for it in mixes]

    def summary(self, recipe: Recipe) -> Row:
        error = self._mixer.error(wide := self._mixer.widened_by(recipe))
        known = None if self._statistics.underivable else error
        return {self._column: known, "layers_at_8_bits": self._at_8_bits(wide)}

    def tables(self, recipe: Recipe) -> dict[str, list[Row]]:
        wide, is_known = self._mixer.widened_by(recipe), not self._statistics.underivable
        sizes = (
            {"sizes": list(self._sizes(wide, self.model(recipe).file_bytes()))} if is_known else {}
        )
        return {"precisions": list(self._layers(wide, is_known))} | sizes

    @cached_property
    def _plain_bytes(self) -> int:
        """The size of the smallest file, without channel factors. It needs no pass over the
        samples."""
        statistics, known = self._statistics, self._statistics.block_roundings
        statistics.block_roundings = {
            it: Rounding(round_matrix(matrix_of(statistics.sim, it.ops[0]), it.scheme.plain, None))
            for it in (choice.narrow for choice in self._mixer.choices)
        }
        try:
            return self._calibrator.calibrate(self._mixer.recipe(()), check=False).file_bytes() or 0
        finally:
            statistics.block_roundings = known

    def _bytes(self, wide: Sequence[Choice]) -> int:
        """An estimate of the file's size that is never too low."""
        return self._plain_bytes + self._mixer.added_bytes(wide) + self._extra_bytes(wide)

    def _extra_bytes(self, wide: Sequence[Choice]) -> int:
        """The bytes of the channel factors, and of the layer names in the recipe that the file
        stores."""
        layers = (it.wide if it in wide else it.narrow for it in self._mixer.choices)
        factors = {self._mixer.roundings[it].blocks.factors for it in layers} - {None}
        names = sum(len(name) + 4 for it in wide for name in it.names)
        return names + sum(it.nbytes + _NODE_BYTES for it in factors if it is not None)

    def _mixes(self, points: int) -> list[list[Choice]]:
        mixer = self._mixer
        rooms = np.geomspace(mixer.stored_bytes(()), mixer.stored_bytes(mixer.choices) + 1, points)
        return list({mixer.stored_bytes(it): it for it in map(mixer.best_within, rooms)}.values())

    @property
    def _column(self) -> str:
        return f"predicted_{self._statistics.task.error_name}"

    def _at_8_bits(self, wide: Sequence[Choice]) -> int:
        return len(wide) + sum(it.narrow.scheme.bits == 8 for it in self._mixer.choices)

    def _layers(self, wide: Sequence[Choice], is_known: bool) -> Iterator[Row]:
        mixer, column = self._mixer, self._column
        for it in mixer.choices:
            is_wide = it in wide
            own = mixer.roundings[it.wide if is_wide else it.narrow]
            narrow, scheme = mixer.roundings[it.narrow], own.blocks.scheme
            used = {"scaling": own.blocks.factors is not None, "search": scheme.scale_search}
            errors = {
                column: own.error,
                f"{column}_nearest": own.plain_error,
                f"{column}_4_bits": narrow.error if it.narrow.scheme.bits == 4 else None,
            }
            yield {
                "layer": it.names[0],
                "shared_with": it.names[1:],
                "parameters": it.parameters,
                "bits": scheme.bits,
                "block_size": scheme.block_size,
                "size_bytes": it.wide_bytes if is_wide else it.narrow_bytes,
                "methods": [name for name, on in (used | {"gptq": scheme.gptq}).items() if on],
                **(errors if is_known else dict.fromkeys(errors)),
                "reason": None if is_known else "no gradient passes an operator of the model",
            }

    def _sizes(self, chosen: list[Choice], file_bytes: int) -> Iterator[Row]:
        mixer = self._mixer
        mixes = {mixer.stored_bytes(it): it for it in (*self._mixes(_POINTS), chosen)}
        rest = file_bytes - mixer.stored_bytes(chosen) - self._extra_bytes(chosen)
        for size, wide in sorted(mixes.items()):
            yield {
                "file_bytes": size + self._extra_bytes(wide) + rest,
                self._column: mixer.error(wide),
                "layers_at_8_bits": self._at_8_bits(wide),
                "chosen": wide is chosen,
                "estimated": True,
            }


def _too_small(most: int, needed: int) -> InputError:
    return InputError(
        f"max_size_mb is {most / 1e6:g}, but with this recipe the smallest file needs "
        f"{-(-needed // 1000) / 1000:g} MB. Allow that much, or use a larger weights.block_size."
    )
