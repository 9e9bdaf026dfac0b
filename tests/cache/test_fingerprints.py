"""A fingerprint tells apart whatever computes differently, with no help from running it."""

import copy
import functools
import importlib
import threading

import numpy as np
import pytest
import torch
from torch import nn

from pipeline.cache.files import NoFingerprintError
from pipeline.cache.user_code import with_imports
from pipeline.cache.values import Fingerprint


def net():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5), nn.Linear(2, 2)).eval()
    module[2].load_state_dict(module[0].state_dict())
    return module


def times(factor):
    return lambda module, inputs, output: output * factor


def holding(value):
    return lambda module: setattr(module[0], "extra", value)


def per_channel(scale, axis):
    scales, zero_points = torch.tensor([1.0, scale]), torch.zeros(2, dtype=torch.int64)
    return torch.quantize_per_channel(torch.zeros(2, 2), scales, zero_points, axis, torch.qint8)


CHANGES = {
    "nothing": lambda m: None,
    "one bit": lambda m: m[0].bias.data[1:].view(torch.int32).add_(1),
    "mode": lambda m: m[1].train(),
    "argument": lambda m: setattr(m[1], "p", 0.25),
    "class": lambda m: m.__setitem__(1, nn.AlphaDropout(0.5).eval()),
    "frozen": lambda m: m[0].bias.requires_grad_(False),
    "tied": lambda m: setattr(m[2], "weight", m[0].weight),
    "double": lambda m: m.double(),
    "layout": lambda m: setattr(m[0].weight, "data", m[0].weight.data.T.contiguous().T),
    "buffer 0": lambda m: m.register_buffer("b", torch.zeros(1), persistent=False),
    "buffer 1": lambda m: m.register_buffer("b", torch.ones(1), persistent=False),
    "hook 2": lambda m: m.register_forward_hook(times(2)),
    "hook 3": lambda m: m.register_forward_hook(times(3)),
    "gradient hook": lambda m: m[0].bias.register_hook(torch.neg),
    "parametrized": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
    **{
        f"holds {number}": holding(value)
        for number, value in enumerate(
            [
                *(1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 1}, [[1], 2], [[1, 2]]),
                *(np.zeros(2), np.zeros((1, 2)), np.ones(2), np.float32(1), np.float32(2)),
                *(torch.relu, torch.tanh, nn.functional.gelu, torch.Tensor.abs, torch.Tensor.neg),
                *(torch.ops.aten.abs, torch.ops.aten.abs.default, np.sin, np.cos),
                *(functools.partial(torch.clamp, min=low) for low in (0, 1)),
                *(torch.Generator().manual_seed(seed) for seed in (0, 1)),
                *(np.random.default_rng(seed) for seed in (0, 1)),
                *(torch.quantize_per_tensor(torch.zeros(1), s, 0, torch.qint8) for s in (1, 2)),
                *(per_channel(scale, axis) for scale, axis in ((1, 0), (2, 0), (2, 1))),
            ]
        )
    },
}


def changed(name):
    module = net()
    CHANGES[name](module)
    return Fingerprint(module).exact


def test_each_change_gives_its_own_fingerprint_and_the_same_one_every_time():
    names_by_print = {}
    for name in CHANGES:
        names_by_print.setdefault(changed(name), []).append(name)

    assert [names for names in names_by_print.values() if len(names) > 1] == []
    assert [names_by_print.get(changed(name)) for name in CHANGES] == [[name] for name in CHANGES]


def test_a_copy_is_equal_though_it_holds_itself_or_one_list_twice():
    module, shared = net(), [1]
    vars(module).update(me=[module], a=shared, b=shared)
    twin = copy.deepcopy(module)
    twin.b = [1]

    assert Fingerprint(twin).exact == Fingerprint(module).exact


@pytest.mark.parametrize(
    ("value", "cause"),
    [(threading.Lock(), "the state of a lock is hidden"), (torch.eye(2).to_sparse(), "sparse")],
)
def test_a_refusal_names_the_attribute(value, cause):
    module = net()
    module[0].extra = value

    with pytest.raises(NoFingerprintError, match=f"'0.extra' has no fingerprint: .*{cause}"):
        Fingerprint(module)


def test_values_that_the_users_code_names_count_wherever_they_are_set(project, monkeypatch):
    project.edit("my_helpers.py", "+ 0.0", "+ OFFSET + float(os.getenv('MY_BIAS', 0))")
    project.edit("my_helpers.py", "import torch", "import os, torch\nOFFSET = UNUSED = 0")
    my_net, my_helpers = map(importlib.import_module, ["my_net", "my_helpers"])
    module = my_net.Net()
    prints = [Fingerprint(module).exact]

    for change in (
        lambda: setattr(my_net, "GAIN", 3.0),
        lambda: setattr(my_helpers, "OFFSET", 1),
        lambda: setattr(my_net.Net, "mode", "fast"),
        lambda: monkeypatch.setenv("MY_BIAS", "1"),
        lambda: monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x),
    ):
        change()
        prints.append(Fingerprint(module).exact)
    my_helpers.UNUSED = threading.Lock()

    assert len(set(prints)) == 6 and Fingerprint(module).exact == prints[-1]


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


@pytest.mark.parametrize(
    "body",
    [
        "import my_package.settings as s; return s.RATE",
        "from my_package.settings import RATE; return RATE",
        "from . import settings; return settings.RATE",
        "from .settings import RATE; return RATE",
    ],
)
def test_a_value_behind_an_import_inside_a_function_counts(body, project):
    (project.folder / "my_package").mkdir()
    for name, text in {"__init__": "", "settings": "RATE = 0", "net": f"def f(): {body}"}.items():
        project.write(f"my_package/{name}.py", text)
    from my_package import net, settings

    before = Fingerprint(net.f).exact
    settings.UNUSED = 1
    assert Fingerprint(net.f).exact == before
    settings.RATE = 1
    assert Fingerprint(net.f).exact != before


def test_a_variable_that_a_helper_reads_counts(project, monkeypatch):
    project.write(
        "my_env.py", "import os\ndef get(n): return os.getenv(n)\ndef f(): get('MY_RATE')"
    )
    import my_env

    before = Fingerprint(my_env.f).exact
    monkeypatch.setenv("MY_RATE", "1")

    assert Fingerprint(my_env.f).exact != before
