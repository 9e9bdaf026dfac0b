"""Finds the layers whose figures changed, and those that were added or removed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pipeline.core.results import Measurement
from pipeline.report.diff.changes import Comparison, Move, pairs
from pipeline.report.diff.rules import judged, other_conditions
from pipeline.report.diff.sides import Sides

_BEYOND_AN_ESTIMATE = 4  # a factor on a layer's KL. From 8 bits to 4 it grows about 100 times


def add_layers(found: Comparison, sides: Sides, model: str) -> None:
    name = sides.now(model)
    old, new = sides.old.layers.get(model, {}), sides.new.layers.get(name, {})
    keys = (lambda it: (it[0], it[1][0].name)), (lambda it: it[1][0].name)
    moves: list[Move] = []
    for one, two in pairs(list(old.items()), list(new.items()), *keys):
        if one is None or two is None:
            continue
        if obstacle := _obstacle(sides, one[0], one[1][0], two[0], two[1][0]):
            found.notes.append(f"The layers of stage {two[0]} are not comparable: {obstacle}.")
            continue
        before, after = _by_identity(one[1]), _by_identity(two[1])
        moves += (
            it for key in before if key in after for it in _moves(sides, before[key], after[key])
        )
        were, are = ({it.layer: _name(it) for it in own[1]} for own in (one, two))
        moves += (
            Move("layer", True, None, "gone", model=name, layer=were[it])
            for it in were
            if it not in are
        )
        moves += (
            Move("layer", None, True, "new", model=name, layer=are[it])
            for it in are
            if it not in were
        )
    found.layers += dict.fromkeys(moves)


def _name(measurement: Measurement) -> str | None:
    """Fused layers are named after the first of them, as on the page."""
    return measurement.covers[0] if measurement.covers else measurement.layer


def _obstacle(
    sides: Sides, old_stage: str, old: Measurement, new_stage: str, new: Measurement
) -> str | None:
    """Why two sets of layers cannot be compared, going by the conditions of their stages."""
    if old.about in ("quality", "other"):
        return sides.other_samples(old_stage, new_stage) or sides.other_reference(
            old.reference, new.reference
        )
    if old.about == "kernels" and (other := sides.other_runtime(old.model)):
        return other
    one, two = (
        next((it for it in side.figures if (it.stage, it.model) == (stage, own.model)), None)
        for side, stage, own in ((sides.old, old_stage, old), (sides.new, new_stage, new))
    )
    return other_conditions(one, two) if one and two else None


def _by_identity(measurements: list[Measurement]) -> dict[object, Measurement]:
    """Gives each measurement a unique key. A layer has a placement for each of its partitions."""
    seen: Counter[object] = Counter()
    found: dict[object, Measurement] = {}
    for it in measurements:
        key = it.name, it.layer, it.call, it.part
        seen[key] += 1
        found[key, seen[key]] = it
    return found


def _moves(sides: Sides, old: Measurement, new: Measurement) -> Iterator[Move]:
    least, most = sorted(it.value or 0 for it in (old, new))
    is_clear = new.name == "sensitivity_kl" and most > _BEYOND_AN_ESTIMATE * least
    if old.estimated != new.estimated and not is_clear:  # an estimate always differs a little
        return
    verdict = "same" if None in (old.ranked, new.ranked) else judged(old, new, sides.tolerances)
    if verdict == "same" and old.text == new.text:
        return
    call = f"call {new.call}" + f" of {new.layer}" * (len(new.covers) > 1)
    details = ", ".join(filter(None, (call if new.call else None, new.part)))
    yield Move(
        new.name,
        old.text or old.ranked,
        new.text or new.ranked,
        "changed" if verdict == "same" else verdict,
        new.reason if verdict == "regression" else None,
        f"against {new.reference}" if new.reference else "",
        new.model,
        f"{_name(new)} ({details})" if details else _name(new),
        new.unit,
    )
