# @package _global_
# Makes a 4-bit ONNX language model, and scores and times it.
# It also names the layers that lose the most quality.
#   quantscope +experiment=llm model=huggingface \
#       model.name=HuggingFaceTB/SmolLM2-135M-Instruct data=custom data.path=text.txt
defaults:
  - override /recipe: int4

name: llm
task: language_model
stages:
  calib_data: {kind: load_data, model: float, split: calibration, calibration_size: 16}
  eval_data:  {kind: load_data, model: float, split: rest, default_limit: 16}

  float:      {kind: load_model}
  float_onnx: {kind: export_onnx, model: float, data: calib_data, kv_cache: true, save: false}
  quantized:  {kind: quantize, model: float_onnx, data: calib_data, max_size_mb: auto}

  scores:     {kind: evaluate, models: [float_onnx, quantized], data: eval_data}
  blame:      {kind: sensitivity, models: [float_onnx, quantized], data: eval_data, max_samples: auto, optional: true}
  execution:  {kind: kernels, models: [quantized], data: eval_data}
  timing:     {kind: latency, models: [float_onnx, quantized], data: eval_data}
