"""What XNNPACK runs in integers, according to ExecuTorch's partitioner.

The costs were fitted to profiles on AVX2, except for dense integer products. Those gain less on
AVX2 than on phones, so they are assumed to be twice as fast as float.
"""

from pipeline.runtimes.support import BLOCKS, Cost, Support, Unsupported

SUPPORT = Support(
    "executorch",
    ("Add", "Mul", "Concat"),
    float_outputs=(),
    products={
        "dense": (Cost(1, 0.5), Cost(3, 6)),
        "few channels": (Cost(1, 0.9), Cost(30, 40)),
        "depthwise": (Cost(2, 3), Cost(8, 12)),
        "transposed": (Cost(1.5, 1), Cost(10, 20)),
        "two tensors": (Cost(1, 1), Cost(3, 3)),
    },
    by_value={
        "Add": Cost(6, 6),
        "Mul": Cost(8, 10),
        "Concat": Cost(8, 3),
        "Sigmoid": Cost(15, 15),
        "HardSigmoid": Cost(5, 5),
    },
    conversion=4,
    channel_factor=8,
    saturates=False,
    dynamic_linears=True,
    unpacks_weights=False,
    lacks={
        "weights.block_size": BLOCKS,
        "weights.bits": Unsupported((4,), "each weight would still take a byte. Use 8"),
        "weights.symmetric": Unsupported(
            (False,), "XNNPACK's weights have no zero point. Set it to true"
        ),
        "activations.bits": Unsupported(
            (16,), "XNNPACK has no 16-bit integer kernels. Use 8, or float for single layers"
        ),
        "activations.arithmetic": Unsupported(
            ("float",),
            "XNNPACK's float kernels take only float weights, so the file would be no smaller. "
            "Use recipe=default, with activations.bits=float for a layer that must stay float",
        ),
    },
)
