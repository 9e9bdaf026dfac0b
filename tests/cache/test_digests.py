import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.cache.digests import sha256
from pipeline.cache.files import NoFingerprintError
from pipeline.cache.user_code import with_imports


def holding(value):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 2))
    module[0]._held = value
    return module


def test_each_value_gives_its_own_hash_and_a_copy_the_same():
    tensors = [torch.zeros(2), torch.zeros(1, 2), torch.zeros(2).int(), torch.ones(2)]
    plain = [None, 1, 1.0, True, "1", [1], [[1]], [1, 1], {1}, {1: 1}, {1: 2}, np.ones(2)]
    objects = [SimpleNamespace(a=1), SimpleNamespace(a=2), nn.Dropout(0.1), nn.Dropout(0.2)]
    modules = [holding(value) for value in (*tensors, *plain, *objects)]

    assert len(set(map(sha256, modules))) == len(modules)
    assert list(map(sha256, modules)) == list(map(sha256, copy.deepcopy(modules)))


def test_what_cannot_be_hashed_is_refused():
    with pytest.raises(NoFingerprintError):
        sha256(holding(torch.eye(2).to_sparse()))


def test_imports_are_followed_without_running_them(project):
    (project.folder / "my_package/inner").mkdir(parents=True)
    files = {
        "my_main.py": "import numpy\ndef later():\n    from my_package.inner import a",
        "my_package/__init__.py": "raise SystemExit",
        "my_package/inner/a.py": "from ..b import name\nfrom . import c",
        "my_package/b.py": "import my_main",
        "my_package/inner/c.py": "",
    }
    for name, text in (files | {"my_package/unused.py": ""}).items():
        project.write(name, text)

    assert with_imports([project.folder / "my_main.py"]) == {project.folder / n for n in files}
