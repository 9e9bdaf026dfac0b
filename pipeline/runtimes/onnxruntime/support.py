"""What onnxruntime's CPU provider runs in integers. The costs were fitted to profiles on AVX2."""

from pipeline.models.layer_graph import Kind
from pipeline.runtimes.support import Cost, Support

SUPPORT = Support(
    "onnxruntime",
    ("Add", "Mul", "Concat", "Sigmoid", "HardSigmoid", "LeakyRelu", "AveragePool", "MatMul"),
    # Quantizing the outputs of linears as well costs transformers about 10 dB.
    float_outputs=(Kind.LINEAR,),
    products={
        "dense": (Cost(1, 0.52), Cost(3, 10)),
        "few channels": (Cost(1, 0.7), Cost(25, 45)),
        "depthwise": (Cost(2, 2.4), Cost(8, 12)),
        "transposed": (Cost(1.5, 1.5), Cost(10, 35)),  # it has no integer kernel
        "two tensors": (Cost(1, 0.85), Cost(3, 10)),
    },
    # In float, a conv's kernel absorbs an add or a hardswish after it.
    by_value={
        "Add": Cost(3, 12),
        "Mul": Cost(12, 17),
        "Concat": Cost(10, 15),
        "Sigmoid": Cost(22, 22),
        "HardSigmoid": Cost(0, 30),
        "LeakyRelu": Cost(0, 22),
        "AveragePool": Cost(8, 6),
    },
    conversion=13,
    new_layout=20,
    channel_factor=17,
    needs_onnxruntime_patterns=True,
)
