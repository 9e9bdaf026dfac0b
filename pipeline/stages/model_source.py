"""The stage that brings a model into a run."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    StrictBool,
    model_validator,
)

from pipeline.core import configs, plugins
from pipeline.core.configs.fields import ExistingFile, NameOrUserCode, UserCode
from pipeline.core.configs.name_maps import name_map
from pipeline.core.errors import InputError, did_you_mean, with_home
from pipeline.core.results import Result
from pipeline.models.archives import check_model_archive
from pipeline.models.runtime_names import (
    DEPLOYED_SUFFIXES,
    MODEL_SUFFIXES,
    RuntimeEntry,
    runtime_of,
)
from pipeline.stages.base import Context, Outcome, Product
from pipeline.stages.source import Source

_LOSSES = ("auto", "task", "cross_entropy", "mse", "distill")


def _known_loss(loss: str | dict[str, Any]) -> str | dict[str, Any]:
    if isinstance(loss, str) and "." not in loss and loss not in _LOSSES:
        raise InputError(
            f"unknown loss '{loss}'. {did_you_mean(loss, _LOSSES)} For a loss of your own, give "
            "its dotted path."
        )
    return loss


LossOption = Annotated[
    NameOrUserCode,
    AfterValidator(_known_loss),
    Field(
        description="`distill` matches the float model's outputs, by mean squared error. `task`, "
        "`cross_entropy` and `mse` use the labels. `auto` is `distill` in `qat` and `task` in "
        "`train`. Or your own `loss(output, target)`, where `target` is the labels or, without "
        "any, the float output"
    ),
]


def _as_path(module: Any) -> Any:
    """A Sequential's modules are numbered, and YAML reads such a path as a number."""
    if isinstance(module, float):
        raise InputError(f"put the module's path in quotes, as in \"cut='{module}'\"")
    return str(module) if type(module) is int else module


def gets_a_cache(stage_id: str | None, context: Context) -> bool:
    """Whether any stage must export the model of `stage_id` with a key-value cache."""
    options = (dict(it) for it in context.stages.values() if it.kind == "export_onnx")
    return any(it["model"] == stage_id and it["kv_cache"] is True for it in options)


def _is_made_into_another(context: Context) -> bool:
    makers = (it for it in context.stages.values() if it.gives & Product.MODEL)
    return any(dict(it).get("model") == context.stage_id for it in makers)


class Training(configs.Options):
    epochs: NonNegativeInt = Field(
        0, description="Passes over the data. With 0, the model is not trained"
    )
    lr: PositiveFloat = Field(0.001, description="Adam's learning rate, before cosine decay")
    loss: LossOption = "auto"


class LoadModel(Source):
    """Loads a model from a file, or builds it with a factory and loads `path` as its checkpoint.

    [Your model and data](models-and-data.md) has the usual commands.

    - **Checkpoints** load strictly. Wrappers such as `state_dict`, `model` and the prefix `module.`
      are removed. EMA weights, under `state_dict_ema`, `model_ema` or `ema`, are used if they cover
      the whole model, and a note says so. TorchScript is refused.
    - **Models by name.** A Hugging Face model is loaded in float32, as the class that its config
      names or that `model.factory.task` gives. Its repository's code runs only with
      `model.factory.trust_remote_code=true`. Other keys, as in `++model.factory.revision=v2`, go to
      `from_pretrained` or `timm.create_model`.
    - **Torch models** may come from `torch.ao.quantization` (eager, FX or dynamic), PT2E, torchao's
      `quantize_` or `.half()`. List the float source in the same analysis, so that fused layers
      keep their names. List a torch.ao QAT model before its converted form, or the training counts
      as error. Converted eager and FX models cannot be exported, and run only on the CPU. Analyse a
      `quantize_` model before you export it, since export hides its quantizers.
    - **ONNX files** need opset 11 or later. They may be QDQ (2 to 16 bits, float8 or float4),
      QOperator, dynamic or float16, or use `MatMulNBits`, `MatMulBnb4` or `GatherBlockQuantized`.
      Side files must lie beside the model. List the float ONNX file too, since quantizers erase
      layer names. A file with a key-value cache needs only `input_ids`.
    - **Limits of ONNX files.** Inputs and outputs must be numeric tensors, and not bfloat16, float8
      or 4-bit. Activations inside `If`, `Loop` and `Scan` are not measured. Weights that an
      exporter rearranges, as for an LSTM, are compared only between ONNX files, and those of
      `QAttention` are not compared. A QOperator kernel shows clipping only as values at the ends of
      its range.
    - **OpenVINO's `.xml`** needs its `.bin` and the `openvino` extra, and always runs on OpenVINO.
      It can be compared, but not quantized, tuned, ranked or placed. Models that keep a state
      between calls are refused.
    - **Pairing.** Layers pair by `names`, then by another ONNX file's node names, the exporter's
      module paths, their weights' names, and last by structure. Shapes are never used. A few
      entries in `names` are often enough, since structure pairs the layers between them. An
      unmatched layer's error counts toward the next paired layer.
    - **Layers that a tool merged or split** get one row that covers all their parts, such as a conv
      with its BatchNorm and ReLU, or a `MatMul` with its `Add`. Wrappers such as `QuantWrapper` and
      `DataParallel` are left out of names. A language model's fused query, key and value projection
      pairs with `q_proj`, `k_proj` and `v_proj`.
    - **A fixed batch size** in one model applies to every model of the analysis. A short last batch
      is filled with copies, which are not counted.
    - **A cut detector** is saved without its post-processing. The file takes preprocessed `images`,
      and gives raw outputs such as `head.cls_logits`. In Faster R-CNN, all of `roi_heads` stays
      float. To compare such a file, list its torch module first.
    """

    source_group: ClassVar = "model"

    factory: UserCode | None = Field(
        None, description="A function or class that returns the `nn.Module`"
    )
    path: ExistingFile | None = Field(
        None,
        description="The factory's checkpoint. With no factory, an `.onnx`, `.pt2`, `.xml` or "
        "`.pte` file",
    )
    train: Training | None = Field(None, description="How a `train` stage trains this model")
    trust_pickle: bool = Field(
        False,
        description="Allows a file that holds Python objects, such as a whole pickled model. "
        "Loading it **runs whatever code it names**",
    )
    names: Annotated[dict[str, str] | None, BeforeValidator(name_map)] = Field(
        None,
        description="Maps this model's node names, module paths or output names to the "
        "reference's. A module's path renames everything below it too. Give a mapping, a list of "
        "pairs, or a YAML or JSON file",
    )
    runtime: RuntimeEntry | None = Field(
        None,
        description="The [runtime](runtimes.md) that runs this file. Null: the entry of the "
        "`runtime` group",
    )
    cut: Annotated[StrictBool | str, BeforeValidator(_as_path)] = Field(
        "auto",
        description="The module after which the rest of `forward` stays in float Python. `auto` "
        "cuts a detector before its post-processing, and false cuts nothing",
    )
    note: str | None = Field(None, description="A line to show at the top of the report")

    @model_validator(mode="after")
    def _can_read_the_file(self) -> Self:
        is_whole_model = str(self.path).lower().endswith(MODEL_SUFFIXES)
        if self.path:
            check_model_archive(with_home(self.path))
        if self.path and self.factory is None and not (is_whole_model or self.trust_pickle):
            raise InputError(
                f"{self.path} is not an .onnx or .pt2 file. A checkpoint needs a `factory` too. "
                "A whole pickled model can run code when it is loaded: if you trust the file, set "
                "trust_pickle=true beside its path."
            )
        if self.factory is not None and is_whole_model:
            raise InputError(
                f"{self.path} is a whole model, not a checkpoint. Leave `factory` out, or use "
                "model=custom."
            )
        return self

    @classmethod
    def product(cls, options: Mapping[str, Any]) -> Product:
        is_deployed = str(options.get("path")).lower().endswith(DEPLOYED_SUFFIXES)
        return Product.DEPLOYED if is_deployed else Product.TORCH

    @staticmethod
    def _built(factory: Any, context: Context) -> Any:
        """Builds the model. If its key-value cache cannot be exported, fails before it loads."""
        from torch import nn

        if isinstance(named := plugins.function_of(factory), nn.Module):  # as `__main__.net` is
            return copy.deepcopy(named)
        is_from_hub = plugins.target_of(factory) == "pipeline.models.hub.huggingface"
        if not (is_from_hub and gets_a_cache(context.stage_id, context)):
            return plugins.build(factory)
        from pipeline.models.eager import EagerModel
        from pipeline.quantize.decoder_export import require_decoder

        return plugins.build(factory, vet=lambda it: require_decoder(EagerModel(it)))

    def run(self, context: Context) -> Outcome:
        from torch import nn

        from pipeline.cache.inputs import model_hashes
        from pipeline.models.checkpoints import with_weights
        from pipeline.models.loading import load_model

        inputs = self._inputs(context)
        source = self.path if self.factory is None else self._built(self.factory, context)
        if (
            self.factory is not None
            and not isinstance(source, nn.Module)
            and not hasattr(source, "module")
        ):
            name = plugins.target_of(self.factory)
            raise InputError(f"{name} must return an nn.Module, not a {type(source).__name__}")
        checkpoint = None if self.factory is None else self.path
        source, notes = with_weights(source, checkpoint, self.trust_pickle)
        model = load_model(
            source,
            trust_pickle=self.trust_pickle,
            names=self.names,
            runtime=self.runtime,
            cut=self.cut,
        )
        if model.form != "onnx" and gets_a_cache(context.stage_id, context):
            from pipeline.quantize.decoder_export import require_decoder

            require_decoder(model)
        if not (self.runtime or _is_made_into_another(context)):
            chosen = runtime_of(context.runtime)
            is_final = model.form == "graph" and model.provenance.precision != "fake_quantized"
            if chosen.lowers_graphs and is_final:
                model = load_model(model, runtime=chosen)
            elif chosen.lowers_graphs and model.form not in chosen.forms:
                notes.append(f"it runs on {model.runtime}, since {chosen.name} cannot take it")
        summary = {
            **model.describe(),
            "notes": [*filter(None, [self.note, model.provenance.cut]), *notes],
        }
        inputs |= model_hashes(model, self._file, self.factory)
        return Outcome(Result(kind=self.kind, summary=summary), model, inputs)
