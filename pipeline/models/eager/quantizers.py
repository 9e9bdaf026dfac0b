"""Lists an eager model's quantizers: of activations, of weights, and in layers that never ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import nn

from pipeline.models import torchao_tensors
from pipeline.models.base import Weight
from pipeline.models.eager.layout import Layout, join
from pipeline.models.eager.structure import Rounding, Structure
from pipeline.models.layer_graph import Key, Step
from pipeline.models.quant_params import PARTS, Quantizer, QuantParams
from pipeline.models.state import is_torchao_fake_quantizer
from pipeline.models.torch_ao import quantizers as ao


def list_quantizers(structure: Structure, stored: Mapping[str, Weight]) -> list[Quantizer]:
    """The quantizers in execution order. Call it while the observers have the user's statistics."""
    layout, calls = structure.record.layout, structure.record.calls
    steps: dict[str, list[Step]] = defaultdict(list)
    for step in structure.layer_graph.steps.values():
        steps[step.members[0].layer].append(step)
    of_modules = {path: _module_qparams(module) for path, module in layout.quantizers.items()}
    found = [
        item for rounding in structure.roundings for item in _of_rounding(rounding, of_modules)
    ]
    found += _of_dynamic_layers(layout, steps, calls)
    found += _of_weights(layout, structure, steps, stored)
    found += _idle(layout, of_modules, calls)
    order = {key: position for position, key in enumerate(structure.layer_graph.steps)}

    def position(item: Quantizer) -> tuple[int, int]:
        key = None if item.call is None else Key(item.layer, item.call)
        return order.get(key, len(order)) if key else len(order), PARTS.index(item.part)

    return sorted(found, key=position)


def _module_qparams(quantizer: nn.Module) -> QuantParams | None:
    if is_torchao_fake_quantizer(quantizer):
        return torchao_tensors.fake_quantizer_qparams(quantizer)
    return ao.observer_qparams(quantizer)


def _of_rounding(
    rounding: Rounding, of_modules: Mapping[str, QuantParams | None]
) -> Iterator[Quantizer]:
    conversion = rounding.conversion
    name = str(conversion.name)
    if qparams := conversion.qparams or of_modules[name]:
        layer, call = rounding.key or (conversion.stack[-1].path, conversion.stack[-1].call)
        yield qparams.placed(name, layer, rounding.part, call=call, tap=rounding.tap)


def _of_dynamic_layers(
    layout: Layout, steps: Mapping[str, list[Step]], calls: Mapping[str, int]
) -> Iterator[Quantizer]:
    for path, module in layout.modules.items():
        if qparams := ao.input_qparams(module):
            name = join(path, "input")
            for step in steps.get(path, []):
                tap = step.reads[0] if step.reads else None
                yield qparams.placed(name, step.key.layer, "inputs", call=step.key.call, tap=tap)
            if path not in steps:
                yield qparams.placed(
                    name, path, "inputs", call=0 if calls[path] or not path else None
                )


def _of_weights(
    layout: Layout,
    structure: Structure,
    steps: Mapping[str, list[Step]],
    stored: Mapping[str, Weight],
) -> Iterator[Quantizer]:
    users = {
        step.parameters.weight: step for step in reversed(structure.layer_graph.steps.values())
    }
    for name, item in stored.items():
        if item.qparams is not None:
            path = layout.owner(name.rpartition(".")[0])
            # Attention reads the weights of `out_proj` without calling it.
            around = steps.get(path) or steps.get(path.rpartition(".")[0], [])
            step = users.get(name) or next(iter(around), None)
            layer, call = step.key if step else (path, None)
            yield item.qparams.placed(name, layer, "weights", call=call, weight=name)


def _idle(
    layout: Layout, of_modules: Mapping[str, QuantParams | None], calls: Mapping[str, int]
) -> Iterator[Quantizer]:
    """The activation quantizers of layers that did not run."""
    for path, module in layout.modules.items():
        if path and not calls[layout.owner(path)]:
            weight = module._parameters.get("weight")
            if qparams := ao.output_qparams(module):
                yield qparams.placed(path, layout.owner(path), "outputs", call=None)
            if qparams := torchao_tensors.input_qparams(weight):
                yield qparams.placed(f"{path}.weight.input", path, "inputs", call=None)
    for path, qparams in of_modules.items():
        parent, _, attribute = path.rpartition(".")
        layer = layout.owner(parent)
        if qparams and layer and not calls[layer] and not attribute.startswith("weight"):
            yield qparams.placed(path, layer, "outputs", call=None)
