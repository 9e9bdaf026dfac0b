"""Finds, reads and validates config files."""

from pipeline.core.configs.files import read_yaml
from pipeline.core.configs.groups import BUILT_IN, group_options, merged, read_entry
from pipeline.core.configs.schemas import Options, parse

__all__ = [
    "BUILT_IN",
    "Options",
    "group_options",
    "merged",
    "parse",
    "read_entry",
    "read_yaml",
]
