"""Keeps the models that stages make, under keys that come from what they were made of.

`store`, `entry`, `claims`, `files`, `software` and `user_code` load without torch.
"""
