# Every layer that can computes on integers, as an integer-only accelerator needs.
defaults:
  - default
  - _self_

activations:
  arithmetic: integer
