import shutil
import sys

import pytest

from tests.manual.stand_ins import write_files


@pytest.fixture(scope="session")
def stand_in_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_ins")
    write_files(folder)
    return folder


@pytest.fixture
def readers_folder(stand_in_files, tmp_path, monkeypatch):
    """The current directory, with the reader's own model, data and configs."""
    folder = shutil.copytree(stand_in_files, tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "my_net", raising=False)
    yield folder
    sys.modules.pop("my_net", None)
