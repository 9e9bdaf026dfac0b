# Horizon's Bayes BPU. Use with: target=bpu_bayes
# The rules restate the RDK Ultra ONNX table on the page in `source`, which covers opsets 10 and 11.
name: bpu_bayes
description: Horizon Bayes BPU (RDK Ultra)
source: https://d-robotics.github.io/rdk_doc/en/Advanced_development/toolchain_development/intermediate/supported_op_list

limits:
  - {fact: batch, max: 4096}
  - {fact: lengths, max: 65536}
  - {fact: elements, max: 1073741824}  # 1 GB of int8

accelerator:
  Conv:
    - {fact: input_rank, one_of: [4, 5]}
    - {fact: kernel, max: 31}
    - {fact: padding, max: 256}
    - {fact: kernel_volume, max: 65535, when: {input_rank: 4}}
    - {fact: group_inputs, max: 8192}
    - {fact: group_outputs, max: 8192, when: {input_rank: 4, is_last: false}}
    - {fact: stride, max: 256}
    - {fact: stride, one_of: [1, 2], when: {feeds_shortcut: true}}
    - {fact: dilation, max: 16}
    - {fact: stride, one_of: [1], when: {is_dilated: true}}
    - {fact: input_over_dilation, max: 0}
    - {fact: batch, max: 128, when: {input_rank: 5}}
    - {fact: stride, one_of: [1, 2], when: {input_rank: 5}}
    - {fact: stride_excess, one_of: [0], when: {input_rank: 5}}
    - {fact: groups, max: 1, when: {input_rank: 5}}
    - {fact: dilation, max: 1, when: {input_rank: 5}}
  ConvTranspose:
    - &rank_4 {fact: rank, one_of: [4]}
    - {fact: batch, max: 128}
    - {fact: channels, max: 2048}
    - {fact: kernel, max: 14}
    - {fact: kernel_area, min: 2}
    - {fact: stride, max: 14}
    - {fact: largest_stride, min: 2}
    - {fact: dilation, max: 1}
    - {fact: output_padding, max: 1}
  Gemm:  # runs as a 1×1 conv
    - {fact: group_inputs, max: 8192}
    - {fact: group_outputs, max: 8192, when: {is_last: false}}
  MatMul:
    - {fact: rank_difference, max: 0}
    - {fact: matrix_sides, max: 8192}
    - {fact: matrix_stack, max: 4096}
  LSTM: [{fact: sequence_batch, max: 1}]

  BatchNormalization: []
  Relu: []
  Slice: []
  Transpose: []
  Abs: &wide [{fact: rank, min: 1, max: 10}]
  Atan: *wide
  Ceil: *wide
  Clip: *wide
  Cos: *wide
  Elu: *wide
  Exp: *wide
  Flatten: *wide
  Floor: *wide
  GatherElements: *wide
  HardSigmoid: *wide
  LeakyRelu: *wide
  Log: *wide
  Reciprocal: *wide
  Reshape: *wide
  Sigmoid: *wide
  Sin: *wide
  Softplus: *wide
  Sqrt: *wide
  Squeeze: *wide
  Tanh: *wide
  TopK: *wide
  Unsqueeze: *wide
  Pow: [{fact: rank, min: 1, max: 10}, {fact: second_input_size, max: 1}]

  Add: &elementwise
    - &rank_2_to_5 {fact: rank, min: 2, max: 5}
    - &whole_batch {fact: broadcasts_batch, one_of: [false]}
  Mul: *elementwise
  Sub: *elementwise
  Sum: *elementwise
  Div: [*rank_2_to_5, *whole_batch, {fact: constant_inputs, max: 0}]
  Max: [*rank_2_to_5]

  Concat: [*rank_4, {fact: axis, min: 1}]
  Split: [{fact: axis, min: 1}, {fact: uneven_split, max: 0}]
  Expand: [{fact: changed_axis_count, max: 1}]
  Tile: [*rank_4, {fact: changed_axis_count, max: 1}]
  Pad: [*rank_4, {fact: mode, one_of: [constant]}]
  Gather: [{fact: rank, max: 4}, {fact: computed_index_type, one_of: [int32]}]
  DepthToSpace: &blocks [{fact: blocksize, one_of: [2]}]
  SpaceToDepth: *blocks
  Resize:
    - *rank_4
    - {fact: changed_axes, one_of: [2, 3]}
    - {fact: mode, one_of: [nearest, linear]}
    - {fact: upscale, one_of: [2, 4, 8, 16, 32, 64, 128, 256], when: {mode: nearest}}
    - {fact: upscale_excess, max: 0, when: {mode: nearest}}

  MaxPool: &pool
    - *rank_4
    - {fact: kernel, max: 256}
    - {fact: stride, max: 256}
    - {fact: padding, max: 256}
    - {fact: dilation, max: 1}
  AveragePool: *pool
  GlobalAveragePool: [*rank_4]
  GlobalMaxPool: [*rank_4, {fact: input_sides, max: 256}]
  ReduceMean:
    - &reducible {fact: input_rank, min: 2, max: 5}
    - {fact: reduced_axes, one_of: [one, H and W]}
    - &keeps_axes {fact: keepdims, one_of: [1]}
  ReduceMax: [*reducible, &one_axis {fact: reduced_axes, one_of: [one]}, *keeps_axes]
  ReduceSum: [*reducible, *one_axis]
  ArgMax: &arg
    - {fact: input_rank, one_of: [4]}
    - {fact: axis, one_of: [1]}
    - {fact: input_channels, max: 64}
  ArgMin: *arg

cpu: [
  Acos, Acosh, And, Asin, Asinh, Atanh, Cast, Cosh, CumSum, Equal, Erf, EyeLike, GRU, GatherND,
  GlobalLpPool, Greater, GreaterOrEqual, Identity, InstanceNormalization, LRN, Less, LessOrEqual,
  LogSoftmax, LpNormalization, LpPool, MaxRoiPool, Min, Neg, Not, OneHot, Or, PRelu, RNN, Range,
  ReduceL1, ReduceL2, ReduceLogSum, ReduceLogSumExp, ReduceMin, ReduceProd, ReduceSumSquare,
  ReverseSequence, RoiAlign, Round, ScatterElements, ScatterND, Selu, Sign, Sinh, Softmax,
  Softsign, Tan, ThresholdedRelu, Where,
]

notes:
  Softmax: the compiler's run_on_bpu option can move it for rank 4
  Equal: &opt_in the compiler's run_on_bpu option can move it
  Greater: *opt_in
  Less: *opt_in
  Min: *opt_in
