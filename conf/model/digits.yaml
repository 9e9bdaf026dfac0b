# A small residual CNN, trained from scratch in a few seconds. Goes with data=digits.
factory:
  _target_: pipeline.examples.digits.DigitsNet
  width: 32
path: null
train: {epochs: 10, lr: 0.003}
