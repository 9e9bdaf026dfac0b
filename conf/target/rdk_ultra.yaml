# The board's name, as an alias for the target of its BPU.
defaults: [bpu_bayes, _self_]
