# @package _global_
name: own_files
stages:
  float:   {kind: load_model, factory: "???"}
  samples: {kind: load_data, path: "???", model: float}
  scores:  {kind: evaluate, models: [float], data: samples}
