"""The quantities that a target's rules can bound, in one module for each family."""

from pipeline.analysis.placement.facts import (
    axes,
    context,
    products,
    quantization,
    tensors,
    windows,
)
from pipeline.analysis.placement.facts.registry import FACTS, Fact, fact_named

__all__ = [
    "FACTS",
    "Fact",
    "axes",
    "context",
    "fact_named",
    "products",
    "quantization",
    "tensors",
    "windows",
]
