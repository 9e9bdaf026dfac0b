# Horizon's Bernoulli2 BPU. Use with: target=bpu_bernoulli2
# The rules restate the RDK X3 ONNX table on the page in `source`, which covers opsets 10 and 11.
name: bpu_bernoulli2
description: Horizon Bernoulli2 BPU (RDK X3)
source: https://d-robotics.github.io/rdk_doc/en/Advanced_development/toolchain_development/intermediate/supported_op_list

limits:
  - {fact: batch, max: 128}

accelerator:
  Conv:
    - {fact: input_rank, max: 4, otherwise: unsupported}
    - &rank_4 {fact: rank, one_of: [4]}
    - {fact: kernel, max: 7}
    - {fact: kernel_volume, max: 32768}
    - {fact: group_inputs, max: 4096}
    - {fact: group_outputs, max: 4096}
    - {fact: group_inputs, max: 2048, when: {is_plain: false}}
    - {fact: group_outputs, max: 2048, when: {is_plain: false}}
    - {fact: stride, one_of: [1, 2], when: {feeds_shortcut: true}}
    - {fact: dilation, one_of: [1, 2, 4, 8, 16, 32, 64, 128, 256]}
    - {fact: dilation_over_stride, max: 0, when: {is_dilated: true}}
    - {fact: dilation_excess, max: 0}
  ConvTranspose:
    - *rank_4
    - {fact: kernel, min: 2, max: 14}
    - &narrow {fact: channels, max: 2048}
    - {fact: stride, one_of: [2, 4]}
    - {fact: stride_excess, max: 0}
    - {fact: padding_excess, max: 0}
    - {fact: dilation, max: 1}
  Gemm:  # runs as a conv on a 1×1 map
    - {fact: group_inputs, max: 16384}
    - {fact: group_outputs, max: 4096}
  MatMul: [{fact: matmul_form, one_of: [feature × constant, 1×B×M×K × 1×1×K×N]}]
  LSTM: [{fact: sequence_batch, max: 1}]

  BatchNormalization: []
  Clip: []
  Exp: []
  LeakyRelu: []
  PRelu: []
  Reciprocal: []
  Relu: []
  Slice: []
  Sigmoid: [{fact: aligned_elements, max: 8192}]
  Cos: &table_lookup [{fact: sample_elements, max: 8192}]
  Sin: *table_lookup
  Softplus: *table_lookup
  Sqrt: *table_lookup
  Tanh: *table_lookup
  Pow: [{fact: second_input_size, max: 1}]

  Add: &add
    - *narrow
    - &simple_broadcast {fact: broadcast, one_of: [none, per channel, scalar]}
  Sum: *add
  Mul: [*rank_4, *narrow, *simple_broadcast]
  Div: [*rank_4, *narrow, *simple_broadcast, {fact: constant_inputs, max: 0}]

  Concat: [*narrow]
  Split: [*rank_4, {fact: axis, min: 1}, {fact: uneven_split, max: 0}]
  Pad: [*rank_4, {fact: mode, one_of: [constant]}, &sides_only {fact: changed_axes, one_of: [2, 3]}]
  DepthToSpace: &blocks [{fact: blocksize, one_of: [2]}]
  SpaceToDepth: *blocks
  Resize:
    - *rank_4
    - *sides_only
    - {fact: mode, one_of: [nearest, linear]}
    - {fact: upscale, one_of: [2, 4, 8, 16, 32, 64, 128, 256], when: {mode: nearest}}
    - {fact: upscale_excess, max: 0, when: {mode: nearest}}

  MaxPool: [*rank_4, {fact: kernel, max: 64}, {fact: stride, max: 185}, {fact: dilation, max: 1}]
  AveragePool: [*rank_4, {fact: kernel, max: 7}, {fact: stride, max: 185}]
  GlobalAveragePool: [{fact: input_area, max: 8192}]
  GlobalMaxPool: [{fact: input_sides, max: 1024}]
  ReduceMean: [{fact: reduced_axes, one_of: [H and W]}]
  ArgMax:
    - {fact: input_rank, one_of: [4]}
    - {fact: axis, one_of: [1]}
    - {fact: input_channels, max: 64}

cpu: [
  Abs, Acos, Acosh, And, ArgMin, Asin, Asinh, Atan, Atanh, Cast, Ceil, Cosh, CumSum, Elu, Equal,
  Erf, Expand, EyeLike, Flatten, Floor, GRU, Gather, GatherElements, GatherND, GlobalLpPool,
  Greater, GreaterOrEqual, HardSigmoid, Identity, InstanceNormalization, LRN, Less, LessOrEqual,
  Log, LogSoftmax, LpNormalization, LpPool, Max, MaxRoiPool, Min, Neg, NonZero, Not, OneHot, Or,
  RNN, Range, ReduceL1, ReduceL2, ReduceLogSum, ReduceLogSumExp, ReduceMax, ReduceMin, ReduceProd,
  ReduceSum, ReduceSumSquare, Reshape, ReverseSequence, RoiAlign, Round, ScatterElements,
  ScatterND, Selu, Sign, Sinh, Softmax, Softsign, Squeeze, Sub, Tan, ThresholdedRelu, Tile, TopK,
  Transpose, Unsqueeze, Where,
]

notes:
  Softmax: the compiler's run_on_bpu option can move it when it is an output of rank 4, on axis 1
