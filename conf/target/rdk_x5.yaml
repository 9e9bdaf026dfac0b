# The board, for those who do not know its BPU by name.
defaults: [bpu_bayes_e, _self_]
