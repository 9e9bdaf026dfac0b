"""Large tensors are summed in float32 rows. Plain float64 numpy is the judge."""

import numpy as np
import pytest
import torch

from pipeline.metrics.energies import CHUNK, channel_energies
from pipeline.metrics.error_sums import ErrorSums

SIZE = 2 * CHUNK + 1500  # two whole chunks, one more row, and a rest


def figures(reference, candidate):
    sums = ErrorSums()
    sums.add(reference, candidate)
    return sums.figures()


@pytest.mark.parametrize("magnitude", [1, 1e-25, 1e25])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: (20 * x).round() / 20,
        lambda x: x * (1 + 1e-6 * torch.randn(SIZE)),
        lambda x: x + 0.1,
        lambda x: 1e-6 * x.flip(0) + 1e-7 * x,
        torch.neg,
    ],
)
def test_every_figure_is_that_of_float64(change, magnitude):
    given = torch.randn(SIZE).relu()
    reference, candidate = given * magnitude, change(given) * magnitude

    found = figures(reference, candidate)

    one, other = reference.double().numpy(), candidate.double().numpy()
    error, turn = np.abs(one - other), one / np.linalg.norm(one) - other / np.linalg.norm(other)
    assert found["sqnr_db"] == pytest.approx(10 * np.log10(one @ one / (error @ error)), abs=1e-5)
    assert 1 - found["cosine"] == pytest.approx(turn @ turn / 2, rel=1e-5, abs=1e-13)
    assert [found[name] for name in ("mse", "l1", "max_abs_error")] == pytest.approx(
        [np.mean(error**2), error.mean(), error.max()], rel=1e-6, abs=0
    )


def test_one_difference_too_small_to_square_is_not_called_identical():
    reference = torch.ones(SIZE)
    reference[7] = 0
    candidate = reference.clone()
    assert figures(reference, candidate)["state"] == "identical"

    candidate[7] = 1e-30

    assert figures(reference, candidate)["sqnr_db"] == pytest.approx(600 + 10 * np.log10(SIZE - 1))


def test_nan_and_masks_are_counted_and_left_out():
    reference, candidate = torch.ones(SIZE), torch.full((SIZE,), 0.5)
    reference[3] = candidate[3] = -torch.inf
    candidate[CHUNK + 1] = torch.nan

    found = figures(reference, candidate)

    assert (found["state"], found["nonfinite"], found["mse"]) == ("nonfinite", 2, 0.25)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 50, 70, 70), 1), ((2, 3, 400, 400), 1), ((40, 30, 200), -1), ((5, 4), 0), ((9, 4, 2), 1)],
)
def test_each_channel_has_its_own_energies(shape, axis):
    reference = torch.randn(shape) * 1e-24
    candidate = 0.9 * reference

    found = channel_energies(reference, candidate, axis)

    sides = (reference, reference - candidate)
    expected = [side.double().square().movedim(axis, 0).flatten(1).sum(1) for side in sides]
    torch.testing.assert_close(found, torch.stack(expected), rtol=1e-12, atol=0)
