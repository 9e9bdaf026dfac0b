# Linears compute on integers, and find the range of their input anew in each run.
# Other layers compute on floats, from int8 weights.
defaults:
  - default
  - _self_

activations:
  arithmetic: integer
  dynamic: true
