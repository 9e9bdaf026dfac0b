import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pipeline.core import telemetry

VARIABLES = "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"


def test_importing_the_package_switches_it_off_before_any_library_loads():
    code = f"import os, sys, pipeline; print(*map(os.getenv, {VARIABLES}), 'onnxruntime' in sys.modules)"  # noqa: E501
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}

    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)

    assert printed.split() == ["1", "1", "False"]


@pytest.mark.parametrize(("value", "is_off"), [("", True), ("1", True), ("0", False)])
def test_a_library_that_loaded_first_is_told_directly(value, is_off, monkeypatch):
    calls, hub = [], SimpleNamespace(HF_HUB_DISABLE_TELEMETRY=False)
    runtime = SimpleNamespace(disable_telemetry_events=lambda: calls.append("off"))
    monkeypatch.setitem(sys.modules, "onnxruntime", runtime)
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", hub)
    for name in VARIABLES:
        monkeypatch.setenv(name, value)

    telemetry.switch_off()

    assert (bool(calls), hub.HF_HUB_DISABLE_TELEMETRY) == (is_off, is_off)
