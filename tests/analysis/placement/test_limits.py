"""Each limit on the vendor's page, with an operator just inside it and one just outside."""

import re
from dataclasses import replace

import pytest

from pipeline.analysis.placement.judging import judge
from pipeline.analysis.placement.ops import Op, Operand, Verdict
from pipeline.analysis.placement.target import load_target

BAYES, BERNOULLI = load_target("bpu_bayes"), load_target("bpu_bernoulli2")
BAYES_E = load_target("rdk_x5")
MAP, TOKENS, VOLUME = (1, 8, 16, 16), (1, 16, 32), (1, 8, 4, 4, 4)


def op(kind, *inputs, out=None, **attributes):
    """Shapes are tuples for features, and lists for constants."""
    operands = [
        it if isinstance(it, Operand) else Operand(tuple(it), is_constant=isinstance(it, list))
        for it in inputs
    ]
    outputs = out if isinstance(out, list) else [operands[0].shape if out is None else out]
    return Op(kind, operands, [Operand(shape) for shape in outputs], attributes)


def conv(shape=MAP, kernel=(1, 1), outputs=8, **attributes):
    weight = [outputs, shape[1] // attributes.get("group", 1), *kernel]
    return op("Conv", shape, weight, out=(shape[0], outputs, *shape[2:]), **attributes)


def conv3d(shape=VOLUME, kernel=(1, 1, 1), **attributes):
    return conv(shape, kernel, **attributes)


def deconv(shape=MAP, kernel=(4, 4), outputs=8, strides=(2, 2), **attributes):
    weight, out = [shape[1], outputs, *kernel], (shape[0], outputs, *shape[2:])
    return op("ConvTranspose", shape, weight, out=out, strides=strides, **attributes)


def gemm(*sample, outputs=8):
    """Of a vector, or of a flattened map."""
    size = sample[0] * sample[1] * sample[2] if len(sample) == 3 else sample[0]
    dense = op("Gemm", (1, size), [outputs, size], out=(1, outputs))
    dense.writers = [op("Flatten", (1, *sample), out=(1, size))] if len(sample) == 3 else []
    return dense


def pool(kind, kernel=1, **attributes):
    return op(kind, MAP, kernel_shape=[1, kernel], **attributes)


def resize(height, width, **attributes):
    return op("Resize", MAP, out=(1, 8, height, width), **attributes)


def binary(kind, left, right):
    rank = max(len(left), len(right))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in (left, right)]
    return op(kind, left, right, out=tuple(map(max, *padded)))


def before(first, kind="Relu", accelerated=True):
    inputs = [first.outputs[0].shape] * (2 if kind == "Add" else 1)
    verdict = Verdict("accelerator" if accelerated else "cpu")
    return replace(first, readers=[replace(op(kind, *inputs), verdict=verdict)])


def giving(first, dtype):
    return replace(first, outputs=[replace(first.outputs[0], quantized=dtype)])


def ones(rank):
    return (1,) * rank


# (the fact that breaks, the operator for a value, a value just inside, a value just outside)
ON_BAYES = [
    ("batch", lambda n: op("Relu", (n, 1, 1, 1)), 4096, 4097),
    ("lengths", lambda n: op("Relu", (1, 1, 1, n)), 65536, 65537),
    ("tensor_bytes", lambda n: op("Relu", (1, 1024, 1024, n)), 1024, 1025),
    ("tensor_bytes", lambda n: giving(op("Relu", (1, 1024, 1024, n)), "int16"), 512, 513),
    ("input_rank", lambda n: conv(ones(n), ones(n - 2)), 4, 3),
    ("input_rank", lambda n: conv(ones(n), ones(n - 2)), 5, 6),
    ("kernel", lambda n: conv(kernel=(1, n)), 31, 32),
    ("padding", lambda n: conv(pads=[0, 0, 0, n]), 256, 257),
    ("kernel_volume", lambda n: conv((1, n, 8, 8), (3, 5)), 4369, 4370),
    ("group_inputs", lambda n: before(conv((1, n, 1, 1))), 8192, 8193),
    ("group_inputs", lambda n: before(conv((1, 2 * n, 1, 1), group=2)), 8192, 8193),
    ("group_outputs", lambda n: before(conv(outputs=n)), 8192, 8193),
    ("group_outputs", lambda on: before(conv(outputs=8193), accelerated=on), False, True),
    ("lengths", lambda n: conv(outputs=n), 65536, 65537),
    ("stride", lambda n: conv(strides=[1, n]), 256, 257),
    ("stride", lambda n: before(conv(strides=[n, n]), "Add"), 2, 3),
    ("dilation", lambda n: conv((1, 8, 272, 272), dilations=[n, n]), 16, 17),
    ("stride", lambda n: conv(dilations=[2, 2], strides=[n, n]), 1, 2),
    ("output_bits", lambda t: giving(conv(dilations=[2, 2]), t), "int8", "int16"),
    ("output_bits", lambda n: giving(conv(dilations=[n, n]), "int16"), 1, 2),
    ("input_over_dilation", lambda n: conv((1, 8, 16, n), dilations=[2, 2]), 16, 17),
    ("batch", lambda n: conv3d((n, 8, 4, 4, 4)), 128, 129),
    ("kernel", lambda n: conv3d(kernel=(40, n, 1)), 31, 32),
    ("kernel_depth", lambda n: conv3d((1, 1, 4, 4, 4), (n, 1, 1)), 8191, 8192),
    ("kernel_depth_channels", lambda n: conv3d(kernel=(n, 1, 1)), 1024, 1025),
    ("depth_padding_excess", lambda n: conv3d(kernel=(5, 1, 1), pads=[n, 3, 3] * 2), 2, 3),
    ("aligned_volume", lambda n: conv3d((1, 8, 1024, n, 1)), 511, 512),
    ("stride", lambda n: conv3d(strides=[1, n, n]), 2, 3),
    ("stride_excess", lambda n: conv3d(strides=[1, 2, n]), 2, 1),
    ("groups", lambda n: conv3d(group=n), 1, 2),
    ("dilation", lambda n: conv3d(dilations=[n, 1, 1]), 1, 2),
    ("rank", lambda n: deconv(ones(n), (4,) * (n - 2), strides=(2,) * (n - 2)), 4, 3),
    ("batch", lambda n: deconv((n, 8, 4, 4)), 128, 129),
    ("channels", lambda n: deconv((1, n, 4, 4)), 2048, 2049),
    ("kernel", lambda n: deconv(kernel=(4, n)), 14, 15),
    ("kernel_area", lambda n: deconv(kernel=(1, n)), 2, 1),
    ("kernel_volume", lambda n: deconv(kernel=(8, 8), outputs=n), 1023, 1024),
    ("stride", lambda n: deconv(strides=(2, n)), 14, 15),
    ("largest_stride", lambda n: deconv(strides=(1, n)), 2, 1),
    ("padding_over_strides", lambda n: deconv(kernel=(6, 6), pads=[n] * 4), 3, 4),
    ("padding_over_strides", lambda n: deconv(MAP, (6, 6), 8, (3, 3), pads=[n] * 4), 1, 2),
    ("dilation", lambda n: deconv(dilations=[1, n]), 1, 2),
    ("output_padding", lambda n: deconv(output_padding=[0, n]), 1, 2),
    ("group_inputs", lambda n: gemm(n), 65535, 65536),
    ("group_inputs", lambda n: before(gemm(n)), 8192, 8193),
    ("group_outputs", lambda n: before(gemm(8, outputs=n)), 8192, 8193),
    ("rank_difference", lambda right: op("MatMul", TOKENS, right), [1, 32, 32], [32, 32]),
    ("matrix_sides", lambda n: op("MatMul", (1, 4, n), (1, n, 4)), 8192, 8193),
    ("matrix_stack", lambda n: op("MatMul", (1, n, 4, 4), (1, n, 4, 4)), 4096, 4097),
    # The page's own three pairs of examples.
    ("matmul_broadcast", lambda s: op("MatMul", (2, s, 4, 4), (5 - s, 4 - s, 4, 4)), 3, 1),
    ("matmul_broadcast", lambda h: op("MatMul", (h, 1, 4, 4), (2, 3, 4, 4)), 1, 2),
    ("matmul_broadcast", lambda d: op("MatMul", (5, 2, 3, 4, 4), (5, 1, d, 4, 4)), 1, 3),
    ("sequence_batch", lambda n: op("LSTM", (200, n, 8)), 1, 2),
    ("rank", lambda n: op("Sigmoid", ones(n)), 10, 11),
    ("rank", lambda n: op("Reshape", MAP, out=ones(n)), 1, 0),
    ("second_input_size", lambda n: op("Pow", MAP, [n]), 1, 16),
    ("attribute.sorted", lambda n: op("TopK", MAP, sorted=n), 1, 0),
    ("rank", lambda n: op("Add", ones(n), ones(n)), 2, 1),
    ("rank", lambda n: op("Sub", ones(n), ones(n)), 5, 6),
    ("constant_inputs", lambda third: op("Sum", MAP, [1], third), MAP, [1]),
    ("broadcasts_batch", lambda n: binary("Mul", (2, 8, 4, 4), (n, 8, 1, 4)), 2, 1),
    # NHWD1 with N1WDC, and with N11DC.
    ("merged_rank", lambda w: binary("Add", (2, 3, 4, 5, 1), (2, 1, w, 5, 6)), 4, 1),
    ("constant_inputs", lambda right: op("Div", MAP, right), MAP, []),
    ("broadcast_inputs", lambda w: binary("Max", (1, 8, 4, w), (1, 8, 1, 4)), 4, 1),
    ("axis", lambda n: op("Concat", MAP, MAP, axis=n), 1, 0),
    ("axis", lambda n: op("Split", MAP, axis=n), -3, -4),
    ("uneven_split", lambda n: op("Split", (1, 8), out=[(1, n), (1, 8 - n)], axis=1), 4, 3),
    ("changed_axis_count", lambda n: op("Expand", (1, 8, n, 1), out=MAP), 16, 1),
    ("changed_axis_count", lambda n: op("Tile", (1, 8, n, 8), out=MAP), 16, 8),
    ("mode", lambda mode: op("Pad", MAP, out=(1, 9, 16, 16), mode=mode), "constant", "edge"),
    ("rank", lambda n: op("Gather", ones(n), [1]), 4, 5),
    ("input_ranks", lambda n: op("Gather", (4,), [1] * n), 4, 5),
    ("computed_index_type", lambda t: op("Gather", MAP, Operand((3,), t)), "int32", "int64"),
    ("blocksize", lambda n: op("SpaceToDepth", MAP, blocksize=n), 2, 4),
    ("output_channels_over_4", lambda n: op("DepthToSpace", MAP, out=(1, n, 32, 32)), 4, 2),
    ("input_sides", lambda n: op("GridSample", (1, 1, 8, n)), 1024, 1025),
    ("input_area", lambda n: op("GridSample", (1, 1, n, 1024)), 720, 721),
    ("attribute.mode", lambda mode: op("GridSample", MAP, mode=mode), "nearest", "cubic"),
    ("attribute.padding_mode", lambda m: op("GridSample", MAP, padding_mode=m), "border", "mirror"),
    ("kernel", lambda n: pool("MaxPool", n), 256, 257),
    ("stride", lambda n: pool("AveragePool", strides=[1, n]), 256, 257),
    ("padding", lambda n: pool("AveragePool", pads=[n] * 4), 256, 257),
    ("dilation", lambda n: pool("MaxPool", dilations=[n, n]), 1, 2),
    ("input_sides", lambda n: op("GlobalMaxPool", (1, 8, 4, n)), 256, 257),
    ("input_rank", lambda n: op("ReduceMean", ones(n), axes=[-1]), 5, 6),
    ("reduced_axes", lambda axes: op("ReduceMean", MAP, axes=axes), [-1, -2], [1, 2]),
    ("keepdims", lambda n: op("ReduceMean", MAP, axes=[1], keepdims=n), 1, 0),
    ("reduced_axes", lambda axes: op("ReduceSum", MAP, axes=axes), [2], [2, 3]),
    ("reduced_lengths", lambda n: op("ReduceMax", (1, n), axes=[1]), 8192, 8193),
    ("rank", lambda n: op("Softmax", ones(n), axis=-1), 4, 3),
    ("axis", lambda n: op("Softmax", MAP, axis=n), 3, 2),
    ("axis", lambda n: replace(op("Softmax", MAP, axis=n), opset=13), 1, 0),
]

ON_BERNOULLI = [
    ("model_batch", lambda n: replace(op("Relu", (200, 8)), model_batch=n), 128, 129),
    ("batch", lambda n: conv((n, 8, 4, 4)), 128, 129),
    ("activation_bits", lambda t: giving(conv(), t), "uint8", "int16"),
    ("input_rank", lambda n: conv(ones(n), ones(n - 2)), 4, 5),
    ("rank", lambda n: conv(ones(n), ones(n - 2)), 4, 3),
    ("kernel", lambda n: conv(kernel=(n, 1)), 7, 8),
    ("kernel_volume", lambda n: conv((1, n, 8, 8), (4, 4)), 2048, 2049),
    ("group_inputs", lambda n: conv((1, n, 1, 1)), 4096, 4097),
    ("group_outputs", lambda n: conv(outputs=n), 4096, 4097),
    ("group_inputs", lambda n: conv((1, 2 * n, 1, 1), group=2), 2048, 2049),
    ("group_outputs", lambda n: conv(outputs=n, dilations=[2, 2]), 2048, 2049),
    ("stride", lambda kind: before(conv(strides=[3, 3]), kind), "Relu", "Add"),
    ("stride", lambda n: before(conv(strides=[n, n]), "Add"), 2, 3),
    ("dilation_is_power_of_2", lambda n: conv(dilations=[n, n]), 4, 3),
    ("dilation_over_stride", lambda n: conv(dilations=[4, 4], strides=[n, n]), 2, 3),
    ("dilation_excess", lambda n: conv(dilations=[n, 2]), 2, 4),
    ("kernel", lambda n: deconv(kernel=(n, n)), 2, 1),
    ("kernel", lambda n: deconv(kernel=(n, n)), 14, 15),
    ("channels", lambda n: deconv(outputs=n), 2048, 2049),
    ("stride", lambda n: deconv(strides=(n, n)), 4, 3),
    ("stride_excess", lambda n: deconv(strides=(n, 2)), 2, 4),
    ("padding_excess", lambda n: deconv(kernel=(5, 5), pads=[n] * 4), 2, 3),
    ("dilation", lambda n: deconv(dilations=[n, n]), 1, 2),
    ("dense_channels", lambda n: gemm(n), 16384, 16385),
    ("dense_channels", lambda n: gemm(n, 2, 2), 2048, 2049),
    ("dense_channels", lambda n: gemm(n, 1, 8), 2048, 2049),
    ("dense_volume", lambda n: gemm(n, 7, 7), 668, 669),
    ("dense_volume", lambda n: before(gemm(n, 8, 8)), 512, 513),
    ("dense_volume", lambda n: gemm(n, 8, 8), 1023, 1024),
    ("group_outputs", lambda n: gemm(8, outputs=n), 4096, 4097),
    ("flattens_for_gemm", lambda k: before(op("Reshape", MAP, out=(1, 2048)), k), "Gemm", "Relu"),
    ("flattens_for_gemm", lambda s: before(op("Flatten", MAP, out=s), "Gemm"), (1, 2048), (8, 256)),
    ("matmul_form", lambda right: op("MatMul", (2, 4, 8), right), [8, 8], [1, 8, 8]),
    ("matmul_form", lambda right: op("MatMul", (4, 8), right), [1, 1, 8, 8], [1, 8, 8]),
    ("matmul_form", lambda b: op("MatMul", (2, b, 4, 8), [8, 8]), 2, 1),
    ("matmul_form", lambda b: op("MatMul", (1, 2, 4, 8), (1, b, 8, 8)), 1, 2),
    ("matmul_form", lambda b: op("MatMul", [1, b, 4, 8], (1, 1, 8, 8)), 2, 1),
    ("sequence_batch", lambda n: op("LSTM", (200, n, 8)), 1, 2),
    # Three channels count as 4, and a width of 9 as 16: 4 × 128 × 16 = 8192.
    ("aligned_elements", lambda n: op("Sigmoid", (1, 3, n, 9)), 128, 129),
    ("sample_elements", lambda n: op("Tanh", (1, 1, 1, n)), 8192, 8193),
    ("second_input_size", lambda n: op("Pow", MAP, [n]), 1, 16),
    ("rank", lambda n: op("Add", ones(n), ones(n)), 4, 3),
    ("channels", lambda n: op("Add", (1, n, 1, 1), (1, n, 1, 1)), 2048, 2049),
    ("broadcast", lambda right: op("Add", MAP, right), (1, 8, 1, 1), (1, 1, 16, 16)),
    ("constant_inputs", lambda right: op("Add", MAP, right), (1, 8, 1, 1), [1, 8, 1, 1]),
    ("broadcast", lambda right: op("Mul", MAP, right), [1, 1, 1, 1], [1, 1, 1, 16]),
    ("constant_inputs", lambda right: op("Div", MAP, right), MAP, []),
    ("channels", lambda n: op("Concat", MAP, MAP, out=(1, n, 16, 16), axis=1), 2048, 2049),
    ("axis", lambda n: op("Split", MAP, axis=n), 1, 0),
    ("uneven_split", lambda n: op("Split", MAP, out=[(1, n, 16, 16)] * 2, axis=1), 4, 3),
    ("mode", lambda mode: op("Pad", MAP, mode=mode), "constant", "reflect"),
    ("changed_axes", lambda n: op("Pad", MAP, out=(1, n, 18, 18)), 8, 9),
    ("blocksize", lambda n: op("DepthToSpace", MAP, blocksize=n), 2, 4),
    ("kernel", lambda n: pool("MaxPool", n), 64, 65),
    ("stride", lambda n: pool("MaxPool", strides=[n, 1]), 185, 186),
    ("dilation", lambda n: pool("MaxPool", dilations=[n, n]), 1, 2),
    ("kernel", lambda n: pool("AveragePool", n), 7, 8),
    ("stride", lambda n: pool("AveragePool", strides=[n, 1]), 185, 186),
    ("input_area", lambda n: op("GlobalAveragePool", (1, 8, 1, n)), 8192, 8193),
    ("input_sides", lambda n: op("GlobalMaxPool", (1, 8, 1, n)), 1024, 1025),
    ("reduced_axes", lambda axes: op("ReduceMean", MAP, axes=axes), [2, 3], [3]),
    ("axis", lambda n: replace(op("Softmax", MAP, axis=n), is_output=True), 1, 3),
    ("is_output", lambda it: replace(op("Softmax", MAP, axis=1), is_output=it), True, False),
]

ON_BOTH = [
    ("rank", lambda n: op("Resize", ones(n)), 4, 5),
    ("changed_axes", lambda n: op("Resize", MAP, out=(1, n, 16, 16)), 8, 16),
    ("mode", lambda mode: resize(48, 48, mode=mode), "linear", "cubic"),
    ("upscale_is_power_of_2", lambda n: resize(16 * n, 16 * n), 4, 3),
    ("upscale_excess", lambda n: resize(n, 32), 32, 64),
    (
        "attribute.coordinate_transformation_mode",
        lambda mode: resize(8, 8, coordinate_transformation_mode=mode),
        "align_corners",
        "half_pixel_symmetric",
    ),
    ("input_rank", lambda n: op("ArgMax", ones(n), axis=1), 4, 3),
    ("axis", lambda n: op("ArgMax", MAP, axis=n), 1, 2),
    ("input_channels", lambda n: op("ArgMax", (1, n, 4, 4), axis=1), 64, 65),
]

ON_BAYES_E = [
    ("kernel_volume", lambda n: conv((1, n, 8, 8), (1, 7)), 4681, 4682),  # 7 × 4681 = 32767
    ("group_inputs", lambda n: gemm(n), 32767, 32768),
    # (13 + 1) // 2 + 1 = 8 rows and as many columns, and 64 × 512 = 32768
    ("strided_kernel_volume", lambda n: deconv((1, n, 4, 4), (14, 14), pads=[1] * 4), 511, 512),
    ("kernel_area", lambda n: pool("AveragePool", n), 2, 1),
    ("padding", lambda n: pool("AveragePool", 2, pads=[0, 0, 0, n]), 255, 256),
    ("input_channels", lambda n: op("ArgMax", (1, n, 4, 4), axis=1), 8191, 8192),
    ("input_area", lambda n: op("GridSample", (1, 8, 512, n)), 512, 513),
    ("activation_bits", lambda t: giving(op("PRelu", MAP), t), "int8", "int16"),
    ("rank", lambda n: op("Erf", ones(n)), 10, 11),
    # Outside are the two examples that the page cannot merge.
    ("broadcast_rank", lambda n: binary("Add", (2, 5, 4, 5, 2), (2, 1, 4, n, 2)), 5, 1),
    ("broadcast_rank", lambda n: binary("Mul", (2, 1, 4, 1, 2), (1, 5, 1, n, 1)), 1, 5),
]  # fmt: skip

LIMITS = [
    pytest.param(target, *limit, id=f"{target.name}-{limit[1](limit[2]).type}-{limit[0]}")
    for target, own in ((BAYES, ON_BAYES), (BERNOULLI, ON_BERNOULLI))
    for limit in (*own, *ON_BOTH)
] + [pytest.param(BAYES_E, *limit, id=f"bpu_bayes_e-{limit[0]}") for limit in ON_BAYES_E]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "fact", "make", "inside", "outside"), LIMITS)
def test_each_side_of_a_limit(target, fact, make, inside, outside):
    kept, broken = (judge(make(value), target, is_requested=True) for value in (inside, outside))

    assert (kept.device, kept.reason) == ("accelerator", None)
    assert (broken.cause, broken.fact) == ("limit", fact)


@pytest.mark.parametrize(("target", "own"), [(BAYES, ON_BAYES), (BERNOULLI, ON_BERNOULLI)])
def test_no_rule_is_without_such_a_pair(target, own):
    lists = {**target.accelerator, **target.on_request}
    broken = [
        next(rule for rule in (*lists[outside.type], *target.limits) if rule.broken_by(outside))
        for outside in (make(value) for _, make, _, value in (*own, *ON_BOTH))
    ]

    rules = [rule for rules in (target.limits, *lists.values()) for rule in rules]
    assert [rule for rule in rules if rule not in broken] == []


YES, CPU, NO = "accelerator", "cpu", "unsupported"
BY_TYPE = [
    ("BatchNormalization Relu Clip LeakyRelu Exp Reciprocal Slice Sqrt Tanh Sigmoid", YES, YES),
    ("GlobalAveragePool Swish", YES, YES),
    ("HardSigmoid Elu Abs Log Sub Reshape Flatten Squeeze Unsqueeze Transpose Gather", YES, CPU),
    ("PRelu", CPU, YES),
    ("GRU Erf InstanceNormalization LogSoftmax Cast Identity Where Softmax Equal Min", CPU, CPU),
    ("Einsum If Loop IsNaN ConvInteger MatMulInteger", CPU, CPU),
    ("HardSwish LayerNormalization RMSNormalization", YES, CPU),
    ("Gelu GroupNormalization", CPU, CPU),
    ("NonZero", NO, CPU),
    ("NonMaxSuppression MaxUnpool", NO, NO),
]


@pytest.mark.parametrize(
    ("kind", "expected"), [(kind, on) for kinds, *on in BY_TYPE for kind in kinds.split()]
)
def test_where_each_type_runs(kind, expected):
    assert [judge(op(kind, MAP), target).device for target in (BAYES, BERNOULLI)] == expected


def test_the_x5_takes_what_the_ultra_leaves_to_the_cpu():
    kinds = ["Erf", "Gelu", "PRelu", "Round", "Selu", "Sign", "Softsign", "Tan"]
    given = [*(op(kind, MAP) for kind in kinds), op("Div", MAP, [1]), binary("Add", (2, 4), (1, 4))]

    assert {judge(it, BAYES).device for it in given} == {CPU}
    assert {judge(it, BAYES_E).device for it in given} == {YES}
    assert {judge(op(kind, MAP), BAYES_E).device for kind in ("Neg", "Softmax", "Mod")} == {CPU}


def test_a_3d_conv_is_not_listed_for_bernoulli2():
    assert judge(conv3d(), BERNOULLI).device == "unsupported"


def test_a_later_operator_is_judged_by_its_parts_and_their_limits():
    exact, by_tanh = (op("Gelu", MAP, approximate=how) for how in ("none", "tanh"))
    over_two_axes = op("LayerNormalization", TOKENS, [16, 32], axis=1)

    assert judge(by_tanh, BAYES).device == "accelerator"
    by_erf, reduced = judge(exact, BAYES), judge(over_two_axes, BAYES)
    assert (by_erf.device, by_erf.cause, by_erf.op) == ("cpu", "cpu_operator", "Gelu")
    assert re.search("Gelu.*Erf.*bpu_bayes", by_erf.reason)
    assert (reduced.cause, reduced.op) == ("limit", "LayerNormalization")
    assert re.search(r"ReduceMean.*axes.*\[1, 2\]", reduced.reason)


def test_auto_pad_counts_as_the_padding_that_it_comes_to():
    def same(kernel):
        made = deconv(kernel=(kernel, kernel), strides=(4, 4), auto_pad="SAME_UPPER")
        return replace(made, outputs=[Operand((1, 8, 64, 64))])

    # The padding is (kernel - 4) / 2 and the limit kernel / 4: 2 and 2, then 3 and 2.
    assert judge(same(8), BAYES).device == "accelerator"
    assert judge(same(10), BAYES).fact == "padding_over_strides"
