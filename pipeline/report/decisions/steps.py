"""A step that a report can advise, and the steps that any kind of problem can lead to."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from pipeline.report.decisions import commands
from pipeline.report.decisions.commands import rerun
from pipeline.report.decisions.figures import (
    first,
)
from pipeline.report.decisions.topics import Topic
from pipeline.report.store.report import Report

RANGE_FAULTS = ("outlier_channel", "ruined_channels", "clipping", "wide_range", "divergence")


@dataclass(frozen=True)
class Step:
    text: str
    command: str | None = None  # quoted for a POSIX shell, or a call of `quantscope.run`

    def after(self, words: str) -> Step:
        return replace(self, text=f"{words} {self.text}")


def then_rerun(report: Report, text: str) -> Step:
    """For a step that only the user can take, such as a change to their model or their data."""
    return Step(f"{text} Then run again:", rerun(report))


def may_change_runtime(report: Report, model: str | None) -> bool:
    """A sweep compares runtimes by a `latency` stage. Only onnxruntime runs a language model."""
    timing = first(report, "speed", model)
    return bool(timing and report.of_kind("latency") and not timing.get("first_token_ms"))


def other_runtimes(report: Report) -> Step:
    """Gates are left out, since they would fail for each runtime that is skipped."""
    command = rerun(report, "runtime=glob(*)", without=["runtime", "limits", "fail_on"], sweep=True)
    return Step("Another runtime may be faster. Compare those that are installed:", command)


def findings_about(
    found: list[Topic], models: Collection[str], codes: tuple[str, ...]
) -> list[Topic]:
    """The findings with these codes about these models, in the order of the codes."""
    own = (Topic([item for item in it.items if set(item.models) & set(models)]) for it in found)
    topics = [topic for topic in own if topic.items and topic.code in codes]
    return sorted(topics, key=lambda it: (not it.is_alarm, codes.index(it.code)))


def remedy_step(report: Report, alarms: list[Topic], search: Step | None = None) -> Step | None:
    """The advice of the most important finding that has any. `search` can fix a layer's range."""
    if not alarms:
        return None
    if (topic := next((topic for topic in alarms if topic.remedy), None)) is None:
        return then_rerun(report, f"Look into the first finding: {alarms[0].lead.message}.")
    lead = topic.lead
    layer = next(iter(lead.covers), lead.layer)  # a fused group is named by its first member
    where = " of ".join(filter(None, (layer, topic.items[0].subject)))
    title = f"{topic.title}{f' ({where})' if where else ''}."
    text = f"{title} {topic.remedy}"
    if command := commands.with_recipe_override(report, lead.model, lead.override):
        # A warning is on the screen already, with its remedy.
        return Step(f"{title if topic.is_alarm else text} Add the override for it:", command)
    if topic.code == "slower" and may_change_runtime(report, lead.model):
        return replace(other_runtimes(report), text=text)  # its advice ends with that step
    if search and topic.code in ("sensitive_layer", *RANGE_FAULTS):
        either = f"{text} Or {search.text[0].lower()}{search.text[1:]}"
        return replace(search, text=either) if topic.is_alarm else search
    return then_rerun(report, text)
