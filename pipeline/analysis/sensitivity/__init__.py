"""Which layers cost a quantized model its accuracy, why, and what to change."""
