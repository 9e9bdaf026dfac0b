"""What OpenVINO's CPU plugin runs in integers. The costs were fitted to profiles on AVX2.

Its integer conv goes on in float, through any activation function, channel factors and the next
quantizer, in one kernel. So only the inputs of convs and linears are rounded, and a residual that
such a kernel adds.
"""

from pipeline.models.layer_graph import Kind
from pipeline.runtimes.support import BLOCKS, Cost, Support, Unsupported

SUPPORT = Support(
    "openvino",
    # No other operator reads integers then, and a product of two activations would need them
    # symmetric. Its one float kernel for attention is as fast.
    operators=(),
    float_outputs=(Kind.CONV, Kind.CONV_TRANSPOSE, Kind.LINEAR),
    products={
        "dense": (Cost(1, 0.5), Cost(5, 8)),
        "few channels": (Cost(1, 0.5), Cost(10, 8)),
        "depthwise": (Cost(2, 1.5), Cost(20, 12)),
        "depthwise, gated": (Cost(2, 2), Cost(20, 20)),  # by SiLU or hardswish, slow in that kernel
        "transposed": (Cost(1.5, 1), Cost(10, 15)),
        "two tensors": (Cost(1, 0.9), Cost(3, 8)),
    },
    by_value={
        "Add": Cost(25, 3),  # a sum that stays float is written out, and rounded in a second pass
        "Mul": Cost(5, 5),
        "Sigmoid": Cost(15, 15),
        "HardSigmoid": Cost(0, 0),
    },
    conversion=3,
    channel_factor=1,
    # It fuses a factor for each channel into a mean, on the wrong axis if the mean drops one.
    keeps_reduced_axes=True,
    lacks={
        "weights.block_size": BLOCKS,
        "weights.symmetric": Unsupported(
            (False,), "such layers would compute on floats. Set it to true"
        ),
        "activations.bits": Unsupported(
            (16,), "such layers would compute on floats. arithmetic=float does that more exactly"
        ),
        "activations.dynamic": Unsupported(
            (True,), "the linears would compute on floats. Use recipe=default or weights_only"
        ),
    },
)
