"""Reads models that `torch.ao.quantization` made.

That library is due to be removed, so nothing here imports it. Its classes are recognised by name.
"""
