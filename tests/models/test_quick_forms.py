import pytest
import torch
import torchao.quantization.pt2e.quantize_pt2e  # noqa: F401 - registers the operators

from pipeline.models.graph.taps import quick_form

OPS = torch.ops.quantized_decomposed


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "qparams",
    [
        (0.037, 11, 0, 255, torch.uint8),
        (0.25, -3, -127, 127, torch.int8),
        (1e-4, 0, -32768, 32767, torch.int16),
    ],
)
def test_it_gives_what_torch_does_and_leaves_its_input_alone(qparams, given):
    ties = (torch.arange(-300, 300) + 0.5) * qparams[0]
    x = torch.cat([ties, 5 * torch.randn(9999), torch.tensor([torch.inf, -torch.inf])]).to(given)
    quantize, dequantize = OPS.quantize_per_tensor.default, OPS.dequantize_per_tensor.default
    before, integers = x.clone(), quantize(x, *qparams)

    assert quick_form(quantize) is not quantize and quick_form(dequantize) is not dequantize
    assert quick_form(quantize)(x, *qparams).equal(integers) and x.equal(before)
    assert quick_form(dequantize)(integers, *qparams, out_dtype=given).equal(
        dequantize(integers, *qparams, out_dtype=given)
    )


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float64])
@pytest.mark.parametrize(("dtype", "end"), [(torch.int8, 63), (torch.int32, 2**31 - 1)])
@pytest.mark.parametrize("zero_point", [0, 3])
def test_rounding_by_channel_is_torchs_own(scale_type, dtype, end, zero_point):
    ops, x = torch.ops.quantized_decomposed, torch.randn(5, 4, 300)
    scale = (torch.rand(4).to(scale_type) + 1) / (1e8 if end > 63 else 30)
    rest = scale, torch.full((4,), zero_point), 1, -end, end, dtype

    for op in (ops.quantize_per_channel.default, ops.dequantize_per_channel.default):
        found, x = quick_form(op)(x, *rest), op(x, *rest)

        assert quick_form(op) is not op
        assert found.dtype == x.dtype
        assert torch.equal(found, x)


@pytest.mark.parametrize("shape", [(2, 5, 9, 8), (5, 9, 8), (2, 1, 9, 8)])
def test_max_pooling_is_torchs_own(shape):
    op, x = torch.ops.aten.max_pool2d.default, torch.randn(shape)
    x[..., 0, 0] = torch.nan
    arguments = x, [3, 3], [2, 2], [1, 1]

    found = quick_form(op)(*arguments)

    assert found.is_contiguous()
    torch.testing.assert_close(found, op(*arguments), rtol=0, atol=0, equal_nan=True)
