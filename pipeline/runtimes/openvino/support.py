"""What OpenVINO's CPU plugin runs in integers. The costs were fitted to profiles on AVX2.

Its integer conv continues in float within one kernel, through any activation function, channel
factors and the next quantizer. So only the inputs of convs and linears are quantized, along with
any residual that such a kernel adds.
"""

from pipeline.models.layer_graph import Kind
from pipeline.runtimes.support import BLOCKS, Cost, Support, Unsupported

SUPPORT = Support(
    "openvino",
    # No other operator reads integers, and a product of two activations would need both to be
    # symmetric. OpenVINO's fused float kernel for attention is just as fast.
    operators=(),
    float_outputs=(Kind.CONV, Kind.CONV_TRANSPOSE, Kind.LINEAR),
    products={
        "dense": (Cost(1, 0.5), Cost(5, 8)),
        "few channels": (Cost(1, 0.5), Cost(10, 8)),
        "depthwise": (Cost(2, 1.5), Cost(20, 12)),
        # SiLU and hardswish are slow in that kernel.
        "depthwise, gated": (Cost(2, 2), Cost(20, 20)),
        "transposed": (Cost(1.5, 1), Cost(10, 15)),
        "two tensors": (Cost(1, 0.9), Cost(3, 8)),
    },
    by_value={
        "Add": Cost(25, 3),  # a float sum is written out, and quantized in a second pass
        "Mul": Cost(5, 5),
        "Sigmoid": Cost(15, 15),
        "HardSigmoid": Cost(0, 0),
    },
    conversion=3,
    channel_factor=1,
    # OpenVINO fuses a per-channel factor into a mean, on the wrong axis if the mean drops an axis.
    keeps_reduced_axes=True,
    lacks={
        "weights.block_size": BLOCKS,
        "weights.symmetric": Unsupported(
            (False,), "such layers would compute in float. Set it to true"
        ),
        "activations.bits": Unsupported(
            (16,), "such layers would compute in float, which arithmetic=float does more exactly"
        ),
        "activations.dynamic": Unsupported(
            (True,), "the linears would compute in float. Use recipe=default or weights_only"
        ),
    },
)
