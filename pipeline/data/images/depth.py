"""Decides which value is white in 16- and 32-bit images, which often use fewer bits.

White is 65,535 for integers that reach a quarter of that, and 1 or 255 for floats. Any other range
needs `bit_depth`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError
from pipeline.data.images.files import largest_deep_value

_FILES_SURVEYED = 256
_USUAL_DEPTHS = (8, 10, 12, 14, 16, 32)


@dataclass
class BitDepth:
    files: Sequence[Path]
    stated: int | None = None
    may_guess: bool = False
    guess: int | None = None  # the number of bits, once it had to be guessed

    def white(self, path: Path, values: np.ndarray) -> int:
        if values.min() < 0:
            raise InputError(
                f"{path} holds values below 0, down to {values.min():g}, so which is black is not "
                "known. Scale the images as in training, in a `factory`."
            )
        peak, is_float = float(values.max()), values.dtype.kind == "f"
        if self.stated and peak <= 2**self.stated - 1:
            return int(2**self.stated - 1)
        if not self.stated:
            peak = max(peak, self._peak)  # a single dark image does not mean a lower bit depth
            if is_float and (peak <= 1 or 64 <= peak <= 255):
                return 1 if peak <= 1 else 255
            # 8 bits that were widened to 16 are multiples of 257, however dark the image is.
            if not is_float and peak < 2**16 and (peak >= 2**14 or not (values % 257).any()):
                return 2**16 - 1
        bits = next((bits for bits in _USUAL_DEPTHS if peak < 2**bits), 32)
        if self.may_guess and not self.stated:
            self.guess = bits
            return int(2**bits - 1)
        if self.stated:
            fact = f"is past the {self.stated} bits of `bit_depth`"
        else:
            fact = f"fits {bits} bits, so which value is white is not known"
        kind = "floats" if is_float else "integers"
        raise InputError(
            f"{path} holds {8 * values.itemsize}-bit {kind}, and the images' largest value, "
            f"{peak:g}, {fact}. Say how many bits they use, such as data.bit_depth={bits}, which "
            f"makes {2**bits - 1} white."
        )

    @cached_property
    def _peak(self) -> float:
        surveyed = self.files[:: max(1, len(self.files) // _FILES_SURVEYED)]
        return max(map(largest_deep_value, surveyed))
