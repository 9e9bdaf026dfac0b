"""Accepts the models, data and options of an analysis, in whatever shape they come."""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

from pipeline.analysis.options import AnalysisOptions
from pipeline.analysis.passes import Passes, drive
from pipeline.core import notebook
from pipeline.core.configs.schemas import parse, signature_with
from pipeline.core.errors import InputError, NoLayersError
from pipeline.core.results import Finding, Result
from pipeline.models.base import Model
from pipeline.models.eager.failure import ForwardError
from pipeline.models.loading import load_model

# Models by name, or a list of them, or one. Each is a Model, an nn.Module or a path.
Models = Any
Chosen = TypeVar("Chosen", bound=AnalysisOptions)


def named_models(models: Models, at_least: int = 1) -> dict[str, Model]:
    """Models in a list are named `model0`, `model1` and so on."""
    models = _by_name(models)
    if len(models) < at_least:
        raise InputError(f"this analysis needs at least {at_least} model(s), not {len(models)}")
    named: dict[str, Model] = {}
    for name, item in models.items():
        model = load_model(item)
        # A model that is listed again, as a control, must not share the first one's runs.
        named[str(name)] = copy.copy(model) if model in named.values() else model
    aliases = next(filter(None, (model.aliases() for model in named.values())), {})
    return {name: model.with_aliases(aliases) for name, model in named.items()}


def _by_name(models: Models) -> Mapping[Any, Any]:
    if isinstance(models, Mapping):
        return models
    is_list = isinstance(models, Sequence) and not isinstance(models, str | os.PathLike)
    return {f"model{i}": item for i, item in enumerate(models if is_list else [models])}


def references(names: Sequence[str], against: str) -> dict[str, str]:
    """The reference of each model but the first."""
    return {
        name: names[0] if against == "first" else names[position]
        for position, name in enumerate(names[1:])
    }


def on_this_processor(findings: Iterable[Finding], model: Model) -> list[Finding]:
    """Downgrades speed findings to notes if the model was made for an accelerator, not this CPU."""
    codes = ("slower", "float_fallback") * ("accelerator" in (model.provenance.recipe or {}))
    note = {
        "severity": "info",
        "advice": "The model was made for an accelerator, so its CPU speed does not matter.",
    }
    return [it.model_copy(update=note) if it.code in codes else it for it in findings]


def analysis(
    schema: type[Chosen],
) -> Callable[[Callable[[Models, Any, Chosen], Result | Passes[Result]]], Callable[..., Result]]:
    """Makes `function(models, data, options)` take its options as keywords, and checks them.

    If the function is a generator of passes, calling it runs them all. A caller that wants to share
    the passes with other analyses uses the attribute `passes` instead.
    """

    def with_keywords(function: Callable[[Models, Any, Chosen], Any]) -> Callable[..., Result]:
        is_generator = inspect.isgeneratorfunction(function)

        def passes(models: Models, data: Any, **keywords: Any) -> Passes[Result]:
            options = parse(schema, keywords, function.__name__, strict=False)
            options.check_models([str(name) for name in _by_name(models)])
            try:
                kept, unread = _with_layers(models, schema) if schema.reads_layers else (models, [])
                made = function(kept, data, options)
                result = cast(Result, (yield from made) if is_generator else made)
                result.findings += unread
                return result
            except ForwardError as error:
                _say_which(error, _by_name(models))
                raise

        @notebook.progress_bar()
        @functools.wraps(function)
        def checked(models: Models, data: Any, **keywords: Any) -> Result:
            return drive(passes(models, data, **keywords))

        vars(checked)["__signature__"] = signature_with(function, schema).replace(
            return_annotation="Result"
        )
        vars(checked)["passes"] = passes if is_generator else None
        return checked

    return with_keywords


def _with_layers(models: Models, schema: type[AnalysisOptions]) -> tuple[Models, list[Finding]]:
    """The models whose layers can be read, and a note for each of the others. An unreadable
    reference is an error, since no other model may take its place."""
    named = {str(name): load_model(it) for name, it in _by_name(models).items()}
    unread = {name: it.why_no_layers for name, it in named.items() if it.why_no_layers}
    said = {name: f"the layers of {name} were not read: {why}" for name, why in unread.items()}
    kept = {name: it for name, it in named.items() if name not in unread}
    lacks_reference = schema.least_models > 1 and next(iter(named), None) in unread
    if unread and (lacks_reference or len(kept) < schema.least_models):
        raise NoLayersError(next(iter(said.values())))
    note = functools.partial(Finding, code="layers_not_read", severity="info")
    return kept, [note(model=name, message=message) for name, message in said.items()]


def _say_which(error: ForwardError, models: Mapping[Any, Any]) -> None:
    for name, model in models.items() if len(models) > 1 else ():
        if error.root is getattr(model, "module", None) or error.root is model:
            error.args = (f"{name}: {error}",)
            return
