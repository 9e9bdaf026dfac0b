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
    """A stage that makes a model.

    The model is cached, so it must depend only on the source model, the data and `ingredients`.
    """

    reads_all_samples: ClassVar[bool] = True  # false: only the first batch, and the others' shapes

    model: str = Field(description="The model to start from")
    save: bool = Field(
        True, description="Save the model in the stage's folder, for `load_model` to read"
    )

    def ingredients(self, context: Context) -> dict[str, Any]:
        """The options that affect the resulting model, and so belong in its cache key."""
        options = {name: value for name, value in self if name not in ("save", *self.takes)}
        return {n: v.to_mapping() if isinstance(v, Recipe) else v for n, v in options.items()}

    def passes_through(self, context: Context) -> bool:
        """Whether the stage has nothing to do, and returns its source model unchanged."""
        return False

    def why_not_cached(self, context: Context) -> str | None:
        return None

    def file_summary(
        self, model: Model, context: Context, saved: Path | None = None
    ) -> dict[str, Any]:
        """Saves the model if `save` is set, and returns the summary's entries about the file.

        If the model has been written already, `saved` is that file, in a folder with nothing else.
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
    """The model's config, for the cache key. It decides the task, but is in neither the graph nor
    the samples."""
    reading = context.values[stage.data].source.reading
    if not (reading and (config := reading.facts.config)):
        return {}
    return {"setup": [config.to_json_string(), reading.facts.embedding_config]}


class Train(Maker, Training):
    """Trains a float model, with Adam and cosine decay.

    The settings come from `train: {epochs: 10, lr: 0.003}` in the model's config entry, and options
    set here take precedence. The saved `model.pt` is a checkpoint for the same factory.
    """

    takes: ClassVar = {"model": Product.TORCH, "data": Product.DATA}
    gives: ClassVar = Product.TORCH

    data: str = Field(description="The samples to train on")
    task: TaskOption = "auto"
    optional: bool = Field(
        False, description="With no epochs, skip this stage and any data that only it reads"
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
        source = context.stages.get(self.model)
        entry = (source.train if isinstance(source, LoadModel) else None) or Training()
        own = self.model_dump(include=set(Training.model_fields), exclude_unset=True)
        return entry.model_dump() | own


class Fuse(Maker):
    """Exports a float model as a graph, with BatchNorm folded and activations grouped.

    - If export cannot keep an axis dynamic, as for an LSTM, pad the data. For a model with a fixed
      batch size, set `batch_size` to that size and `limit` to a multiple of it.
    - `fuse` and `calibrate` convert float16 and bfloat16 models to float32.
    """

    takes: ClassVar = {"model": Product.FLOAT, "data": Product.DATA}
    gives: ClassVar = Product.FLOAT
    reads_all_samples: ClassVar = False

    data: str = Field(description="Samples with the shapes that the graph must accept")

    def passes_through(self, context: Context) -> bool:
        """A language model stays a module for `tune`, which needs it to export the cache."""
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

    data: str = Field(description="The calibration samples")
    optional: bool = Field(
        False,
        description="Skip this stage, and the stages that need it, for a language model or "
        "blockwise weights",
    )

    def is_needless(self, context: Context) -> bool:
        from pipeline.shipping.source import is_language_model

        model = context.values[self.model]
        return self.optional and (self.recipe.has_blocks or is_language_model(model))

    def ingredients(self, context: Context) -> dict[str, Any]:
        """The target is left out, since its effect is already in the recipe. A fake-quantized graph
        depends only on which runtime it is planned for, not on that runtime's options."""
        runtime = dict(context.runtime)
        if self.gives is Product.FAKE_QUANTIZED:
            runtime = {"name": runtime_of(runtime).support.runtime}
        return (
            super().ingredients(context)
            | {"target": None, "optional": None, "runtime": runtime}
            | _setup(self, context)
        )


class Quantize(ByRecipe):
    """Quantizes a float torch or ONNX model for the run's runtime, and saves it with its recipe.

    - A torch model's inputs are named after the arguments of `forward`. Unnamed outputs are
      `output`, or `output.0`, `output.1` and so on.
    - An ONNX source needs opset 7 or later, and every input must come from the data. The result has
      opset 13 or later and float32 arithmetic, with the source's input and output types.
    - The graph is first simplified, for example by folding BatchNorm. A small part of the speed-up
      can come from that.
    - Saved models hold short hashes of the samples that they were fitted to, so that `data_overlap`
      can be raised. Anyone who has a sample can test whether it was used.
    - In an experiment with an ONNX source, `calibrate` runs as `quantize`, and `train`, `fuse`,
      `convert` and `export_onnx` are skipped.
    """

    takes: ClassVar = {"model": Product.FLOAT | Product.DEPLOYED, "data": Product.DATA}
    gives: ClassVar = Product.DEPLOYED

    max_size_mb: MaxSize = None

    def ingredients(self, context: Context) -> dict[str, Any]:
        """The target is included, since the stage's findings depend on its rules."""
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
    """Calibrates a float torch model on the data, and gives a fake-quantized graph.

    - `scaled_dot_product_attention` stays in float.
    - To save space, the `model.pt2` of `fuse`, `calibrate` and `qat` refers to large tensors in
      other stages' files, so it opens only inside its report. For a standalone copy, use
      `quantscope.load_model(path).save(folder)`.
    """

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
    """Fine-tunes a fake-quantized model, and keeps the result only if it is better. A float model
    is calibrated first.

    - Weights, biases, norms and quantizer scales are trained, with Adam and cosine decay.
    - Four states along the way are scored on the held-out samples. One replaces the calibrated
      model if every output's error is significantly lower, and neither the task's score nor the
      agreement falls. With a loss on labels, a clearly better score is enough.
    - A calibrated model keeps its quantizers, unless this stage sets `recipe`.
    - The summary has `kept`, `reason`, `kept_steps`, `loss_before`, `loss_after`, and each state's
      figures in `states`.
    """

    takes: ClassVar = {"model": Product.FLOAT | Product.FAKE_QUANTIZED} | dict.fromkeys(
        ("data", "holdout"), Product.DATA
    )
    gives: ClassVar = Product.FAKE_QUANTIZED

    data: str = Field(description="The samples to fine-tune on")
    holdout: str | None = Field(
        None,
        description="The samples that decide which state is kept. Do not use the evaluation "
        "data. Null: a fifth of `data`, from 16 to 512 samples",
    )
    keep: Literal["best", "last"] = Field(
        "best",
        description="`last` trains on all samples and keeps the final state, even if it is worse",
    )
    steps: NonNegativeInt = Field(80, description="Optimizer steps, of one batch each")
    lr: PositiveFloat | None = Field(
        None,
        description="Adam's learning rate for weights and biases. Null: a rate for each "
        "tensor, in proportion to its quantization step",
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
    """Converts a fake-quantized model, so that its weights are stored as integers.

    After QAT, `model.float_weights` is saved beside the converted or exported model. The model runs
    without it, but the analyses need it for each layer's own error.
    """

    takes: ClassVar = {"model": Product.FAKE_QUANTIZED}
    gives: ClassVar = Product.QUANTIZED

    def run(self, context: Context) -> Outcome:
        from pipeline.quantize.calibration import convert

        return self._made(convert(context.values[self.model]), context, {})


class ExportOnnx(Maker):
    """Exports a model in the runtime's format: ONNX, with QDQ nodes if it is quantized, or `.pte`.

    - The export is refused if it agrees with its source to less than 40 dB (20 dB in half
      precision), unless quantization noise or the model's randomness explains the difference.
    - Conditions on the input's shape become nodes named `guard`, which make onnxruntime refuse
      other shapes. Other runtimes may drop those nodes.
    - float16 is kept, and bfloat16 is converted to float32.
    - Language models are built by [mobius](https://github.com/onnxruntime/mobius), in float32. With
      LongRoPE, the file is valid only up to the model's original context length.
    """

    takes: ClassVar = {"model": Product.TORCH, "data": Product.DATA}
    gives: ClassVar = Product.DEPLOYED
    reads_all_samples: ClassVar = False

    data: str = Field(description="Samples with the shapes that the file must accept")
    opset: int | None = Field(
        None, ge=18, description="Null: 18, or 21 for 16-bit activations or 4-bit weights"
    )
    kv_cache: bool | Literal["auto"] = Field(
        "auto",
        description="Export a language model with its key-value cache, or refuse it. `auto` "
        "tries that for a float causal model if `opset` is null, and otherwise exports without a "
        "cache",
    )

    def ingredients(self, context: Context) -> dict[str, Any]:
        return super().ingredients(context) | {"runtime": self._runtime(context)}

    def _runtime(self, context: Context) -> dict[str, Any]:
        """The runtime's options. Empty for a float ONNX file, which is the same for every
        runtime."""
        is_float = context.values[self.model].provenance.precision == "float"
        is_shared = is_float and not runtime_of(context.runtime).lowers_graphs
        return {} if is_shared else dict(context.runtime)

    def why_not_cached(self, context: Context) -> str | None:
        return "it would take too much disk space" if self._tries_a_cache(context) else None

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
                f"the model was calibrated for {planned}. Calibrate it with runtime={wanted} to "
                "get that runtime's fastest kernels"
            ]
        if self._tries_a_cache(context) and not is_language_model(model):
            message = f"{context.stage_id} has no key-value cache, so it generates text slowly"
            advice = (
                "run.log says why the cache could not be exported. Set `kv_cache=true` to make "
                "this an error, or `kv_cache=false` to accept it."
            )
            findings = [
                *findings,
                Finding(code="no_kv_cache", severity="warning", message=message, advice=advice),
            ]
        return self._made(model, context, summary, findings)
