"""Device names, which config checks read without torch."""

from __future__ import annotations

from pipeline.errors import InputError


def device_type(device: str) -> str:
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and not (kind == "cuda" and index.isdigit())):
        raise InputError(f"unknown device '{device}'. Choose from: cpu, cuda, cuda:N, mps.")
    return kind


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)
