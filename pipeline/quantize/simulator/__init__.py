"""A model as a list of operations in which each quantizer can be switched on and off."""
