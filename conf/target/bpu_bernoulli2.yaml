# Horizon's Bernoulli2 BPU. Use with: target=bpu_bernoulli2
# The rules restate the page in `source`: `limits` from its general notes, and each operator from
# the row of that name in its RDK X3 ONNX table. They were read from the fuller Chinese version,
# docs/07_Advanced_development/04_toolchain_development/intermediate/supported_op_list.md in
# github.com/D-Robotics/rdk_doc at 0e03fc3. A comment says where the page had to be interpreted.
# The page's limits on CPU kernels are not checked.
name: bpu_bernoulli2
description: Horizon Bernoulli2 BPU (RDK X3)
source: https://d-robotics.github.io/rdk_doc/en/Advanced_development/toolchain_development/intermediate/supported_op_list
opset: 11

limits:
  - {fact: model_batch, max: 128}
  - {fact: batch, max: 128, when: {input_rank: 4}}  # at other ranks, axis 0 may count tokens
  - {fact: activation_bits, max: 8}  # the page grants int16 only in its RDK Ultra tables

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
    - {fact: dilation_is_power_of_2, one_of: [true]}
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
  Gemm:  # runs as a conv whose kernel is the whole map, from before that was flattened
    - {fact: dense_channels, max: 16384}
    - {fact: dense_channels, max: 2048, when: {dense_map: up to 7×7}}
    - {fact: dense_channels, max: 2048, when: {dense_map: over 7×7}}
    - {fact: dense_volume, max: 32768, when: {dense_map: up to 7×7}}
    # H × W/8 × C/4 is at most 1024 with int8 output, and under 2048 with int32.
    - {fact: dense_volume, max: 32768, when: {ends_subgraph: false}}
    - {fact: dense_volume, max: 65535}
    - {fact: group_outputs, max: 4096}
  # The rows of these two say CPU. But a Gemm reads the feature map directly, so they do no work.
  Flatten: &part_of_gemm
    - fact: flattens_for_gemm
      one_of: [true]
      reason: the chip takes it only where it flattens a feature map for an accelerated Gemm
  Reshape: *part_of_gemm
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
    - *rank_4
    - *narrow
    - {fact: broadcast, one_of: [none, per channel]}
    - {fact: constant_inputs, max: 0, when: {broadcast: per channel}}
  Sum: *add
  Mul: [*rank_4, *narrow, &simple {fact: broadcast, one_of: [none, per channel, scalar]}]
  Div: [*rank_4, *narrow, *simple, {fact: constant_inputs, max: 0}]

  Concat: [*narrow]
  Split: [*rank_4, {fact: axis, min: 1}, {fact: uneven_split, max: 0}]
  Pad: [*rank_4, {fact: mode, one_of: [constant]}, &sides_only {fact: changed_axes, one_of: [2, 3]}]
  DepthToSpace: &blocks [{fact: blocksize, one_of: [2]}]
  SpaceToDepth: *blocks
  Resize:
    - *rank_4
    - *sides_only
    - &simple_mode {fact: mode, one_of: [nearest, linear]}
    - &by_power_of_2 {fact: upscale_is_power_of_2, one_of: [true], when: {mode: nearest}}
    - &no_taller {fact: upscale_excess, max: 0, when: {mode: nearest}}
    - fact: attribute.coordinate_transformation_mode
      one_of: [half_pixel, pytorch_half_pixel, asymmetric, align_corners, tf_crop_and_resize]
  Upsample: [*rank_4, *sides_only, *simple_mode, *by_power_of_2, *no_taller]

  MaxPool: [*rank_4, {fact: kernel, max: 64}, {fact: stride, max: 185}, {fact: dilation, max: 1}]
  # The row's stride "∈ {1, 185}" is read as a range, like MaxPool's.
  AveragePool: [*rank_4, {fact: kernel, max: 7}, {fact: stride, max: 185}]
  GlobalAveragePool: [{fact: input_area, max: 8192}]
  GlobalMaxPool: [{fact: input_sides, max: 1024}]
  ReduceMean: [{fact: reduced_axes, one_of: [H and W]}]
  ArgMax:
    - {fact: input_rank, one_of: [4]}
    - {fact: axis, one_of: [1]}
    - {fact: input_channels, max: 64}

on_request:  # the compiler's run_on_bpu
  Softmax:
    - *rank_4
    - {fact: axis, one_of: [1]}
    - {fact: is_output, one_of: [true]}

cpu: [
  Abs, Acos, Acosh, And, ArgMin, Asin, Asinh, Atan, Atanh, Cast, Ceil, Cosh, CumSum, Elu, Equal,
  Erf, Expand, EyeLike, Floor, GRU, Gather, GatherElements, GatherND, GlobalLpPool, Greater,
  GreaterOrEqual, HardSigmoid, Identity, InstanceNormalization, LRN, Less, LessOrEqual, Log,
  LogSoftmax, LpNormalization, LpPool, Max, MaxRoiPool, Min, Neg, NonZero, Not, OneHot, Or, RNN,
  RandomUniformLike, Range, ReduceL1, ReduceL2, ReduceLogSum, ReduceLogSumExp, ReduceMax, ReduceMin,
  ReduceProd, ReduceSum, ReduceSumSquare, ReverseSequence, RoiAlign, Round, ScatterElements,
  ScatterND, Selu, Sign, Sinh, Softsign, Squeeze, Sub, Tan, ThresholdedRelu, Tile, TopK, Transpose,
  Unsqueeze, Where,
]

not_integrated: [  # the rows marked CPU※
  BitShift, Celu, Compress, ConcatFromSequence, ConvInteger, Det, Einsum, GridSample, Hardmax, If,
  IsInf, IsNaN, Loop, MatMulInteger, Mean, MeanVarianceNormalization, Mod, Multinomial, QLinearConv,
  QLinearMatMul, RandomNormalLike, Scan, Scatter, SequenceAt, SequenceConstruct, SequenceErase,
  SequenceInsert, SequenceLength, Shrink, SplitToSequence, Unique, Xor,
]

folded_into: {BatchNormalization: [Conv], Relu: [Conv, BatchNormalization]}
int32_outputs: {Conv: {}, Gemm: {}}  # from the Gemm row, since a Gemm runs as a conv

notes:
  IsNaN: torch's exporter adds it to scaled_dot_product_attention; write attention out to avoid it

# The page names no integer types but int8 and int16. That a BPU has no zero points is from
# 04_toolchain_development/expert/user_guide.md in github.com/D-Robotics/rdk_doc at 0e03fc3.
quantization:
  activations: {symmetric: [true], bits: [8]}
  weights: {symmetric: [true], bits: [8]}
