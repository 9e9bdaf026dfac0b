# @package _global_
# Times the float and int8 models.
# Speed needs no training.
#   quantscope +experiment=latency
#   quantscope -m +experiment=latency device=cpu,cuda,mps
name: latency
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
