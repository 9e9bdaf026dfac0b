"""Recognises torch.ao's modules and kernels, and says which float layers they stand for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn

from pipeline.models.layer_graph import Kind, Parameters
from pipeline.models.naming import ROLES, fused_functions

FUNCTIONAL_METHODS = ("add", "add_relu", "add_scalar", "cat", "matmul", "mul", "mul_scalar")
_STUBS = ("QuantStub", "DeQuantStub", "Quantize", "DeQuantize")
_KINDS = {
    "ConvTranspose": Kind.CONV_TRANSPOSE,
    "Conv": Kind.CONV,
    "Linear": Kind.LINEAR,
    "BN": Kind.BATCH_NORM,
    "BatchNorm": Kind.BATCH_NORM,
}
_KERNEL_SUFFIXES = re.compile(r"_(dynamic|fp16|scalar|relu)(?=_|$)|(?<=batch_norm)\dd")


@cache
def _ao_class(own: type) -> str:
    names = (f"{base.__module__}.{base.__name__}" for base in own.__mro__)
    return next((name for name in names if name.startswith("torch.ao.")), "")


def ao_class(module: Any) -> str:
    """The full name of the module's class in torch.ao. Empty for any other module."""
    return _ao_class(module.__class__)


def ao_name(module: Any) -> str:
    return ao_class(module).rpartition(".")[2]


def is_stub(module: nn.Module) -> bool:
    return ao_name(module) in _STUBS


def is_functional(module: nn.Module) -> bool:
    """Whether it is a FloatFunctional or its converted form, which are used through methods."""
    return ao_name(module).endswith("Functional")


def is_layer(module: Any) -> bool:
    """Whether it is a fused, QAT or quantized module. Each counts as one layer, whatever it
    holds."""
    in_nn = ao_class(module).startswith("torch.ao.nn.")
    return in_nn and not is_stub(module) and not is_functional(module)


def is_converted(module: nn.Module) -> bool:
    name = ao_class(module)
    return ".quantized." in name and not name.endswith("FloatFunctional")


def is_reference(module: nn.Module) -> bool:
    """Whether `convert_to_reference_fx` made it. It has quantized weights, but float kernels."""
    return ".reference." in ao_class(module)


def is_dynamic(module: nn.Module) -> bool:
    return ".quantized.dynamic." in ao_class(module) and hasattr(module, "_weight_bias")


def layer_kind(module: Any) -> Kind | None:
    """The kind of a torch.ao layer, where its kernel's name would not tell."""
    name = ao_name(module) if is_layer(module) else ""
    return next((kind for start, kind in _KINDS.items() if name.startswith(start)), None)


def inner_batch_norm(module: nn.Module) -> Any:
    """The BatchNorm that a group fused for QAT keeps unfolded inside."""
    if "batch_norm" not in fused_functions(ao_name(module)):
        return None
    return module._modules.get("bn", module._modules.get("1"))


def first_layer(module: nn.Module) -> Any:
    """A fused container's first child. A fused QAT or quantized module is its own first layer."""
    return module._modules.get("0", module) if is_layer(module) else module


def layer_parameters(path: str, module: nn.Module) -> Parameters:
    layer = first_layer(module)
    if layer_kind(module) is Kind.BATCH_NORM:
        names = {
            role: f"{path}.{name}"
            for role, name in ROLES.items()
            if getattr(layer, name) is not None
        }
        return Parameters(**names, eps=layer.eps, computed=False)
    bias = layer.bias
    if callable(bias):  # `bias()` would unpack the weight as well
        bias = getattr(layer._packed_params, "_packed_params", layer._packed_params).bias()
    has_bias = bias is not None or inner_batch_norm(module) is not None
    return Parameters(f"{path}.weight", f"{path}.bias" if has_bias else None)


def is_kernel(function: Any) -> bool:
    name = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "")
    return isinstance(name, str) and name.startswith("quantized::")


def kernel_functions(name: str) -> list[str]:
    """The float functions that a quantized kernel stands for: for add_relu, add and relu."""
    if name.startswith(("relu", "leaky_relu")):
        return [name]
    return [_KERNEL_SUFFIXES.sub("", name), *(["relu"] if "_relu" in name else [])]


def sets_qparams(arguments: Sequence[Any], result: Any) -> bool:
    """Whether a call quantized its result with a scale and zero point among its arguments.

    ReLU6 and arithmetic with a number do not. They keep their input's parameters, or derive new
    ones.
    """
    if not isinstance(result, Tensor) or (scale := per_tensor_scale(result)) is None:
        return False
    numbers = [_as_number(argument) for argument in arguments]
    return any(
        given is not None and abs(given - scale) <= 1e-6 * scale and zero == result.q_zero_point()
        for given, zero in itertools.pairwise(numbers)
    )


def per_tensor_scale(tensor: Tensor) -> float | None:
    is_per_tensor = tensor.is_quantized and "per_tensor" in str(tensor.qscheme())
    return tensor.q_scale() if is_per_tensor else None


def _as_number(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_quantized:
        return float(value)
    return value if isinstance(value, int | float) else None
