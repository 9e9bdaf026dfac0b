"""A model's own `forward`, stopped at the cut."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from pipeline.core.errors import InputError
from pipeline.models.cut.finding import Call, Place, first_tensor, has_weights
from pipeline.models.eager.layout import join
from pipeline.models.eager.plain import copy_of
from pipeline.models.nested import flatten, map_tensors


class Stop(BaseException):
    """Ends a `forward` early. The model's own `except Exception` must not catch it."""


class _Stopping(nn.Module):
    """Re-raises `Stop` only after the module's call has returned, as tracers and hooks require."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)
        except Stop:
            return Stop

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (result := super().__call__(*args, **kwargs)) is Stop:
            raise Stop
        return result


@dataclass(frozen=True)
class Wiring:
    """How to call the model's `forward` so that it runs the network."""

    place: Place
    arguments: Any  # (args, kwargs), with placeholders for the tensors
    # The path of the images in `arguments`. None means that they are prepared already, and go
    # straight to the first layer.
    slot: str | None


class Network(nn.Module):
    """Mixed into the model's class, so that its layers keep their paths."""

    wiring: Wiring

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        results = {call: flatten(it) for call, it in self.body_results(images).items()}
        return {name: results[it.call][it.path] for name, it in self.wiring.place.outputs.items()}

    def body_results(self, images: Tensor) -> dict[Call, Any]:
        body, slot = self.wiring.place.body, self.wiring.slot
        results: dict[Call, Any] = {}

        def given(path: str, tensor: Tensor) -> Tensor:
            if path == slot:
                return images
            return tensor if tensor.device == images.device else tensor.to(images.device)

        def start(_: nn.Module, args: Any, kwargs: Any) -> Any:
            own = first_tensor((args, kwargs))[0]
            is_first = not results and slot is None
            return map_tensors((args, kwargs), lambda p, t: images if is_first and p == own else t)

        def keep(path: str, _: nn.Module, __: Any, result: Any) -> Any:
            call = Call(path, sum(it.path == path for it in results))
            results[call] = result
            return Stop if call == body[-1] else None

        args, kwargs = map_tensors(self.wiring.arguments, given)
        with ExitStack() as hooks, suppress(Stop):
            first = self.get_submodule(body[0].path)
            hooks.enter_context(
                first.register_forward_pre_hook(start, prepend=True, with_kwargs=True)
            )
            for path in dict.fromkeys(call.path for call in body):
                module = self.get_submodule(path)
                hooks.enter_context(module.register_forward_hook(partial(keep, path)))
            super().forward(*args, **kwargs)
        if list(results) != list(body):
            raise InputError(
                "the model calls different modules for different samples, so it has no one "
                "network to quantize. Set `model.cut` to a module that always runs."
            )
        return results


def network_of(whole: nn.Module, wiring: Wiring, prepared: dict[str, Any]) -> Network:
    """Builds the network, which shares the model's weights.

    `prepared` holds what the modules before the network returned in an earlier run.
    """
    network: Any = _mixed(Network, _pruned(whole, "", wiring.place, prepared, {}))
    network._forward_pre_hooks.clear()  # they expect the whole model's arguments
    network.wiring = wiring
    return network


def _pruned(
    module: nn.Module, path: str, place: Place, prepared: dict[str, Any], made: dict[Any, nn.Module]
) -> nn.Module:
    """Copies a module so that the parts that the network does not run count in no figure.

    Those parts remain as plain attributes, because `forward` may still refer to them.
    """
    shell, last = _shell(module), place.body[-1].path
    own, body = vars(shell), {call.path for call in place.body}
    if _holds(path, [last]):
        shell._forward_hooks.clear()  # `forward` stops early, so these hooks would get no result
    changed = [last, *prepared, *place.after]
    for name, child in module._modules.items():
        inner = join(path, name)
        if child is None or child in made:  # a shared module is known by its first path
            shell._modules[name] = made.get(child)
            continue
        new = child
        if inner in body:
            new = _shell(child) if inner == last else child
        elif inner in prepared:
            own[name] = _returning(prepared[inner])
        elif _holds(inner, [*place.inside, *prepared]):
            new = _pruned(child, inner, place, prepared, made) if _holds(inner, changed) else child
        elif _holds(inner, [*place.after]):
            own[name] = copy_of(child).to("meta") if has_weights(child) else child
        if name in own:
            del shell._modules[name]
        else:
            stops = inner in place.inside and _holds(inner, [last])
            shell._modules[name] = made[child] = _mixed(_Stopping, new) if stops else new
    return shell


def _shell(module: nn.Module) -> nn.Module:
    """A shallow copy that shares the submodules and weights, but not the dicts that list them."""
    shell = copy.copy(module)
    tables = {name: it for name, it in vars(shell).items() if isinstance(it, dict | set)}
    vars(shell).update({name: copy.copy(it) for name, it in tables.items()})
    return shell


def _mixed(mixin: type[nn.Module], shell: nn.Module) -> nn.Module:
    own = type(shell)
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
    shell.__class__ = type(own.__name__, (mixin, own), names)
    return shell


def _holds(path: str, others: Sequence[str]) -> bool:
    return not path or any(f"{other}.".startswith(f"{path}.") for other in others)


def _returning(result: Any) -> Callable[..., Any]:
    return lambda *_, **__: result
