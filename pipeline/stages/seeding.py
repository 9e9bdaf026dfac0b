"""Seeds every generator that a model or a data factory is likely to use."""

from __future__ import annotations

import hashlib
import random

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def stage_seed(run_seed: int, stage_id: str) -> int:
    """A stage's seed. It does not depend on the other stages or on their order."""
    return int.from_bytes(hashlib.sha256(f"{run_seed}/{stage_id}".encode()).digest()[:4])
