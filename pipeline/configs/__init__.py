"""Finds, reads and validates config files."""

from pipeline.configs.files import read_yaml
from pipeline.configs.groups import BUILT_IN, group_options, merged, read_entry
from pipeline.configs.schemas import Options, parse

__all__ = [
    "BUILT_IN",
    "Options",
    "group_options",
    "merged",
    "parse",
    "read_entry",
    "read_yaml",
]
