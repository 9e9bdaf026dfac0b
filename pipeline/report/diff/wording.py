"""A comparison as a headline and a few small tables, for the terminal and for Markdown alike."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from pipeline.core.results import Finding
from pipeline.report.diff.changes import Change, Comparison, Move, Verdict
from pipeline.report.diff.settings import JUDGING_KEYS
from pipeline.report.formats import NOT_MEASURED, Grid, counted, figure_text, label

Item = TypeVar("Item")

_ROWS = {"figures": 10, "layers": 6, "changes": 8, "findings": 4, "reasons": 4}
_HASH = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{28,52}\b")
_VALUE_CHARS, _FINDING_CHARS = 70, 160
_ORDER = get_args(Verdict)


@dataclass
class Section:
    title: str
    grid: Grid | None = None
    lines: list[str] = field(default_factory=list)


def headline(found: Comparison) -> str:
    parts = found, *found.jobs.values()
    if found.outcome == "incomplete":
        return f"Incomplete: {next(filter(None, (it.incomplete for it in parts)))}"
    if found.regressions:
        return counted(len(found.regressions), "regression")
    if found.outcome == "incomparable":
        return next(filter(None, (it.incomparable for it in parts)))
    figures = [move.verdict for move in found.moves if move.layer is None]
    if not {"same", "better", "worse"} & {*figures}:
        return "No figure could be compared"
    left = figures.count("not_comparable")
    return "No regression" + f", but {counted(left, 'figure')} could not be compared" * bool(left)


def sections(found: Comparison, in_full: bool = False) -> list[Section]:
    """The sections for one run, or for a sweep without its jobs."""
    most = dict.fromkeys(_ROWS, math.inf) if in_full else _ROWS
    parts = [
        _figures(found, most["figures"], most["reasons"], in_full),
        _layers(found.layers, most["layers"]),
        Section("Changed", lines=list(_changes(found, most["changes"], in_full))),
        Section("Findings", lines=list(_findings(found, most["findings"]))),
    ]
    return [part for part in parts if part.grid or part.lines]


def _texts(move: Move) -> tuple[str, ...]:
    return tuple(
        "present" if it is True else figure_text(it, move.unit) for it in (move.old, move.new)
    )


def change_text(move: Move) -> str:
    """The signed change, in a unit that suits the figure. Empty if it cannot be computed."""
    old, new = move.old, move.new
    are_numbers = all(isinstance(it, int | float) and math.isfinite(it) for it in (old, new))
    if not are_numbers or move.verdict == "not_comparable":
        return ""
    if move.unit == "fraction":
        return f"{100 * (new - old):+.1f} pt"
    if move.unit == "dB":
        return f"{new - old:+.1f} dB"
    if move.unit in ("×", "ms", "bytes"):
        return f"{new / old - 1:+.0%}" if old else ""
    return f"{new - old:+.3g}"


def _first(items: Sequence[Item], most: float) -> tuple[Sequence[Item], list[str]]:
    if len(items) <= most:
        return items, []
    return items[: int(most)], [f"and {len(items) - int(most)} more (--all shows them)"]


def _table(moves: Sequence[Move], labels: dict[str, list[str]]) -> Grid | None:
    columns = {name: texts for name, texts in labels.items() if any(texts)}
    rows = [
        [
            *(texts[number] for texts in columns.values()),
            *_texts(move),
            change_text(move),
            "REGRESSION" if move.verdict == "regression" else move.verdict.replace("_", " "),
        ]
        for number, move in enumerate(moves)
    ]
    header = [*columns, "old", "new", "change", "verdict"]
    return Grid(header, rows, labels=len(columns)) if rows else None


def _figures(found: Comparison, most: float, most_reasons: float, in_full: bool) -> Section:
    """The figures that changed. Later models come first, since the one to ship is the last."""
    quiet = () if in_full else ("same", "not_comparable", "gone", "new")
    listed = [m for m in found.figures if m.verdict not in quiet or m.figure == "job"]
    models = list(dict.fromkeys(move.model for move in found.figures))
    listed.sort(key=lambda move: (_ORDER.index(move.verdict), -models.index(move.model)))
    moves, lines = _first(listed, most)
    labels = {
        "model": [move.model for move in moves],
        "figure": [label(move.figure) for move in moves],
        "where": [move.where for move in moves],
    }
    lines += _reasons(
        [*moves, *(m for m in found.figures if m.verdict == "not_comparable")], most_reasons
    )
    counts = Counter(move.verdict for move in found.figures if move not in listed)
    words: dict[Verdict, str] = {"same": "within tolerance", "new": "new", "gone": "gone"}
    if tally := [
        f"{counted(counts[it], 'figure')} {text}" for it, text in words.items() if counts[it]
    ]:
        lines.append(f"{', '.join(tally)}.")
    return Section("Figures", _table(moves, labels), lines + found.notes)


def _reasons(moves: Sequence[Move], most: float) -> list[str]:
    """Lists each reason once, with the figures that it applies to."""
    owners: dict[str, list[Move]] = {}
    for move in (move for move in moves if move.reason or move.note):
        lead = "not comparable; " * (move.verdict == "not_comparable")
        owners.setdefault(lead + (move.reason or f"now {move.note}"), []).append(move)
    lines = []
    for reason, own in owners.items():
        names = ", ".join(dict.fromkeys(label(move.figure) for move in own))
        subjects = ", ".join(dict.fromkeys(move.layer or move.model or move.where for move in own))
        lines.append(f"{names} of {subjects}: {reason.rstrip('.')}.")
    shown, rest = _first(lines, most)
    return [*shown, *rest]


def _layers(layers: list[Move], most: float) -> Section:
    """The layers that changed. Forms of one quantized model change alike, so they share a row."""
    groups: dict[tuple[Any, ...], list[Move]] = {}
    for move in sorted(layers, key=_importance):
        groups.setdefault((move.layer, move.figure, move.where, *_texts(move)), []).append(move)
    shown, lines = _first(list(groups.values()), most)
    moves = [group[0] for group in shown]
    is_one_reference = len({move.where for move in layers} - {""}) < 2
    labels = {
        "layer": [str(move.layer) for move in moves],
        "model": [", ".join(dict.fromkeys(move.model for move in group)) for group in shown],
        "figure": [
            label(move.figure) if is_one_reference else f"{label(move.figure)} {move.where}"
            for move in moves
        ],
    }
    return Section("Layers", _table(moves, labels), lines + _reasons(moves, most))


def _importance(move: Move) -> tuple[int, bool, float]:
    """Sorts a layer's local error, which is a cause, before its accumulated error."""
    is_decibels = move.unit == "dB" and move.figure != "layer"
    size = abs(min(move.new, 100) - min(move.old, 100)) if is_decibels else math.inf
    return _ORDER.index(move.verdict), move.figure == "sqnr_db", -size


def _changes(found: Comparison, most: float, in_full: bool) -> Iterator[str]:
    groups = {
        "config": sorted(found.config, key=lambda it: it.key.startswith(JUDGING_KEYS)),
        "input": found.inputs,
        "environment": found.environment,
        "stage": [it for it in found.stages if in_full or not _is_in_config(it, found)],
        "model": found.models,
        "gate": [it for it in found.gates if in_full or "failed" in (it.old, it.new)],
    }
    for group, changes in groups.items():
        shown, rest = _first(changes, most)
        for change in shown:
            old, new = (_setting(value, in_full) for value in (change.old, change.new))
            yield f"{group} {change.key}: {old} -> {new}"
        yield from (f"{group}: {line}" for line in rest)


def _is_in_config(stage: Change, found: Comparison) -> bool:
    is_plain = {stage.old, stage.new} == {None, "ok"}
    return is_plain and any(change.key == f"stages.{stage.key}" for change in found.config)


def _setting(value: Any, in_full: bool) -> str:
    if value is None:
        return NOT_MEASURED
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if in_full else _cut(_HASH.sub(r"\1", text), _VALUE_CHARS)


def _cut(text: str, length: int) -> str:
    """Shortens text in the middle, since paths and lists often differ only at the end."""
    return text if len(text) <= length else f"{text[: length // 2]}...{text[3 - length // 2 :]}"


def _findings(found: Comparison, most: float) -> Iterator[str]:
    def line(word: str, alike: list[Finding]) -> str:
        finding, message = alike[0], alike[0].message
        if len(message) > _FINDING_CHARS and math.isfinite(most):
            message = f"{message[:_FINDING_CHARS]}..."
        models = ", ".join(it.model for it in alike if it.model)
        return f"{word} {finding.severity} {finding.code}{f' [{models}]' * bool(models)}: {message}"

    for word, findings in (("new", found.new_findings), ("gone", found.gone_findings)):
        grave: dict[tuple[str, str], list[Finding]] = {}
        for finding in (it for it in findings if it.severity != "info" or math.isinf(most)):
            grave.setdefault((finding.code, finding.message), []).append(finding)
        shown, rest = _first(list(grave.values()), most)
        yield from (line(word, alike) for alike in shown)
        yield from (f"{word}: {text}" for text in rest)
        if notes := Counter(
            it.code for it in findings if it.severity == "info" and math.isfinite(most)
        ):
            yield f"{word} info: {', '.join(f'{count} {code}' for code, count in notes.items())}"
