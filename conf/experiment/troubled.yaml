# @package _global_
# A tour of the report, on a network with three planted faults.
# The report finds each fault, and tuning repairs the numerical one.
#   quantscope +experiment=troubled
defaults:
  - override /recipe: minmax     # the default would fix the outlier without tuning
  - override /target: bpu_bayes  # the accelerator that lacks the erf

name: troubled
# The tour runs on this CPU, whose integer kernels need unsigned activations. The chip's are signed.
target: {quantization: {activations: {symmetric: [false, true]}}}
stages:
  calib_data:  {kind: load_data, factory: pipeline.examples.troubled.samples, label: digit, split: calibration}
  search_data: {kind: load_data, factory: pipeline.examples.troubled.samples, label: digit, split: train, limit: 256}
  eval_data:   {kind: load_data, factory: pipeline.examples.troubled.samples, label: digit, split: eval}

  float:
    kind: load_model
    factory: pipeline.examples.troubled.network
    note: "three faults were planted on purpose: an outlier channel in block1, a shared ReLU in block2, and an erf that the accelerator lacks"
  fused:       {kind: fuse, model: float, data: calib_data}
  calib:       {kind: calibrate, model: fused, data: calib_data}
  float_onnx:  {kind: export_onnx, model: fused, data: calib_data}
  onnx:        {kind: export_onnx, model: calib, data: calib_data}

  shared:      {kind: check_shared, models: [float], data: calib_data}
  placement:   {kind: deploy_device, models: [onnx], data: eval_data}
  blame:       {kind: sensitivity, models: [float, calib], data: eval_data, calibration: calib_data}
  quantizers:  {kind: check_quantizers, models: [calib], data: eval_data}
  drift:       {kind: featuremap_similarity, models: [float, onnx], data: eval_data, worst_samples: 32}
  tuned:       {kind: tune, model: fused, calibration: calib_data, data: search_data, holdout: eval_data, min_sqnr_db: 30, target: "${target}"}
  scores:      {kind: evaluate, models: [float, float_onnx, onnx, tuned], data: eval_data}
