# Apple's Core ML, through onnxruntime with ModelFormat=MLProgram. Use with: target=coreml
# The operators are those in the installed onnxruntime's table. The rules restate that table's notes,
# except where a comment names a file of onnxruntime/core/providers/coreml/builders in
# github.com/microsoft/onnxruntime. Not every builder is restated, so a device may refuse more.
name: coreml
description: onnxruntime's CoreML provider, in the MLProgram format
source: onnxruntime.tools.mobile_helpers
onnxruntime_table: coreml_supported_mlprogram_ops.md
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
  - {fact: input_type, one_of: [float32, float16, int32, int64, bool]}

accelerator:
  AveragePool: &two_d [&rank_4 {fact: input_rank, one_of: [4]}]
  GlobalAveragePool: *two_d
  GlobalMaxPool: *two_d
  GridSample: *two_d
  MaxPool: *two_d
  Conv:
    - {fact: input_rank, one_of: [3, 4]}
    - {fact: computed_inputs, one_of: [0, 1], reason: the chip needs a constant bias}
  ConvTranspose:
    - &constants {fact: computed_inputs, one_of: [0],
                  reason: the chip needs all inputs but the first to be constant}
    - {fact: attribute.auto_pad, one_of: [NOTSET, VALID]}
    - {fact: attribute.output_shape, max: 0, reason: the chip supports no output_shape}
    - {fact: output_padding, max: 0}
  GatherND: [{fact: attribute.batch_dims, one_of: [0]}]
  Gemm: [{fact: has_constant_weights, one_of: [true]}]
  Pow: [{fact: input_type, one_of: [float32]}, {fact: weight_type, one_of: [float32]}]
  Reshape: [*constants, {fact: rank, min: 1, max: 5}]  # impl/reshape_op_builder.cc
  Slice: [*constants, {fact: has_open_axis, one_of: [false]}]  # impl/slice_op_builder.cc
  Split: [*constants]
  Where: [{fact: output_type, one_of: [float32, float16]}]

quantization:  # its table has no quantizers, but onnxruntime unpacks int8 weights as it loads
  activations: {arithmetic: [float], dynamic: [false]}
  weights: {block_size: [null]}
