# @package _global_
# Makes the int8 file to ship, and scores and times it. Start here.
#   quantscope +experiment=quantize model=custom model.path=float.onnx \
#       data=custom data.path=x.npz data.label=y
name: quantize
stages:
  train_data: {kind: load_data, model: float, split: train}
  calib_data: {kind: load_data, model: float, split: calibration, calibration_size: 64}
  eval_data:  {kind: load_data, model: float, split: rest}

  float:      {kind: load_model}
  trained:    {kind: train, model: float, data: train_data, optional: true}  # only the digits need it
  float_onnx: {kind: export_onnx, model: trained, data: calib_data}
  quantized:  {kind: quantize, model: float_onnx, data: calib_data}

  scores:     {kind: evaluate, models: [float_onnx, quantized], data: eval_data}
  execution:  {kind: kernels, models: [quantized], data: eval_data}
  timing:     {kind: latency, models: [float_onnx, quantized], data: eval_data}
