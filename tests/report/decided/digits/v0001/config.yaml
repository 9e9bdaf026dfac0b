name: qat_vs_float
output_root: outputs
seed: 0
threads: 1
cache: false
cache_dir: null
cache_limit_gb: 10
fail_on: never
limits:
  model: null
  max_accuracy_drop: null
  min_agreement: null
  min_sqnr_db: null
  min_speedup: null
  max_partitions: null
junit: null
profiler:
  kind: null
  stages: null
stages:
  train_data:
    kind: load_data
    model: source
    split: train
  calib_data:
    kind: load_data
    model: source
    split: calibration
  eval_data:
    kind: load_data
    model: source
    split: eval
  source:
    kind: load_model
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
  scores:
    kind: evaluate
    models:
    - float
    - fused
    - float_onnx
    - calib
    - qat
    - int8
    - onnx
    data: eval_data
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
    - float
    - int8
    - float_onnx
    - onnx
    data: eval_data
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
