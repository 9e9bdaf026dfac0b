"""`check_shared`: how often each leaf module is called."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pipeline.analysis.inputs import Models, analysis
from pipeline.analysis.lineup import line_up
from pipeline.analysis.passes import Pass, Passes, Runs
from pipeline.analysis.structure.options import CheckSharedOptions
from pipeline.core import plugins
from pipeline.core.results import Finding, Result, Table
from pipeline.data.batch import Data
from pipeline.models.base import LeafRule, Model, ModuleUse


@dataclass
class CallsRow:
    model: str
    layer: str
    type: str
    calls: int


@analysis(CheckSharedOptions)
def check_shared(models: Models, data: Any, options: CheckSharedOptions) -> Passes[Result]:
    """Count each leaf module's calls in one forward pass: the most that any batch makes.

    `is_leaf(module) -> bool` replaces the rule that a leaf has no children.
    """
    named, stream = line_up(models, data, structure_only=True)
    rule = None if options.is_leaf is None else plugins.as_callable(options.is_leaf)
    rows = []
    findings: list[Finding] = []
    for name, model in named.items():
        for use in (yield from _most_uses(model, stream, rule)):
            rows.append(CallsRow(name, use.layer, use.type, use.calls))
            findings += _findings(name, use, model.keeps_modules)
    summary: dict[str, Any] = {
        "shared": sum(finding.code == "shared_op" for finding in findings),
        "unused": sum(finding.code == "unused_op" for finding in findings),
    }
    exported = [name for name, model in named.items() if not model.keeps_modules]
    if exported:
        summary["note"] = (
            f"Exported models ({', '.join(exported)}) no longer have modules, so unused modules "
            "cannot be seen there and `is_leaf` does not apply."
        )
    return Result(
        kind="check_shared",
        summary=summary,
        tables={"calls": Table(CallsRow, rows)},
        findings=findings,
    )


def _most_uses(model: Model, data: Data, rule: LeafRule | None) -> Passes[list[ModuleUse]]:
    if not model.keeps_modules:  # a graph makes the same calls for every batch
        return model.module_uses(data.first(), rule)
    most: dict[str, ModuleUse] = {}
    ways_seen: set[frozenset[Any]] = set()

    def visit(runs: Runs) -> None:
        # A plain run, which other analyses share, shows whether this batch makes any new calls.
        if all(use.calls or use.weights_read for use in most.values()):
            with model.counted_calls() as calls:
                runs.outputs(model)
            if calls and frozenset(calls.items()) in ways_seen:
                return
            ways_seen.add(frozenset(calls.items()))
        for use in model.module_uses(runs.batch, rule):
            known = most.get(use.layer, use)
            busiest = max(known, use, key=lambda item: item.calls)
            most[use.layer] = replace(busiest, weights_read=known.weights_read or use.weights_read)

    yield Pass(data, "counting calls", visit)
    return list(most.values())


def _findings(model: str, use: ModuleUse, keeps_modules: bool) -> Iterator[Finding]:
    if use.calls > 1:
        yield Finding(
            code="shared_op",
            # In a graph each call is a node with a quantizer of its own.
            severity="warning" if keeps_modules and not use.inert else "info",
            model=model,
            layer=use.layer,
            message=f"{use.layer} ({use.type}) is called {use.calls} times in one pass",
            advice="Eager-mode quantization gives all these calls one range and cannot fuse "
            "them, so use a separate module for each call. Models that quantscope quantizes are "
            "not affected.",
        )
    elif use.calls == 0 and not use.weights_read:
        yield Finding(
            code="unused_op",
            severity="info" if use.inert else "warning",
            model=model,
            layer=use.layer,
            message=f"{use.layer} ({use.type}) is never called on this data",
            advice="No change is needed: this module gets no quantizer."
            if use.inert
            else "It cannot be calibrated. Remove it, or use data that reaches it.",
        )
