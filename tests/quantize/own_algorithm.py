"""Algorithms as a user would write them."""

import torch

from pipeline.models.quant_params import QuantParams


class MeanSquare:
    def __init__(self):
        self.value = 0.0

    def add(self, tensor, share):
        self.value += share * float(tensor.square().mean())


def sigma_ranges(encodings, statistics, sigmas=4.0):
    seen = {tensor: statistics.request(tensor.name, MeanSquare) for tensor in encodings.activations}
    yield
    for tensor, own in encodings.activations.items():
        end = sigmas * seen[tensor].value ** 0.5
        own.qparams = own.qparams.for_range(-end, end)


def round_down(encodings, statistics):
    for layer in encodings.layers.values():
        scale, _ = layer.qparams.broadcast(layer.weight)
        layer.rounded = torch.floor(layer.weight / scale) * scale


def four_bit_blocks(encodings, statistics):
    for layer in encodings.layers.values():
        layer.qparams = QuantParams.of("int4", axis=1, block_size=2).fit(layer.weight)
