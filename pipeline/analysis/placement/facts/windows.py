"""Facts of convolutions and pools: kernels, groups, strides, dilations and padding."""

from __future__ import annotations

import math

from pipeline.analysis.placement.facts.registry import fact
from pipeline.analysis.placement.facts.tensors import round_up
from pipeline.analysis.placement.ops import Op

_DEEP_VOLUME = 4096  # of D×C, above which a 3D conv's rows are aligned


def _spatial(op: Op, name: str) -> list[int]:
    return list(op.attributes.get(name) or [1] * (len(op.shape(0)) - 2))


def _window(op: Op) -> list[int]:
    return list(op.attributes.get("kernel_shape") or op.shape(1)[2:])


def _implied_padding(op: Op) -> list[int]:
    """What `auto_pad` or `output_shape` comes to, with the odd one at the end."""
    wide, narrow = op.shape(0)[2:], op.outputs[0].shape[2:]
    if op.type == "ConvTranspose":
        wide, narrow = narrow, wide
    extra = output_padding(op) or [0] * len(wide)
    axes = zip(wide, narrow, _spatial(op, "strides"), _window(op), dilation(op), extra, strict=True)
    totals = [max((n - 1) * s + (k - 1) * d + 1 + e - w, 0) for w, n, s, k, d, e in axes]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


@fact
def kernel(op: Op) -> list[int]:
    """kernel size"""
    return _window(op)[-2:]


@fact
def kernel_area(op: Op) -> int:
    """kernel H×W"""
    return math.prod(kernel(op))


@fact
def kernel_volume(op: Op) -> int:
    """kernel C×H×W"""
    return math.prod(op.shape(1)[1:])


@fact
def kernel_depth(op: Op) -> int:
    """kernel depth"""
    return _window(op)[-3]


@fact
def kernel_depth_channels(op: Op) -> int:
    """kernel depth × input channels"""
    return kernel_depth(op) * op.shape(0)[1]


@fact
def aligned_volume(op: Op) -> int | None:
    """input C×D×H×W with W aligned to 256"""
    _, c, d, h, w = op.shape(0)
    return c * d * h * round_up(w, 256) if c * d > _DEEP_VOLUME else None


@fact
def groups(op: Op) -> int:
    """number of groups"""
    return int(op.attributes.get("group", 1))


@fact
def group_inputs(op: Op) -> int:
    """input channels per group"""
    return op.shape(0)[1] // groups(op)


@fact
def group_outputs(op: Op) -> int:
    """output channels per group"""
    return op.outputs[0].shape[1] // groups(op)


@fact
def stride(op: Op) -> list[int]:
    """stride"""
    return _spatial(op, "strides")[-2:]


@fact
def largest_stride(op: Op) -> int:
    """largest stride"""
    return max(stride(op))


@fact
def stride_excess(op: Op) -> int:
    """height stride minus width stride"""
    return stride(op)[0] - stride(op)[-1]


@fact
def dilation(op: Op) -> list[int]:
    """dilation"""
    return _spatial(op, "dilations")


@fact
def dilation_is_power_of_2(op: Op) -> list[bool]:
    """dilation by a power of 2"""
    return [step.bit_count() == 1 for step in dilation(op)]


@fact
def dilation_excess(op: Op) -> int:
    """height dilation minus width dilation"""
    return dilation(op)[0] - dilation(op)[-1]


@fact
def dilation_over_stride(op: Op) -> list[int]:
    """remainder of dilation over stride"""
    return [d % s for d, s in zip(dilation(op), _spatial(op, "strides"), strict=True)]


@fact
def input_over_dilation(op: Op) -> list[int]:
    """remainder of the input's side over the dilation"""
    return [side % d for side, d in zip(op.shape(0)[2:], dilation(op), strict=True)]


@fact
def is_dilated(op: Op) -> bool:
    """dilated"""
    return max(dilation(op)) > 1


@fact
def is_grouped(op: Op) -> bool:
    """grouped, and not depthwise"""
    return groups(op) > 1 and group_inputs(op) > 1


@fact
def is_plain(op: Op) -> bool:
    """neither grouped nor dilated"""
    return groups(op) == 1 and not is_dilated(op)


@fact
def padding(op: Op) -> list[int]:
    """padding"""
    if op.type == "Pad":
        return list(op.setting("pads", 1) or [])
    is_same = str(op.attributes.get("auto_pad")).startswith("SAME")
    if is_same or "output_shape" in op.attributes:
        return _implied_padding(op)
    return list(op.attributes.get("pads", []))


@fact
def padding_excess(op: Op) -> list[int]:
    """padding beyond (kernel − 1) / 2"""
    return [pad - (k - 1) // 2 for pad, k in zip(padding(op), kernel(op) * 2, strict=False)]


@fact
def padding_over_strides(op: Op) -> list[int]:
    """padding beyond kernel / stride (or at it, for an odd stride)"""
    allowed = [(k - s % 2) // s for k, s in zip(kernel(op), stride(op), strict=True)]
    return [pad - most for pad, most in zip(padding(op), allowed * 2, strict=False)]


@fact
def depth_padding_excess(op: Op) -> list[int]:
    """depth padding beyond half the kernel"""
    return [pad - kernel_depth(op) // 2 for pad in padding(op)[::3]]


@fact
def output_padding(op: Op) -> list[int]:
    """output padding"""
    return list(op.attributes.get("output_padding", []))
