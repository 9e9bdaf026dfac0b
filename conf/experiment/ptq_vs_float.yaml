# @package _global_
# Quantizes by calibration alone, and shows each layer's loss.
#   quantscope +experiment=ptq_vs_float
name: ptq_vs_float
stages:
  train_data: {kind: load_data, model: source, split: train}
  calib_data: {kind: load_data, model: source, split: calibration}
  eval_data:  {kind: load_data, model: source, split: eval}

  source:     {kind: load_model}
  float:      {kind: train, model: source, data: train_data}
  fused:      {kind: fuse, model: float, data: calib_data}
  calib:      {kind: calibrate, model: fused, data: calib_data}
  int8:       {kind: convert, model: calib}
  float_onnx: {kind: export_onnx, model: fused, data: calib_data}
  onnx:       {kind: export_onnx, model: int8, data: calib_data}

  shared:     {kind: check_shared, models: [float], data: calib_data}
  fusion:     {kind: check_fused, models: [float], data: calib_data}
  scores:     {kind: evaluate, models: [float, fused, float_onnx, calib, int8, onnx], data: eval_data}
  drift:      {kind: featuremap_similarity, models: [float, calib, int8, onnx], data: eval_data, local: estimate}
  steps:      {kind: featuremap_similarity, models: [float, fused, calib, int8, onnx], data: eval_data, against: previous, local: estimate}
  weights:    {kind: compare_weights, models: [float, calib, int8, onnx], data: eval_data}
  quantizers: {kind: check_quantizers, models: [calib], data: eval_data}
  blame:      {kind: sensitivity, models: [float, calib], data: eval_data, calibration: calib_data, max_samples: auto, optional: true}
  placement:  {kind: deploy_device, models: [onnx], data: eval_data}
  execution:  {kind: kernels, models: [onnx], data: eval_data, optional: true}
  timing:     {kind: latency, models: [float, int8, float_onnx, onnx], data: eval_data}
  ops:        {kind: profile_ops, models: [float_onnx, onnx], data: eval_data, trace: false, optional: true}
