"""What a comparison of two reports holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pipeline.core.results import LAST_BIT, Finding

# `worse` is a move in the wrong direction that does not count as a regression.
Verdict = Literal[
    "regression", "worse", "better", "changed", "not_comparable", "gone", "new", "same"
]
Outcome = Literal["incomplete", "regression", "incomparable", "no_regression"]
Item = TypeVar("Item")

_FLOAT_ROUNDING_DB = 80.0  # above this, an error comes from the order of float32 sums


@dataclass(frozen=True)
class Tolerances:
    """How far a figure may move and still be the same."""

    accuracy: float = 0.005
    agreement: float = 0.005
    sqnr_db: float = 1.0
    speedup: float = 0.2
    time: float = 0.5


@dataclass(frozen=True)
class Change:
    """Of a setting or a status. A side that lacks it has None."""

    key: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Move:
    """One figure in both reports."""

    figure: str
    old: Any
    new: Any
    verdict: Verdict
    reason: str | None = None
    where: str = ""  # its conditions, or what it is held against
    model: str = ""
    layer: str | None = None


@dataclass
class Comparison:
    old: str
    new: str
    incomplete: str | None = None  # why the new report cannot clear anything
    incomparable: str | None = None  # why the quality of the model to ship was not compared
    notes: list[str] = field(default_factory=list)
    config: list[Change] = field(default_factory=list)
    environment: list[Change] = field(default_factory=list)
    inputs: list[Change] = field(default_factory=list)
    stages: list[Change] = field(default_factory=list)
    gates: list[Change] = field(default_factory=list)
    models: list[Change] = field(default_factory=list)
    figures: list[Move] = field(default_factory=list)
    layers: list[Move] = field(default_factory=list)
    new_findings: list[Finding] = field(default_factory=list)
    gone_findings: list[Finding] = field(default_factory=list)
    jobs: dict[str, Comparison] = field(default_factory=dict)  # by the overrides that match them

    @property
    def moves(self) -> list[Move]:
        return [*self.figures, *self.layers, *(m for job in self.jobs.values() for m in job.moves)]

    @property
    def regressions(self) -> list[Move]:
        return [move for move in self.moves if move.verdict == "regression"]

    @property
    def outcome(self) -> Outcome:
        if self.incomplete or any(job.incomplete for job in self.jobs.values()):
            return "incomplete"
        if self.regressions:
            return "regression"
        is_open = self.incomparable or any(job.incomparable for job in self.jobs.values())
        return "incomparable" if is_open else "no_regression"


def higher_is_better(
    figure: str, old: float | None, new: float | None, tolerance: float, obstacle: str | None = None
) -> Move:
    """`obstacle` says why the two cannot be compared. A figure that is lost is lost even so."""
    if old is None or new is None:
        return one_sided(figure, old, new)
    if obstacle:
        return Move(figure, old, new, "not_comparable", obstacle)
    ceiling = _FLOAT_ROUNDING_DB if figure.endswith("_db") else float("inf")
    before, after = min(old, ceiling), min(new, ceiling)
    if before == after or abs(after - before) <= tolerance + LAST_BIT:
        return Move(figure, old, new, "same")
    return Move(figure, old, new, "better" if after > before else "regression")


def one_sided(figure: str, old: Any, new: Any) -> Move:
    if old is None:
        return Move(figure, old, new, "new")
    return Move(figure, old, new, "regression", "no longer measured")


def pairs(
    old: Sequence[Item], new: Sequence[Item], *keys: Callable[[Item], Hashable]
) -> Iterator[tuple[Item | None, Item | None]]:
    """Matches by each key in turn, the strictest first. What is left has no partner."""
    partners: dict[int, Item] = {}
    free = dict(enumerate(new))
    for key in keys:
        for position, item in enumerate(old):
            alike = (number for number, other in free.items() if key(other) == key(item))
            if position not in partners and (number := next(alike, None)) is not None:
                partners[position] = free.pop(number)
    yield from ((item, partners.get(position)) for position, item in enumerate(old))
    yield from ((None, item) for item in free.values())
