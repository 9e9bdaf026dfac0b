"""Keeps the models that stages make, under a hash of everything that went into them.

A key covers:
- the model's weights, attributes and exported graph. For `train` that is the graph of the first
  batch in training mode, with the user's loss;
- the user's source files, with those that they import. An editable install counts as theirs;
- every sample and label in order, after preprocessing, and the batch size;
- the stage's kind, options, recipe, id and seed, the task, and the runtime where it matters;
- the versions of Python and of every installed package, and quantscope's own source;
- the processor, the thread count and torch's precision settings, which change the last bits.

A stage whose inputs cannot all be hashed runs as usual, and its `cache_reason` says why.
"""
