# Android's NNAPI, through onnxruntime. Use with: target=nnapi
# The operators are those in the installed onnxruntime's table. The rules restate that table's notes
# and the provider's source, for Android 11 and later: in github.com/microsoft/onnxruntime, under
# onnxruntime/core/providers/nnapi/nnapi_builtin/builders, the file that each comment names.
# Not every builder is restated, so a device may refuse more. NNAPI also hands back a partition that
# holds only a Reshape, Flatten or Identity, which is counted here.
name: nnapi
description: onnxruntime's NNAPI provider
source: onnxruntime.tools.mobile_helpers
note: NNAPI is deprecated since Android 15, and Google expects most new devices to run it on the CPU.
onnxruntime_table: nnapi_supported_ops.md
computes_in: as_written
fixes_input_shapes: false
unlisted: cpu
# What onnxruntime does to the graph before a provider sees it.
removed: [Dropout, Identity]
folded_into: {BatchNormalization: [Conv]}

limits:
  # helper.cc, GetQuantizedOpType. Any other operator between quantizers falls back with them.
  - fact: operator
    one_of: [Add, AveragePool, Concat, Conv, Gemm, MatMul, Mul, Reshape, Resize, Softmax, Transpose,
             QLinearAdd, QLinearAveragePool, QLinearConv, QLinearMatMul, QLinearSigmoid,
             QuantizeLinear, DequantizeLinear]
    when: {is_quantized: true}
    reason: the chip has no quantized version of the operator
  # op_builder_helpers.cc, IsQuantizedIOSupported and the two functions before it.
  - {fact: quantized_type, one_of: [uint8]}
  - {fact: activation_scales, max: 1}
  - {fact: quantized_weight_type, one_of: [uint8, int8]}
  - {fact: weight_zero_point, one_of: [0], when: {quantized_weight_type: int8}}
  - fact: weight_scales
    max: 1
    when: {quantized_weight_type: uint8}
    reason: &per_channel >-
      the weights have {weight_scales} scales, but the chip allows more than one only for the int8
      weights of a conv
  # impl/base_op_builder.cc asks for float32. A few builders add uint8, or int32 indices.
  - {fact: input_type, one_of: [float32, uint8, int32]}

accelerator:
  # impl/pool_op_builder.cc
  AveragePool:
    - &rank_4 {fact: input_rank, one_of: [4]}
    - &floor {fact: attribute.ceil_mode, one_of: [0]}
    - &undilated {fact: dilation, max: 1}
    - {fact: attribute.count_include_pad, one_of: [0]}
    - {fact: requantizes, one_of: [false]}
  GlobalAveragePool: [*rank_4]
  GlobalMaxPool: [*rank_4]
  MaxPool: [*rank_4, *floor, *undilated, {fact: attribute.storage_order, one_of: [0]}]
  # impl/conv_op_builder.cc. Weights behind a DequantizeLinear are constant only in a QDQ group.
  Conv:
    - *rank_4
    - &constants {fact: computed_inputs, one_of: [0],
                  reason: the chip needs all inputs but the first to be constant}
    - {fact: is_dilated, one_of: [false], when: {is_grouped: true}}
  # impl/gemm_op_builder.cc. Both become FULLY_CONNECTED, which it gives one scale for the weights.
  Gemm:
    - &one_scale {fact: weight_scales, max: 1, reason: *per_channel}
    - {fact: has_quantized_output, one_of: [true], when: {is_quantized: true}}
    - {fact: attribute.transB, one_of: [1], when: {has_constant_weights: false}}
    - {fact: attribute.transA, one_of: [0]}
    - {fact: attribute.alpha, one_of: [1]}
    - {fact: attribute.beta, one_of: [1]}
  MatMul:  # a matrix times a constant one, or two equal stacks of float ones (IsSupportedBatchMatMul)
    - *one_scale
    - {fact: rank_difference, max: 0}
    - {fact: input_rank, min: 2}
    - {fact: input_rank, max: 2, when: {is_quantized: true}}
    - {fact: has_constant_weights, one_of: [true], when: {input_rank: 2}}
    - {fact: matmul_broadcast, one_of: [none]}
  # impl/binary_op_builder.cc
  Add: &binary
    - {fact: input_ranks, max: 4}
    - {fact: input_type, one_of: [float32], when: {is_quantized: false}}
  Div: *binary
  Mul: *binary
  Pow: *binary
  PRelu: *binary
  Sub: *binary
  # impl/unary_op_builder.cc and softmax_op_builder.cc. A quantized result counts in steps of 1/256.
  Sigmoid:
    - &rank_1_to_4 {fact: input_rank, min: 1, max: 4}
    - &steps {fact: output_scale, one_of: [0.00390625]}
    - &from_zero {fact: output_zero_point, one_of: [0]}
  Softmax: [{fact: input_rank, max: 4, when: {flattens_axes: false}}, *steps, *from_zero]
  # The builders of these names, in impl/.
  Concat: [*rank_1_to_4]
  Gather: [*rank_1_to_4, {fact: computed_index_type, one_of: [int32]}]
  Reshape: [*rank_1_to_4, *constants]
  Transpose: [*rank_1_to_4]
  Resize:
    - *rank_4
    - *constants
    - {fact: changed_axes, min: 2}
    - {fact: mode, one_of: [linear, nearest]}
    - {fact: attribute.coordinate_transformation_mode, one_of: [half_pixel, align_corners, asymmetric]}
    - {fact: attribute.coordinate_transformation_mode, one_of: [asymmetric], when: {mode: nearest}}
    - {fact: attribute.nearest_mode, one_of: [floor], when: {mode: nearest}}
    - {fact: attribute.exclude_outside, one_of: [0]}
    - {fact: attribute.antialias, one_of: [0]}
  # The table's notes.
  DepthToSpace: [{fact: attribute.mode, one_of: [DCR]}]
  DequantizeLinear: [*constants]
  QuantizeLinear: [*constants]
  Pad: [{fact: mode, one_of: [constant]}, *constants, {fact: padding, min: 0}]
  Split: [{fact: axis_over_parts, max: 0}, *constants]
  Squeeze: [*constants]
  Unsqueeze: [*constants]

quantization:  # what the rules above ask of a recipe
  activations: {bits: [8, float], symmetric: [false], arithmetic: [integer, float], dynamic: [false]}
  weights: {bits: [8], block_size: [null], symmetric: [true]}
  linear_weights: {symmetric: false, per_channel: false}
  operators: [Add, Mul, Concat]
