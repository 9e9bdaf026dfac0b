"""An ONNX model with its side files, which may be too large to hold in one protobuf."""

from __future__ import annotations

import copy
import hashlib
import itertools
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import external_data_helper as external
from onnx_ir.passes.common import InlinePass

from pipeline.core import scratch
from pipeline.core.errors import InputError, describe
from pipeline.models.onnx.ops import is_quantizer

# Each session copies the tensors inside a protobuf, so larger side files stay on disk.
MAX_BYTES_HELD = 2**27
_SMALL_BYTES = 1024  # onnxruntime infers shapes only from tensors that the protobuf holds
_CALL = "quantscope.call"


@dataclass(frozen=True)
class OnnxFile:
    proto: onnx.ModelProto
    # Set while some tensors are still in side files. The proto names them relative to this path's
    # folder.
    path: Path | None = None
    side_files: tuple[Path, ...] = ()
    read_bytes: int | None = None  # the size of the files that it was read from
    source: Path | None = None  # the file that it was read from, while `path` is set
    folder: object = None  # a temporary folder that holds the side files
    read_at: tuple[int, ...] = ()  # when each side file was last written, while `path` is set

    @classmethod
    def read(cls, path: Path) -> OnnxFile:
        try:
            proto = onnx.load(path, format="protobuf", load_external_data=False)
        except Exception as error:
            raise InputError(f"cannot read {path} as ONNX: {describe(error)}") from error
        if not proto.graph.output:
            raise InputError(f"cannot read {path} as ONNX: it holds no graph")
        path, proto = path.absolute(), _inlined(proto)
        sizes = [(_checked_size(tensor, path), tensor) for tensor in _outside(proto.graph)]
        names = {external.ExternalDataInfo(tensor).location for _, tensor in sizes}
        side_files = tuple(path.parent / name for name in sorted(names))
        read_bytes = sum(file.stat().st_size for file in (path, *side_files))
        is_whole = sum(size for size, _ in sizes) <= MAX_BYTES_HELD
        for size, tensor in sizes:
            if is_whole or size <= min(_SMALL_BYTES, MAX_BYTES_HELD):
                _take_in(tensor, size, path)
        if next(_outside(proto.graph), None) is None:
            return cls(proto, None, side_files, read_bytes)
        times = tuple(file.stat().st_mtime_ns for file in side_files)
        return cls(proto, _follow_links(proto, path), side_files, read_bytes, path, None, times)

    @classmethod
    def spilled(
        cls, model: ir.Model, to_proto: Callable[[ir.Model], onnx.ModelProto] = ir.to_proto
    ) -> OnnxFile:
        """Moves a large model's tensors to a temporary folder, which lives as long as the
        result."""
        stored = (it.const_value for own in model.graphs() for it in own.initializers.values())
        if sum(it.nbytes for it in stored if it is not None) <= MAX_BYTES_HELD:
            return cls(to_proto(model))
        folder = scratch.folder()
        path = Path(folder.name).resolve() / "model.onnx"
        side_file = path.with_name("model.onnx.data")
        ir.external_data.unload_from_model(
            model, path.parent, side_file.name, size_threshold_bytes=_SMALL_BYTES
        )
        return cls(to_proto(model), path, (side_file,), None, path, folder)

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> OnnxFile:
        if tensor := next(_outside(proto.graph), None):
            side_file = external.ExternalDataInfo(tensor).location
            raise InputError(f"the model's weights are in {side_file}. Give the .onnx file's path.")
        return cls(_inlined(proto))

    def require_unchanged(self) -> None:
        """Refuses side files that have changed, since another model's weights may fit this
        graph."""
        for file, time in zip(self.side_files, self.read_at, strict=False):
            if not file.is_file() or file.stat().st_mtime_ns != time:
                raise InputError(f"{file} has changed since its model was loaded. Load it again.")

    def disk_bytes(self) -> int:
        """The size of the files that it was read from, or that `write` would create."""
        beside = self.side_files if self.path is not None else ()
        return self.read_bytes or self.proto.ByteSize() + sum(it.stat().st_size for it in beside)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the temporary folder, which belongs to the process that made it."""
        return vars(self) | {"folder": None}

    def __deepcopy__(self, _: object) -> OnnxFile:
        return replace(self, proto=copy.deepcopy(self.proto))

    def editable(self) -> ir.Model:
        """A new graph that can be edited. It shares the stored tensors."""
        try:
            model = ir.from_proto(self.proto)
            model.graph.sort()  # onnxruntime accepts unsorted nodes, and its tools write them
        except (ir.serde.SerdeError, ValueError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise InputError(f"the ONNX graph is not valid: {cause}. Export it again.") from error
        if self.path is not None:
            ir.external_data.set_base_dir(model.graph, self.path.parent)
        return model

    def sha256(self) -> str:
        """The hash of the graph and all its tensors, including those in side files."""
        digest = hashlib.sha256(self.proto.SerializeToString(deterministic=True))
        for side_file in self.side_files if self.path is not None else ():
            with side_file.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def outline(self) -> str:
        """A hash of the nodes alone, which identifies the graph without reading the weights."""
        steps = [(node.name, node.op_type, *node.output) for node in self.proto.graph.node]
        return hashlib.sha256(repr(steps).encode()).hexdigest()[:24]

    def write(self, path: Path) -> Path:
        if self.path is None or self.source is None:
            onnx.save(self.proto, path)
            return path
        self.require_unchanged()
        proto, stored = copy.deepcopy(self.proto), {it.resolve() for it in self.side_files}
        free = _free_names(path, stored)
        names = {it: next(free) for it in sorted(stored)}
        for entry in _locations(proto):
            entry.value = names[self.path.parent / entry.value].name
        for file, target in names.items():
            if target.resolve() != file:
                target.unlink(missing_ok=True)  # it may be a link, or a session may have it mapped
                shutil.copyfile(file, target)
        onnx.save(proto, path)
        return path


def _free_names(model: Path, own: Collection[Path]) -> Iterator[Path]:
    """Yields names that are safe to write side files to.

    An existing file may belong to a model that was renamed. So its name is used only if it is the
    very file being written, or belongs to the model that is being replaced.
    """
    replaced: Collection[Path] = ()
    with suppress(Exception):  # there is no such file, or it is not a model
        old = _locations(onnx.load(model, format="protobuf", load_external_data=False))
        replaced = {model.parent / entry.value for entry in old}
    for number in itertools.count():
        name = model.with_name(f"{model.name}.data{number or ''}")
        is_own = name.resolve() in own
        if not name.exists() or (len(own) == 1 if is_own else name in replaced):
            yield name


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines local functions, which would hide their weights and quantizers.

    The last operator of each call takes the call's name. The earlier ones get a number as well.
    """
    if not proto.functions:
        return proto
    try:
        model = ir.from_proto(proto)
        for key in [key for key in model.functions if key[0] == "com.microsoft"]:
            del model.functions[key]  # onnxruntime runs its own kernels in their place
        for node in model.graph.all_nodes():
            if node.op_identifier() in model.functions:
                node.metadata_props[_CALL] = node.name or str(node.outputs[0].name)
        InlinePass()(model)
    except (ir.serde.SerdeError, ir.passes.PassError, ValueError) as error:
        raise InputError(f"cannot read the model's local functions: {describe(error)}") from error
    calls: dict[str, list[ir.Node]] = defaultdict(list)
    for node in model.graph.all_nodes():
        if call := node.metadata_props.pop(_CALL, None):
            calls[call].append(node)
    for call, parts in calls.items():
        for number, node in enumerate(parts):
            node.name = f"{call}_part{number}"
        working = [node for node in parts if not is_quantizer(node) and node.op_type != "Constant"]
        (working or parts)[-1].name = call
    return ir.to_proto(model)


def _follow_links(proto: onnx.ModelProto, model: Path) -> Path:
    """Makes the proto name the real side files, and returns the path that they are relative to.

    onnxruntime refuses a link that leaves the model's folder, and the Hugging Face cache consists
    of such links.
    """
    entries = list(_locations(proto))
    stored = [(model.parent / entry.value).resolve() for entry in entries]
    folder = Path(os.path.commonpath([file.parent for file in stored]))
    for entry, file in zip(entries, stored, strict=True):
        entry.value = file.relative_to(folder).as_posix()
    return folder / model.name


def _locations(proto: onnx.ModelProto) -> Iterator[onnx.StringStringEntryProto]:
    for tensor in _outside(proto.graph):
        yield from (entry for entry in tensor.external_data if entry.key == "location")


def _outside(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from filter(external.uses_external_data, graph.initializer)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from filter(external.uses_external_data, (attribute.t, *attribute.tensors))
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _outside(inner)


def _checked_size(tensor: onnx.TensorProto, model: Path) -> int:
    info = external.ExternalDataInfo(tensor)
    if Path(info.location).is_absolute() or ".." in Path(info.location).parts:
        raise InputError(f"{model} keeps weights in {info.location}, which is outside its folder")
    side_file = model.parent / info.location
    if not side_file.is_file():
        raise InputError(f"{model} keeps its weights in {side_file}, which is missing")
    size = ir.serde.deserialize_tensor(tensor).nbytes
    if side_file.stat().st_size < (info.offset or 0) + size:
        raise InputError(
            f"{side_file} is too short to hold '{tensor.name}' of {model.name}. It is cut off, "
            "or belongs to another model."
        )
    return size


def _take_in(tensor: onnx.TensorProto, size: int, model: Path) -> None:
    # onnx's own reader refuses links, and the Hugging Face cache consists of them.
    info = external.ExternalDataInfo(tensor)
    with (model.parent / info.location).open("rb") as file:
        file.seek(info.offset or 0)
        tensor.raw_data = file.read(size)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
