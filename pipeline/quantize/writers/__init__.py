"""Each writer turns `Encodings` into one form of a quantized model."""
