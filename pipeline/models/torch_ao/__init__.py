"""Reads models that `torch.ao.quantization` made.

That library is announced for removal, so nothing here imports it: its classes are known by name.
"""
