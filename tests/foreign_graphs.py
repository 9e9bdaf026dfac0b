"""PT2E graphs from quantizers that are not ours, made as their users make them."""

import copy
import functools

import torch
from torch.export import Dim
from torch.fx.passes.utils.source_matcher_utils import get_source_partitions
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86_inductor
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack_like


def x86(**options):
    config = x86_inductor.get_default_x86_inductor_quantization_config(**options)
    return x86_inductor.X86InductorQuantizer().set_global(config)


def xnnpack(**options):
    config = xnnpack_like.get_symmetric_quantization_config(**options)
    return xnnpack_like.XNNPACKQuantizer().set_global(config)


@functools.cache
def x86_needs_strict_export():
    """It finds layers by their source, which torch 2.11 sees only in a strict export."""
    with torch.random.fork_rng(devices=[]):
        graph = exported(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2, 2)).graph
    return not get_source_partitions(graph, [torch.nn.Linear])


def exported(module, *args, any_batch=False, strict=False, **kwargs):
    shapes = ({0: Dim.AUTO},) if any_batch else None
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)


def prepared(module, quantizer, *args, qat=False, calibrate=True, any_batch=False, **kwargs):
    strict = isinstance(quantizer, x86_inductor.X86InductorQuantizer) and x86_needs_strict_export()
    module = copy.deepcopy(module)
    graph = exported(module, *args, any_batch=any_batch, strict=strict, **kwargs).module()
    graph = (prepare_qat_pt2e if qat else prepare_pt2e)(graph, quantizer)
    if qat:  # so that calibrating leaves BatchNorm's statistics as the float model has them
        for node in graph.graph.find_nodes(
            op="call_function", target=torch.ops.aten.batch_norm.default
        ):
            node.update_arg(5, False)
        graph.recompile()
    if calibrate:
        with torch.no_grad():
            graph(*args, **kwargs)
    return graph


def saved(program, folder):
    torch.export.save(program, folder / "theirs.pt2")
    return folder / "theirs.pt2"
