"""Object detection: a reader for each layout of outputs, and the metrics of their boxes."""
