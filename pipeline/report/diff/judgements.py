"""The gates that newly fail, and the decisions that changed."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.report.decisions.candidates import candidates_of
from pipeline.report.diff.changes import Move, Verdict
from pipeline.report.diff.sides import Sides
from pipeline.report.store.manifest import DECISIONS


def gate_moves(sides: Sides) -> Iterator[Move]:
    before = {gate.name: gate.passed for gate in sides.old.report.manifest.gates}
    for gate in sides.new.report.manifest.gates:
        counts = sides.chosen is None or gate.model == sides.now(sides.chosen)
        if counts and not gate.passed and before.get(gate.name, True):
            old = "passed" if gate.name in before else None
            model = gate.model or ""
            yield Move("gate", old, "failed", "regression", gate.message, gate.name, model)


def decision_moves(sides: Sides) -> Iterator[Move]:
    before = {sides.now(it.model): it.decision for it in candidates_of(sides.old.report)}
    for new in candidates_of(sides.new.report):
        old = before.get(new.model)
        if old == new.decision or (sides.chosen and new.model != sides.now(sides.chosen)):
            continue
        verdict: Verdict = "regression" if new.decision == "reject" else "worse" if old else "new"
        if old and DECISIONS.index(new.decision) < DECISIONS.index(old):
            verdict = "better"
        yield Move("decision", old, new.decision, verdict, model=new.model)
