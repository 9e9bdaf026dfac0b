"""The metrics of detectors, and the error that their layers are ranked by."""

import math

import numpy as np
import pytest
import torch

import pipeline
from pipeline.core.errors import InputError
from pipeline.data.labels.boxes import BoxLabels, Categories
from pipeline.tasks.detection.boxes import Candidates, Detections, nms
from pipeline.tasks.detection.coco_map import MeanAveragePrecision
from pipeline.tasks.detection.ranking import ranked_parts
from tests.helpers import alarms, findings, row
from tests.told_detectors import Told, coco, final, labelled, metric, numbered, scored

A, B, C = (0, 0, 20, 20), (30, 30, 50, 50), (0, 40, 10, 60)
NONE = (0, 0, 0, 0, 0, 0)


def overlap(one, other, is_crowd=False):
    width, height = (min(one[n + 2], other[n + 2]) - max(one[n], other[n]) for n in (0, 1))
    both = max(width, 0) * max(height, 0)
    own, others = ((it[2] - it[0]) * (it[3] - it[1]) for it in (one, other))
    return both / (own if is_crowd else own + others - both)


def plain_map(found, truth):
    """COCO's definition, from rows of (image, box, class, score or whether it is a crowd)."""
    precisions = []
    for category in {it[2] for it in truth if not it[3]}:
        wanted = [it for it in truth if it[2] == category]
        for least in np.linspace(0.5, 0.95, 10):
            free, hits = [it for it in wanted if not it[3]], []
            total = len(free)
            for image, box, *_ in sorted(
                (it for it in found if it[2] == category), key=lambda it: -it[3]
            ):
                near = [it for it in free if it[0] == image and overlap(box, it[1]) >= least]
                crowds = (it for it in wanted if it[0] == image and it[3])
                if near:
                    free.remove(max(near, key=lambda it: overlap(box, it[1])))
                if near or not any(overlap(box, it[1], True) >= least for it in crowds):
                    hits.append(bool(near))
            curve = [(n / total, n / place) for place, n in enumerate(np.cumsum(hits), 1)]
            for recall in np.linspace(0, 1, 101):
                precisions.append(max((p for r, p in curve if r >= recall), default=0))
    return np.mean(precisions)


def test_map_and_each_of_its_leave_outs_follow_the_definition():
    rng, truth, found = np.random.default_rng(0), [], []
    for image in range(12):
        for _ in range(rng.integers(0, 5)):
            box = np.cumsum(rng.uniform(10, 40, (2, 2)), 0).flatten()
            truth.append((image, tuple(box), int(rng.integers(3)), bool(rng.random() < 0.2)))
            for _ in range(rng.integers(0, 4)):
                category = truth[-1][2] if rng.random() < 0.8 else int(rng.integers(4))
                found.append((image, tuple(box + rng.normal(0, 1.5, 4)), category, rng.random()))
    labels, detections = [], []
    for image in range(12):
        labels.append(
            BoxLabels.of([it[1:] for it in truth if it[0] == image], Categories({}, set()))
        )
        rows = torch.tensor([(*it[1], *it[2:]) for it in found if it[0] == image]).reshape(-1, 6)
        detections.append(Detections(rows[:, :4], rows[:, 5], rows[:, 4].long()))

    result = MeanAveragePrecision(detections, labels, [it % 4 for it in range(12)])

    assert 0.1 < result.value < 0.9
    for group in (None, 0, 1, 2, 3):
        sides = ([it for it in side if it[0] % 4 != group] for side in (found, truth))
        assert result.without(group) == pytest.approx(plain_map(*sides))


def miscount(outputs, targets):
    pairs = zip(outputs, targets, strict=True)
    return sum(abs(len(it.scores) - len(other.boxes)) for it, other in pairs) / len(targets)


@pytest.mark.parametrize(("has_labels", "expected"), [(True, (1, 0)), (False, (0, 1))])
def test_a_users_metric_gets_each_images_boxes(tmp_path, has_labels, expected):
    data = labelled(tmp_path, coco([[(0, 0, 20, 20, 1)]] * 4, {1: "cat"}))
    models = final([[(*B, 0.95, 1), (*A, 0.9, 1)]] * 4), final([[(*A, 0.9, 1)]] * 4)

    result = scored(*models, data if has_labels else numbered(4), metrics=[miscount])

    found = metric(result, "miscount")
    assert (found["reference_value"], found["value"]) == expected and found["drop_low"] is not None


def test_map_and_its_drop_are_as_worked_by_hand(tmp_path):
    data = labelled(tmp_path, coco([[(0, 0, 20, 20, 1), (30, 30, 34, 34, 1, 1)]] * 20, {1: "cat"}))
    reference = final([[(*B, 0.95, 1), (*A, 0.9, 1)]] * 20)  # the first lies in the crowd
    other = final([[(0, 0, 20, 14.4, 0.9, 1)]] * 20)  # an IoU of 0.72 passes 5 of the 10 steps

    result = scored(reference, other, data)

    found = metric(result, "map")
    assert (found["value"], found["reference_value"]) == pytest.approx((0.5, 1))
    assert 0.3 < found["drop_low"] < found["drop"] < found["drop_high"] < 0.7
    assert result.summary["task"] == "detection"
    assert result.objections["other"][0].decision == "reject"


def test_agreement_is_the_f1_of_boxes_of_one_class_that_overlap():
    reference = [[(*A, 0.9, 0), (*B, 0.8, 1), (*C, 0.7, 0)], [(*A, 0.9, 0), NONE, NONE]]
    other = [[(*B, 0.9, 0), (0, 0, 20, 11, 0.5, 0)], [(0, 0, 20, 9, 0.9, 0), (*C, 0.1, 0)]]

    result = scored(final(reference), final(other), numbered(2))

    assert metric(result, "detection_agreement")["value"] == pytest.approx(2 * 1 / (4 + 3))
    counts = row(result, "scores", model="other")
    assert [counts[f"{it}detections"] for it in ("", "reference_", "kept_")] == [3, 4, 1]
    assert metric(result, "map")["value"] is None


@pytest.mark.parametrize(("score", "agreement"), [(0.48, 1), (0.4, 2 / 3)])
def test_a_score_that_only_flickers_at_the_threshold_changes_nothing(score, agreement):
    models = [final([[(*A, 0.9, 0), (*B, it, 0)]] * 2) for it in (0.51, score)]

    for pair in (models, models[::-1]):
        result = scored(*pair, numbered(2), task={"name": "detection", "threshold": 0.5})
        assert metric(result, "detection_agreement")["value"] == pytest.approx(agreement)


def test_a_reference_that_finds_nothing_agrees_with_nothing():
    model = final([[(*A, 0.01, 0)]] * 20)

    result = scored(model, model, numbered(20))

    assert metric(result, "detection_agreement")["value"] is None
    assert findings(result, "no_detections")
    assert result.objections["other"]


@pytest.mark.parametrize("left", [NONE, (*A, math.nan, 0), (math.nan, 0, 20, 20, 0.9, 0)])
def test_a_model_that_loses_its_detections_is_rejected(left):
    result = scored(final([[(*A, 0.9, 0)]] * 20), final([[left]] * 20), numbered(20))

    assert metric(result, "detection_agreement")["value"] == 0
    assert result.objections["other"][0].decision == "reject"
    assert findings(result, "detections_changed")


def test_detections_in_another_order_and_number_raise_no_alarm():
    rows = torch.tensor([[(*A, 0.9, 0), (*B, 0.6, 1), (*C, 0.3, 2)]] * 40)
    moved = rows[:, [1, 0, 2]] + torch.tensor([0.1, 0.1, 0.1, 0.1, 0.002, 0])
    moved[7, 2] = 0
    models, data = [final(rows), final(moved)], pipeline.load_data(numbered(40), batch_size=16)

    result = scored(*models, data)

    assert metric(result, "detection_agreement")["value"] == pytest.approx(2 * 119 / (120 + 119))
    assert not alarms(result)
    assert not result.objections["other"]
    assert not alarms(pipeline.featuremap_similarity(models, data))


@pytest.mark.parametrize(
    ("category", "box", "value"), [(1, A, None), (0, B, 0)], ids=["classes", "boxes"]
)
def test_labels_that_the_reference_misses_give_no_all_clear(tmp_path, category, box, value):
    content = coco([[(0, 0, 20, 20, 5)]] * 12, {5: "cat"})
    model = final([[(*box, 0.9, category)]] * 12)

    result = scored(model, model, labelled(tmp_path, content, classes=["cat", "dog"]))

    assert (metric(result, "map")["value"], metric(result, "map")["drop"]) == (value, None)
    assert findings(result, "labels_unfit")


PETS = {1: "cat", 3: "dog", 7: "sofa"}
THREE = [[(0, 0, 20, 20, 1), (30, 30, 20, 20, 3), (0, 40, 10, 20, 7)]] * 4


def named(model, *names):
    model.name_or_path, model.main_input_name = "", "images"
    model.config = type("Config", (), {"id2label": dict(enumerate(names))})()
    return model


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (("Sofa", "cat", "dog", "bird"), (1, 2, 0)),
        (("cat", "dog", "couch"), (0, 1, 2)),  # the others show where the third is
        (("dog", "cat"), (1, 0, 5)),  # it knows no sofa
        ((), (0, 1, 2)),
        ((), (1, 3, 7)),
        ((), (0, 2, 6)),
    ],
)
def test_categories_find_their_class_by_name_or_else_by_the_boxes(tmp_path, names, classes):
    model = final([[(*box, 0.9, it) for box, it in zip((A, B, C), classes, strict=True)]] * 4)
    model = named(model, *names) if names else model

    result = scored(model, model, labelled(tmp_path, coco(THREE, PETS)))

    assert metric(result, "map")["value"] == pytest.approx(1)


def test_categories_that_cannot_be_placed_are_refused(tmp_path):
    data = labelled(tmp_path, coco(THREE, PETS))
    blind = final([[(50, 0, 60, 10, 0.9, 0)]] * 4)

    with pytest.raises(InputError, match=r"data\.classes"):
        scored(blind, blind, data)
    with pytest.raises(InputError, match="'sofa'"):
        scored(named(blind, "dog", "cat", "bird"), blind, data)
    with pytest.raises(InputError, match="not a detector's"):
        scored(*[Told(torch.rand(4, 10))] * 2, data)


def test_nms_keeps_what_a_plain_loop_keeps():
    generator = torch.Generator().manual_seed(0)
    boxes = (torch.rand(300, 2, 2, generator=generator) * 30 + 10).cumsum(1).flatten(1)
    found = Detections(boxes, torch.linspace(1, 0, 300), torch.arange(300) % 2)
    kept, listed = [], boxes.tolist()
    for number, box in enumerate(listed):
        if all(overlap(box, listed[it]) <= 0.5 for it in kept if it % 2 == number % 2):
            kept.append(number)

    assert nms(found, 0.5, 300).boxes.equal(boxes[kept])
    assert nms(found, 0.5, 5).boxes.equal(boxes[kept[:5]])


def anchors(change=None):
    """One object among a thousand empty anchors."""
    boxes = torch.tensor(A).float().repeat(1, 1000, 1)
    scores = torch.full((1, 1000, 2), 0.02)
    scores[0, 0, 1] = 0.8
    if change:
        change(boxes[0], scores[0])
    return Candidates(boxes, scores)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda boxes, scores: (boxes[1:].add_(9), scores[1:].mul_(3)), 0),
        (lambda boxes, scores: scores[0, 1].fill_(0.5), 0.3**2),
        (lambda boxes, scores: boxes[0, 2].add_(5), (0.8 * 5 / 20) ** 2),
        (lambda boxes, scores: scores[500, 1].fill_(0.7), (0.7 - 0.1) ** 2),
    ],
    ids=["empty anchors", "score", "edge", "false box"],
)
def test_layers_are_ranked_by_the_objects_and_by_false_boxes(change, error):
    one, other = (ranked_parts(it, anchors(), True) for it in (anchors(), anchors(change)))

    found = sum(float((a - b).square().sum()) for a, b in zip(one, other, strict=True))
    assert found == pytest.approx(error, abs=1e-6)


def test_queries_that_swap_roles_are_no_error_and_one_more_is():
    boxes, scores = torch.tensor([[A, B, C]]).float(), torch.tensor([[[0.9], [0.6], [0.5]]])
    reference = Candidates(boxes[:, :2], scores[:, :2])
    wanted = torch.cat(ranked_parts(reference, reference, False), 2)

    for order, error in (([1, 0], 0), ([2, 1, 0], (0.5 - 0.1) ** 2)):
        own = Candidates(boxes[:, order], scores[:, order])
        found = torch.cat(ranked_parts(own, reference, False), 2)
        assert float((found - wanted).square().sum()) == pytest.approx(error)
