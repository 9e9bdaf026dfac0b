"""Writes a model that a stage has made, with all that its saved file leaves out."""

from __future__ import annotations

from pathlib import Path
from typing import IO, Any

import onnx
import torch
from torch import Tensor, nn

from pipeline.cache import graph_pickle
from pipeline.cache.files import NoFingerprintError
from pipeline.cache.values import Fingerprint
from pipeline.models.base import Model
from pipeline.models.eager import EagerModel
from pipeline.models.eager.parametrized import copy_of
from pipeline.models.graph.model import GraphModel
from pipeline.models.onnx.model import OnnxModel

_GIVEN, _TWIN_OF_GIVEN = "given", "twin of given"  # the key vouches for these
_PLAIN = (Tensor, bool, int, float, str, type(None))


def write_snapshot(made: Model, given: Model, path: Path) -> None:
    """`given` is the model that the stage started from."""
    with path.open("wb") as file:
        torch.save(_fields(made, given), file, pickle_module=graph_pickle, pickle_protocol=5)


def read_snapshot(file: IO[bytes], given: Model) -> Model:
    return _model(torch.load(file, weights_only=False), given)


def _fields(model: Model, given: Model) -> dict[str, Any]:
    if model is given:
        return {"form": _GIVEN}
    fields = {"form": model.form, "provenance": model.provenance, "names": model.name_map}
    if isinstance(model, EagerModel):
        return fields | {"learned": _learned(model, given)}
    # A fake-quantized graph derives its twin when it is asked.
    twin = model.qat_weights() if model.provenance.precision == "quantized" else None
    if twin is not None:
        is_inherited = twin is given.qat_weights()
        fields["twin"] = {"form": _TWIN_OF_GIVEN} if is_inherited else _fields(twin, given)
    if isinstance(model, OnnxModel):
        return fields | {"proto": model.proto.SerializeToString(), "sources": model.source_lines}
    assert isinstance(model, GraphModel)
    return fields | {"module": model.module}


def _model(fields: dict[str, Any], given: Model) -> Any:
    if fields["form"] in (_GIVEN, _TWIN_OF_GIVEN):
        return given if fields["form"] == _GIVEN else given.qat_weights()
    provenance, twin = fields["provenance"], fields.get("twin") and _model(fields["twin"], given)
    model: Model
    if fields["form"] == EagerModel.form:
        model = EagerModel(_taught(given, fields["learned"]), provenance)
    elif fields["form"] == OnnxModel.form:
        proto = onnx.ModelProto.FromString(fields["proto"])
        model = OnnxModel(proto, provenance, twin, fields["sources"])
    else:
        model = GraphModel(fields["module"], provenance, twin)
    model.name_map = fields["names"]
    return model


def _learned(trained: EagerModel, given: Model) -> list[dict[str, dict[str, Any]]]:
    """Each module's tensors and plain values. The user's code comes from the given model."""
    assert isinstance(given, EagerModel)
    untrained = given.module.modules()
    learned: list[dict[str, dict[str, Any]]] = [
        {
            "parameters": {n: p.data for n, p in module._parameters.items() if p is not None},
            "buffers": dict(module._buffers),
            "attributes": _changed(module, before),
        }
        for module, before in zip(trained.module.modules(), untrained, strict=False)
    ]
    try:
        is_whole = Fingerprint(_taught(given, learned)).exact == Fingerprint(trained.module).exact
    except (ValueError, KeyError):  # it has gained or lost a module or a parameter
        is_whole = False
    if not is_whole:
        raise NoFingerprintError("training changed more of the model than tensors and numbers")
    return learned


def _changed(module: nn.Module, before: nn.Module) -> dict[str, Any]:
    """A text that the factory set may be a secret, and the given model has it anyway."""
    own = {name: value for name, value in vars(module).items() if isinstance(value, _PLAIN)}
    old = {name: value for name, value in vars(before).items() if isinstance(value, str)}
    return {
        n: value for n, value in own.items() if not isinstance(value, str) or old.get(n) != value
    }


def _taught(given: Model, learned: list[dict[str, dict[str, Any]]]) -> nn.Module:
    on_cpu = given.on("cpu")
    assert isinstance(on_cpu, EagerModel)
    root = copy_of(on_cpu.module)
    for module, state in zip(root.modules(), learned, strict=True):
        for name, values in state["parameters"].items():
            module.get_parameter(name).data = values
        module._buffers.update(state["buffers"])
        vars(module).update(state["attributes"])
    return root
