# @package _global_
# Compares models that you have already with the first of them.
# They may be in any format, and all the samples are used.
#   quantscope +experiment=compare 'models=[a.onnx,b.onnx]' data=custom data.path=x.npz
name: compare
models: []  # each entry becomes a load_model stage, and `${models}` then lists their ids
stages:
  samples:    {kind: load_data, model: "${models[0]}"}

  shared:     {kind: check_shared, models: ["${models[0]}"], data: samples}
  fusion:     {kind: check_fused, models: ["${models[0]}"], data: samples}
  scores:     {kind: evaluate, models: "${models}", data: samples}
  drift:      {kind: featuremap_similarity, models: "${models}", data: samples, local: estimate}
  ranking:    {kind: sensitivity, models: "${models}", data: samples, max_samples: auto, optional: true, only_language_models: true}
  weights:    {kind: compare_weights, models: "${models}", data: samples}
  quantizers: {kind: check_quantizers, models: "${models}", data: samples}
  stats:      {kind: featuremap_stats, models: "${models}", data: samples}
  placement:  {kind: deploy_device, models: "${models}", data: samples, require_graph: false}
  execution:  {kind: kernels, models: "${models}", data: samples, optional: true}
  timing:     {kind: latency, models: "${models}", data: samples}
  ops:        {kind: profile_ops, models: "${models}", data: samples, trace: false, optional: true}
