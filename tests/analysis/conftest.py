import pytest

from pipeline.profiling import cases
from pipeline.profiling.isolation import CannotHandOverError


@pytest.fixture
def in_process(monkeypatch):
    """Spares a test the start of a process."""

    def refuse(models):
        raise CannotHandOverError("kept here")

    monkeypatch.setattr(cases, "handed_over", refuse)
