# The board's name, as an alias for the target of its BPU.
defaults: [bpu_bayes_e, _self_]
