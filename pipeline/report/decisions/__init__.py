"""Decides `ship`, `check` or `reject` for each quantized model, and says what to do next."""
