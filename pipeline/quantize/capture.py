"""Captures any torch model as a graph."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

import torch

from pipeline.core import progress
from pipeline.core.errors import InputError, describe
from pipeline.data.batch import Batch, Data
from pipeline.models.base import Model
from pipeline.models.binding import call_arguments
from pipeline.models.eager import EagerModel
from pipeline.models.eager.plain import as_batch_norms, with_plain_weights
from pipeline.models.export_check import SAME_KERNELS_DB, ExportCheck
from pipeline.models.graph.guards import noted_guards
from pipeline.models.graph.model import GraphModel
from pipeline.models.graph.nodes import mutates
from pipeline.models.graph.program import export, module_from_program, traced_again
from pipeline.models.nested import to_builtin
from pipeline.models.state import frozen, state_summary
from pipeline.quantize.guard_probes import guards_against_one, guards_that_matter

_CUT_HINT = (
    ", because its code branches on tensor values. If that code is post-processing, name the "
    "last module before it with model.cut=MODULE, and give the data's stages that `model`. torch "
    "says"
)
# Each model's last graph, and what it was traced from. Several stages of a run ask for the same.
_traced: weakref.WeakKeyDictionary[Model, tuple[Any, GraphModel]] = weakref.WeakKeyDictionary()


def to_graph(model: Model, data: Data) -> GraphModel:
    """The model as a CPU graph, with a dynamic batch size if possible. Callers must not edit it."""
    if isinstance(model, GraphModel):
        model = model.on("cpu")
        if model.provenance.precision == "float" and any(map(mutates, model.module.graph.nodes)):
            return GraphModel(module_from_program(traced_again(model.module)), model.provenance)
        return model
    if not isinstance(model, EagerModel):
        raise InputError("this needs a torch model, and was given an ONNX one")
    if model not in _traced or _traced[model][0] != (data, state_summary(model.module)):
        graph = _trace(model.on("cpu"), data)
        _traced[model] = (data, state_summary(model.module)), graph
    return _traced[model][1]


def _trace(model: EagerModel, data: Data) -> GraphModel:
    progress.announce("exporting")
    batch, root = data.first(), model.module
    if not _takes_two(model, batch):
        model.run(batch)  # if it cannot run at all, raise the model's own error
    elif len(batch) == 1:
        batch = batch.resized(2)  # export fixes any axis of length 1
    args, kwargs = model.bind(batch)
    # Bind the inputs' positions in place of the tensors, to see which argument each one becomes.
    positions = call_arguments(
        root.forward, Batch(tuple(torch.arange(len(batch.inputs))), batch.names)
    )
    tensors = zip([*args, *kwargs.values()], [*positions[0], *positions[1].values()], strict=True)
    axes = {t: [0, *data.varying_axes[int(position)]] if t.ndim else [] for t, position in tensors}
    # Export refuses dataclasses that it has not been told about.
    plain_outputs = root.register_forward_hook(lambda _, __, result: to_builtin(result))
    try:
        with plain_outputs, with_plain_weights(root), frozen(root), as_batch_norms(root):
            program = export(root, args, kwargs, axes)
    except Exception as error:
        hint = _CUT_HINT if "DataDependent" in type(error).__name__ else ""
        raise InputError(f"torch.export cannot trace the model{hint}: {describe(error)}") from error
    noted = noted_guards(program)
    graph = GraphModel(module_from_program(program, model.aliases()), model.provenance)
    for spec, wanted in zip(graph.inputs, axes.values(), strict=True):
        for axis in wanted[1:]:
            if spec.shape and spec.shape[axis] is not None:
                raise InputError(
                    f"axis {axis} of the input '{spec.name}' varies in the data, but torch.export "
                    "fixes its length in this model, as it does for an LSTM. Pad the data "
                    "to one length. For text, set data.max_length."
                )
    check = ExportCheck(graph, model, data, SAME_KERNELS_DB)
    graph = graph.with_guards(guards_that_matter(noted, check))
    against_one = guards_against_one(replace(check, export=graph))
    return graph.with_guards((*graph.provenance.guards, *against_one))


def _takes_two(model: Model, batch: Batch) -> bool:
    try:
        model.run(batch.resized(2))
    except (RuntimeError, ValueError, AssertionError):
        return False
    return True
