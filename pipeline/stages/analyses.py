"""The stage that runs an analysis. It passes its options to the function of the same name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from pydantic import (
    ConfigDict,
    Field,
    create_model,
    field_validator,
    model_validator,
)

from pipeline.analysis.options import AnalysisOptions
from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.core.results import LAYER_GRAPH, Finding, Result
from pipeline.stages.base import Context, Outcome, Product, Stage

if TYPE_CHECKING:
    from pipeline.analysis.passes import Passes

# The page colours the model's graph by these analyses, so their stages store its edges.
_COLOUR_THE_GRAPH = (
    *("featuremap_similarity", "sensitivity", "profile_ops", "deploy_device", "kernels"),
)


class Analysis(Stage, AnalysisOptions):
    """Calls `function(models, data, **options)`, with the models by stage id."""

    takes: ClassVar = {"models": Product.MODEL, "data": Product.DATA}

    models: list[str] = Field(min_length=1, description=AnalysisOptions.models_help)
    data: str = Field(description="The samples to run")

    @model_validator(mode="after")
    def _fits_its_models(self) -> Self:
        self.check_models(self.models)
        return self

    def is_needless(self, context: Context) -> bool:
        if not dict(self).get("only_language_models"):
            return False
        from pipeline.data.text.windows import WindowSource
        from pipeline.shipping.source import is_language_model

        model, data = context.values[self.models[0]], context.values[self.data]
        return not (is_language_model(model) or isinstance(data.source, WindowSource))

    def function_path(self) -> str:
        return f"pipeline.{self.kind}"

    def options(self, context: Context) -> dict[str, Any]:
        own = {name: value for name, value in self if name not in ("kind", "models", "data")}
        own |= {name: context.values.get(own[name]) for name in self.data_options}
        return own | {name: own[name] or getattr(context, name) for name in self.from_context}

    def makes_passes(self) -> bool:
        """Whether its function lets the shared pass driver iterate over the data."""
        return bool(getattr(plugins.function_of(self.function_path()), "passes", None))

    def run(self, context: Context) -> Outcome:
        from pipeline.analysis.passes import drive

        return context.shared(context) if context.shared else drive(self.passes(context))

    def passes(self, context: Context) -> Passes[Outcome]:
        models: dict[str, Any] = {}
        for name in self.models:  # a model may be compared with itself, as a control
            repeats = sum(key.partition("#")[0] == name for key in models)
            models[f"{name}#{repeats}" if repeats else name] = context.model(name)
        function: Any = plugins.function_of(self.function_path())
        data, options = context.values[self.data], self.options(context)
        if self.makes_passes():
            result = yield from function.passes(models, data, **options)
        else:
            result = function(models, data, **options)
        if not isinstance(result, Result):
            found = type(result).__name__
            raise InputError(
                f"{self.function_path()} must return a quantscope.Result, not a {found}"
            )
        if self.kind in _COLOUR_THE_GRAPH:
            from pipeline.analysis.layer_edges import layer_edges

            result.tables[LAYER_GRAPH] = layer_edges(models, data)
        return Outcome(_under_stage_ids(result) if len(models) > len(set(self.models)) else result)


def stage_of(options: type[AnalysisOptions]) -> type[Analysis]:
    """Builds the stage class that has these options, as well as `models` and `data`."""
    fields: dict[str, Any] = {
        name: (str | None, Field(None, description=options.model_fields[name].description))
        for name in options.data_options
    }
    fields["models"] = (
        list[str],
        Field(min_length=options.least_models, description=options.models_help),
    )
    name = options.__name__.removesuffix("Options")
    bases: Any = options, Analysis
    made = create_model(name, __base__=bases, __doc__=options.__doc__, **fields)
    stage = cast(type[Analysis], made)
    stage.takes = {**Analysis.takes, **dict.fromkeys(options.data_options, Product.DATA)}
    return stage


def _under_stage_ids(result: Result) -> Result:
    """Removes the suffix `#N` that a model gets when a stage lists it more than once."""

    def renamed(fields: dict[str, Any]) -> dict[str, Any]:
        named = (key for key in ("model", "reference") if isinstance(fields.get(key), str))
        return fields | {key: fields[key].partition("#")[0] for key in named}

    tables = {name: list(map(renamed, rows)) for name, rows in result.tables.items()}
    findings = [Finding(**renamed(dict(finding))) for finding in result.findings]
    measurements = [it.model_copy(update=renamed(dict(it))) for it in result.measurements]
    update = {"tables": tables, "findings": findings, "measurements": measurements}
    shown = [it.model_copy(update=renamed(dict(it))) for it in result.shown_samples]
    return result.model_copy(update=update | {"shown_samples": shown})


class UserAnalysis(Analysis):
    """A stage whose `kind` is the dotted path of the user's function, which checks the options."""

    model_config = ConfigDict(extra="allow")

    @field_validator("kind")
    @classmethod
    def _is_importable(cls, kind: str) -> str:
        plugins.require_module(kind)
        return kind

    def function_path(self) -> str:
        return self.kind

    def makes_passes(self) -> bool:
        return False  # the user's code is not imported until this stage runs

    def run(self, context: Context) -> Outcome:
        from pipeline.report.views.render import can_show

        result = super().run(context).result
        # A result with a built-in kind but other columns would break the page, so it is renamed.
        return Outcome(
            result if can_show(result) else result.model_copy(update={"kind": self.kind})
        )
