"""Fixtures that several test folders share. They are built once, since no test may change them."""

from types import SimpleNamespace

import pytest
import torch

import pipeline
from pipeline.core import redaction
from pipeline.quantize.calibration import calibrate, convert
from pipeline.quantize.fusion import fuse
from pipeline.quantize.onnx_export import to_onnx
from pipeline.quantize.qat import fine_tune
from tests import networks
from tests.recipes import minmax


@pytest.fixture(scope="session", autouse=True)
def private_host_lock(tmp_path_factory):
    """Tests neither wait for other runs on this machine, nor hold them up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTSCOPE_LOCK_DIR", str(tmp_path_factory.mktemp("lock")))
        patch.delenv("QUANTSCOPE_LOCK_WAIT", raising=False)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def calibration():
    return pipeline.load_data(networks.images(64, seed=2), batch_size=16)


@pytest.fixture(scope="session")
def held_out():
    return pipeline.load_data(networks.images(15, seed=3), batch_size=7)


@pytest.fixture(scope="session")
def forms(calibration):
    """The residual network in every form, quantized by calibration alone."""
    module = networks.build()
    model = pipeline.load_model(module)
    fused = fuse(model, calibration)
    calib = calibrate(fused, calibration, minmax())
    int8 = convert(calib)
    return SimpleNamespace(
        module=module,
        float=model,
        fused=fused,
        float_onnx=to_onnx(fused, calibration),
        calib=calib,
        int8=int8,
        onnx=to_onnx(int8, calibration),
    )


@pytest.fixture(scope="session")
def tuned(forms, calibration):
    """The same after QAT towards arbitrary labels, which moves the weights a long way."""
    images = torch.cat([batch.inputs[0] for batch in calibration])
    labelled = pipeline.load_data((images, torch.arange(64) % 5), label=1, batch_size=16)
    torch.manual_seed(0)
    qat, _ = fine_tune(forms.calib, labelled, steps=12, lr=2e-3, loss="task")
    int8 = convert(qat)
    return SimpleNamespace(qat=qat, int8=int8, onnx=to_onnx(int8, calibration))


def pytest_collection_modifyitems(items):
    """The longest files first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: "end_to_end" not in item.path.parts)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no cuda device")


@pytest.fixture(autouse=True)
def no_remembered_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})


@pytest.fixture(scope="session")
def ctc_folder(tmp_path_factory):
    from tests.speech_models import save_wav2vec2

    return save_wav2vec2(tmp_path_factory.mktemp("ctc"))


@pytest.fixture(scope="session")
def whisper_folder(tmp_path_factory):
    from tests.speech_models import save_whisper

    return save_whisper(tmp_path_factory.mktemp("whisper"))
