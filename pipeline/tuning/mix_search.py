"""The search among mixes of 4 and 8 bits, along the predicted curve of error against size."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import cast

import numpy as np

from pipeline.quantize.recipe import Recipe
from pipeline.shipping.mix import Mix
from pipeline.tuning.search import OutOfTimeError, Search
from pipeline.tuning.trials import Trial

_POINTS, _ENOUGH_TRIALS = 64, 4
_AIM = 0.96  # aim a little under the allowed error, so that a good guess passes
_RESERVES = 0.8, 0.5  # fallback mixes, as shares of the best trial's predicted error


class MixSearch(Search):
    """Looks for the smallest mix that meets the goals, since that one decodes fastest."""

    def run(self, start: Recipe) -> None:
        mix = cast(Mix, self._trials.mix)
        trial = self._trials.build("start", mix.fitted(None))
        self._drop_hopeless_limits()
        most = min((it.bound for it in self._limits if it.key == "max_size_mb"), default=None)
        self._recipes, self._errors = zip(*mix.curve(_POINTS, most), strict=True)
        at, low, high, seen = 0, -1, len(self._recipes), list[tuple[float, float]]()
        with suppress(OutOfTimeError):
            while True:
                is_within = self._is_within_limits(trial)
                low, high = (low, at) if self._is_far_enough(trial) else (at, high)
                guess = (low + high) // 2
                if is_within and trial.quality and (excess := self._goals.excess(trial.quality)):
                    seen.append((self._errors[at], excess))
                    guess = self._first_under(_allowed_error(seen))
                is_enough = guess >= high or len(self._trials.all) >= _ENOUGH_TRIALS
                if high - low == 1 or (is_enough and high < len(self._recipes)):
                    return
                at = min(max(guess, low + 1), high - 1)
                trial = self._build("mix", self._recipes[at], is_numbered=True)

    def finalists(self, favourite: Trial) -> Iterator[Trial]:
        """The best trial, and then larger fallbacks. Each costs a pass, so it is built only on
        demand."""
        yield favourite
        error = self._errors[self._recipes.index(favourite.recipe)]
        places = {self._first_under(error * share) for share in _RESERVES}
        with suppress(OutOfTimeError):
            for recipe in (self._recipes[at] for at in sorted(places) if self._errors[at] < error):
                if not self._is_within_limits(
                    trial := self._build("mix", recipe, is_numbered=True)
                ):
                    return
                yield trial

    def _first_under(self, error: float) -> int:
        last = len(self._errors) - 1
        return next((at for at, own in enumerate(self._errors) if own <= error), last)


def _allowed_error(seen: list[tuple[float, float]]) -> float:
    """The predicted error at which the goals would just be met. It fits a power law through the
    last two trials' predicted error and measured excess."""
    error, excess = seen[-1]
    with np.errstate(all="ignore"):
        run, rise = np.log(np.divide(seen[-1], seen[-2:][0]))
        power = np.clip(np.nan_to_num(rise / run, nan=1), 0.5, 2)
    # Aim lower after each further trial, in case the goal is approached only slowly.
    return error * (_AIM ** max(1, 4 * (len(seen) - 3)) / excess) ** (1 / float(power))
