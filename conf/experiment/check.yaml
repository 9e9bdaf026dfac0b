# @package _global_
# Finds shared or unused modules, and what can be fused.
# Nothing is trained or quantized.
#   quantscope +experiment=check
name: check
stages:
  samples: {kind: load_data, model: float, limit: 64}
  float:   {kind: load_model}
  shared:  {kind: check_shared, models: [float], data: samples}
  fusion:  {kind: check_fused, models: [float], data: samples}
