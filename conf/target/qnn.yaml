# Qualcomm's NPU, through onnxruntime's QNN provider and its HTP backend. Use with: target=qnn
# The operators and rules restate the page in `source`, which is for version 2.0.0 of the provider
# and was read at 48949b6. A comment names any other source. The page leaves each operator's types
# and sizes to Qualcomm's SDK manual, which was not read, so a device may refuse more.
name: qnn
description: onnxruntime's QNN provider, on the HTP backend
source: https://github.com/onnxruntime/onnxruntime-qnn/blob/48949b669b9f03918ce94798c2997371080997b5/docs/execution_providers/QNN-ExecutionProvider.md
note: >-
  An operator that is not quantized is assumed to run on the NPU in float16, as is the provider's
  default. Older versions of the provider take only quantized models.
provider: true
computes_in: as_written
fixes_input_shapes: false
unlisted: cpu
# What onnxruntime does to the graph before a provider sees it.
removed: [Dropout, Identity]
folded_into: {BatchNormalization: [Conv]}

limits:
  # The page calls these two the usual types, and guarantees no others.
  - {fact: quantized_type, one_of: [uint8, uint16]}

accelerator:
  Conv: &weighted
    # The page's quantized models have every operator between quantizers.
    - &grouped
      fact: dequantizes_weights
      one_of: [false]
      reason: &unrounded >-
        the weights are quantized, so the chip needs the input and output quantized too, in one type
    - {fact: has_quantized_output, one_of: [true], when: {is_quantized: true}, reason: *unrounded}
  ConvTranspose: *weighted
  Gemm: *weighted
  MatMul:
    - *grouped
    - {fact: input_type_pair, one_of: [uint8 × uint8, uint8 × uint16, uint16 × uint8]}
    - {fact: weight_scales, max: 1}  # quant_config.py, to which the page refers, in onnxruntime 1.32
  Gather: [{fact: stored_indices, min: 0}]
  LpNormalization: [{fact: attribute.p, one_of: [2]}]
  # The page's table leaves it out, but builder/op_builder_factory.cc at 001cffc has it with Flatten.
  Reshape:
  <<: {  # those with no rule
    Abs, Add, And, ArgMax, ArgMin, Asin, Atan, AveragePool, BatchNormalization, Cast, Ceil, Clip,
    Concat, Cos, CumSum, DepthToSpace, DequantizeLinear, Div, Einsum, Elu, Equal, Exp, Expand,
    Flatten, Floor, GatherElements, GatherND, Gelu, GlobalAveragePool, GlobalMaxPool, Greater,
    GreaterOrEqual, GridSample, HardSigmoid, HardSwish, InstanceNormalization, Inverse, LRN, LSTM,
    LayerNormalization, LeakyRelu, Less, LessOrEqual, Log, LogSoftmax, Max, MaxPool, Mean, Min, Mod,
    Mul, Neg, Not, Or, PRelu, Pad, Pow, QuantizeLinear, RandomUniformLike, Reciprocal, ReduceL2,
    ReduceMax, ReduceMean, ReduceMin, ReduceProd, ReduceSum, Relu, Resize, Round, STFT,
    ScatterElements, ScatterND, Sigmoid, Sign, Sin, Slice, Softmax, SpaceToDepth, Split, Sqrt,
    Squeeze, Sub, Sum, Tanh, ThresholdedRelu, Tile, TopK, Transpose, Unsqueeze, Upsample, Where,
  }

quantization:
  activations: {symmetric: [false], arithmetic: [integer, float], dynamic: [false]}
  weights: {bits: [8], block_size: [null]}
  linear_weights: {symmetric: false, per_channel: false}  # the rules of MatMul
