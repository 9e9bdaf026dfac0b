"""Device names, which config checks read without torch."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator

from pipeline.core.configs.wording import Called
from pipeline.core.errors import InputError

AUTO = "auto"  # `devices.resolve` turns it into a real device


def device_type(device: str) -> str:
    kind, _, index = device.partition(":")
    is_numbered_gpu = kind == "cuda" and index.isdecimal()
    if not is_numbered_gpu and device not in ("cpu", "cuda", "mps", AUTO):
        raise InputError(f"unknown device '{device}'. Choose from: cpu, cuda, cuda:N, mps, auto.")
    return kind


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _device(name: str) -> str:
    device_type(name)
    return name


DeviceName = Annotated[str, AfterValidator(_device), Called("device")]
