"""What a model, or the `preprocess` option, says about the input that it wants."""

from __future__ import annotations

import copy
import importlib.util
import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, InputSpec
from pipeline.data.embeddings.config import EmbeddingConfig, embedding_config
from pipeline.data.pretrained import (
    fetching,
    from_hub,
    hub_name,
    is_timm_name,
    naming_absent_timm,
    timm_name,
)


@dataclass(frozen=True)
class ModelFacts:
    """What is known about a model's inputs and classes. A field is empty if nothing is known."""

    hub_name: str | None = None  # where a tokenizer or an image processor can be found
    hub_options: Mapping[str, Any] = field(default_factory=dict)  # its revision and the like
    config: Any = None  # the transformers config
    timm_config: Mapping[str, Any] | None = None
    own_preprocess: Any = None  # a callable, or a mapping of size, mean and std
    input_names: Sequence[str] | None = None  # every input that the model takes
    specs: Sequence[InputSpec] = ()  # of an exported model
    main_input: str | None = None
    is_transformers: bool = False  # an eager model of that library, with no user's code around it
    decoder_start: int | None = None  # the token that an encoder-decoder must be given
    class_count: int | None = None
    examples: Sequence[InputSpec] = ()  # from Lightning's `example_input_array`
    model: Any = None

    @cached_property
    def lacks_pad_token(self) -> bool:
        """Whether this is a classifier without a pad token. It then reads the last position."""
        parts = self.module.modules() if self.module is not None else ()
        named = [(type(part).__name__, getattr(part, "config", None)) for part in parts]
        named = named or [(n, self.config) for n in getattr(self.config, "architectures", ()) or ()]
        pads = (
            getattr(config, "pad_token_id", 0)
            for name, config in named
            if name.endswith("ForSequenceClassification")
        )
        return any(pad is None or pad < 0 for pad in pads)

    @cached_property
    def embedding_config(self) -> EmbeddingConfig | None:
        """The sentence-transformers config, which lies beside the tokenizer."""
        return embedding_config(self.hub_name, self.hub_options)

    @cached_property
    def first_position(self) -> int:
        """The position id of a text's first token.

        RoBERTa and its kin start after the pad token's id.
        """
        rows, module = getattr(self.config, "max_position_embeddings", None), self.module
        if rows and module is None:
            with torch.device("meta"), suppress(ValueError):  # it may need code of its own
                from_config = plugins.locate("transformers.AutoModel").from_config
                module = from_config(self.config, trust_remote_code=False)
        for name, part in module.named_modules() if module is not None else ():
            pad = getattr(part, "padding_idx", None)
            if name.endswith("position_embeddings") and pad is not None:
                return int(pad) + 1
        return 0

    @property
    def is_causal(self) -> bool:
        """Whether it is a causal language model, judged by its key-value cache or class name."""
        if getattr(self.model, "cache_names", None):
            return True
        named = getattr(self.config, "architectures", None) or ()
        named = named if self.module is None else [type(_unwrapped(self.module)).__name__]
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in named)

    @property
    def most_tokens(self) -> int | None:
        rows = getattr(self.config, "max_position_embeddings", None)
        return rows - self.first_position if rows and rows > 0 else None

    @property
    def module(self) -> nn.Module | None:
        """The model's `nn.Module`, if it is an eager model."""
        module = self.model
        module = module if isinstance(module, nn.Module) else getattr(module, "module", None)
        return module if isinstance(module, nn.Module) and not self.specs else None

    def count_classes(self, batch: Batch) -> int | None:
        """Counts the classes by running one sample. It is 0 if the output is not class scores."""
        try:
            if isinstance(self.model, nn.Module):
                output = _run_copy(self.model, batch)
            else:
                fixed = next((spec.shape[0] for spec in self.specs if spec.shape), None)
                batch = batch.resized(fixed or 1)
                output = self.model.run(batch)
            while not isinstance(output, Tensor):
                output = next(iter(output.values() if isinstance(output, Mapping) else output))
        except Exception:  # a later stage reports why the model does not run
            return self.class_count or len(getattr(self.config, "id2label", ())) or None
        scores = (output[0] if len(batch) > 1 else output).squeeze()
        return max(2, scores.numel()) if scores.ndim < 2 else 0  # one logit tells two classes apart


@dataclass(frozen=True)
class NamedModel:
    """A model, or None, with a place to look for its preprocessing if the model names none."""

    model: Any
    name: str
    hub_options: Mapping[str, Any]


def facts_of(model: Any, preprocess: Any) -> ModelFacts:
    """The facts of a model.

    `preprocess` overrides how input is prepared, but not the input names or the classes.
    """
    named = model if isinstance(model, NamedModel) else None
    model = named.model if named else model
    facts = ModelFacts() if model is None else replace(_of_model(model), model=model)
    if named:
        facts = replace(facts, hub_options=named.hub_options or facts.hub_options)
    if named and preprocess is None and facts.hub_name is None and facts.timm_config is None:
        facts, preprocess = replace(facts, hub_name=named.name), named.name
    if preprocess is None:
        return facts
    if isinstance(preprocess, os.PathLike):
        preprocess = os.fspath(preprocess)
    with naming_absent_timm(preprocess):
        return _with_preprocess(facts, preprocess)


def _with_preprocess(facts: ModelFacts, preprocess: Any) -> ModelFacts:
    if not isinstance(preprocess, str) or _is_dotted_path(preprocess):
        return replace(facts, own_preprocess=_own(preprocess))
    if is_timm_name(preprocess) and not Path(preprocess).is_dir():
        config = _timm_config(preprocess)
        count = facts.class_count if facts.model is not None else config.get("num_classes")
        return replace(facts, hub_name=None, timm_config=config, class_count=count)
    name = hub_name(preprocess)
    # `trust_remote_code` and the revision apply only to the repository that they were given for.
    options = facts.hub_options if facts.hub_name in (name, preprocess) else {}
    config = facts.config or _hub_config(name, options)
    return replace(facts, hub_name=name, hub_options=options, timm_config=None, config=config)


def _of_model(model: Any) -> ModelFacts:
    if isinstance(model, nn.Module):
        return _of_module(model)
    if getattr(model, "inputs", None) is not None:
        return ModelFacts(input_names=[spec.name for spec in model.inputs], specs=model.inputs)
    if isinstance(getattr(model, "module", None), nn.Module):
        return _of_module(model.module)
    raise InputError(
        f"`model` must be an nn.Module or what load_model returns, not a {type(model).__name__}. "
        "The name of a timm or Hugging Face model goes in `preprocess`."
    )


def _of_module(root: nn.Module) -> ModelFacts:
    module: Any = _unwrapped(root)
    parameters = inspect.signature(root.forward).parameters.values()
    is_open = any(item.kind in (item.VAR_KEYWORD, item.VAR_POSITIONAL) for item in parameters)
    if hasattr(module, "name_or_path") and hasattr(module, "config"):
        if is_open:  # transformers names every input, and ignores other keywords
            parameters = inspect.signature(module.forward).parameters.values()
        return ModelFacts(
            hub_name=module.name_or_path or None,
            hub_options=getattr(module, "hub_options", {}),
            config=module.config,
            is_transformers=is_open or module is root,
            input_names=[item.name for item in parameters],
            main_input=module.main_input_name,
            decoder_start=_decoder_start(module),
        )
    names = None if is_open else [item.name for item in parameters]
    if getattr(module, "pretrained_cfg", None):
        return ModelFacts(
            timm_config=_as_built(module),
            input_names=names,
            class_count=getattr(module, "num_classes", None),
        )
    return ModelFacts(input_names=names, examples=_examples(root))


def _examples(module: nn.Module) -> list[InputSpec]:
    given = getattr(module, "example_input_array", None)
    listed = given if isinstance(given, tuple | list) else [given]
    named = given.items() if isinstance(given, Mapping) else [("", item) for item in listed]
    return [
        InputSpec(name, tensor.dtype, (None, *tensor.shape[1:]))
        for name, tensor in named
        if isinstance(tensor, Tensor)
    ]


def _run_copy(module: nn.Module, batch: Batch) -> Any:
    """Runs a copy, since a run can change a BatchNorm's statistics or an observer's range."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return copy.deepcopy(module).to("cpu", torch.float32).eval()(batch.inputs[0])


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside wrappers that hold nothing else, such as DataParallel and torch.compile."""
    while not (hasattr(module, "name_or_path") or hasattr(module, "pretrained_cfg")):
        children = [child for name, child in module.named_children() if "quant" not in name]
        stored = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if len(children) != 1 or stored:
            break
        module = children[0]
    return module


def _as_built(module: Any) -> dict[str, Any]:
    """timm's pretrained config, corrected for any change of `in_chans` or `img_size`."""
    config = dict(module.pretrained_cfg)
    channels, *size = config.get("input_size", (3, 224, 224))
    size = getattr(getattr(module, "patch_embed", None), "img_size", None) or size
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    if first is not None and first.in_channels == 1 and channels != 1:
        channels = 1
        config |= {key: (sum(config[key]) / len(config[key]),) for key in ("mean", "std")}
    return config | {"input_size": (channels, *size)}


def _decoder_start(module: Any) -> int | None:
    if not (getattr(module.config, "is_encoder_decoder", False) and module.can_generate()):
        return None
    owners = (module.config, module.generation_config, getattr(module.config, "decoder", None))
    starts = (getattr(owner, "decoder_start_token_id", None) for owner in owners)
    return next((start for start in starts if start is not None), None)


def _is_dotted_path(text: str) -> bool:
    """Whether the text is a dotted path, and not a timm name such as `resnet18.a1_in1k`."""
    parts = text.split(".")
    if len(parts) < 2 or not all(map(str.isidentifier, parts)) or Path(text).is_dir():
        return False
    return importlib.util.find_spec(parts[0]) is not None or not is_timm_name(text)


def _own(preprocess: Any) -> Any:
    if isinstance(preprocess, Mapping) and "_target_" not in preprocess:
        return preprocess
    if not isinstance(preprocess, str | Mapping) and not callable(preprocess):
        raise InputError(
            "`preprocess` is a model's name, a function, its dotted path, or a mapping of size, "
            f"mean and std, not {preprocess!r}"
        )
    function = plugins.function_of(preprocess)
    makes_one = isinstance(preprocess, Mapping) or isinstance(function, type)
    if makes_one or (inspect.isfunction(function) and not inspect.signature(function).parameters):
        function = plugins.build(preprocess)
    if not callable(function):
        raise InputError(
            f"`preprocess` must give a transform or a tokenizer, not a {type(function).__name__}"
        )
    return function


def _timm_config(name: str) -> dict[str, Any]:
    create_model = plugins.locate("timm.create_model")
    known = timm_name(name)
    with fetching(name, "the timm config of"):
        if ":" in known:
            return dict(create_model(known, pretrained=False).pretrained_cfg)
        return dict(plugins.locate("timm.get_pretrained_cfg")(known).to_dict())


def _hub_config(name: str, options: Mapping[str, Any]) -> Any:
    try:
        return from_hub("AutoConfig", name, options)
    # A folder may hold only a tokenizer, and loading that reports errors.
    except (OSError, ValueError):
        return None
