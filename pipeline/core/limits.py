"""Limits on measurements, as `limits` and `tune` take them, and how each is checked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from pipeline.core.configs import Options
from pipeline.core.errors import InputError
from pipeline.core.measurements import STANDARD, conditions_text
from pipeline.core.results import LAST_BIT, Gate, Measurement

Side = Literal["min", "max", "max_drop"]
SIDES: tuple[Side, ...] = ("min", "max", "max_drop")
_SHORT_FORMS: dict[str, tuple[Side, str]] = {
    "max_accuracy_drop": ("max_drop", "accuracy"),
    "min_agreement": ("min", "agreement"),
    "min_sqnr_db": ("min", "sqnr_db"),
    "min_speedup": ("min", "speedup"),
    "max_partitions": ("max", "partitions"),
    "max_size_mb": ("max", "file_bytes"),
}
_DIGITS = 4


def _as_a_fraction(percent: float) -> str:
    return f"is a fraction, so for {percent:g}% write {percent / 100:g}"


class _Found(NamedTuple):
    value: float | None
    words: str  # `{}` stands for the value. Without a value, why there is none
    remark: str = ""


@dataclass(frozen=True)
class Limit:
    key: str  # as the config has it, such as `min_sqnr_db` or `max_drop.f1`
    side: Side
    name: str  # the measurement's name
    bound: float

    @classmethod
    def of(cls, key: str, bound: float) -> Limit:
        side, name = _SHORT_FORMS.get(key) or key.split(".", 1)
        return cls(key, side, name, bound)  # type: ignore[arg-type]

    def check(
        self, model: str | None, measurements: Iterable[Measurement], gaps: Iterable[str] = ()
    ) -> Gate:
        """The worst of the model's figures decides, and one that was not measured fails.

        `gaps` are further reasons why a figure is missing.
        """
        own = (
            it for it in measurements if (it.name, it.model, it.layer) == (self.name, model, None)
        )
        found = [*map(self._figure, own), *(_Found(None, gap) for gap in gaps)]
        missing = _Found(None, f"no stage gives its {self.name}")
        worst = min(found, key=self._margin, default=missing)
        bound = f"{self.bound:.15g}"
        if worst.value is None:
            brief = f"not measured for {model}" if model else "not measured"
            message = f"{self.key} is {bound}, but its figure was {brief}: {worst.words}"
            message += "" if message.endswith((".", "?")) else "."
        else:
            brief = f"{model} has {worst.words.replace('{}', self._rounded(worst.value), 1)}"
            wanted = f"{'at least' if self.side == 'min' else 'at most'} {bound}"
            message = f"{brief}{worst.remark}. The limit is {wanted}."
        return Gate(
            name=self.key,
            passed=self._margin(worst) >= -LAST_BIT,
            message=message,
            brief=f"{bound}: {brief}",
            model=model,
            limit=self.bound,
            found=None if worst.value is None or math.isinf(worst.value) else worst.value,
            measured=worst.value is not None,
        )

    def _margin(self, found: _Found) -> float:
        """How far inside the limit a figure is. A broken limit ranks below a missing figure."""
        if found.value is None:
            return -2 * LAST_BIT
        return found.value - self.bound if self.side == "min" else self.bound - found.value

    def _figure(self, it: Measurement) -> _Found:
        label = STANDARD[it.name].label if it.name in STANDARD else it.name
        unit = "" if it.unit in ("", "fraction", "count") else f" {it.unit}".replace(" ×", "×")
        place = f" at its {it.part}" * bool(it.part)
        against = f" against {it.reference}" if it.reference else ""
        if it.unit == "fraction" and self.bound > 1:  # it would pass or fail whatever the figure
            return _Found(None, f"it {_as_a_fraction(self.bound)}")
        if it.simulated:
            return _Found(None, "it only simulates quantization. Measure its ONNX export")
        if it.reference == it.model and (it.relative or self.side == "max_drop"):
            return _Found(None, "it is the reference that the others are compared with")
        if it.ranked is None:
            return _Found(None, it.reason or f"it has no {label}{place}")
        if it.noise:
            return _Found(None, f"the timing cannot be trusted, since {it.noise}")
        if self.side == "max_drop":
            if it.drop is None:
                return _Found(
                    None, it.reason or f"its {label} has no reference value to compare with"
                )
            return _Found(it.drop, f"a drop in {label} of {{}}{unit}{place}", against)
        if it.state:
            words = "the same values" if it.ranked > 0 else "NaN or infinity"
            return _Found(it.ranked, f"{words}{place or ' at its output'}", against)
        if self.key == "max_size_mb":
            return _Found(it.ranked / 1e6, "{} MB on disk")
        if it.name == "speedup" and self.side == "min":
            if it.low is None:
                return _Found(None, "too few calls were timed for an interval. Raise `runs`")
            where = f" ({conditions_text(it.conditions)})" * bool(it.conditions)
            remark = f"{against}{where}, by the 95% interval around {it.value:.2f}×"
            return _Found(it.low, "a speed-up of at least {}×", remark)
        if it.name == "partitions":
            target = it.conditions.get("target")
            if not it.value and self.bound:  # the fewest partitions, and the worst outcome
                return _Found(math.inf, f"no layer at all on {target}")
            return _Found(it.ranked, f"{{}} partition{'s' * (it.value != 1)} on {target}")
        words = f"{{}}{unit} {label}" if unit else f"{label} {{}}"
        return _Found(it.ranked, words + place, against * it.relative)

    def _rounded(self, value: float) -> str:
        """Rounds towards failing but never across the limit, so it can be pasted as a limit."""
        if math.isinf(value):
            return ""
        rounding = ROUND_FLOOR if self.side == "min" else ROUND_CEILING
        passes = self._margin(_Found(value, "")) >= -LAST_BIT
        for digits in range(_DIGITS, 16):
            shown = float(Context(digits, rounding).plus(Decimal(f"{value:.10f}")))
            if not passes or self._margin(_Found(shown, "")) >= 0:
                return f"{shown:z.15g}"
        return f"{self.bound:.15g}"


class Bounds(Options):
    """What `limits` and the goals of `tune` share."""

    min: dict[str, float | None] | None = Field(
        None, description="The lowest value allowed for each measurement, by its name"
    )
    max: dict[str, float | None] | None = Field(
        None, description="The highest value allowed for each measurement, such as `median_ms`"
    )
    max_drop: dict[str, float | None] | None = Field(
        None, description="How much worse than the reference each metric may be, in its own unit"
    )
    max_size_mb: float | None = Field(
        None, gt=0, description="The largest size on disk, in 10⁶ bytes"
    )
    max_accuracy_drop: float | None = Field(
        None, ge=0, description="Short for `max_drop.accuracy`. A fraction: 0.01 is one point"
    )
    min_agreement: float | None = Field(
        None, ge=0, description="Short for `min.agreement`, a fraction"
    )
    min_sqnr_db: float | None = Field(
        None,
        description="Short for `min.sqnr_db`. It applies to the worst output or ruined channel",
    )
    min_speedup: float | None = Field(
        None,
        gt=0,
        description="Short for `min.speedup`. It applies to the lower end of the 95% interval, "
        "and a noisy timing fails it",
    )

    @field_validator("max_accuracy_drop", "min_agreement")
    @classmethod
    def _is_a_fraction(cls, share: float | None) -> float | None:
        if share is not None and share > 1:
            raise InputError(_as_a_fraction(share))
        return share

    @model_validator(mode="after")
    def _are_possible(self) -> Self:
        for it in self.each():
            if math.isnan(it.bound):
                raise InputError(f"`{it.key}` is not a number")
            if it.name in STANDARD and STANDARD[it.name].unit == "fraction" and it.bound > 1:
                raise InputError(f"`{it.key}` {_as_a_fraction(it.bound)}")
        return self

    def each(self) -> list[Limit]:
        """The limits that are set."""
        bounds = {key: getattr(self, key, None) for key in _SHORT_FORMS}
        for side in SIDES:
            bounds |= {f"{side}.{name}": it for name, it in (getattr(self, side) or {}).items()}
        return [Limit.of(key, bound) for key, bound in bounds.items() if bound is not None]


class Limits(Bounds):
    """Write `limits.min_sqnr_db=30` or, for a limit by name, `++limits.max_drop.f1=0.01`.

    Quality comes from the first `evaluate` stage that compares the model with another. Any other
    figure must pass wherever it was measured. A figure exactly at its limit passes. Other
    candidates fail no gate, but get the decision `reject` if they break a limit.
    """

    model: str | None = Field(
        None,
        description="The model to check. Null: the last in the first `evaluate` stage or, "
        "without one, the last that was timed",
    )
    max_partitions: int | None = Field(
        None,
        ge=0,
        description="Short for `max.partitions`. A model with no layer on the accelerator fails",
    )
