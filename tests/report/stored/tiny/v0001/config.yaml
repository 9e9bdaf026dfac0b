name: tiny
output_root: outputs
seed: 0
threads: 1
cache: true
fail_on: never
limits: {}
profiler:
  kind: null
  stages: null
stages:
  train_data:
    kind: load_data
    split: train
  calib_data:
    kind: load_data
    split: calibration
  eval_data:
    kind: load_data
    split: eval
    limit: 200
  source:
    kind: load_model
    factory: tiny_net.TinyNet
    train:
      epochs: 5
      lr: 0.01
  float:
    kind: train
    model: source
    data: train_data
  fused:
    kind: fuse
    model: float
    data: calib_data
  calib:
    kind: calibrate
    model: fused
    data: calib_data
  qat:
    kind: qat
    model: calib
    data: train_data
    steps: 5
  int8:
    kind: convert
    model: qat
  float_onnx:
    kind: export_onnx
    model: fused
    data: calib_data
  onnx:
    kind: export_onnx
    model: int8
    data: calib_data
  shared:
    kind: check_shared
    models:
    - float
    data: calib_data
  fusion:
    kind: check_fused
    models:
    - float
    data: calib_data
  scores:
    kind: evaluate
    models:
    - float
    - float_onnx
    - int8
    - onnx
    data: eval_data
  drift:
    kind: featuremap_similarity
    models:
    - float
    - calib
    - onnx
    data: eval_data
  stats:
    kind: featuremap_stats
    models:
    - onnx
    data: eval_data
  weights:
    kind: compare_weights
    models:
    - float
    - onnx
    data: eval_data
  quantizers:
    kind: check_quantizers
    models:
    - calib
    data: eval_data
  blame:
    kind: sensitivity
    models:
    - float
    - calib
    data: eval_data
    calibration: calib_data
  placement:
    kind: deploy_device
    models:
    - onnx
    data: eval_data
  execution:
    kind: kernels
    models:
    - onnx
    data: eval_data
  timing:
    kind: latency
    models:
    - int8
    - float_onnx
    - onnx
    data: eval_data
    runs: 40
    batch_size: 256
  ops:
    kind: profile_ops
    models:
    - onnx
    data: eval_data
  memory:
    kind: memory
    models:
    - float_onnx
    - onnx
    data: eval_data
  tuned:
    kind: tune
    model: fused
    calibration: calib_data
    data: train_data
    holdout: eval_data
    min_sqnr_db: 25
    target:
      name: bpu_bayes
      description: Horizon Bayes BPU (RDK Ultra)
      source: https://d-robotics.github.io/rdk_doc/en/Advanced_development/toolchain_development/intermediate/supported_op_list
      opset: 11
      limits:
      - fact: batch
        max: 4096
      - fact: lengths
        max: 65536
      - fact: tensor_bytes
        max: 1073741824
      accelerator:
        Conv:
        - fact: input_rank
          one_of:
          - 4
          - 5
        - fact: kernel
          max: 31
        - fact: padding
          max: 256
        - fact: kernel_volume
          max: 65535
          when:
            input_rank: 4
        - fact: group_inputs
          max: 8192
          when:
            input_rank: 4
            ends_subgraph: false
        - fact: group_outputs
          max: 8192
          when:
            input_rank: 4
            ends_subgraph: false
        - fact: stride
          max: 256
        - fact: stride
          one_of:
          - 1
          - 2
          when:
            feeds_shortcut: true
        - fact: dilation
          max: 16
        - fact: stride
          one_of:
          - 1
          when:
            is_dilated: true
        - fact: output_bits
          max: 8
          when:
            is_dilated: true
        - fact: input_over_dilation
          max: 0
        - fact: batch
          max: 128
          when:
            input_rank: 5
        - fact: kernel_depth
          max: 8191
          when:
            input_rank: 5
        - fact: kernel_depth_channels
          max: 8192
          when:
            input_rank: 5
        - fact: depth_padding_excess
          max: 0
          when:
            input_rank: 5
        - fact: aligned_volume
          max: 1073741823
          when:
            input_rank: 5
        - fact: stride
          one_of:
          - 1
          - 2
          when:
            input_rank: 5
        - fact: stride_excess
          one_of:
          - 0
          when:
            input_rank: 5
        - fact: groups
          max: 1
          when:
            input_rank: 5
        - fact: dilation
          max: 1
          when:
            input_rank: 5
        ConvTranspose:
        - fact: rank
          one_of:
          - 4
        - fact: batch
          max: 128
        - fact: channels
          max: 2048
        - fact: kernel
          max: 14
        - fact: kernel_area
          min: 2
        - fact: kernel_volume
          max: 65535
        - fact: stride
          max: 14
        - fact: largest_stride
          min: 2
        - fact: padding_over_strides
          max: 0
        - fact: dilation
          max: 1
        - fact: output_padding
          max: 1
        Gemm:
        - fact: group_inputs
          max: 65535
        - fact: group_inputs
          max: 8192
          when:
            ends_subgraph: false
        - fact: group_outputs
          max: 8192
          when:
            ends_subgraph: false
        MatMul:
        - fact: rank_difference
          max: 0
          reason: its inputs must have equal ranks, which those of a Linear on tokens
            have not
        - fact: matrix_sides
          max: 8192
        - fact: matrix_stack
          max: 4096
        - fact: matmul_broadcast
          one_of:
          - none
          - all of the first input
          - the last axes of the second input
        LSTM:
        - fact: sequence_batch
          max: 1
        BatchNormalization: []
        Relu: []
        Slice: []
        Transpose: []
        Abs:
        - fact: rank
          min: 1
          max: 10
        Atan:
        - fact: rank
          min: 1
          max: 10
        Ceil:
        - fact: rank
          min: 1
          max: 10
        Clip:
        - fact: rank
          min: 1
          max: 10
        Cos:
        - fact: rank
          min: 1
          max: 10
        Elu:
        - fact: rank
          min: 1
          max: 10
        Exp:
        - fact: rank
          min: 1
          max: 10
        Flatten:
        - fact: rank
          min: 1
          max: 10
        Floor:
        - fact: rank
          min: 1
          max: 10
        GatherElements:
        - fact: rank
          min: 1
          max: 10
        HardSigmoid:
        - fact: rank
          min: 1
          max: 10
        LeakyRelu:
        - fact: rank
          min: 1
          max: 10
        Log:
        - fact: rank
          min: 1
          max: 10
        Reciprocal:
        - fact: rank
          min: 1
          max: 10
        Reshape:
        - fact: rank
          min: 1
          max: 10
        Sigmoid:
        - fact: rank
          min: 1
          max: 10
        Sin:
        - fact: rank
          min: 1
          max: 10
        Softplus:
        - fact: rank
          min: 1
          max: 10
        Sqrt:
        - fact: rank
          min: 1
          max: 10
        Squeeze:
        - fact: rank
          min: 1
          max: 10
        Tanh:
        - fact: rank
          min: 1
          max: 10
        Unsqueeze:
        - fact: rank
          min: 1
          max: 10
        Pow:
        - fact: rank
          min: 1
          max: 10
        - fact: second_input_size
          max: 1
        TopK:
        - fact: rank
          min: 1
          max: 10
        - fact: attribute.sorted
          one_of:
          - 1
        Add:
        - fact: rank
          min: 2
          max: 5
        - fact: constant_inputs
          max: 1
        - fact: broadcasts_batch
          one_of:
          - false
        - fact: merged_rank
          max: 4
        Mul:
        - fact: rank
          min: 2
          max: 5
        - fact: constant_inputs
          max: 1
        - fact: broadcasts_batch
          one_of:
          - false
        - fact: merged_rank
          max: 4
        Sub:
        - fact: rank
          min: 2
          max: 5
        - fact: constant_inputs
          max: 1
        - fact: broadcasts_batch
          one_of:
          - false
        - fact: merged_rank
          max: 4
        Sum:
        - fact: rank
          min: 2
          max: 5
        - fact: constant_inputs
          max: 1
        - fact: broadcasts_batch
          one_of:
          - false
        - fact: merged_rank
          max: 4
        Div:
        - fact: rank
          min: 2
          max: 5
        - fact: broadcasts_batch
          one_of:
          - false
        - fact: merged_rank
          max: 4
        - fact: constant_inputs
          max: 0
        Max:
        - fact: rank
          min: 2
          max: 5
        - fact: merged_rank
          max: 4
        - fact: broadcast_inputs
          max: 1
        Concat:
        - fact: rank
          one_of:
          - 4
        - fact: axis
          min: 1
        Split:
        - fact: axis
          min: 1
        - fact: uneven_split
          max: 0
        Expand:
        - fact: rank
          min: 1
          max: 10
        - fact: changed_axis_count
          max: 1
        Tile:
        - fact: rank
          one_of:
          - 4
        - fact: changed_axis_count
          max: 1
        Pad:
        - fact: rank
          one_of:
          - 4
        - fact: mode
          one_of:
          - constant
        Gather:
        - fact: rank
          max: 4
        - fact: input_ranks
          max: 4
        - fact: computed_index_type
          one_of:
          - int32
        SpaceToDepth:
        - fact: blocksize
          one_of:
          - 2
        DepthToSpace:
        - fact: blocksize
          one_of:
          - 2
        - fact: output_channels_over_4
          max: 0
        Resize:
        - fact: rank
          one_of:
          - 4
        - fact: changed_axes
          one_of:
          - 2
          - 3
        - fact: mode
          one_of:
          - nearest
          - linear
        - fact: upscale_is_power_of_2
          one_of:
          - true
          when:
            mode: nearest
        - fact: upscale_excess
          max: 0
          when:
            mode: nearest
        - fact: attribute.coordinate_transformation_mode
          one_of:
          - half_pixel
          - pytorch_half_pixel
          - asymmetric
          - align_corners
          - tf_crop_and_resize
        Upsample:
        - fact: rank
          one_of:
          - 4
        - fact: changed_axes
          one_of:
          - 2
          - 3
        - fact: mode
          one_of:
          - nearest
          - linear
        - fact: upscale_is_power_of_2
          one_of:
          - true
          when:
            mode: nearest
        - fact: upscale_excess
          max: 0
          when:
            mode: nearest
        GridSample:
        - fact: rank
          one_of:
          - 4
        - fact: input_sides
          max: 1024
        - fact: input_area
          max: 737280
        - fact: attribute.mode
          one_of:
          - bilinear
          - linear
          - nearest
        - fact: attribute.padding_mode
          one_of:
          - zeros
          - border
        MaxPool:
        - fact: rank
          one_of:
          - 4
        - fact: kernel
          max: 256
        - fact: stride
          max: 256
        - fact: padding
          max: 256
        - fact: dilation
          max: 1
        AveragePool:
        - fact: rank
          one_of:
          - 4
        - fact: kernel
          max: 256
        - fact: stride
          max: 256
        - fact: padding
          max: 256
        - fact: dilation
          max: 1
        GlobalAveragePool:
        - fact: rank
          one_of:
          - 4
        GlobalMaxPool:
        - fact: rank
          one_of:
          - 4
        - fact: input_sides
          max: 256
        ReduceMean:
        - fact: input_rank
          min: 2
          max: 5
        - fact: reduced_axes
          one_of:
          - one
          - H and W
        - fact: keepdims
          one_of:
          - 1
        ReduceMax:
        - fact: input_rank
          min: 2
          max: 5
        - fact: reduced_axes
          one_of:
          - one
        - fact: reduced_lengths
          max: 8192
        - fact: keepdims
          one_of:
          - 1
        ReduceSum:
        - fact: input_rank
          min: 2
          max: 5
        - fact: reduced_axes
          one_of:
          - one
        ArgMax:
        - fact: input_rank
          one_of:
          - 4
        - fact: axis
          one_of:
          - 1
        - fact: input_channels
          max: 64
        ArgMin:
        - fact: input_rank
          one_of:
          - 4
        - fact: axis
          one_of:
          - 1
        - fact: input_channels
          max: 64
      on_request:
        Softmax:
        - fact: rank
          one_of:
          - 4
        - fact: axis
          min: 1
        - fact: axis
          one_of:
          - 3
          when:
            flattens_axes: true
        Equal:
        - fact: rank
          min: 2
          max: 5
        - fact: merged_rank
          max: 4
        - fact: broadcast_inputs
          max: 1
        Greater:
        - fact: rank
          min: 2
          max: 5
        - fact: merged_rank
          max: 4
        - fact: broadcast_inputs
          max: 1
        LessOrEqual:
        - fact: rank
          min: 2
          max: 5
        - fact: merged_rank
          max: 4
        - fact: broadcast_inputs
          max: 1
        Min:
        - fact: rank
          min: 2
          max: 5
        - fact: merged_rank
          max: 4
        - fact: broadcast_inputs
          max: 1
        GreaterOrEqual:
        - fact: rank
          min: 2
          max: 5
        Less:
        - fact: rank
          min: 2
          max: 5
      cpu:
      - Acos
      - Acosh
      - And
      - Asin
      - Asinh
      - Atanh
      - Cast
      - Cosh
      - CumSum
      - Erf
      - EyeLike
      - GRU
      - GatherND
      - GlobalLpPool
      - Identity
      - InstanceNormalization
      - LRN
      - LogSoftmax
      - LpNormalization
      - LpPool
      - MaxRoiPool
      - Neg
      - Not
      - OneHot
      - Or
      - PRelu
      - RNN
      - RandomUniformLike
      - Range
      - ReduceL1
      - ReduceL2
      - ReduceLogSum
      - ReduceLogSumExp
      - ReduceMin
      - ReduceProd
      - ReduceSumSquare
      - ReverseSequence
      - RoiAlign
      - Round
      - ScatterElements
      - ScatterND
      - Selu
      - Sign
      - Sinh
      - Softsign
      - Tan
      - ThresholdedRelu
      - Where
      not_integrated:
      - BitShift
      - Celu
      - Compress
      - ConcatFromSequence
      - ConvInteger
      - Det
      - Einsum
      - Hardmax
      - If
      - IsInf
      - IsNaN
      - Loop
      - MatMulInteger
      - Mean
      - MeanVarianceNormalization
      - Mod
      - Multinomial
      - QLinearConv
      - QLinearMatMul
      - RandomNormalLike
      - Scan
      - Scatter
      - SequenceAt
      - SequenceConstruct
      - SequenceErase
      - SequenceInsert
      - SequenceLength
      - Shrink
      - SplitToSequence
      - Unique
      - Xor
      int32_outputs:
        Conv:
          is_dilated: false
        Gemm: {}
      notes:
        IsNaN: torch's exporter adds it to scaled_dot_product_attention; written-out
          attention has none
model:
  factory:
    _target_: pipeline.examples.digits.DigitsNet
    width: 32
  path: null
  train:
    epochs: 10
    lr: 0.003
data:
  factory: pipeline.examples.digits.samples
  label: digit
  batch_size: 32
  limit: null
recipe:
  activations:
    bits: 8
    symmetric: false
    calibration: minmax
    percentile: 99.99
    equalize: 0.0
  weights:
    range: reduced
    per_channel: true
    symmetric: true
    bias_correction: true
    rounding: nearest
  calibration_share: 1.0
  overrides: []
device:
  name: cpu
target:
  name: bpu_bayes
  description: Horizon Bayes BPU (RDK Ultra)
  source: https://d-robotics.github.io/rdk_doc/en/Advanced_development/toolchain_development/intermediate/supported_op_list
  opset: 11
  limits:
  - fact: batch
    max: 4096
  - fact: lengths
    max: 65536
  - fact: tensor_bytes
    max: 1073741824
  accelerator:
    Conv:
    - fact: input_rank
      one_of:
      - 4
      - 5
    - fact: kernel
      max: 31
    - fact: padding
      max: 256
    - fact: kernel_volume
      max: 65535
      when:
        input_rank: 4
    - fact: group_inputs
      max: 8192
      when:
        input_rank: 4
        ends_subgraph: false
    - fact: group_outputs
      max: 8192
      when:
        input_rank: 4
        ends_subgraph: false
    - fact: stride
      max: 256
    - fact: stride
      one_of:
      - 1
      - 2
      when:
        feeds_shortcut: true
    - fact: dilation
      max: 16
    - fact: stride
      one_of:
      - 1
      when:
        is_dilated: true
    - fact: output_bits
      max: 8
      when:
        is_dilated: true
    - fact: input_over_dilation
      max: 0
    - fact: batch
      max: 128
      when:
        input_rank: 5
    - fact: kernel_depth
      max: 8191
      when:
        input_rank: 5
    - fact: kernel_depth_channels
      max: 8192
      when:
        input_rank: 5
    - fact: depth_padding_excess
      max: 0
      when:
        input_rank: 5
    - fact: aligned_volume
      max: 1073741823
      when:
        input_rank: 5
    - fact: stride
      one_of:
      - 1
      - 2
      when:
        input_rank: 5
    - fact: stride_excess
      one_of:
      - 0
      when:
        input_rank: 5
    - fact: groups
      max: 1
      when:
        input_rank: 5
    - fact: dilation
      max: 1
      when:
        input_rank: 5
    ConvTranspose:
    - fact: rank
      one_of:
      - 4
    - fact: batch
      max: 128
    - fact: channels
      max: 2048
    - fact: kernel
      max: 14
    - fact: kernel_area
      min: 2
    - fact: kernel_volume
      max: 65535
    - fact: stride
      max: 14
    - fact: largest_stride
      min: 2
    - fact: padding_over_strides
      max: 0
    - fact: dilation
      max: 1
    - fact: output_padding
      max: 1
    Gemm:
    - fact: group_inputs
      max: 65535
    - fact: group_inputs
      max: 8192
      when:
        ends_subgraph: false
    - fact: group_outputs
      max: 8192
      when:
        ends_subgraph: false
    MatMul:
    - fact: rank_difference
      max: 0
      reason: its inputs must have equal ranks, which those of a Linear on tokens
        have not
    - fact: matrix_sides
      max: 8192
    - fact: matrix_stack
      max: 4096
    - fact: matmul_broadcast
      one_of:
      - none
      - all of the first input
      - the last axes of the second input
    LSTM:
    - fact: sequence_batch
      max: 1
    BatchNormalization: []
    Relu: []
    Slice: []
    Transpose: []
    Abs:
    - fact: rank
      min: 1
      max: 10
    Atan:
    - fact: rank
      min: 1
      max: 10
    Ceil:
    - fact: rank
      min: 1
      max: 10
    Clip:
    - fact: rank
      min: 1
      max: 10
    Cos:
    - fact: rank
      min: 1
      max: 10
    Elu:
    - fact: rank
      min: 1
      max: 10
    Exp:
    - fact: rank
      min: 1
      max: 10
    Flatten:
    - fact: rank
      min: 1
      max: 10
    Floor:
    - fact: rank
      min: 1
      max: 10
    GatherElements:
    - fact: rank
      min: 1
      max: 10
    HardSigmoid:
    - fact: rank
      min: 1
      max: 10
    LeakyRelu:
    - fact: rank
      min: 1
      max: 10
    Log:
    - fact: rank
      min: 1
      max: 10
    Reciprocal:
    - fact: rank
      min: 1
      max: 10
    Reshape:
    - fact: rank
      min: 1
      max: 10
    Sigmoid:
    - fact: rank
      min: 1
      max: 10
    Sin:
    - fact: rank
      min: 1
      max: 10
    Softplus:
    - fact: rank
      min: 1
      max: 10
    Sqrt:
    - fact: rank
      min: 1
      max: 10
    Squeeze:
    - fact: rank
      min: 1
      max: 10
    Tanh:
    - fact: rank
      min: 1
      max: 10
    Unsqueeze:
    - fact: rank
      min: 1
      max: 10
    Pow:
    - fact: rank
      min: 1
      max: 10
    - fact: second_input_size
      max: 1
    TopK:
    - fact: rank
      min: 1
      max: 10
    - fact: attribute.sorted
      one_of:
      - 1
    Add:
    - fact: rank
      min: 2
      max: 5
    - fact: constant_inputs
      max: 1
    - fact: broadcasts_batch
      one_of:
      - false
    - fact: merged_rank
      max: 4
    Mul:
    - fact: rank
      min: 2
      max: 5
    - fact: constant_inputs
      max: 1
    - fact: broadcasts_batch
      one_of:
      - false
    - fact: merged_rank
      max: 4
    Sub:
    - fact: rank
      min: 2
      max: 5
    - fact: constant_inputs
      max: 1
    - fact: broadcasts_batch
      one_of:
      - false
    - fact: merged_rank
      max: 4
    Sum:
    - fact: rank
      min: 2
      max: 5
    - fact: constant_inputs
      max: 1
    - fact: broadcasts_batch
      one_of:
      - false
    - fact: merged_rank
      max: 4
    Div:
    - fact: rank
      min: 2
      max: 5
    - fact: broadcasts_batch
      one_of:
      - false
    - fact: merged_rank
      max: 4
    - fact: constant_inputs
      max: 0
    Max:
    - fact: rank
      min: 2
      max: 5
    - fact: merged_rank
      max: 4
    - fact: broadcast_inputs
      max: 1
    Concat:
    - fact: rank
      one_of:
      - 4
    - fact: axis
      min: 1
    Split:
    - fact: axis
      min: 1
    - fact: uneven_split
      max: 0
    Expand:
    - fact: rank
      min: 1
      max: 10
    - fact: changed_axis_count
      max: 1
    Tile:
    - fact: rank
      one_of:
      - 4
    - fact: changed_axis_count
      max: 1
    Pad:
    - fact: rank
      one_of:
      - 4
    - fact: mode
      one_of:
      - constant
    Gather:
    - fact: rank
      max: 4
    - fact: input_ranks
      max: 4
    - fact: computed_index_type
      one_of:
      - int32
    SpaceToDepth:
    - fact: blocksize
      one_of:
      - 2
    DepthToSpace:
    - fact: blocksize
      one_of:
      - 2
    - fact: output_channels_over_4
      max: 0
    Resize:
    - fact: rank
      one_of:
      - 4
    - fact: changed_axes
      one_of:
      - 2
      - 3
    - fact: mode
      one_of:
      - nearest
      - linear
    - fact: upscale_is_power_of_2
      one_of:
      - true
      when:
        mode: nearest
    - fact: upscale_excess
      max: 0
      when:
        mode: nearest
    - fact: attribute.coordinate_transformation_mode
      one_of:
      - half_pixel
      - pytorch_half_pixel
      - asymmetric
      - align_corners
      - tf_crop_and_resize
    Upsample:
    - fact: rank
      one_of:
      - 4
    - fact: changed_axes
      one_of:
      - 2
      - 3
    - fact: mode
      one_of:
      - nearest
      - linear
    - fact: upscale_is_power_of_2
      one_of:
      - true
      when:
        mode: nearest
    - fact: upscale_excess
      max: 0
      when:
        mode: nearest
    GridSample:
    - fact: rank
      one_of:
      - 4
    - fact: input_sides
      max: 1024
    - fact: input_area
      max: 737280
    - fact: attribute.mode
      one_of:
      - bilinear
      - linear
      - nearest
    - fact: attribute.padding_mode
      one_of:
      - zeros
      - border
    MaxPool:
    - fact: rank
      one_of:
      - 4
    - fact: kernel
      max: 256
    - fact: stride
      max: 256
    - fact: padding
      max: 256
    - fact: dilation
      max: 1
    AveragePool:
    - fact: rank
      one_of:
      - 4
    - fact: kernel
      max: 256
    - fact: stride
      max: 256
    - fact: padding
      max: 256
    - fact: dilation
      max: 1
    GlobalAveragePool:
    - fact: rank
      one_of:
      - 4
    GlobalMaxPool:
    - fact: rank
      one_of:
      - 4
    - fact: input_sides
      max: 256
    ReduceMean:
    - fact: input_rank
      min: 2
      max: 5
    - fact: reduced_axes
      one_of:
      - one
      - H and W
    - fact: keepdims
      one_of:
      - 1
    ReduceMax:
    - fact: input_rank
      min: 2
      max: 5
    - fact: reduced_axes
      one_of:
      - one
    - fact: reduced_lengths
      max: 8192
    - fact: keepdims
      one_of:
      - 1
    ReduceSum:
    - fact: input_rank
      min: 2
      max: 5
    - fact: reduced_axes
      one_of:
      - one
    ArgMax:
    - fact: input_rank
      one_of:
      - 4
    - fact: axis
      one_of:
      - 1
    - fact: input_channels
      max: 64
    ArgMin:
    - fact: input_rank
      one_of:
      - 4
    - fact: axis
      one_of:
      - 1
    - fact: input_channels
      max: 64
  on_request:
    Softmax:
    - fact: rank
      one_of:
      - 4
    - fact: axis
      min: 1
    - fact: axis
      one_of:
      - 3
      when:
        flattens_axes: true
    Equal:
    - fact: rank
      min: 2
      max: 5
    - fact: merged_rank
      max: 4
    - fact: broadcast_inputs
      max: 1
    Greater:
    - fact: rank
      min: 2
      max: 5
    - fact: merged_rank
      max: 4
    - fact: broadcast_inputs
      max: 1
    LessOrEqual:
    - fact: rank
      min: 2
      max: 5
    - fact: merged_rank
      max: 4
    - fact: broadcast_inputs
      max: 1
    Min:
    - fact: rank
      min: 2
      max: 5
    - fact: merged_rank
      max: 4
    - fact: broadcast_inputs
      max: 1
    GreaterOrEqual:
    - fact: rank
      min: 2
      max: 5
    Less:
    - fact: rank
      min: 2
      max: 5
  cpu:
  - Acos
  - Acosh
  - And
  - Asin
  - Asinh
  - Atanh
  - Cast
  - Cosh
  - CumSum
  - Erf
  - EyeLike
  - GRU
  - GatherND
  - GlobalLpPool
  - Identity
  - InstanceNormalization
  - LRN
  - LogSoftmax
  - LpNormalization
  - LpPool
  - MaxRoiPool
  - Neg
  - Not
  - OneHot
  - Or
  - PRelu
  - RNN
  - RandomUniformLike
  - Range
  - ReduceL1
  - ReduceL2
  - ReduceLogSum
  - ReduceLogSumExp
  - ReduceMin
  - ReduceProd
  - ReduceSumSquare
  - ReverseSequence
  - RoiAlign
  - Round
  - ScatterElements
  - ScatterND
  - Selu
  - Sign
  - Sinh
  - Softsign
  - Tan
  - ThresholdedRelu
  - Where
  not_integrated:
  - BitShift
  - Celu
  - Compress
  - ConcatFromSequence
  - ConvInteger
  - Det
  - Einsum
  - Hardmax
  - If
  - IsInf
  - IsNaN
  - Loop
  - MatMulInteger
  - Mean
  - MeanVarianceNormalization
  - Mod
  - Multinomial
  - QLinearConv
  - QLinearMatMul
  - RandomNormalLike
  - Scan
  - Scatter
  - SequenceAt
  - SequenceConstruct
  - SequenceErase
  - SequenceInsert
  - SequenceLength
  - Shrink
  - SplitToSequence
  - Unique
  - Xor
  int32_outputs:
    Conv:
      is_dilated: false
    Gemm: {}
  notes:
    IsNaN: torch's exporter adds it to scaled_dot_product_attention; written-out attention
      has none
