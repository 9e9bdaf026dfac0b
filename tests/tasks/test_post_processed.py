"""Scores of a detector that was cut before its post-processing."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.transforms.functional import to_tensor

import pipeline
from pipeline.dag.check import check
from pipeline.dag.runner import run_experiment
from pipeline.report.decisions.wording import sizes_of
from pipeline.report.store.files import read_report
from pipeline.report.views.digest import input_notes
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence
from tests import detectors
from tests.models.test_cut import cut_and_data, images


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Of two sizes, labelled with some of the model's own boxes, moved a little. Also its mAP."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    module, files, labels, found = detectors.ssd(), [], [], []
    for number in range(6):
        height, width = (60, 90) if number % 2 else (80, 50)
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        image.save(folder / f"{number}.png")
        files.append({"id": number, "file_name": f"{number}.png", "width": width, "height": height})
        with torch.no_grad():
            (own,) = module([to_tensor(image)])
        own["boxes"][:, 2:] -= own["boxes"][:, :2]
        rows = zip(*(own[key].tolist() for key in ("boxes", "scores", "labels")), strict=True)
        for rank, (box, score, label) in enumerate(rows):
            row = {"image_id": number, "category_id": label, "bbox": box}
            found.append(row | {"score": score})
            if rank in (0, 2, 5):
                moved = [*box[:2], box[2] * rng.uniform(0.7, 1), box[3]]
                labels.append(row | {"id": len(found), "bbox": moved, "area": 1, "iscrowd": 0})
    categories = [{"id": it, "name": f"kind {it}"} for it in (1, 2, 3)]
    content = {"info": {}, "images": files, "annotations": labels, "categories": categories}
    (file := folder / "instances.json").write_text(json.dumps(content))
    scoring = COCOeval(truth := COCO(file), truth.loadRes(found), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return folder, file, scoring.stats[0]


def run(folder, stages, photos, labels=None):
    data = {"path": str(photos), "label": labels and str(labels)}
    folder.mkdir()
    run_experiment(
        check({"name": "own", "data": data, "stages": stages, "cache": False}), folder, []
    )
    report = read_report(folder)
    assert [it.reason for it in report.manifest.stages.values() if it.status != "ok"] == []
    return report


@pytest.mark.slow
def test_a_run_scores_as_pycocotools_does_and_its_file_compares_with_the_module(photos, tmp_path):
    start = {
        "float": {"kind": "load_model", "factory": "tests.detectors.ssd"},
        "samples": {"kind": "load_data", "model": "float"},
    }
    making = {
        "calib": {"kind": "calibrate", "model": "float", "data": "samples"},
        "qat": {"kind": "qat", "model": "calib", "data": "samples", "steps": 1},
        "int8": {"kind": "convert", "model": "qat"},
        "onnx": {"kind": "export_onnx", "model": "int8", "data": "samples"},
    }
    scores = {"scores": {"kind": "evaluate", "models": ["float", "onnx"], "data": "samples"}}
    made = run(tmp_path / "made", start | making | scores, *photos[:2])
    file = tmp_path / "made/stages/onnx/model.onnx"
    saved = {"onnx": {"kind": "load_model", "path": str(file)}}
    compared = run(tmp_path / "compared", start | saved | scores, *photos[:2])

    own, again = (
        [row["map"] for row in it.results["scores"].tables["scores"]] for it in (made, compared)
    )
    assert 0.05 < photos[2] < 0.95
    assert own[0] == pytest.approx(photos[2], abs=1e-6)
    assert again == own
    description = onnx.load(file).doc_string
    assert "head.cls_logits" in description
    assert all(description in " ".join(input_notes(it)) for it in (made, compared))

    module = detectors.ssd()
    prepared = module.transform([to_tensor(Image.open(photos[0] / "0.png"))])[0].tensors
    session = onnxruntime.InferenceSession(file)
    (logits,) = session.run(["head.cls_logits"], {"images": prepared.numpy()})
    expected = module.head([module.backbone(prepared)])["cls_logits"].detach().numpy()
    assert np.linalg.norm(logits - expected) < 0.1 * np.linalg.norm(expected)

    alone = pipeline.evaluate([file, file], prepared)
    assert alone.summary["task"] == "none"
    with pytest.raises(pipeline.InputError, match="listed first"):
        pipeline.evaluate([file, module], prepared)


@pytest.mark.slow
def test_a_second_stage_does_not_count_as_a_saving(photos, tmp_path):
    stages = {
        "float": {"kind": "load_model", "factory": "tests.detectors.faster_rcnn"},
        "samples": {"kind": "load_data", "model": "float", "limit": 2},
        "calib": {"kind": "calibrate", "model": "float", "data": "samples", "save": False},
        "scores": {"kind": "evaluate", "models": ["float", "calib"], "data": "samples"},
    }

    sizes = sizes_of(run(tmp_path / "report", stages, photos[0]), "calib")

    module = detectors.faster_rcnn()
    kept = [*module.backbone.state_dict().values(), *module.rpn.state_dict().values()]
    assert sizes.own * sizes.ratio == pytest.approx(sum(it.nbytes for it in kept))


def test_masks_that_the_post_processing_adds_are_known_to_be_unscored():
    class WithMasks(detectors.Own):
        def pick(self, boxes, scores):
            rows = super().pick(boxes, scores)
            masks = rows[:, 4, None, None].expand(-1, 2, 2)
            return {"boxes": rows[:, :4], "scores": rows[:, 4], "masks": masks}

    cut, data = cut_and_data(WithMasks())

    assert choose_task("auto", Evidence.of(cut.network, data)).unjudged == ["masks"]


def test_images_are_not_normalised_twice(photos):
    with pytest.raises(pipeline.InputError, match="twice"):
        pipeline.load_data(photos[0], model=detectors.ssd(), preprocess={"size": 32, "mean": 0.5})


def test_a_model_that_gives_no_boxes_is_scored_at_a_named_cut_only_by_a_named_task():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Softmax(1))
    module[0].weight.data = torch.eye(2)
    model = pipeline.load_model(module, cut="0")
    data = pipeline.load_data((torch.eye(2).repeat(2, 1), torch.tensor([0, 1, 0, 0])), label=1)

    assert pipeline.evaluate(model, data).summary["task"] == "none"
    (row,) = pipeline.evaluate(model, data, task="classification").tables["scores"]
    assert row["accuracy"] == 0.75


def test_error_counts_by_how_far_it_moves_the_references_boxes():
    cut, data = cut_and_data(detectors.Own(), images(1))
    expected = {"cls": torch.full((1, 2, 5, 6), -9.0), "box": torch.zeros(1, 4, 5, 6)}
    expected["cls"][0, 1, 2, 3] = np.log(3)  # one box, with a score of 0.75
    task = choose_task("auto", Evidence(cut.network, data, expected))

    def error(*place):
        found = {path: it.clone() for path, it in expected.items()}
        found["cls"][place] += 1
        one, other = (task.ranked_outputs(it, expected, data.first()) for it in (found, expected))
        return float((one["cls"] - other["cls"]).norm())

    slope = 0.75 * 0.25  # of the sigmoid
    assert error(0, 1, 2, 3) == pytest.approx(slope * (1 + 1 / 60) ** 0.5, rel=1e-4)
    assert error(0, 0, 0, 0) == pytest.approx(slope / 60**0.5, rel=1e-4)


def test_pixels_of_empty_anchors_do_not_count_as_the_scores_beside_them():
    class Joined(detectors.Own):
        def forward(self, x):
            maps = self.stem(x)[:, :6].flatten(2).mT
            return [self.pick(it[:, :4], it[:, 4:]) for it in maps]

    cut, data = cut_and_data(Joined(), torch.rand(1, 3, 8, 80))
    maps = torch.tensor([100.0, 100, 200, 200, 0, 0, 0, 0]).repeat(1, 1, 10, 1).permute(0, 3, 1, 2)
    maps[0, 4, 0, 0] = 0.75
    task = choose_task("auto", Evidence(cut.network, data, {"stem": maps}))

    def error(channel):
        found = maps.clone()
        found[0, channel, 0, 5] += 1
        sides = (
            task.ranked_outputs({"stem": it}, {"stem": maps}, data.first()) for it in (found, maps)
        )
        return float(torch.dist(*(it["stem"] for it in sides)))

    assert error(0) / error(4) == pytest.approx(1 / 100, rel=1e-3)


def test_post_processing_in_numpy_is_scored_too():
    cut, data = cut_and_data(detectors.InNumpy())
    task = choose_task("auto", Evidence.of(cut.network, data))
    with torch.no_grad():
        expected = detectors.InNumpy()(images())

    found = task.layout.detections(task.evidence.outputs, data.first())

    assert task.name == "detection"
    for own, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(own.boxes, wanted["boxes"], rtol=1e-4, atol=1e-4)
