"""Writes down what an eager module does in one real run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pipeline.models import torchao_tensors
from pipeline.models.eager.events import Call, Conversion, Record
from pipeline.models.eager.fx import packed_stems
from pipeline.models.eager.fx_scopes import scale_name
from pipeline.models.eager.layout import Layout, join
from pipeline.models.eager.values import TO_NUMPY, Values, shows_values
from pipeline.models.eager.watch import Site, Watcher
from pipeline.models.layer_graph import WEIGHTED, Kind, Parameters, input_member
from pipeline.models.naming import Frame, Operation, kind_of, operation_name
from pipeline.models.nested import flatten
from pipeline.models.source_lines import Line
from pipeline.models.state import fake_quantizer_scale, is_dynamic_quantizer, per_tensor, to_cpu
from pipeline.models.torch_ao import modules as ao
from pipeline.models.torch_ao.quantizers import activation_qparams, dynamic_qparams


class Recorder(Watcher):
    def __init__(self, layout: Layout, keeps_values: bool = False) -> None:
        super().__init__(layout)
        self.stored_read: set[str] = set()
        self.reads_values = False  # so another batch may take another way through forward
        self._keeps_values = keeps_values
        self._record = Record()
        self._values = Values(layout.stored_names())
        self._stems = {path: packed_stems(layout, path) for path in layout.graphs}
        self._open_modules: list[tuple[list[int], Line | None]] = []

    def record(self, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> Record:
        for position, tensor in enumerate([*args, *kwargs.values()]):
            site, writes = Site(*input_member(position).key), [self._values.write(tensor)]
            self._record.inputs.append(
                Call(site, (), [], [], writes, self._values.outputs(tensor), None)
            )
        self._record.outputs = self._values.outputs(self.run(args, kwargs))
        return self._record

    def entered(self, arguments: Any) -> None:
        self._open_modules.append((self._values.read(arguments), self.line()))

    def left(self, frame: Frame, result: Any) -> Any:
        reads, line = self._open_modules.pop()
        site, stack, writes = (
            Site(frame.path, frame.call),
            (*self.stack, frame),
            self._values.read(result),
        )
        self._record.events.append(
            Call(site, stack, [], reads, writes, self._values.outputs(result), line)
        )
        return result

    def rounded(self, site: Site, before: Tensor, result: Tensor) -> Tensor:
        if not self._values.read(before):
            self._values.add_constant(result, before)
            return result
        quantizer = self.layout.quantizers[site.path]
        scale = None if is_dynamic_quantizer(quantizer) else fake_quantizer_scale(quantizer)
        # A fused container calls its observer as a child, and then again from a hook.
        last = self._record.events[-1] if self._record.events else None
        is_repeat = (
            isinstance(last, Conversion)
            and last.name == site.path
            and last.after == self._values.number(before)
        )
        self._convert(
            site, before, result, name=None if is_repeat else site.path, scale=per_tensor(scale)
        )
        return result

    def called(
        self, site: Site, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> Any:
        reads = self._values.read((args, kwargs))
        written = flatten(args[0] if site.function == "setitem" else result)
        self.reads_values |= bool(reads) and shows_values(site.function, args, bool(written))
        if reads and site.function in TO_NUMPY:
            leaving = Operation(tuple(self.stack), "numpy", Kind.OTHER, True)
            self._add(site, [leaving], reads, [self._values.write_to_numpy()], None)
        elif site.function == "dequantize" or site.function.startswith("quantize_per_"):
            self._change_type(site, args, result)
        elif written:
            given = flatten((args, kwargs)).values()
            self.stored_read.update(filter(None, map(self._values.stored_name, given)))
            self._note_input_rounding(site, function, args)
            self._add_function(site, function, args, kwargs, result, reads)
        return result

    def _add_function(
        self,
        site: Site,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: Any,
        reads: list[int],
    ) -> None:
        is_kernel = ao.is_kernel(function)
        names = ao.kernel_functions(site.function) if is_kernel else [site.function]
        kinds = [kind_of(name, args, kwargs) for name in names]
        written = args[0] if site.function == "setitem" else result
        returns_input = bool(args) and written is args[0]
        is_no_op = result is written and returns_input and kinds[0] in (Kind.MOVE, Kind.IDENTITY)
        writes: list[int] = []
        if not reads:
            for tensor in flatten(written).values():
                self._values.add_constant(tensor)
        elif not is_no_op:
            writes = [self._values.write(tensor) for tensor in flatten(written).values()]
            if returns_input and args[0]._base is not None:
                writes.append(self._values.write(args[0]._base))
        parameters = self._parameters(function, kinds[0], args, kwargs)
        operations = [
            Operation(tuple(self.stack), name, kind, bool(writes), parameters)
            for name, kind in zip(names, kinds, strict=True)
        ]
        self._add(site, operations, reads, writes, written)
        if reads and is_kernel and ao.sets_qparams([*args, *kwargs.values()], result):
            qparams = activation_qparams(
                result.dtype, result.q_scale(), result.q_zero_point(), True
            )
            self._convert(site, result, result, name=self._quantizer_name(site), qparams=qparams)

    def _add(
        self,
        site: Site,
        operations: list[Operation],
        reads: list[int],
        writes: list[int],
        result: Any,
    ) -> None:
        outputs, line = self._values.outputs(result), self.line() if writes else None
        call = Call(site, tuple(self.stack), operations, reads, writes, outputs, line)
        self._record.events.append(call)

    def _change_type(self, site: Site, args: Sequence[Any], result: Any) -> None:
        for before, after in zip(flatten(args[0]).values(), flatten(result).values(), strict=True):
            scale = ao.per_tensor_scale(after)
            if not self._values.read(before):
                self._values.add_constant(after, before)
            elif scale is None:
                self._convert(site, before, after)
            elif site.function.endswith("dynamic"):
                name = self._quantizer_name(site)
                self._convert(site, before, after, name=name, qparams=dynamic_qparams())
            else:
                qparams = activation_qparams(after.dtype, scale, after.q_zero_point(), False)
                name = self._quantizer_name(site)
                self._convert(site, before, after, name=name, qparams=qparams, scale=scale)

    def _note_input_rounding(self, site: Site, function: Any, args: Sequence[Any]) -> None:
        """For a functional layer. Those of modules are listed whether they run or not."""
        if len(args) < 2 or not isinstance(args[0], Tensor) or not self._values.read(args[0]):
            return
        is_graph_kernel = self.place and self.place.node.target is function
        if is_graph_kernel and ao.is_kernel(function) and site.function.endswith("dynamic"):
            name, qparams = (
                operation_name(site.path, site.function, site.ordinal),
                dynamic_qparams(),
            )
        elif site.function == "linear" and (found := torchao_tensors.input_qparams(args[1])):
            name, qparams = f"{self._values.stored_name(args[1])}.input", found
        else:
            return
        self._convert(site, args[0], args[0], name=name, qparams=qparams, is_input=True)

    def _convert(self, site: Site, before: Tensor, after: Tensor, **fields: Any) -> None:
        old = self._values.number(before)
        new = old if after is before else self._values.write(after)
        conversion = Conversion(site, tuple(self.stack), old, new, **fields)
        scale = conversion.scale or (None if conversion.name else self._values.scale(before))
        if scale:
            self._values.scales[new] = scale
        if self._keeps_values and conversion.name and self._is_static(conversion):
            conversion.values = to_cpu(before)
        self._record.events.append(conversion)

    def _is_static(self, conversion: Conversion) -> bool:
        if conversion.qparams:
            return not conversion.qparams.dynamic
        return not is_dynamic_quantizer(self.layout.quantizers[conversion.site.path])

    def _quantizer_name(self, site: Site) -> str:
        if self.functional is not None:
            return self.functional
        if ao.is_converted(self.layout.modules.get(site.path, self.layout.root)):
            return site.path
        if self.place and (stored_as := scale_name(self.place.node)):
            return join(self.graph_path, stored_as)
        return operation_name(site.path, site.function, site.ordinal)

    def _parameters(
        self, function: Any, kind: Kind, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Parameters | None:
        if kind not in WEIGHTED and kind is not Kind.BATCH_NORM:
            return None
        if not ao.is_kernel(function):
            return self._values.parameters(self.stack[-1], function, kind, args, kwargs)
        if not (self.place and self.place.node.op == "call_function"):
            return None
        stem = self._stems[self.graph_path].get(str(self.place.node.all_input_nodes[1].target))
        if stem is None:
            return Parameters(computed=True)
        return Parameters(f"{stem}weight", None if args[1].bias() is None else f"{stem}bias")
