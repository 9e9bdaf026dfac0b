"""The one interface through which analyses see a model, whatever its form."""

from __future__ import annotations

import base64
import copy
import dataclasses
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from pipeline.core.errors import DeviceAbsentError, InputError, with_home
from pipeline.data.batch import Batch, Data
from pipeline.models import devices
from pipeline.models.deferred import Deferred
from pipeline.models.device_names import AUTO
from pipeline.models.layer_graph import Kind, LayerGraph, Tap
from pipeline.models.name_map import NameMap
from pipeline.models.quant_params import Quantizer, QuantParams
from pipeline.models.rescaling import Rescaling
from pipeline.models.runtime_names import built_in
from pipeline.models.scopes import Around

if TYPE_CHECKING:
    from pipeline.models.graph.model import GraphModel
    from pipeline.runtimes.base import Runtime
    from pipeline.runtimes.support import Support

Precision = Literal["float", "fake_quantized", "quantized"]
LeafRule = Callable[[nn.Module], bool]

PROVENANCE_ENTRY = "quantscope.json"  # in a saved graph
QAT_WEIGHTS_FILE = "model.float_weights"  # safetensors, named so that it is not taken for the model

# A million other samples match one of the most that are saved with a chance of 1 in 30,000.
SAVED_DIGEST_BYTES = 6
_FEWEST_DIGESTS, _MOST_DIGESTS = 128, 8192


@dataclass(frozen=True)
class Provenance:
    """How a model came to be. It is saved with the model."""

    precision: Precision = "float"
    fused: bool = False
    recipe: dict[str, Any] | None = None
    # The calls of each layer that the recipe left float.
    float_layers: dict[str, list[int]] = field(default_factory=dict)
    # Layer and call of those that compute on floats from int8 weights, whatever their input.
    float_arithmetic: tuple[tuple[str, int], ...] = ()
    quantization_id: str | None = None  # the same in every form of one quantized model
    tuned_weights_id: str | None = None  # set once QAT has moved the weights
    fitted_on: frozenset[bytes] = frozenset()  # digests of training and calibration samples
    fitted_on_more: bool = False  # its file had room for only some of them
    rescalings: tuple[Rescaling, ...] = ()  # channels that equalisation has scaled
    # Layer, call and bounds of each output whose range leaves out what the gate after it ignores.
    gated: tuple[tuple[str, int, float, float | None], ...] = ()
    guards: tuple[str, ...] = ()  # the input shapes for which the export is right
    cut: str | None = None  # of a network without its post-processing: where, in words
    made_for: str | None = None  # the runtime whose kernels the plan suits. None: onnxruntime

    def to_json(self, model_bytes: int) -> str:
        """Of `fitted_on` it keeps the lowest digests, a fair sample, in 0.4% of `model_bytes`."""
        digests = sorted({digest[:SAVED_DIGEST_BYTES] for digest in self.fitted_on})
        room = min(max(model_bytes // 2000, _FEWEST_DIGESTS), _MOST_DIGESTS)
        fields = vars(self) | {
            "fitted_on": base64.b64encode(b"".join(digests[:room])).decode(),
            "fitted_on_more": self.fitted_on_more or len(digests) > room,
            "rescalings": [item.to_plain() for item in self.rescalings],
        }
        optional = "cut", "gated", "float_arithmetic", "made_for"
        fields = {key: own for key, own in fields.items() if own or key not in optional}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Provenance:
        known = {item.name for item in dataclasses.fields(cls)}
        fields = {key: value for key, value in json.loads(text).items() if key in known}
        rescalings = tuple(map(Rescaling.from_plain, fields.pop("rescalings", ())))
        joined, size = base64.b64decode(fields.pop("fitted_on", "")), SAVED_DIGEST_BYTES
        fitted_on = frozenset(joined[n : n + size] for n in range(0, len(joined), size))
        guards = tuple(fields.pop("guards", ()))
        for key in ("gated", "float_arithmetic"):
            fields[key] = tuple(map(tuple, fields.get(key, ())))
        return cls(**fields, fitted_on=fitted_on, rescalings=rescalings, guards=guards)


@dataclass
class Trace:
    """Tensors from one batch, on the CPU and dequantized."""

    layers: dict[Tap, Tensor]
    outputs: dict[str, Tensor]
    before_rounding: dict[str, list[Tensor]] = field(default_factory=dict)  # where asked for


@dataclass(frozen=True)
class Weight:
    """A stored tensor as the layer uses it: dequantized, in torch's layout."""

    tensor: Tensor | Deferred
    step: Tensor | Callable[[], Tensor] | None = None
    is_buffer: bool = False  # not trained: a BatchNorm's running mean, a mask
    qparams: QuantParams | None = None  # for `values` as they are laid out here
    packed_bytes: int = 0  # of one that a kernel holds, and is neither a parameter nor a buffer

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def values(self) -> Tensor:
        """It may be worked out anew at each reading. Keep no more of them than you need."""
        return self.tensor.make() if isinstance(self.tensor, Deferred) else self.tensor

    @property
    def scale(self) -> Tensor | None:
        """It broadcasts against `values`."""
        return self.step() if callable(self.step) else self.step

    @staticmethod
    def rounded(values: Tensor | Deferred, qparams: QuantParams, packed_bytes: int = 0) -> Weight:
        values = values if isinstance(values, Deferred) else values.detach().cpu()
        like = values.like if isinstance(values, Deferred) else values
        step = None if qparams.scale is None else partial(qparams.scale_of, like)
        return Weight(values, step, False, qparams, packed_bytes)


@dataclass(frozen=True)
class ModuleUse:
    layer: str
    type: str
    calls: int
    inert: bool = False  # it changes no values, so it never gets a quantizer
    weights_read: bool = False  # by anyone, whether or not the module was called


class Model(ABC):
    """No method changes the model or the batch that it is given."""

    form: ClassVar[str]
    # Whether tapping makes the runtime optimise the graph anew, which may change its result.
    taps_recompile: ClassVar[bool] = False
    # Whether tools drop a ReLU in front of a quantizer that cuts at zero, and leave no trace.
    may_lack_relus: ClassVar[bool] = False
    # Whether it still holds the modules that it was written with. Export drops them.
    keeps_modules: ClassVar[bool] = False

    provenance: Provenance
    device: str = "cpu"
    name_map: NameMap = NameMap()  # applied where its layers and weights are paired
    why_no_layers: str | None = None  # set where only its inputs and outputs can be read

    @property
    def backend(self) -> Runtime:
        """What runs it."""
        return built_in("torch")

    @property
    def runtime(self) -> str:
        """The name of that, as rows give it."""
        return self.backend.name

    @property
    def support(self) -> Support:
        """What advice must keep to. A torch model has that of the runtime that it was made for."""
        made_for = self.runtime == "torch" and self.provenance.made_for
        runtime = built_in(made_for) if made_for else self.backend
        return runtime.support.for_recipe(self.provenance.recipe)

    @abstractmethod
    def run(self, batch: Batch) -> dict[str, Tensor]:
        """The model's outputs by path, on the CPU."""

    @abstractmethod
    def layer_graph(self, batch: Batch) -> LayerGraph:
        """The layers that run for this batch, and what feeds what."""

    @abstractmethod
    def trace(
        self, batch: Batch, taps: Collection[Tap], forced: Mapping[Tap, Tensor] | None = None
    ) -> Trace:
        """Run a batch and keep the tapped tensors.

        A tensor in `forced` takes the place of that layer's output once the output is recorded,
        so each later layer works on the forced inputs.
        """

    @abstractmethod
    def weights(self) -> dict[str, Weight]:
        """Stored tensors under the float model's names."""

    @abstractmethod
    def quantizers(self, batch: Batch) -> list[Quantizer]:
        """Every quantizer of activations or weights, in running order."""

    @abstractmethod
    def before_rounding(self, batch: Batch) -> dict[str, list[Tensor]]:
        """What each static activation quantizer gets for a batch, by its name: a tensor for each
        call, on the CPU. One that `rounds_in_kernel` shows its dequantized result instead."""

    def trace_unrounded(self, batch: Batch, taps: Collection[Tap]) -> Trace:
        """A trace with `before_rounding`. Without taps it may lack the outputs."""
        trace = self.trace(batch, taps) if taps else Trace({}, {})
        return dataclasses.replace(trace, before_rounding=self.before_rounding(batch))

    def computes_as(self, other: Model) -> bool:
        """Whether both are proven to give the very same tensors, so that one run serves both."""
        return other is self

    @abstractmethod
    def size_bytes(self) -> int:
        """The bytes of all stored tensors, at their stored precision."""

    @abstractmethod
    def content(self) -> Any:
        """The module or the file that holds its graph and weights, for a hash."""

    @abstractmethod
    def on(self, device: str) -> Model:
        """This model on a device. Raises DeviceAbsentError when it is not there."""

    @abstractmethod
    def save(self, folder: Path | str) -> Path:
        """Writes the model into a folder, or to a path that has its format's suffix."""

    @staticmethod
    def _file_to_save(folder: Path | str, suffix: str) -> Path:
        path = with_home(folder)
        if path.suffix.lower() != suffix or path.is_dir():
            if path.suffix.lower() in (".onnx", ".pt2", ".pte", ".pt") and not path.is_dir():
                raise InputError(
                    f"this model is saved as a {suffix} file, so it cannot be written to {path}. "
                    "Change the suffix. For ONNX, export a torch model with export_onnx first."
                )
            path /= f"model{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def scoped_call(
        self, batch: Batch, around: Around
    ) -> AbstractContextManager[Callable[[], Any]]:
        """A call that runs the kernels that are timed, with `around` making each torch call."""
        raise NotImplementedError(f"{self.runtime} makes no torch calls")

    def file_bytes(self) -> int | None:
        """The bytes of its file and side files, or those that `save` would write if that is cheap
        to know. A module has None: its checkpoint may hold more than the model."""
        return None

    def output_name(self, path: str) -> str:
        """What the model itself calls an output. A lone output's path is empty."""
        return path

    def layer_graph_over(self, data: Data) -> LayerGraph:
        """The layers that run for any of the batches."""
        return self.layer_graph(data.first())

    @property
    def fixed_batch_size(self) -> int | None:
        """The only batch size at which its layers can be traced, if there is one."""
        return None

    @property
    def side_files(self) -> Sequence[Path]:
        """The files beside its own that it was read from."""
        return ()

    @property
    def names_are_inferred(self) -> bool:
        """True when its layer names are worked out from traces, and so gain from `named_after`."""
        return False

    def named_after(self, others: Sequence[Model], batch: Batch) -> Model:
        """This model, with its layers and outputs named as those of the others."""
        return self

    def aliases(self) -> dict[str, str]:
        """The first path of each module that has several, by each of its others."""
        return {}

    def with_aliases(self, aliases: Mapping[str, str]) -> Model:
        """A graph that was exported elsewhere cannot tell that two paths are one module, but the
        module that it came from can."""
        return self

    def with_names(self, names: NameMap) -> Model:
        renamed = copy.copy(self)
        renamed.name_map = names
        return renamed

    def also_fitted_on(self, digests: Collection[bytes]) -> Model:
        """With more samples on record, for the models that are made from it."""
        noted, before = copy.copy(self), self.provenance
        noted.provenance = dataclasses.replace(before, fitted_on=before.fitted_on | set(digests))
        return noted

    def require_device(self, device: str) -> None:
        """Raise DeviceAbsentError when this model's runtime has no such device."""
        self.backend.require_device(device)

    def resolve_device(self, device: str) -> str:
        """For `auto`, the machine's GPU if this model can run there, or else the CPU."""
        if device != AUTO:
            return device
        best = devices.resolve(device)
        try:
            self.require_device(best)
        except DeviceAbsentError:
            return "cpu"
        return best

    def unload(self) -> None:  # noqa: B027
        """Ends any session of its runtime, which holds the weights once more."""

    def with_runtime(self, runtime: Runtime) -> Self:
        """This model on another runtime. A torch model stays with torch."""
        return self

    def with_options(self, **options: Any) -> Self:
        """This model under other options of its runtime, such as `session_options`."""
        return self.with_runtime(self.backend.with_options(**options))

    @property
    def simulated(self) -> bool:
        """True when quantization is imitated in float, so its time is not int8 speed."""
        return False

    @property
    @abstractmethod
    def has_half_weights(self) -> bool:
        """Whether it stores tensors in float16 or bfloat16."""

    @property
    def has_rounded_weights(self) -> bool:
        """Of a float model: whether a tool has rounded its weights, and left no other trace."""
        return False

    def source_graph(self) -> GraphModel | None:
        """Of a program: the torch graph that it was lowered from, and that simulates it."""
        return None

    def simulation(self) -> Model | None:
        """Of one on real kernels: the same model, computing in float just what it states."""
        return None

    @property
    def taps_are_slow(self) -> bool:
        """Whether reading its layers takes far longer than running a few samples."""
        return False

    def with_graph(self, graph: GraphModel, data: Data | None = None) -> Model:
        """Of one that has a `source_graph`: another graph, lowered as this one was, and checked on
        the `data` or else on the same samples."""
        raise NotImplementedError

    def qat_weights(self) -> Model | None:
        """The float model that has this one's weights from before they were rounded."""
        return None

    def parameter_count(self) -> int:
        weights = self.weights().values()
        return sum(weight.shape.numel() for weight in weights if not weight.is_buffer)

    def describe(self) -> dict[str, Any]:
        identity = self.provenance.quantization_id
        return {
            "form": self.form,
            "precision": self.provenance.precision,
            "size_bytes": self.size_bytes(),
            "file_bytes": self.file_bytes(),
            "simulated": self.simulated,
            "half_precision": self.has_half_weights,
            **({"rounded_weights": True} if self.has_rounded_weights else {}),
            **({"quantization_id": identity} if identity else {}),
            **({"cut": self.provenance.cut} if self.provenance.cut else {}),
        }

    def counted_calls(self) -> AbstractContextManager[Counter[nn.Module]]:
        """How often each of the modules that it keeps is called inside the block."""
        return nullcontext(Counter())

    def module_uses(self, batch: Batch, is_leaf: LeafRule | None = None) -> list[ModuleUse]:
        """Calls of each leaf module. An exported model no longer holds the unused ones."""
        modules = [member for member in self.layer_graph(batch).members() if member.is_module]
        calls = Counter(member.layer for member in modules)
        return [
            ModuleUse(layer, member.type, calls[layer], member.kind in (Kind.IDENTITY, Kind.MOVE))
            for layer, member in {member.layer: member for member in modules}.items()
        ]


def is_half(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 2


def along(per_channel: Tensor, values: Tensor, axis: int) -> Tensor:
    """A vector reshaped to broadcast along one axis of `values`."""
    axis %= max(values.ndim, 1)
    return per_channel.reshape([-1 if position == axis else 1 for position in range(values.ndim)])
