"""A model in three parts: its preparation of each image, its network, and its post-processing."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from pipeline.core.errors import InputError, describe
from pipeline.data.batch import Batch, Data, Source
from pipeline.models.base import Model
from pipeline.models.cut.finding import Call, Output, Tape, first_tensor, has_weights, tensors_of
from pipeline.models.cut.network import Stop, Wiring, network_of
from pipeline.models.eager import EagerModel
from pipeline.models.eager.failure import located
from pipeline.models.nested import flatten, map_tensors
from pipeline.models.state import frozen, replaced, state_summary, to_cpu

Inputs = Sequence[Tensor]  # the inputs of one sample, as the whole model takes them

_MOST_TRIED = 8  # samples. A model may skip its NMS when no box is above the threshold
_plain: weakref.WeakSet[Model] = weakref.WeakSet()  # models that are known not to be detectors


def find_cut(model: Model, data: Data) -> Cut | None:
    """Finds where to cut a detector that selects its own boxes. Returns None for any other
    model."""
    if not isinstance(model, EagerModel) or model.provenance.cut or model.cut is False:
        return None
    if not asked_cut(model):
        takes_images = any(len(shape) == 3 for shape in data.source.shapes(data.indices[0]))
        if model in _plain or not takes_images or model.provenance.precision != "float":
            return None
    # Every stage asks, so the cut is cached. It refers to the model, which rules out a weak table.
    kept = vars(model).get("_found_cut")
    if kept and kept[0] == _state(model, data):
        return cast(Cut, kept[1])
    with torch.random.fork_rng([]):
        cut = _found(model, replace(data, indices=data.indices[:_MOST_TRIED], batch_size=1))
    if cut:
        vars(model)["_found_cut"] = _state(model, data), cut
    return cut


def asked_cut(model: Model) -> str | None:
    """The module that the user named in `model.cut`, if any."""
    cut = model.cut if isinstance(model, EagerModel) else None
    return cut if isinstance(cut, str) and cut != "auto" else None


def _state(model: EagerModel, data: Data) -> Any:
    return id(model), model.cut, data.source.names, state_summary(model.module)


def _found(model: EagerModel, samples: Data) -> Cut | None:
    asked = asked_cut(model)
    for sample in samples:
        try:
            tape, takes_list = _first_run(model, sample)
        except Exception:  # the stage that runs the model will report this error
            if asked:
                model.run(sample)
                raise
            return None
        if asked or tape.is_detector:
            try:
                return Cut(
                    model, tape, asked, takes_list, [sample, *itertools.islice(samples, 1, 2)]
                )
            except Exception as error:
                cause = describe(error).strip()
                cause += "" if cause.endswith((".", "?")) else "."
                where = f"after {asked}" if asked else "before its post-processing"
                raise InputError(
                    f"the model cannot be cut {where}: {cause} Name the last module of its network "
                    "with model.cut=MODULE. model.cut=false keeps it whole, to run in torch alone."
                ) from error
        if not tape.selections():
            break
    _plain.add(model)
    return None


class Cut:
    """A model split into its parts. Creating one checks that they give the whole model's result."""

    def __init__(
        self,
        whole: EagerModel,
        tape: Tape,
        after: str | None,
        takes_list: bool,
        samples: list[Batch],
    ) -> None:
        self.whole, self.place = whole, tape.find_place(after)
        self._first, self._takes_list = samples[0], takes_list
        self.sources: dict[Source, Source] = {}  # reused, so that analyses share their runs
        self._blanks: dict[torch.Size, dict[Call, Any]] = {}
        self._position = _images_at(self._first)
        pair = Tape(whole.module)
        with frozen(whole.module), suppress(Exception):  # post-processing may need a batch of one
            pair.run(*_arguments(whole, self._first.resized(2), takes_list))
        # A loop over the images would fix the batch size of a graph, so it stays in Python too.
        self.prepares = takes_list or pair.steps_before_layers != tape.steps_before_layers
        provenance = replace(whole.provenance, cut=self._description())
        self._module = self._network_module()
        self.network = EagerModel(self._module, provenance)
        self.network.name_map = whole.name_map
        self._check([[tensor[0] for tensor in batch.inputs] for batch in samples])

    def prepared(self, inputs: Inputs) -> Tensor:
        """The network's input for one sample."""
        if not self.prepares:
            return inputs[self._position]
        found = []

        def stop(_: nn.Module, *arguments: Any) -> None:
            found.append(first_tensor(arguments)[1])
            raise Stop

        first = self.whole.module.get_submodule(self.place.body[0].path)
        hook = first.register_forward_pre_hook(stop, prepend=True, with_kwargs=True)
        with hook, frozen(self.whole.module), suppress(Stop):
            self._call(inputs)
        return to_cpu(found[0][0])

    def finished(self, outputs: Mapping[str, Tensor], batch: Batch) -> list[dict[str, Tensor]]:
        """Runs the post-processing on the network's `outputs`, and returns each sample's results by
        path.

        The network does not run again. Gradients flow back to the outputs that require them.
        """
        blanks, results = self._blanks_for(batch.inputs[0]), []
        wants_gradients = any(it.requires_grad for it in outputs.values())
        with frozen(self.whole.module), torch.set_grad_enabled(wants_gradients):
            for row, inputs in enumerate(batch.originals):
                forced = {it: outputs[name][row, None] for name, it in self.place.outputs.items()}
                with ExitStack() as stand_ins:
                    for path in {call.path for call in blanks}:
                        module = self.whole.module.get_submodule(path)
                        forward = _answering(path, module.forward, blanks, forced)
                        stand_ins.enter_context(replaced(module, "forward", forward))
                    results.append(tensors_of(self._call(inputs)))
        return results

    def _call(self, inputs: Inputs) -> Any:
        batch = Batch(
            tuple(it[None] for it in inputs), self._first.names, None, self._first.scalars
        )
        args, kwargs = _arguments(self.whole, batch, self._takes_list)
        try:
            return self.whole.module(*args, **kwargs)
        except Exception:
            with located(self.whole.layout(), batch):
                raise

    def _blanks_for(self, images: Tensor) -> dict[Call, Any]:
        """Zero tensors in the shapes that each call of the body returns for one image of this
        size."""
        if (shape := images.shape[1:]) not in self._blanks:
            (zeros,), _ = self.network.bind(Batch((images.new_zeros(1, *shape),)))
            with frozen(self._module):
                results = self._module.body_results(zeros)
            self._blanks[shape] = {call: map_tensors(it, _blank) for call, it in results.items()}
        return self._blanks[shape]

    def _network_module(self) -> Any:
        root, prepared = self.whole.module, {}
        arguments = map_tensors(_arguments(self.whole, self._first, self._takes_list), _blank)
        if not self.prepares:
            marked = replace(self._first, inputs=tuple(map(torch.zeros_like, self._first.inputs)))
            marked.inputs[self._position].fill_(1)
            slot = next(path for path, it in flatten(self.whole.bind(marked)).items() if it.any())
            return network_of(root, Wiring(self.place, arguments, slot), {})
        with ExitStack() as hooks:
            for path in self.place.before:
                keep = partial(lambda path, *call: prepared.update({path: call[-1]}), path)
                hooks.enter_context(root.get_submodule(path).register_forward_hook(keep))
            self.prepared([torch.zeros_like(it[0]) for it in self._first.inputs])
        return network_of(root, Wiring(self.place, arguments, None), prepared)

    def _check(self, samples: Sequence[Inputs]) -> None:
        for inputs in samples:
            with frozen(self.whole.module):
                expected = tensors_of(self._call(inputs))
            batch = Batch((self.prepared(inputs)[None],), originals=(tuple(inputs),))
            (found,) = self.finished(self.network.run(batch), batch)
            if found.keys() != expected.keys() or not all(
                _is_close(found[path], it) for path, it in expected.items()
            ):
                raise InputError(
                    "running its network and then the rest gives other results than the whole model"
                )
        for name, tensor in self.network.run(batch.resized(2)).items():
            if tensor.shape[:1] != (2,):
                raise InputError(f"the first axis of {name} does not count the batch's images")

    def _description(self) -> str:
        place, modules = self.place, dict(self.whole.module.named_modules())
        takes = "the model's own input"
        if self.prepares:
            takes = (
                f"images as {', '.join(_outermost(place.before)) or 'its forward'} prepares them"
            )
        left = _outermost([path for path in sorted(place.after) if has_weights(modules[path])])
        count = sum(it.numel() for path in left for it in modules[path].parameters())
        layers = f", with the {count:,} parameters of {', '.join(left)}," if left else ""
        return (
            f"the model is cut after {place.body[-1].path}: what follows{layers} stays in float "
            f"Python. The saved files take {takes}, and give {', '.join(place.outputs)}. "
            "Timings and sizes cover that network alone"
        )


def _first_run(model: EagerModel, batch: Batch) -> tuple[Tape, bool]:
    """Records one run. Also returns whether the model takes its images as a list."""
    parameters = inspect.signature(model.module.forward).parameters.values()
    says_list = any("list" in str(it.annotation).lower() for it in itertools.islice(parameters, 1))

    def run(takes_list: bool) -> tuple[Tape, bool]:
        tape = Tape(model.module)
        with frozen(model.module):
            tape.run(*_arguments(model, batch, takes_list))
        return tape, takes_list

    try:
        return run(says_list)
    except Exception:
        return run(not says_list)


def _arguments(model: EagerModel, batch: Batch, takes_list: bool) -> Any:
    arguments = model.bind(batch)
    if not takes_list:
        return arguments
    as_list: Any = lambda _, it: list(it) if it.ndim == 4 else it  # noqa: E731
    return map_tensors(arguments, as_list)


def _images_at(batch: Batch) -> int:
    return next((position for position, it in enumerate(batch.inputs) if it.ndim == 4), 0)


def _answering(
    path: str, own: Callable[..., Any], blanks: dict[Call, Any], forced: Mapping[Output, Tensor]
) -> Callable[..., Any]:
    """A `forward` that returns the stored outputs for the network's calls, without computing."""
    calls: Iterator[Call] = (Call(path, number) for number in itertools.count())

    def forward(*args: Any, **kwargs: Any) -> Any:
        if (call := next(calls)) not in blanks:
            return own(*args, **kwargs)
        return map_tensors(
            blanks[call], lambda inner, it: forced.get(Output(call, inner), it).to(it).clone()
        )

    return forward


def _blank(_: str, tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)


def _is_close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 1e-4, 1e-5, equal_nan=True)


def _outermost(paths: Sequence[str]) -> list[str]:
    unique = list(dict.fromkeys(paths))
    return [path for path in unique if not any(path.startswith(f"{it}.") for it in unique)]
