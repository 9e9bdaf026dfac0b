"""Estimates which layers an accelerator takes, from a target's rule file."""
