"""What must miss, what must hit, and what is not cached at all."""

import os
import py_compile
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import pipeline
from pipeline.cache import keys, software
from pipeline.cache.keys import user_code_sha256
from pipeline.models.cut.pairing import cut_alike
from tests import detectors
from tests.cache.conftest import STAGES
from tests.helpers import outputs

MY_LOSS = """
import torch
from pathlib import Path

def loss(output, target):
    power = float(Path("power.txt").read_text())
    return torch.nn.functional.cross_entropy(output, target) ** power
"""
READS_A_FILE = """
import functools, os, torch
from pathlib import Path
from safetensors.numpy import load_file

@functools.cache
def kept():
    return Path("top").read_text()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 3)
        kept() if "kept" in "READING" else None

    def forward(self, x):
        return self.fc(x).clamp(max=READING)
"""


def test_only_what_decides_the_model_changes_its_key(project):
    first = project.run()
    elsewhere = {"output_root": "other", "cache_dir": str(project.cache)}
    unrelated = {"name": "other", "device": "cuda", "fail_on": "error", "cache_limit_gb": 5}

    again = project.run(
        elsewhere | unrelated,
        source={"note": "mine"},
        more={"kind": "load_data", "path": "x.npz", "limit": 2},
    )

    assert (first.status(), again.status(), again.reason()) == ("ok", "cached", None)
    assert again.key() == first.key() and again.result() == first.result()
    assert torch.equal(again.weights(), first.weights())
    assert not torch.equal(first.weights(), project.state["fc.weight"])


def test_every_option_that_changes_the_model_misses(project):
    first = project.run()
    own_training = {"kind": "train", "model": "source", "data": "samples", "epochs": 1}

    others = [
        project.run({"seed": 1}),
        project.run(float={"lr": 0.01}),
        project.run(float={"epochs": 2}),
        project.run(source={"train": {"lr": 0.02}}),
        project.run(source={"factory": {"_target_": "my_net.Net", "slope": 0.5}}),
        project.run(samples={"batch_size": 2}),
        project.run(samples={"limit": 6}),
    ]
    renamed = project.run(twin=own_training)

    for run in others:
        assert run.status() == "ok" and not torch.equal(run.weights(), first.weights())
    assert (renamed.status(), renamed.status("twin")) == ("cached", "ok")  # its seed is another


def test_every_edit_of_the_users_files_misses(project):
    def save_data(**arrays):
        np.savez("x.npz", **{"x": project.x, "y": project.y} | arrays)

    edits = [
        lambda: project.edit("my_net.py", "* GAIN", "/ GAIN"),
        lambda: project.edit("my_net.py", "GAIN = 2.0", "GAIN = 3.0"),
        lambda: project.edit("my_helpers.py", "leaky_relu", "elu"),
        lambda: torch.save(project.state | {"fc.bias": torch.ones(3)}, "best.pt"),
        lambda: save_data(x=project.x * 2),
        lambda: save_data(y=project.y[::-1]),
        lambda: save_data(x=project.x[::-1], y=project.y[::-1]),
    ]
    before = project.run()

    for edit in edits:
        edit()
        after = project.run()

        assert after.status() == "ok" and not torch.equal(after.weights(), before.weights())
        before = after


def test_an_edit_that_python_itself_overlooks_leaves_nothing_stale(project):
    """With the same size and time, Python runs its old bytecode until that is removed."""
    project.edit("my_helpers.py", "+ 0.0", "* (1.0 if x.requires_grad else 7.0)")
    helpers = project.folder / "my_helpers.py"
    py_compile.compile(helpers, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    first, times = project.run(), helpers.stat()
    project.edit("my_helpers.py", "1.0 if", "9.0 if")
    os.utime(helpers, ns=(times.st_atime_ns, times.st_mtime_ns))

    old_bytecode = project.run()
    shutil.rmtree("__pycache__")
    new_bytecode = project.run()

    assert (old_bytecode.status(), new_bytecode.status()) == ("ok", "ok")
    assert torch.equal(old_bytecode.weights(), first.weights())
    assert not torch.equal(new_bytecode.weights(), first.weights())


def test_files_that_forward_and_a_loss_read_count(project):
    project.write("my_loss.py", MY_LOSS)
    project.edit("my_net.py", "* GAIN", "* float(open('gain.txt').read())")
    statuses = []

    for gain, power in ("11", "11", "21", "22"):
        project.write("gain.txt", gain)
        project.write("power.txt", power)
        statuses.append(project.run(float={"loss": "my_loss.loss"}).status())
    project.edit("my_loss.py", "** power", "** power if not output.requires_grad else output.sum()")
    statuses.append(project.run(float={"loss": "my_loss.loss"}).status())

    assert statuses == ["ok", "cached", "ok", "ok", "ok"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "reading",
    [
        "float(Path('top').read_text())",
        "float(kept())",
        "float(len(os.listdir('tops')))",
        "float(load_file('top.safetensors')['top'][()])",
    ],
    ids=["opened", "kept from an earlier call", "a folder's names", "by native code"],
)
def test_a_file_that_only_training_reads_counts(project, reading):
    project.write(
        "my_net.py", READS_A_FILE.replace("READING", f"{reading} if self.training else 9")
    )

    first, same, changed = runs_with_tops(project, 1, 1, 2, stages=STAGES)

    assert [run.status() for run in (first, same, changed)] == ["ok", "cached", "ok"]
    assert not torch.equal(first.weights(), changed.weights())


def test_a_limit_from_a_file_that_the_first_batch_does_not_reach_counts(project):
    reading = "100 * os.path.getsize('top')"  # which no hook hears of
    project.write("my_net.py", READS_A_FILE.replace("READING", reading))
    stages = STAGES | {"float": {"kind": "fuse", "model": "source", "data": "samples"}}

    runs = runs_with_tops(project, 1, 1, 2, stages=stages)

    assert [run.status() for run in runs] == ["ok", "cached", "ok"]
    made = pipeline.load_model(runs[-1].file("float", "model.pt2"))
    assert outputs(made, pipeline.load_data(torch.full((4, 4), 1e4))).max() == 200


def runs_with_tops(project, *tops, stages):
    (project.folder / "tops").mkdir()
    runs = []
    for top in tops:
        project.write("top", str(top).rjust(top))
        project.write(f"tops/{top}", "")
        save_file({"top": torch.tensor(top)}, "top.safetensors")
        runs.append(project.run(stages=stages))
    return runs


def test_other_software_and_another_thread_count_miss(project, monkeypatch):
    own = project.folder / "own"
    own.mkdir()
    (own / "training.py").write_text("steps = 1")
    monkeypatch.setattr(software, "OWN_PACKAGE", own)
    (project.folder / "timm-1.0.dist-info").mkdir()
    statuses = [project.run({"threads": 1}).status()]

    for change in (
        lambda: None,
        lambda: (own / "training.py").write_text("steps = 2"),
        lambda: os.rename("timm-1.0.dist-info", "timm-1.1.dist-info"),  # noqa: PTH104
        lambda: monkeypatch.setattr(software, "processor_name", lambda: "another"),
    ):
        change()
        statuses.append(project.run({"threads": 1}).status())
    statuses.append(project.run({"threads": 2}).status())

    assert statuses == ["ok", "cached", "ok", "ok", "ok", "ok"]


def test_a_model_that_is_made_again_otherwise_does_not_get_the_old_ones_successors(
    project, monkeypatch
):
    # Only the short last batch reads it, so no key can see it. The two signs train apart.
    noise = "(float(__import__('os').environ['MY_NOISE']) if len(x) == 3 else 1)"
    project.edit("my_net.py", "+ self.shift", f"+ torch.arange(3) * {noise}")
    monkeypatch.setenv("MY_NOISE", "9")
    second = {"kind": "train", "model": "float", "data": "samples", "epochs": 1}
    first = project.run(second=second, samples={"batch_size": 5})
    shutil.rmtree(project.cache / f"{first.key()}.entry")
    monkeypatch.setenv("MY_NOISE", "-9")

    again = project.run(second=second, samples={"batch_size": 5})

    assert again.key() == first.key() and not torch.equal(again.weights(), first.weights())
    assert again.status("second") == "ok"


@pytest.mark.parametrize(
    "line",
    [
        "self._calls = getattr(self, '_calls', 0) + 1",
        "if self.training: self.history = [1]",
        "if self.training: open('x.npz', 'ab').write(b'0')",
        "if x.sum() > 1e6: x = x * float(open('rarely_read').read())",
    ],
    ids=["a counter", "a list from training", "data edited meanwhile", "a branch on values"],
)
def test_what_cannot_be_vouched_for_is_not_cached(project, line):
    project.edit("my_net.py", "return my", f"{line}\n        return my")

    run = project.run()

    assert run.status() == "ok" and run.reason()
    assert list(project.cache.glob("*")) == []


OWN_BACKWARD = """
class Flip(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x + 0)
    backward = staticmethod(lambda context, gradient: -gradient)

def bend(x, slope):
    return BODY
"""


@pytest.mark.parametrize(
    ("in_init", "body"),
    [
        ("self.fc.weight.register_hook(torch.neg)", "x"),
        ("self.fc.register_full_backward_pre_hook(lambda *_: None)", "x"),
        ("", "Flip.apply(x)"),
        ("", "(x.requires_grad and x.register_hook(torch.neg), x)[1]"),
    ],
)
def test_a_backward_pass_of_the_users_is_not_cached(project, in_init, body):
    project.edit("my_net.py", "self.slope = slope", f"self.slope = slope; {in_init}")
    project.write("my_helpers.py", "import torch" + OWN_BACKWARD.replace("BODY", body))

    assert "backward" in project.run().reason() and project.entries() == []


def test_what_training_leaves_in_a_module_is_never_lost(project):
    step = "if self.training: self.slope += 0.25; self.shift += 1\n        return my"
    project.edit("my_net.py", "return my", step)
    project.write(
        "my_checks.py",
        "import pipeline\n"
        "def look(models, data):\n"
        "    model = models['float']\n"
        "    net = model.module\n"
        "    found = [net.slope, net.shift, net.training, model.keeps_modules]\n"
        "    return pipeline.Result(kind='look', summary={'found': found})\n",
    )
    look = {"kind": "my_checks.look", "models": ["float"], "data": "samples"}

    runs = [project.run(look=look), project.run(look=look)]

    for run in runs:  # after two steps
        assert run.result("look")["summary"]["found"] == [0.6, [2, 2, 2], False, True]


def test_the_stage_itself_is_not_disturbed_by_its_key(project):
    project.edit("my_net.py", "+ self.shift", "+ torch.rand(3)")

    without, with_cache = project.run({"cache": False}), project.run()

    assert torch.equal(without.weights(), with_cache.weights())
    assert (without.key(), without.reason()) == (None, None)
    assert len(project.entries()) == 1


ONLY_IN_TRAINING = """
import torch

class Net(torch.nn.Module):
    def __init__(self, rate):
        super().__init__()
        import my_helpers
        my_helpers.RATE = rate
        self.fc = torch.nn.Linear(4, 3)

    def forward(self, x):
        import my_helpers
        return self.fc(torch.nn.functional.dropout(x, my_helpers.RATE, self.training))
"""


def test_a_setting_that_acts_only_in_training_misses(project):
    project.write("my_net.py", ONLY_IN_TRAINING)

    runs = [
        project.run(source={"factory": {"_target_": "my_net.Net", "rate": rate}})
        for rate in (0.0, 0.5, 0.5)
    ]

    assert [run.status() for run in runs] == ["ok", "ok", "cached"]
    assert not torch.equal(runs[0].weights(), runs[1].weights())


def test_an_edit_to_the_users_runtime_changes_the_key_of_an_export(project):
    model, options = pipeline.load_model(torch.nn.ReLU()), {"runtime": {"name": "my_runtime.Mine"}}
    keys = set()
    for text in ("kernels = 1", "kernels = 1", "kernels = 2"):
        project.write("my_runtime.py", text)
        project.forget_code()
        keys.add(user_code_sha256(model, None, options))

    assert len(keys) == 2


def test_a_detectors_post_processing_counts_in_the_key_of_its_calibration(monkeypatch):
    monkeypatch.setattr(keys, "to_graph", lambda model, _: model)  # the network stays the same
    options, found = {"kind": "calibrate", "recipe": {}, "task": "auto"}, []
    for threshold in (0.0, 0.0, 2.0):  # in the class, which no hash of the model's state sees
        torch.manual_seed(0)
        module, images = detectors.Own().eval(), pipeline.load_data(torch.rand(2, 3, 16, 16))
        del module.threshold
        monkeypatch.setattr(detectors.Own, "threshold", threshold, raising=False)
        named, data = cut_alike({"": pipeline.load_model(module)}, images)
        found.append(user_code_sha256(named[""], data, options))

    assert found[0] == found[1] != found[2]
