"""Keeps the models that stages make, under keys that come from what they were made of.

`store`, `entry`, `signing`, `claims`, `files`, `reads`, `software` and `user_code` need no torch.
"""
