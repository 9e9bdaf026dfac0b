"""A report's measurements of whole models, in the groups that gates, `diff` and views work with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from pipeline.core.measurements import STANDARD, conditions_text, measured
from pipeline.core.results import About, Measurement
from pipeline.report.store.report import Report

# The kind of stage that measures each topic. A failed or pending stage has no figures to show it.
KIND_ABOUT: dict[About, str] = {
    "quality": "evaluate",
    "speed": "latency",
    "placement": "deploy_device",
    "kernels": "kernels",
    "memory": "memory",
}
_IN_A_SUMMARY = ("file_bytes", "size_bytes", "integer_kernels", "quantized_layers")
SAME_SPEED = 0.95


class Figures(BaseModel):
    """What one stage measured on one topic, such as speed, for one model and set of conditions."""

    stage: str
    model: str
    about: About
    conditions: dict[str, Any]
    items: list[Measurement]
    task: str | None = None  # the task that the quality was scored by
    task_settings: dict[str, Any] = {}

    def get(self, name: str, part: str = "") -> Measurement | None:
        return next((it for it in self.items if (it.name, it.part) == (name, part)), None)

    def value(self, name: str) -> float | None:
        return found.value if (found := self.get(name)) else None

    @property
    def main(self) -> list[Measurement]:
        """The measurements to show. A reference's agreement with itself is left out."""
        own = (it for it in self.items if not it.part and it.ranked is not None)
        own = (it for it in own if it.name != "sqnr_db" or it.state or not self.is_of_tokens)
        return [it for it in own if not (it.relative and it.reference == it.model)]

    @property
    def reference(self) -> str | None:
        return next(filter(None, (it.reference for it in self.items)), None)

    @property
    def is_of_tokens(self) -> bool:
        """Whether it is of a language model, whose SQNR says little: logits may all shift alike."""
        return self.task == "language_model"

    @property
    def simulated(self) -> bool:
        return any(it.simulated for it in self.items)

    @property
    def where(self) -> str:
        return conditions_text(self.conditions)


def figures_of(
    report: Report, about: About | None = None, model: str | None = None
) -> list[Figures]:
    """The report's figures, in the order of the stages.

    Sizes come from the stage that made a model. Other figures of that stage, such as `tune`'s
    scores, are used only where no analysis measured the same topic.
    """
    found = [
        it
        for stage in report.results
        for it in figures_in(report, stage)
        if about in (None, it.about) and model in (None, it.model)
    ]
    sources = {(it.model, it.about, it.stage == it.model) for it in found if it.main}

    def is_preferred(it: Figures) -> bool:
        is_maker = it.stage == it.model
        return is_maker == (it.about == "size") or (it.model, it.about, not is_maker) not in sources

    return list(filter(is_preferred, found))


def figures_in(report: Report, stage: str) -> list[Figures]:
    """One stage's figures. A repeated name, as of a model listed twice, starts a new group."""
    groups: dict[tuple[str | None, str, str, int], Figures] = {}
    seen: Counter[object] = Counter()
    for it in _measurements(report, stage):
        case = it.model, it.about, repr(sorted(it.conditions.items()))
        seen[case, it.name, it.part] += 1
        if (key := (*case, seen[case, it.name, it.part])) not in groups:
            groups[key] = Figures(
                stage=stage, model=it.model, about=it.about, conditions=it.conditions, items=[]
            )
        groups[key].items.append(it)
    for (_, about, conditions, _), own in groups.items():
        if about == "quality":
            summary = report.results[stage].summary
            if isinstance(task := summary.get("task"), str):
                own.task, own.task_settings = task, summary.get("task_settings") or {}
        if about == "speed":
            _add_doubts(report, own, groups.get((own.reference, about, conditions, 1)))
    return list(groups.values())


def _measurements(report: Report, stage: str) -> Iterator[Measurement]:
    result, is_maker = report.results[stage], report.model(stage) is not None
    yield from (
        it for it in result.measurements if it.layer is None and (it.model == stage or not is_maker)
    )
    if is_maker:
        row = {
            name: result.summary[name]
            for name in _IN_A_SUMMARY
            if result.summary.get(name) is not None
        }
        yield from measured([{"model": stage, "device": "cpu", **row}], *row)


def _add_doubts(report: Report, own: Figures, reference: Figures | None) -> None:
    """Marks a timing as noisy if its reference was, or if another run shared the host."""
    record = report.manifest.stages.get(own.stage)
    shared = "another run worked on this host" if record and record.alone is False else None
    for at, it in enumerate(own.items):
        theirs = (reference.get(it.name) or reference.items[0]).noise if reference else None
        update: dict[str, Any] = {"noise": it.noise or shared or (theirs if it.relative else None)}
        if it.relative and not it.reason:
            is_void = it.simulated or bool(reference and reference.simulated)
            if is_void or it.value is None:  # a ratio to a simulation says nothing
                update |= dict.fromkeys(("value", "low", "high"))
                update["reason"] = (
                    "no float or integer model on the same runtime is listed before it"
                )
        own.items[at] = it.model_copy(update=update)


def first(report: Report, about: About, model: str | None) -> Figures | None:
    """A model's main figures on a topic. Among timings, a real one with a speed-up is preferred."""
    own = [it for it in figures_of(report, about, model or "") if it.main]
    return min(own, key=lambda it: (it.simulated, it.value("speedup") is None), default=None)


def in_leading_order(figures: Iterable[Measurement]) -> dict[str, Measurement]:
    """By name: first the scores against labels, then those against the reference, then SQNR."""
    ordered = sorted(figures, key=lambda it: (it.relative, it.name == "sqnr_db"))
    return {it.name: it for it in ordered if it.name != "worst_channel_sqnr_db"}


def about_of(report: Report, name: str) -> About:
    """The topic, such as quality or speed, of the measurements with this name."""
    own = (it.about for it in figures_of(report) if it.get(name))
    return next(own, STANDARD[name].about if name in STANDARD else "other")


def scores(report: Report) -> dict[str, Figures]:
    """Quality by model, from the first stage that scored. Later ones may use another reference."""
    own = [it for it in figures_of(report, "quality") if it.stage != it.model]
    return {it.model: it for it in own if it.stage == own[0].stage}


def speed_verdict(speedup: Measurement | None) -> str | None:
    """`faster` or `slower` only where the interval leaves out 1, and the gap is 5% or more."""
    if speedup is None or not (speedup.value and speedup.low and speedup.high):
        return None
    if speedup.low <= 1 <= speedup.high or min(speedup.value, 1 / speedup.value) >= SAME_SPEED:
        return "same"
    return "faster" if speedup.value > 1 else "slower"


def model_to_ship(report: Report) -> str | None:
    """The model that limits apply to. By default, the last one that the first scoring stage lists.

    If nothing was scored, it is the last model that was timed, tuned or otherwise analysed.
    """
    if held := next((it.model for it in report.manifest.gates if it.model and not it.stage), None):
        return held

    def listed(about: About, stages: int | None = None) -> list[str]:
        each = list(filter(None, models_by_stage(report, about).values()))[:stages]
        return list(dict.fromkeys(model for own in each for model in own))

    tuned = [stage for stage, kind in report.manifest.kinds.items() if kind == "tune"]
    found = listed("quality", 1) or listed("speed") or tuned or listed("placement")
    found = found or listed("kernels") or listed("memory") or listed("other")
    return found[-1] if found else None


def models_by_stage(report: Report, about: About) -> dict[str, list[str]]:
    """The models that each analysis of a topic was given, even if it failed or was skipped."""
    found = {}
    for stage, kind in report.manifest.kinds.items():
        is_analysis = stage in report.results and not report.model(stage)
        own = (
            [it.model for it in figures_in(report, stage) if it.about == about]
            if is_analysis
            else []
        )
        if own or kind == KIND_ABOUT.get(about):
            found[stage] = report.models_read_by(stage) or list(dict.fromkeys(own))
    return found
