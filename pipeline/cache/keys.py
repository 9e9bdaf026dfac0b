"""The part of a stage's cache key that describes the model that the stage starts from."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from pipeline.cache.digests import sha256, source_files
from pipeline.cache.files import NoFingerprintError, file_sha256
from pipeline.cache.user_code import named_files
from pipeline.core.errors import InputError, describe
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.cut.pairing import cut_of
from pipeline.models.eager.plain import copy_of
from pipeline.models.nested import flatten
from pipeline.quantize.capture import to_graph
from pipeline.quantize.losses import Loss, choose_loss


def content_sha256(model: Model) -> str:
    return sha256([model.content(), model.provenance, model.name_map])


def user_code_sha256(model: Model, data: Data | None, options: Mapping[str, Any]) -> str:
    """Hashes the graph that the user's code exports to, and its source files.

    The graph holds every constant that the code uses, whichever file or variable it came from.
    """
    if options.get("recipe", {}).get("algorithms"):
        raise NoFingerprintError("its recipe has an algorithm of yours, which cannot be hashed")
    cut = cut_of(data) if data is not None else None
    if cut and "loss" in options:
        raise NoFingerprintError("its loss follows post-processing, which cannot be hashed")
    own = [it for it in map(options.get, ("loss", "task")) if _is_code(it)]
    if "recipe" in options and _is_code(options["task"]):
        raise NoFingerprintError("its task is code of yours, which cannot be hashed")
    runtime = options.get("runtime", {}).get("name")  # it counts an export's integer kernels
    files = source_files(model.content()) | named_files([*own, runtime])
    graphs = []
    if data is not None and model.keeps_modules and options["kind"] != "train":
        try:
            graphs.append(content_sha256(to_graph(model, data)))
        except InputError as error:  # the stage itself fails with it
            raise NoFingerprintError("the model cannot be exported") from error
    if data is not None and (own or options["kind"] == "train"):
        graphs.append(_training_step(model, data, options if own else None))
    if data is not None and cut and "recipe" in options:
        # Post-processing weighs the outputs in calibration. No graph shows it, but its results do.
        files |= source_files(cut.whole.content())
        graphs.append(content_sha256(cut.whole))
        graphs += [sha256(cut.finished(model.run(it), it)) for it in data.tracked("hashing boxes")]
    return sha256([graphs, sorted(map(file_sha256, files))])


def _is_code(option: Any) -> bool:
    return "_target_" in option if isinstance(option, Mapping) else "." in str(option)


class _Step(nn.Module):
    def __init__(self, module: nn.Module, loss: Loss | None, batch: Batch) -> None:
        super().__init__()
        self.module, self.loss, self.batch = module, loss, batch
        self.own_backward = _OwnBackward()

    def forward(self, args: Any, kwargs: Any, labels: Tensor | None) -> list[Tensor]:
        with self.own_backward:
            output = self.module(*args, **kwargs)
            if self.loss is not None:
                output = self.loss(output, replace(self.batch, labels=labels))
            return [it.clone() for it in flatten(output).values()]  # so the mode sees these too


class _OwnBackward(TorchFunctionMode):
    """Notices code of the user's in the backward pass, which no exported graph shows."""

    is_found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (it for it in pytree.tree_leaves((args, kwargs)) if isinstance(it, Tensor))
        self.is_found |= func is Tensor.register_hook or any(
            isinstance(it.grad_fn, BackwardCFunction) for it in tensors
        )
        return func(*args, **(kwargs or {}))


def _training_step(model: Any, data: Data, options: Mapping[str, Any] | None) -> str:
    """Hashes the model's graph in training mode, with the user's loss if `options` are given."""
    batch = data.first()
    module = copy_of(model.module).train() if model.keeps_modules else copy.deepcopy(model.module)
    if any(data.varying_axes):
        raise NoFingerprintError("its samples have several shapes, and one graph shows only one")
    args, kwargs = model.bind(batch)
    try:
        loss = None
        if options:
            with torch.no_grad():
                teacher = pytree.tree_map_only(Tensor, torch.ones_like, module(*args, **kwargs))
            _, loss = choose_loss(
                options["loss"], model, data, lambda _: teacher, options.get("task", "auto")
            )
        step = _Step(module, loss, batch)
        with torch.enable_grad():
            program = torch.export.export(step, (args, kwargs, batch.labels), strict=False)
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise NoFingerprintError(f"its training step cannot be exported: {cause}") from error
    hooked = (*model.module.modules(), *model.module.parameters())
    if step.own_backward.is_found or any(it._backward_hooks for it in hooked):
        raise NoFingerprintError("it has a backward pass of its own, which no exported graph shows")
    return sha256(program.graph_module) + sha256(program.constants)
