# Plain calibration, as most tools do it. It is quick, and hides none of a model's weak spots.
defaults:
  - default
  - _self_

activations:
  arithmetic: integer
  calibration: minmax
  equalize: 0.0
weights:
  range: reduced
  rounding: nearest
