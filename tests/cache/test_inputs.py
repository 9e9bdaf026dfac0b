"""The hashes in a manifest's `inputs`."""

import hashlib
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

import pipeline
from pipeline.cache.files import NoFingerprintError
from pipeline.cache.samples import Samples
from pipeline.data.arrays.sources import ArraySource

NO_CACHE = {"cache": False}
IMAGES = {"kind": "load_data", "path": "images", "preprocess": "my_images.prepare"}
MY_IMAGES = """
import numpy as np, torch
def prepare(image):
    return torch.tensor(np.array(image.resize((2, 2)))).permute(2, 0, 1) + 0.0
"""


def of_files(*names):
    return {name: hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in names}


def hashes(run):
    return {key: (entry["sha256"], entry["files"]) for key, entry in run.inputs.items()}


def test_a_run_without_the_cache_names_its_files_and_a_copy_gives_the_same(
    project, tmp_path_factory, monkeypatch
):
    project.edit("my_net.py", "self.slope = slope", "self.slope, self.home = slope, __file__")
    here = project.run(NO_CACHE)
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("other") / "copy")
    monkeypatch.chdir(copy)
    monkeypatch.syspath_prepend(copy)

    there = project.run(NO_CACHE, samples={"batch_size": 2})

    assert here.inputs["source"]["files"] == of_files("best.pt", "my_net.py", "my_helpers.py")
    assert here.inputs["samples"]["files"] == of_files("x.npz")
    assert here.inputs["source"]["factory"] == {"_target_": "my_net.Net"}
    assert there.inputs["source"]["path"] == str(copy / "best.pt")
    assert hashes(there) == hashes(here) and all(len(h) == 64 for h, _ in hashes(here).values())
    assert not project.cache.exists() and not (copy / "outputs").exists()


def test_the_hash_is_of_the_content_and_not_of_the_file(project):
    before = hashes(project.run(NO_CACHE))
    np.savez_compressed("x.npz", x=project.x, y=project.y)
    torch.save({"state_dict": project.state}, "best.pt")

    repacked = hashes(project.run(NO_CACHE))
    np.savez("x.npz", x=project.x, y=project.y[::-1])
    torch.save(project.state | {"fc.bias": torch.ones(3)}, "best.pt")
    edited = hashes(project.run(NO_CACHE))

    for key in ("source", "samples"):
        assert before[key][0] == repacked[key][0] != edited[key][0]
        assert before[key][1] != repacked[key][1]


@pytest.mark.parametrize("held", [2**20, 0], ids=["read in", "left on disk"])
def test_the_side_file_of_an_onnx_model_counts(project, monkeypatch, held):
    monkeypatch.setattr("pipeline.models.onnx.files.MAX_BYTES_HELD", held)
    x, y = (helper.make_tensor_value_info(name, 1, ["n", 4]) for name in "xy")
    weight = numpy_helper.from_array(np.ones(4, "float32"), "w")
    graph = helper.make_graph([helper.make_node("Mul", "xw", "y")], "g", [x], [y], [weight])
    side = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), "m.onnx", **side
    )
    stages = {"source": {"kind": "load_model", "path": "m.onnx"}}
    before = project.run(stages=stages).inputs["source"]

    Path("m.data").write_bytes(np.zeros(4, "float32").tobytes())
    after = project.run(stages=stages).inputs["source"]

    assert after["files"] == of_files("m.data", "m.onnx") and after["sha256"] != before["sha256"]


def test_a_large_source_is_not_read_for_the_manifest_but_is_for_a_key(project, monkeypatch):
    monkeypatch.setattr(ArraySource, "quickly_read", 7)
    read, plain = set(), ArraySource.__getitem__
    monkeypatch.setattr(ArraySource, "__getitem__", lambda s, n: read.add(n) or plain(s, n))

    entry = project.run(float={"epochs": 0}).inputs["samples"]

    assert read == {0, 1, 2, 3}  # the first batch
    assert entry["sha256"] is None
    assert re.match(r"8 samples\D*7 ", entry["sha256_reason"])  # the count, then the limit
    assert [project.run().status() for _ in "12"] == ["ok", "cached"]


def test_a_folder_of_images_has_one_hash_and_each_way_of_changing_it_shows(project):
    project.write("my_images.py", MY_IMAGES)
    Path("images").mkdir()
    for name in "ab":
        Image.new("RGB", (4, 4), "red").save(f"images/{name}.png")

    def entry():
        return project.run(stages={"images": IMAGES}).inputs["images"]

    first = entry()
    Image.new("RGB", (4, 4), "blue").save("images/b.png")
    repainted = entry()
    project.edit("my_images.py", "+ 0.0", "+ np.random.default_rng().random()")
    unseeded = entry(), entry()

    listing = "".join(f"{of_files(f'images/{n}.png').popitem()[1]}  {n}.png\n" for n in "ab")
    lines = "".join(sorted(listing.splitlines(keepends=True)))
    assert repainted["files"]["images"] == hashlib.sha256(lines.encode()).hexdigest()
    assert set(first["files"]) == {"images", "my_images.py"}
    assert None is not first["sha256"] != repainted["sha256"]
    assert unseeded[0]["sha256"] != unseeded[1]["sha256"]


def test_a_file_that_is_rewritten_under_a_run_loses_its_hash(project):
    samples = Samples(pipeline.load_data("x.npz", label="y"), [Path("x.npz")])
    samples.sha256()

    np.savez("x.npz", x=project.x, y=project.y, more=project.y)

    with pytest.raises(NoFingerprintError, match=r"x\.npz has changed"):
        samples.sha256()
