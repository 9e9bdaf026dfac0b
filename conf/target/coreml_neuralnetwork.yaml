# Apple's Core ML, through onnxruntime with ModelFormat=NeuralNetwork, the older format.
# Use with: target=coreml_neuralnetwork
# The operators are those in the installed onnxruntime's table. The rules restate that table's notes,
# except where a comment names a file of onnxruntime/core/providers/coreml/builders in
# github.com/microsoft/onnxruntime. Not every builder is restated, so a device may refuse more.
name: coreml_neuralnetwork
description: onnxruntime's CoreML provider, in the NeuralNetwork format
source: onnxruntime.tools.mobile_helpers
onnxruntime_table: coreml_supported_neuralnetwork_ops.md
computes_in: as_written
fixes_input_shapes: false
takes_open_axes: true  # helper.cc, IsInputSupported, unless RequireStaticInputShapes is set
unlisted: cpu
# What onnxruntime does to the graph before a provider sees it.
removed: [Dropout, Identity]
folded_into: {BatchNormalization: [Conv]}

limits:
  # helper.cc, IsInputSupported. Both hold for weights too.
  - {fact: input_ranks, max: 5}
  - {fact: input_lengths, max: 16384}
  # impl/base_op_builder.cc asks for float32, or in MLProgram float16. Some builders add the rest.
  - {fact: input_type, one_of: [float32, int32, int64, bool]}

accelerator:
  AveragePool: &two_d [&rank_4 {fact: input_rank, one_of: [4]}]
  GlobalAveragePool: *two_d
  GlobalMaxPool: *two_d
  MaxPool: *two_d
  Conv:
    - {fact: input_rank, one_of: [3, 4]}
    - &constants {fact: computed_inputs, one_of: [0],
                  reason: the chip needs all inputs but the first to be constant}
  DepthToSpace: [{fact: attribute.mode, one_of: [DCR]}]
  Gather: [{fact: input_ranks, min: 1, reason: the chip does not support a scalar index}]
  Gemm: &product
    - {fact: has_constant_weights, one_of: [true]}
  MatMul: *product
  Pad:
    - {fact: mode, one_of: [constant]}
    - *constants
    - {fact: changed_axes, min: 1, when: {input_rank: 3}}
    - {fact: changed_axes, min: 2, when: {input_rank: 4}}
    - {fact: changed_axes, min: 3, when: {input_rank: 5}}
  Pow: [{fact: input_type, one_of: [float32]}, {fact: weight_type, one_of: [float32]}]
  PRelu: [*constants, {fact: broadcast, one_of: [per channel, scalar]}]
  Resize:
    - *rank_4
    - *constants
    - {fact: mode, one_of: [linear, nearest]}
    - {fact: attribute.coordinate_transformation_mode, one_of: [asymmetric]}
    - {fact: attribute.nearest_mode, one_of: [floor], when: {mode: nearest}}
    - {fact: attribute.exclude_outside, one_of: [0]}
  Reshape:  # impl/reshape_op_builder.cc
    - *constants
    - &fixed {fact: has_open_axis, one_of: [false]}
    - {fact: rank, min: 1, max: 5}
  Slice: [*constants, *fixed, {fact: elements, min: 1}]  # impl/slice_op_builder.cc
  Split: [*constants]

quantization:  # its table has no quantizers, but onnxruntime unpacks int8 weights as it loads
  activations: {arithmetic: [float], dynamic: [false]}
  weights: {block_size: [null]}
