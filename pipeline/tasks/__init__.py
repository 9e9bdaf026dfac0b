"""What a model's outputs mean: a file for each task. Only `options` loads without torch."""
