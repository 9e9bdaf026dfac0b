# Linear layers compute in integers, and measure their input's range at run time.
# Other layers compute in float, with int8 weights.
defaults:
  - default
  - _self_

activations:
  arithmetic: integer
  dynamic: true
