"""Next-token prediction."""

from __future__ import annotations

import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.metrics.padding import Padding
from pipeline.tasks.base import Task
from pipeline.tasks.evidence import Evidence, Outputs


class LanguageModel(Task):
    name = "language_model"
    harm = "kl"

    @classmethod
    def guess(cls, evidence: Evidence) -> str | None:
        has_cache = getattr(evidence.model, "cache_names", None)
        return "it predicts the next token" if has_cache or evidence.facts.is_causal else None

    def probe(self, outputs: Outputs, batch: Batch, draw: torch.Generator) -> tuple[Tensor, float]:
        """The gradient at the logits has half the softmax's Fisher information as its covariance,
        and that is the KL of a small error."""
        logits, padding = outputs[self.paths[0]], Padding(batch)
        with torch.no_grad():
            chances = logits.softmax(-1)
            signs = torch.randint(2, logits.shape, generator=draw, dtype=torch.int8).mul_(2).sub_(1)
            noise = chances.sqrt().mul_(signs)
            noise.sub_(chances.mul_(noise.sum(-1, keepdim=True))).mul_(0.5**0.5)
        tokens = padding.dropped(logits[..., :1]).numel()
        return torch.dot(logits.flatten(), padding.zeroed(noise).flatten()), tokens
