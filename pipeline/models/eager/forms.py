"""Tells from a module's parts what a quantization library has done to it."""

from __future__ import annotations

import torch
from torch import nn
from torch.fx import GraphModule

from pipeline.models import torchao_tensors
from pipeline.models.base import Precision
from pipeline.models.state import fake_quantizer_scale, is_quantizer, is_torchao_fake_quantizer
from pipeline.models.torch_ao import modules as ao

_BLOCK, _OFF_STEP = 16, 0.1  # the values may have been stored in 16 bits since


def precision(root: nn.Module) -> Precision:
    if has_packed_kernels(root) or any(map(torchao_tensors.is_quantized, root.parameters())):
        return "quantized"
    return "fake_quantized" if any(map(_imitates_rounding, root.modules())) else "float"


def has_rounded_weights(root: nn.Module) -> bool:
    """Whether most of its linears' and convs' weights lie on grids, for blocks of 16 or more."""
    tables = {id(it.weight) for it in root.modules() if isinstance(it, nn.Embedding)}
    found = (it for it in root.parameters() if it.ndim > 1 and id(it) not in tables)
    matrices = [it.detach().flatten(1) for it in found]
    votes = [_on_grid(it) or _on_grid(it.T) for it in matrices if min(it.shape) >= _BLOCK]
    return 2 * sum(votes) > len(votes)


def _on_grid(matrix: torch.Tensor) -> bool:
    """In some rows no two levels are neighbours, and so their least gap is not the step."""
    gaps = matrix[: 4 * _BLOCK, :_BLOCK].float().cpu().sort().values.diff()
    steps = gaps / gaps.where(gaps > 0, torch.inf).amin(1, keepdim=True)
    are_whole = ((steps - steps.round()).abs() < _OFF_STEP).all(1)
    return bool((are_whole & (steps.sum(1) > 1) & (steps.sum(1) < 256)).float().mean() > 0.25)


def is_simulated(root: nn.Module) -> bool:
    """Observers cost time too, which the converted model will not spend."""
    return any(is_quantizer(part) or ao.is_reference(part) for part in root.modules())


def is_rewritten(root: nn.Module) -> bool:
    """Whether tracing, fusing or wrapping may have changed the names of its layers."""
    return any(
        isinstance(part, GraphModule | nn.DataParallel) or ao.ao_class(part) or is_quantizer(part)
        for part in root.modules()
    )


def has_packed_kernels(root: nn.Module) -> bool:
    """Whether any part runs on torch.ao's quantized kernels."""
    return any(
        (ao.is_converted(part) and not ao.is_reference(part))
        or (isinstance(part, GraphModule) and any(ao.is_kernel(n.target) for n in part.graph.nodes))
        for part in root.modules()
    )


def is_lost_in_pickling(root: nn.Module) -> bool:
    """Converted convs load without their module's attributes, and converted graphs not at all."""
    return has_packed_kernels(root) and any(
        isinstance(part, GraphModule)
        or (ao.is_converted(part) and ao.ao_name(part).startswith("Conv"))
        for part in root.modules()
    )


def only_observes(quantizer: nn.Module) -> bool:
    return ao.ao_class(quantizer).startswith("torch.ao.quantization.observer.")


def _imitates_rounding(part: nn.Module) -> bool:
    if isinstance(part, GraphModule):
        return any(node.target is torch.quantize_per_tensor for node in part.graph.nodes)
    if is_torchao_fake_quantizer(part):
        return bool(part.enabled)
    return ao.is_reference(part) or fake_quantizer_scale(part) is not None
