import pytest
import torch
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver

from pipeline.models.quant_params import QuantParams


@pytest.mark.parametrize(
    ("dtype", "bits", "limits"),
    [
        ("int2", 2, (-2, 1)),
        ("uint3", 3, (0, 7)),
        (torch.quint4x2, 4, (0, 15)),
        (torch.qint8, 8, (-128, 127)),
        ("uint16", 16, (0, 65535)),
        (torch.float8_e4m3fn, 8, (-448, 448)),
    ],
)
def test_a_type_gives_its_bits_and_limits(dtype, bits, limits):
    qparams = QuantParams.of(dtype)
    assert (qparams.bits, qparams.limits) == (bits, limits)


def test_blocks_are_fitted_and_rounded_each_at_its_own_scale():
    values = torch.tensor([[3.0, 1.4, -30.0, 14.0, 0.3]])
    qparams = QuantParams.of("int3", low=-3, symmetric=True, axis=1, block_size=2).fit(values)
    assert qparams.scale.tolist() == [pytest.approx([1, 10, 0.1])]
    assert qparams.quantize(values).tolist() == [[3, 1, -3, 1, 3]]
    assert qparams.fake_quantize(values).tolist() == [pytest.approx([3, 1, -30, 10, 0.3])]
    assert qparams.permuted([1, 0]).quantize(values.T).T.tolist() == [[3, 1, -3, 1, 3]]


def test_a_dynamic_one_takes_its_range_from_each_tensor():
    qparams = QuantParams.of("uint2", dynamic=True)
    assert qparams.fake_quantize(torch.tensor([-1, 0.4, 2])).tolist() == [-1, 0, 2]
    assert qparams.fake_quantize(torch.tensor([6, 2.8])).tolist() == [6, 2]


def test_float8_rounds_to_three_bits_of_mantissa_and_saturates():
    qparams = QuantParams.of("float8_e4m3fn", scale=torch.tensor(2.0))
    assert qparams.fake_quantize(torch.tensor([2.2, 35.0, -1e4])).tolist() == [2.25, 36, -896]


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("axis", [None, 1])
def test_it_fits_and_rounds_as_torch_does(dtype, symmetric, axis):
    values = torch.randn(50, 4, 3, generator=torch.Generator().manual_seed(0)) + 0.5
    grain, shape = "tensor" if axis is None else "channel", "symmetric" if symmetric else "affine"
    options = {"dtype": dtype, "qscheme": getattr(torch, f"per_{grain}_{shape}")}
    observer = MinMaxObserver(**options) if axis is None else PerChannelMinMaxObserver(1, **options)
    observer(values)
    scale, zero_point = observer.calculate_qparams()
    qparams = QuantParams.of(dtype, symmetric=symmetric, axis=axis).fit(values)
    assert qparams.scale.flatten().equal(scale)
    assert qparams.zero_point.flatten().tolist() == zero_point.tolist()
    scale, zero_point = scale.expand(4), zero_point.int().expand(4)
    expected = torch.fake_quantize_per_channel_affine(values, scale, zero_point, 1, *qparams.limits)
    assert qparams.fake_quantize(values).equal(expected)
