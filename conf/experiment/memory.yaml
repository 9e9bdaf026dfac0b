# @package _global_
# Measures peak memory, and memory by layer, in float and int8.
#   quantscope +experiment=memory
#   quantscope +experiment=memory '++stages.memory.batch_size=[1,32]'
name: memory
stages:
  samples:    {kind: load_data, model: float, limit: 64}
  float:      {kind: load_model}
  fused:      {kind: fuse, model: float, data: samples}
  calib:      {kind: calibrate, model: fused, data: samples}
  int8:       {kind: convert, model: calib}
  float_onnx: {kind: export_onnx, model: fused, data: samples}
  onnx:       {kind: export_onnx, model: int8, data: samples}
  memory:     {kind: memory, models: [float, float_onnx, onnx], data: samples}
