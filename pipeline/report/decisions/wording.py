"""A model's quality, size and speed in words, as decisions and views give them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipeline.core.results import Measurement
from pipeline.report.decisions.figures import Figures, figures_in, figures_of, speed_verdict
from pipeline.report.formats import cell, figure_text, label, size
from pipeline.report.store.report import Report

NOTABLE_RATIO = 1.05
TRY_RUNTIMES = "Another runtime may be faster: `-m 'runtime=glob(*)'` compares them all."


def headline_figures(quality: Figures) -> list[Measurement]:
    return [it for it in quality.main if it.name not in ("worst_channel_sqnr_db", "kl_p99")]


def quality_words(quality: Figures, brief: bool = False) -> list[str]:
    """Each metric with its 95% interval. `brief` keeps it for the first, and for a clear loss."""
    words: list[str] = []
    for it in headline_figures(quality):
        is_bare = brief and words and (it.relative or (it.drop_low or 0) <= 0) and not it.note
        notes = "" if is_bare else ", ".join(figure_notes(it, is_lead=not words))
        if it.state:
            text = "the same output" if it.state == "identical" else "NaN or infinity in its output"
        elif it.name == "sqnr_db":
            text = f"output SQNR {figure_text(it.value, it.unit)}"
        elif it.unit == "fraction":
            text = f"{figure_text(it.value, it.unit)} {label(it.name)}"
        else:
            text = f"{label(it.name)} {figure_text(it.value, it.unit)}"
        words.append(f"{text} ({notes})" if notes else text)
    return words


def figure_notes(it: Measurement, is_lead: bool = True) -> list[str]:
    """The change from the reference, and the interval. Only the leading metric spells them out."""
    change, interval = _change(it)
    change += " points" * bool(change and it.unit == "fraction")
    if is_lead and change:
        change += f" against {it.reference}"
        change += f"'s {figure_text(it.reference_value, it.unit)}" * (
            it.reference_value is not None
        )
    notes = list(filter(None, (change, "95% interval " * bool(is_lead and interval) + interval)))
    notes += ["lower is better"] * bool(is_lead and notes and not it.higher_is_better)
    return [*notes, it.note] if it.note else notes


def interval_text(it: Measurement) -> str:
    """The short form of `figure_notes`, for a cell of a table."""
    change, interval = _change(it)
    change += " pt" * bool(change and it.unit == "fraction")
    return f"{change} ({interval})" if change and interval else change or interval


def _change(it: Measurement) -> tuple[str, str]:
    """The change from the reference, and its interval. An agreement has only an interval."""
    if it.reference == it.model or (None in (it.low, it.high) if it.relative else it.drop is None):
        return "", ""
    if it.relative:
        return "", " to ".join(figure_text(end, it.unit) for end in (it.low, it.high))
    sign = -1 if it.higher_is_better else 1
    scale, form = (100.0, "+z.1f") if it.unit == "fraction" else (1.0, "+z.3g")
    if it.name == "perplexity" and it.reference_value:  # perplexities compare by ratio
        scale, form = 1 / it.reference_value, "+z.1%"
    change, *ends = (
        format(scale * sign * drop, form)
        for drop in (it.drop, *(it.drop_low, it.drop_high)[::sign])
        if drop is not None
    )
    return change, " to ".join(ends)


def worst_sqnr(quality: Figures) -> Measurement | None:
    """The lowest SQNR of any output, or of any ruined channel."""
    own = (it for it in quality.items if it.name == "sqnr_db" and it.ranked is not None)
    return min(own, key=lambda it: it.ranked or 0, default=None)


def hidden_loss(quality: Figures) -> str | None:
    """A ruined channel or a worse output, which the scored output's SQNR does not show."""
    worst = worst_sqnr(quality)
    if worst is None or not worst.part or worst.ranked == math.inf:
        return None
    figure = "NaN or infinity" if worst.state else figure_text(worst.value, worst.unit)
    return f"{figure} at its {worst.part}"


def shown_speed(timing: Figures | None, name: str = "speedup") -> str | None:
    """`faster` or `slower`, where a timing that can be trusted shows that."""
    speedup = timing.get(name) if timing else None
    verdict = speed_verdict(speedup) if speedup and not speedup.noise else None
    return None if verdict == "same" else verdict


def speed_words(timing: Figures) -> str:
    """A ratio is quoted only where a difference was shown."""
    if not timing.get("first_token_ms"):
        plain = f"{cell('median_ms', timing.value('median_ms'))} ms a batch"
        ratios = (_ratio_words(timing, it) for it in ("speedup", "common_speedup"))
        return "; ".join(dict.fromkeys(filter(None, ratios))) or plain
    phases = []
    for phase, ratio in (("decode", "speedup"), ("prefill", "prefill_speedup")):
        if rate := timing.value(f"{phase}_tokens_per_s"):
            words = f"{phase} {cell('', rate)} tokens/s", _ratio_words(timing, ratio)
            phases.append(", ".join(filter(None, words)))
    return "; ".join(phases)


def _ratio_words(timing: Figures, name: str) -> str | None:
    it = timing.get(name)
    if it is None or not it.value:
        return None
    if it.noise or not (it.low and it.high):
        why = "the timing was too noisy" if it.noise else "too few calls were timed"
        return f"{why} to compare it with {it.reference}"
    why = f"95% interval {it.low:.2f} to {it.high:.2f}"
    if not (verdict := shown_speed(timing, name)):
        return f"no difference in speed from {it.reference} was shown ({why})"
    slower = "slower, at " * (verdict == "slower")
    return f"{slower}{it.value:.2f}× the speed of {it.reference} ({why})"


@dataclass(frozen=True)
class Sizes:
    """A model's size, compared with a float model's."""

    own: float
    kind: str  # `on disk`, or `of tensors`
    ratio: float = 0.0  # the float model's size over this one's
    against: str = ""

    @property
    def text(self) -> str:
        return ", ".join(filter(None, (f"{size(self.own)} {self.kind}", self.against)))


def _is_cut(report: Report, model: str | None) -> bool:
    return model in report.results and bool(report.results[str(model)].summary.get("cut"))


def sizes_of(report: Report, model: str) -> Sizes | None:
    """Prefers a float file of the same format, since torch's files hold more than a runtime's."""
    known = {it.model: it for it in figures_of(report, "size") if it.main}
    if (own := known.get(model)) is None:
        return None
    if _is_cut(report, model):
        # A loaded detector includes its post-processing. Use the size that the analyses saw.
        analyses = [stage for stage in report.results if not report.model(stage)]
        seen = (it for stage in analyses for it in figures_in(report, stage))
        networks = {it.model: it for it in seen if it.about == "size" and it.main}
        known = {
            name: it if _is_cut(report, name) else networks[name]
            for name, it in known.items()
            if _is_cut(report, name) or name in networks
        }
    on_disk = own.value("file_bytes")
    mine, kind = on_disk or own.value("size_bytes") or 0, "on disk" if on_disk else "of tensors"
    references = filter(None, (it.reference for it in figures_of(report, "quality", model)))
    origins = {report.path_to(it)[0] for it in (model, *references)}
    floats = [
        name
        for name in known
        if name != model and not report.is_quantized(name) and report.path_to(name)[0] in origins
    ]
    facts = {name: report.model(name) for name in (model, *floats)}
    forms = {name: it and (it.is_deployed or it.form) for name, it in facts.items()}
    name = min(floats, key=lambda it: forms[it] != forms[model], default=None)
    if name is None:
        return Sizes(mine, kind)
    # Without a comparable file, use the float tensors, which no float file can be smaller than.
    file = on_disk and forms[name] == forms[model] and known[name].value("file_bytes")
    if not (mine and (theirs := file or known[name].value("size_bytes"))):
        return Sizes(mine, kind)
    ratio = theirs / mine
    factor, change = max(ratio, 1 / ratio), "smaller" if ratio > 1 else "larger"
    words = "much the same as" if factor < NOTABLE_RATIO else f"{factor:.1f}× {change} than"
    return Sizes(mine, kind, ratio, f"{words} {name} ({size(theirs)})")
