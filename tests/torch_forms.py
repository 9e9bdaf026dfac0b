"""Quantizes a module as users do, with torch.ao.quantization. Each function works on a copy."""

import copy

import torch.ao.quantization as legacy
from torch import nn
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

from tests import networks


class Block(nn.Module):
    """A residual block that is ready for eager quantization."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.relu = networks.conv(), nn.BatchNorm2d(4), nn.ReLU()
        self.conv2, self.bn2 = networks.conv(bias=False), nn.BatchNorm2d(4)
        self.skip = FloatFunctional()

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.skip.add_relu(y, x)


class Stubbed(nn.Module):
    GROUPS = (["block.conv1", "block.bn1", "block.relu"], ["block.conv2", "block.bn2"])

    def __init__(self):
        super().__init__()
        self.quant, self.dequant = legacy.QuantStub(), legacy.DeQuantStub()
        self.block, self.pool, self.fc = Block(), nn.MaxPool2d(2), nn.Linear(64, 5)

    def forward(self, x):
        return self.dequant(self.fc(self.pool(self.block(self.quant(x))).flatten(1)))


def prepared(module, groups=(), data=None):
    module = copy.deepcopy(module).eval()
    module = legacy.fuse_modules(module, list(groups)) if groups else module
    module.qconfig = legacy.get_default_qconfig("x86")
    # Histogram observers take seconds to convert.
    observer = legacy.MinMaxObserver.with_args(reduce_range=True)
    module.qconfig = module.qconfig._replace(activation=observer)
    return _shown(legacy.prepare(module), data)


def qat(module, groups=(), data=None):
    module = copy.deepcopy(module).train()
    module = legacy.fuse_modules_qat(module, list(groups)) if groups else module
    module.qconfig = legacy.get_default_qat_qconfig("x86")
    return _shown(legacy.prepare_qat(module).eval(), data)


def converted(module, groups=(), data=None):
    return legacy.convert(prepared(module, groups, data))


def fused_fx(module):
    return quantize_fx.fuse_fx(copy.deepcopy(module).eval())


def prepared_fx(module, data):
    mapping = legacy.get_default_qconfig_mapping("x86")
    observer = legacy.MinMaxObserver.with_args(reduce_range=True)
    quick = mapping.global_qconfig._replace(activation=observer)
    for target, qconfig in mapping.object_type_qconfigs.items():
        if qconfig is mapping.global_qconfig:
            mapping.set_object_type(target, quick)
    module = quantize_fx.prepare_fx(
        copy.deepcopy(module).eval(), mapping.set_global(quick), (data,)
    )
    return _shown(module, data)


def qat_fx(module, data):
    mapping = legacy.get_default_qat_qconfig_mapping("x86")
    module = quantize_fx.prepare_qat_fx(copy.deepcopy(module).train(), mapping, (data,))
    return _shown(module.eval(), data)


def converted_fx(module, data):
    return quantize_fx.convert_fx(prepared_fx(module, data))


def _shown(module, data):
    if data is not None:
        module(data)
    return module
