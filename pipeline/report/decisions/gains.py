"""What quantizing gained: bytes on disk, and speed."""

from __future__ import annotations

from dataclasses import dataclass

from pipeline.report.decisions import lineage
from pipeline.report.decisions.readings import Readings, Timing, readings_of
from pipeline.report.formats import size
from pipeline.report.store.files import Report

_NOTABLE_RATIO = 1.05


@dataclass(frozen=True)
class Sizes:
    """A model's bytes beside a float model's."""

    own: int
    on_disk: bool  # else its stored tensors
    other: int | None = None
    other_model: str | None = None

    @property
    def ratio(self) -> float | None:
        return self.other / self.own if self.other and self.own else None

    @property
    def against(self) -> str:
        if self.ratio is None or self.other is None:
            return ""
        if max(self.ratio, 1 / self.ratio) < _NOTABLE_RATIO:
            change = "much the same as"
        elif self.ratio > 1:
            change = f"{self.ratio:.1f}× smaller than"
        else:
            change = f"{1 / self.ratio:.1f}× larger than"
        return f"{change} {self.other_model} ({size(self.other)})"

    @property
    def text(self) -> str:
        own = f"{size(self.own)} {'on disk' if self.on_disk else 'of tensors'}"
        return ", ".join(filter(None, (own, self.against)))


@dataclass(frozen=True)
class Gains:
    is_worthwhile: bool
    words: list[str]


def gains_of(report: Report, model: str) -> Gains:
    sizes, timing = sizes_of(report, model), first_timing(report, model)
    is_smaller = bool(sizes and (sizes.ratio or 0) >= _NOTABLE_RATIO)
    words = [f"Size: {sizes.text}"] if sizes else []
    words += [f"Speed: {timing.in_words}"] if timing else []
    return Gains(is_smaller or bool(timing and timing.is_faster), words)


def first_timing(report: Report, model: str) -> Timing | None:
    real = [it for it in readings_of(report).get(model, Readings()).timings if not it.simulated]
    return next((it for it in real if it.speedup), next(iter(real), None))


def sizes_of(report: Report, model: str) -> Sizes | None:
    """Against a float file of the same format where there is one, since formats add their own."""
    rows = report.rows("evaluate", "scores")
    known = {row["model"]: row for row in rows}
    for stage, result in report.results.items():
        if "size_bytes" in result.summary:
            known[stage] = known.get(stage, {}) | result.summary
    if (own := known.get(model)) is None:
        return None
    origins = {lineage.path_to(report, it)[0] for it in (model, own.get("reference", model))}
    floats = [
        name
        for name, other in known.items()
        if name != model
        and not lineage.is_quantized(report, name)
        and lineage.path_to(report, name)[0] in origins
    ]
    alike = (name for name in floats if known[name].get("form") == own.get("form"))
    name = next(alike, next(iter(floats), None))
    other, on_disk = known.get(name or "", {}), bool(own.get("file_bytes"))
    # A float model's tensors are the least that its file could take.
    is_alike = on_disk and other.get("form") == own.get("form") and other.get("file_bytes")
    theirs = other.get("file_bytes" if is_alike else "size_bytes")
    return Sizes(own["file_bytes" if on_disk else "size_bytes"], on_disk, theirs, name)
