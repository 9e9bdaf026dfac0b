# @package _global_
# Shows each layer's time, kernel and memory, in float and int8.
#   quantscope +experiment=profile
#   quantscope +experiment=profile model=resnet18 data=photos ++stages.ops.preset=detailed
name: profile
stages:
  samples:    {kind: load_data, model: float, limit: 64}
  float:      {kind: load_model}
  fused:      {kind: fuse, model: float, data: samples}
  calib:      {kind: calibrate, model: fused, data: samples}
  int8:       {kind: convert, model: calib}
  float_onnx: {kind: export_onnx, model: fused, data: samples}
  onnx:       {kind: export_onnx, model: int8, data: samples}
  execution:  {kind: kernels, models: [onnx], data: samples, optional: true}
  timing:     {kind: latency, models: [float, int8, float_onnx, onnx], data: samples}
  ops:        {kind: profile_ops, models: [float, int8, float_onnx, onnx], data: samples}
  memory:     {kind: memory, models: [float, float_onnx, onnx], data: samples}
