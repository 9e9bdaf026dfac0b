"""A module with weight norm, as wav2vec2 has, goes to the process that times it."""

import torch
from torch import nn

import pipeline


def test_it_is_packed_with_its_parametrization(tmp_path):
    module = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 1), dim=2))
    model, samples = pipeline.load_model(module), torch.randn(1, 2, 4)

    loaded = model.backend.loader(model, tmp_path)().module

    assert loaded.state_dict().keys() == module.state_dict().keys()
    torch.testing.assert_close(loaded(samples), module(samples))
