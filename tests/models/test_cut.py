"""A detector's network is quantized alone, and its own post-processing finishes the work."""

import copy

import pytest
import torch
from torch import nn

import pipeline
from pipeline.models.cut.pairing import with_cut
from pipeline.models.cut.parts import find_cut
from pipeline.models.nested import flatten
from pipeline.quantize.fusion import fuse
from tests import detectors

HEAD = {"head.cls_logits", "head.bbox_regression"}


def images(count=3):
    return torch.rand(count, 3, 40, 48, generator=torch.Generator().manual_seed(1))


def cut_and_data(module, given=None, **options):
    data = pipeline.load_data(images() if given is None else given)
    cut = find_cut(pipeline.load_model(module, **options), data)
    return cut, with_cut(data, cut)


@pytest.mark.parametrize(
    ("build", "outputs", "shape"),
    [
        (detectors.ssd, HEAD, (32, 32)),
        (detectors.retinanet, HEAD, (32, 64)),
        (detectors.fcos, {*HEAD, "head.bbox_ctrness"}, (32, 64)),
        (detectors.faster_rcnn, {"backbone", "rpn.head.0.0", "rpn.head.1.0"}, (32, 64)),
        (detectors.Own, {"cls", "box"}, (40, 48)),
        (detectors.OfList, {"cls", "box"}, (40, 48)),
        (detectors.Levels, {"heads.0.call0", "heads.0.call1"}, (40, 48)),
    ],
)
def test_the_exported_network_and_the_rest_give_the_models_own_boxes(build, outputs, shape):
    module = build()
    cut, data = cut_and_data(module)
    graph, batch = fuse(cut.network, data), data.first()

    raw = graph.run(batch)
    found = cut.finished(raw, batch)

    assert set(raw) == outputs
    assert [it.shape for it in graph.inputs] == [(None, 3, *shape)]
    assert {name.rpartition(".")[0] for name in graph.weights()} <= dict(
        module.named_modules()
    ).keys()
    for image, own in zip(images(), found, strict=True):
        with torch.no_grad():
            expected = flatten(module(image[None]))
        assert all(map(len, expected.values()))
        torch.testing.assert_close(own, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("build", "axes"), [(detectors.retinanet, {2, 3}), (detectors.ssd, set())])
def test_wide_photos_alone_do_not_fix_a_size_that_the_model_leaves_open(build, axes):
    _, data = cut_and_data(build(), [torch.rand(1, 3, 30, 40), torch.rand(1, 3, 60, 80)])

    assert data.varying_axes == (axes,)


def test_the_rest_follows_the_outputs_that_it_is_given_and_runs_no_layer():
    module = detectors.Own()
    cut, data = cut_and_data(module)
    raw = {"cls": torch.full((3, 2, 5, 6), -9.0), "box": torch.zeros(3, 4, 5, 6)}
    raw["cls"][1, 1, 2, 3] = 9.0

    with torch.profiler.profile() as profile:
        found = cut.finished(raw, data.first())

    assert [len(it["0"]) for it in found] == [0, 1, 0]
    assert found[1]["0"][0].tolist() == pytest.approx([24, 16, 32, 24, 1, 1], abs=1e-3)
    assert not [it for it in profile.key_averages() if "conv" in it.key]


def test_another_input_reaches_the_post_processing_alone():
    given = {"scale": torch.tensor([1.0, 2.0]), "x": images(1).repeat(2, 1, 1, 1)}
    cut, data = cut_and_data(detectors.Nested(), given)

    one, two = cut.finished(cut.network.run(data.first()), data.first())

    assert len(data.first().inputs) == 1
    torch.testing.assert_close(two["0.boxes"], 2 * one["0.boxes"])


def test_a_second_stage_is_named_and_counts_in_no_size():
    module = detectors.faster_rcnn()
    network = cut_and_data(module)[0].network

    kept = [*module.backbone.parameters(), *module.rpn.parameters()]
    assert network.parameter_count() == sum(it.numel() for it in kept)
    assert "roi_heads" in network.provenance.cut


def test_a_named_module_moves_the_cut():
    cut, data = cut_and_data(detectors.ssd(), cut="backbone")

    assert list(cut.network.run(data.first())) == ["backbone"]


def test_the_users_module_is_left_as_it_was():
    module = detectors.ssd().train()
    before = [(type(it), dict(vars(it)), len(it._forward_hooks)) for it in module.modules()]

    pipeline.evaluate(module, images())

    assert [(type(it), vars(it), len(it._forward_hooks)) for it in module.modules()] == before


class Branching(nn.Sequential):
    def forward(self, x):
        logits = super().forward(x)
        return logits if logits.isfinite().all() else logits.nan_to_num()


def test_other_models_stay_whole():
    classifier = Branching(nn.Conv2d(3, 4, 40), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    assert cut_and_data(classifier)[0] is None
    assert cut_and_data(detectors.ssd(), cut=False)[0] is None


@pytest.mark.parametrize(
    ("classes", "result"),
    [
        (4, lambda logits: [logits]),
        (6, lambda logits: [logits]),
        (6, lambda logits: logits.repeat(3, 1)),
        (4, lambda logits: (logits, torch.eye(4))),
        (3, lambda logits: (logits, logits[..., None, None].nonzero())),
    ],
)
def test_four_or_six_columns_are_no_boxes_and_are_looked_at_once(classes, result):
    module, calls = Branching(nn.Conv2d(3, classes, 40), nn.AdaptiveMaxPool2d(1), nn.Flatten()), []
    module.register_forward_hook(lambda _, __, it: calls.append(it) or result(it))
    model, data = pipeline.load_model(module), pipeline.load_data(images())

    assert [find_cut(model, data), find_cut(model, data)] == [None, None]
    assert len(calls) == 3


def test_a_first_image_with_no_box_does_not_hide_the_post_processing():
    class Skipping(detectors.Own):
        def pick(self, boxes, scores):
            return super().pick(boxes, scores) if scores.isfinite().all() else None

    given = images()
    given[0] = torch.nan

    assert set(cut_and_data(Skipping(), given)[0].place.outputs) == {"cls", "box"}


@pytest.mark.parametrize(
    ("build", "cut", "cause"),
    [
        (detectors.Leaky, "auto", "no module returns"),
        (detectors.InPlace, "auto", "other results"),
        (detectors.ssd, "heads", "no module 'heads'"),
        (detectors.ssd, "transform", "no module with weights"),
    ],
)
def test_a_cut_that_would_change_the_result_is_refused(build, cut, cause):
    with pytest.raises(pipeline.InputError, match=f"{cause}.*model.cut="):
        cut_and_data(build(), cut=cut)


def test_two_whole_detectors_each_keep_their_own_post_processing():
    module = detectors.ssd()
    silent = copy.deepcopy(module)
    silent.score_thresh = 1.0

    result = pipeline.evaluate({"float": module, "silent": silent}, images())

    assert result.tables["scores"][1]["detection_agreement"] == 0
