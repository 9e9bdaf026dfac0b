"""The stages that make one model from another."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from pipeline.core import progress
from pipeline.core.results import Finding, Result
from pipeline.models.runtime_names import runtime_of
from pipeline.quantize.recipe import Recipe
from pipeline.shipping.findings import calibration_findings, random_input_findings
from pipeline.shipping.options import MaxSize, RecipeOptions
from pipeline.stages.base import Context, Outcome, Product, Stage
from pipeline.stages.model_source import LoadModel, LossOption, Training
from pipeline.tasks.options import TaskOption

if TYPE_CHECKING:
    from pipeline.models.base import Model


class Maker(Stage):
    """What it makes is cached, so it must follow from its model, its data and `ingredients`."""

    reads_all_samples: ClassVar[bool] = True  # else the first batch, and the shapes of the others

    model: str = Field(description="The model to start from")
    save: bool = Field(
        True, description="Save the model in the stage's folder, for `load_model` to read"
    )

    def ingredients(self, context: Context) -> dict[str, Any]:
        """The options that decide what it makes."""
        options = {name: value for name, value in self if name not in ("save", *self.takes)}
        return {n: v.to_mapping() if isinstance(v, Recipe) else v for n, v in options.items()}

    def passes_through(self, context: Context) -> bool:
        """Whether it has nothing to make, and hands on the model that it is given."""
        return False

    def why_not_cached(self, context: Context) -> str | None:
        return None

    def file_summary(
        self, model: Model, context: Context, saved: Path | None = None
    ) -> dict[str, Any]:
        """Saves the model if it is to, and returns what the summary says of its file.

        `saved` is its file in a folder of its own, where it has been written already.
        """
        if not self.save:
            return {"file": None, "file_bytes": model.file_bytes()}
        progress.announce("saving")
        context.folder.mkdir(parents=True, exist_ok=True)
        if saved:
            shutil.copytree(saved.parent, context.folder, dirs_exist_ok=True)
        file = context.folder / saved.name if saved else model.save(context.folder)
        parts = [file, *file.parent.glob(f"{file.name}.data*")]
        return {"file": file.name, "file_bytes": sum(it.stat().st_size for it in parts)}

    def _made(
        self,
        model: Model,
        context: Context,
        summary: dict[str, Any],
        findings: Sequence[Finding] = (),
    ) -> Outcome:
        summary = {**model.describe(), **summary, **self.file_summary(model, context)}
        return Outcome(Result(kind=self.kind, summary=summary, findings=list(findings)), model)


def _setup(stage: Train | ByRecipe, context: Context) -> dict[str, Any]:
    """The task follows the model's config too, which is no part of its graph or of the samples."""
    reading = context.values[stage.data].source.reading
    if not (reading and (config := reading.facts.config)):
        return {}
    return {"setup": [config.to_json_string(), reading.facts.embedding_config]}


class Train(Maker, Training):
    """Trains a float model as its entry's `train` asks. Options set here take precedence."""

    takes: ClassVar = {"model": Product.TORCH, "data": Product.DATA}
    gives: ClassVar = Product.TORCH

    data: str = Field(description="The samples to train on")
    task: TaskOption = "auto"
    optional: bool = Field(
        False, description="With no epochs, leave it out, and the data that only it reads"
    )

    def ingredients(self, context: Context) -> dict[str, Any]:
        return super().ingredients(context) | self._training(context) | _setup(self, context)

    def passes_through(self, context: Context) -> bool:
        return not self._training(context)["epochs"]

    def run(self, context: Context) -> Outcome:
        from pipeline.quantize.training import train

        model = context.values[self.model]
        if self.passes_through(context):
            summary = {**model.describe(), "trained": False}
            return Outcome(Result(kind=self.kind, summary=summary), model)
        data = context.values[self.data]
        trained, summary = train(model, data, task=self.task, **self._training(context))
        return self._made(trained, context, {"trained": True, **summary})

    def _training(self, context: Context) -> dict[str, Any]:
        source = context.stages[self.model]
        entry = (source.train if isinstance(source, LoadModel) else None) or Training()
        own = self.model_dump(include=set(Training.model_fields), exclude_unset=True)
        return entry.model_dump() | own


class Fuse(Maker):
    """The float model as a graph, with BatchNorm folded and activations grouped."""

    takes: ClassVar = {"model": Product.FLOAT, "data": Product.DATA}
    gives: ClassVar = Product.FLOAT
    reads_all_samples: ClassVar = False

    data: str = Field(description="The samples whose shapes the graph must take")

    def passes_through(self, context: Context) -> bool:
        """`tune` exports a language model's cache from its modules, which a graph has lost."""
        from pipeline.shipping.source import is_language_model

        tuned = (getattr(it, "model", None) for it in context.stages.values() if it.kind == "tune")
        return context.stage_id in tuned and is_language_model(context.values[self.model])

    def run(self, context: Context) -> Outcome:
        from pipeline.quantize.fusion import fuse

        if self.passes_through(context):
            model = context.values[self.model]
            return Outcome(Result(kind=self.kind, summary=model.describe()), model)
        data = context.values[self.data]
        fused = fuse(context.values[self.model], data)
        groups = sum(
            len(step.members) > 1 for step in fused.layer_graph(data.first()).steps.values()
        )
        return self._made(fused, context, {"groups": groups})


class ByRecipe(RecipeOptions, Maker):
    group_options: ClassVar = ("recipe", "target")

    data: str = Field(description="The samples that set the ranges")
    optional: bool = Field(
        False,
        description="For a language model or weights in blocks, leave it out, with the stages "
        "that need it",
    )

    def is_needless(self, context: Context) -> bool:
        from pipeline.shipping.source import is_language_model

        model = context.values[self.model]
        return self.optional and (self.recipe.has_blocks or is_language_model(model))

    def ingredients(self, context: Context) -> dict[str, Any]:
        """What the target changes is in the recipe. Of the runtime, a graph needs only the plan."""
        runtime = dict(context.runtime)
        if self.gives is Product.FAKE_QUANTIZED:
            runtime = {"name": runtime_of(runtime).support.runtime}
        return (
            super().ingredients(context)
            | {"target": None, "optional": None, "runtime": runtime}
            | _setup(self, context)
        )


class Quantize(ByRecipe):
    """A float torch or ONNX model, quantized for the run's runtime, and saved with its recipe."""

    takes: ClassVar = {"model": Product.FLOAT | Product.DEPLOYED, "data": Product.DATA}
    gives: ClassVar = Product.DEPLOYED

    max_size_mb: MaxSize = None

    def ingredients(self, context: Context) -> dict[str, Any]:
        """Its findings follow the target's rules."""
        target = self.target.model_dump() if self.target and not self.target.example else None
        return super().ingredients(context) | {"target": target}

    def file_summary(
        self, model: Model, context: Context, saved: Path | None = None
    ) -> dict[str, Any]:
        from pipeline.shipping.files import write_beside

        summary, data = super().file_summary(model, context, saved), context.values[self.data]
        recipe = Recipe.model_validate(model.provenance.recipe)  # with the layers that got 8 bits
        return summary | write_beside(model, recipe, data, context.folder) if self.save else summary

    def run(self, context: Context) -> Outcome:
        from pipeline.shipping.quantize import quantize

        made = quantize(
            context.values[self.model],
            context.values[self.data],
            recipe=self.recipe,
            target=self.target,
            task=self.task,
            max_size_mb=self.max_size_mb,
            runtime=context.runtime,
            name=context.stage_id,
        )
        outcome = self._made(made.model, context, made.summary, made.findings)
        outcome.result.tables = made.tables
        return outcome


class Calibrate(ByRecipe):
    """A fake-quantized model, with ranges observed on the data."""

    takes: ClassVar = {"model": Product.FLOAT, "data": Product.DATA}
    gives: ClassVar = Product.FAKE_QUANTIZED

    def run(self, context: Context) -> Outcome:
        from pipeline.data.splits import fixed_share
        from pipeline.quantize.calibration import calibrate

        data = context.values[self.data]
        model = calibrate(
            context.values[self.model], data, self.recipe, self.task, runtime_of(context.runtime)
        )
        samples = fixed_share(data, self.recipe.calibration_share)
        summary = {"samples": samples.samples, "recipe": model.provenance.recipe}
        return self._made(model, context, summary, calibration_findings(context.stage_id, samples))


class Qat(ByRecipe):
    """Fine-tunes a fake-quantized model, where that helps. A float one is calibrated first."""

    takes: ClassVar = {"model": Product.FLOAT | Product.FAKE_QUANTIZED} | dict.fromkeys(
        ("data", "holdout"), Product.DATA
    )
    gives: ClassVar = Product.FAKE_QUANTIZED

    data: str = Field(description="The samples to fine-tune on")
    holdout: str | None = Field(
        None, description="The samples that choose the state to keep. Null: cut from `data`"
    )
    keep: Literal["best", "last"] = Field(
        "best", description="`last` holds no samples out, and may hand on a worse model"
    )
    steps: NonNegativeInt = Field(80, description="Optimizer steps, of one batch each")
    lr: PositiveFloat | None = Field(
        None, description="Adam's rate for weights and biases. Null: a share of each one's step"
    )
    loss: LossOption = "auto"

    def ingredients(self, context: Context) -> dict[str, Any]:
        own = {"own_recipe": "recipe" in context.written_options}
        return super().ingredients(context) | own

    def run(self, context: Context) -> Outcome:
        from pipeline.quantize.qat import calibrated_start
        from pipeline.tuning.best_state import held_out, kept_state

        model, data, holdout = context.values[self.model], context.values[self.data], None
        if self.steps and self.keep == "best":
            data, holdout = held_out(data, context.values.get(self.holdout or ""), model)
        is_own = "recipe" in context.written_options
        start = calibrated_start(
            model, data, self.recipe, is_own, self.task, runtime_of(context.runtime)
        )
        options = {name: getattr(self, name) for name in ("keep", "steps", "lr", "loss", "task")}
        model, summary, findings = kept_state(context.stage_id, start, data, holdout, **options)
        findings += random_input_findings(context.stage_id, data)
        return self._made(model, context, {**summary, "recipe": model.provenance.recipe}, findings)


class Convert(Maker):
    """The quantized model, with its weights stored as integers."""

    takes: ClassVar = {"model": Product.FAKE_QUANTIZED}
    gives: ClassVar = Product.QUANTIZED

    def run(self, context: Context) -> Outcome:
        from pipeline.quantize.calibration import convert

        return self._made(convert(context.values[self.model]), context, {})


class ExportOnnx(Maker):
    """The model in the runtime's format: ONNX, with QDQ when it is quantized, or a `.pte`."""

    takes: ClassVar = {"model": Product.TORCH, "data": Product.DATA}
    gives: ClassVar = Product.DEPLOYED
    reads_all_samples: ClassVar = False

    data: str = Field(description="The samples whose shapes the file must take")
    opset: int | None = Field(
        None, ge=18, description="Null: 18, or 21 for 16-bit activations or 4-bit weights"
    )
    kv_cache: bool | Literal["auto"] = Field(
        "auto",
        description="Export a language model with its key-value cache, at the opset that its "
        "exporter picks. `auto`: a float causal model of transformers, where it can and `opset` "
        "is null",
    )

    def ingredients(self, context: Context) -> dict[str, Any]:
        return super().ingredients(context) | {"runtime": self._runtime(context)}

    def _runtime(self, context: Context) -> dict[str, Any]:
        """Empty for a float ONNX file, which is the same for every runtime."""
        is_float = context.values[self.model].provenance.precision == "float"
        is_shared = is_float and not runtime_of(context.runtime).lowers_graphs
        return {} if is_shared else dict(context.runtime)

    def why_not_cached(self, context: Context) -> str | None:
        return "it is quick to export again" if self._tries_a_cache(context) else None

    def _tries_a_cache(self, context: Context) -> bool:
        from pipeline.quantize.decoder_export import is_decoder

        return bool(self.kv_cache) and self.opset is None and is_decoder(context.values[self.model])

    def run(self, context: Context) -> Outcome:
        from pipeline.analysis.kernels.fallback import kernel_summary
        from pipeline.shipping.source import deployed, is_language_model

        source, data = context.values[self.model], context.values[self.data]
        runtime = self._runtime(context) or None
        model = deployed(source, data, runtime, opset=self.opset, kv_cache=self.kv_cache)
        summary, findings = kernel_summary(context.stage_id, model)
        planned, wanted = source.support.runtime, model.support.runtime
        if model.provenance.recipe and planned != wanted:
            summary["notes"] = [
                f"it was calibrated for {planned}. Calibrate it with runtime={wanted} to get that "
                "runtime's fastest kernels"
            ]
        if self._tries_a_cache(context) and not is_language_model(model):
            message = f"{context.stage_id} has no key-value cache, so it generates text slowly"
            advice = "The log says why. kv_cache=true refuses such a model, and false accepts it."
            findings = [
                *findings,
                Finding(code="no_kv_cache", severity="warning", message=message, advice=advice),
            ]
        return self._made(model, context, summary, findings)
