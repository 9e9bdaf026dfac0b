"""The `.xml` form. OpenVINO runs the file itself, and an ONNX description of it gives the
layers."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.models.base import Provenance
from pipeline.models.onnx.files import OnnxFile
from pipeline.models.onnx.layer_graph import TapPoint
from pipeline.models.onnx.model import OnnxModel
from pipeline.models.onnx.notes import PROVENANCE_KEY
from pipeline.models.runtime_names import built_in
from pipeline.runtimes.openvino import library
from pipeline.runtimes.openvino.xml_view import Port, described
from pipeline.runtimes.taps import FORCED, TAPPED, Tapper


@dataclass(frozen=True)
class XmlFile(OnnxFile):
    """`proto` is the description. Its inputs and outputs say which part of the model runs."""

    xml: bytes = field(default=b"", repr=False)
    weights: bytes = field(default=b"", repr=False)
    read_from: tuple[Path, ...] = ()
    ports: Mapping[str, Port] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, path: Path) -> XmlFile:
        xml, side_file = path.read_bytes(), path.absolute().with_suffix(".bin")
        weights = side_file.read_bytes() if side_file.is_file() else b""
        needed = _weight_bytes(path, xml)
        if needed and not side_file.is_file():
            raise InputError(f"{path} keeps its weights in {side_file}, which is missing")
        if len(weights) < needed:
            raise InputError(
                f"{side_file} has {len(weights):,} bytes, but {path.name} needs {needed:,}. It is "
                "truncated, or belongs to another model."
            )
        model = _parsed(xml, weights, path.name)
        if model.get_variables():
            raise InputError(
                f"{path} keeps state from one call to the next, so a batch's result would depend "
                "on earlier batches. Convert the model without state."
            )
        view, ports = described(model)
        own: dict[str, Any] = {"xml": xml, "weights": weights, "ports": ports}
        own |= {"read_from": (side_file,) if weights else (), "read_bytes": len(xml) + len(weights)}
        return cls(**vars(OnnxFile.spilled(view)) | own)

    def sha256(self) -> str:
        return hashlib.sha256(self.xml + hashlib.sha256(self.weights).digest()).hexdigest()

    def write(self, path: Path) -> Path:
        path.with_suffix(".bin").write_bytes(self.weights)
        path.write_bytes(self.xml)
        return path


@library.read.register
def _runnable(file: XmlFile) -> Any:
    """The file's own `ov.Model`, with any taps and forced tensors."""
    ov, model = library.openvino(), _parsed(file.xml, file.weights, "the model")
    ops, graph = model.get_ordered_ops(), file.proto.graph
    given = {it.name.removesuffix(FORCED): it.name for it in graph.input}

    def read(name: str) -> Any:
        place = file.ports[name]
        op = ops[place.op]
        if not (place.is_levels and (place.is_rescaled or name in given)):
            return op.output(place.output)
        source, low, high, *_ = op.input_values()
        levels = op.get_attributes()["levels"]
        return ov.opset13.fake_quantize(source, low, high, low, high, levels).output(0)

    def replaced(name: str) -> Any:
        """A quantized tensor is forced before its FakeQuantize, which integer kernels need."""
        place = file.ports[name]
        op, port = ops[place.op], ops[place.op].output(place.output)
        if op.get_type_name() != "Parameter" or given[name] != name:
            readers = [op.input(0)] if place.is_levels else port.get_target_inputs()
            op = ov.opset13.parameter(port.partial_shape, port.element_type)
            for reader in readers:
                reader.replace_source_output(op.output(0))
        op.output(0).tensor.add_names({given[name]})
        return op

    outputs = [read(it.name.removesuffix(TAPPED)) for it in graph.output]
    inputs = list(map(replaced, given))
    own = [result.input_value(0) for result in model.get_results()]
    is_whole = (outputs, inputs) == (own, model.get_parameters())
    return model if is_whole else ov.Model(outputs, inputs)


class XmlTapper(Tapper):
    """A FakeQuantize reads and writes real numbers, so its integers are never visible."""

    def as_stored(self, point: TapPoint, tensor: Tensor) -> np.ndarray | None:
        return super().as_stored(replace(point, qparams=None), tensor)

    def as_tensor(self, point: TapPoint, array: np.ndarray) -> Tensor:
        return super().as_tensor(replace(point, qparams=None), array)


class XmlModel(OnnxModel):
    form, suffix = "xml", ".xml"
    file: XmlFile

    def __init__(self, file: XmlFile) -> None:
        super().__init__(file)
        self._backend = built_in("openvino")  # type: ignore[assignment]
        notes = (it.value for it in file.proto.metadata_props if it.key == PROVENANCE_KEY)
        # The saved provenance holds unless the model was quantized since.
        for noted in map(Provenance.from_json, notes):
            if noted.precision == self.provenance.precision:
                self.provenance = noted

    @property
    def side_files(self) -> Sequence[Path]:
        return self.file.read_from

    def size_bytes(self) -> int:
        return len(self.file.weights)

    def simulation(self) -> XmlModel:
        """The model without the pass that turns its FakeQuantize nodes into integer kernels."""
        properties = {"LP_TRANSFORMS_MODE": False}
        return self.with_runtime(replace(built_in("openvino"), properties=properties))  # type: ignore[type-var]

    def require_onnx(self, work: str) -> None:
        raise InputError(
            f"{work} needs an ONNX graph, and an .xml holds OpenVINO's own operators. Give the "
            "ONNX file or the torch model that it was converted from, with runtime=openvino. To "
            "judge this file as it is, run +experiment=compare 'models=[float.onnx,model.xml]'."
        )


def _weight_bytes(path: Path, xml: bytes) -> int:
    try:
        root = ElementTree.fromstring(xml)
        stored = root.iterfind(".//layer[@type='Const']/data")
        ends = [int(it.get("offset", 0)) + int(it.get("size", 0)) for it in stored]
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"cannot read {path} as XML: {error}") from error
    if root.tag.lower() != "net" or root.find("layers/layer[@type='Result']") is None:
        raise InputError(
            f"{path} is XML, but not an OpenVINO model, which needs a <net> of layers with a Result"
        )
    return max(ends, default=0)


def _parsed(xml: bytes, weights: bytes, name: str) -> Any:
    core = library.core()
    with library.refusing(f"read {name}"):
        return core.read_model(xml, weights)
