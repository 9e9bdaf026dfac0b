# Every layer with an integer kernel uses it, as an integer-only accelerator needs.
defaults:
  - default
  - _self_

activations:
  arithmetic: integer
