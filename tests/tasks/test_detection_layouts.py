"""Each way of laying out a detector's outputs gives the boxes that were put into it."""

from types import SimpleNamespace

import onnx
import pytest
import torch
from torch import nn

import pipeline
from pipeline.core.errors import InputError
from pipeline.quantize.calibration import calibrate
from pipeline.quantize.qat import fine_tune
from pipeline.tasks.base import Answer
from pipeline.tasks.choice import choose_task
from pipeline.tasks.evidence import Evidence
from tests.helpers import row
from tests.recipes import minmax
from tests.told_detectors import SIDE, Told, coco, labelled, metric, numbered, save_images, scored

# Images of 128×64 are halved, and lie 16 pixels down in the letterbox.
LETTERBOX = {"size": SIDE, "letterbox": True}
LABELS = coco([[(20, 8, 40, 32, 3), (80, 16, 32, 40, 1)]] * 3, {1: "a", 2: "b", 3: "c"}, (128, 64))
CORNERS = torch.tensor([[10.0, 20, 30, 36], [40, 24, 56, 44]])
CENTRES = torch.tensor([[20.0, 28, 20, 16], [48, 34, 16, 20]])
SCORES, CLASSES = torch.tensor([0.9, 0.8]), torch.tensor([2, 0])
BY_CLASS = torch.eye(3)[CLASSES] * SCORES[:, None]
ROWS = torch.cat([CORNERS, SCORES[:, None], CLASSES[:, None]], 1)


def with_anchors(rows, count):
    """Each box twice, as neighbouring anchors give it, and then empty anchors."""
    twins = torch.cat([rows[:, :4] + 0.2, rows[:, 4:] * 0.95], 1)
    empty = torch.zeros(count - 4, rows.shape[1]).index_fill(1, torch.arange(4), 9)
    return torch.cat([rows, twins, empty])


def told(*tables, names=()):
    shape = (lambda *parts: dict(zip(names, parts, strict=True))) if names else None
    return Told(*(it.expand(3, *it.shape) for it in tables), shape=shape)


V8 = with_anchors(torch.cat([CENTRES, BY_CLASS], 1), 84)
V5 = with_anchors(torch.cat([CENTRES, SCORES[:, None], torch.eye(3)[CLASSES]], 1), 252)
SHARES = torch.cat([V8[:, :4] / SIDE, V8[:, 4:]], 1)
OF_CORNERS = torch.cat([CORNERS, BY_CLASS], 1).repeat(42, 1)
SOFTMAX = torch.cat([BY_CLASS, 1 - SCORES[:, None]], 1).clamp_min(1e-9).log()
DETR, FINAL = ("logits", "pred_boxes"), ("boxes", "scores", "labels")
PADDED = torch.cat([ROWS, torch.tensor([[0.0, 20, 9, 30, 0.99, 0]])])

LAYOUTS = {
    "yolov8": (told(V8.T), {}),
    "yolov5": (told(V5), {}),
    "yolov8 by rows": (told(V8), {"layout": "yolov8"}),
    "yolov8 in shares": (told(SHARES.T), {"layout": "yolov8"}),
    "yolov5 by columns": (told(V5.T), {}),
    "of corners": (told(OF_CORNERS.T), {"layout": "yolov8", "box_format": "xyxy"}),
    "end to end": (told(torch.cat([ROWS, torch.zeros(3, 6)])), {}),
    "named": (told(CORNERS, SCORES, CLASSES, names=FINAL), {}),
    "counted": (
        told(
            *PADDED.split([4, 1, 1], 1)[:1],
            PADDED[:, 4],
            PADDED[:, 5],
            torch.tensor([2]),
            names=(*FINAL, "num_dets"),
        ),
        {},
    ),
    "tensorflow's": (
        told(CORNERS[:, [1, 0, 3, 2]] / SIDE, SCORES, CLASSES, names=FINAL),
        {"box_format": "yxyx"},
    ),
    "unnamed": (told(CLASSES, CORNERS, SCORES, names="xyz"), {"layout": "final"}),
    "detr": (told(SOFTMAX, CENTRES / SIDE, names=DETR), {"layout": "detr"}),
    "sigmoid": (told(BY_CLASS.logit(1e-9), CENTRES / SIDE, names=DETR), {"layout": "detr_sigmoid"}),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return labelled(tmp_path_factory.mktemp("boxes"), LABELS, LETTERBOX, classes=["a", "b", "c"])


def answer_of(module, data, option="auto"):
    model, batch = pipeline.load_model(module), data.first()
    evidence = Evidence.of(model, data)
    return Answer(choose_task(option, evidence), model, batch, data.batches[0], evidence.outputs)


@pytest.mark.parametrize("name", LAYOUTS)
def test_boxes_come_back_in_the_pixels_of_the_file(data, name):
    model, settings = LAYOUTS[name]
    option = {"name": "detection", **settings} if settings else "auto"

    answer = answer_of(model, data, option)

    found = answer.predictions[1].above(0.25)
    assert found.boxes.flatten().tolist() == pytest.approx([20, 8, 60, 40, 80, 16, 112, 56])
    assert found.scores.tolist() == pytest.approx([0.9, 0.8])
    assert found.classes.tolist() == [2, 0]
    assert metric(scored(model, model, data, task=option), "map")["value"] == pytest.approx(1)
    ranked = answer.task.ranked_outputs(answer.outputs, answer.outputs, answer.batch)
    assert all(ranked[it].ndim == answer.outputs[it].ndim for it in answer.task.counted)


@pytest.mark.parametrize("name", ["yolov8 by rows", "of corners", "detr", "sigmoid"])
def test_a_layout_in_doubt_is_not_guessed(data, name):
    model = LAYOUTS[name][0]

    result = scored(model, model, numbered(3))

    assert result.summary["task"] == "none"
    assert "layout:" in result.summary["task_reason"]
    with pytest.raises(InputError, match="layout:"):
        scored(model, model, data)


def test_other_outputs_are_not_taken_for_boxes():
    for output in (torch.rand(7, 84), torch.randn(7, 84) * 9, torch.rand(84, 6), torch.randn(9, 6)):
        assert answer_of(told(output), pipeline.load_data(numbered(3))).task.name != "detection"


def test_scores_that_all_round_to_zero_are_rejected():
    rows = V8.T.repeat(20, 1, 1)
    rounded = (rows / 2.5).round() * 2.5

    result = scored(Told(rows), Told(rounded), numbered(20))

    assert row(result, "scores", model="other")["sqnr_db"] > 15
    assert metric(result, "detection_agreement")["value"] == 0
    assert result.objections["other"][0].decision == "reject"


@pytest.mark.parametrize(
    ("tables", "names", "decisions"),
    [
        ((V8.T,), ("output", "lanes"), {"reject", "check"}),
        ((V8.T,), ("output", "last_hidden_state"), set()),
        ((CORNERS, SCORES, CLASSES), (*FINAL, "masks"), {"check"}),
    ],
)
def test_another_output_is_no_by_product_unless_it_is_known_for_one(tables, names, decisions):
    noise = torch.randn(2, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    models = (told(*tables, it, names=names) for it in noise)

    result = scored(*models, numbered(3).repeat(10, 1, 1, 1))

    assert {it.decision for it in result.objections["other"]} == decisions


def test_an_onnx_file_names_its_classes_as_ultralytics_writes_them(tmp_path):
    helper, kind = onnx.helper, onnx.TensorProto.FLOAT
    rows = onnx.numpy_helper.from_array(V8.T[None, [0, 1, 2, 3, 6, 5, 4]].numpy())
    graph = helper.make_graph(
        [helper.make_node("Constant", [], ["output0"], value=rows)],
        "yolo",
        [helper.make_tensor_value_info("images", kind, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("output0", kind, [1, 7, 84])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"names": "{0: 'c', 1: 'b', 2: 'a'}"})
    onnx.save(model, file := tmp_path / "yolo.onnx")

    result = scored(file, file, labelled(tmp_path, LABELS, LETTERBOX))

    assert metric(result, "map")["value"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("family", "logits"), [("Detr", 4), ("Yolos", 4), ("ConditionalDetr", 3), ("RTDetr", 3)]
)
def test_a_family_of_transformers_is_read_as_its_processor_reads_it(tmp_path, family, logits):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, f"{family}ImageProcessor")()
    torch.manual_seed(0)
    outputs = SimpleNamespace(
        logits=torch.randn(1, 9, logits), pred_boxes=torch.rand(1, 9, 4) / 3 + 0.3
    )
    model = Told(
        outputs.logits, outputs.pred_boxes, shape=lambda *it: dict(zip(DETR, it, strict=True))
    )
    model.forward = lambda pixel_values: vars(outputs)
    model.name_or_path, model.main_input_name = "", "pixel_values"
    model.config = SimpleNamespace(num_labels=3)
    folder = save_images(tmp_path / "images", 1, (300, 200))
    data = pipeline.load_data(folder, preprocess=processor, image_size=64, model=model)
    (wanted,) = processor.post_process_object_detection(outputs, 0.0, [(200, 300)])

    assert data.first().inputs[0].shape[2] == 64
    for option in ("auto", {"name": "detection", "layout": "detr" + "_sigmoid" * (logits == 3)}):
        found = answer_of(model, data, option).predictions[0][torch.arange(len(wanted["scores"]))]
        assert found.classes.equal(wanted["labels"])
        assert torch.allclose(found.scores, wanted["scores"])
        assert torch.allclose(found.boxes, wanted["boxes"], atol=0.01)


class TinyYolo(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
        self.box, self.cls, self.raw = (nn.Conv2d(8, it, 1) for it in (4, 2, 3))
        self.cls.weight.data *= 8

    def forward(self, images):
        features = self.body(images)
        boxes, scores = (it(features).flatten(2).sigmoid() for it in (self.box, self.cls))
        return torch.cat([boxes * 32, scores], 1), [self.raw(features)]


@pytest.mark.slow
def test_a_detector_is_ranked_and_trained_by_its_boxes_and_not_by_its_by_products():
    torch.manual_seed(0)
    model, data = TinyYolo().eval(), pipeline.load_data(torch.randn(16, 3, 32, 32))
    calibrated = calibrate(pipeline.load_model(model), data, minmax())

    ranking = pipeline.sensitivity([model, calibrated], data, method="exact", advise=False)
    trained, summary = fine_tune(calibrated, data, steps=2, lr=1e-5, loss="auto")

    figures = {it["layer"]: it["sqnr_db"] for it in ranking.tables["layers"]}
    assert figures.get("raw") is None
    assert 20 < figures["cls"] < 80
    result = scored(model, trained, data)
    assert metric(result, "detection_agreement")["value"] > 0.9
    assert (result.summary["task"], summary["loss"]) == ("detection", "distill")
