# What is shown when no target was chosen: the split on one chip, with notes in place of warnings.
defaults: [bpu_bayes, _self_]
example: true
