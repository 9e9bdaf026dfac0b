# int8 weights and float arithmetic: a quarter of the size, at float speed.
defaults:
  - default
  - _self_

activations:
  arithmetic: float
