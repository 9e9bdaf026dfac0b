import pytest

from pipeline.analysis.speed.attempts import CannotSendError, MeasuringProcess


@pytest.fixture
def in_process(monkeypatch):
    """Measures in the test's own process, as for a model that cannot be saved."""

    def refuse(process, loader):
        raise CannotSendError("kept here")

    monkeypatch.setattr(MeasuringProcess, "save", refuse)
