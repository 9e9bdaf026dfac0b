# The board's name, as an alias for the target of its BPU.
defaults: [bpu_bernoulli2, _self_]
