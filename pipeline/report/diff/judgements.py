"""The gates that newly fail, and the decisions that changed."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.report.diff.changes import Move, Verdict
from pipeline.report.diff.sides import Sides

_ORDER = ("ship", "check", "reject")


def gate_moves(sides: Sides) -> Iterator[Move]:
    before = {gate.name: gate.passed for gate in sides.old.report.manifest.gates}
    for gate in sides.new.report.manifest.gates:
        counts = sides.chosen is None or gate.model == sides.now(sides.chosen)
        if counts and not gate.passed and before.get(gate.name, True):
            old = "passed" if gate.name in before else None
            model = gate.model or ""
            yield Move("gate", old, "failed", "regression", gate.message, gate.name, model)


def decision_moves(sides: Sides) -> Iterator[Move]:
    now = {it.model: it for it in sides.new.report.manifest.candidates}
    for old in sides.old.report.manifest.candidates:
        new = now.get(sides.now(old.model))
        if (
            new
            and new.decision != old.decision
            and (not sides.chosen or sides.is_chosen(old.model))
        ):
            verdict: Verdict = "regression" if new.decision == "reject" else "worse"
            if _ORDER.index(new.decision) < _ORDER.index(old.decision):
                verdict = "better"
            yield Move("decision", old.decision, new.decision, verdict, model=new.model)
