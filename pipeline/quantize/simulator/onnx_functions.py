"""ONNX operators as torch functions, so that gradients pass through them.

Each takes the node's inputs and then its attributes, under ONNX's names. Rare attributes are left
out: a function is used only if it gives the same result as the runtime.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.quantize.simulator import onnx_attention

_Ints = Sequence[int]
_FLOATS = {1: torch.float32, 10: torch.float16, 11: torch.float64}  # by ONNX's number


def pads_of(sizes: Sequence[Any], kernel: _Ints, given: Mapping[str, Any]) -> list[int] | None:
    """The padding of a conv or a pool with these attributes. None if it depends on a dynamic
    size."""
    mode, ones = given.get("auto_pad", ""), [1] * len(kernel)
    if not mode.startswith("SAME"):
        return list(given.get("pads", [0] * 2 * len(kernel)))
    totals, strides, dilations = [], given.get("strides", ones), given.get("dilations", ones)
    for size, width, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        if stride > 1 and not isinstance(size, int):
            return None
        totals.append(max(dilation * (width - 1) - (0 if stride == 1 else (size - 1) % stride), 0))
    less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def _padded(x: Tensor, kernel: _Ints, given: Any, value: float = 0.0) -> tuple[Tensor, Any]:
    """Applies uneven padding to `x`. Even padding is returned, for the operator itself to apply."""
    pads: Any = pads_of(x.shape[2:], kernel, given)
    before, after = list(pads[: len(pads) // 2]), list(pads[len(pads) // 2 :])
    return (x, before or 0) if before == after else (_pad(x, pads, value), 0)


def _pad(x: Tensor, pads: Any, value: Any = None, mode: str = "constant") -> Tensor:
    pads = _ints(pads)
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    sides = [side for pair in reversed(pairs) for side in pair]
    if mode == "constant":
        return functional.pad(x, sides, value=0 if value is None else float(value))
    return functional.pad(x, sides[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _conv(x: Tensor, w: Tensor, b: Any = None, *, group: int = 1, **given: Any) -> Tensor:
    x, padding = _padded(x, w.shape[2:], given)
    if x.ndim == 4:  # about a third faster
        x = x.contiguous(memory_format=torch.channels_last)
    conv = getattr(functional, f"conv{x.ndim - 2}d")
    return conv(x, w, b, given.get("strides", 1), padding, given.get("dilations", 1), group)


def _conv_transpose(
    x: Tensor, w: Tensor, b: Any = None, *, pads: _Ints = (), group: int = 1, **given: Any
) -> Tensor:
    conv = getattr(functional, f"conv_transpose{x.ndim - 2}d")
    strides, extra = given.get("strides", 1), given.get("output_padding", 0)
    return _pad(conv(x, w, b, strides, 0, extra, group, given.get("dilations", 1)), -_tensor(pads))


def _gemm(a: Tensor, b: Tensor, c: Any = None, **given: Any) -> Tensor:
    product = (a.T if given.get("transA") else a) @ (b.T if given.get("transB") else b)
    product = product * given.get("alpha", 1)
    return product if c is None else product + c * given.get("beta", 1)


def _max_pool(x: Tensor, *, kernel_shape: _Ints, **given: Any) -> Tensor:
    x, padding = _padded(x, kernel_shape, given, -math.inf)
    strides, dilations = given.get("strides", 1), given.get("dilations", 1)
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return pool(x, kernel_shape, strides, padding, dilations, bool(given.get("ceil_mode")))


def _average_pool(x: Tensor, *, kernel_shape: _Ints, **given: Any) -> Tensor:
    x, padding = _padded(x, kernel_shape, given)
    flags = (bool(given.get(name)) for name in ("ceil_mode", "count_include_pad"))
    pool = getattr(functional, f"avg_pool{x.ndim - 2}d")
    return pool(x, kernel_shape, given.get("strides", 1), padding, *flags)


def _reduce(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Any = None, *, keepdims: int = 1, **_: Any) -> Tensor:
        return function(x, dim=_ints(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduced


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[at] for at, n in enumerate(_ints(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(_ints(axes))
    return functools.reduce(torch.unsqueeze, sorted(n % rank for n in _ints(axes)), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    index = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(_ints(starts), _ints(ends), strict=True)):
        step = 1 if steps is None else _ints(steps)[n]
        index[n if axes is None else _ints(axes)[n]] = slice(start, end, step)
    return x[tuple(index)]


def _split(x: Tensor, split: Any = None, *, axis: int = 0, outputs: int, **_: Any) -> Any:
    return x.chunk(outputs, axis) if split is None else x.split(_ints(split), axis)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, indices.flatten().long() % x.shape[axis])
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **given: Any) -> Any:
    if sizes is None:
        sizes = (torch.tensor(x.shape) * scales).long()
    mode, size = given.get("mode", "nearest"), _ints(sizes)[2 - x.ndim :]
    if mode == "nearest":
        return functional.interpolate(x, size)
    corners = given.get("coordinate_transformation_mode") == "align_corners"
    return functional.interpolate(
        x, size, None, ["", "bi", "tri"][x.ndim - 3] + mode, align_corners=corners
    )


def _layer_norm(x: Tensor, w: Tensor, b: Any = None, *, axis: int = -1, **given: Any) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], w, b, given.get("epsilon", 1e-5))


def _batch_norm(x: Tensor, w: Tensor, b: Tensor, mean: Tensor, var: Tensor, **given: Any) -> Any:
    return functional.batch_norm(x, mean, var, w, b, eps=given.get("epsilon", 1e-5))


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    is_torchs = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5
    return functional.hardsigmoid(x) if is_torchs else (x * alpha + beta).clamp(0, 1)


def _clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    ends = (-math.inf if low is None else float(low), math.inf if high is None else float(high))
    return functional.hardtanh(x, *ends)


def _ints(value: Any) -> list[int]:
    return [] if value is None else _tensor(value).flatten().tolist()


def _tensor(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.int64)


_AS_IN_TORCH = "Abs Add Cos Div Erf Exp Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sin Sqrt Sub"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(torch, op.lower()) for op in (*_AS_IN_TORCH.split(), "Tanh", "Where")},
    **{op: getattr(functional, op.lower()) for op in ("HardSwish", "Mish", "Softplus")},
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, to, **_: x.to(_FLOATS.get(to, x.dtype)),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": lambda x, blocksize, **_: functional.pixel_shuffle(x, blocksize),
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Elu": functional.elu,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _ints(shape))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices % x.shape[axis]),
    "Gelu": functional.gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": _hard_sigmoid,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, w, b, epsilon=1e-5: functional.group_norm(
        x, len(w), w, b, epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Pad": _pad,
    "PRelu": lambda x, slope: x.where(x > 0, x * slope),
    "ReduceL2": _reduce(torch.linalg.vector_norm),
    "ReduceMax": _reduce(torch.amax),
    "ReduceMean": _reduce(torch.mean),
    "ReduceSum": _reduce(torch.sum),
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_ints(axes)),
    "Sum": lambda *parts: functools.reduce(torch.add, parts),
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "Tile": lambda x, repeats: x.repeat(_ints(repeats)),
    "Transpose": lambda x, perm=(): x.permute(*perm or reversed(range(x.ndim))),
    "Unsqueeze": _unsqueeze,
    # onnxruntime's own, which its tools put into transformers.
    "BiasGelu": lambda x, bias: functional.gelu(x + bias),
    "FastGelu": lambda x, bias=0: functional.gelu(x + bias, approximate="tanh"),
    "QuickGelu": lambda x, alpha=1.702: x * (alpha * x).sigmoid(),
    **onnx_attention.FUNCTIONS,
}
