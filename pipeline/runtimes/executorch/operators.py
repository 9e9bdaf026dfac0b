"""A program's operators, read from its bytes: ExecuTorch's own, and the nodes of its delegates."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from pipeline.core import scratch
from pipeline.core.errors import InputError
from pipeline.models.layer_graph import Kind, Member
from pipeline.models.layer_ids import parse_layer_id
from pipeline.models.onnx.macs import count_macs
from pipeline.runtimes.executorch import library
from pipeline.runtimes.executorch.model import PteFile, PteModel
from pipeline.runtimes.executorch.notes import NO_OPERATOR, VIEW, known_operators
from pipeline.runtimes.readings import Operator, Partitioned, Value

# For each ONNX operator, its names in XNNPACK and ATen after `op_of` has simplified them.
_SPELLINGS = {
    "Conv": "conv depthwiseconv convolution",
    "ConvTranspose": "convtranspose deconvolution",
    "Gemm": "fullyconnected dynamicfullyconnected addmm linear",
    "MatMul": "batchmatrixmultiply bmm mm",
    "Mul": "multiply",
    "Div": "divide",
    "Sub": "subtract",
    "Clip": "clamp hardtanh",
    "HardSwish": "hardswish",
    "Resize": "resizebilinear upsamplenearest upsamplebilinear",
    "MaxPool": "maxpooling maxpoolwithindices",
    "AveragePool": "avgpooling averagepooling avgpool",
    "ReduceMean": "globalavgpooling mean",
    "LayerNormalization": "layernorm",
    "Convert": "quantizepertensor quantizeperchannel dequantizepertensor dequantizeperchannel "
    "chooseqparams",
    "Reshape": "view etview squeeze unsqueeze",
    "Transpose": "permute",
    "Slice": "select split splitwithsizes",
    "Concat": "concatenate cat",
    "Gather": "embedding embeddingbyte index indexselect",
    "Identity": "copy clone clonedimorder alias",
    "Cast": "to todimorder",
    "Pad": "constantpad constantpadnd",
    "ConstantOfShape": "full fulllike scalartensor",
}
_OPS = {name: op for op, names in _SPELLINGS.items() for name in names.split()}
_MOVES = (*list(_SPELLINGS)[list(_SPELLINGS).index("Reshape") :], "Expand", "Where")
_NO_HANDLE, _IS_INPUT, _IS_OUTPUT = 65535, 1, 2


@dataclass(eq=False)
class Node(Operator):
    instruction: int = 0
    clamps: bool = False  # a ReLU or the like was fused into it


@dataclass
class Program(Partitioned):
    operators: Sequence[Node] = field(default_factory=list)
    planned_bytes: int = 0

    def holds_shapes_of(self, inputs: Sequence[Any]) -> bool:
        """Whether the inputs have the stored shapes. A dynamic axis is stored at its largest
        length."""
        return [tuple(it.shape) for it in inputs] == [it.shape for it in self.inputs]


def op_of(name: str) -> str:
    word = re.sub(r"^.*::|\(.*|(?<=.)_copy|static|native|\dd?|[_ ]", "", name.lower())
    return _OPS.get(word, word.capitalize())


def as_json(schema: str, buffers: Sequence[bytes], *flags: str) -> list[Any]:
    """Decode flatbuffers by one of ExecuTorch's schemas. It can do that only through `flatc`."""
    from executorch.exir._serialize._flatbuffer import _run_flatc

    with scratch.folder() as folder, library.refusing("read its own data"):
        paths = [Path(folder, f"{n}.bin") for n in range(len(buffers))]
        for path, buffer in zip(paths, buffers, strict=True):
            path.write_bytes(buffer)
        options = [*flags, "--json", "--defaults-json", "--strict-json", "-o", str(folder)]
        try:
            _run_flatc([*options, str(files("executorch") / schema), "--", *map(str, paths)])
        except CalledProcessError as error:
            raise InputError("the program is damaged.") from error
        texts = (path.with_suffix(".json").read_text() for path in paths)
        return [json.loads(re.sub(r": -?(inf|nan)\b", ": null", text)) for text in texts]


def read(model: PteFile) -> Program:
    """Read the operators, and assign each conversion to the layer that it serves. An operator whose
    layer is unknown becomes a layer of its own, such as `Conv2d#3`."""
    notes = model.lowered.notes if isinstance(model, PteModel) else {}
    program = _Reader(library.read_program(model.program), notes).program
    counts: Counter[str] = Counter()
    for node in (it for it in program.operators if it.role != "conversion"):
        counts[node.name] += 1
        own = Member(f"{node.name}#{counts[node.name]}", 0, node.name, Kind.OTHER)
        node.members = node.members or (own,)
    conversions = [it for it in program.operators if it.role == "conversion"]
    readers = {value: node for node in program.operators[::-1] for value in node.inputs}
    for node in conversions[::-1]:
        reader, writer = readers.get(node.outputs[0]), node.inputs[0].writer
        is_inside = reader is not None and reader.partition == node.partition
        ends_layer = writer and (_dequantizes(node) or not is_inside)
        node.members = reader.members if reader and not ends_layer else ()
    for node in conversions:
        near = (node.inputs[0].writer, readers.get(node.outputs[0]))
        node.members = node.members or next((it.members for it in near if it and it.members), ())
    return program


def partitions(model: PteFile) -> Program:
    program, known = read(model), {name.partition(".")[0] for name in known_operators()}
    for node in (it for it in program.operators if it.partition is None):
        name = "view_copy" if node.name == VIEW else node.name.rpartition("::")[2]
        unsaid = f"XNNPACK did not take this {name}, and no reason was recorded"
        node.reason = node.reason or (unsaid if name in known else NO_OPERATOR.format(name))
        node.is_known = name in known
    return program


def is_quantized(value: Value) -> bool:
    return value.dtype in ("int8", "uint8", "int4")


def _dequantizes(node: Node) -> bool:
    return is_quantized(node.inputs[0]) and not is_quantized(node.outputs[0])


class _Reader:
    def __init__(self, program: Any, notes: Mapping[str, Any]) -> None:
        from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader

        self._plan = plan = next(it for it in program.execution_plan if it.name == "forward")
        self._notes = notes
        self._nodes: list[Node] = []
        self._values: dict[int, Value] = {}
        self._at: dict[str, Value] = {}  # keyed by location in the planned buffers
        inputs = [value for index in plan.inputs for value in self._tensors(index, is_new=True)]
        data = [program.backend_delegate_data[it.processed.index].data for it in plan.delegates]
        heads = [XNNHeader.from_bytes(it[: XNNHeader.EXPECTED_LENGTH]) for it in data]
        buffers = [
            it[head.flatbuffer_offset :][: head.flatbuffer_size]
            for it, head in zip(data, heads, strict=True)
        ]
        graphs = buffers and as_json("backends/xnnpack/serialization/schema.fbs", buffers)
        delegates = 0  # two calls may share one graph
        for at, call in enumerate(it.instr_args for it in plan.chains[0].instructions):
            if hasattr(call, "delegate_index"):
                self._delegate(at, delegates, graphs[call.delegate_index], call.args)
                delegates += 1
            elif hasattr(call, "op_index"):
                self._kernel(at, plan.operators[call.op_index].name, call.args)
        outputs = [value for index in plan.outputs for value in self._tensors(index)]
        planned = sum(plan.non_const_buffer_sizes)
        self.program = Program("xnnpack", inputs, outputs, self._nodes, planned)

    def _tensors(self, index: int, is_new: bool = False) -> list[Value]:
        from executorch.exir import schema, tensor

        own = self._plan.values[index].val if index >= 0 else None
        if isinstance(own, schema.TensorList | schema.OptionalTensorList):
            return [value for item in own.items for value in self._tensors(item, is_new)]
        if not isinstance(own, schema.Tensor):
            return []
        dtype, place = tensor.get_scalar_type(own.scalar_type), str(own.allocation_info or index)
        value = Value(f"value {index}", tuple(own.sizes), str(dtype).removeprefix("torch."))
        if is_new:
            self._values[index] = self._at[place] = value
        elif own.data_buffer_idx:
            value.stored_bytes = math.prod(own.sizes) * dtype.itemsize
        elif index not in self._values and place in self._at:  # a view, which needs no instruction
            value = replace(self._at[place], shape=value.shape)
        return [self._values.setdefault(index, value)]

    def _kernel(self, at: int, name: str, args: Sequence[int]) -> None:
        """The last argument is the kernel's result, which repeats the `out` arguments before it."""
        written = getattr(self._plan.values[args[-1]].val, "items", [args[-1]])
        given = [it for it in args if it not in (*written, args[-1])] or args[:1]
        inputs = [value for index in given for value in self._tensors(index)]
        if outputs := self._tensors(args[-1], is_new=True):
            node = Node(name, op_of(name), inputs, outputs, instruction=at)
            if name == "aten::addmm":
                node.inputs = [*inputs[1:], inputs[0]]
            elif name == "aten::convolution" and self._plan.values[args[6]].val.bool_val:
                node.op = "ConvTranspose"
            handle = self._notes.get("handles", {}).get(str(at))
            node.reason = self._notes.get("reasons", {}).get(str(handle))
            self._add(node, handle, [it.shape for it in node.inputs])

    def _delegate(self, at: int, partition: int, graph: Any, args: Sequence[int]) -> None:
        values = {}
        for item in (it["xvalue_union"] for it in graph["xvalues"]):
            own = item.get("tensor_value", item)
            if own["flags"] & (_IS_INPUT | _IS_OUTPUT):
                (value,) = self._tensors(args[own["external_id"]], not own["flags"] & _IS_INPUT)
            else:
                dtype = re.sub(r"fp?", "float", re.sub(r".*_(q[cdbp]?)?", "", own["datatype"]))
                stored = graph["constant_data"][own["constant_buffer_idx"]]["size"]
                value = Value("", tuple(own["dims"]), dtype, stored)
            values[own["id_out"]] = value
        # A standalone BatchNorm becomes a conv, and only such convs lose their debug handle.
        given = self._notes.get("handles", {}).get(str(at), ())
        norms = {
            own: n for n in given if (own := self._members(n)) and own[0].kind is Kind.BATCH_NORM
        }
        lost = [it for it in graph["xnodes"] if it["debug_handle"] == _NO_HANDLE]
        lost = [it for it in lost if "kernel_height" in it["xnode_union"]]
        if len(lost) == len(norms):
            for item, handle in zip(lost, norms.values(), strict=True):
                item["debug_handle"] = handle
        for item in graph["xnodes"]:
            name, own = item["xnode_union_type"].removeprefix("XNN"), item["xnode_union"]
            ends = {key: values[n] for key, n in own.items() if key[-3:] == "_id" and n in values}
            outputs = [ends.pop(key) for key in list(ends) if key.startswith("output")]
            node = Node(name, op_of(name), list(ends.values()), outputs, partition, instruction=at)
            node.clamps = any(it is not None for it in item.get("output_min_max", {}).values())
            shapes = [it.shape for it in node.inputs]
            if "kernel_height" in own:  # XNNPACK stores a conv's weights in another layout
                side = "group_input_channels" if node.op == "Conv" else "group_output_channels"
                shapes[1] = (1, own[side], own["kernel_height"], own["kernel_width"])
            self._add(node, item["debug_handle"], shapes)

    def _members(self, handle: int | None) -> tuple[Member, ...]:
        text = self._notes.get("layers", {}).get(str(handle))
        return parse_layer_id(text).members if text else ()

    def _add(self, node: Node, handle: int | None, shapes: Sequence[Sequence[int]]) -> None:
        node.members = self._members(handle)
        node.macs = count_macs(node.op, shapes, node.outputs[0].shape)
        if node.op == "Convert" or (node.op in ("Transpose", "Reshape") and handle == _NO_HANDLE):
            node.role = "conversion"  # XNNPACK's convs take four axes, with the channels last
        elif node.op in _MOVES or not node.inputs:
            node.role = "other"
        elif is_quantized(node.inputs[0]):
            node.role = "integer"
        elif any("float" in it.dtype for it in (*node.inputs, *node.outputs)):
            node.role = "float"
        for value in node.outputs:
            value.writer = node
        self._nodes.append(node)
