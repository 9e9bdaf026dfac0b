"""Which steps of a loop are recorded."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from pipeline.core.errors import InputError, did_you_mean

Phase = Literal["skip", "wait", "warmup", "active", "done"]


def require_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """After `skip_first` steps come `repeat` cycles of `wait`, `warmup` and `active` steps.

    Only the active steps are recorded. `repeat=0` continues to the end of the loop.
    """

    skip_first: int = 0
    wait: int = 0
    warmup: int = 0
    active: int = 1
    repeat: int = 0

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(Schedule)):
            require_count(
                f"the schedule's {name}", getattr(self, name), least=int(name == "active")
            )

    @classmethod
    def of(cls, given: Schedule | Mapping[str, int]) -> Schedule:
        if isinstance(given, Schedule):
            return given
        names = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(given, Mapping):
            raise InputError(
                f"a schedule is a pipeline.profiling.Schedule or a mapping of {', '.join(names)}, "
                f"not a {type(given).__name__}"
            )
        for key in given:
            if key not in names:
                raise InputError(
                    f"a schedule has no field '{key}'. {did_you_mean(str(key), names)}"
                )
        return cls(**given)

    @property
    def cycle_steps(self) -> int:
        return self.wait + self.warmup + self.active

    def phase(self, step: int) -> Phase:
        """Steps count from 0."""
        if step < self.skip_first:
            return "skip"
        cycle, place = divmod(step - self.skip_first, self.cycle_steps)
        if self.repeat and cycle >= self.repeat:
            return "done"
        if place < self.wait:
            return "wait"
        return "warmup" if place < self.wait + self.warmup else "active"

    def ends_cycle(self, step: int) -> bool:
        """Whether this is the last active step of its cycle."""
        return self.phase(step) == "active" and (step + 1 - self.skip_first) % self.cycle_steps == 0
