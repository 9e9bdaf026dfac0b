"""What one run of a model, or of a part of it, holds at its peak."""

from __future__ import annotations

from dataclasses import dataclass, field

from pipeline.profiling.memory.peak import Peak


@dataclass
class LayerUsage:
    layer: str
    call: int = 0
    covers: list[str] = field(default_factory=list)
    type: str | None = None
    weight_bytes: int = 0
    output_bytes: int | None = None
    live_bytes: int | None = None
    activation_bytes: int | None = None


@dataclass
class Usage:
    weight_bytes: int
    input_bytes: int
    activations: Peak
    layers: list[LayerUsage] = field(default_factory=list)
    arena_weight_bytes: int = 0  # the part of `weight_bytes` that lies in onnxruntime's arena
    default_peak_bytes: int | None = None

    @property
    def peak_bytes(self) -> int | None:
        made = self.activations.peak_bytes
        return None if made is None else self.weight_bytes + self.input_bytes + made
