# @package _global_
# Searches for a recipe that meets your quality and speed goals.
# It first names the layers that lose the most under the starting recipe.
#   quantscope +experiment=tune model=custom model.path=float.onnx \
#       data=custom data.path=photos/ stages.tuned.min_sqnr_db=25 stages.tuned.min_speedup=1.2
name: tune
stages:
  train_data:  {kind: load_data, model: source, split: train}
  search_data: {kind: load_data, model: source, split: train, limit: 128}
  calib_data:  {kind: load_data, model: source, split: calibration, calibration_size: 64}  # as in quantize
  eval_data:   {kind: load_data, model: source, split: eval}

  source:      {kind: load_model}
  float:       {kind: train, model: source, data: train_data}
  fused:       {kind: fuse, model: float, data: calib_data}
  calib:       {kind: calibrate, model: fused, data: calib_data, optional: true}  # left out for weights in blocks, whose layers `tuned` ranks
  blame:       {kind: sensitivity, models: [float, calib], data: eval_data, calibration: calib_data, max_samples: auto, optional: true}
  tuned:
    kind: tune
    model: fused
    calibration: calib_data
    data: search_data
    holdout: eval_data
    min_sqnr_db: null        # with no goal for quality, it aims at the decision `ship`
    min_agreement: null
    max_accuracy_drop: null  # a fraction: 0.01 is one point
    min_speedup: null        # against the float model on the same runtime
    target: null             # null: the run's `target=`, if you gave one
    max_seconds: 600
  scores:      {kind: evaluate, models: [float, calib, tuned], data: eval_data}
