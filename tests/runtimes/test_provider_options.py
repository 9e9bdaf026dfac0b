"""Options reach each provider in its own spelling, and a refusal is not taken for absence."""

import onnxruntime
import pytest

import pipeline
from pipeline.models.onnx.files import OnnxFile
from pipeline.runtimes.onnxruntime import sessions
from pipeline.runtimes.onnxruntime.session_setup import SessionSetup
from pipeline.runtimes.onnxruntime.sessions import start_session
from tests.analysis.placement.graphs import graph


@pytest.fixture(autouse=True)
def every_provider(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", onnxruntime.get_all_providers)


@pytest.mark.parametrize(
    ("provider", "device", "on", "off"),
    [
        ("Tensorrt", "cuda", "True", "False"),
        ("OpenVINO", "cpu", "True", "False"),
        ("Dml", "cpu", "True", "False"),
        ("CoreML", "mps", "1", "0"),
    ],
)
def test_a_switch_is_spelt_as_the_provider_reads_it(provider, device, on, off):
    setup = SessionSetup(provider, {"on": True, "off": False, "count": 1})

    sent = sessions.provider_list(device, setup)[0][1]

    assert (sent["on"], sent["off"], sent["count"]) == (on, off, "1")


def stand_in(has_gpu, can_raise):
    """TensorRT with one option. Older releases fall back to the CPU even when told not to."""

    class Session:
        def __init__(self, content, options, providers, enable_fallback=1):
            ((name, given), _) = providers
            is_known = set(given) <= {"device_id", "trt_int8_enable"}
            works = has_gpu and is_known and given.get("trt_int8_enable") != "1"
            if not works and can_raise and not enable_fallback:
                raise RuntimeError("Invalid TensorRT EP option" if has_gpu else "no CUDA device")
            self.get_providers = lambda: [name if works else "CPUExecutionProvider"]
            self.disable_fallback = lambda: None

    return Session


@pytest.mark.parametrize("can_raise", [True, False])
def test_a_refused_option_is_an_error_and_a_missing_gpu_is_not(can_raise, monkeypatch):
    def start(has_gpu, **options):
        monkeypatch.setattr(onnxruntime, "InferenceSession", stand_in(has_gpu, can_raise))
        file, setup = OnnxFile.of(graph("y = Tanh(x)")), SessionSetup("Tensorrt", options)
        return start_session(file, "cuda", setup=setup)

    assert start(True, trt_int8_enable=True).get_providers() == ["TensorrtExecutionProvider"]
    with pytest.raises(pipeline.InputError, match="trt_int8=True"):
        start(True, trt_int8=True)
    with pytest.raises(pipeline.DeviceAbsentError):
        start(False, trt_int8_enable=True)
