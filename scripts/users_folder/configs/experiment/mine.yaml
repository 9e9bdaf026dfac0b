# @package _global_
name: mine
stages:
  float:   {kind: load_model, factory: {_target_: my_net.Net, width: 16}, path: best.pt}
  samples: {kind: load_data, factory: my_net.loader}
  calib:   {kind: calibrate, model: float, data: samples}
  int8:    {kind: convert, model: calib}
  onnx:    {kind: export_onnx, model: int8, data: samples}
  drift:   {kind: featuremap_similarity, models: [float, calib, int8, onnx], data: samples}
  split:   {kind: deploy_device, models: [onnx], data: samples, target: coreml}
  timing:  {kind: latency, models: [float, onnx], data: samples, runs: 20}
  memory:  {kind: memory, models: [float, onnx], data: samples}
