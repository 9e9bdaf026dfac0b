"""What a comparison of two reports holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pipeline.core.results import Finding

# `worse` is a move in the wrong direction that does not count as a regression.
Verdict = Literal[
    "regression", "worse", "better", "changed", "not_comparable", "gone", "new", "same"
]
Outcome = Literal["incomplete", "regression", "incomparable", "no_regression"]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Tolerances:
    """How far a figure may change and still count as the same."""

    accuracy: float = 0.005
    agreement: float = 0.005
    sqnr_db: float = 1.0
    speedup: float = 0.2
    time: float = 0.5
    by_name: Mapping[str, float] = field(default_factory=dict)  # each in its figure's own unit


@dataclass(frozen=True)
class Change:
    """A changed setting or status. It is None for a report that does not have it."""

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
    where: str = ""  # its conditions, or what it is compared with
    model: str = ""
    layer: str | None = None
    unit: str = ""
    note: str | None = None  # the new value's drop from its reference, with the interval


@dataclass
class Comparison:
    old: str
    new: str
    incomplete: str | None = None  # why the new report is too incomplete to pass
    incomparable: str | None = None  # why the quality of the model to ship was not compared
    score: str | None = None  # that model's score in the new report, in words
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
        parts = self, *self.jobs.values()
        if any(it.incomplete for it in parts):
            return "incomplete"
        if self.regressions:
            return "regression"
        return "incomparable" if any(it.incomparable for it in parts) else "no_regression"


def pairs(
    old: Sequence[Item], new: Sequence[Item], *keys: Callable[[Item], Hashable]
) -> Iterator[tuple[Item | None, Item | None]]:
    """Pairs items by each key in turn, the strictest first. Leftovers are paired with None."""
    partners: dict[int, Item] = {}
    free = dict(enumerate(new))
    for key in keys:
        for position, item in enumerate(old):
            alike = (number for number, other in free.items() if key(other) == key(item))
            if position not in partners and (number := next(alike, None)) is not None:
                partners[position] = free.pop(number)
    yield from ((item, partners.get(position)) for position, item in enumerate(old))
    yield from ((None, item) for item in free.values())
