# Horizon's Bayes BPU. Use with: target=bpu_bayes
# The rules restate the page in `source`: `limits` from its general notes, and each operator from
# the row of that name in its RDK Ultra ONNX table. They were read from the fuller Chinese version,
# docs/07_Advanced_development/04_toolchain_development/intermediate/supported_op_list.md in
# github.com/D-Robotics/rdk_doc at 0e03fc3. A comment says where the page had to be interpreted.
# The page's limits on CPU kernels are not checked.
name: bpu_bayes
description: Horizon Bayes BPU (RDK Ultra)
source: https://d-robotics.github.io/rdk_doc/en/Advanced_development/toolchain_development/intermediate/supported_op_list
opset: 11

limits:  # the notes also ask for rank 4, unless a row allows others or says "no limits"
  - {fact: batch, max: 4096}
  - {fact: lengths, max: 65536}
  - {fact: tensor_bytes, max: 1073741824}

accelerator:
  Conv:
    - {fact: input_rank, one_of: [4, 5]}
    - {fact: kernel, max: 31}
    - {fact: padding, max: 256}
    - {fact: kernel_volume, max: 65535, when: {input_rank: 4}}
    # The last conv of a subgraph may have up to 65,536 channels, which `limits` checks.
    - {fact: group_inputs, max: 8192, when: {input_rank: 4, ends_subgraph: false}}
    - {fact: group_outputs, max: 8192, when: {input_rank: 4, ends_subgraph: false}}
    - {fact: stride, max: 256}
    - {fact: stride, one_of: [1, 2], when: {feeds_shortcut: true}}
    - {fact: dilation, max: 16}
    - {fact: stride, one_of: [1], when: {is_dilated: true}}
    - {fact: output_bits, max: 8, when: {is_dilated: true}}
    - {fact: input_over_dilation, max: 0}
    - {fact: batch, max: 128, when: &conv_3d {input_rank: 5}}
    - {fact: kernel_depth, max: 8191, when: *conv_3d}
    - {fact: kernel_depth_channels, max: 8192, when: *conv_3d}
    - {fact: depth_padding_excess, max: 0, when: *conv_3d}
    - {fact: aligned_volume, max: 1073741823, when: *conv_3d}
    - {fact: stride, one_of: [1, 2], when: *conv_3d}
    - {fact: stride_excess, one_of: [0], when: *conv_3d}
    - {fact: groups, max: 1, when: *conv_3d}
    - {fact: dilation, max: 1, when: *conv_3d}
  ConvTranspose:
    - &rank_4 {fact: rank, one_of: [4]}
    - {fact: batch, max: 128}
    - {fact: channels, max: 2048}
    - {fact: kernel, max: 14}
    - {fact: kernel_area, min: 2}
    - {fact: kernel_volume, max: 65535}  # the row's weight "size", read as in Conv's: one kernel's
    - {fact: stride, max: 14}
    - {fact: largest_stride, min: 2}
    - {fact: padding_over_strides, max: 0}
    - {fact: dilation, max: 1}
    - {fact: output_padding, max: 1}
  Gemm:  # runs as a conv, taken to be 1×1
    - {fact: group_inputs, max: 65535}
    - {fact: group_inputs, max: 8192, when: {ends_subgraph: false}}
    - {fact: group_outputs, max: 8192, when: {ends_subgraph: false}}
  MatMul:
    - fact: rank_difference
      max: 0
      # This puts a Linear on a sequence of tokens on the CPU, although a compiler may rewrite it.
      reason: the chip needs both inputs to have the same rank. Here they have ranks {input_ranks}
    - {fact: matrix_sides, max: 8192}
    - {fact: matrix_stack, max: 4096}
    - fact: matmul_broadcast
      one_of: [none, all of the first input, the last axes of the second input]
  LSTM: [{fact: sequence_batch, max: 1}]

  BatchNormalization: []
  Relu: []
  Slice: []
  Transpose: []
  Abs: &wide [&any_rank {fact: rank, min: 1, max: 10}]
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
  Unsqueeze: *wide
  Pow: [*any_rank, {fact: second_input_size, max: 1}]
  TopK: [*any_rank, {fact: attribute.sorted, one_of: [1]}]

  Add: &elementwise
    - &rank_2_to_5 {fact: rank, min: 2, max: 5}
    - {fact: constant_inputs, max: 1}
    - &whole_batch {fact: broadcasts_batch, one_of: [false]}
    - &mergeable {fact: merged_rank, max: 4}
  Mul: *elementwise
  Sub: *elementwise
  Sum: *elementwise
  Div: [*rank_2_to_5, *whole_batch, *mergeable, {fact: constant_inputs, max: 0}]
  Max: &one_sided [*rank_2_to_5, *mergeable, {fact: broadcast_inputs, max: 1}]

  Concat: [*rank_4, {fact: axis, min: 1}]
  Split: [{fact: axis, min: 1}, {fact: uneven_split, max: 0}]  # each part divides the axis
  Expand: [*any_rank, {fact: changed_axis_count, max: 1}]
  Tile: [*rank_4, {fact: changed_axis_count, max: 1}]
  Pad: [*rank_4, {fact: mode, one_of: [constant]}]
  Gather:
    - {fact: rank, max: 4}
    - {fact: input_ranks, max: 4}
    - {fact: computed_index_type, one_of: [int32]}
  SpaceToDepth: [&blocks {fact: blocksize, one_of: [2]}]
  DepthToSpace: [*blocks, {fact: output_channels_over_4, max: 0}]
  Resize:
    - *rank_4
    - &sides_only {fact: changed_axes, one_of: [2, 3]}
    - &simple_mode {fact: mode, one_of: [nearest, linear]}
    - &by_power_of_2 {fact: upscale_is_power_of_2, one_of: [true], when: {mode: nearest}}
    - &no_taller {fact: upscale_excess, max: 0, when: {mode: nearest}}
    - fact: attribute.coordinate_transformation_mode
      one_of: [half_pixel, pytorch_half_pixel, asymmetric, align_corners, tf_crop_and_resize]
  Upsample: [*rank_4, *sides_only, *simple_mode, *by_power_of_2, *no_taller]
  GridSample:  # through the vendor's own exporter
    - *rank_4
    - {fact: input_sides, max: 1024}
    - {fact: input_area, max: 737280}
    - {fact: attribute.mode, one_of: [bilinear, linear, nearest]}
    - {fact: attribute.padding_mode, one_of: [zeros, border]}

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
  ReduceMax:
    - *reducible
    - &one_axis {fact: reduced_axes, one_of: [one]}
    - {fact: reduced_lengths, max: 8192}
    - *keeps_axes
  ReduceSum: [*reducible, *one_axis]
  ArgMax: &arg
    - {fact: input_rank, one_of: [4]}
    - {fact: axis, one_of: [1]}
    - {fact: input_channels, max: 64}
  ArgMin: *arg

on_request:  # the compiler's run_on_bpu
  Softmax:  # the page's "PyTorch variant" works on one axis, as ONNX's does from opset 13 on
    - *rank_4
    - {fact: axis, min: 1}
    - {fact: axis, one_of: [3], when: {flattens_axes: true}}
  Equal: *one_sided
  Greater: *one_sided
  LessOrEqual: *one_sided
  Min: *one_sided
  GreaterOrEqual: [*rank_2_to_5]
  Less: [*rank_2_to_5]

cpu: [
  Acos, Acosh, And, Asin, Asinh, Atanh, Cast, Cosh, CumSum, Erf, EyeLike, GRU, GatherND,
  GlobalLpPool, Identity, InstanceNormalization, LRN, LogSoftmax, LpNormalization, LpPool,
  MaxRoiPool, Neg, Not, OneHot, Or, PRelu, RNN, RandomUniformLike, Range, ReduceL1, ReduceL2,
  ReduceLogSum, ReduceLogSumExp, ReduceMin, ReduceProd, ReduceSumSquare, ReverseSequence, RoiAlign,
  Round, ScatterElements, ScatterND, Selu, Sign, Sinh, Softsign, Tan, ThresholdedRelu, Where,
]

not_integrated: [  # the rows marked CPU※
  BitShift, Celu, Compress, ConcatFromSequence, ConvInteger, Det, Einsum, Hardmax, If, IsInf, IsNaN,
  Loop, MatMulInteger, Mean, MeanVarianceNormalization, Mod, Multinomial, QLinearConv,
  QLinearMatMul, RandomNormalLike, Scan, Scatter, SequenceAt, SequenceConstruct, SequenceErase,
  SequenceInsert, SequenceLength, Shrink, SplitToSequence, Unique, Xor,
]

# This table does not mention int32 outputs. The X3 table's Gemm row does, and the vendor's YOLO11
# sample shows them for the convs at a model's end. A dilated conv writes only int8.
int32_outputs: {Conv: {is_dilated: false}, Gemm: {}}

notes:
  IsNaN: torch's exporter adds it to scaled_dot_product_attention; write attention out to avoid it

# The page names no integer types but int8 and int16. That a BPU has no zero points is from
# 04_toolchain_development/expert/user_guide.md in github.com/D-Robotics/rdk_doc at 0e03fc3.
quantization:
  activations: {symmetric: [true]}
  weights: {symmetric: [true], bits: [8]}
