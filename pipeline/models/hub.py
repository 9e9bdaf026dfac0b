"""Factories for timm and Hugging Face models, by name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from pipeline.core import plugins
from pipeline.core.errors import InputError
from pipeline.data.embeddings.config import embedding_config
from pipeline.data.pretrained import fetching, from_hub, hub_name, hub_options, timm_name

_PRETRAINING_HEADS = ("ForMaskedLM", "ForCausalLM", "ForPreTraining", "LMHeadModel")


def timm(name: str, pretrained: bool = True, **options: Any) -> nn.Module:
    """A timm model by name, in eval mode. `options` go to `timm.create_model`."""
    create_model = plugins.locate("timm.create_model")
    known = timm_name(name)
    with fetching(name, "the timm model"):
        return create_model(known, pretrained=pretrained, **options).eval()


def huggingface(
    name: str,
    task: str | None = None,
    trust_remote_code: bool = False,
    vet: Callable[[nn.Module], None] | None = None,
    **options: Any,
) -> nn.Module:
    """A float32 model from the Hugging Face hub or a folder. `options` go to `from_pretrained`.

    `task` names the transformers class to use instead of the one in the model's config. `vet` is
    called with the model on the meta device, before the weights are downloaded.
    """
    source = hub_name(name)
    where = hub_options(source, {**options, "trust_remote_code": trust_remote_code})
    with fetching(name, "the Hugging Face model"):
        config = from_hub("AutoConfig", source, where)
        model_class = plugins.locate(f"transformers.{task}") if task else _task_class(config)
        # An embedding model's config may still name the head that it was pretrained with.
        is_pretraining = not task and model_class.__name__.endswith(_PRETRAINING_HEADS)
        if is_pretraining and embedding_config(source, where):
            model_class = plugins.locate("transformers.AutoModel")
        if not hasattr(model_class, "from_pretrained"):
            raise InputError(f"task '{task}' is not a model class, such as AutoModel")
        if not {"dtype", "torch_dtype"} & set(options):  # the argument was renamed in 4.56
            options["dtype" if hasattr(config, "dtype") else "torch_dtype"] = torch.float32
        if model_class.__name__.startswith("Auto"):
            options["trust_remote_code"] = trust_remote_code
        if vet is not None:
            outline = _on_meta(model_class, config, options)
            is_float32 = "32" in str(options.get("dtype", options.get("torch_dtype")))
            vet(outline.float() if is_float32 else outline.half())
        model = model_class.from_pretrained(source, **options)
    model.hub_options = where  # for its tokenizer or image processor
    # A KV cache in the outputs is not a tensor, so torch.export would refuse it.
    for part in model.modules():
        if getattr(getattr(part, "config", None), "use_cache", False):
            part.config.use_cache = False
    return model.eval()


def without_weights(module: nn.Module) -> nn.Module:
    """A copy whose parameters are on the meta device."""
    empty = {id(it): nn.Parameter(it.to("meta"), False) for it in module.parameters()}
    return copy.deepcopy(module, empty)


def _on_meta(model_class: Any, config: Any, options: Mapping[str, Any]) -> nn.Module:
    config.update({key: it for key, it in options.items() if hasattr(config, key)})
    with torch.device("meta"):
        if model_class.__name__.startswith("Auto"):
            return model_class.from_config(config, trust_remote_code=options["trust_remote_code"])
        return model_class(config)


def _task_class(config: Any) -> Any:
    import transformers

    if getattr(config, "auto_map", None):  # a model that brings its own code
        own = [auto for auto, path in config.auto_map.items() if _is_architecture(path, config)]
        if own and hasattr(transformers, own[0]):
            return getattr(transformers, own[0])
    if config.model_type == "timm_wrapper" and config.num_labels:  # it names no architecture
        return transformers.AutoModelForImageClassification
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    return next(filter(None, named), transformers.AutoModel)


def _is_architecture(path: Any, config: Any) -> bool:
    return str(path).rpartition(".")[2] in (config.architectures or ())
