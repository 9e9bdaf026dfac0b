"""`calibration_path`: other samples to calibrate on, so that all the labelled ones are scored."""

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.data.loading import load_data, load_for_calibration
from pipeline.models.cut.pairing import with_cut
from pipeline.models.cut.parts import find_cut
from pipeline.models.loading import load_model
from pipeline.report.store.files import read_report
from tests import detectors


def splits(folder, **data):
    stages = {it: {"kind": "load_data", "split": it} for it in ("train", "calibration", "eval")}
    run_experiment(check({"name": "own", "data": data, "stages": stages}), folder / "report", [])
    summaries = (it.summary for it in map(read_report(folder / "report").results.get, stages))
    return [(it["samples"], it["labelled"]) for it in summaries]


@pytest.fixture(autouse=True)
def report_folder(tmp_path):
    (tmp_path / "report").mkdir()


@pytest.mark.parametrize("has_labels", [True, False])
def test_the_splits_are_the_two_files_whole(tmp_path, has_labels):
    x, y = np.arange(34, dtype="f4").reshape(17, 2), np.arange(17) % 2
    np.savez(own := tmp_path / "own.npz", x=x[:7], y=y[:7])
    np.savez(other := tmp_path / "other.npz", x=x[7:], **({"y": y[7:]} if has_labels else {}))

    found = splits(tmp_path, path=str(own), calibration_path=str(other), label="y")

    assert found == [(10, has_labels), (10, has_labels), (7, True)]


def test_folders_that_are_not_the_classes_are_read_without_labels(tmp_path):
    for shade, place in enumerate(["own/cat", "own/dog", "other/may", "other/june", "other/july"]):
        (tmp_path / place).mkdir(parents=True)
        Image.new("RGB", (4, 4), shade).save(tmp_path / place / "a.png")
    paths = {"path": str(tmp_path / "own"), "calibration_path": str(tmp_path / "other")}
    preprocess = {"size": 4, "mean": 0, "std": 1}

    found = splits(tmp_path, **paths, classes=["cat", "dog"], preprocess=preprocess)

    assert found == [(3, False), (3, False), (2, True)]


@pytest.mark.parametrize(("name", "has_labels"), [("0", False), ("1", True)])
def test_other_images_take_no_masks_of_scored_ones_with_their_name(tmp_path, name, has_labels):
    for shade, place in enumerate(["own/0", f"other/{name}", "masks/0", "masks/1"]):
        (tmp_path / place).parent.mkdir(exist_ok=True)
        Image.new("L", (32, 32), shade).save(tmp_path / f"{place}.png")
    paths = {"path": str(tmp_path / "own"), "calibration_path": str(tmp_path / "other")}

    found = splits(tmp_path, **paths, label="masks", preprocess={"size": 32})

    assert found == [(1, has_labels), (1, has_labels), (1, True)]


@pytest.mark.parametrize(("size", "axes"), [((20, 40), {2, 3}), ((80, 40), set())])
@pytest.mark.parametrize("is_cut", [False, True])
def test_an_export_is_left_open_for_the_shapes_of_the_scored_images(tmp_path, size, axes, is_cut):
    def shorter_side_to_16(image):
        width, height = (16 * side // min(image.size) for side in image.size)
        return torch.zeros(3, height, width)

    for place, own in (("other", (40, 20)), ("own", size)):
        (tmp_path / place).mkdir()
        Image.new("RGB", own).save(tmp_path / place / "a.png")

    options = {"preprocess": shorter_side_to_16}
    data = load_for_calibration(tmp_path / "other", str(tmp_path / "own"), options)
    cut = find_cut(load_model(detectors.Own()), data) if is_cut else None

    assert with_cut(data, cut).varying_axes == (axes,)


@pytest.mark.parametrize(
    ("size", "other", "scored"), [(20, "eval", 100), (200, "eval", 30), (20, "train", 30)]
)
def test_the_rest_is_every_sample_that_nothing_learns_from(tmp_path, size, other, scored):
    np.save(path := tmp_path / "x.npy", np.arange(240, dtype="f4").reshape(120, 2))
    stages = {it: {"kind": "load_data", "split": it} for it in ("rest", "calibration", other)}
    stages["calibration"]["calibration_size"] = size
    config = {"name": "own", "data": {"path": str(path)}, "stages": stages, "cache": False}

    run_experiment(check(config), tmp_path / "report", [])

    assert read_report(tmp_path / "report").results["rest"].summary["samples"] == scored


def test_a_path_may_name_the_folder_of_labels(tmp_path):
    for place in ("images", "masks"):
        (tmp_path / place).mkdir()
        Image.new("L", (32, 32), 1).save(tmp_path / place / "a.png")

    data = load_data(tmp_path / "images", label=tmp_path / "masks", preprocess={"size": 32})

    assert data.first().labels.unique().tolist() == [1]


def test_limits_keep_the_search_apart_from_the_calibration(tmp_path):
    np.save(path := tmp_path / "other.npy", np.arange(20, dtype="f4").reshape(10, 2))

    parts = [
        load_for_calibration(path, None, {"split": split, "limit": 5}).indices
        for split in ("train", "calibration")
    ]

    assert sorted([*parts[0], *parts[1]]) == list(range(10))
