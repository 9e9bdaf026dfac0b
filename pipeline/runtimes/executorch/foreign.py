"""A `.pte` program without its source graph. Everything about it is read from its bytes."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pipeline.core.errors import InputError
from pipeline.data.batch import Batch, InputSpec
from pipeline.models.base import Model, Provenance, Trace, Weight
from pipeline.models.layer_graph import LayerGraph, Tap
from pipeline.models.quant_params import Quantizer
from pipeline.runtimes.executorch import operators
from pipeline.runtimes.executorch.library import read_program
from pipeline.runtimes.executorch.model import PteFile

if TYPE_CHECKING:
    from pipeline.runtimes.base import Runtime

_BACKEND = "XnnpackBackend"


class ForeignPte(PteFile):
    def __init__(self, runtime: Runtime, content: bytes, why_no_layers: str) -> None:
        program = read_program(content)
        from executorch.exir.tensor import get_scalar_type

        plan = _forward(program)
        self._backend, self._content, self.why_no_layers = runtime, content, why_no_layers
        tensors = [plan.values[index].val for index in plan.inputs]
        if not all(hasattr(it, "sizes") for it in tensors):
            raise InputError(
                "it takes a number, a flag or None as an input. Export it with tensor inputs only"
            )
        self.shapes = [tuple(it.sizes) for it in tensors]
        self.dim_orders = [tuple(it.dim_order) for it in tensors]
        # The program says whether an input has dynamic axes, but not which axes they are.
        names, self._paths = (_paths(it) for it in vars(plan.container_meta_type).values())
        names = [it[2:] if it.startswith("1.") else f"input {n}" for n, it in enumerate(names)]
        self.inputs = [
            InputSpec(name, get_scalar_type(it.scalar_type), _shape(it))
            for name, it in zip(names, tensors, strict=True)
        ]
        held = [it.val for it in plan.values if hasattr(it.val, "sizes")]
        delegated = (it for it in operators.read(self).operators if it.partition is not None)
        # Loading finds operators without a kernel. It comes after reading the operators, which
        # refuses some damage that would make XNNPACK abort the process.
        self._method.loaded()
        is_quantized = (
            any(operators.is_quantized(value) for it in delegated for value in it.inputs)
            or any(it.name.startswith(("quantized_decomposed", "torchao")) for it in plan.operators)
            or any(it.data_buffer_idx and it.scalar_type.name == "CHAR" for it in held)  # int8
        )
        self.provenance = Provenance("quantized" if is_quantized else "float")
        self._is_half = any(it.scalar_type.name in ("HALF", "BFLOAT16") for it in held)
        self._has_open_batch = any(it.shape_dynamism for it in tensors) and self._takes_one_sample()

    def _takes_one_sample(self) -> bool:
        with suppress(InputError):
            outputs = self._method(self.ones(1))
            return all(len(it) == 1 for it in outputs if isinstance(it, Tensor) and it.ndim)
        return False

    @property
    def program(self) -> bytes:
        return self._content

    @property
    def fixed_batch_size(self) -> int | None:
        """A program with a dynamic batch axis is run one sample at a time, like our own
        programs."""
        return 1 if self._has_open_batch else next((it[0] for it in self.shapes if it), None)

    @property
    def names_are_inferred(self) -> bool:
        return True

    def named_after(self, others: Sequence[Model], batch: Batch) -> ForeignPte:
        """Give each unnamed output the name of the reference's next output with the same shape."""
        if not others or any(path.strip("0123456789.") for path in self._paths):
            return self
        theirs, own, named = others[0].run(batch), self.run(batch), copy.copy(self)
        free = [path for path in theirs if path not in own]
        names = {}
        for path in (path for path in own if path not in theirs):
            names[path] = next((it for it in free if theirs[it].shape == own[path].shape), path)
            free = [it for it in free if it != names[path]]
        named._paths = [names.get(path, path) for path in self._paths]
        return named

    def _trace(self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor]) -> Trace:
        if taps or forced:
            raise InputError(self.why_no_layers)
        # Any mutated inputs come first.
        flat = self._method(self.flat_inputs(batch))[-len(self._paths) :]
        outputs = zip(self._paths, flat, strict=True)
        return Trace({}, {path: it.contiguous() for path, it in outputs if isinstance(it, Tensor)})

    def layer_graph(self, batch: Batch) -> LayerGraph:
        return LayerGraph({}, {}, {})

    def weights(self) -> dict[str, Weight]:
        return {}

    def quantizers(self, batch: Batch) -> list[Quantizer]:
        return []

    def before_rounding(self, batch: Batch) -> dict[str, list[Tensor]]:
        return {}

    @property
    def has_half_weights(self) -> bool:
        return self._is_half


def _forward(program: Any) -> Any:
    """The plan of the method `forward`. Some of what is refused here would crash the runtime."""
    plans = {it.name: it for it in program.execution_plan}
    if (plan := plans.get("forward")) is None:
        raise InputError(f"it has no method `forward`, only {', '.join(plans)}")
    if others := {it.id for it in plan.delegates} - {_BACKEND}:
        raise InputError(f"it needs the backend {min(others)}, and quantscope runs only XNNPACK")
    notes = (getattr(it.val, "extra_tensor_info", None) for it in plan.values)
    if any(it and it.location for it in notes):
        raise InputError("its weights are in a .ptd file. Export it with its weights inside")
    return plan


def _shape(tensor: Any) -> tuple[int | None, ...]:
    return tuple(None if tensor.shape_dynamism and n > 1 else n for n in tensor.sizes)


def _paths(tree: str) -> list[str]:
    """The paths of a serialized pytree's leaves. torch's own reader is avoided, because it imports
    the modules that the text names."""

    def below(spec: Any) -> Iterator[tuple[Any, ...]]:
        children, context = spec["children_spec"], spec["context"]
        keys = json.loads(context) if str(context).startswith("[") else None
        keys = keys[0] if keys and isinstance(keys[0], list) else keys  # a dataclass nests its keys
        if spec["type"] is None:
            yield ()
        for key, child in zip(keys or range(len(children)), children, strict=True):
            yield from ((key, *rest) for rest in below(child))

    return [".".join(map(str, keys)) for keys in below(json.loads(tree)[1])]
