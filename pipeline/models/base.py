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

PROVENANCE_ENTRY = "quantscope.json"  # the name of the provenance inside a saved .pt2

# With this many bytes and the most digests that are saved, the chance of a false match among a
# million other samples is 1 in 30,000.
SAVED_DIGEST_BYTES = 6
_FEWEST_DIGESTS, _MOST_DIGESTS = 128, 8192


@dataclass(frozen=True)
class Provenance:
    """Records how a model was made. It is saved with the model."""

    precision: Precision = "float"
    fused: bool = False
    recipe: dict[str, Any] | None = None
    # For each layer, the calls that the recipe left in float.
    float_layers: dict[str, list[int]] = field(default_factory=dict)
    # The (layer, call) pairs that store int8 weights but compute in float, whatever their input.
    float_arithmetic: tuple[tuple[str, int], ...] = ()
    quantization_id: str | None = None  # the same in every form of one quantized model
    tuned_weights_id: str | None = None  # set once QAT has changed the weights
    fitted_on: frozenset[bytes] = frozenset()  # digests of training and calibration samples
    fitted_on_more: bool = False  # true if the saved file holds only some of the digests
    rescalings: tuple[Rescaling, ...] = ()  # channels that equalisation has scaled
    # The layer, call and bounds of each output whose range was narrowed because the activation
    # after it ignores the values outside.
    gated: tuple[tuple[str, int, float, float | None], ...] = ()
    guards: tuple[str, ...] = ()  # the input shapes for which the export is valid
    cut: str | None = None  # says where the post-processing was cut off, if it was
    made_for: str | None = None  # the runtime that it was quantized for. None means onnxruntime

    def to_json(self, model_bytes: int) -> str:
        """Serializes the record.

        It keeps only the lowest digests of `fitted_on`, which are a fair sample, so that they take
        about 0.4% of `model_bytes`.
        """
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
    before_rounding: dict[str, list[Tensor]] = field(default_factory=dict)  # only if requested


@dataclass(frozen=True)
class Weight:
    """A stored tensor as the layer uses it: dequantized, in torch's layout."""

    tensor: Tensor | Deferred
    step: Tensor | Callable[[], Tensor] | None = None
    is_buffer: bool = False  # true if it is not trained, such as a running mean or a mask
    qparams: QuantParams | None = None  # these apply to `values` in the layout that it has here
    # Its size, if a kernel holds it in packed form and not as a parameter or buffer.
    packed_bytes: int = 0

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    @property
    def values(self) -> Tensor:
        """The tensor, which may be recomputed on each access. Avoid keeping many of them in
        memory."""
        return self.tensor.make() if isinstance(self.tensor, Deferred) else self.tensor

    @property
    def scale(self) -> Tensor | None:
        """The quantization step, in a shape that broadcasts against `values`. None if it is
        float."""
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
    inert: bool = False  # the module changes no values, so it never gets a quantizer
    weights_read: bool = False  # any code read its weights, even if the module was not called


class Model(ABC):
    """A model in any form. No method changes the model or the batch that it is given."""

    form: ClassVar[str]
    # Whether reading a layer's output makes the runtime optimise the graph again, which may change
    # the result.
    taps_recompile: ClassVar[bool] = False
    # Whether tools may silently drop a ReLU in front of a quantizer whose range starts at zero.
    may_lack_relus: ClassVar[bool] = False
    # Whether the model still has its original nn.Modules. Exporting drops them.
    keeps_modules: ClassVar[bool] = False

    provenance: Provenance
    device: str = "cpu"
    name_map: NameMap = NameMap()  # applied when layers and weights are paired with another model's
    why_no_layers: str | None = None  # the reason, if only its inputs and outputs can be read

    @property
    def backend(self) -> Runtime:
        """The runtime that runs this model."""
        return built_in("torch")

    @property
    def runtime(self) -> str:
        """The runtime's name, as it appears in tables."""
        return self.backend.name

    @property
    def support(self) -> Support:
        """What the runtime can run, which limits the advice that can be given.

        For a torch model, this is the runtime that the model was quantized for.
        """
        made_for = self.runtime == "torch" and self.provenance.made_for
        runtime = built_in(made_for) if made_for else self.backend
        return runtime.support.for_recipe(self.provenance.recipe)

    @abstractmethod
    def run(self, batch: Batch) -> dict[str, Tensor]:
        """The model's outputs by path, on the CPU."""

    @abstractmethod
    def layer_graph(self, batch: Batch) -> LayerGraph:
        """The layers that run for this batch, and the connections between them."""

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
        """The stored tensors, under the names that they have in the float model."""

    @abstractmethod
    def quantizers(self, batch: Batch) -> list[Quantizer]:
        """Every activation and weight quantizer, in execution order."""

    @abstractmethod
    def before_rounding(self, batch: Batch) -> dict[str, list[Tensor]]:
        """The input of each static activation quantizer for a batch, by the quantizer's name.

        There is one CPU tensor for each call. A quantizer with `rounds_in_kernel` has no input that
        can be read, so it gives its dequantized output.
        """

    def trace_unrounded(self, batch: Batch, taps: Collection[Tap]) -> Trace:
        """A trace that also has `before_rounding`. If `taps` is empty, it may have no outputs."""
        trace = self.trace(batch, taps) if taps else Trace({}, {})
        return dataclasses.replace(trace, before_rounding=self.before_rounding(batch))

    def computes_as(self, other: Model) -> bool:
        """Whether both models provably give identical tensors, so that one run serves both."""
        return other is self

    @abstractmethod
    def size_bytes(self) -> int:
        """The bytes of all stored tensors, at their stored precision."""

    @abstractmethod
    def content(self) -> Any:
        """The module or file that holds the graph and weights, for hashing."""

    @abstractmethod
    def on(self, device: str) -> Model:
        """This model on another device. Raises DeviceAbsentError if the device is missing."""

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
        """Yields a function that runs the same kernels as a timing, with each torch call going
        through `around`."""
        raise NotImplementedError(f"{self.runtime} makes no torch calls")

    def file_bytes(self) -> int | None:
        """The size on disk, including side files.

        For an unsaved model it is the size that `save` would write, if that is cheap to compute.
        For a module it is None, because a checkpoint may hold more than the model.
        """
        return None

    def output_name(self, path: str) -> str:
        """The model's name for the output at `path`. A single output has an empty path."""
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
        """The other files that the model was read from, such as external weights."""
        return ()

    @property
    def names_are_inferred(self) -> bool:
        """Whether the layer names are guessed from a foreign file, so `named_after` can improve
        them."""
        return False

    def named_after(self, others: Sequence[Model], batch: Batch) -> Model:
        """This model, with its layers and outputs named to match those of `others`."""
        return self

    def aliases(self) -> dict[str, str]:
        """For modules that have several paths, maps each later path to the first."""
        return {}

    def with_aliases(self, aliases: Mapping[str, str]) -> Model:
        """This model with the `aliases` of its source module.

        A graph that was exported elsewhere cannot tell that two paths lead to the same module.
        """
        return self

    def with_names(self, names: NameMap) -> Model:
        renamed = copy.copy(self)
        renamed.name_map = names
        return renamed

    def also_fitted_on(self, digests: Collection[bytes]) -> Model:
        """A copy that also records these samples as used for fitting. Derived models inherit
        them."""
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
        """Closes any runtime session, which holds a second copy of the weights."""

    def with_runtime(self, runtime: Runtime) -> Self:
        """This model on another runtime. A torch model stays with torch."""
        return self

    def with_options(self, **options: Any) -> Self:
        """This model under other options of its runtime, such as `session_options`."""
        return self.with_runtime(self.backend.with_options(**options))

    @property
    def simulated(self) -> bool:
        """Whether quantization is only simulated in float, so that its time is not int8 speed."""
        return False

    @property
    @abstractmethod
    def has_half_weights(self) -> bool:
        """Whether it stores tensors in float16 or bfloat16."""

    @property
    def has_rounded_weights(self) -> bool:
        """Whether this float model's weights lie on a quantization grid, with no other sign of
        it."""
        return False

    def source_graph(self) -> GraphModel | None:
        """For a lowered program, the torch graph that it came from, which also simulates it."""
        return None

    def simulation(self) -> Model | None:
        """For a model on real kernels, the same model with its quantization simulated in float."""
        return None

    @property
    def taps_are_slow(self) -> bool:
        """Whether reading its layers takes far longer than running a few samples."""
        return False

    def with_graph(self, graph: GraphModel, data: Data | None = None) -> Model:
        """Lowers another graph in the way that this model's `source_graph` was lowered.

        The result is checked on `data` or, without it, on the samples that this model was checked
        on.
        """
        raise NotImplementedError

    def qat_weights(self) -> Model | None:
        """The float model that holds this model's weights from after QAT and before
        quantization."""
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
        """Counts how often each of the model's modules is called inside the `with` block."""
        return nullcontext(Counter())

    def module_uses(self, batch: Batch, is_leaf: LeafRule | None = None) -> list[ModuleUse]:
        """How often each leaf module is called. An exported model no longer has its unused
        modules."""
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
