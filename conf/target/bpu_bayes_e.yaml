# Horizon's Bayes-e BPU. Use with: target=bpu_bayes_e, or target=rdk_x5
# This lists only where the RDK X5 ONNX table in `source` differs from the RDK Ultra table.
# It was read in Chinese, since the English version at 0e03fc3 has no such table:
# docs/07_Advanced_development/04_toolchain_development/intermediate/supported_op_list.md in
# github.com/D-Robotics/rdk_doc at 532ca0f. A comment says where the page had to be interpreted.
defaults: [bpu_bayes, _self_]

name: bpu_bayes_e
description: Horizon Bayes-e BPU (RDK X5)
source: https://d-robotics.github.io/rdk_doc/Advanced_development/toolchain_development/intermediate/supported_op_list

limits:
  # The general notes, which are for both chips.
  - {fact: batch, max: 4096}
  - {fact: lengths, max: 65536}
  - {fact: tensor_bytes, max: 1073741824}
  # The rows Conv and Gemm differ in this alone: a kernel may be half as large.
  - {fact: kernel_volume, max: 32767, when: {operator: Conv, input_rank: 4}}
  - {fact: group_inputs, max: 32767, when: {operator: Gemm}}

accelerator:
  ConvTranspose:
    - &rank_4 {fact: rank, one_of: [4]}
    - {fact: batch, max: 128}
    - {fact: channels, max: 2048}
    - {fact: kernel, max: 14}
    - {fact: kernel_area, min: 2}
    - {fact: strided_kernel_volume, max: 32767}
    - {fact: stride, max: 14}
    - {fact: largest_stride, min: 2}
    - {fact: padding_over_strides, max: 0}
    - {fact: dilation, max: 1}
    - {fact: output_padding, max: 1}

  Acos: &wide [&any_rank {fact: rank, min: 1, max: 10}]
  Acosh: *wide
  Asin: *wide
  Asinh: *wide
  Atanh: *wide
  Cosh: *wide
  Erf: *wide
  Round: *wide
  Selu: *wide
  Sign: *wide
  Sinh: *wide
  Softsign: *wide
  Tan: *wide
  PRelu: [*rank_4, {fact: activation_bits, max: 8}]

  Add: &elementwise
    - *any_rank
    - &mergeable {fact: broadcast_rank, max: 4}
    - {fact: constant_inputs, max: 1}
  Mul: *elementwise
  Sub: *elementwise
  Sum: *elementwise
  Div: &any_broadcast [*any_rank, *mergeable]  # unlike the Ultra's, its row rules out no constant
  Max: *any_broadcast

  AveragePool:
    - *rank_4
    - {fact: kernel, max: 256}
    - {fact: kernel_area, min: 2, max: 8192}
    - {fact: stride, max: 256}
    - {fact: padding, max: 255}
    - {fact: dilation, max: 1}  # opset 11 has none
  ArgMax: &arg
    - {fact: input_rank, one_of: [4]}
    - {fact: axis, one_of: [1]}
    - {fact: input_channels, max: 8191}
  ArgMin: *arg
  GridSample:  # through the vendor's own exporter
    - *rank_4
    - {fact: input_sides, max: 1024}
    - {fact: input_area, max: 262144}
    - {fact: attribute.mode, one_of: [bilinear, linear, nearest]}
    - {fact: attribute.padding_mode, one_of: [zeros, border]}

on_request:  # the compiler's run_on_bpu
  Equal: &one_sided [*any_rank, *mergeable, {fact: broadcast_inputs, max: 1}]
  Greater: *one_sided
  GreaterOrEqual: *one_sided
  Less: *one_sided
  LessOrEqual: *one_sided
  Min: *any_broadcast

cpu: [
  And, Cast, CumSum, EyeLike, GRU, GatherND, GlobalLpPool, Identity, InstanceNormalization, LRN,
  LogSoftmax, LpNormalization, LpPool, MaxRoiPool, Mod, Neg, Not, OneHot, Or, RNN,
  RandomUniformLike, Range, ReduceL1, ReduceL2, ReduceLogSum, ReduceLogSumExp, ReduceMin,
  ReduceProd, ReduceSumSquare, ReverseSequence, RoiAlign, ScatterElements, ScatterND,
  ThresholdedRelu, Where,
]
