"""The ways to colour the model's graph. A report offers only those that its run measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.core.results import Measurement
from pipeline.report.formats import cell
from pipeline.report.store.report import Report
from pipeline.report.views.page import layers as join
from pipeline.report.views.page.layer_table import whole_layer, worst_cell
from pipeline.report.views.page.layers import ByLayer, Layer, Source, gathered

_DB_STEPS, _KL_STEPS, _SHARE_STEPS = (40, 30, 20), (1e-4, 1e-3, 1e-2), (0.02, 0.05, 0.15)
_DB_LEGEND = ("40 dB or more", "30 to 40 dB", "20 to 30 dB", "under 20 dB")
_KL_LEGEND = ("under 0.0001", "0.0001 to 0.001", "0.001 to 0.01", "0.01 or more")


class Shade(NamedTuple):
    level: int  # from 0, which is harmless, to 3. The level 4 is neutral
    text: str


@dataclass(frozen=True)
class Colouring:
    key: str  # in the page's address
    title: str
    meaning: str
    legend: tuple[str, ...]  # for each level, or empty for a level that is not used
    judge: Callable[[list[list[Any]]], Shade | None]  # takes the items of each measured layer
    items: ByLayer

    def shade(self, layers: list[Layer]) -> Shade | None:
        """The shade of one layer or of a module's layers. None if none of them was measured."""
        own = [self.items[it] for it in layers if it in self.items]
        return self.judge(own) if own else None


def _worst(layers: list[list[Measurement]]) -> Shade | None:
    """Shows what the table of layers shows, for the worst of the layers."""
    worst, is_db = worst_cell([it for own in layers for it in own]), layers[0][0].unit == "dB"
    if (value := worst.order) is None:
        return None
    passed = (value < n for n in _DB_STEPS) if is_db else (value >= n for n in _KL_STEPS)
    return Shade(sum(passed), worst.text + " dB" * (is_db and math.isfinite(value)))


def _time(layers: list[list[dict[str, Any]]]) -> Shade:
    ms, share = (
        sum(r.get(key) or 0 for own in layers for r in own) for key in ("self_ms", "share")
    )
    return Shade(sum(share >= n for n in _SHARE_STEPS), f"{cell('self_ms', ms)} ms, {share:.0%}")


def _placement(layers: list[list[Measurement]]) -> Shade:
    devices = [{it.text for it in own} for own in layers]
    if count := sum("unsupported" in own for own in devices):
        return Shade(3, f"{count} " * (len(layers) > 1) + "unsupported")
    if 0 < (count := sum("cpu" in own for own in devices)) < len(layers):
        return Shade(1, f"{count} of {len(layers)} on CPU")
    return Shade(2, "on CPU") if count else Shade(0, "accelerator")


def _kernels(layers: list[list[Measurement]]) -> Shade:
    """Only a quantized layer that fell back to float has a note. A reshape has no integer kernel
    either, and that is no fault."""
    fallen = sum(any(it.note for it in own) for own in layers)
    integer = sum(any(it.value for it in own) for own in layers)
    level = 2 if fallen else 0 if integer else 4
    if len(layers) == 1:
        return Shade(level, (layers[0][0].text or "no kernel") + " (float)" * fallen)
    return Shade(level, f"{fallen} fell back" if fallen else f"{integer} of {len(layers)} integer")


_WORST = " A module shows its worst layer."
_SENSITIVITY = (
    "of the output of {} when only that layer is quantized. ≈ marks an estimate." + _WORST
)
# Where several have one key, the first that was measured is used.
_CHOICES = (
    (Source(None, "local_sqnr_db"), "error", "Error", _DB_LEGEND, _worst,
     "The SQNR of each layer of {} by itself, which shows where error arises." + _WORST),
    (Source(None, "sqnr_db"), "error", "Error", _DB_LEGEND, _worst,
     "The SQNR of each layer's output in {}, with all the error before it." + _WORST),
    (Source(None, "sensitivity_kl"), "sensitivity", "Sensitivity", _KL_LEGEND, _worst,
     "The KL divergence " + _SENSITIVITY),
    (Source(None, "sensitivity_db"), "sensitivity", "Sensitivity", _DB_LEGEND,
     lambda layers: _worst([*map(whole_layer, layers)]),
     "The SQNR " + _SENSITIVITY),
    (join.TIMES, "time", "Time", ("under 2%", "2 to 5%", "5 to 15%", "15% or more"), _time,
     "Each layer's time in {} under a profiler, and its share. A module shows the sum. A kernel "
     "that runs several layers is counted under the first of them."),
    (Source(None, "device"), "placement", "Placement",
     ("on the accelerator", "partly on the CPU", "on the CPU", "unsupported"), _placement,
     "Where each layer of {} would run."),
    (Source(None, "kernel"), "kernels", "Kernels",
     ("integer kernel", "", "fell back to float", "", "meant to run in float, or only moves data"),
     _kernels,
     "The kernel that runs each layer of {} on this machine."),
)  # fmt: skip


def colourings(report: Report, layers: list[Layer], model: str) -> list[Colouring]:
    """Each shows the figures of `model`, or of the last model measured if that one has none."""
    found: dict[str, Colouring] = {}
    for source, key, title, legend, judge, meaning in _CHOICES:
        for name, items in _candidates(report, layers, source, model):
            if key not in found and judge(list(items.values())):
                text = meaning.format(name)
                if key == "placement":
                    first = next(iter(items.values()))[0]
                    text += f" The target is {first.conditions.get('target')}"
                    text += ", as an example." if first.example else "."
                    text += " This is an estimate from its published limits." * first.estimated
                found[key] = Colouring(key, title, text, legend, judge, items)
    return list(found.values())


def _candidates(
    report: Report, layers: list[Layer], source: Source, model: str
) -> Iterator[tuple[str, ByLayer]]:
    """Each model's figures, most fitting first. A step-by-step comparison comes last, since it
    shows only one step's error."""
    every = [
        (report.results[stage].summary.get("against") != "previous", name == model, name, own)
        for stage, models in gathered(report, layers, source).items()
        for name, own in models.items()
    ]
    for is_whole, _, name, own in sorted(every, key=lambda it: it[:2])[::-1]:
        if source.name.startswith("sensitivity"):  # of the whole layer, where that was measured
            own = {k: [it for it in v if it.part in ("", "kernel")] or v for k, v in own.items()}
        yield name if is_whole else f"{name}, against the model before it,", own
