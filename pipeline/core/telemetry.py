"""Switches off the telemetry of the libraries that we load."""

from __future__ import annotations

import os
import sys


def switch_off() -> None:
    """Each library reads its variable at import. One that is imported already is told directly.

    A user who sets a variable to 0 keeps that library's telemetry.
    """
    if _sets("ORT_DISABLE_TELEMETRY") and (onnxruntime := sys.modules.get("onnxruntime")):
        onnxruntime.disable_telemetry_events()
    if _sets("HF_HUB_DISABLE_TELEMETRY") and (hub := sys.modules.get("huggingface_hub.constants")):
        vars(hub)["HF_HUB_DISABLE_TELEMETRY"] = True


def _sets(variable: str) -> bool:
    os.environ[variable] = os.environ.get(variable) or "1"
    return os.environ[variable] != "0"
